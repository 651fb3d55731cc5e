"""Validating JSON that another program may have written, or that may be damaged.

A spec is one of:
- a type;
- a regular expression, for a string;
- a list of one spec, for a list of such items;
- a dict of a spec for each key, for an object, which may have further keys;
- a dict of one regular expression to a spec, for an object whose keys and values all match those;
- a tuple of alternative specs;
- a `TypedDict`, whose annotations say the same.
"""

import functools
import re
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints, is_typeddict

from pipeline.store.digest import SHA256

ANY_TEXT = re.compile(".*", re.DOTALL)
FILE_NAME = re.compile(r"(?!\.\.?(?:/|\Z))[^/\\:\x00-\x1f]+")
FILE_PATH = re.compile(rf"{FILE_NAME.pattern}(?:/{FILE_NAME.pattern})*")
"""A relative path that stays inside its folder."""
FILES = {FILE_PATH: SHA256}
FileName = Annotated[str, FILE_NAME]
FileHashes = dict[Annotated[str, FILE_PATH], Annotated[str, SHA256]]


class Absent:
    """In a spec, the type of a key that is missing."""


def validate(value: Any, spec: Any, at: str = "", *, fill: bool = False) -> Any:
    """Return the value if it matches the spec, or raise a `ValueError` that names the place.

    With `fill`, a value that is missing or null is replaced by an empty one of its type, and an optional one that is
    malformed is left out.
    """
    if is_typeddict(spec):
        spec = _spec_of(spec)
    if isinstance(spec, tuple) and any(is_valid(value, option) for option in spec):
        return value
    if isinstance(spec, re.Pattern) and isinstance(value, str) and spec.fullmatch(value):
        return value
    kind: Any = spec if isinstance(spec, type) else type(spec)
    if fill and isinstance(value, Absent | None) and kind is not re.Pattern:
        return None if kind is tuple else kind()
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 1 << 63):
        raise ValueError(f"{at} is malformed")
    if isinstance(spec, list):
        return [_item(item, spec[0], f"{at}[{number}]", fill) for number, item in enumerate(value)]
    if not isinstance(spec, dict):
        return value
    pattern = next(iter(spec))
    if isinstance(pattern, re.Pattern):
        return {validate(key, pattern, at): _item(item, spec[pattern], at, fill) for key, item in value.items()}
    checked = dict(value)
    for key, inner in spec.items():
        given = value.get(key, Absent())
        is_optional = isinstance(inner, tuple) and Absent in inner
        if is_optional and (key not in value or (fill and not is_valid(given, inner))):
            checked.pop(key, None)
        else:
            checked[key] = validate(given, inner, f"{at}.{key}".lstrip("."), fill=fill)
    return checked


def _item(item: Any, spec: Any, at: str, fill: bool) -> Any:
    """An item of a list or a table is there, so it cannot be null for being empty."""
    return validate(item, spec, at, fill=fill and item is not None)


def is_valid(value: object, spec: object) -> bool:
    try:
        validate(value, spec)
    except ValueError:
        return False
    return True


@functools.cache
def _spec_of(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if is_typeddict(annotation):
        specs = {key: _spec_of(inner) for key, inner in get_type_hints(annotation, include_extras=True).items()}
        return {key: spec if key in annotation.__required_keys__ else (spec, Absent) for key, spec in specs.items()}
    if origin in (Required, NotRequired):
        return _spec_of(arguments[0])
    if origin is Annotated:
        return arguments[1]
    if origin is UnionType:
        return tuple(map(_spec_of, arguments))
    if origin is list:
        return [_spec_of(arguments[0])]
    if origin is dict:
        return {ANY_TEXT if arguments[0] is str else _spec_of(arguments[0]): _spec_of(arguments[1])}
    return {float: (float, int), Any: object}.get(annotation, annotation)
