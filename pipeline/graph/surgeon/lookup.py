"""What a graphsurgeon node is, and what a tensor holds if it is constant."""

from typing import Any, TypeGuard

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.elements import numpy_type
from pipeline.graph.operators import LITERAL_TYPES
from pipeline.graph.surgeon.origins import is_overridable
from pipeline.graph.surgeon.values import peek
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.util.text import node_handle, node_label

_MOST_CONVERSIONS = 16


def is_op(node: gs.Node | None, *ops: str) -> TypeGuard[gs.Node]:
    """Whether the node is one of these operators. One of another domain has that in front."""
    return node is not None and operator_of(node) in ops


def operator_of(node: gs.Node) -> str:
    """The node's operator, such as "Relu" or "com.microsoft.Gelu"."""
    return str(node.op) if is_standard(node) else f"{node.domain}.{node.op}"


def is_standard(node: gs.Node) -> bool:
    return (node.domain or "") in walk.STANDARD_DOMAINS


def handle(node: gs.Node) -> str:
    """What a user calls the node in a parameter: its name, or else that of its output."""
    return node_handle(node.name, (tensor.name for tensor in node.outputs))


def label(node: gs.Node) -> str:
    """The node as messages name it, such as `Log "head_log"`."""
    return node_label(node.op, node.name, [tensor.name for tensor in node.outputs])


def writer(tensor: gs.Tensor) -> gs.Node | None:
    """The node that produces the tensor."""
    return tensor.inputs[0] if tensor.inputs else None


def constant_value(tensor: gs.Tensor) -> Array | None:
    """The read-only values of an initializer or a Constant node, seen through Identity and Cast; else None.

    An initializer that a caller can override is no constant.
    """
    conversions = []
    for _ in range(_MOST_CONVERSIONS):
        node = writer(tensor)
        if node is None or not is_op(node, "Identity", "Cast"):
            break
        if node.op == "Cast":
            conversions.append(_plain_type(node.attrs.get("to")))
        tensor = node.inputs[0]
    values = _stored_value(tensor)
    for dtype in reversed(conversions):
        if values is None or dtype is None or values.dtype == object:
            return None
        with np.errstate(all="ignore"):
            values = values.astype(dtype)
    return values


def literal(node: gs.Node) -> gs.Constant | None:
    """The value of a Constant node, whichever attribute holds it; None if a function's caller supplies it."""
    for name, value in node.attrs.items():
        if isinstance(value, gs.Constant):
            return value
        if name in LITERAL_TYPES and not isinstance(value, gs.Node.AttributeRef):
            return gs.Constant("", np.array(value, numpy_type(LITERAL_TYPES[name])))
    return None


def _stored_value(tensor: gs.Tensor) -> Array | None:
    if isinstance(tensor, gs.Constant):
        return None if is_overridable(tensor) else peek(tensor)
    value = literal(writer(tensor)) if is_op(writer(tensor), "Constant") else None
    return None if value is None else peek(value)


def _plain_type(data_type: Any) -> Any:
    """The NumPy type, if converting to it in NumPy is what Cast does."""
    dtype = numpy_type(data_type) if isinstance(data_type, int) else None
    plain = isinstance(dtype, np.dtype) and (dtype.isbuiltin == 1 or data_type == onnx.TensorProto.BFLOAT16)
    return dtype if plain and data_type != onnx.TensorProto.STRING else None
