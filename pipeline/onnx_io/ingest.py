"""Turning a source file into the skeleton that every chain of steps starts from."""

from collections.abc import Callable
from pathlib import Path

import onnx

from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.external import locate_external
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.side_tensors import embed_side_tensors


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
