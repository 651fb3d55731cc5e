"""Changing `models.toml`. Its comments, layout, encoding and line ends stay, and it is replaced in one step."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from tomlkit.exceptions import TOMLKitError

from pipeline.backends.findings import toml_value
from pipeline.errors import BuildError
from pipeline.manifest.document import FILE_NAME, MAX_BYTES, parse_document
from pipeline.store.files import aside, sync_file
from pipeline.store.text import encoding_of, read_text

_MARK = "\ufeff"
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def append_entry(entry: str) -> None:
    old = _read()
    gap = "\n" * (2 - len(old[-2:]) + len(old[-2:].rstrip("\n"))) if old else ""
    try:
        parse_document(new := old + gap + entry)
    except BuildError as error:
        raise BuildError(
            f"the entry cannot be appended to {FILE_NAME}",
            details=[error.what],
            fix="write the models as [models.NAME] tables, and not inside models = { ... }",
        ) from None
    _write(old, new)


def set_source_keys(model: str, keys: Mapping[str, Any]) -> None:
    old = _read()
    expected = tomli.loads(old)
    expected["models"][model]["source"] |= keys
    try:
        document: Any = tomlkit.parse(old)
        _update(document["models"][model]["source"], keys)
        new = tomlkit.dumps(document)
        if repr(_sorted(tomli.loads(new))) != repr(_sorted(expected)):  # by repr, a NaN equals itself
            raise ValueError("the edit changed something else")
    except (TOMLKitError, ValueError) as error:
        lines = ", ".join(f"{key} = {toml_value(value)}" for key, value in keys.items())
        raise BuildError(
            f"{FILE_NAME} is laid out in a way that cannot be edited safely: {error}",
            fix=f'put this in the source of "{model}" yourself: {lines}',
        ) from None
    _write(old, new)


def _update(table: Any, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        if isinstance(value, Mapping) and key in table:
            for gone in [name for name in table[key] if name not in value]:
                del table[key][gone]
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = tomlkit.value(toml_value(value))


def _sorted(value: object) -> object:
    return sorted((key, _sorted(item)) for key, item in value.items()) if isinstance(value, dict) else value


def _read() -> str:
    return read_text(Path(FILE_NAME), FILE_NAME, MAX_BYTES)


def _write(old: str, new: str) -> None:
    path = Path(FILE_NAME).resolve()
    if not os.access(path, os.W_OK):
        raise BuildError(f"{FILE_NAME} is read-only", fix="make it writable")
    try:
        aside(path).write_bytes(_saved_like(path.read_bytes(), old, new))
        sync_file(aside(path))
        shutil.copymode(path, aside(path))
        os.replace(aside(path), path)
    finally:
        aside(path).unlink(missing_ok=True)


def _saved_like(data: bytes, old: str, new: str) -> bytes:
    """`new` as the file `data`, whose plain text is `old`, was saved. Lines around the change keep their own ends."""
    encoding = next((name for name in _MARKED_ENCODINGS if data.startswith(_MARK.encode(name))), encoding_of(data))
    text = data.decode(encoding)
    body = text.lstrip(_MARK)
    saved, before, after = (_LINE.findall(each) for each in (body, old, new))
    head = _shared(before, after)
    tail = _shared(before[head:][::-1], after[head:][::-1])
    line_end = found[0] if (found := re.search(r"\r\n?|\n", body)) else "\n"
    changed = [line.replace("\n", line_end) for line in after[head : len(after) - tail]]
    return "".join([text.removesuffix(body), *saved[:head], *changed, *saved[len(saved) - tail :]]).encode(encoding)


def _shared(first: list[str], second: list[str]) -> int:
    """How many lines the two begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
