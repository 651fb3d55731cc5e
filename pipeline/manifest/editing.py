"""Writing entries for `models.toml`, and changing the file.

Its comments, layout, encoding and line ends stay, and it is replaced atomically.
"""

import functools
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli
import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, InlineTable, Table

from pipeline.errors import BuildError
from pipeline.manifest.document import MAX_BYTES, parse_document
from pipeline.manifest.model import Manifest, StepEntry
from pipeline.manifest.names import safe_name
from pipeline.manifest.places import Keys, depth_in
from pipeline.store.files import install_files, temp_path_for
from pipeline.store.text import encode_like, read_text
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.toml_text import toml_key, toml_pairs, toml_value

Edit = Callable[[Any], None]

_LONGEST_LIST = 60
_SUFFIXES = re.compile(r"(\.(onnx|onnxtxt|zip|tar|tgz|gz|bz2|xz))+$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TargetKeys:
    steps: Sequence[StepEntry] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    guessed: Mapping[str, object] = field(default_factory=dict)
    """More options, which are marked as guesses."""


def require_unedited(manifest: Manifest, model: str, fix: str = "run the command again") -> None:
    """Raise if the file no longer says of `model` what it said when `manifest` was read.

    A command that has worked for long calls this before it writes. Edits to the rest of the file are kept.
    """
    now = _read()
    try:
        parse_document(now)
    except BuildError as error:
        details = [error.what]
    else:
        if _entries(now, model) == _entries(manifest.text, model):
            return
        details = [f'the entry of "{model}" is not the one that was read at the start']
    raise BuildError(f"{MANIFEST_FILE} was edited meanwhile, so nothing was written", details=details, fix=fix)


def _entries(text: str, model: str) -> str:
    """The model's table, with the templates if it extends one. Names that differ only in case are the same model."""
    tables = tomli.loads(text)
    entries = {name: entry for name, entry in tables.get("models", {}).items() if name.casefold() == model.casefold()}
    extends = any("extends" in entry for entry in entries.values())
    return repr(_sorted([entries, tables.get("templates") if extends else None]))


def append_entry(entry: str) -> None:
    old = _read()
    gap = "\n" * (2 - len(old[-2:]) + len(old[-2:].rstrip("\n"))) if old else ""
    try:
        new = old + gap + entry
        parse_document(new)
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


def written_value(at: Keys) -> Any:
    """A value as the manifest has it, before any template or matrix is expanded."""
    return _follow(tomli.loads(_read()), at)


def set_step_list(at: Keys, key: str, names: Sequence[str], model: str = "") -> None:
    """Give the step at `at` a parameter that is a list of names. A step that is only a name becomes a table.

    A template stays as it is: `model` gets a copy of the list that holds the step, which replaces the template's.
    """
    *path, position = at

    def changed(step: StepEntry) -> dict[str, Any]:
        return {**({"use": step} if isinstance(step, str) else step), key: list(names)}

    def plainly(tables: Any) -> None:
        steps = _follow(tables, path)
        steps[position] = changed(steps[position])

    def in_place(document: Any) -> None:
        steps = _follow(document, path)
        step = steps[position]
        if isinstance(step, str):
            steps[position] = tomlkit.value(_step_text(changed(str(step)), key))
        elif isinstance(old := step.get(key), list) and old and old == names[: len(old)]:
            old.extend(names[len(old) :])  # keeps the comments between its entries
        elif isinstance(step, InlineTable) and key not in step:
            steps[position] = tomlkit.value(_with_pair(step.as_string(), f"{key} = {_list_text(names)}"))
        else:
            step[key] = tomlkit.value(_list_text(names))

    fix = f"give the step this yourself: {toml_pairs({key: names})}"
    if at[0] != "templates":
        _edit(plainly, in_place, fix)
        return
    texts = [
        _step_text(changed(step), key) if number == position else toml_value(step)
        for number, step in enumerate(written_value(path))
    ]
    _edit(*_setting(["models", model, *path[2:]], f"[{', '.join(texts)}]"), fix)


@dataclass(frozen=True, slots=True)
class Splice:
    """In a list of steps, those from `start` up to `stop` give way to `entries`."""

    at: Keys
    """The list's place in the model, where it may be missing."""
    written_at: Keys
    """Where it is written, which may be in a template. Empty if nowhere."""
    start: int
    stop: int
    entries: Sequence[Mapping[str, Any]]


def splice_steps(splices: Sequence[Splice], fix: str, *, dry: bool = False) -> None:
    """Make all the edits or none. A template stays as it is, and the model gets a copy of its list."""
    new = old = _read()
    for splice in splices:
        texts = list(map(step_text, splice.entries))
        if splice.written_at[:1] and splice.written_at[0] != "templates":
            new = _edited(new, *_splicing(splice, texts), fix)
            continue
        present = list(map(toml_value, _follow(tomli.loads(new), splice.written_at))) if splice.written_at else []
        present[splice.start : splice.stop] = texts
        new = _edited(new, *_setting(splice.at, f"[{', '.join(present)}]"), fix)
    if not dry:
        _write(old, new)


def step_text(entry: Mapping[str, Any]) -> str:
    return _step_text(entry, "keep_nodes") if entry.get("keep_nodes") else toml_value(entry)


def _splicing(splice: Splice, texts: Sequence[str]) -> tuple[Edit, Edit]:
    def plainly(tables: Any) -> None:
        _follow(tables, splice.written_at)[splice.start : splice.stop] = splice.entries

    def in_place(document: Any) -> None:
        steps = _follow(document, splice.written_at)
        if isinstance(steps, AoT):
            items = [tomlkit.item(dict(each)) for each in splice.entries]
        else:
            items = list(map(tomlkit.value, texts))
        for at in reversed(range(splice.start + len(items), splice.stop)):
            del steps[at]
        for at, item in enumerate(items, splice.start):
            if at < splice.stop:
                steps[at] = item  # a comment beside it stays
            else:
                steps.insert(at, item)

    return plainly, in_place


def _setting(at: Keys, text: str) -> tuple[Edit, Edit]:
    """Set a key to a value that is given as TOML, and add the tables that lead to it."""
    *path, key = map(str, at)

    def plainly(tables: Any) -> None:
        table = functools.reduce(lambda table, name: table.setdefault(name, {}), path, tables)
        table[key] = tomli.loads(f"value = {text}")["value"]

    def in_place(document: Any) -> None:
        depth = depth_in(document, path)
        table, (first, *rest) = _follow(document, path[:depth]), [*path[depth:], key]
        value = functools.reduce(lambda inner, name: f"{{ {toml_key(name)} = {inner} }}", reversed(rest), text)
        # A dotted key leaves its tables open to more keys, which the user may add later.
        if rest and isinstance(table, Table):
            table.add(tomlkit.key([first, *rest]), tomlkit.value(text))
        else:
            table[first] = tomlkit.value(value)

    return plainly, in_place


def _follow(tables: Any, keys: Keys) -> Any:
    return functools.reduce(operator.getitem, keys, tables)


def _step_text(step: Mapping[str, Any], key: str) -> str:
    others = {name: value for name, value in step.items() if name != key}
    return _with_pair(toml_value(others), f"{key} = {_list_text(step[key])}")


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


def _edit(plainly: Edit, in_place: Edit, fix: str) -> None:
    old = _read()
    _write(old, _edited(old, plainly, in_place, fix))


def _edited(old: str, plainly: Edit, in_place: Edit, fix: str) -> str:
    """Make an edit `in_place` in the document, if that comes to the same as making it `plainly` in its values."""
    try:
        expected = tomli.loads(old)
        plainly(expected)
        document = tomlkit.parse(old)
        in_place(document)
        new = tomlkit.dumps(document)
        if repr(_sorted(tomli.loads(new))) != repr(_sorted(expected)):  # by repr, a NaN equals itself
            raise ValueError("the edit changed something else")
    except (TOMLKitError, ValueError, AttributeError) as error:
        raise BuildError(
            f"{MANIFEST_FILE} is laid out in a way that cannot be edited safely: {error}", fix=fix
        ) from None
    return new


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


def entry_text(name: str, keys: Mapping[str, Any], targets: Mapping[str, Mapping[str, TargetKeys]]) -> str:
    """A model's entry as TOML, without its empty keys. `targets` has each backend's keys by part."""
    listed = ("parts", "files", "verify")
    tables = [table_text(["models", name], {key: value for key, value in keys.items() if key not in listed})]
    tables[0] += "".join(
        f"{key}.{toml_pairs({inner: value})}\n" for key in listed for inner, value in keys.get(key, {}).items()
    )
    tables += [target_text(name, backend, by_part) for backend, by_part in targets.items()]
    return "\n".join(tables)


def target_text(model: str, backend: str, by_part: Mapping[str, TargetKeys]) -> str:
    """A model without parts has one with an empty name."""
    lines = [table_text(["models", model, "targets", backend], {})]
    for part, keys in by_part.items():
        prefix = f"parts.{toml_key(part)}." if part else ""
        if keys.steps:
            lines.append(f"{prefix}steps = {toml_value(keys.steps)}\n")
        lines += [f"{prefix}options.{toml_pairs({key: value})}\n" for key, value in keys.options.items()]
        lines += [f"{prefix}options.{toml_pairs({key: value})}  # a guess\n" for key, value in keys.guessed.items()]
    return "".join(lines)


def table_text(path: Sequence[str], keys: Mapping[str, object]) -> str:
    header = ".".join(map(toml_key, path))
    return f"[{header}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items() if value)
