"""Attributes: from `AttributeProto` to the Python values of `Node.attrs`, and back."""

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper
from onnx_graphsurgeon.util import misc

from pipeline.errors import BuildError
from pipeline.graph.elements import onnx_type
from pipeline.graph.surgeon.origins import Stored, TensorOrigin
from pipeline.graph.surgeon.values import as_text, export_constant, is_sparse, lazy_values, named_part

GraphWriter = Callable[[gs.Graph, onnx.GraphProto], None]

_LISTS = frozenset(kind for name, kind in AttributeProto.AttributeType.items() if name.endswith("S"))
_NUMBERS = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)
_FLOATS = (AttributeProto.FLOAT, AttributeProto.FLOATS)
_PLAIN = (int, float, str, bytes, type(None))


def read_attributes(
    attributes: Iterable[AttributeProto], read_graph: Callable[[onnx.GraphProto], gs.Graph]
) -> dict[str, Any]:
    def read(item: Any) -> Any:
        if isinstance(item, list):
            return [read(each) for each in item]
        if isinstance(item, bytes):
            return as_text(item)
        if isinstance(item, onnx.GraphProto):
            return read_graph(item)
        return _constant(item) if isinstance(item, Stored) else item

    values: dict[str, Any] = {}
    for attribute in attributes:
        kind = attribute.type
        if attribute.ref_attr_name:
            value = gs.Node.AttributeRef(attribute.ref_attr_name, misc.convert_from_onnx_attr_type(kind))
        else:
            value = helper.get_attribute_value(attribute)
        values[attribute.name] = value if kind in _NUMBERS else read(value)
    return values


def snapshot(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the attributes to compare with on export. Lists are frozen, since a step may edit them in place."""
    return {name: tuple(value) if type(value) is list else value for name, value in values.items()}


def is_untouched(value: Any, before: Any) -> bool:
    """Whether an attribute is as in its `snapshot`. A tensor or a graph never is: it may have been edited in place."""
    if type(value) is list and type(before) is tuple:
        same = len(value) == len(before) and all(map(operator.is_, value, before))
        return same and (not value or type(value[0]) in _PLAIN)
    return value is before and type(value) in _PLAIN


def write_attribute(target: AttributeProto, value: Any, expected: int, write_graph: GraphWriter) -> None:
    """Give `target` the value. `expected` is the type that the operator asks for, or 0; it settles doubtful cases."""
    if isinstance(value, AttributeProto):
        name = target.name
        target.CopyFrom(value)
        target.name = name
        return
    if isinstance(value, gs.Node.AttributeRef):
        if not target.ref_attr_name:
            _clear_value(target)
        target.ref_attr_name = value.name
        if value.type != misc.convert_from_onnx_attr_type(target.type):
            target.type = misc.convert_to_onnx_attr_type(value.type)
        return
    if isinstance(value, np.ndarray):
        value = gs.Constant("", value) if expected == AttributeProto.TENSOR or value.ndim > 1 else value.tolist()
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes | gs.Graph | type)
    items = [_written(item, target.name, write_graph) for item in (value if many else [value])]
    if expected in _FLOATS or any(isinstance(item, float) for item in items):
        items = [float(item) if isinstance(item, int) else item for item in items]
    if len(set(map(type, items))) > 1:
        raise BuildError(f'attribute "{target.name}" mixes values of several types', fix="give a list of one type")
    _clear_value(target)
    if items:
        target.MergeFrom(helper.make_attribute(target.name, items if many else items[0]))
    else:
        target.type = expected if expected in _LISTS else AttributeProto.INTS  # type: ignore[assignment]


def _clear_value(target: AttributeProto) -> None:
    for field, _ in target.ListFields():
        if field.name not in ("name", "doc_string", "type"):
            target.ClearField(field.name)


def _constant(stored: Stored) -> gs.Constant:
    constant = gs.Constant(named_part(stored).name, lazy_values(stored))
    constant.origin = TensorOrigin(constant.name, None, stored)
    return constant


def _written(item: Any, name: str, write_graph: GraphWriter) -> Any:
    """One value of the attribute `name`, as a number, bytes or a proto."""
    if isinstance(item, np.ndarray):
        item = gs.Constant("", item) if item.ndim else item.item()
    if isinstance(item, type | np.dtype):
        return onnx_type(item)
    if isinstance(item, numbers.Integral | np.bool_):
        return int(item)
    if isinstance(item, numbers.Real):
        return float(item)
    if isinstance(item, str | bytes):
        return item.encode() if isinstance(item, str) else bytes(item)
    if isinstance(item, gs.Constant):
        tensor = onnx.SparseTensorProto() if is_sparse(item) else onnx.TensorProto()
        export_constant(item, tensor)
        return tensor
    if isinstance(item, gs.Graph):
        graph = onnx.GraphProto()
        write_graph(item, graph)
        return graph
    if isinstance(item, Stored | onnx.GraphProto | onnx.TypeProto):
        return item
    raise BuildError(
        f'attribute "{name}" cannot hold a value of type {type(item).__name__}',
        fix="give a number, a string, a gs.Constant, a gs.Graph or a list of one of those",
    )
