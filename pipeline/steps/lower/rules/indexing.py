"""Rules for operators that measure, pick, place or mask elements."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.arguments import OpsetTooOld
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering
from pipeline.steps.lower.rules.high_ranks import around, reshaped

_MOST_COPIES = 64
_MOST_RUNS = 512


@lowering("Shape", "Size")
def fixed_shape(edit: Rewriter, node: gs.Node) -> Value:
    """A constant, where the sizes are fixed."""
    x = node.inputs[0]
    axes = range(edit.rank(x))[node.attrs.get("start") : node.attrs.get("end")]
    sizes = np.array([edit.size(x, axis) for axis in axes], np.int64)
    return sizes if node.op == "Shape" else np.asarray(sizes.prod())


@lowering("EyeLike")
def eye_like(edit: Rewriter, node: gs.Node) -> Value:
    """A constant, where the sizes are fixed."""
    rows, columns = edit.sizes(node.inputs[0])
    return edit.like(node.outputs[0], np.eye(rows, columns, edit.argument(node, "k")))


@lowering("Trilu")
def trilu(edit: Rewriter, node: gs.Node) -> Value:
    """x where column - row ≥ k for the upper part, or ≤ k for the lower, and else 0."""
    x, k, upper = node.inputs[0], edit.argument(node, "k", 0), edit.argument(node, "upper")
    offsets = np.arange(edit.size(x, -1)) - np.arange(edit.size(x, -2))[:, None]
    if (known := edit.constant(k)) is None:
        mask = edit.GreaterOrEqual(offsets, k) if upper else edit.LessOrEqual(offsets, k)
    else:
        mask = offsets >= known if upper else offsets <= known
    return edit.And(mask, x) if edit.type_of(x) == np.bool_ else edit.Where(mask, x, 0)


@lowering("OneHot")
def one_hot(edit: Rewriter, node: gs.Node) -> Value:
    """The second value where the index is the position, counted from either end, and else the first."""
    indices, _, values = node.inputs
    depth, axis = int(edit.fixed(node, "depth").item()), edit.argument(node, "axis") % (edit.rank(indices) + 1)
    column = edit.Unsqueeze(indices if edit.type_of(indices) == np.int64 else edit.cast(indices, np.int32), axis)
    positions = edit.like(column, np.arange(depth).reshape(-1, *[1] * (edit.rank(indices) - axis)))
    hot = edit.Or(edit.Equal(column, positions), edit.Equal(column, positions - depth))
    known = edit.constant(values)
    off, on = (edit.Gather(values, at) if known is None else np.asarray(known[at]) for at in (0, 1))
    return edit.Where(hot, on, off)


@lowering("Tile")
def tile(edit: Rewriter, node: gs.Node) -> Value:
    """Concat of the copies along each axis."""
    x, repeats = node.inputs[0], edit.fixed(node, "repeats")
    if repeats is None or not all(0 < count <= _MOST_COPIES for count in repeats):
        raise Declined(f"it does not make from 1 to {_MOST_COPIES} copies")
    for axis, count in enumerate(repeats):
        x = edit.concat([x] * count, axis)
    return x


@lowering("Pad", keeps_operator=True)
def pad_by_gather(edit: Rewriter, node: gs.Node) -> Value:
    """Padding that repeats, mirrors or wraps the data is a Gather along each padded axis."""
    if (mode := edit.argument(node, "mode")) == "constant":
        raise Declined("it pads with a constant")
    x, pads = node.inputs[0], edit.fixed(node, "pads").reshape(2, -1)
    if (pads < 0).any():
        raise Declined("it also crops")
    for axis, widths in zip(edit.fixed(node, "axes", range(pads.shape[1])).tolist(), pads.T, strict=True):
        if widths.any():
            x = edit.Gather(x, np.pad(np.arange(edit.size(node.inputs[0], axis)), widths, mode), axis=axis)
    return x


@lowering("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", keeps_operator=True)
def indices_from_the_start(edit: Rewriter, node: gs.Node) -> Value:
    """A negative index is that index plus the axis's size."""
    data, indices, *updates = node.inputs
    first = node.attrs.get("axis", node.attrs.get("batch_dims", 0))
    count = edit.size(indices, -1) if node.op.endswith("ND") else 1
    sizes = edit.like(indices, [edit.size(data, first + offset) for offset in range(count)]).squeeze()
    if (known := edit.constant(indices)) is None:
        counted = edit.Where(edit.Less(indices, 0), edit.Add(indices, sizes), indices)
    elif (known < 0).any():
        counted = np.asarray(known % sizes)
    else:
        raise Declined("it has no negative index")
    return edit.add(node.op, data, counted, *updates, **node.attrs)


@lowering("Gather")
def gather_by_slices(edit: Rewriter, node: gs.Node) -> Value:
    """A Concat of slices, where the indices are a short list of constants."""
    data, axis, indices = node.inputs[0], edit.argument(node, "axis"), edit.constant(node.inputs[1])
    if indices is None or indices.ndim != 1 or not 0 < indices.size <= _MOST_COPIES:
        raise NotApplicable("its indices are no short list of constants")
    starts = (at if at >= 0 else at + edit.size(data, axis) for at in indices.tolist())
    return edit.concat([edit.slice(data, axis, start, start + 1) for start in starts], axis)


@lowering("Gather")
def gather_by_runs(edit: Rewriter, node: gs.Node) -> Value:
    """A Concat of slices, one for each run of evenly spaced indices in a constant table of any shape."""
    data, axis, indices = node.inputs[0], edit.argument(node, "axis"), edit.constant(node.inputs[1])
    if indices is None or not indices.size:
        raise NotApplicable
    taken = _taken(edit, around(edit, data, axis), (indices.ravel() % edit.size(data, axis)).tolist())
    return reshaped(edit, taken, edit.sizes(node.outputs[0]))


@lowering("Slice", keeps_operator=True)
def slice_without_steps(edit: Rewriter, node: gs.Node) -> Value:
    """Every n-th element is the first column of a Reshape to rows of n."""
    x, steps = node.inputs[0], edit.fixed(node, "steps")
    if steps is None or (steps == 1).all():
        raise NotApplicable
    sizes, wanted, starts = edit.sizes(x), edit.sizes(node.outputs[0]), edit.fixed(node, "starts").tolist()
    if 0 in wanted:
        raise Declined("its result is empty")
    for axis, start, step in zip(edit.fixed(node, "axes", range(len(steps))), starts, steps.tolist(), strict=True):
        first = min(max(start + sizes[axis] * (start < 0), 0), sizes[axis] - 1)
        positions = [first + step * count for count in range(wanted[axis])]
        x = _taken(edit, around(edit, reshaped(edit, x, sizes), int(axis)), positions)
        sizes[axis] = wanted[axis]
    return reshaped(edit, x, sizes)


def _taken(edit: Rewriter, x: Value, positions: list[int]) -> Value:
    """The elements at these positions of the second of three axes, in their order but in any shape.

    Windows and upsampling repeat a pattern, so the positions are dealt into the columns that give the fewest runs.
    """
    outer, size, inner = edit.sizes(x)
    periods = (count for count in range(1, min(len(positions), _MOST_RUNS) + 1) if len(positions) % count == 0)
    choices = ([_runs(positions[at::period], size) for at in range(period)] for period in periods)
    columns = min(choices, key=lambda choice: sum(map(len, choice)))
    if sum(map(len, columns)) > _MOST_RUNS:
        raise Declined(f"it takes more than {_MOST_RUNS} runs of evenly spaced elements")

    def piece(run: range) -> Value:
        rows = x if (run.start, run.stop) == (0, size) else edit.slice(x, 1, run.start, run.stop)
        return rows if run.step == 1 else edit.slice(edit.reshape(rows, [outer, len(run), -1]), 2, 0, inner)

    return edit.concat([edit.concat([piece(run) for run in runs], 1) for runs in columns], 2)


def _runs(positions: list[int], size: int) -> list[range]:
    """Rising ranges that hold the positions in turn. Each ends a whole step after its last, and within `size`."""
    runs: list[range] = []
    for position in positions:
        last = runs[-1] if runs else range(0)
        step = position - last[-1] if last else 0
        if step > 0 and position + step <= size and (len(last) == 1 or step == last.step):
            runs[-1] = range(last.start, position + step, step)
        else:
            runs.append(range(position, position + 1))
    return runs


@lowering("GatherND")
def gather_nd(edit: Rewriter, node: gs.Node) -> Value:
    """A Gather from the data with its indexed axes flattened, at the sum of each index times its stride."""
    data, indices = node.inputs
    sizes, batch, count = edit.sizes(data), node.attrs.get("batch_dims", 0), edit.size(indices, -1)
    indexed, rest = np.array(sizes[batch : batch + count], np.int64), sizes[batch + count :]
    indices = edit.cast(indices, np.int64)
    strides = indexed.prod() // np.cumprod(indexed)
    counted = edit.Where(edit.Less(indices, 0), edit.Add(indices, indexed), indices)
    positions = edit.ReduceSum(edit.Mul(counted, strides), axes=-1, keepdims=0)
    if batch:
        shape = [*sizes[:batch], *[1] * (edit.rank(indices) - 1 - batch)]
        positions = edit.Add(positions, np.arange(math.prod(shape)).reshape(shape) * indexed.prod())
    return edit.Gather(edit.reshape(data, [-1, *rest]), positions)


@lowering("ScatterND")
def scatter_nd(edit: Rewriter, node: gs.Node) -> Value:
    """ScatterElements into the data with its indexed axes flattened, at the sum of each index times its stride."""
    data, indices, updates = node.inputs
    sizes, count = edit.sizes(data), edit.size(indices, -1)
    indexed, width = np.array(sizes[:count], np.int64), math.prod(sizes[count:])
    rows = edit.reshape(edit.cast(indices, np.int64), [math.prod(edit.sizes(indices)[:-1]), count])
    counted = edit.Where(edit.Less(rows, 0), edit.Add(rows, indexed), rows)
    positions = edit.ReduceSum(edit.Mul(counted, indexed.prod() // np.cumprod(indexed)), axes=1)
    flat, values = edit.reshape(data, [int(indexed.prod()), width]), edit.reshape(updates, [edit.size(rows, 0), width])
    return edit.reshape(edit.ScatterElements(flat, edit.Expand(positions, [1, width]), values, **node.attrs), sizes)


@lowering("GatherElements")
def gather_elements(edit: Rewriter, node: gs.Node) -> Value:
    """A Gather from the flattened data, at the index times its stride plus the element's own offset."""
    data, indices = node.inputs
    sizes, axis = edit.sizes(data), edit.argument(node, "axis")
    own = np.indices(edit.sizes(indices))
    own[axis] = 0
    counted = edit.Where(edit.Less(indices, 0), edit.Add(indices, sizes[axis]), indices)
    offsets = edit.like(indices, np.ravel_multi_index(tuple(own), sizes))
    stride = math.prod(sizes[axis % len(sizes) + 1 :])
    return edit.Gather(edit.reshape(data, [-1]), edit.Add(edit.Mul(counted, stride), offsets))


@lowering("Compress")
def compress(edit: Rewriter, node: gs.Node) -> Value:
    """A Gather at the positions where the condition holds."""
    (x, condition), axis = node.inputs, node.attrs.get("axis")
    known = edit.constant(condition)
    positions = edit.Reshape(edit.NonZero(condition), [-1]) if known is None else np.flatnonzero(known)
    return edit.Gather(edit.Reshape(x, [-1]) if axis is None else x, positions, axis=axis or 0)


@lowering("ReverseSequence")
def reverse_sequence(edit: Rewriter, node: gs.Node) -> Value:
    """GatherElements at length - 1 - t for each time t below the length, and else at t."""
    x, lengths = node.inputs
    sizes, time = edit.sizes(x), edit.argument(node, "time_axis")
    times = np.arange(sizes[time]).reshape([-1 if axis == time else 1 for axis in range(len(sizes))])
    ends = edit.reshape(lengths, [-1 if axis == 1 - time else 1 for axis in range(len(sizes))])
    positions = edit.Where(edit.Less(times, ends), edit.Sub(ends, times + 1), times)
    return edit.GatherElements(x, edit.Expand(positions, sizes), axis=time)


@lowering("Scatter", "Upsample")
def deprecated(edit: Rewriter, node: gs.Node) -> Value:
    """Opset 11 has ScatterElements and Resize in their place, and the conversion writes those."""
    if edit.opset >= 11:
        raise Declined("the model's opset no longer has it")
    raise OpsetTooOld(f"{node.op} is deprecated", 11)
