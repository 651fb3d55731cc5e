"""Rules for nodes whose axes are an input of the model. They turn the axes into the sizes of a Reshape."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.dataflow import reachable
from pipeline.graph.op_groups import MEASURING
from pipeline.graph.surgeon.lookup import is_op
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering

_MOST_PAIRS = 4
"""TensorRT takes up to 8 axes."""


@lowering("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", keeps_operator=True)
def reduce_fed_axes(edit: Rewriter, node: gs.Node) -> Value:
    """Each axis of size n becomes 1 by n if it is chosen, and else n by 1. The second of each pair is reduced."""
    x, axes = node.inputs[0], _fed_axes(edit, node)
    rank, count = edit.rank(x), edit.size(axes, 0)
    if not count <= rank <= _MOST_PAIRS:
        raise Declined(f"its axes are fed, and its input has more than {_MOST_PAIRS} axes or fewer than those")
    chosen, sizes = _chosen(edit, axes, rank), edit.Shape(x)
    kept = edit.Sub(1, chosen)
    pairs = edit.stack([edit.Add(edit.Mul(sizes, kept), chosen), edit.Add(edit.Mul(sizes, chosen), kept)], 1)
    paired = edit.Reshape(x, edit.Reshape(pairs, [2 * rank]), allowzero=1)
    result = edit.add(node.op, paired, axes=list(range(1, 2 * rank, 2)), keepdims=0)
    return result if edit.argument(node, "keepdims") else _without(edit, result, sizes, chosen, rank - count)


@lowering("Squeeze", "Unsqueeze")
def reshape_by_fed_axes(edit: Rewriter, node: gs.Node) -> Value:
    """A Reshape to the sizes without the chosen axes, or with a 1 at each of them."""
    x, axes = node.inputs[0], _fed_axes(edit, node)
    rank, count = edit.rank(x), edit.size(axes, 0)
    if node.op == "Squeeze":
        return _without(edit, x, edit.Shape(x), _chosen(edit, axes, rank), rank - count)
    chosen = _chosen(edit, axes, rank + count)
    placed = edit.Mul(_places(edit, chosen, rank), edit.Unsqueeze(edit.Shape(x), 1))
    return edit.Reshape(x, edit.Add(edit.ReduceSum(placed, axes=0, keepdims=0), chosen), allowzero=1)


def _fed_axes(edit: Rewriter, node: gs.Node) -> gs.Tensor:
    """Axes that follow from constants and shapes are left to folding."""
    axes = edit.argument(node, "axes")
    if not isinstance(axes, gs.Tensor) or edit.constant(axes) is not None or edit.rank(axes) != 1:
        raise NotApplicable

    def sources(each: gs.Node) -> list[gs.Node]:
        return [] if is_op(each, *MEASURING) else [source for tensor in each.inputs for source in tensor.inputs]

    ahead = reachable(axes.inputs, sources)
    read = [x for each in edit.scope.nodes if id(each) in ahead and not is_op(each, *MEASURING) for x in each.inputs]
    fed = {id(each) for each in edit.graph.inputs if isinstance(each, gs.Variable)}
    if fed.isdisjoint(map(id, [axes, *read])) or not edit.size(axes, 0):
        raise NotApplicable
    return axes


def _chosen(edit: Rewriter, axes: gs.Tensor, rank: int) -> Value:
    """1 for each axis that is listed, and 0 for the others."""
    column, positions = edit.Unsqueeze(axes, 1), np.arange(rank)
    hits = edit.Or(edit.Equal(column, positions), edit.Equal(column, positions - rank))
    return edit.ReduceMax(edit.cast(hits, np.int64), axes=0, keepdims=0)


def _places(edit: Rewriter, chosen: Value, count: int) -> Value:
    """A row for each of the `count` axes that are not chosen, with a 1 in that axis's column."""
    kept = edit.Sub(1, chosen)
    before = edit.ReduceSum(edit.Mul(kept, np.tri(edit.size(chosen, 0), k=-1, dtype=np.int64)), axes=1, keepdims=0)
    return edit.Mul(edit.cast(edit.Equal(before, np.arange(count)[:, None]), np.int64), kept)


def _without(edit: Rewriter, x: Value, sizes: Value, chosen: Value, rank: int) -> Value:
    if not rank:
        return edit.Reshape(x, np.zeros(0, np.int64))
    return edit.Reshape(
        x, edit.ReduceSum(edit.Mul(_places(edit, chosen, rank), sizes), axes=1, keepdims=0), allowzero=1
    )
