"""Weights that moved further than rounding explains. Outputs can hide that among a lossy step's own errors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.checks.link import Link
from pipeline.checks.snapshot import Snapshot
from pipeline.graph import names, tensor_refs, walk
from pipeline.graph.weights import Array
from pipeline.graph.wire import FileRange

_PRECISION: dict[int, float] = {
    onnx.TensorProto.DOUBLE: 2**-20,
    onnx.TensorProto.FLOAT: 2**-20,
    onnx.TensorProto.FLOAT16: 2**-10,
    onnx.TensorProto.BFLOAT16: 2**-7,
}
_INT8_STEP = 1 / 127
_CLAMPED_BELOW, _CLAMPED_ABOVE = 2e-7, 1e4  # converters move what FP16 holds badly to such limits
_SAMPLED_VALUES = 1 << 16


def drifted_weight(link: Link, wanted: list[str]) -> str:
    """What is wrong with the first weight that differs although the node that reads it has not changed."""
    new = {tensor.name: tensor for tensor in link.after.model.graph.initializer if tensor.data_type in _PRECISION}
    old = {tensor.name: tensor for tensor in link.before.model.graph.initializer if tensor.data_type in _PRECISION}
    changed = {name for name in new if name in old and new[name].dims == old[name].dims and new[name] != old[name]}
    if not changed:
        return ""
    former = {_signature(node, link.before) for node in link.before.model.graph.node}
    for node in names.upstream(link.after.model.graph, wanted):
        suspects = [name for name in node.input if name in changed]
        if suspects and _signature(node, link.after) in former:
            for name in suspects:
                changed.discard(name)
                if fault := _compare(old[name], new[name], link):
                    return f'"{node.output[0]}" of {walk.label(node)} differs, since its weight "{name}" {fault}'
    return ""


def _signature(node: onnx.NodeProto, snapshot: Snapshot) -> tuple[Any, ...]:
    def uncast(name: str) -> str:
        while (producer := snapshot.producers.get(name)) is not None and producer.op_type == "Cast":
            name = producer.input[0]
        return name

    settings = sorted(attribute.SerializeToString() for attribute in node.attribute)
    return node.op_type, tuple(map(uncast, node.input)), node.output[0] if node.output else "", *settings


def _compare(old: onnx.TensorProto, new: onnx.TensorProto, link: Link) -> str:
    folder = link.before.folder
    relative, slack = max(_PRECISION[old.data_type], _PRECISION[new.data_type]), _CLAMPED_BELOW
    with np.errstate(all="ignore"):
        if link.stage.changes == "precision" and old.data_type == new.data_type:
            slack += _INT8_STEP * max(np.abs(np.nan_to_num(part)).max(initial=0) for part in _parts(old, folder))
        was, now = next(_parts(old, folder)), next(_parts(new, folder))
        errors = np.abs(was - now)
        beyond = (errors > relative * np.abs(was) + slack) & (np.abs(was) < _CLAMPED_ABOVE)
    if not beyond.any():
        return ""
    at = np.where(beyond, errors, 0).argmax()
    return f"differs by {errors[at]:.3g} ({now[at]:.6g} instead of {was[at]:.6g}), which rounding does not explain"


def _parts(tensor: onnx.TensorProto, folder: Path) -> Iterator[Array]:
    """The tensor's values, flat, a piece at a time."""
    if not tensor_refs.is_lazy(tensor):
        values = numpy_helper.to_array(tensor).ravel().astype(np.float64)
        yield from np.split(values, range(_SAMPLED_VALUES, values.size, _SAMPLED_VALUES))
        return
    span, dtype = tensor_refs.range_of(tensor, folder), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    piece = _SAMPLED_VALUES * dtype.itemsize
    for start in range(0, span.length, piece):
        data = tensor_refs.read_range(FileRange(span.path, span.offset + start, min(piece, span.length - start)))
        yield np.frombuffer(data, dtype).astype(np.float64)
