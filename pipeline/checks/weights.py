"""Finding weights that moved further than rounding explains, which a tolerance could hide, or no sample may reach."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.checks.tolerance import ROUNDING
from pipeline.checks.transition import Transition
from pipeline.graph import dataflow, operators
from pipeline.graph.declared import LARGEST_RANK
from pipeline.graph.op_groups import GATHERING
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array
from pipeline.store.files import read_chunks
from pipeline.util.text import node_handle

_PRECISION: dict[int, float] = {
    onnx.TensorProto.DOUBLE: 2**-20,
    onnx.TensorProto.FLOAT: 2**-20,
    onnx.TensorProto.FLOAT16: 2**-10,
    onnx.TensorProto.BFLOAT16: 2**-7,
}
_INT8_ERROR = 0.01  # of the largest weight: a little more than one step
_CLAMPED_BELOW, _CLAMPED_ABOVE = 2e-7, 1e4  # converters move what FP16 holds badly to such limits
_PIECE_VALUES = 1 << 16

NodeContext = tuple[object, ...]
"""A node's operator, attributes and neighbours. A fusion may change the node's weights, but then changes this too."""


@dataclass(frozen=True)
class WeightedNode:
    node: onnx.NodeProto
    weights: dict[int, tuple[str, onnx.TensorProto]]
    """By position among the node's inputs."""


@dataclass(frozen=True)
class Drift:
    text: str
    node: str
    is_in_part_of_a_table: bool


def drifted_weight(transition: Transition, wanted: list[str]) -> str:
    """What is wrong with the first weight that differs although its node and that node's neighbours are the same."""
    former = _layers(transition.before.model)
    dead = transition.after.producers.keys() - {
        name for node in dataflow.upstream(transition.after.model.graph, wanted) for name in node.output
    }
    faults = [
        found
        for place, layer in _layers(transition.after.model).items()
        if place in former and not dead.issuperset(layer.node.output)
        for found in _drifts(former[place], layer, transition)
    ]
    # Scaling one layer up and another down is sound algebra, and FP32 outputs are sharp enough to judge that.
    may_cancel = transition.tolerance <= ROUNDING and len({drift.node for drift in faults}) > 1
    return next((drift.text for drift in faults if drift.is_in_part_of_a_table or not may_cancel), "")


def _layers(model: onnx.ModelProto) -> dict[NodeContext, WeightedNode]:
    return {place: layer for root in walk.roots(model) for place, layer in _layers_in(root, (), {})}


def _layers_in(
    body: walk.Body, path: NodeContext, outer: Mapping[str, onnx.TensorProto]
) -> Iterator[tuple[NodeContext, WeightedNode]]:
    constants = ChainMap(operators.stored_tensors(body), outer)  # type: ignore[arg-type]
    path = path if isinstance(body, onnx.GraphProto) else operators.function_id(body)
    uncast: dict[str, str] = {}
    writers: dict[str, NodeContext] = {}
    readers: dict[str, set[NodeContext]] = defaultdict(set)
    computing = []
    for node in body.node:
        inputs = [uncast.get(name, name) for name in node.input]
        if node.op_type == "Cast":
            uncast[node.output[0]] = inputs[0]
        elif node.op_type != "Constant" and node.output:
            identity = node.op_type, node_handle(node.name, node.output)
            computing.append((node, identity, inputs))
            # An Add behind a layer that became INT8 holds that layer's bias, which a quantizer corrects.
            is_quantized = any(writers.get(name, ())[:1] == ("DequantizeLinear",) for name in inputs)
            writers |= dict.fromkeys(
                node.output, (*identity, is_quantized and node.op_type in ("MatMul", "Gemm", "Conv"))
            )
            for name in inputs:
                readers[name].add(identity)
    for node, identity, inputs in computing:
        for index, subgraph in enumerate(walk.subgraphs(node)):
            yield from _layers_in(subgraph, (*path, identity, index), constants)
        weights = {index: (name, constants[name]) for index, name in enumerate(inputs) if name in constants}
        if weights := {index: entry for index, entry in weights.items() if _holds_values(node, index, entry[1])}:
            settings = frozenset(each.SerializeToString() for each in node.attribute if not each.HasField("g"))
            neighbours = tuple(map(writers.get, inputs)), *(frozenset(readers[name]) for name in node.output if name)
            yield (*path, identity, settings, neighbours), WeightedNode(node, weights)


def _holds_values(node: onnx.NodeProto, index: int, tensor: onnx.TensorProto) -> bool:
    """Integers are mostly sizes and axes, which a step may spell in other ways."""
    return tensor.data_type in _PRECISION or (_is_table(node, index) and math.prod(tensor.dims) > LARGEST_RANK)


def _is_table(node: onnx.NodeProto, index: int) -> bool:
    """Whether a run reads only a part of this operand."""
    return index == 0 and node.op_type in GATHERING | {"Slice"}


def _drifts(former: WeightedNode, layer: WeightedNode, transition: Transition) -> Iterator[Drift]:
    folder = transition.before.folder
    for index, (name, new) in layer.weights.items():
        _, old = former.weights.get(index, (name, new))
        is_alike = old.dims == new.dims or math.prod(old.dims) == math.prod(new.dims) == 1
        if not is_alike or old == new:
            continue
        are_floats = old.data_type in _PRECISION and new.data_type in _PRECISION
        is_partial = _is_table(layer.node, index) and _differs_in_part(old, new, folder)
        if not (are_floats or (is_partial and transition.stage.changes != "precision")):
            continue
        if fault := _compare(old, new, transition) if are_floats else "has other values in some places":
            tensor, node = f'the first tensor that differs, "{layer.node.output[0]}"', walk.label(layer.node)
            yield Drift(f'{tensor}, comes from {node}, whose weight "{name}" {fault}', node, is_partial)


def _differs_in_part(old: onnx.TensorProto, new: onnx.TensorProto, folder: Path) -> bool:
    """Whether most values stayed and some did not. Scaling or reordering a table moves nearly all."""
    if not all(_is_plain(tensor) for tensor in (old, new)):
        return False
    changed = filled = 0
    for was, now in zip(_pieces(old, folder, None), _pieces(new, folder, None), strict=True):
        changed += int(np.sum((was != now) & (was == was)))  # NaN equals nothing
        filled += was.size if was.dtype.kind in "Ob" else int(np.sum((was != 0) | (now != 0)))
    return 0 < changed <= filled / 2


def _is_plain(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type == tensor.STRING or tensor_refs.element_bits(tensor.data_type) >= 8


def _compare(old: onnx.TensorProto, new: onnx.TensorProto, transition: Transition) -> str:
    folder = transition.before.folder
    relative, slack = max(_PRECISION[old.data_type], _PRECISION[new.data_type]), _CLAMPED_BELOW
    with np.errstate(all="ignore"):
        if transition.stage.changes == "precision" and old.data_type == new.data_type:
            slack += _INT8_ERROR * _largest(_pieces(old, folder))
        for was, now in zip(_pieces(old, folder), _pieces(new, folder), strict=True):
            errors, sizes = np.abs(was - now), np.abs(was)
            beyond = (errors > relative * sizes + slack) & (sizes < _CLAMPED_ABOVE)
            beyond |= np.isnan(now) & ~np.isnan(was)  # its error is NaN too, which exceeds nothing
            if beyond.any():
                at = np.where(beyond, errors, 0).argmax()
                values = f"{now[at]:.6g} instead of {was[at]:.6g}"
                return f"differs by {errors[at]:.3g} ({values}), which rounding does not explain"
    return ""


def _largest(pieces: Iterable[Array]) -> float:
    return max((float(np.abs(np.nan_to_num(piece)).max()) for piece in pieces), default=0)


def _pieces(tensor: onnx.TensorProto, folder: Path, as_type: type | None = np.float32) -> Iterator[Array]:
    """The tensor's values, flat, a few at a time."""
    if not tensor_refs.is_lazy(tensor):
        values = numpy_helper.to_array(tensor).ravel()
        values = values.astype(as_type or values.dtype)
        yield from (values[start : start + _PIECE_VALUES] for start in range(0, values.size, _PIECE_VALUES))
        return
    span, dtype = tensor_refs.range_of(tensor, folder), onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    for data in read_chunks(span.path, span.offset, span.length, _PIECE_VALUES * dtype.itemsize):
        yield np.frombuffer(data, dtype).astype(as_type or dtype, copy=False)
