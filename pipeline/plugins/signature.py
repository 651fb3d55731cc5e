"""A step's or a backend's signature as its schema, and a manifest's values as its arguments."""

import collections.abc
import datetime
import enum
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

import onnx

from pipeline.api import Step
from pipeline.errors import BuildError, unknown
from pipeline.manifest.data_kinds import DataSet
from pipeline.manifest.schema import table

Schema = dict[str, Any]

_SCALARS: dict[object, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    Path: {"type": "string", "format": "path"},
    DataSet: {"type": "string", "format": "samples"},
    Any: {},
    object: {},
    datetime.date: {},
    datetime.datetime: {},
}
_SEQUENCES = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Iterable)
_MAPPINGS = (dict, collections.abc.Mapping)
_UNIONS = (types.UnionType, typing.Union)
_OPTIONAL = {"type": "boolean", "default": False}


def takes_graph(step: Step) -> bool:
    """Whether the step edits a `gs.Graph`, and not an `onnx.ModelProto`."""
    first = next(iter(_annotations(step.function, f'step "{step.name}"', extras=False).values()), None)
    if first is onnx.ModelProto:
        return False
    if isinstance(first, type) and first.__name__ == "Graph" and first.__module__.startswith("onnx_graphsurgeon"):
        return True
    raise BuildError(
        f'the first parameter of step "{step.name}" is neither a graph nor a model',
        fix="annotate it as gs.Graph or onnx.ModelProto",
    )


def parameter_schema(step: Step) -> Schema:
    """The JSON Schema of the step's keyword parameters."""
    takes_graph(step)
    schema = keyword_schema(step.function, f'step "{step.name}"', skip=1, reserved="use")
    if step.must_match:
        schema["properties"]["optional"] = _OPTIONAL
    return schema


def keyword_schema(function: Callable[..., Any], subject: str, *, skip: int, reserved: str = "") -> Schema:
    """The JSON Schema of the parameters after the first `skip`. `subject` is what errors call the function."""
    annotations = _annotations(function, subject)
    properties: dict[str, Schema] = {}
    required = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        try:
            if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise TypeError("a variable or positional-only parameter")
            if parameter.name == reserved:
                raise TypeError(f'the name "{reserved}"')
            properties[parameter.name] = dict(_schema(annotations[parameter.name]))
        except TypeError as error:
            raise BuildError(
                f'a manifest cannot give parameter "{parameter.name}" of {subject}: {error} is not supported',
                fix="use named parameters of type bool, int, float, str, Path or Literal, or lists and dicts of those",
            ) from None
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif (default := _as_data(parameter.default)) is not None:
            properties[parameter.name]["default"] = default
    return dict(table(dict(properties), *required))


def converted(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Values that fit the schema, as the types that the function asks for."""
    annotations = _annotations(function, function.__name__, extras=False)
    return {name: _convert(value, annotations[name]) for name, value in values.items()}


def keywords_for(function: Callable[..., Any], step: Step, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the step's arguments, with their defaults filled in, that its reference or its `test_tensors` names."""
    own = list(inspect.signature(step.function).parameters.values())[1:]
    arguments = {each.name: each.default for each in own}
    arguments |= converted(step.function, {name: value for name, value in parameters.items() if name in arguments})
    named = list(inspect.signature(function).parameters.values())[2:]
    for each in named:
        if (
            each.name not in arguments
            and each.default is each.empty
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ):
            raise unknown("parameter", each.name, arguments, named_by=f'{function.__name__}, for step "{step.name}",')
    if any(each.kind == each.VAR_KEYWORD for each in named):
        return arguments
    return {each.name: arguments[each.name] for each in named if each.name in arguments}


@cache
def _annotations(function: Callable[..., Any], subject: str, extras: bool = True) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(function, include_extras=extras)
    except NameError as error:
        raise BuildError(
            f"an annotation of {subject} cannot be read: {error}", fix="import that name in its file"
        ) from None
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: hints.get(parameter.name, _implied(parameter.default)) for parameter in parameters}


def _implied(default: object) -> Any:
    if isinstance(default, Path):
        return Path
    return type(default) if type(default) in (bool, int, float, str) else Any


def _schema(annotation: Any) -> Schema:
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:  # a string describes the parameter, and a dict adds to its schema
        notes = ({"description": note} if isinstance(note, str) else note for note in inner[1:])
        return _schema(inner[0]) | {key: note[key] for note in notes if isinstance(note, dict) for key in note}
    if origin is Literal:
        return {"enum": list(inner)}
    if origin in _UNIONS:
        implied = (type(None), Path) if DataSet in inner else (type(None),)  # `Samples` is one kind of string
        options = [_schema(option) for option in inner if option not in implied]
        return options[0] if len(options) == 1 else {"anyOf": options}
    if origin is tuple and inner and inner[-1] is not Ellipsis:
        items = [_schema(item) for item in inner]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if origin in _SEQUENCES:
        return {"type": "array", "items": _schema(inner[0]) if inner else {}}
    if origin in _MAPPINGS:
        return {"type": "object", "additionalProperties": _schema(inner[1]) if inner else {}}
    if isinstance(annotation, enum.EnumMeta):
        return {"enum": [member.value for member in annotation.__members__.values()]}  # type: ignore[var-annotated]
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    raise TypeError(f"the type {getattr(annotation, '__name__', annotation)}")


def _convert(value: Any, annotation: Any) -> Any:
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin in _UNIONS:
        fitting = (option for option in inner if _has_form(value, option))
        return _convert(value, next(fitting, next((option for option in inner if option in (Path, float)), Any)))
    if isinstance(value, list | tuple) and origin in _SEQUENCES:
        kinds = inner if origin is tuple and Ellipsis not in inner and inner else (inner or (Any,))[:1] * len(value)
        items = [_convert(item, kind) for item, kind in zip(value, kinds, strict=True)]
        return origin(items) if origin in (tuple, set, frozenset) else items
    if isinstance(value, dict) and origin in _MAPPINGS:
        return {key: _convert(item, inner[1] if inner else Any) for key, item in value.items()}
    if value is not None and (annotation in (Path, float) or isinstance(annotation, enum.EnumMeta)):
        return annotation(value)
    return value


def _has_form(value: object, annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin is Literal:
        return value in get_args(annotation)
    if isinstance(annotation, enum.EnumMeta):
        return value in _schema(annotation)["enum"]
    if origin in _SEQUENCES:
        return isinstance(value, list | tuple)
    return isinstance(origin, type) and origin is not Any and isinstance(value, origin)


def _as_data(default: object) -> Any:
    """A default as a manifest would write it, or None if it could not."""
    if isinstance(default, enum.Enum):
        return default.value
    if isinstance(default, PurePath):
        return default.as_posix()
    if isinstance(default, list | tuple | set | frozenset):
        items = [_as_data(item) for item in default]
        return None if None in items else sorted(items, key=repr) if isinstance(default, set | frozenset) else items
    if isinstance(default, Mapping):
        table = {key: _as_data(item) for key, item in default.items()}
        return table if None not in table.values() and all(isinstance(key, str) for key in table) else None
    return default if isinstance(default, bool | int | float | str) else None
