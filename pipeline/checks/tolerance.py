"""How far two results may lie apart, and how far they do."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from pipeline.graph import interface
from pipeline.graph.elements import element_types
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array

_SMALLEST_SLICE = 32
_HUGE = 1e30


@dataclass(frozen=True, order=True)
class RelativeTolerance:
    """Limits on the error, as fractions of each element's scale."""

    peak: float
    mean: float
    """Of the root mean square."""
    floor: float
    """An absolute error that is always allowed."""
    name: str
    smallest_scale: float = 1e-3
    """As a fraction of the tensor's largest value."""


EXACT = RelativeTolerance(0, 0, 0, "no change")
ROUNDING = RelativeTolerance(2e-4, 2e-4, 1e-30, "rounding")
OTHER_RUNTIME = RelativeTolerance(2e-3, 5e-4, 1e-6, "another runtime's rounding")
FP16 = RelativeTolerance(0.05, 0.005, 1e-6, "FP16")
BF16 = RelativeTolerance(0.25, 0.04, 1e-6, "BF16")
INT8 = RelativeTolerance(0.6, 0.1, 1e-6, "INT8")
INT8_LAYER = replace(INT8, smallest_scale=0.25)
"""For inner tensors: a quantizer has one step size for a whole tensor, however modest some of its channels are."""


@dataclass(frozen=True)
class UserTolerance:
    """The user's own tolerance."""

    rtol: float | None
    atol: float | None
    name = "verify's rtol and atol"


Tolerance = RelativeTolerance | UserTolerance


@dataclass(frozen=True)
class Difference:
    error: float = 0
    """The largest absolute difference; infinite where no number describes it."""
    allowed: float = 0
    """The largest absolute difference that any element may have."""
    fault: str = ""
    """Empty within the tolerance. Otherwise it reads on from a tensor's name: "differs by 0.3 ..."."""
    lost_number: bool = False
    """Whether a NaN or an infinity stands against a number."""


def worst(diffs: list[Difference]) -> Difference:
    faulty = max(diffs, key=lambda diff: (diff.lost_number, bool(diff.fault), diff.error), default=Difference())
    error, allowed = max((diff.error for diff in diffs), default=0), max((diff.allowed for diff in diffs), default=0)
    return Difference(error, allowed, faulty.fault, faulty.lost_number)


def first_fault(diffs: Mapping[str, Difference]) -> str:
    return next((f'"{name}" {diff.fault}' for name, diff in diffs.items() if diff.fault), "")


def cosine(one: Array, other: Array) -> float:
    """Of two arrays of finite numbers. Zeros have no direction, so they agree only with zeros."""
    if np.array_equal(one, other):
        return 1.0
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return min(float(np.vdot(one, other)) / lengths, 1.0) if 0 < lengths < math.inf else 0.0


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def rounding_of(array: Array) -> RelativeTolerance:
    """The tolerance for a few operations in the array's own type."""
    return {"float16": FP16, "bfloat16": BF16}.get(array.dtype.name, ROUNDING)


def measure(expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    """Compare two values of any ONNX type. Element types may differ: only the numbers count."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if expected.keys() != actual.keys():
            return Difference(math.inf, fault="has other keys")
        return measure(np.array(list(expected.values())), np.array([actual[key] for key in expected]), tolerance)
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return Difference(math.inf, fault=f"holds {len(actual)} items instead of {len(expected)}")
        return worst([measure(one, other, tolerance) for one, other in zip(expected, actual, strict=True)])
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return Difference() if expected is actual else Difference(math.inf, fault="is another kind of value")
    if expected.shape != actual.shape:
        return Difference(math.inf, fault=f"has shape {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.dtype.kind in "OUS" or actual.dtype.kind in "OUS":
        wrong = np.count_nonzero(expected.astype(object) != actual.astype(object))
        return Difference(math.inf, fault=f"differs in {wrong} of {expected.size} strings") if wrong else Difference()
    if not expected.size or (tolerance == EXACT and np.array_equal(expected, actual)):
        return Difference()
    with np.errstate(all="ignore"):
        return _measure_numbers(np.atleast_1d(expected), np.atleast_1d(actual), tolerance)


def measure_all(expected: Iterable[Any], actual: Iterable[Any], name: str, tolerance: Tolerance) -> Difference:
    """The worst difference of the tensor `name`, in two lists of results."""
    return worst([measure(want[name], got[name], tolerance) for want, got in zip(expected, actual, strict=True)])


def _measure_numbers(expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    if isinstance(tolerance, RelativeTolerance) and not is_float(expected.dtype):
        tolerance = EXACT
    wide = np.float32 if all(is_float(side.dtype) and side.itemsize <= 4 for side in (expected, actual)) else np.float64
    want: Array = expected.astype(wide, copy=False)
    got: Array = actual.astype(wide, copy=False)
    errors, sizes = np.abs(want - got), np.abs(want)
    if not is_float(expected.dtype) and not is_float(actual.dtype):
        errors = np.maximum(errors, expected != actual)  # float64 cannot tell large integers apart
    if not np.isfinite(errors).all() or sizes.max() >= _HUGE:
        same = (want == got) | (np.isnan(want) & np.isnan(got))
        if isinstance(tolerance, RelativeTolerance) and tolerance >= FP16:
            # Masks write the type's limit for "infinite", and a narrower type has a lower limit.
            same |= (sizes >= _HUGE) & (got * np.sign(want) >= 1e4)
        lost = ~same & ~(np.isfinite(want) & np.isfinite(got))
        if lost.any():
            at = _place(lost)
            fault = f"is {got[at]:g} instead of {want[at]:g} at {list(at)} ({lost.sum()} such of {lost.size} values)"
            return Difference(math.inf, fault=fault, lost_number=True)
        errors, sizes = np.where(same, 0, errors), np.where(same & ~(sizes < _HUGE), 0, sizes)
    allowed = _allowed(sizes, tolerance)
    error, most = float(errors.max()), float(allowed.max())
    if (beyond := errors > allowed).any():
        at = _place(np.where(beyond, errors, 0))
        limit = f"{allowed[at]:.3g} is allowed for {tolerance.name}" if allowed[at] else "no difference is allowed"
        values = f"{got[at]:.9g} instead of {want[at]:.9g} at {list(at)}"
        return Difference(error, most, f"differs by {errors[at]:.3g} ({values}), where {limit}")
    if isinstance(tolerance, RelativeTolerance) and tolerance.mean < tolerance.peak and errors.size >= _SMALLEST_SLICE:
        mean = tolerance.peak * math.sqrt(np.square(errors / allowed).mean())
        if mean > tolerance.mean:
            limit = f"{tolerance.mean:.2%} is allowed for {tolerance.name}"
            return Difference(
                error, most, f"differs by up to {error:.3g}, on average {mean:.2%} of its scale, where {limit}"
            )
    return Difference(error, most)


def _allowed(sizes: Array, tolerance: Tolerance) -> Array:
    if isinstance(tolerance, RelativeTolerance):
        allowed = tolerance.peak * _scales(sizes, tolerance.smallest_scale) + tolerance.floor
    elif tolerance.atol is None:
        allowed = (tolerance.rtol or 0) * np.maximum(sizes, sizes.mean())
    else:
        allowed = tolerance.atol + (tolerance.rtol or 0) * sizes
    return np.broadcast_to(np.minimum(allowed, np.finfo(sizes.dtype).max), sizes.shape)


def _scales(sizes: Array, smallest: float) -> Array:
    """For each element, the largest value of the most modest slice through it.

    One tensor may hold boxes in pixels next to scores below 1, and the boxes' scale would hide any error in the scores.
    """
    largest = sizes.max(keepdims=True)
    scales = largest
    for axis, length in enumerate(sizes.shape):
        if length > 1 and sizes.size // length >= _SMALLEST_SLICE:
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            scales = np.minimum(scales, sizes.max(axis=others, keepdims=True))
    result: Array = np.maximum(scales, largest * smallest)
    return result


def _place(weights: Array) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(weights.argmax(), weights.shape))


def shaped_like(actual: Any, own: Any) -> Any:
    """A runtime's result in the shape of onnxruntime's, where it only added or dropped axes of length 1."""
    if not isinstance(own, np.ndarray):
        return actual
    array = np.asarray(actual)
    return array.reshape(own.shape) if array.squeeze().shape == own.squeeze().shape else array


def arrays_in(value: Any) -> list[Array]:
    """The tensors of a value, which may be a sequence, a map or absent."""
    if isinstance(value, list):
        return [array for item in value for array in arrays_in(item)]
    if isinstance(value, dict):
        return [np.array(list(value.values()))]
    return [value] if isinstance(value, np.ndarray) else []


_NARROW_TYPES = {onnx.TensorProto.FLOAT16: FP16, onnx.TensorProto.BFLOAT16: BF16}


def arithmetic(model: onnx.ModelProto) -> RelativeTolerance:
    """The tolerance of the narrowest number type that the model computes in."""
    if any(name.endswith("QuantizeLinear") or "DynamicQuantize" in name for name in interface.count_operators(model)):
        return INT8
    return float_arithmetic(model)


def float_arithmetic(model: onnx.ModelProto) -> RelativeTolerance:
    """The tolerance of the narrowest floating-point type that the model computes in."""
    types = element_types(model)
    return max((tolerance for element, tolerance in _NARROW_TYPES.items() if element in types), default=ROUNDING)


def has_quantized_weights(model: onnx.ModelProto) -> bool:
    """Whether a matrix product reads weights that are stored as integers."""
    nodes = list(walk.nodes(model))
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    codes = {each.name for each in walk.tensors(model) if each.data_type in (each.UINT4, each.UINT8) and each.dims[1:]}
    dequantized |= {node.output[0] for node in nodes if node.op_type == "Cast" and node.input[0] in codes}
    for node in nodes if dequantized else ():
        if node.op_type in ("Reshape", "Transpose", "Cast", "Sub", "Mul", "Slice") and node.input[0] in dequantized:
            dequantized.add(node.output[0])
    products = (node for node in nodes if node.op_type.startswith(("MatMul", "Gemm")))
    return any(node.op_type == "MatMulNBits" or dequantized.intersection(node.input[1:2]) for node in products)


def narrow_weight_bytes(model: onnx.ModelProto) -> int:
    """The size of the weights that have 8 bits or fewer."""
    narrow = (tensor for tensor in walk.tensors(model) if tensor_refs.element_bits(tensor.data_type) <= 8)
    return sum(tensor_refs.byte_size(tensor) for tensor in narrow if tensor.data_type != tensor.BOOL)
