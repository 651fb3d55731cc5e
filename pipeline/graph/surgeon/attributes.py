"""Attributes: from `AttributeProto` to the Python values of `Node.attrs`, and back."""

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto
from onnx_graphsurgeon.util import misc

from pipeline.errors import BuildError
from pipeline.graph.elements import onnx_type
from pipeline.graph.surgeon.origins import Stored, TensorOrigin
from pipeline.graph.surgeon.values import as_text, export_constant, is_sparse, lazy_values, named_part

GraphWriter = Callable[[gs.Graph, onnx.GraphProto], None]

_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
_LIST_OF: dict[int, int] = {
    AttributeProto.FLOAT: AttributeProto.FLOATS,
    AttributeProto.INT: AttributeProto.INTS,
    AttributeProto.STRING: AttributeProto.STRINGS,
    AttributeProto.TENSOR: AttributeProto.TENSORS,
    AttributeProto.GRAPH: AttributeProto.GRAPHS,
    AttributeProto.SPARSE_TENSOR: AttributeProto.SPARSE_TENSORS,
    AttributeProto.TYPE_PROTO: AttributeProto.TYPE_PROTOS,
}
_LISTS = frozenset(_LIST_OF.values())
_PLAIN = (int, float, str, bytes, type(None))


def read_attributes(
    attributes: Iterable[AttributeProto], read_graph: Callable[[onnx.GraphProto], gs.Graph]
) -> dict[str, Any]:
    def read(item: Any) -> Any:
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
        elif kind == AttributeProto.INT:
            value = attribute.i
        elif kind in (AttributeProto.INTS, AttributeProto.FLOATS):
            value = getattr(attribute, _FIELDS[kind])[:]
        elif kind in _LISTS:
            value = [read(item) for item in getattr(attribute, _FIELDS[kind])]
        else:
            value = read(getattr(attribute, _FIELDS[kind])) if kind in _FIELDS else None
        values[attribute.name] = value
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
    items = [_normal(item) for item in (value if many else [value])]
    kinds = {_kind(item, target.name) for item in items}
    if AttributeProto.FLOAT in kinds or expected in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        kinds = {AttributeProto.FLOAT if kind == AttributeProto.INT else kind for kind in kinds}
    if len(kinds) > 1:
        raise BuildError(f'attribute "{target.name}" mixes values of several types', fix="give a list of one type")
    if not items:
        kind = expected if expected in _LISTS else AttributeProto.INTS
    else:
        kind = _LIST_OF[kinds.pop()] if many else kinds.pop()
    _clear_value(target)
    target.type = kind  # type: ignore[assignment]
    if not items:
        return
    field = getattr(target, _FIELDS[kind])
    if isinstance(items[0], _PLAIN):
        field.extend(items) if many else setattr(target, _FIELDS[kind], items[0])
        return
    for item in items:
        _write_message(field.add() if many else field, item, write_graph)


def _clear_value(target: AttributeProto) -> None:
    target.ClearField("ref_attr_name")
    if target.type in _FIELDS:
        target.ClearField(_FIELDS[target.type])


def _write_message(target: Any, item: Any, write_graph: GraphWriter) -> None:
    target.SetInParent()
    if isinstance(item, gs.Graph):
        write_graph(item, target)
    elif isinstance(item, gs.Constant):
        export_constant(item, target)
    else:
        target.CopyFrom(item)


def _constant(stored: Stored) -> gs.Constant:
    constant = gs.Constant(named_part(stored).name, lazy_values(stored))
    constant.origin = TensorOrigin(constant.name, None, stored)
    return constant


def _normal(item: Any) -> Any:
    if isinstance(item, type | np.dtype):
        return onnx_type(item)
    if isinstance(item, numbers.Integral | np.bool_):
        return int(item)
    if isinstance(item, numbers.Real):
        return float(item)
    if isinstance(item, np.ndarray):
        return gs.Constant("", item) if item.ndim else _normal(item.item())
    return item.encode() if isinstance(item, str) else bytes(item) if isinstance(item, bytes) else item


def _kind(item: Any, name: str) -> int:
    if isinstance(item, gs.Constant):
        return AttributeProto.SPARSE_TENSOR if is_sparse(item) else AttributeProto.TENSOR
    for classes, kind in (
        (int, AttributeProto.INT),
        (float, AttributeProto.FLOAT),
        (bytes, AttributeProto.STRING),
        ((gs.Graph, onnx.GraphProto), AttributeProto.GRAPH),
        (onnx.TensorProto, AttributeProto.TENSOR),
        (onnx.SparseTensorProto, AttributeProto.SPARSE_TENSOR),
        (onnx.TypeProto, AttributeProto.TYPE_PROTO),
    ):
        if isinstance(item, classes):
            return kind
    raise BuildError(
        f'attribute "{name}" cannot hold a value of type {type(item).__name__}',
        fix="give a number, a string, a gs.Constant, a gs.Graph or a list of one of those",
    )
