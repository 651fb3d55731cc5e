"""Finding a node that still holds the size which an axis had when the model was traced, and that runs all the same.

At a new size the source is no oracle, since it has the same nodes. So each node is held against itself: what it does to
its input's shape at the old size must be what it does at the new one.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.checks.model_file import ModelFile, Values
from pipeline.graph import dataflow, declared, operators
from pipeline.graph.inference import infer_shapes
from pipeline.graph.interface import fed_inputs
from pipeline.graph.op_groups import CASTS, RESHAPING
from pipeline.graph.value_info import recorded_types
from pipeline.onnx_io import tensor_refs, walk
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied

Sizes = tuple[int, ...]
Shapes = Mapping[str, Sizes]

_SAME_VALUES = RESHAPING | CASTS
_WIDEST_WINDOW = 3
"""A MaxPool that is no wider covers a whole axis by chance."""


@dataclass(frozen=True)
class _Node:
    """A node, with the shapes of its graph at the old size and at the new."""

    proto: onnx.NodeProto
    old: Shapes
    new: Shapes
    constants: Mapping[str, onnx.TensorProto]
    writers: Mapping[str, onnx.NodeProto]
    former_sizes: set[int]
    """The old size of each axis that changed, up to this node."""

    def shapes(self, name: str) -> tuple[Sizes, Sizes]:
        old, new = self.old.get(name), self.new.get(name)
        return (old, new) if old is not None and new is not None and len(old) == len(new) else ((), ())

    @property
    def given(self) -> tuple[Sizes, Sizes]:
        return self.shapes(self.proto.input[0])

    @property
    def written(self) -> tuple[Sizes, Sizes]:
        return self.shapes(self.proto.output[0])

    def values(self, position: int, attribute: str = "") -> list[float]:
        """The numbers of an operand or attribute. Empty unless they are stored in the model."""
        for each in self.proto.attribute:
            if each.name == attribute:
                return list(np.ravel(onnx.helper.get_attribute_value(each)))
        name = self.proto.input[position] if position < len(self.proto.input) else ""
        tensor = self.constants.get(self.source(name))
        if tensor is None or tensor_refs.is_lazy(tensor) or tensor.data_type == onnx.TensorProto.STRING:
            return []
        return list(numpy_helper.to_array(tensor).ravel().tolist())

    def source(self, name: str) -> str:
        """The tensor whose values `name` holds."""
        while name in self.writers and self.writers[name].op_type in _SAME_VALUES:
            name = self.writers[name].input[0]
        return name

    def changed(self, axis: float) -> tuple[int, int] | None:
        """The old and the new size of that axis of the first input, if they differ."""
        old, new = self.given
        at = int(axis)
        return (old[at], new[at]) if -len(old) <= at < len(old) and old[at] != new[at] else None


def node_with_old_size(file: ModelFile, names: Sequence[str], old: Values, new: Values) -> onnx.NodeProto | None:
    """The first such node that the tensors `names` need. `old` and `new` are feeds of the two sizes."""
    needed = dataflow.upstream(file.model.graph, names)
    nested = operators.holding(file.model, lambda node: node.op_type in _RULES)
    if not any(map(nested, needed)):
        return None
    sizing = [node for node in needed if node.op_type in _MEASURED and walk.is_standard(node)]
    watched = [name for node in sizing for name in (*node.input[:1], *node.output[:1])]
    measured: list[dict[str, Sizes]] = [{}, {}]
    with suppress(Refused, ChildDied):
        measured = file.shapes([old, new], list(dict.fromkeys(watched)))
    model = file.inlined
    inferred = [_inferred(model, feed, shapes) for feed, shapes in zip((old, new), measured, strict=True)]
    former: set[int] = set()
    graphs = walk.graphs(model.graph)
    constants = {name: tensor for graph in graphs for name, tensor in operators.stored_tensors(graph).items()}
    writers = {name: node for graph in graphs for node in graph.node for name in node.output}
    live = dataflow.upstream(model.graph, names)
    live_names = {name for node in live for name in node.output}
    live_names |= {
        name for node in live for body in walk.subgraphs(node) for each in walk.nodes_in(body) for name in each.output
    }
    for index, graph in enumerate(graphs):
        before, after = (ChainMap(each[index], *each) for each in inferred)
        own = ChainMap(operators.stored_tensors(graph), constants)
        for node in filter(walk.is_standard, graph.node):
            seen = _Node(node, before, after, own, writers, former)
            former.update(was for name in node.input for was, now in zip(*seen.shapes(name), strict=True) if was != now)
            rule = _RULES.get(node.op_type)
            if rule and live_names.intersection(node.output) and rule(seen):
                return node
    return None


def _inferred(model: onnx.ModelProto, feed: Values, measured: dict[str, Sizes]) -> list[dict[str, Sizes]]:
    """The shapes in each graph. No run shows those inside a subgraph or a function."""
    model = deepcopy(model)
    for value in fed_inputs(model.graph):
        if isinstance(feed.get(value.name), np.ndarray):
            declared.set_shape(value.type, feed[value.name].shape)
    found: list[dict[str, Sizes]] = []
    for graph in walk.graphs(infer_shapes(model, ignore="value_info", data_prop=True).graph):
        tensors = {name: kind for name, kind in recorded_types(graph).items() if kind.HasField("tensor_type")}
        static = {name: declared.axes(kind) for name, kind in tensors.items() if declared.is_static(kind)}
        found.append({name: tuple(axis.dim_value for axis in axes) for name, axes in static.items()})
    found[0] |= measured
    return found


def _reshape(node: _Node) -> bool:
    """A Reshape splits and joins runs of axes. It is stale if it does that to other runs at the new size."""
    (was, given), (wrote, writes) = node.given, node.written
    if was == given or not wrote or 0 in (*was, *given):
        return False
    old_in, new_in, old_out, new_out = map(_running_products, (was, given, wrote, writes))
    runs = [1]
    for count in sorted(set(old_in) & set(old_out) - {1}):
        ours = {new for old, new in zip(old_in, new_in, strict=True) if old == count}
        if ours.isdisjoint(new for old, new in zip(old_out, new_out, strict=True) if old == count):
            return True
        runs.append(count)
    grew_in, grew_out = (
        [at for at, size in enumerate(old) if size == 1 != new[at]] for old, new in (node.given, node.written)
    )
    if not grew_out and any(writes[at : at + 1] == (1,) for at in grew_in):
        return True
    if not node.values(1, "shape"):
        return False
    if grew_out and not grew_in:
        return True
    for start, stop in pairwise(runs):
        axes = [at for at, size in enumerate(wrote) if size > 1 and start < old_out[at] <= stop]
        stays = [wrote[at] for at in axes if wrote[at] == writes[at]]
        kept = [size for at, size in enumerate(was) if size == given[at] and start < old_in[at] <= stop]
        if len(stays) < len(axes) and any(size in node.former_sizes and math.prod(kept) % size for size in stays):
            return True
    return False


def _running_products(shape: Sizes) -> list[int]:
    return [math.prod(shape[: at + 1]) for at in range(len(shape))]


def _resize(node: _Node) -> bool:
    """It still scales up to the old size. Scaling down to a size of its own is what a model may be meant to do."""
    axes = zip(*node.given, *node.written, strict=False)
    return any(
        was != given and wrote == writes >= was and wrote in node.former_sizes | {2 * was}
        for was, given, wrote, writes in axes
    )


def _pool(node: _Node) -> bool:
    """Exporters write global pooling as a window of the traced size."""
    axes = zip(node.values(1, "kernel_shape"), *(shape[2:] for shape in (*node.given, *node.written)), strict=False)
    narrowest = 1 if node.proto.op_type == "AveragePool" else _WIDEST_WINDOW
    return any(narrowest < window == was != given and wrote == 1 for window, was, given, wrote, _ in axes)


def _slice(node: _Node) -> bool:
    """It ends, or begins, at the old end of the axis or just before it."""
    starts, ends = node.values(1, "starts"), node.values(2, "ends")
    for at, axis in enumerate(node.values(3, "axes") or range(max(len(starts), len(ends)))):
        if sizes := node.changed(axis):
            was, now = sizes
            if any(1 < end < now and end in (was, was - 1) for end in ends[at : at + 1]):
                return True
            if any(1 < start == was - 1 for start in starts[at : at + 1]):
                return True
    return False


def _gather(node: _Node) -> bool:
    """It takes what was the last position."""
    sizes = node.changed(walk.int_attribute(node.proto, "axis"))
    return sizes is not None and 0 < max(node.values(1), default=0) == sizes[0] - 1


def _top_k(node: _Node) -> bool:
    """A sort, which is written as the top of the whole axis."""
    sizes = node.changed(next(iter(node.values(2, "axis")), -1))
    return sizes is not None and sizes[0] > 1 and node.values(1, "k") == [sizes[0]]


def _recurrence(node: _Node) -> bool:
    sizes = node.changed(walk.int_attribute(node.proto, "layout"))
    return sizes is not None and max(node.values(4), default=0) == sizes[0]


def _loop(node: _Node) -> bool:
    """It makes one round for each old position of a tensor that it reads."""
    axes = (axis for name in dataflow.reads(node.proto) for axis in zip(*node.shapes(name), strict=True))
    return any(was != now and node.values(0) == [was] for was, now in axes)


def _scale(node: _Node) -> bool:
    """A mean, which is written as a sum and a division by the old count."""
    for data, factor in ((0, 1), (1, 0)) if node.proto.op_type == "Mul" else ((0, 1),):
        total = node.writers.get(node.source(node.proto.input[data]))
        if total is None or total.op_type != "ReduceSum" or len(values := node.values(factor)) != 1:
            continue
        pairs = zip(node.shapes(total.input[0]), node.shapes(total.output[0]), strict=True)
        old, new = (math.prod(given) / (math.prod(written) or 1) for given, written in pairs)
        divisor = values[0] if node.proto.op_type == "Div" else 1 / (values[0] or math.inf)
        if new != old > 1 and math.isclose(divisor, old, rel_tol=1e-3):
            return True
    return False


_RULES: dict[str, Callable[[_Node], bool]] = {
    "Reshape": _reshape,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("AveragePool", "MaxPool", "LpPool"), _pool),
    "Slice": _slice,
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    "TopK": _top_k,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrence),
    "Loop": _loop,
    **dict.fromkeys(("Div", "Mul"), _scale),
}
_MEASURED = _RULES.keys() - {"Loop", "Div", "Mul"} | {"ReduceSum"}
"""The operators whose shapes the rules read."""
