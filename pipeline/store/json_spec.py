"""Validating JSON that another program may have written, or that may be damaged.

A spec is one of:
- a type;
- a regular expression, for a string;
- a list of one spec, for a list of such items;
- a dict of a spec for each key, for an object, which may have further keys;
- a dict of one regular expression to a spec, for an object whose keys and values all match those;
- a tuple of alternative specs.
"""

import re
from typing import Any

from pipeline.store.digest import SHA256

ANY_TEXT = re.compile(".*", re.DOTALL)
FILE_NAME = re.compile(r"(?!\.\.?(?:/|\Z))[^/\\:\x00-\x1f]+")
FILE_PATH = re.compile(rf"{FILE_NAME.pattern}(?:/{FILE_NAME.pattern})*")
"""A relative path that stays inside its folder."""
FILES = {FILE_PATH: SHA256}


class Absent:
    """In a spec, the type of a key that is missing."""


def validate(value: Any, spec: Any, at: str = "", *, fill: bool = False) -> Any:
    """Return the value if it matches the spec, or raise a `ValueError` that names the place.

    With `fill`, a value that is missing or null is replaced by an empty one of its type.
    """
    if isinstance(spec, tuple) and any(is_valid(value, option) for option in spec):
        return value
    if isinstance(spec, re.Pattern) and isinstance(value, str) and spec.fullmatch(value):
        return value
    kind: Any = spec if isinstance(spec, type) else type(spec)
    if fill and isinstance(value, Absent | None) and kind is not re.Pattern:
        value = kind()
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 1 << 63):
        raise ValueError(f"{at} is malformed")
    if isinstance(spec, list):
        return [validate(item, spec[0], f"{at}[{number}]", fill=fill) for number, item in enumerate(value)]
    if not isinstance(spec, dict):
        return value
    pattern = next(iter(spec))
    if isinstance(pattern, re.Pattern):
        return {validate(key, pattern, at): validate(item, spec[pattern], at, fill=fill) for key, item in value.items()}
    return value | {
        key: validate(value.get(key, Absent()), inner, f"{at}.{key}".lstrip("."), fill=fill)
        for key, inner in spec.items()
    }


def is_valid(value: object, spec: object) -> bool:
    try:
        validate(value, spec)
    except ValueError:
        return False
    return True
