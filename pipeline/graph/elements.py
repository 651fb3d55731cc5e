"""Element types, as ONNX, NumPy and onnxruntime each spell them."""

from typing import Any

import numpy as np
import onnx

from pipeline.errors import BuildError
from pipeline.onnx_io import walk

_DTYPES = {number: onnx.helper.tensor_dtype_to_np_dtype(number) for number in onnx.helper.get_all_tensor_dtypes()}
HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
FLOATS = (*HALVES, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


def numpy_type(data_type: int) -> Any:
    """None for an undefined type, and the number itself for one that NumPy lacks."""
    return _DTYPES.get(data_type, data_type or None)


def onnx_type(dtype: Any) -> int:
    if isinstance(dtype, int):
        return dtype
    try:
        dtype = np.dtype(dtype)
        return onnx.TensorProto.STRING if dtype.kind in "OSU" else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    except (KeyError, TypeError, ValueError):
        raise BuildError(f"ONNX has no element type {dtype}", fix="use a NumPy type such as np.float32") from None


def type_string(data_type: int) -> str:
    """A tensor type as operator schemas and onnxruntime spell it."""
    return f"tensor({onnx.TensorProto.DataType.Name(data_type).lower()})"


def type_from_string(text: str) -> int:
    """The reverse of `type_string`. 0 for anything but a tensor."""
    name = text.removeprefix("tensor(").removesuffix(")").upper()
    return dict(onnx.TensorProto.DataType.items()).get(name, 0) if text.startswith("tensor(") else 0


def element_name(data_type: int) -> str:
    """An element type as NumPy users know it, such as "float32"."""
    if data_type not in onnx.TensorProto.DataType.values():
        return f"type {data_type}"
    name = onnx.TensorProto.DataType.Name(data_type).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any] | None:
    element = value.type.tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(element) if element else None


def element_types(model: onnx.ModelProto) -> set[int]:
    """The element types that the model takes, stores or casts to. Any other tensor gets its type from one of these."""
    return {
        *(value.type.tensor_type.elem_type for value in model.graph.input),
        *(tensor.data_type for tensor in walk.tensors(model)),
        *(walk.int_attribute(node, "to") for node in walk.nodes(model) if node.op_type == "Cast"),
    }
