"""A node's arguments by name, whether an opset has them as inputs or as attributes.

Callers write an operator as its newest version is documented. ONNX's schemas tell where each argument goes in an
older one, and the tables here hold what the schemas do not say.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.defs import OpSchema

from pipeline.errors import Declined, unknown
from pipeline.graph.elements import element_name, numpy_type, onnx_type, type_from_string, type_string
from pipeline.graph.operators import attribute_defaults, schema
from pipeline.graph.surgeon.lookup import constant_value

_NEWEST = onnx.defs.onnx_opset_version()
_OLDER_NAMES = {"constant_value": "value", "input_mean": "mean", "input_var": "var"}
_NEWER_NAMES = {old: new for new, old in _OLDER_NAMES.items()}
_VECTORS = ("k", "axes", "starts", "ends", "steps")
"""Inputs that must be 1-D even where they hold one number."""
_SAME_MEANING_FROM = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"), 7),
    **dict.fromkeys(("Gemm", "PRelu", "BatchNormalization", "Dropout"), 7),
    **dict.fromkeys(("Max", "Min", "Sum", "Mean"), 8),
    "Scan": 9,
    "Resize": 11,
    "RoiAlign": 16,
    "DFT": 20,
    "GridSample": 20,
    "GroupNormalization": 21,
}
"""Before these opsets the same arguments meant something else, or did not broadcast."""
_NEGATIVE_AXES_FROM = 11
_CAST_LIKE_FROM = 15
_FLATTENING, _FLATTENING_UNTIL = ("Softmax", "LogSoftmax", "Hardmax"), 13
"""Their old versions work on all the axes from `axis` on."""
_Option = OpSchema.FormalParameterOption


class OpsetTooOld(Declined):
    """The node can be written from opset `needed` on."""

    def __init__(self, reason: str, needed: int) -> None:
        super().__init__(reason, needed)
        self.needed = needed

    def __str__(self) -> str:
        return f"{self.args[0]}; opset {self.needed} is needed"


class Types(Protocol):
    def dtype(self, tensor: gs.Tensor, *, infer: bool = True) -> Any: ...
    def shape(self, tensor: gs.Tensor) -> list[int | str | None] | None: ...


@dataclass
class CastLike:
    """Numbers that take the type of a tensor when the model runs, because it is not known before, as in a function."""

    values: Any
    like: gs.Tensor


@dataclass
class Call:
    inputs: list[tuple[str, Any]]
    """Each with its name in the schema: a tensor, an array, a `CastLike`, or None for an omitted one."""
    attributes: dict[str, Any]


def read_argument(node: gs.Node, name: str, opset: int, default: Any = None) -> Any:
    known = schema(node.op, node.domain or "", opset)
    name = (_name_in(known, name) if known else None) or name
    for formal, tensor in zip(known.inputs if known else (), node.inputs, strict=False):
        if formal.name == name and tensor.name:
            return tensor
    if name in node.attrs or default is not None:
        return node.attrs.get(name, default)
    return _default(known, name) if known else None


def constant_argument(value: Any) -> Any:
    """An argument as an array, or None if it is omitted or is not known until the model runs."""
    if isinstance(value, gs.Tensor):
        return constant_value(value)
    return None if value is None or isinstance(value, gs.Node.AttributeRef) else np.asarray(value)


def bind(op: str, opset: int, inputs: Sequence[Any], keywords: Mapping[str, Any], outputs: int, types: Types) -> Call:
    """The inputs and attributes of an `op` node in `opset`. Declines if that opset cannot express it."""
    if "." in op:
        return _bind_as_given(op, inputs, keywords)
    newest = schema(op, "", _NEWEST)
    if newest is None:
        raise unknown("operator", op, (each.name for each in onnx.defs.get_all_schemas() if not each.domain))
    named = _by_name(newest, inputs, keywords)
    if op == "Split" and "split" not in named:
        named.setdefault("num_outputs", outputs)
    try:
        return _bind_at(newest, opset, named, types)
    except Declined as reason:
        for later in range(opset + 1, _NEWEST + 1):
            try:
                _bind_at(newest, later, named, types)
            except Declined:
                continue
            raise OpsetTooOld(str(reason), later) from None
        raise


def _bind_as_given(op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Call:
    """An operator of another domain has no schema here, which would say where an argument goes and of what type."""
    if not all(value is None or isinstance(value, gs.Tensor | np.ndarray | np.generic) for value in inputs):
        raise TypeError(f"the inputs of {op} must be tensors or NumPy values, since their types are not known")
    values = [np.asarray(value) if isinstance(value, np.generic) else value for value in inputs]
    given = {name: value for name, value in attributes.items() if value is not None}
    return Call([(f"input_{at}", value) for at, value in enumerate(values)], given)


def _by_name(newest: OpSchema, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = [formal.name for formal in newest.inputs]
    if names and newest.inputs[-1].option == _Option.Variadic:
        inputs = [*inputs[: len(names) - 1], inputs[len(names) - 1 :]]
    if len(inputs) > len(names):
        raise TypeError(f"{newest.name} takes at most {len(names)} inputs, not {len(inputs)}")
    named = dict(zip(names, inputs, strict=False))
    for keyword, value in keywords.items():
        if (name := _name_in(newest, keyword)) is None:
            raise unknown(f"argument of {newest.name}", keyword, [*names, *newest.attributes])
        named[name] = value
    return {name: value for name, value in named.items() if not _is_omitted(value)}


def _is_omitted(value: Any) -> bool:
    return value is None or (isinstance(value, gs.Variable) and not value.name)


def _name_in(known: OpSchema, name: str) -> str | None:
    names = [*(formal.name for formal in known.inputs), *known.attributes]
    spellings = (name, name.lower(), name.upper(), _OLDER_NAMES.get(name), _NEWER_NAMES.get(name))
    return next((spelling for spelling in spellings if spelling in names), None)


def _default(known: OpSchema, name: str) -> Any:
    attribute = attribute_defaults(known).get(name)
    value = None if attribute is None else onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _bind_at(newest: OpSchema, opset: int, arguments: Mapping[str, Any], types: Types) -> Call:
    op, known = newest.name, schema(newest.name, "", opset)
    if known is None or known.deprecated:
        raise Declined(f"opset {opset} has no {op}")
    if opset < _SAME_MEANING_FROM.get(op, 0):
        raise Declined(f"{op} has another meaning in opset {opset}")
    changed_defaults = {
        name: _default(newest, name)
        for name in attribute_defaults(newest)
        if name in known.attributes and _default(known, name) != _default(newest, name)
    }
    named = {}
    for name, value in (changed_defaults | dict(arguments)).items():
        if (old_name := _name_in(known, name)) is not None:
            named[old_name] = value
        elif not _is_implied(newest, name, value):
            raise Declined(f"{op} has no {name} in opset {opset}")
    if (op, known.since_version) == ("Resize", 11):  # which has no way to omit these two
        named = dict.fromkeys(("roi", "scales"), np.zeros(0, np.float32)) | named
    _adapt_axes(known, opset, named, types)
    attributes = {name: _attribute(known, name, value) for name, value in named.items() if name in known.attributes}
    return Call(_inputs(known, opset, named, types), attributes)


def _is_implied(newest: OpSchema, name: str, value: Any) -> bool:
    """Whether a version that lacks this argument behaves as the value asks."""
    if (newest.name, name) == ("Split", "num_outputs"):
        return True
    default = 1 if (newest.name, name) == ("Slice", "steps") else _default(newest, name)
    values = constant_argument(value)
    return default is not None and values is not None and bool(np.all(values == default))


def _adapt_axes(known: OpSchema, opset: int, named: dict[str, Any], types: Types) -> None:
    name = "axis" if "axis" in named else "axes"
    flattens = known.name in _FLATTENING and opset < _FLATTENING_UNTIL
    if not (flattens or opset < _NEGATIVE_AXES_FROM) or (axes := constant_argument(named.get(name))) is None:
        return
    if (flattens and axes != -1) or (opset < _NEGATIVE_AXES_FROM and (axes < 0).any()):
        data = named[known.inputs[0].name]
        data = data[0] if known.inputs[0].option == _Option.Variadic else data
        shape = types.shape(data) if isinstance(data, gs.Tensor) else np.shape(data)
        if shape is None:
            raise Declined(f'the {name} of {known.name} needs the rank of "{data.name}", which is not known')
        rank = len(shape) + (axes.size if known.name == "Unsqueeze" else 0)
        named[name] = np.where(axes < 0, axes + rank, axes)
        if flattens and named[name] != rank - 1:
            raise Declined(f"{known.name} works only on the last axis in opset {opset}")


def _attribute(known: OpSchema, name: str, value: Any) -> Any:
    kind, kinds = known.attributes[name].type, OpSchema.AttrType
    if kind == kinds.TENSOR and not isinstance(value, gs.Tensor | gs.Node.AttributeRef | onnx.TensorProto):
        values = np.asarray(value, np.float32 if type(value) is float else None)
        return gs.Constant("", values.reshape(1) if known.name == "ConstantOfShape" else values)
    if kind not in (kinds.INT, kinds.FLOAT, kinds.INTS, kinds.FLOATS):
        return value
    if isinstance(value, gs.Node.AttributeRef | type | np.dtype):
        return value
    if (values := constant_argument(value)) is None:
        raise Declined(f'the {name} of {known.name} must be a constant, and "{value.name}" is not')
    values = values.astype(float if kind in (kinds.FLOAT, kinds.FLOATS) else np.int64, copy=False)
    return values.ravel().tolist() if kind in (kinds.INTS, kinds.FLOATS) else values.item()


def _inputs(known: OpSchema, opset: int, named: Mapping[str, Any], types: Types) -> list[tuple[str, Any]]:
    given = [
        (formal, value)
        for formal in known.inputs
        for value in (named.get(formal.name, ()) if formal.option == _Option.Variadic else [named.get(formal.name)])
    ]
    while given and given[-1][1] is None:
        given.pop()
    inputs = []
    for formal, value in given:
        if isinstance(value, gs.Node.AttributeRef):
            raise Declined(f"the {formal.name} of {known.name} is an attribute of the function, not a tensor")
        if value is not None and not isinstance(value, gs.Tensor | np.ndarray | np.generic):
            alike = [v for f, v in given if f.type_str == formal.type_str and f.is_homogeneous]
            value = _typed(value, formal, alike, given[0][1], types)
        if isinstance(value, CastLike) and opset < _CAST_LIKE_FROM:
            raise Declined(f'the type of "{value.like.name}" is not known')
        if isinstance(value, np.ndarray | np.generic):
            value = np.atleast_1d(value) if formal.name.lower() in _VECTORS else np.asarray(value)
        dtype = types.dtype(value, infer=False) if isinstance(value, gs.Tensor) else getattr(value, "dtype", None)
        if dtype is not None and not _allows(formal, dtype):
            raise Declined(f"{known.name} takes no {element_name(onnx_type(dtype))} as its {formal.name}")
        inputs.append((formal.name, value))
    return inputs


def _allows(formal: OpSchema.FormalParameter, dtype: Any) -> bool:
    """A sequence counts as its elements do."""
    return any(type_string(onnx_type(dtype)) in allowed for allowed in formal.types)


def _typed(numbers: Any, formal: OpSchema.FormalParameter, alike: list[Any], first: Any, types: Types) -> Any:
    """Python numbers as an array of the type that the operator asks for. `alike` are the inputs that share it."""

    def dtype_of(value: Any) -> Any:
        return types.dtype(value) if isinstance(value, gs.Tensor) else getattr(value, "dtype", None)

    values = np.asarray(numbers)
    if len(formal.types) == 1:
        choices = [numpy_type(type_from_string(next(iter(formal.types))))]
    elif typed := [value for value in alike if hasattr(value, "dtype")]:
        choices = [dtype for dtype in map(dtype_of, typed) if dtype is not None]
        if not choices:
            return CastLike(values, typed[0])
    elif any(np.asarray(value).dtype.kind == "f" and np.size(value) for value in alike):
        wide = dtype_of(first) == np.float64 and _allows(formal, np.float64)
        choices = [np.float64 if wide else np.float32]
    else:
        plain = values.dtype if values.size else np.int64
        choices = [dtype for dtype in (plain, np.int32, np.float32) if _allows(formal, dtype)] or [plain]
    with np.errstate(invalid="ignore"):
        converted = values.astype(choices[0])
    if converted.dtype.kind in "iub" and not np.array_equal(converted, values):
        raise Declined(f"{converted.dtype} cannot hold {numbers}")
    return converted
