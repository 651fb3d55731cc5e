"""Rules for quantized operators. They compute on whole numbers in float32, which is exact up to 2²⁴."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lookup import is_standard
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering
from pipeline.steps.lower.rules.casts import SMALL_INTEGERS
from pipeline.steps.lower.rules.fused import attended_in_parts, inputs_of, sum_of
from pipeline.steps.lower.rules.matrices import matmul


@lowering("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(edit: Rewriter, node: gs.Node) -> Value:
    """(x - zero point) * scale. A constant, such as an INT32 bias, becomes a float constant."""
    x, scale, zero = inputs_of(node, 3)
    if "float" in edit.type_of(x).name and edit.constant(x) is None:
        raise Declined("its input is a float")
    centred = _centred(edit, x, _spread(edit, node, zero, x))
    factor = edit.cast(_spread(edit, node, scale, x), np.float32)
    values, factors = edit.constant(centred), edit.constant(factor)
    product = edit.Mul(centred, factor) if values is None or factors is None else np.asarray(values * factors)
    return edit.cast(product, edit.type_of(node.outputs[0] if is_standard(node) else scale))


@lowering("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(edit: Rewriter, node: gs.Node) -> Value:
    """Clip(Round(x / scale) + zero point)."""
    x, scale, zero = inputs_of(node, 3)
    steps = edit.Div(edit.cast(x, np.float32), edit.cast(_spread(edit, node, scale, x), np.float32))
    return _saturated(
        edit, steps, _spread(edit, node, zero, x), edit.type_of(node.outputs[0] if zero is None else zero)
    )


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(edit: Rewriter, node: gs.Node) -> list[Value]:
    """QuantizeLinear, with the scale and zero point that spread the range of x and 0 over 0 to 255."""
    x = node.inputs[0]
    low, high = edit.Min(edit.ReduceMin(x, keepdims=0), 0), edit.Max(edit.ReduceMax(x, keepdims=0), 0)
    scale = edit.Where(edit.Equal(low, high), 1, edit.Div(edit.Sub(high, low), 255))
    zero = edit.Round(edit.Clip(edit.Div(edit.Sub(0, low), scale), 0, 255))
    return [_saturated(edit, edit.Div(x, scale), zero, np.dtype(np.uint8)), scale, edit.narrow(zero, np.uint8)]


@lowering("MatMulInteger")
def matmul_integer(edit: Rewriter, node: gs.Node) -> Value:
    """(A - its zero point) (B - its zero point)."""
    a, b, a_zero, b_zero = inputs_of(node, 4)
    product = matmul(edit, _centred(edit, a, _per_row(edit, a_zero)), _centred(edit, b, b_zero))
    return edit.cast(product, np.int32)


@lowering("ConvInteger")
def conv_integer(edit: Rewriter, node: gs.Node) -> Value:
    """Conv(x - its zero point, w - its zero point)."""
    x, w, x_zero, w_zero = inputs_of(node, 4)
    # A runtime may convolve by a transform that is not exact.
    return edit.cast(edit.Round(_convolved(edit, node, x, x_zero, w, w_zero, None)), np.int32)


@lowering("QLinearMatMul")
def qlinear_matmul(edit: Rewriter, node: gs.Node) -> Value:
    """MatMulInteger, times the inputs' scales over the output's, quantized."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    product = matmul(edit, _centred(edit, a, _per_row(edit, a_zero)), _centred(edit, b, b_zero))
    factor = _ratio(edit, _per_row(edit, a_scale), b_scale, _per_row(edit, scale))
    return _saturated(edit, edit.Mul(product, factor), _per_row(edit, zero), edit.type_of(zero))


@lowering("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(edit: Rewriter, node: gs.Node) -> Value:
    """ConvInteger plus the bias, times the inputs' scales over the output's, quantized."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = inputs_of(node, 9)
    rank = edit.rank(w) if node.attrs.get("channels_last") else 0
    total = _convolved(edit, node, _channels_first(edit, edit.widen(x), rank), x_zero, w, w_zero, bias)
    factor = _ratio(edit, x_scale, _along(edit, w_scale, edit.rank(w) - 2), scale)
    return _saturated(edit, _channels_last(edit, edit.Mul(total, factor), rank), zero, edit.type_of(zero))


@lowering("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(f(Dequantize(a), Dequantize(b)))."""
    inputs = inputs_of(node, 8)
    result = edit.add(node.op.removeprefix("QLinear"), _real(edit, *inputs[:3]), _real(edit, *inputs[3:6]))
    return _saturated(edit, edit.Div(result, inputs[6]), inputs[7], edit.type_of(inputs[0 if inputs[7] is None else 7]))


@lowering(*(f"com.microsoft.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")))
def qlinear_unary(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(f(Dequantize(x))), with the channels first."""
    x, x_scale, x_zero, scale, zero = inputs_of(node, 5)
    settings = dict(node.attrs)
    rank = edit.rank(x) if settings.pop("channels_last", 0) else 0
    real = _channels_first(edit, _real(edit, x, x_scale, x_zero), rank)
    result = _channels_last(edit, edit.add(node.op.removeprefix("QLinear"), real, **settings), rank)
    return _saturated(edit, edit.Div(result, scale), zero, edit.type_of(x if zero is None else zero))


@lowering("com.microsoft.QLinearConcat")
def qlinear_concat(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(Concat of each input dequantized)."""
    scale, zero, *triples = node.inputs
    parts = [_real(edit, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _saturated(edit, edit.Div(edit.concat(parts, node.attrs["axis"]), scale), zero, edit.type_of(zero))


@lowering("com.microsoft.QGemm")
def qgemm(edit: Rewriter, node: gs.Node) -> Value:
    """alpha * (MatMulInteger + C), times the inputs' scales. It is quantized if the output has a scale."""
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = inputs_of(node, 9)
    left = edit.transpose(_centred(edit, a, a_zero), [1, 0] if node.attrs.get("transA") else [])
    right = _centred(edit, edit.transpose(edit.widen(b), [1, 0] if node.attrs.get("transB") else []), b_zero)
    total = edit.MatMul(left, right) if c is None else edit.Add(edit.MatMul(left, right), edit.widen(c))
    alpha, one = np.float32(node.attrs.get("alpha", 1)), np.float32(1)
    factor = _ratio(edit, _ratio(edit, alpha, a_scale, one), b_scale, one if scale is None else scale)
    result = edit.Mul(total, factor)
    return result if scale is None else _saturated(edit, result, zero, edit.type_of(a if zero is None else zero))


@lowering("com.microsoft.QLinearSoftmax")
def qlinear_softmax(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(Softmax(Dequantize(x))). Before opset 13, the axes from `axis` on count as one."""
    x, x_scale, x_zero, scale, zero = inputs_of(node, 5)
    real, axis = _real(edit, x, x_scale, x_zero), node.attrs.get("axis", -1)
    if node.attrs["opset"] < 13 and axis != -1:
        result = edit.Reshape(edit.Softmax(edit.Flatten(real, axis=axis), axis=-1), edit.Shape(real))
    else:
        result = edit.Softmax(real, axis=axis)
    return _saturated(edit, edit.Div(result, scale), zero, edit.type_of(zero))


@lowering("com.microsoft.QLinearWhere")
def qlinear_where(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(Where(condition, Dequantize(a), Dequantize(b)))."""
    condition, *operands, scale, zero = node.inputs
    result = edit.Where(condition, _real(edit, *operands[:3]), _real(edit, *operands[3:]))
    return _saturated(edit, edit.Div(result, scale), zero, edit.type_of(zero))


@lowering("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(edit: Rewriter, node: gs.Node) -> Value:
    """MatMulInteger times the inputs' scales, plus the bias."""
    return _scaled_product(edit, *inputs_of(node, 7))


@lowering("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(edit: Rewriter, node: gs.Node) -> Value:
    """The same, after a DynamicQuantizeLinear of A."""
    _, b, b_scale, b_zero, bias = inputs_of(node, 5)
    a, a_scale, a_zero = dynamic_quantize(edit, node)
    return _scaled_product(edit, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@lowering("com.microsoft.QAttention")
def quantized_attention(edit: Rewriter, node: gs.Node) -> Value:
    """Attention over the three parts of that product. It has no cache."""
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = inputs_of(node, 9)
    if past is not None or node.attrs.get("do_rotary"):
        raise Declined("it has a cache or a rotary embedding")
    packed = _scaled_product(edit, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return attended_in_parts(edit, node, packed, edit.size(w, 1), mask, None)


@lowering("com.microsoft.NhwcMaxPool")
def max_pool_channels_last(edit: Rewriter, node: gs.Node) -> Value:
    """MaxPool between two Transposes."""
    x, rank = node.inputs[0], len(node.attrs["kernel_shape"]) + 2
    pooled = edit.MaxPool(_channels_first(edit, edit.widen(x), rank), **node.attrs)
    return edit.narrow(_channels_last(edit, pooled, rank), edit.type_of(x))


def _scaled_product(edit: Rewriter, *operands: Value) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
    product = edit.MatMul(_centred(edit, a, a_zero), _centred(edit, b, b_zero))
    result = edit.Mul(product, _ratio(edit, a_scale, b_scale, np.float32(1)))
    result = result if edit.type_of(b_scale) == np.float32 else edit.cast(result, edit.type_of(b_scale))
    return sum_of(edit, result, bias)


def _channels_first(edit: Rewriter, x: Value, rank: int) -> Value:
    """A rank of 0 stands for a tensor that has them first already."""
    return edit.transpose(x, [0, rank - 1, *range(1, rank - 1)]) if rank else x


def _channels_last(edit: Rewriter, x: Value, rank: int) -> Value:
    return edit.transpose(x, [0, *range(2, rank), 1]) if rank else x


def _along(edit: Rewriter, parameter: Value, trailing: int) -> Value:
    """A vector of parameters, with `trailing` axes behind it. A single one becomes a scalar."""
    if parameter is None or not edit.rank(parameter):
        return parameter
    return edit.reshape(parameter, [] if edit.shape(parameter) == [1] else [-1, *[1] * trailing])


def _per_row(edit: Rewriter, parameter: Value) -> Value:
    return _along(edit, parameter, 1) if parameter is not None and edit.rank(parameter) == 1 else parameter


def _spread(edit: Rewriter, node: gs.Node, parameter: Value, x: Value) -> Value:
    """A scale or a zero point for the tensor, for an axis or for blocks, in a shape that broadcasts to `x`."""
    if parameter is None or not edit.rank(parameter):
        return parameter
    axis, wide = edit.argument(node, "axis", 1), edit.widen(parameter)
    if block := edit.argument(node, "block_size"):
        positions, values = np.arange(edit.size(x, axis)) // block, edit.constant(wide)
        return edit.Gather(wide, positions, axis=axis) if values is None else values.take(positions, axis)
    if edit.sizes(parameter) == [1]:
        return edit.reshape(wide, [])
    return edit.reshape(wide, [-1, *[1] * (edit.rank(x) - axis % edit.rank(x) - 1)])


def _centred(edit: Rewriter, x: Value, zero: Value) -> Value:
    """x - zero, in float32."""
    wide = edit.widen(x)
    if zero is None:
        return wide
    values, zeros = edit.constant(wide), edit.constant(zero)
    if zeros is not None and values is not None:
        return np.asarray(values - zeros.astype(np.float32))
    return wide if zeros is not None and not zeros.any() else edit.Sub(wide, edit.widen(zero))


def _real(edit: Rewriter, x: Value, scale: Value, zero: Value) -> Value:
    return edit.Mul(_centred(edit, x, zero), scale)


def _ratio(edit: Rewriter, *scales: Value) -> Value:
    """The product of two scales over a third."""
    a, b, c = (edit.cast(scale, np.float32) for scale in scales)
    values: list[Any] = [edit.constant(scale) for scale in (a, b, c)]
    if any(each is None for each in values):
        return edit.Div(edit.Mul(a, b), c)
    return np.asarray(values[0] * values[1] / values[2])


def _convolved(edit: Rewriter, node: gs.Node, x: Value, x_zero: Value, w: Value, w_zero: Value, bias: Value) -> Value:
    kernels = _centred(edit, w, _along(edit, w_zero, edit.rank(w) - 1))
    settings = {name: value for name, value in node.attrs.items() if name != "channels_last"}
    return edit.Conv(_centred(edit, x, x_zero), kernels, None if bias is None else edit.widen(bias), **settings)


def _saturated(edit: Rewriter, steps: Value, zero: Value, dtype: np.dtype[Any]) -> Value:
    if dtype not in SMALL_INTEGERS:
        raise Declined(f"its result is {dtype}")
    whole, zeros = edit.Round(steps), edit.constant(zero)
    if zero is not None and (zeros is None or zeros.any()):
        whole = edit.Add(whole, edit.widen(zero))
    return edit.narrow(edit.Clip(whole, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)
