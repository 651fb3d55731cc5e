"""Writing entries for `models.toml`, and changing the file.

Its comments, layout, encoding and line ends stay, and it is replaced atomically.
"""

import functools
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from pipeline.errors import BuildError
from pipeline.manifest.document import MAX_BYTES, parse_document
from pipeline.manifest.model import StepEntry
from pipeline.manifest.names import safe_name
from pipeline.manifest.places import Keys
from pipeline.store.files import install_files, temp_path_for
from pipeline.store.text import encode_like, read_text
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.toml_text import toml_key, toml_pairs, toml_value

_LONGEST_LIST = 60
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


def set_source_keys(model: str, keys: Mapping[str, Any], path: Keys = ("source",)) -> None:
    """`path` leads from the model's table to the source. The rest of that source may be in a template."""

    def source_in(tables: Any, new_table: Callable[[], Any]) -> Any:
        return functools.reduce(lambda table, key: table.setdefault(key, new_table()), path, tables["models"][model])

    _edit(
        lambda tables: source_in(tables, dict).update(keys),
        lambda document: _update(source_in(document, tomlkit.inline_table), keys),
        f'put this in the {".".join(map(str, path))} of "{model}" yourself: {toml_pairs(keys)}',
    )


def set_step_list(at: Keys, key: str, names: Sequence[str]) -> None:
    """Give the step at `at` a parameter that is a list of names. A step that is only a name becomes a table."""

    def table_in(tables: Any, new_table: Callable[[str], object]) -> Any:
        steps = functools.reduce(operator.getitem, at[:-1], tables)
        if isinstance(steps[at[-1]], str):
            steps[at[-1]] = new_table(str(steps[at[-1]]))
        return steps[at[-1]]

    def plainly(tables: Any) -> None:
        table_in(tables, lambda use: {"use": use})[key] = list(names)

    def in_place(document: Any) -> None:
        step = table_in(document, lambda use: tomlkit.value(toml_value({"use": use})))
        if isinstance(old := step.get(key), list) and old and old == names[: len(old)]:
            old.extend(names[len(old) :])  # keeps the comments between its entries
        elif isinstance(step, InlineTable) and key not in step:
            steps = functools.reduce(operator.getitem, at[:-1], document)
            steps[at[-1]] = tomlkit.value(_with_pair(step.as_string(), f"{key} = {_list_text(names)}"))
        else:
            step[key] = tomlkit.value(_list_text(names))

    _edit(plainly, in_place, f"give the step this yourself: {toml_pairs({key: names})}")


def _with_pair(table: str, pair: str) -> str:
    """The text of an inline table, with one more pair. tomlkit would put it after the padding, with no comma."""
    head = table.removesuffix("}").rstrip()
    if not table.removesuffix("}").rstrip(" \t").endswith("\n"):
        return f"{head.removesuffix(',')}, {pair} }}"
    indent = re.findall(r"(?m)^[ \t]*", head)[-1]
    closing = table.rpartition("\n")[2]
    if not _is_toml(f"{head}\n{pair}}}"):  # the last pair has no comma, and may have a comment
        return f"{{ {pair},{table[1:]}"
    return f"{head}\n{indent}{pair},\n{closing}"


def _is_toml(value: str) -> bool:
    try:
        tomli.loads(f"value = {value}")
    except tomli.TOMLDecodeError:
        return False
    return True


def _list_text(names: Sequence[str]) -> str:
    text = toml_value(list(names))
    return text if len(text) <= _LONGEST_LIST else "[\n" + "".join(f"    {toml_value(n)},\n" for n in names) + "]"


def _edit(plainly: Callable[[Any], None], in_place: Callable[[Any], None], fix: str) -> None:
    """Make an edit `in_place` in the document, if that comes to the same as making it `plainly` in its values."""
    old = _read()
    try:
        plainly(expected := tomli.loads(old))
        in_place(document := tomlkit.parse(old))
        new = tomlkit.dumps(document)
        if repr(_sorted(tomli.loads(new))) != repr(_sorted(expected)):  # by repr, a NaN equals itself
            raise ValueError("the edit changed something else")
    except (TOMLKitError, ValueError, AttributeError) as error:
        raise BuildError(
            f"{MANIFEST_FILE} is laid out in a way that cannot be edited safely: {error}", fix=fix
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
    if isinstance(value, list):
        return list(map(_sorted, value))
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


def entry_text(
    name: str,
    source: Mapping[str, object],
    licence: str,
    steps: Mapping[str, Mapping[str, Sequence[StepEntry]]],
    parts: Mapping[str, str],
) -> str:
    """A model's entry as TOML. `steps` has each backend's by part, and `parts` the member that each part is."""
    tables = [_table_text(["models", name], {"source": source, "license": licence})]
    tables[0] += "".join(f"parts.{toml_pairs({part: {'member': member}})}\n" for part, member in parts.items())
    for backend, by_part in steps.items():
        own = (
            f"parts.{toml_key(part)}.steps = {toml_value(each)}\n" for part, each in by_part.items() if part and each
        )
        tables.append(target_text(name, backend, by_part.get("", ()), {}) + "".join(own))
    return "\n".join(tables)


def target_text(model: str, backend: str, steps: Sequence[StepEntry], options: Mapping[str, object]) -> str:
    return _table_text(["models", model, "targets", backend], {"steps": steps, "options": options})


def _table_text(path: Sequence[str], keys: Mapping[str, object]) -> str:
    header = ".".join(map(toml_key, path))
    return f"[{header}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items() if value)
