"""Turning a source file into the skeleton that every chain of steps starts from."""

from collections.abc import Callable
from pathlib import Path

import onnx

from pipeline.errors import BuildError
from pipeline.graph import tensor_refs
from pipeline.graph.reader import external_tensors, read_model, safe_location
from pipeline.graph.side_tensors import side_tensors
from pipeline.graph.wire import FileRange


def ingest(blob: Path, name: str, data_blob: Callable[[str], Path]) -> tuple[onnx.ModelProto, bool]:
    """The skeleton of the model stored in `blob`, and whether that file holds all of its weights.

    `data_blob` finds the stored copy, beside `blob`, of an external-data file. `name` is what errors call the model.
    """
    model = read_model(blob, name=name)
    external = external_tensors(model, blob)
    blobs: dict[str, tuple[Path, int]] = {}
    for tensor in external:
        location = safe_location(tensor_refs.location(tensor), name)
        if location not in blobs:
            stored = data_blob(location)
            blobs[location] = stored, stored.stat().st_size
        stored, size = blobs[location]
        span = _stated_range(tensor, name)
        if span.offset + span.length > size or span.length < tensor_refs.byte_size(tensor):
            raise BuildError(
                f'"{location}" is cut short or belongs to another model: it does not hold all of "{tensor.name}"',
                details=[f"{name} wants {tensor_refs.byte_size(tensor)} bytes from byte {span.offset} of {size}"],
                fix="download or export the model and its data again",
            )
        tensor_refs.refer(tensor, stored.name, span.offset, tensor_refs.byte_size(tensor))
        if not tensor_refs.is_large(tensor):
            _embed(tensor, blob.parent)
    for tensor in filter(tensor_refs.is_lazy, side_tensors(model)):
        _embed(tensor, blob.parent)
    return model, not external


def _stated_range(tensor: onnx.TensorProto, name: str) -> FileRange:
    if not tensor_refs.element_bits(tensor.data_type) or min(tensor.dims, default=0) < 0:
        raise BuildError(
            f'{name} keeps "{tensor.name}" in another file, but its type and shape give it no size',
            fix="export the model again",
        )
    try:
        return tensor_refs.range_of(tensor, Path())
    except BuildError as error:
        raise BuildError(f"{name} is damaged: {error.what}", fix=error.fix) from None


def _embed(tensor: onnx.TensorProto, folder: Path) -> None:
    span = tensor_refs.range_of(tensor, folder)
    tensor_refs.embed(tensor, tensor_refs.read_range(span))
