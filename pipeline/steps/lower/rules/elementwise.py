"""Rules for arithmetic, logic, activations and random numbers."""

import math
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering
from pipeline.steps.lower.rules.casts import as_int64

_BITS_A_ROUND = 11
_SERIES: dict[str, list[Value]] = {"Asinh": [-15 / 336, 3 / 40, -1 / 6, 1], "Atanh": [1 / 7, 1 / 5, 1 / 3, 1]}
"""The factors of x⁷, x⁵, x³ and x."""

# Arithmetic


@lowering("Neg")
def neg(edit: Rewriter, node: gs.Node) -> Value:
    """-x = x * -1."""
    return edit.Mul(node.inputs[0], -1)


@lowering("Reciprocal")
def reciprocal(edit: Rewriter, node: gs.Node) -> Value:
    """Reciprocal(x) = 1 / x."""
    return edit.Div(1, node.inputs[0])


@lowering("Sum", "Mean")
def sum_or_mean(edit: Rewriter, node: gs.Node) -> Value:
    """Sum(a, b, c) = a + b + c, and Mean divides that by their number."""
    total = reduce(edit.Add, node.inputs)
    return edit.Div(total, len(node.inputs)) if node.op == "Mean" else total


@lowering("Abs")
def absolute(edit: Rewriter, node: gs.Node) -> Value:
    """|x| = Max(x, -x), for a signed type."""
    return edit.Max(node.inputs[0], edit.Mul(node.inputs[0], -1))


@lowering("Sign")
def sign(edit: Rewriter, node: gs.Node) -> Value:
    """Sign(x) = 1 where x > 0, -1 where x < 0, and else x."""
    x = node.inputs[0]
    return edit.Where(edit.Greater(x, 0), 1, edit.Where(edit.Less(x, 0), -1, x))


@lowering("Floor", "Ceil")
def floor_or_ceil(edit: Rewriter, node: gs.Node) -> Value:
    """Floor(x) = -Ceil(-x), and the reverse."""
    return edit.Mul(edit.add("Ceil" if node.op == "Floor" else "Floor", edit.Mul(node.inputs[0], -1)), -1)


@lowering("Round")
def round_to_even(edit: Rewriter, node: gs.Node) -> Value:
    """Round(x) = Floor(x), plus 1 where the rest is over a half, or is a half and Floor(x) is odd."""
    x = node.inputs[0]
    below = edit.Floor(x)
    rest, half = edit.Sub(x, below), edit.Mul(below, 0.5)
    even = edit.Mul(edit.Ceil(half), 2)
    return edit.Where(edit.Equal(rest, 0.5), even, edit.Where(edit.Greater(rest, 0.5), edit.Add(below, 1), below))


@lowering("Mod")
def mod(edit: Rewriter, node: gs.Node) -> Value:
    """fmod(x, y) = x - trunc(x / y) * y, for floats by long division. Without fmod, y is added if signs differ."""
    x, y = node.inputs
    rest = _float_remainder(edit, x, y) if edit.is_float(x) else edit.Sub(x, edit.Mul(edit.Div(x, y), y))
    if edit.argument(node, "fmod") or edit.type_of(x).kind == "u":
        return rest
    opposed = edit.Less(edit.Where(edit.Less(y, 0), edit.Mul(rest, -1), rest), 0)
    return edit.Where(opposed, edit.Add(rest, y), rest)


def _float_remainder(edit: Rewriter, x: Value, y: Value) -> Value:
    """Exact, where x - trunc(x / y) * y loses every digit once x / y is large.

    Each round takes 11 bits off the quotient. With the divisor in two halves of 12 bits, no product is rounded.
    """
    if (dtype := edit.type_of(x)) not in (np.float16, np.float32):
        raise Declined(f"its long division would take too many nodes in {dtype}")
    known, limits = edit.constant(y), np.finfo(dtype)
    smallest = max(float(limits.smallest_subnormal), 0 if known is None else float(np.abs(known).min(initial=1)))
    rounds = math.ceil((limits.maxexp - math.log2(smallest)) / _BITS_A_ROUND)
    a, b = (edit.Abs(edit.cast(each, np.float32)) for each in (x, y))
    # Veltkamp's split, of a large divisor scaled down so that it cannot overflow.
    shrink = edit.Where(edit.Greater(b, 1), np.float32(2**-13), np.float32(1))
    small = edit.Mul(b, shrink)
    spread = edit.Mul(small, 2**12 + 1)
    divisors = [(b, edit.Div(edit.Sub(spread, edit.Sub(spread, small)), shrink))]
    for _ in range(rounds - 1):
        larger = [edit.Mul(each, 2**_BITS_A_ROUND) for each in divisors[-1]]
        too_large = edit.Greater(larger[0], a)
        whole, high = (edit.Where(too_large, old, new) for old, new in zip(divisors[-1], larger, strict=True))
        divisors.append((whole, high))
    rest = a
    for whole, high in reversed(divisors):
        digits = edit.Floor(edit.Div(rest, whole))
        rest = edit.Sub(edit.Sub(rest, edit.Mul(digits, high)), edit.Mul(digits, edit.Sub(whole, high)))
    rest = edit.Where(edit.Less(rest, 0), edit.Add(rest, b), rest)  # a quotient may have been rounded up
    rest = edit.Where(edit.Less(a, b), a, rest)  # y may be infinite
    return edit.cast(edit.Where(edit.Less(x, 0), edit.Mul(rest, -1), rest), dtype)


@lowering("Tan")
def tan(edit: Rewriter, node: gs.Node) -> Value:
    """tan x = sin x / cos x."""
    return edit.Div(edit.Sin(node.inputs[0]), edit.Cos(node.inputs[0]))


@lowering("Cos")
def cos(edit: Rewriter, node: gs.Node) -> Value:
    """cos x = 1 - 2 sin²(x / 2)."""
    sine = edit.Sin(edit.Mul(node.inputs[0], 0.5))
    return edit.Sub(1, edit.Mul(edit.Mul(sine, sine), 2))


@lowering("Cosh", "Sinh")
def cosh_or_sinh(edit: Rewriter, node: gs.Node) -> Value:
    """cosh x = (exp x + exp -x) / 2, and sinh x = cosh x * tanh x, which does not cancel near 0."""
    x = node.inputs[0]
    cosh = edit.Mul(edit.Add(edit.Exp(x), edit.Exp(edit.Mul(x, -1))), 0.5)
    return cosh if node.op == "Cosh" else edit.Mul(cosh, edit.Tanh(x))


@lowering("Expm1")
def expm1(edit: Rewriter, node: gs.Node) -> Value:
    """exp x - 1 = tanh(x / 2) * (exp x + 1), which does not cancel near 0."""
    x = node.inputs[0]
    return edit.Mul(edit.Tanh(edit.Mul(x, 0.5)), edit.Add(edit.Exp(x), 1))


@lowering("Log1p")
def log1p(edit: Rewriter, node: gs.Node) -> Value:
    """log(1 + x) = 2 atanh(x / (2 + x)) where |x| < 1/2, which does not cancel near 0."""
    x = node.inputs[0]
    near = edit.Mul(edit.Atanh(edit.Div(x, edit.Add(x, 2))), 2)
    return edit.Where(edit.Less(edit.Abs(x), 0.5), near, edit.Log(edit.Add(x, 1)))


@lowering("Asin", "Acos")
def asin_or_acos(edit: Rewriter, node: gs.Node) -> Value:
    """acos x = 2 atan √((1 - x) / (1 + x)), and asin x = atan(x / √((1 - x)(1 + x)))."""
    x = node.inputs[0]
    less, more = edit.Sub(1, x), edit.Add(x, 1)
    if node.op == "Acos":
        return edit.Mul(edit.Atan(edit.Sqrt(edit.Div(less, more))), 2)
    return edit.Atan(edit.Div(x, edit.Sqrt(edit.Mul(less, more))))


@lowering("Asinh", "Acosh", "Atanh")
def inverse_hyperbolic(edit: Rewriter, node: gs.Node) -> Value:
    """asinh x = ±log(|x| + √(x² + 1)), acosh x = log(x + √(x² - 1)), and atanh x = log((1 + x) / (1 - x)) / 2.

    Near 0 the logarithms cancel, so their series take over. Far from it x² overflows, and asinh x = ±log 2|x|.
    """
    x = node.inputs[0]
    if node.op == "Acosh":
        return edit.Log(edit.Add(x, edit.Mul(edit.Sqrt(edit.Add(x, 1)), edit.Sqrt(edit.Sub(x, 1)))))
    size, square = edit.Abs(x), edit.Mul(x, x)
    if node.op == "Atanh":
        result = edit.Mul(edit.Log(edit.Div(edit.Add(x, 1), edit.Sub(1, x))), 0.5)
    else:
        usual = edit.Log(edit.Add(size, edit.Sqrt(edit.Add(square, 1))))
        result = edit.Mul(
            edit.Sign(x), edit.Where(edit.Greater(size, 250), edit.Add(edit.Log(size), math.log(2)), usual)
        )
    series = reduce(lambda total, factor: edit.Add(edit.Mul(square, total), factor), _SERIES[node.op])
    return edit.Where(edit.Less(size, 0.125), edit.Mul(x, series), result)


# Tests and logic


@lowering("IsNaN")
def is_nan(edit: Rewriter, node: gs.Node) -> Value:
    """IsNaN(x) = not x == x."""
    return edit.Not(edit.Equal(node.inputs[0], node.inputs[0]))


@lowering("IsInf")
def is_inf(edit: Rewriter, node: gs.Node) -> Value:
    """IsInf(x) = |x| > the largest finite number."""
    x = node.inputs[0]
    if edit.type_of(x) not in (np.float32, np.float64):
        x = edit.cast(x, np.float32)
    largest = np.finfo(edit.type_of(x)).max
    positive, negative = edit.argument(node, "detect_positive"), edit.argument(node, "detect_negative")
    if positive and negative:
        return edit.Greater(edit.Abs(x), largest)
    return edit.Greater(x, largest) if positive else edit.Less(x, -largest if negative else x)


@lowering("Or")
def de_morgan(edit: Rewriter, node: gs.Node) -> Value:
    """a or b = not (not a and not b)."""
    return edit.Not(edit.And(*map(edit.Not, node.inputs)))


@lowering("Not", "And", "Or", "Xor")
def logic_by_counting(edit: Rewriter, node: gs.Node) -> Value:
    """With n the number of true inputs, Not is n == 0, And is n == 2, Xor is n == 1, and Or is n > 0."""
    count = reduce(edit.Add, (edit.Cast(each, to=np.float32) for each in node.inputs))
    return edit.Greater(count, 0) if node.op == "Or" else edit.Equal(count, {"Not": 0, "Xor": 1, "And": 2}[node.op])


@lowering("BitwiseNot")
def bitwise_not(edit: Rewriter, node: gs.Node) -> Value:
    """~x = (all bits set) - x."""
    return edit.Sub(edit.like(node.inputs[0], -1), node.inputs[0])


@lowering("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(edit: Rewriter, node: gs.Node) -> Value:
    """a & b sums the bits that both have, found by division; a | b = a + b - (a & b), and a ^ b takes it off twice."""
    a, b = node.inputs
    limits = np.iinfo(edit.type_of(a))
    if not limits.min:
        raise Declined("its inputs are unsigned")
    powers = edit.like(a, [1 << bit for bit in range(limits.bits - 1)])

    def bits(x: Value) -> tuple[Value, Value]:
        """The sign bit, and the others along a new last axis."""
        negative = edit.Where(edit.Less(x, 0), edit.like(a, 1), edit.like(a, 0))
        shifted = edit.Div(edit.Unsqueeze(edit.Sub(x, edit.Mul(negative, limits.min)), -1), powers)
        return negative, edit.Sub(shifted, edit.Mul(edit.Div(shifted, 2), 2))

    (a_sign, a_bits), (b_sign, b_bits) = bits(a), bits(b)
    terms = edit.Mul(edit.Mul(a_bits, b_bits), powers)
    # Runtimes reduce integers by way of floats, so the halves are added instead.
    terms = edit.Concat(terms, edit.Unsqueeze(edit.Mul(edit.Mul(a_sign, b_sign), limits.min), -1), axis=-1)
    for power in reversed(range(limits.bits.bit_length() - 1)):
        terms = edit.Add(edit.slice(terms, -1, 0, 1 << power), edit.slice(terms, -1, 1 << power, 2 << power))
    both = edit.Squeeze(terms, -1)
    if node.op == "BitwiseAnd":
        return both
    return edit.Add(a if node.op == "BitwiseOr" else edit.Sub(a, both), edit.Sub(b, both))


@lowering("BitShift")
def bit_shift(edit: Rewriter, node: gs.Node) -> Value:
    """x << n = x * 2ⁿ and x >> n = x / 2ⁿ, for unsigned x and n below its width."""
    x, count = node.inputs
    dtype = edit.type_of(x)
    if dtype.kind != "u":
        raise Declined("its inputs are signed")
    if (counts := edit.constant(count)) is None or counts.max(initial=0) >= 8 * dtype.itemsize:
        raise Declined("its shift is not a constant below the type's width")
    return edit.add("Mul" if node.attrs["direction"] == "LEFT" else "Div", x, np.ones((), dtype) << counts)


@lowering("BitShift")
def bit_shift_in_int64(edit: Rewriter, node: gs.Node) -> Value:
    """The low bits of x * 2ⁿ, or x / 2ⁿ rounded down, for up to 32 bits. An n out of range counts as the width."""
    dtype = edit.type_of(node.inputs[0])
    if (width := 8 * dtype.itemsize) > 32:
        raise Declined("int64 does not hold its products")
    x, count = (as_int64(edit, each) for each in node.inputs)
    count = edit.Where(edit.Less(count, 0), width, edit.Min(count, width))
    power, lowest = edit.Gather(1 << np.arange(width + 1, dtype=np.int64), count), int(np.iinfo(dtype).min)
    if node.attrs["direction"] == "LEFT":
        result = edit.Add(edit.Mod(edit.Sub(edit.Mul(x, power), lowest), 1 << width), lowest)
    else:
        result = edit.Div(edit.Sub(x, edit.Mod(x, power)), power)
    if dtype == np.int32:
        return edit.cast(result, dtype)
    return edit.narrow(edit.cast(result, np.float32) if width < 32 else result, dtype)


# Activations. Most others have a function body.


@lowering("Celu")
def celu(edit: Rewriter, node: gs.Node) -> Value:
    """Celu(x) = alpha * Elu(x / alpha), for a positive alpha."""
    if (alpha := edit.argument(node, "alpha")) <= 0:
        raise Declined("its alpha is not positive")
    return edit.Mul(edit.Elu(edit.Div(node.inputs[0], alpha), alpha=1.0), alpha)


@lowering("Selu")
def selu(edit: Rewriter, node: gs.Node) -> Value:
    """Selu(x) = gamma * Elu(x)."""
    return edit.Mul(edit.Elu(node.inputs[0], alpha=edit.argument(node, "alpha")), edit.argument(node, "gamma"))


@lowering("Softsign")
def softsign(edit: Rewriter, node: gs.Node) -> Value:
    """Softsign(x) = x / (1 + |x|)."""
    return edit.Div(node.inputs[0], edit.Add(edit.Abs(node.inputs[0]), 1))


@lowering("ThresholdedRelu")
def thresholded_relu(edit: Rewriter, node: gs.Node) -> Value:
    """x where x > alpha, and else 0."""
    x = node.inputs[0]
    return edit.Where(edit.Greater(x, edit.argument(node, "alpha", 1.0)), x, 0)


@lowering("Shrink")
def shrink(edit: Rewriter, node: gs.Node) -> Value:
    """x + bias where x < -lambd, x - bias where x > lambd, and else 0. Integers are computed in float32."""
    x = node.inputs[0] if edit.is_float(node.inputs[0]) else edit.cast(node.inputs[0], np.float32)
    limit, bias = edit.argument(node, "lambd"), edit.argument(node, "bias")
    upper = edit.Where(edit.Greater(x, limit), edit.Sub(x, bias), 0)
    return edit.cast(edit.Where(edit.Less(x, -limit), edit.Add(x, bias), upper), edit.type_of(node.inputs[0]))


@lowering("Softplus")
def softplus(edit: Rewriter, node: gs.Node) -> Value:
    """log(1 + exp x) = Relu(x) + log(1 + exp -|x|), which does not overflow."""
    x = node.inputs[0]
    return edit.Add(edit.Relu(x), edit.Log(edit.Add(edit.Exp(edit.Mul(edit.Abs(x), -1)), 1)))


@lowering("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def fused_gelu(edit: Rewriter, node: gs.Node) -> Value:
    """Gelu(x + bias) = y / 2 * (1 + erf(y / √2)) for y = x + bias. FastGelu has the usual tanh in place of erf."""
    y = reduce(edit.Add, [each for each in node.inputs if each.name])
    if node.op == "FastGelu":
        cubic = edit.Mul(y, edit.Add(edit.Mul(edit.Mul(y, y), 0.044715), 1))
        step = edit.Tanh(edit.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        step = edit.Erf(edit.Div(y, math.sqrt(2)))
    return edit.Mul(edit.Mul(y, 0.5), edit.Add(step, 1))


@lowering("com.microsoft.QuickGelu")
def quick_gelu(edit: Rewriter, node: gs.Node) -> Value:
    """x * sigmoid(alpha * x)."""
    return edit.Mul(node.inputs[0], edit.Sigmoid(edit.Mul(node.inputs[0], node.attrs.get("alpha", 1.702))))


# Random operators. The distribution stays, and the numbers that a seed gives do not.


@lowering("Dropout")
def dropout(edit: Rewriter, node: gs.Node) -> list[Value]:
    """Outside training, Dropout(x) = x, and its mask is all true."""
    if edit.opset < 7 and not edit.argument(node, "is_test"):
        raise Declined("it is in training mode")
    if edit.fixed(node, "training_mode") and edit.fixed(node, "ratio", 0.5):
        raise Declined("it is in training mode")
    x = node.inputs[0]
    if not any(map(edit.is_used, node.outputs[1:])) or edit.opset < 12:  # earlier opsets leave the mask undefined
        return [x]
    return [x, edit.Expand(np.array(True), edit.Shape(x))]


@lowering("Bernoulli")
def bernoulli(edit: Rewriter, node: gs.Node) -> Value:
    """Bernoulli(p) = u < p, for u uniform in [0, 1)."""
    p = node.inputs[0]
    drawn = edit.Less(edit.RandomUniformLike(p, seed=node.attrs.get("seed")), p)
    return edit.cast(drawn, edit.type_of(node.outputs[0]))


@lowering("RandomNormal", "RandomUniform")
def random_of_shape(edit: Rewriter, node: gs.Node) -> Value:
    """Random(shape) = RandomLike(zeros of that shape)."""
    settings = {name: value for name, value in node.attrs.items() if name != "shape"}
    zeros = edit.ConstantOfShape(node.attrs["shape"], value=edit.like(node.outputs[0], 0))
    return edit.add(f"{node.op}Like", zeros, **settings)


@lowering("RandomUniformLike")
def uniform_from_normal(edit: Rewriter, node: gs.Node) -> Value:
    """(1 + erf(z / √2)) / 2 is uniform between 0 and 1, for a standard normal z."""
    low, high = edit.argument(node, "low"), edit.argument(node, "high")
    normal = edit.RandomNormalLike(node.inputs[0], dtype=node.attrs.get("dtype"), seed=node.attrs.get("seed"))
    return edit.Add(edit.Mul(edit.Erf(edit.Div(normal, math.sqrt(2))), (high - low) / 2), (high + low) / 2)
