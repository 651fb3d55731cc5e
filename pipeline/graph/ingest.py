"""Turning a source file into the skeleton that every chain of steps starts from."""

from collections.abc import Callable
from pathlib import Path

import onnx

from pipeline.errors import BuildError
from pipeline.graph import tensor_refs
from pipeline.graph.reader import external_tensors, read_model, safe_location
from pipeline.graph.side_tensors import embed_side_tensors
from pipeline.graph.wire import FileRange
from pipeline.store.sniff import describe_stand_in


def ingest(blob: Path, name: str, data_blob: Callable[[str], Path]) -> tuple[onnx.ModelProto, bool]:
    """The skeleton of the model stored in `blob`, and whether that file holds all of its weights.

    `data_blob` finds the stored copy, beside `blob`, of an external-data file. `name` is what errors call the model.
    """
    model = read_model(blob, name=name)
    external = locate_external(model, blob, name, data_blob)
    for tensor, span in external:
        if tensor_refs.is_large(tensor):
            tensor_refs.refer(tensor, span.path.name, span.offset, span.length)
        else:
            tensor_refs.embed(tensor, tensor_refs.read_range(span))
    embed_side_tensors(model, blob.parent)
    return model, not external


def locate_external(
    model: onnx.ModelProto, path: Path, name: str, find: Callable[[str], Path]
) -> list[tuple[onnx.TensorProto, FileRange]]:
    """Each external tensor of the model just read from `path`, with its bytes in the file that `find` gives."""
    files: dict[str, tuple[Path, int]] = {}
    located = []
    for tensor in external_tensors(model, path):
        location = safe_location(tensor_refs.location(tensor), name)
        if location not in files:
            file = find(location)
            files[location] = file, file.stat().st_size
        file, size = files[location]
        span, needed = _stated_range(tensor, name), tensor_refs.byte_size(tensor)
        if span.offset + span.length > size or span.length < needed:
            what, fix = describe_stand_in(file) or (
                "it is cut short or belongs to another model",
                "download or export the model and its data again",
            )
            raise BuildError(
                f'"{location}" does not hold all of "{tensor.name}": {what}',
                details=[f"{name} wants {needed} bytes from byte {span.offset} of {size}"],
                fix=fix,
            )
        located.append((tensor, FileRange(file, span.offset, needed)))
    return located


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
