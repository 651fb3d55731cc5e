"""The values of the small tensors with which exporters compute shapes.

An array of objects is known in part: beside sizes it holds symbolic names, and None for an unknown size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from pipeline.graph import operators
from pipeline.graph.interface import Dimension
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array

_MOST_ELEMENTS = 64
_Rule = Callable[..., Any]


def small_value(tensor: onnx.TensorProto) -> Array | None:
    if tensor_refs.is_lazy(tensor) or math.prod(tensor.dims) > _MOST_ELEMENTS:
        return None
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        return None
    return array if array.dtype.kind in "fiub" else None


def is_partial(array: Array) -> bool:
    return array.dtype == object


def evaluate(node: onnx.NodeProto, inputs: Sequence[Array | None]) -> Array | None:
    """What the node computes, if it is one of shape arithmetic. None stands for an omitted input."""
    if (tensor := operators.constant_of(node)) is not None:
        return small_value(tensor)
    rule = _DATA_MOVEMENT.get(node.op_type) or _ARITHMETIC.get(node.op_type)
    if rule is None or not walk.is_standard(node):
        return None
    exact = {"Concat": [], "Cast": []}.get(node.op_type, inputs[1:] if node.op_type in _DATA_MOVEMENT else inputs)
    if any(array is not None and is_partial(array) for array in exact):
        return None
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    try:
        with np.errstate(all="raise"):
            return _normalized(rule(*inputs, **attributes))
    except (ValueError, TypeError, IndexError, KeyError, ArithmeticError):  # the node is invalid, or of a rare form
        return None


def evaluate_shape(node: onnx.NodeProto, shape: Sequence[Dimension]) -> Array | None:
    """What a Shape node gives for a tensor of this shape."""
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    return _normalized(np.array(shape[bounds.get("start") : bounds.get("end")], object))


def taken_branch(node: onnx.NodeProto, condition: Array | None) -> onnx.GraphProto | None:
    """The branch that an If takes, if its condition is known."""
    if condition is None or condition.size != 1:
        return None
    wanted = "then_branch" if condition.item() else "else_branch"
    return next((each.g for each in node.attribute if each.name == wanted and each.HasField("g")), None)


def target_sizes(operator: str, target: Array) -> list[Dimension]:
    """What a target shape says of each axis of the result. A Reshape's 0 and -1, and an Expand's 1, say nothing."""
    least = 2 if operator == "Expand" else 1
    return [None if isinstance(size, int) and size < least else size for size in target.tolist()]


def _normalized(result: Any) -> Array | None:
    if result is None or np.size(result) > _MOST_ELEMENTS:
        return None
    array = np.asarray(result)
    if is_partial(array) and all(isinstance(item, int) for item in array.flat):
        return array.astype(np.int64)
    return array


def _cast(data: Array, to: int, **_: object) -> Array | None:
    if is_partial(data):
        return data if to == onnx.TensorProto.INT64 else None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    return data.astype(dtype) if dtype.kind in "fiub" else None


def _slice(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * data.ndim
    for position, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[position]), -data.shape[axis])  # NumPy would leave nothing of a backward slice
        index[axis] = slice(start, int(ends[position]), 1 if steps is None else int(steps[position]))
    return data[tuple(index)]


def _gather(data: Array, indices: Array, axis: int = 0) -> Array:
    return np.array(np.take(data, indices, axis), data.dtype)


def _divide(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _fill(shape: Array, value: onnx.TensorProto | None = None) -> Array | None:
    filler = np.zeros(1, np.float32) if value is None else small_value(value)
    if filler is None or math.prod(shape.tolist()) > _MOST_ELEMENTS:
        return None
    return np.full(shape.tolist(), filler.reshape(()))


def _reduce(operation: np.ufunc, data: Array, axes: Any = None, keepdims: int = 1) -> Any:
    return operation.reduce(data, _axes(axes) or None, data.dtype, keepdims=bool(keepdims))


def _axes(axes: Any) -> Any:
    return None if axes is None else tuple(np.ravel(axes).tolist())


# Parameters are named as the operators' attributes, so that one rule serves the opsets in which they are inputs too.
_DATA_MOVEMENT: dict[str, _Rule] = {
    "Cast": _cast,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": _gather,
    "Identity": lambda data: data,
    "Reshape": lambda data, shape, allowzero=0: data.reshape(shape.tolist()),
    "Slice": _slice,
    "Squeeze": lambda data, axes=None: np.squeeze(data, _axes(axes)),
    "Transpose": lambda data, perm=None: np.transpose(data, perm),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, _axes(axes)),
}
_ARITHMETIC: dict[str, _Rule] = {
    "Add": lambda left, right: left + right,
    "And": lambda left, right: left & right,
    "Ceil": np.ceil,
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Equal": lambda left, right: left == right,
    "Floor": np.floor,
    "Greater": lambda left, right: left > right,
    "Less": lambda left, right: left < right,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mod": lambda left, right, fmod=0: (np.fmod if fmod else np.mod)(left, right),
    "Mul": lambda left, right: left * right,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "ReduceMax": partial(_reduce, np.maximum),
    "ReduceMin": partial(_reduce, np.minimum),
    "ReduceProd": partial(_reduce, np.multiply),
    "ReduceSum": partial(_reduce, np.add),
    "Size": lambda data: np.int64(data.size),
    "Sub": lambda left, right: left - right,
    "Where": np.where,
}
