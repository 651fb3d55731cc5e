"""Checking a value against the subset of JSON Schema that zoomake's definitions use, and tidying it on the way."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pipeline.errors import BuildError, unknown
from pipeline.manifest.data_kinds import DataSet
from pipeline.manifest.formats import FORMATS, hide_address, shown
from pipeline.util.text import quoted

Schema = Mapping[str, Any]

PATH_FORMATS = ("path", "samples")
MAX_DEPTH = 32
TOO_DEEP = f"values are nested deeper than the limit of {MAX_DEPTH}"
TOO_LARGE = "a number does not fit in 64 bits"
_WHOLE_NUMBERS = range(-(1 << 63), 1 << 64)
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}
_WORDS = {
    "string": "a string in quotes",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a table",
}


class Mismatch(Exception):
    """A value does not fit. `keys` leads to it from the value that `conform` was given."""

    def __init__(self, error: BuildError) -> None:
        super().__init__(error.what)
        self.error = error
        self.keys: list[str | int] = []


def conform(value: Any, schema: Schema, depth: int = 0) -> Any:
    """`value` in its plain form, with the defaults of its tables filled in. Raises `Mismatch`."""
    kind = type(value)
    if kind is int and value not in _WHOLE_NUMBERS:
        raise _mismatch(TOO_LARGE, "give a smaller one")
    if "anyOf" in schema:
        return _conform_to_any(value, schema, depth)
    if "enum" in schema:
        return _choose(value, schema["enum"])
    if not _has_type(value, schema):
        raise _wrong_type(value, schema)
    if kind is str:
        return _conform_text(value, schema["format"]) if "format" in schema else value
    if kind is dict or kind is list:
        if depth > MAX_DEPTH:
            raise _mismatch(TOO_DEEP, "flatten them")
        return _conform_table(value, schema, depth) if kind is dict else _conform_list(value, schema, depth)
    if "minimum" in schema and not schema["minimum"] <= value < math.inf:
        raise _mismatch(f"{value} is out of range", f"give a finite number that is {schema['minimum']} or more")
    return float(value) if schema.get("type") == "number" else value


def map_paths(
    value: Any,
    schema: Schema,
    convert: Callable[[str], object],
    convert_data: Callable[[DataSet], object] = str,
    formats: Collection[str] = PATH_FORMATS,
) -> Any:
    """A conformed value, with `convert` applied to the parts that name files, and `convert_data` to its data sets."""
    if not schema:
        return value
    if isinstance(value, DataSet):
        return convert_data(value)
    how = convert, convert_data, formats
    fitting = (
        next((option for option in schema["anyOf"] if _has_type(value, option)), {}) if "anyOf" in schema else schema
    )
    if isinstance(value, str):
        return convert(value) if fitting.get("format") in formats else value
    if isinstance(value, list):
        return [map_paths(item, _item_schema(fitting, index), *how) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: map_paths(item, _entry_schema(fitting, key) or {}, *how) for key, item in value.items()}
    return value


def files_of(samples: str | DataSet) -> list[str]:
    return [samples.path, *samples.other_files] if isinstance(samples, DataSet) else [samples]


def paths_in(value: Any, schema: Schema) -> list[str]:
    """The parts of a conformed value that name files or folders."""
    paths: list[str] = []

    def collect(path: str | DataSet) -> None:
        paths.extend(files_of(path))

    map_paths(value, schema, collect, collect)
    return paths


def _conform_text(text: str, form: str) -> str:
    try:
        return FORMATS[form](text)
    except BuildError as error:
        raise Mismatch(error) from None


def _conform_table(table: dict[str, Any], schema: Schema, depth: int) -> dict[str, Any]:
    known = schema.get("properties", {})
    result = {}
    for key, item in table.items():
        inner = _entry_schema(schema, key)
        if inner is None:
            raise Mismatch(unknown(schema.get("title", "key"), hide_address(key), known))
        try:
            result[key] = conform(item, inner, depth + 1)
        except Mismatch as mismatch:
            mismatch.keys.insert(0, hide_address(key))
            raise
    for key in schema.get("required", ()):
        if key not in result:
            raise _mismatch(
                f'{schema.get("title", "key")} "{key}" is missing', f"add {key}, as {_describe(known[key])}"
            )
    for key, inner in known.items():
        if key not in result and "default" in inner:
            result[key] = inner["default"]
    return result


def _conform_list(items: list[Any], schema: Schema, depth: int) -> list[Any]:
    least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
    if not least <= len(items) <= most:
        bound = f"at least {least}" if len(items) < least else f"at most {most}"
        raise _mismatch(f"the list has {len(items)} entries", f"give {least if least == most else bound}")
    result = []
    for index, item in enumerate(items):
        try:
            result.append(conform(item, _item_schema(schema, index), depth + 1))
        except Mismatch as mismatch:
            mismatch.keys.insert(0, index)
            raise
    return result


def _conform_to_any(value: Any, schema: Schema, depth: int) -> Any:
    first: Mismatch | None = None
    for option in schema["anyOf"]:
        if _has_type(value, option):
            try:
                return conform(value, option, depth)
            except Mismatch as mismatch:
                first = first or mismatch
    raise first or _wrong_type(value, schema)


def _choose(value: Any, choices: list[Any]) -> Any:
    exact = [choice for choice in choices if type(choice) is type(value) and choice == value]
    if not exact and isinstance(value, str):
        exact = [choice for choice in choices if isinstance(choice, str) and choice.lower() == value.strip().lower()]
    if exact:
        return exact[0]
    if isinstance(value, str) and all(isinstance(choice, str) for choice in choices):
        raise Mismatch(unknown("value", value, choices))
    raise _wrong_type(value, {"enum": choices})


def _has_type(value: Any, schema: Schema) -> bool:
    if "enum" in schema:
        return any(type(choice) is type(value) for choice in schema["enum"])
    return "type" not in schema or type(value) in _TYPES[schema["type"]]


def _item_schema(schema: Schema, index: int) -> Schema:
    inner: Schema = schema["prefixItems"][index] if "prefixItems" in schema else schema.get("items", {})
    return inner


def _entry_schema(schema: Schema, key: str) -> Schema | None:
    inner = schema.get("properties", {}).get(key, schema.get("additionalProperties", {}))
    return None if inner is False else {} if inner is True else inner


def _describe(schema: Schema) -> str:
    if "anyOf" in schema:
        return ", or ".join(dict.fromkeys(map(_describe, schema["anyOf"])))
    if "enum" in schema:
        return " or ".join(map(_show, schema["enum"]))
    return _WORDS.get(schema.get("type", ""), "any value")


def _show(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return shown(value) if isinstance(value, str) else str(value).lower()


def _wrong_type(value: object, schema: Schema) -> Mismatch:
    wanted = _describe(schema)
    fix = f"give {wanted}"
    if schema.get("type") == "array" and not isinstance(value, dict):
        fix += ", in square brackets even if it has one entry"
    elif keys := schema.get("properties"):
        fix += f" in braces, with keys such as {quoted(keys)}"
    return _mismatch(f"expected {wanted}, found {_show(value)}", fix)


def _mismatch(what: str, fix: str) -> Mismatch:
    return Mismatch(BuildError(what, fix=fix))
