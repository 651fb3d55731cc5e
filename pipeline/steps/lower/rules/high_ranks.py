"""The rule for tensors of more than 4 axes, which attention and windows pass through and some backends lack.

Each node is rewritten on its own: it reads the tensor from before the Reshape that raised its rank, works with fewer
axes, and ends in such a Reshape itself. Once all readers are rewritten, those Reshapes are left unread.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.op_groups import RESHAPING
from pipeline.graph.surgeon.lookup import is_op, operator_of, writer
from pipeline.graph.surgeon.lowering import ANY_OPERATOR, NotApplicable, Rewriter, Value, lowering

_HIGHEST_RANK = 4
_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Clip", "Cast", "Neg", "Abs", "Sqrt", "Exp", "Log"),
    *("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Softplus", "Reciprocal"),
)
_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")


@lowering(ANY_OPERATOR, keeps_operator=True)
def fewer_axes(edit: Rewriter, node: gs.Node) -> Value:
    """A node that reads a tensor reshaped to more than 4 axes does the same with neighbouring axes joined."""
    rewrite = _REWRITES.get(operator_of(node))
    if rewrite is None or not any(_is_raised(edit, x) for x in node.inputs):
        raise NotApplicable
    results = rewrite(edit, node)
    return [reshaped(edit, result, edit.sizes(old)) for result, old in zip(results, node.outputs, strict=True)]


def reshaped(edit: Rewriter, x: Value, shape: Sequence[int]) -> Value:
    """A Reshape that takes the place of those ahead of it."""
    return edit.reshape(_unshaped(x), shape)


def around(edit: Rewriter, x: Value, axis: int) -> Value:
    """With three axes: those before `axis`, that one, and those after it."""
    sizes = edit.sizes(x)
    axis %= len(sizes)
    return reshaped(edit, x, [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])


def _unshaped(x: Value) -> Value:
    while isinstance(x, gs.Tensor) and is_op(source := writer(x), *RESHAPING):
        x = source.inputs[0]
    return x


def _is_raised(edit: Rewriter, x: gs.Tensor) -> bool:
    source = _unshaped(x)
    return source is not x and len(edit.shape(x) or ()) > _HIGHEST_RANK >= len(edit.shape(source) or ())


def _transpose(edit: Rewriter, node: gs.Node) -> list[Value]:
    """Each run of axes that stays together moves to its place, by a swap of the middle two of four axes."""
    x, sizes = node.inputs[0], edit.sizes(node.inputs[0])
    now = [axis for axis, size in enumerate(sizes) if size != 1]
    wanted = [axis for axis in node.attrs.get("perm", range(len(sizes))[::-1]) if axis in now]
    for place, axis in enumerate(wanted):
        start = end = now.index(axis)
        if start == place:
            continue
        while end < len(now) and now[end] == wanted[place + end - start]:
            end += 1
        groups = now[:place], now[place:start], now[start:end], now[end:]
        x = reshaped(edit, x, [math.prod(sizes[each] for each in group) for group in groups])
        x = edit.Transpose(x, perm=[0, 2, 1, 3])
        now = [*groups[0], *groups[2], *groups[1], *groups[3]]
    return [x]


def _along_axis(edit: Rewriter, node: gs.Node) -> list[Value]:
    axis = edit.argument(node, "axis")
    x = around(edit, node.inputs[0], axis)
    if node.op == "Concat":
        return [edit.concat([x, *(around(edit, each, axis) for each in node.inputs[1:])], 1)]
    if node.op == "Split":
        lengths = [edit.size(each, axis) for each in node.outputs]
        return edit.add_with_outputs(len(lengths), "Split", x, split=lengths, axis=1)
    if node.op == "Gather":
        return [edit.Gather(x, edit.reshape(node.inputs[1], [-1]), axis=1)]
    if edit.opset < 13 or edit.sizes(x)[2] == 1:  # earlier, all axes from `axis` on count as one
        return [edit.add(node.op, reshaped(edit, x, [1, edit.size(x, 0), -1]), axis=-1)]
    return [edit.add(node.op, x, axis=1)]


def _slice(edit: Rewriter, node: gs.Node) -> list[Value]:
    x, sizes, starts = node.inputs[0], edit.sizes(node.inputs[0]), edit.fixed(node, "starts")
    axes, steps = edit.fixed(node, "axes", range(len(starts))), edit.fixed(node, "steps", [1] * len(starts))
    for axis, *bounds in zip(axes, starts, edit.fixed(node, "ends"), steps, strict=True):
        x = edit.slice(around(edit, reshaped(edit, x, sizes), int(axis)), 1, *map(int, bounds))
        sizes[axis] = edit.size(x, 1)
    return [x]


def _expand(edit: Rewriter, node: gs.Node) -> list[Value]:
    x, whole = node.inputs[0], edit.sizes(node.outputs[0])
    sizes = [1] * (len(whole) - edit.rank(x)) + edit.sizes(x)
    for axis, size in enumerate(whole):
        if size != sizes[axis]:
            x = edit.Expand(around(edit, reshaped(edit, x, sizes), axis), [1, size, 1])
            sizes[axis] = size
    return [x]


def _reduction(edit: Rewriter, node: gs.Node) -> list[Value]:
    x, sizes, axes = node.inputs[0], edit.sizes(node.inputs[0]), edit.fixed(node, "axes")
    if axes is None or not axes.size:
        raise NotApplicable
    for axis in axes.tolist():
        x = edit.add(node.op, around(edit, reshaped(edit, x, sizes), axis), axes=1)
        sizes[axis] = 1
    return [x]


def _elementwise(edit: Rewriter, node: gs.Node) -> list[Value]:
    operands = _joined(edit, node, 0)
    return [edit.add(node.op, *operands, **node.attrs)]


def _matmul(edit: Rewriter, node: gs.Node) -> list[Value]:
    if 1 in map(edit.rank, node.inputs):
        raise NotApplicable
    return [edit.MatMul(*_joined(edit, node, 2))]


def _joined(edit: Rewriter, node: gs.Node, kept: int) -> list[Value]:
    """The inputs, with the neighbouring axes joined along which they broadcast alike. The last `kept` axes stay."""
    whole = edit.sizes(node.outputs[0])
    shapes = {at: [1] * (len(whole) - edit.rank(x)) + edit.sizes(x) for at, x in enumerate(node.inputs) if x.name}
    inputs, count = list(node.inputs), len(whole) - kept

    def groups() -> list[list[int]]:
        axes = (axis for axis in range(count) if whole[axis] != 1)
        return [list(each) for _, each in itertools.groupby(axes, lambda a: [s[a] == 1 for s in shapes.values()])]

    for at, shape in shapes.items():
        values = edit.constant(inputs[at])
        if len(groups()) + kept > _HIGHEST_RANK and values is not None and values.size > 1:
            shapes[at] = [*whole[:count], *shape[count:]]
            inputs[at] = np.ascontiguousarray(np.broadcast_to(values, shapes[at]))
    joined = groups()
    if len(joined) + kept > _HIGHEST_RANK:
        raise Declined(f"its inputs broadcast along more than {_HIGHEST_RANK} groups of axes")
    for at, shape in shapes.items():
        if edit.rank(inputs[at]) > kept:
            sizes = [*(math.prod(shape[axis] for axis in group) for group in joined), *shape[count:]]
            inputs[at] = reshaped(edit, inputs[at], [1] * (_HIGHEST_RANK - len(sizes)) + sizes)
    return inputs


_REWRITES: dict[str, Callable[[Rewriter, gs.Node], list[Value]]] = {
    **dict.fromkeys(RESHAPING, lambda edit, node: [node.inputs[0]]),
    **dict.fromkeys(("Concat", "Split", "Gather", "Softmax", "LogSoftmax"), _along_axis),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "Transpose": _transpose,
    "Slice": _slice,
    "Expand": _expand,
    "MatMul": _matmul,
}
