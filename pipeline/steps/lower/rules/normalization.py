"""Rules for normalizations. Each subtracts the mean before it squares, where ONNX's bodies may not."""

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering
from pipeline.steps.lower.rules.fused import inputs_of, sum_of


@lowering("LayerNormalization")
def layer_normalization(edit: Rewriter, node: gs.Node) -> list[Value]:
    """(x - mean) / √(variance + epsilon) * scale + bias, over the axes from `axis` on, in float32 at least."""
    x, axis = node.inputs[0], edit.argument(node, "axis", -1)
    axes = list(range(axis, 0) if axis < 0 else range(axis, edit.rank(x)))
    normalized, mean, deviation = _standardized(edit, x, axes, edit.argument(node, "epsilon", 1e-5))
    y = _affine(edit, normalized, *inputs_of(node, 3)[1:])
    if not any(map(edit.is_used, node.outputs[1:])):
        return [y]
    return [y, edit.cast(mean, np.float32), edit.cast(edit.Div(1, deviation), np.float32)]


@lowering("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(edit: Rewriter, node: gs.Node) -> list[Value]:
    """LayerNormalization(x + skip + bias)."""
    x, skip, scale, shift, bias = inputs_of(node, 5)
    total = sum_of(edit, x, skip, bias)
    normalized, _, _ = _standardized(edit, total, [-1], node.attrs.get("epsilon", 1e-12))
    return [_affine(edit, normalized, scale, shift), None, None, total]


@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """x / √(mean of x² + epsilon) * scale, over the axes from `axis` on, in float32 at least."""
    (x, scale), axis = node.inputs, node.attrs.get("axis", -1)
    wide = _at_least_float32(edit, x)
    squares = edit.ReduceMean(edit.Mul(wide, wide), axes=list(range(axis, 0 if axis < 0 else edit.rank(x))))
    normalized = edit.Div(wide, edit.Sqrt(edit.Add(squares, node.attrs.get("epsilon", 1e-5))))
    return edit.Mul(edit.cast(normalized, edit.type_of(scale)), scale)


@lowering("InstanceNormalization")
def instance_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """(x - mean) / √(variance + epsilon) * scale + bias, over the spatial axes."""
    x, *parameters = node.inputs
    normalized, _, _ = _standardized(edit, x, list(range(2, edit.rank(x))), edit.argument(node, "epsilon"))
    return _affine(edit, normalized, *(_per_channel(edit, each, x) for each in parameters))


@lowering("GroupNormalization")
def group_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """The same over each group of channels. Before opset 21, scale and bias are for each group."""
    x, *parameters = node.inputs
    groups = edit.Reshape(x, [0, node.attrs["num_groups"], -1])
    normalized, _, _ = _standardized(edit, groups, [2], edit.argument(node, "epsilon"))
    if edit.opset < 21:
        normalized = _affine(edit, normalized, *(edit.reshape(each, [-1, 1]) for each in parameters))
        return edit.Reshape(normalized, edit.Shape(x))
    return _affine(edit, edit.Reshape(normalized, edit.Shape(x)), *(_per_channel(edit, p, x) for p in parameters))


@lowering("BatchNormalization")
def batch_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """(x - mean) / √(variance + epsilon) * scale + bias, outside training."""
    if len(node.outputs) > 1 or edit.argument(node, "training_mode") or not edit.argument(node, "spatial", 1):
        raise Declined("it is in training mode, or has parameters for each position")
    x = node.inputs[0]
    scale, bias, mean, variance = (_per_channel(edit, edit.cast(p, edit.type_of(x)), x) for p in node.inputs[1:])
    deviation = edit.Sqrt(edit.Add(variance, edit.argument(node, "epsilon")))
    return edit.Add(edit.Mul(edit.Sub(x, mean), edit.Div(scale, deviation)), bias)


@lowering("MeanVarianceNormalization")
def mean_variance_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """(x - mean) / (√variance + epsilon)."""
    x, axes = node.inputs[0], edit.argument(node, "axes")
    if edit.opset < 9:
        raise Declined("it is the experimental operator of that name")
    centred = edit.Sub(x, edit.ReduceMean(x, axes=axes))
    deviation = edit.Sqrt(edit.ReduceMean(edit.Mul(centred, centred), axes=axes))
    return edit.Div(centred, edit.Add(deviation, node.attrs.get("epsilon", 1e-9)))


@lowering("LpNormalization")
def lp_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """x / its norm along the axis, or 0 where that is 0."""
    x = node.inputs[0]
    norm = edit.add(f"ReduceL{edit.argument(node, 'p')}", x, axes=edit.argument(node, "axis"))
    return edit.Div(x, edit.Where(edit.Equal(norm, 0), 1, norm))


@lowering("LRN")
def local_response_normalization(edit: Rewriter, node: gs.Node) -> Value:
    """x / (bias + alpha / size * Σx²)^beta, where the sum runs over the neighbouring channels."""
    x, size = node.inputs[0], node.attrs["size"]
    pads = np.zeros((2, edit.rank(x)), np.int64)
    pads[:, 1] = (size - 1) // 2, size // 2
    squares, channels = edit.Pad(edit.Mul(x, x), pads.ravel()), edit.size(x, 1)
    total = reduce(edit.Add, (edit.slice(squares, 1, start, start + channels) for start in range(size)))
    base = edit.Add(edit.Mul(total, edit.argument(node, "alpha") / size), edit.argument(node, "bias"))
    return edit.Div(x, edit.Pow(base, edit.like(x, edit.argument(node, "beta"))))


def _at_least_float32(edit: Rewriter, x: Value) -> Value:
    return edit.cast(x, np.float32) if edit.type_of(x).itemsize < 4 else x


def _standardized(edit: Rewriter, x: Value, axes: list[int], epsilon: float) -> tuple[Value, Value, Value]:
    """(x - mean) / deviation in the type of x, the mean, and the deviation."""
    wide = _at_least_float32(edit, x)
    mean = edit.ReduceMean(wide, axes=axes)
    centred = edit.Sub(wide, mean)
    deviation = edit.Sqrt(edit.Add(edit.ReduceMean(edit.Mul(centred, centred), axes=axes), epsilon))
    return edit.cast(edit.Div(centred, deviation), edit.type_of(x)), mean, deviation


def _affine(edit: Rewriter, x: Value, scale: Value, bias: Value) -> Value:
    return sum_of(edit, edit.Mul(x, scale), bias)


def _per_channel(edit: Rewriter, parameter: Value, x: Value) -> Value:
    return edit.reshape(parameter, [-1, *[1] * (edit.rank(x) - 2)])
