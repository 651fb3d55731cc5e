"""Turning parameters from a command line or from Python into the values that a manifest would hold."""

import contextlib
import enum
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli

from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import DATA_PREFIX
from pipeline.manifest.data_sets import load_data_sets, with_data_sets
from pipeline.manifest.document import read_document
from pipeline.manifest.model import Verify
from pipeline.manifest.schema import VERIFY_TABLE
from pipeline.manifest.validation import MAX_DEPTH, TOO_DEEP, Mismatch, Schema, conform, paths_in
from pipeline.util.paths import MANIFEST_FILE

_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_TOKEN = re.compile(r"""(?<![^\s,=:\[{(])(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)
_SIZES = re.compile(r"-?\d+(x-?\d+)+")
VERIFY: Schema = {**VERIFY_TABLE, "title": "verify setting"}


def from_arguments(words: Iterable[str], schema: Schema) -> dict[str, Any]:
    """Read `name=value` words. `table.key=value` sets one entry, and repeating a name adds to a list or a table."""
    values: dict[str, Any] = {}
    for word in words:
        path, equals, text = word.partition("=")
        name, dot, key = path.strip().partition(".")
        name = name.replace("-", "_")
        expected = schema["properties"].get(name, {})
        if not name or not (equals or expected.get("type") == "boolean"):
            raise BuildError(f'"{word}" is not of the form name=value', fix="write it with no spaces around the =")
        if dot:
            value: Any = {_read(key, {"type": "string"}): _read(text, _entries(expected))}
        else:
            value = _read(text, expected) if equals else True
        if name in values:
            if type(value) is not type(values[name]) or not isinstance(value, list | dict):
                raise BuildError(f'"{name}" is given twice', fix="give it once")
            value = values[name] + value if isinstance(value, list) else values[name] | value
        values[name] = value
    return values


def from_python(values: Mapping[str, object], schema: Schema) -> dict[str, Any]:
    """Turn paths, tuples, arrays and the like into plain data. None is dropped, and a lone item becomes a list."""
    plain = {name: _plain(value) for name, value in values.items() if value is not None}
    lists = {name for name, expected in schema["properties"].items() if expected.get("type") == "array"}
    return {name: [value] if name in lists and not isinstance(value, list) else value for name, value in plain.items()}


def conformed(values: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """The values with their defaults, if they fit the schema. "data:NAME" is a data set of the zoo in this folder."""
    try:
        result: dict[str, Any] = conform(dict(values), schema)
    except Mismatch as mismatch:
        name = f'{schema["title"]} "{mismatch.keys[0]}"' if mismatch.keys else ""
        raise mismatch.error.at(name) from None
    if any(path.startswith(DATA_PREFIX) for path in paths_in(result, schema)):
        document = read_document(Path()) if os.path.isfile(MANIFEST_FILE) else {}
        result = with_data_sets(result, schema, load_data_sets(document))
    return result


def verify_settings(values: Mapping[str, object]) -> Verify:
    return Verify(**conformed(from_python(values, VERIFY), VERIFY))


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise BuildError(TOO_DEEP, fix="flatten them")
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        items = [_plain(item, depth + 1) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    return value


def _read(text: str, schema: Schema) -> Any:
    """Parse `text` in the first way that the schema accepts, or else in the way that gives the clearest error."""
    readings = [*_literal(text), *(_loose(text.strip(), option) for option in schema.get("anyOf", [schema])), text]
    for reading in readings:
        with contextlib.suppress(Mismatch):
            conform(reading, schema)
            return reading
    return readings[-2]


def _literal(text: str) -> list[Any]:
    """A list of the one TOML or JSON value that the text spells, or an empty list."""
    with contextlib.suppress(ValueError, RecursionError):
        # Inside a list, TOML cannot take what follows a "#" for a comment without missing the bracket.
        (value,) = tomli.loads(f"value = [{text}]")["value"]
        return [value]
    with contextlib.suppress(ValueError, RecursionError):
        return [json.loads(text)] if text.lstrip().startswith(("{", "[")) else []
    return []


def _loose(text: str, schema: Schema) -> Any:
    """The text as a value of the schema's type, without the quotes and brackets that TOML asks for."""
    match schema.get("type"):
        case "boolean":
            return _TRUTHS.get(text.lower(), text)
        case "number":
            with contextlib.suppress(ValueError):
                return float(text)
        case "array":
            items = schema.get("items", {})
            inner = _unwrapped(text, "[]", "()")
            sizes = items.get("type") != "string" and _SIZES.fullmatch(inner)
            pieces = inner.split("x") if sizes else _split(inner)
            expected = dict(enumerate(schema.get("prefixItems", ())))
            return [_read(piece, expected.get(index) or items) for index, piece in enumerate(pieces)]
        case "object":
            return _table(text, _entries(schema))
    return next(iter(_literal(text)), text)


def _table(text: str, entries: Schema) -> dict[str, Any] | str:
    pieces = _split(_unwrapped(text, "{}"))
    cut = str.partition if "=" in text else str.rpartition  # a tensor's own name may hold a colon
    texts: list[tuple[str, list[str]]] = []
    for piece in pieces:
        key, separator, value = cut(piece, "=" if "=" in text else ":")
        if separator:
            texts.append((_read(key.strip(), {"type": "string"}), [value.strip()]))
        elif texts:  # the rest of a list that has no brackets
            texts[-1][1].append(piece)
        else:
            return text
    return {key: _read(",".join(parts), entries) for key, parts in texts}


def _entries(schema: Schema) -> Schema:
    inner = schema.get("additionalProperties")
    return inner if isinstance(inner, Mapping) else {}


def _unwrapped(text: str, *brackets: str) -> str:
    return text[1:-1].strip() if text[:1] + text[-1:] in brackets and len(_split(text)) == 1 else text


def _split(text: str) -> list[str]:
    """The pieces between the commas that are outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth <= 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces if piece.strip()]
