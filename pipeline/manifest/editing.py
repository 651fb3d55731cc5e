"""Writing entries for `models.toml`, and changing the file.

Its comments, layout, encoding and line ends stay, and it is replaced atomically.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from tomlkit.exceptions import TOMLKitError

from pipeline.errors import BuildError
from pipeline.manifest.document import MAX_BYTES, parse_document
from pipeline.manifest.model import StepEntry
from pipeline.manifest.names import safe_name
from pipeline.store.files import install_files, temp_path_for
from pipeline.store.text import encode_like, read_text
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.toml_text import toml_key, toml_pairs, toml_value

_SUFFIXES = re.compile(r"(\.(onnx|onnxtxt|zip|tar|tgz|gz|bz2|xz))+$", re.IGNORECASE)


def append_entry(entry: str) -> None:
    old = _read()
    gap = "\n" * (2 - len(old[-2:]) + len(old[-2:].rstrip("\n"))) if old else ""
    try:
        parse_document(new := old + gap + entry)
    except BuildError as error:
        raise BuildError(
            f"the entry cannot be appended to {MANIFEST_FILE}",
            details=[error.what],
            fix="write the models as [models.NAME] tables, and not inside models = { ... }",
        ) from None
    _write(old, new)


def set_source_keys(model: str, keys: Mapping[str, Any]) -> None:
    old = _read()
    expected = tomli.loads(old)
    expected["models"][model].setdefault("source", {}).update(keys)  # the rest of it may be in a template
    try:
        document: Any = tomlkit.parse(old)
        _update(document["models"][model], {"source": keys}, replace=False)
        new = tomlkit.dumps(document)
        if repr(_sorted(tomli.loads(new))) != repr(_sorted(expected)):  # by repr, a NaN equals itself
            raise ValueError("the edit changed something else")
    except (TOMLKitError, ValueError) as error:
        raise BuildError(
            f"{MANIFEST_FILE} is laid out in a way that cannot be edited safely: {error}",
            fix=f'put this in the source of "{model}" yourself: {toml_pairs(keys)}',
        ) from None
    _write(old, new)


def _update(table: Any, keys: Mapping[str, Any], *, replace: bool = True) -> None:
    """With `replace`, an inner table loses the keys that `keys` does not give it."""
    for key, value in keys.items():
        if isinstance(value, Mapping) and key in table:
            for gone in [name for name in table[key] if replace and name not in value]:
                del table[key][gone]
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = tomlkit.value(toml_value(value))


def _sorted(value: object) -> object:
    return sorted((key, _sorted(item)) for key, item in value.items()) if isinstance(value, dict) else value


def _read() -> str:
    return read_text(Path(MANIFEST_FILE), MANIFEST_FILE, MAX_BYTES)


def _write(old: str, new: str) -> None:
    path = Path(MANIFEST_FILE).resolve()
    if not os.access(path, os.W_OK):
        raise BuildError(f"{MANIFEST_FILE} is read-only", fix="make it writable")
    try:
        temp_path_for(path).write_bytes(encode_like(path.read_bytes(), old, new))
        install_files({temp_path_for(path): path})
    finally:
        temp_path_for(path).unlink(missing_ok=True)


def name_for(file_name: str) -> str:
    return safe_name(_SUFFIXES.sub("", file_name))


def entry_text(name: str, source: Mapping[str, object], licence: str, steps: Mapping[str, Sequence[StepEntry]]) -> str:
    """A model's entry as TOML, with a target for each backend in `steps`."""
    targets = [target_text(name, backend, own, {}) for backend, own in steps.items()]
    return "\n".join([_table_text(["models", name], {"source": source, "license": licence}), *targets])


def target_text(model: str, backend: str, steps: Sequence[StepEntry], options: Mapping[str, object]) -> str:
    return _table_text(["models", model, "targets", backend], {"steps": steps, "options": options})


def _table_text(path: Sequence[str], keys: Mapping[str, object]) -> str:
    header = ".".join(map(toml_key, path))
    return f"[{header}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items() if value)
