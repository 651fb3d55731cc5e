"""Rules for quantized operators. They compute on whole numbers in float32, which is exact up to 2²⁴."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering
from pipeline.steps.lower.rules.matrices import matmul

_QUANTIZED_TYPES = tuple(map(np.dtype, (np.uint8, np.int8, np.uint16, np.int16)))


@lowering("DequantizeLinear")
def dequantize(edit: Rewriter, node: gs.Node) -> Value:
    """(x - zero point) * scale. A constant, such as an INT32 bias, becomes a float constant."""
    x, scale, zero = _inputs(node, 3)
    if "float" in edit.type_of(x).name and edit.constant(x) is None:
        raise Declined("its input is a float")
    centred = _centred(edit, x, _spread(edit, node, zero, x))
    factor = edit.cast(_spread(edit, node, scale, x), np.float32)
    values, factors = edit.constant(centred), edit.constant(factor)
    product = edit.Mul(centred, factor) if values is None or factors is None else np.asarray(values * factors)
    return edit.cast(product, edit.type_of(node.outputs[0]))


@lowering("QuantizeLinear")
def quantize(edit: Rewriter, node: gs.Node) -> Value:
    """Clip(Round(x / scale) + zero point)."""
    x, scale, zero = _inputs(node, 3)
    steps = edit.Div(edit.cast(x, np.float32), edit.cast(_spread(edit, node, scale, x), np.float32))
    return _saturated(edit, steps, _spread(edit, node, zero, x), edit.type_of(node.outputs[0]))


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
    a, b, a_zero, b_zero = _inputs(node, 4)
    product = matmul(edit, _centred(edit, a, _per_row(edit, a_zero)), _centred(edit, b, b_zero))
    return edit.cast(product, np.int32)


@lowering("ConvInteger")
def conv_integer(edit: Rewriter, node: gs.Node) -> Value:
    """Conv(x - its zero point, w - its zero point)."""
    x, w, x_zero, w_zero = _inputs(node, 4)
    # A runtime may convolve by a transform that is not exact.
    return edit.cast(edit.Round(_convolved(edit, node, x, x_zero, w, w_zero, None)), np.int32)


@lowering("QLinearMatMul")
def qlinear_matmul(edit: Rewriter, node: gs.Node) -> Value:
    """MatMulInteger, times the inputs' scales over the output's, quantized."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    product = matmul(edit, _centred(edit, a, _per_row(edit, a_zero)), _centred(edit, b, b_zero))
    factor = _ratio(edit, _per_row(edit, a_scale), b_scale, _per_row(edit, scale))
    return _saturated(edit, edit.Mul(product, factor), _per_row(edit, zero), edit.type_of(zero))


@lowering("QLinearConv")
def qlinear_conv(edit: Rewriter, node: gs.Node) -> Value:
    """ConvInteger plus the bias, times the inputs' scales over the output's, quantized."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _inputs(node, 9)
    total = _convolved(edit, node, x, x_zero, w, w_zero, bias)
    factor = _ratio(edit, x_scale, _along(edit, w_scale, edit.rank(w) - 2), scale)
    return _saturated(edit, edit.Mul(total, factor), zero, edit.type_of(zero))


@lowering("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(f(Dequantize(a), Dequantize(b)))."""
    inputs = _inputs(node, 8)
    result = edit.add(node.op.removeprefix("QLinear"), _real(edit, *inputs[:3]), _real(edit, *inputs[3:6]))
    return _saturated(edit, edit.Div(result, inputs[6]), inputs[7], edit.type_of(inputs[0]))


@lowering(*(f"com.microsoft.QLinear{op}" for op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")))
def qlinear_unary(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(f(Dequantize(x))), with the channels first."""
    x, x_scale, x_zero, scale, zero = _inputs(node, 5)
    settings = dict(node.attrs)
    if settings.pop("channels_last", 0):
        raise Declined("its channels come last")
    result = edit.add(node.op.removeprefix("QLinear"), _real(edit, x, x_scale, x_zero), **settings)
    return _saturated(edit, edit.Div(result, scale), zero, edit.type_of(x))


@lowering("com.microsoft.QLinearConcat")
def qlinear_concat(edit: Rewriter, node: gs.Node) -> Value:
    """Quantize(Concat of each input dequantized)."""
    scale, zero, *triples = node.inputs
    parts = [_real(edit, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _saturated(edit, edit.Div(edit.concat(parts, node.attrs["axis"]), scale), zero, edit.type_of(zero))


def _inputs(node: gs.Node, count: int) -> list[Value]:
    """With None for each one that is omitted."""
    return [each if each.name else None for each in node.inputs] + [None] * (count - len(node.inputs))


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
    return edit.Conv(_centred(edit, x, x_zero), kernels, None if bias is None else edit.widen(bias), **node.attrs)


def _saturated(edit: Rewriter, steps: Value, zero: Value, dtype: np.dtype[Any]) -> Value:
    if dtype not in _QUANTIZED_TYPES:
        raise Declined(f"its result is {dtype}")
    whole, zeros = edit.Round(steps), edit.constant(zero)
    if zero is not None and (zeros is None or zeros.any()):
        whole = edit.Add(whole, edit.widen(zero))
    return edit.narrow(edit.Clip(whole, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)
