"""Rules for reductions and running totals."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering


@lowering("ReduceL1", "ReduceSumSquare", "ReduceL2", "ReduceLogSum")
def reduce_by_sum(edit: Rewriter, node: gs.Node) -> Value:
    """ReduceL1 = Σ|x|, ReduceSumSquare = Σx², ReduceL2 = √Σx², and ReduceLogSum = log Σx."""
    x = node.inputs[0]
    terms = x if node.op == "ReduceLogSum" else edit.Abs(x) if node.op == "ReduceL1" else edit.Mul(x, x)
    total = _alike(edit, node, "ReduceSum", terms)
    return edit.Sqrt(total) if node.op == "ReduceL2" else edit.Log(total) if node.op == "ReduceLogSum" else total


@lowering("ReduceMin", "ReduceMax", keeps_operator=True)
def reduce_booleans(edit: Rewriter, node: gs.Node) -> Value:
    """All are true if the least is above 0, as a number, and any is if the largest is."""
    if edit.dtype(node.inputs[0]) != np.bool_:
        raise NotApplicable
    return edit.Greater(_alike(edit, node, node.op, edit.cast(node.inputs[0], np.int32)), 0)


@lowering("ReduceMin")
def reduce_min(edit: Rewriter, node: gs.Node) -> Value:
    """min x = -max -x, for floats."""
    if not edit.is_float(node.inputs[0]):
        raise Declined("its input is not a float")
    return edit.Mul(_alike(edit, node, "ReduceMax", edit.Mul(node.inputs[0], -1)), -1)


@lowering("ReduceLogSumExp")
def log_sum_exp(edit: Rewriter, node: gs.Node) -> Value:
    """log Σ exp x = m + log Σ exp(x - m), where m is the largest x, or 0 if that is infinite."""
    x = node.inputs[0]
    largest = _alike(edit, node, "ReduceMax", x, keepdims=1)
    shift = edit.Where(edit.Less(edit.Abs(largest), math.inf), largest, 0)
    total = _alike(edit, node, "ReduceSum", edit.Exp(edit.Sub(x, shift)), keepdims=1)
    return _alike(edit, node, "ReduceMax", edit.Add(edit.Log(total), shift))


@lowering("ReduceLogSumExp")
def log_sum_exp_by_softmax(edit: Rewriter, node: gs.Node) -> Value:
    """log Σ exp x = max x - max LogSoftmax(x), or max x if that is infinite. It goes one axis at a time."""
    x, axes = node.inputs[0], _axes(edit, node)
    for axis in axes:
        largest = edit.ReduceMax(x, axes=axis)
        total = edit.Sub(largest, edit.ReduceMax(edit.LogSoftmax(x, axis=axis), axes=axis))
        x = edit.Where(edit.Less(edit.Abs(largest), math.inf), total, largest)
    return _squeezed(edit, node, x, axes)


@lowering("ReduceProd")
def reduce_prod(edit: Rewriter, node: gs.Node) -> Value:
    """The product along an axis of fixed size is that of its two halves, again and again."""
    x, axes = node.inputs[0], _axes(edit, node)
    for axis in axes:
        if not (size := edit.size(node.inputs[0], axis)):
            raise Declined("its input is empty")
        while size > 1:
            half, odd = divmod(size, 2)
            product = edit.Mul(edit.slice(x, axis, 0, half), edit.slice(x, axis, half, 2 * half))
            x, size = (
                edit.Concat(product, edit.slice(x, axis, size - 1, size), axis=axis) if odd else product,
                half + odd,
            )
    return _squeezed(edit, node, x, axes)


@lowering("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", keeps_operator=True)
def reduce_chosen_axes(edit: Rewriter, node: gs.Node) -> Value:
    """Axes that are omitted or empty are all the axes, or none with noop_with_empty_axes."""
    given = edit.argument(node, "axes")
    if given is not None and (not isinstance(given, gs.Tensor) or edit.shape(given) != [0]):
        raise NotApplicable
    x = node.inputs[0]
    if edit.argument(node, "noop_with_empty_axes") or not edit.rank(x):
        return x
    return edit.add(node.op, x, axes=list(range(edit.rank(x))), keepdims=edit.argument(node, "keepdims"))


@lowering("CumSum", "CumProd")
def running_total(edit: Rewriter, node: gs.Node) -> Value:
    """Adding x shifted by 1, then by 2, 4 and so on gives the running sum. An axis that is fed chooses among all."""
    x, axis = node.inputs
    if (known := edit.constant(axis)) is not None:
        return _running(edit, node, int(known.item()) % edit.rank(x))
    result, rank = _running(edit, node, 0), edit.rank(x)
    for each in range(1, rank):
        is_chosen = edit.Or(edit.Equal(axis, each), edit.Equal(axis, each - rank))
        result = edit.Where(is_chosen, _running(edit, node, each), result)
    return result


@lowering("Hardmax")
def hardmax(edit: Rewriter, node: gs.Node) -> Value:
    """1 at the position of the first largest value. Before opset 13, the axes from `axis` on count as one."""
    x = node.inputs[0]
    axis = edit.argument(node, "axis") % edit.rank(x)
    rows = edit.Flatten(x, axis=axis) if edit.opset < 13 else x
    axis = 1 if edit.opset < 13 else axis
    positions = np.arange(edit.size(rows, axis)).reshape(-1, *[1] * (edit.rank(rows) - axis - 1))
    chosen = edit.cast(edit.Equal(edit.ArgMax(rows, axis=axis), positions), edit.type_of(x))
    return chosen if rows is x else edit.reshape(chosen, edit.sizes(x))


@lowering("ArgMax", "ArgMin", keeps_operator=True)
def last_index(edit: Rewriter, node: gs.Node) -> Value:
    """The last position of the largest value = n - 1 - its first position in the reversed axis."""
    if not edit.argument(node, "select_last_index"):
        raise NotApplicable
    x, axis = node.inputs[0], edit.argument(node, "axis")
    last = edit.size(x, axis) - 1
    backwards = edit.Gather(x, np.arange(last, -1, -1), axis=axis)
    return edit.Sub(last, edit.add(node.op, backwards, axis=axis, keepdims=edit.argument(node, "keepdims")))


def _alike(edit: Rewriter, node: gs.Node, op: str, x: Value, **changes: int) -> Value:
    """Another reduction, over the node's axes."""
    settings = {name: edit.argument(node, name) for name in ("axes", "keepdims", "noop_with_empty_axes")}
    return edit.add(op, x, **settings | changes)


def _axes(edit: Rewriter, node: gs.Node) -> list[int]:
    axes, rank = edit.fixed(node, "axes"), edit.rank(node.inputs[0])
    if axes is None or not axes.size:
        return [] if edit.argument(node, "noop_with_empty_axes") else list(range(rank))
    return sorted({int(axis) % rank for axis in axes.ravel()})


def _squeezed(edit: Rewriter, node: gs.Node, x: Value, axes: list[int]) -> Value:
    return x if edit.argument(node, "keepdims") or not axes else edit.Squeeze(x, axes)


def _running(edit: Rewriter, node: gs.Node, axis: int) -> Value:
    x = node.inputs[0]
    sizes, (op, neutral) = edit.sizes(x), ("Add", 0) if node.op == "CumSum" else ("Mul", 1)
    size, reverse = sizes[axis], edit.argument(node, "reverse")

    def shifted(value: Value, by: int) -> Value:
        shape = [*sizes[:axis], by, *sizes[axis + 1 :]]
        filler = edit.ConstantOfShape(shape, value=edit.like(x, neutral))
        if by == size:
            return filler
        parts = (
            [edit.slice(value, axis, by, size), filler] if reverse else [filler, edit.slice(value, axis, 0, size - by)]
        )
        return edit.concat(parts, axis)

    total = shifted(x, 1) if edit.argument(node, "exclusive") and size else x
    for power in range(max(size - 1, 0).bit_length()):
        total = edit.add(op, total, shifted(total, 1 << power))
    return total
