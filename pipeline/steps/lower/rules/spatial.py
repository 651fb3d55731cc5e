"""Rules for pooling, resampling and convolutions."""

import itertools
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering

_LONGEST_KERNEL = 128


@lowering("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(edit: Rewriter, node: gs.Node) -> Value:
    """A reduction over the spatial axes."""
    x = node.inputs[0]
    axes = list(range(2, edit.rank(x)))
    if node.op == "GlobalLpPool":
        return _norm(edit, node, lambda powers: edit.ReduceSum(powers, axes=axes))
    return edit.add("ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean", x, axes=axes)


@lowering("MaxPool")
def max_pool(edit: Rewriter, node: gs.Node) -> Value:
    """The Max of a strided Slice for each position in the kernel, one axis at a time."""
    if not edit.is_float(node.inputs[0]):
        raise Declined("its input is not a float")
    return _pooled(edit, node, node.inputs[0], "Max", -math.inf)


@lowering("AveragePool")
def average_pool(edit: Rewriter, node: gs.Node) -> Value:
    """The sum of those Slices, over the number of elements that count in each window."""
    x, counts = node.inputs[0], np.ones(())
    with_pads = edit.argument(node, "count_include_pad")
    for size, (taps, before, after) in zip(edit.sizes(x)[2:], _windows(edit, node), strict=True):
        low, high = (0, before + size + after) if with_pads else (before, before + size)
        counts = np.multiply.outer(counts, ((taps >= low) & (taps < high)).sum(0))
    return edit.Div(_pooled(edit, node, x, "Add", 0), edit.like(x, counts))


@lowering("LpPool")
def lp_pool(edit: Rewriter, node: gs.Node) -> Value:
    """(Σ|x|ᵖ)^(1/p), where the sum is that of those Slices."""
    return _norm(edit, node, lambda powers: _pooled(edit, node, powers, "Add", 0))


def _norm(edit: Rewriter, node: gs.Node, total: Callable[[Value], Value]) -> Value:
    x, p = node.inputs[0], edit.argument(node, "p")
    return edit.Pow(total(edit.Pow(edit.Abs(x), edit.like(x, p))), edit.like(x, 1 / p))


def _windows(edit: Rewriter, node: gs.Node) -> list[tuple[Any, int, int]]:
    """For each spatial axis, the padded position of each tap (a row) in each window (a column), and the two pads."""
    kernel, mode = node.attrs["kernel_shape"], edit.argument(node, "auto_pad")
    if max(kernel) > _LONGEST_KERNEL:
        raise Declined(f"its kernel is longer than {_LONGEST_KERNEL}")
    ones, pads = [1] * len(kernel), node.attrs.get("pads", [0] * 2 * len(kernel))
    windows = []
    for axis, length in enumerate(kernel):
        stride, dilation = node.attrs.get("strides", ones)[axis], node.attrs.get("dilations", ones)[axis]
        size, count = edit.size(node.inputs[0], axis + 2), edit.size(node.outputs[0], axis + 2)
        taps = np.add.outer(np.arange(length) * dilation, np.arange(count) * stride)
        before, after = pads[axis], pads[axis + len(kernel)]
        if mode.startswith("SAME"):
            total = max(int(taps.max()) + 1 - size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        elif taps[0, -1] >= before + size:
            raise Declined("its last window lies in the padding, which runtimes treat differently")
        windows.append((taps, before, after))
    return windows


def _pooled(edit: Rewriter, node: gs.Node, x: Value, op: str, neutral: float) -> Value:
    windows, sizes = _windows(edit, node), edit.sizes(node.inputs[0])[2:]
    starts = [before for _, before, _ in windows]
    ends = [max(int(taps.max()) + 1 - before - size, 0) for (taps, before, _), size in zip(windows, sizes, strict=True)]
    if any(starts + ends):
        x = edit.Pad(x, [0, 0, *starts, 0, 0, *ends], neutral)
    for axis, (taps, _, _) in enumerate(windows, 2):
        stride = int(taps[0, 1]) if taps.shape[1] > 1 else 1
        slices = [edit.slice(x, axis, int(row[0]), int(row[-1]) + 1, stride) for row in taps]
        x = reduce(getattr(edit, op), slices)
    return x


@lowering("Resize")
def resize(edit: Rewriter, node: gs.Node) -> Value:
    """Along each axis, the weighted sum of a Gather for each tap of the filter. The sizes must be fixed."""
    x = node.inputs[0]
    if edit.opset < 11 or (edit.argument(node, "mode") != "nearest" and not edit.is_float(x)):
        raise Declined("it is of opset 10, or interpolates integers")
    old, new = edit.sizes(x), edit.sizes(node.outputs[0])
    for axis, scale in _scales(edit, node, old, new).items():
        centres = _centres(edit.argument(node, "coordinate_transformation_mode"), old[axis], new[axis], scale)
        taps, weights = _filter(edit, node, centres, scale, old[axis])
        shape = [-1, *[1] * (len(old) - axis - 1)]
        terms = [edit.Gather(x, row.clip(0, old[axis] - 1), axis=axis) for row in taps]
        if len(terms) > 1:
            terms = [edit.Mul(term, edit.like(x, row.reshape(shape))) for term, row in zip(terms, weights, strict=True)]
        x = reduce(edit.Add, terms)
    return x


def _scales(edit: Rewriter, node: gs.Node, old: list[int], new: list[int]) -> dict[int, np.float32]:
    """For each axis that is resized."""
    axes = [axis % len(old) for axis in node.attrs.get("axes", range(len(old)))]
    if (scales := edit.fixed(node, "scales")) is None or not scales.size:
        scales = edit.fixed(node, "sizes") / np.array(old)[axes]
        if (policy := node.attrs.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
    return {axis: np.float32(s) for axis, s in zip(axes, scales, strict=True) if s != 1 or old[axis] != new[axis]}


def _centres(mode: str, old: int, new: int, scale: np.float32) -> Any:
    """Where each new element lies among the old ones. Runtimes work this out in float32, which decides the ties."""
    at = np.arange(new, dtype=np.float32)
    half_pixel = (at + 0.5) / scale - 0.5
    centres = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": half_pixel if new > 1 else at,
        "align_corners": at * (old - 1) / max(new - 1, 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }
    if mode not in centres:
        raise Declined(f"its mode is {mode}")
    return centres[mode]


def _filter(edit: Rewriter, node: gs.Node, centres: Any, scale: np.float32, size: int) -> tuple[Any, Any]:
    """The positions and the weights, with a row for each tap."""
    if (mode := edit.argument(node, "mode")) == "nearest":
        rounded = {
            "floor": np.floor(centres),
            "ceil": np.ceil(centres),
            "round_prefer_floor": np.ceil(centres - 0.5),
            "round_prefer_ceil": np.floor(centres + 0.5),
        }
        return rounded[edit.argument(node, "nearest_mode")].astype(np.int64)[None], None
    squeeze = min(float(scale), 1) if node.attrs.get("antialias") else 1
    if (reach := math.ceil((1 if mode == "linear" else 2) / squeeze)) > _LONGEST_KERNEL // 2:
        raise Declined(f"its filter is longer than {_LONGEST_KERNEL}")
    taps = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(centres).astype(np.int64))
    d, a = np.abs(taps - centres) * squeeze, edit.argument(node, "cubic_coeff_a")
    cubic = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))
    weights = np.maximum(1 - d, 0) if mode == "linear" else cubic
    if edit.argument(node, "exclude_outside"):
        weights *= (taps >= 0) & (taps < size)
    return taps, weights / weights.sum(0)


@lowering("GridSample")
def grid_sample(edit: Rewriter, node: gs.Node) -> Value:
    """The weighted sum of a GatherElements for each corner around the point, or for the nearest one, at any rank."""
    x, grid = node.inputs
    mode, padding = edit.argument(node, "mode"), edit.argument(node, "padding_mode")
    if "cubic" in mode or padding == "reflection" or not edit.is_float(x):
        raise Declined("it is cubic, reflects at the border, or samples integers")
    (batch, channels, *sizes), points = edit.sizes(x), edit.sizes(grid)[1:-1]
    grid, count = edit.reshape(edit.cast(grid, np.float32), [batch, 1, -1, len(sizes)]), math.prod(points)
    corners_by_axis = []
    for axis, size in enumerate(sizes):
        unit = edit.Add(edit.Gather(grid, len(sizes) - 1 - axis, axis=3), 1)
        if edit.argument(node, "align_corners"):
            at = edit.Mul(edit.Mul(unit, 0.5), size - 1)
        else:
            at = edit.Mul(edit.Sub(edit.Mul(unit, size), 1), 0.5)
        corners_by_axis.append(_corners(edit, at, size, math.prod(sizes[axis + 1 :]), mode))
    flat, terms = edit.reshape(x, [batch, channels, -1]), []
    for corners in itertools.product(*corners_by_axis):
        offsets, weights, insides = zip(*corners, strict=True)
        values = edit.GatherElements(flat, edit.Expand(reduce(edit.Add, offsets), [batch, channels, count]), axis=2)
        for inside in insides if padding == "zeros" else ():  # a weight of 0 would let NaN and infinity through
            values = edit.Where(inside, values, 0)
        terms.append(edit.Mul(values, edit.cast(reduce(edit.Mul, weights), edit.type_of(x))))
    return edit.reshape(reduce(edit.Add, terms), [batch, channels, *points])


def _corners(edit: Rewriter, at: Value, size: int, stride: int, mode: str) -> list[tuple[Value, Value, Value]]:
    """The offset and the weight of each neighbour along one axis, and whether it lies inside the image."""
    if mode == "nearest":
        neighbours = [(edit.Round(at), np.ones((), np.float32))]
    else:
        below = edit.Floor(at)
        rest = edit.Sub(at, below)
        neighbours = [(below, edit.Sub(1, rest)), (edit.Add(below, 1), rest)]
    corners = []
    for position, weight in neighbours:
        nearest = edit.Where(edit.Greater(position, 0), edit.Clip(position, 0, size - 1), 0)  # NaN is no index
        corners.append((edit.Mul(edit.cast(nearest, np.int32), stride), weight, edit.Equal(nearest, position)))
    return corners


@lowering("DeformConv")
def deform_conv(edit: Rewriter, node: gs.Node) -> Value:
    """A GridSample of each tap at its offset, times the mask, and then a 1x1 Conv over channels and taps."""
    x, w, offsets = node.inputs[:3]
    if edit.rank(x) != 4:
        raise Declined("its input is not an image")
    (batch, channels, *sizes), (filters, _, *kernel) = edit.sizes(x), edit.sizes(w)
    places, groups, taps = edit.sizes(offsets)[2:], batch * edit.argument(node, "offset_group"), math.prod(kernel)
    base = (
        np.indices(kernel).reshape(2, -1).T[:, None] * node.attrs.get("dilations", 1)
        + np.indices(places).reshape(2, -1).T * node.attrs.get("strides", 1)
        - node.attrs.get("pads", [0, 0])[:2]
    )
    moved = edit.Add(edit.transpose(edit.reshape(offsets, [groups, taps, 2, -1]), [0, 1, 3, 2]), edit.like(x, base))
    grid = edit.Sub(edit.Div(edit.Add(edit.Mul(moved, 2), 1), edit.like(x, sizes)), 1)
    samples = edit.GridSample(edit.reshape(x, [groups, -1, *sizes]), edit.Gather(grid, [1, 0], axis=3))
    if (mask := edit.argument(node, "mask")) is not None:
        samples = edit.Mul(samples, edit.reshape(mask, [groups, 1, taps, -1]))
    columns, kernels = edit.reshape(samples, [batch, channels * taps, *places]), edit.reshape(w, [filters, -1, 1, 1])
    return edit.Conv(
        columns, kernels, edit.argument(node, "B"), group=edit.argument(node, "group"), kernel_shape=[1, 1]
    )


@lowering("SpaceToDepth", "DepthToSpace")
def blocks_by_transpose(edit: Rewriter, node: gs.Node) -> Value:
    """A Transpose of the six axes that a Reshape cuts the blocks into."""
    x, block = node.inputs[0], node.attrs["blocksize"]
    (batch, channels, height, width), by_channel = edit.sizes(x), node.attrs.get("mode") == "CRD"
    order = [0, 1, 3, 5, 2, 4] if by_channel else [0, 3, 5, 1, 2, 4]
    if node.op == "SpaceToDepth":
        cut = [batch, channels, height // block, block, width // block, block]
    else:
        planes = [batch, channels // block**2, height, block, width, block]
        cut, order = [planes[axis] for axis in order], np.argsort(order).tolist()
    return edit.reshape(edit.transpose(edit.reshape(x, cut), order), edit.sizes(node.outputs[0]))


@lowering("Col2Im")
def col2im(edit: Rewriter, node: gs.Node) -> Value:
    """A ConvTranspose whose kernels each hold a single 1."""
    x, image, block = node.inputs[0], edit.fixed(node, "image_shape"), edit.fixed(node, "block_shape")
    ones, taps = np.ones_like(block), int(block.prod())
    strides, dilations = node.attrs.get("strides", ones), node.attrs.get("dilations", ones)
    pads = np.array(node.attrs.get("pads", [*0 * ones, *0 * ones]))
    steps, spare = np.divmod(image + pads.reshape(2, -1).sum(0) - dilations * (block - 1) - 1, strides)
    planes = edit.Reshape(x, [-1, taps, *(steps + 1).tolist()])
    kernels = edit.like(x, np.eye(taps).reshape(taps, 1, *block))
    settings = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": spare}
    summed = edit.ConvTranspose(planes, kernels, kernel_shape=block, **settings)
    return edit.Reshape(summed, [-1, edit.size(x, 1) // taps, *image.tolist()])
