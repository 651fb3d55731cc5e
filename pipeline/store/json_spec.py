"""Validating JSON that another program may have written, or that may be damaged.

A spec is a type; a pattern, for a text; a list of one spec; a table of specs, by key or under one pattern for all keys;
or a tuple of alternatives. A table may have more keys than its spec.
"""

import re
from typing import Any

from pipeline.store.digest import SHA256

FILE_NAME = re.compile(r"(?!\.\.?\Z)[^/\\:\x00-\x1f]+")
FILES = {FILE_NAME: SHA256}


class Absent:
    """The type of what a table holds under a key that it lacks."""


def validate(value: Any, spec: Any, at: str = "", *, fill: bool = False) -> Any:
    """The value, or a `ValueError` that names the place. With `fill`, what is absent or null counts as empty."""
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
    if isinstance(pattern := next(iter(spec)), re.Pattern):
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
