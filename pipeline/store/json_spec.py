"""Validating JSON that another program may have written, or that may be damaged, against type annotations.

An object may have more keys than its `TypedDict` names. `Annotated` narrows a type, to a pattern or to another type.
"""

import functools
import re
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints, is_typeddict

from pipeline.store.digest import SHA256

_NAME = r"(?!\.\.?(?:/|\Z))[^/\\:\x00-\x1f]+"
FileName = Annotated[str, re.compile(_NAME)]
FilePath = Annotated[str, re.compile(f"{_NAME}(?:/{_NAME})*")]
"""A relative path that stays inside its folder."""
Sha256 = Annotated[str, SHA256]
FileHashes = dict[FilePath, Sha256]

_fields = functools.cache(functools.partial(get_type_hints, include_extras=True))
_ABSENT = object()


def validate(value: Any, kind: Any, at: str = "", *, fill: bool = False) -> Any:
    """Return the value if it has the type `kind`, or raise a `ValueError` that names the place.

    With `fill`, a field that is absent or null is replaced by an empty value of its type, and an optional one that is
    malformed is left out.
    """
    if kind in (Any, object) or (kind is str and isinstance(value, str)):  # most values are these
        return value
    origin: Any = get_origin(kind) or kind
    inner = get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return validate(value, inner[-1], at, fill=fill)
    if origin in (Union, UnionType):
        if fill and value is _ABSENT and NoneType in inner:
            return None
        if any(is_valid(value, option) for option in inner):
            return value
    elif isinstance(kind, re.Pattern):
        if isinstance(value, str) and kind.fullmatch(value):
            return value
    elif fill and value is _ABSENT:
        return origin()
    elif is_typeddict(kind):
        if isinstance(value, dict):
            return _validate_fields(value, kind, at, fill)
    elif origin is list and isinstance(value, list):
        return [validate(item, inner[0], f"{at}[{number}]", fill=fill) for number, item in enumerate(value)]
    elif origin is dict and isinstance(value, dict):
        return {validate(key, inner[0], at): validate(item, inner[1], at, fill=fill) for key, item in value.items()}
    elif isinstance(value, int | float if kind is float else origin) and (kind is not int or 0 <= value < 1 << 63):
        return value
    raise ValueError(f"{at} is malformed")


def _validate_fields(table: dict[str, Any], kind: Any, at: str, fill: bool) -> dict[str, Any]:
    checked = dict(table)
    for key, field in _fields(kind).items():
        value = table.get(key, _ABSENT)
        if key in kind.__optional_keys__ and (value is _ABSENT or (fill and not is_valid(value, field))):
            checked.pop(key, None)
        else:
            value = _ABSENT if fill and value is None else value
            checked[key] = validate(value, field, f"{at}.{key}".lstrip("."), fill=fill)
    return checked


def is_valid(value: object, kind: object) -> bool:
    try:
        validate(value, kind)
    except ValueError:
        return False
    return True
