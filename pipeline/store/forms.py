"""Checking the form of JSON that others may have written or spoilt.

A form is a type; a pattern, for a text; a list of one form; a table of forms, by key or under one pattern for all keys;
or a tuple of alternatives. A table may have more keys than its form.
"""

import re
from typing import Any

from pipeline.store.digest import SHA256

FILE_NAME = re.compile(r"(?!\.\.?\Z)[^/\\:\x00-\x1f]+")
FILES = {FILE_NAME: SHA256}


class Absent:
    """The type of what a table holds under a key that it lacks."""


def formed(value: Any, form: Any, at: str = "", *, fill: bool = False) -> Any:
    """The value, or a `ValueError` that names the place. With `fill`, what is absent or null counts as empty."""
    if isinstance(form, tuple) and any(fits(value, option) for option in form):
        return value
    if isinstance(form, re.Pattern) and isinstance(value, str) and form.fullmatch(value):
        return value
    kind: Any = form if isinstance(form, type) else type(form)
    if fill and isinstance(value, Absent | None) and kind is not re.Pattern:
        value = kind()
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 1 << 63):
        raise ValueError(f"{at} is malformed")
    if isinstance(form, list):
        return [formed(item, form[0], f"{at}[{number}]", fill=fill) for number, item in enumerate(value)]
    if not isinstance(form, dict):
        return value
    if isinstance(pattern := next(iter(form)), re.Pattern):
        return {formed(key, pattern, at): formed(item, form[pattern], at, fill=fill) for key, item in value.items()}
    return value | {
        key: formed(value.get(key, Absent()), inner, f"{at}.{key}".lstrip("."), fill=fill)
        for key, inner in form.items()
    }


def fits(value: object, form: object) -> bool:
    try:
        formed(value, form)
    except ValueError:
        return False
    return True
