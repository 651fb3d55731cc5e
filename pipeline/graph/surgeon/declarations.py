"""A tensor's declared type: from a `ValueInfoProto` to `dtype`, `shape` and `type`, and back."""

import operator
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError
from pipeline.graph import declared
from pipeline.graph.elements import numpy_type, onnx_type
from pipeline.graph.surgeon.origins import Shape, TensorOrigin, origin_of

_UNDECLARED = TensorOrigin("", None)
_WRAPPERS = ("sequence_type", "optional_type")
_TENSORS = ("tensor_type", "sparse_tensor_type")


def read_declaration(origin: TensorOrigin, declaration: onnx.ValueInfoProto) -> None:
    """A sequence or an optional shows its elements' type, and only a tensor shows a shape."""
    origin.declaration = declaration
    origin.kind = declaration.type.WhichOneof("value") or "tensor_type"
    tensor = _tensor_part(declaration.type)
    if tensor is None:
        return
    origin.dtype = numpy_type(tensor.elem_type)
    if origin.kind in _TENSORS and tensor.HasField("shape"):
        origin.shape = tuple([_size(axis) for axis in tensor.shape.dim])


def declare(tensor: gs.Tensor, target: onnx.ValueInfoProto, entry: onnx.ValueInfoProto | None = None) -> None:
    """Fill `target` from `entry`, or else from the tensor's first declaration, changing what the step changed."""
    origin = origin_of(tensor) or _UNDECLARED
    entry = entry or origin.declaration
    if entry is None:
        origin = _UNDECLARED
    else:
        target.CopyFrom(entry)
    if target.name != tensor.name:
        target.name = tensor.name
    kind = vars(tensor).get("type") or "tensor_type"
    if kind != origin.kind and isinstance(tensor, gs.Variable):
        target.ClearField("type")
        origin = _UNDECLARED
    retyped, reshaped = _is_retyped(tensor, origin), _shape_of(tensor) != origin.shape
    if not (retyped or reshaped):
        return
    if tensor.dtype is None and retyped:
        target.ClearField("type")
        if tensor.shape is None:
            return
    if not target.type.WhichOneof("value"):
        wrapper = getattr(target.type, kind)
        (wrapper.elem_type.tensor_type if kind in _WRAPPERS else wrapper).SetInParent()
        retyped = reshaped = True
    if (part := _tensor_part(target.type)) is None:
        return
    if retyped and tensor.dtype is not None:
        part.elem_type = onnx_type(tensor.dtype)
    if reshaped:
        _write_shape(part, tensor)


def _is_retyped(tensor: gs.Tensor, origin: TensorOrigin) -> bool:
    if tensor.dtype is origin.dtype:
        return False
    return tensor.dtype is None or origin.dtype is None or onnx_type(tensor.dtype) != onnx_type(origin.dtype)


def _shape_of(tensor: gs.Tensor) -> Shape | None:
    return None if tensor.shape is None else tuple(tensor.shape)


def _tensor_part(type_: onnx.TypeProto) -> Any:
    inner = declared.innermost(type_)
    kind = inner.WhichOneof("value") or ""
    return getattr(inner, kind) if kind in _TENSORS else None


def _size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return axis.dim_value or axis.dim_param or (0 if axis.HasField("dim_value") else None)


def _write_shape(part: Any, tensor: gs.Tensor) -> None:
    if tensor.shape is None:
        part.ClearField("shape")
        return
    wrapper = onnx.TypeProto()
    wrapper.tensor_type.shape.CopyFrom(part.shape)
    declared.set_shape(wrapper, [_dimension(size, tensor) for size in tensor.shape])
    part.shape.CopyFrom(wrapper.tensor_type.shape)


def _dimension(size: Any, tensor: gs.Tensor) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    try:
        return operator.index(size) if size >= 0 else None
    except TypeError:
        raise BuildError(
            f'the shape of tensor "{tensor.name}" holds {size!r}', fix="use whole numbers, names or None"
        ) from None
