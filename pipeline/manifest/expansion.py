"""Expanding `extends` and `matrix` into plain models and targets, and tracing a place back to where it was written."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import BuildError, nearest, require_known, unknown
from pipeline.manifest import schema
from pipeline.manifest.places import Keys, depth_in, place
from pipeline.manifest.validation import MAX_DEPTH, TOO_DEEP
from pipeline.util.text import quoted

MAX_COMBINATIONS = 1000
MAX_TARGETS = 50_000
"""Each part of a target counts as one, since it has jobs of its own."""
MAX_SIDE_FILES = 1_000_000
MAX_TEMPLATES = 100
"""That one table may extend, directly or not."""

Table = dict[str, Any]
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_IN_TEXT = re.compile(r"\{\{([^{}]+)\}\}|(?<!\$)\{([^{}]+)\}")
"""Doubled braces stand for single ones, and a shell's ${NAME} is no placeholder."""
_COMMAND_PLACEHOLDERS = {"input", "output"}


@dataclass(frozen=True, slots=True)
class Choice:
    """One value of a matrix's axis."""

    label: str
    key: str | int
    """Where it stands in the axis."""
    value: Any


@dataclass(frozen=True, slots=True)
class Variant:
    """One of the targets that a matrix became."""

    family: str
    """The name of the target that has the matrix."""
    choices: dict[str, Choice]


@dataclass(eq=False)
class Origin:
    """How one model was put together. It is asked only when there is an error to place."""

    layers: list[tuple[Keys, Table]]
    """The tables that were merged, each with its place, the one that wins first."""
    merged: Table
    variants: dict[str, Variant] = field(default_factory=dict)

    def trace(self, keys: Keys) -> tuple[Keys, str]:
        """For a place in the expanded model: where the user wrote it, and which use of that text is meant."""
        path, uses = list(keys[2:]), []
        if path[:1] == ["targets"] and len(path) > 1 and (variant := self.variants.get(str(path[1]))):
            written = _unsubstituted(self.merged["targets"][variant.family], path[2:], variant.choices)
            path = ["targets", variant.family, *written]
            uses = [f"{axis} = {choice.label}" for axis, choice in variant.choices.items()]
        prefix, _ = max(self.layers, key=lambda layer: depth_in(layer[1], path))
        if prefix[0] == "templates":
            uses.insert(0, f'model "{keys[1]}"')
        return [*prefix, *path], ", ".join(uses)


def expand(tables: Table) -> tuple[Table, dict[str, Origin]]:
    """The manifest with no template and no matrix, and the origin of each model that had either."""
    templates = _Templates(tables.get("templates", {}))
    models, origins, targets, side_files = tables.get("models"), {}, 0, 0
    for name, model in models.items() if isinstance(models, dict) else ():
        if not isinstance(model, dict):
            continue
        sizes = {}
        if "extends" in model or _matrices(model):
            origin = origins[name] = templates.apply(["models", name], model)
            model = origin.merged
            sizes = {target: _size(_axes(origin, name, target)) for target in _matrices(model)}
        for target, table in (_table(model, "targets") or {"onnx": {}}).items():
            count = sizes.get(target, 1)
            side_files += count * (len(_table(model, "files")) + len(_table(table, "files")))
            if name in origins or "parts" in model:
                targets += count * max(len(_table(model, "parts")), 1)
        if targets > MAX_TARGETS or side_files > MAX_SIDE_FILES:
            limit = f"{MAX_TARGETS:,} targets" if targets > MAX_TARGETS else f"{MAX_SIDE_FILES:,} side files"
            raise BuildError(
                f"the manifest expands past the limit of {limit}",
                details=["each part and each side file counts once for every target"],
                where=place(["models", name]),
                fix="use fewer values, parts or files, or split the zoo",
            )
    expanded = {key: value for key, value in tables.items() if key != "templates"}
    if origins:
        expanded["models"] = tables["models"] | {name: _expanded(origin, name) for name, origin in origins.items()}
    return expanded, origins


def placeholder(value: object) -> str:
    """The name in a string of the form "{name}"."""
    return found[1] if isinstance(value, str) and (found := _PLACEHOLDER.fullmatch(value)) else ""


class _Templates:
    def __init__(self, tables: object) -> None:
        if not isinstance(tables, dict):
            raise BuildError("expected tables by name", where=place(["templates"]), fix="write [templates.NAME]")
        self._tables: Table = tables
        self._applied: dict[str, Origin] = {}
        for name, table in tables.items():
            if not isinstance(table, dict):
                raise BuildError("expected a table", where=place(["templates", name]), fix="write [templates.NAME]")
            require_known("key", table, schema.MODEL["properties"], place(["templates", name]))
            for key, value in table.items():  # else a model's own table would replace it unseen
                if schema.MODEL["properties"][key].get("type") == "object" and not isinstance(value, dict):
                    where = place(["templates", name, key])
                    raise BuildError("expected a table", where=where, fix=f"write {key} = {{ NAME = ... }}")
        for name in tables:
            self._template(name, [])

    def apply(self, keys: Keys, table: Table, within: Sequence[str] = ()) -> Origin:
        """`table` laid over the templates that it extends, of which a later one wins."""
        names, where = table.get("extends", []), place([*keys, "extends"])
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise BuildError(
                "expected a template's name, or a list of names", where=where, fix='write extends = "NAME"'
            )
        layers: dict[tuple[str | int, ...], Table] = {tuple(keys): table}
        merged = {key: value for key, value in table.items() if key != "extends"}
        for name in reversed([name.strip() for name in names]):
            if name not in self._tables:
                raise unknown("template", name, self._tables, where)
            if name in within:
                circle = " -> ".join([*within[within.index(name) :], name])
                raise BuildError(f"templates extend each other in a circle: {circle}", where=where, fix="remove one")
            base = None if len(within) > MAX_TEMPLATES else self._template(name, within)
            if not base or len(layers) + len(base.layers) > MAX_TEMPLATES + 1:
                what = f"it extends more than the limit of {MAX_TEMPLATES} templates, directly or not"
                raise BuildError(what, where=where, fix="merge some of them")
            merged = _merged(base.merged, merged)
            layers |= {tuple(at): layer for at, layer in base.layers}
        return Origin(list(layers.items()), merged)

    def _template(self, name: str, within: Sequence[str]) -> Origin:
        if name not in self._applied:
            self._applied[name] = self.apply(["templates", name], self._tables[name], [*within, name])
        return self._applied[name]


def _merged(base: Table, over: Table, depth: int = 0) -> Table:
    """Tables merge, and anything else is replaced."""
    shared = [key for key in over if isinstance(over[key], dict) and isinstance(base.get(key), dict)]
    return base | over | {key: _merged(base[key], over[key], depth + 1) for key in shared if depth < MAX_DEPTH}


def _table(owner: object, key: str) -> Table:
    """The table under `key`, or an empty one. Nothing has been validated yet."""
    value = owner.get(key) if isinstance(owner, dict) else None
    return value if isinstance(value, dict) else {}


def _matrices(model: Table) -> list[str]:
    """The names of the targets that have a matrix."""
    entries = _table(model, "targets").items()
    return [name for name, target in entries if isinstance(target, dict) and "matrix" in target]


def _size(axes: Mapping[str, list[Choice]]) -> int:
    return math.prod(map(len, axes.values()))


def _error(origin: Origin, keys: Keys, what: str, fix: str) -> BuildError:
    return BuildError(what, where=place(*origin.trace(keys)), fix=fix)


def _axes(origin: Origin, model: str, target: str) -> dict[str, list[Choice]]:
    matrix, keys = origin.merged["targets"][target]["matrix"], ["models", model, "targets", target, "matrix"]
    if not isinstance(matrix, dict) or not matrix:
        raise _error(origin, keys, "the matrix has no axes", "write it like matrix = { batch = [1, 4] }")
    axes = {}
    for axis, values in matrix.items():
        if not isinstance(values, list | dict) or not values:
            fault = "has no values" if isinstance(values, list | dict) else "is no list"
            fix = "give a list of values, or a table of label to value"
            raise _error(origin, [*keys, axis], f'the axis "{axis}" {fault}', fix)
        if isinstance(values, dict):
            axes[axis] = [Choice(label, label, value) for label, value in values.items()]
        else:
            axes[axis] = [Choice(_label(value), index, value) for index, value in enumerate(values)]
        if not all(choice.label for choice in axes[axis]):
            fix = f"name each value, as in {axis} = {{ small = ..., large = ... }}"
            raise _error(origin, [*keys, axis], f'a value of the axis "{axis}" cannot be part of a name', fix)
        if _size(axes) > MAX_COMBINATIONS:
            what = f"the matrix expands past the limit of {MAX_COMBINATIONS:,} combinations"
            raise _error(origin, keys, what, "use fewer axes or values")
    return axes


def _label(value: object) -> str:
    """What a value adds to a target's name, such as "4" or "480x640". Empty if it has no such form."""
    if isinstance(value, list):
        return "x".join(map(str, value)) if all(isinstance(item, int) for item in value) else ""
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, str | int | float) else ""


def _expanded(origin: Origin, model: str) -> Table:
    if not (families := _matrices(origin.merged)):
        return origin.merged
    written, targets = origin.merged["targets"], {}
    for family, target in written.items():
        if family not in families:
            targets[family] = target
            continue
        axes, keys = _axes(origin, model, family), ["models", model, "targets", family]
        body = {key: value for key, value in target.items() if key != "matrix"}
        try:
            texts = list(_texts([body, [choice.value for choices in axes.values() for choice in choices]], 0))
        except BuildError as too_deep:
            raise too_deep.at(place(*origin.trace(keys))) from None
        _require_used(origin, keys, axes, texts)
        _require_printable(origin, keys, axes, texts)
        for combination in itertools.product(*axes.values()):
            name = "-".join([family, *(choice.label for choice in combination)])
            if name in targets or name in written:
                what, fix = f'the matrix makes a second target "{name}"', "remove the repeated value"
                if name in written:
                    fix = (
                        "rename one; a target cannot override a combination, so put what differs into an axis's values"
                    )
                raise _error(origin, [*keys, "matrix"], what, fix)
            choices = dict(zip(axes, combination, strict=True))
            plain = {axis: choice.value for axis, choice in choices.items()}
            # A value may itself use another axis, as a step's parameter may.
            targets[name] = _substituted(body, {axis: _substituted(value, plain) for axis, value in plain.items()})
            origin.variants[name] = Variant(family, choices)
    return origin.merged | {"targets": targets}


def _require_used(origin: Origin, keys: Keys, axes: Mapping[str, list[Choice]], texts: Sequence[str]) -> None:
    """An unused axis would give one artifact under several names, and a misspelt placeholder would ship as text."""
    used = {name for text in texts for name in [placeholder(text), *_names_in(text)] if name}
    strange = sorted(used - axes.keys() - _COMMAND_PLACEHOLDERS)
    if unused := [axis for axis in axes if axis not in used]:
        fix = f'write "{{{unused[0]}}}" where its value belongs, or remove the axis'
        error = _error(origin, [*keys, "matrix", unused[0]], f'nothing in the target uses the axis "{unused[0]}"', fix)
        if strange:
            error.details.append(f"it uses {quoted(strange)}, which the matrix lacks")
        raise error
    if misspelt := [name for name in strange if nearest(name, list(axes))]:
        raise unknown("axis of the matrix", misspelt[0], axes, place(*origin.trace(keys)))


def _require_printable(origin: Origin, keys: Keys, axes: Mapping[str, list[Choice]], texts: Sequence[str]) -> None:
    for text in texts:
        for axis in _names_in(text) if not placeholder(text) else ():
            if not all(_is_printable(choice.value) for choice in axes.get(axis, ())):
                what = f'the axis "{axis}" has a value that cannot be part of the text {quoted([text])}'
                fix = f"add an axis of texts or numbers for it, or write {{{{{axis}}}}} for the braces themselves"
                raise _error(origin, [*keys, "matrix", axis], what, fix)


def _is_printable(value: object) -> bool:
    return isinstance(value, str) or bool(_label(value))


def _texts(value: object, depth: int) -> Iterator[str]:
    """Every string in the value, the keys of its tables included."""
    if depth > MAX_DEPTH:
        raise BuildError(TOO_DEEP, fix="flatten them")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item, depth + 1)
    elif isinstance(value, str):
        yield value


def _names_in(text: str) -> list[str]:
    return [name for _, name in _IN_TEXT.findall(text) if name and name not in _COMMAND_PLACEHOLDERS]


def _filled(text: str, values: Mapping[str, Any]) -> str:
    def fill(found: re.Match[str]) -> str:
        escaped, name = found.groups()
        if escaped in values:
            return f"{{{escaped}}}"
        if name not in values or name in _COMMAND_PLACEHOLDERS:
            return found[0]
        return values[name] if isinstance(values[name], str) else _label(values[name])

    return _IN_TEXT.sub(fill, text)


def _substituted(value: Any, values: Mapping[str, Any], key: str = "") -> Any:
    if isinstance(value, dict):
        return {_filled(name, values): _substituted(item, values, name) for name, item in value.items()}
    if isinstance(value, str):
        axis = placeholder(value)
        return values[axis] if axis and axis in values else _filled(value, values)
    if not isinstance(value, list):
        return value
    items = [_substituted(item, values) for item in value]
    return (
        [step for item in items for step in (item if isinstance(item, list) else [item])] if key == "steps" else items
    )


def _unsubstituted(written: Any, path: Keys, choices: Mapping[str, Choice]) -> Keys:
    """The path, in a target as it was written, of what lies at `path` in one of its variants."""
    passed: list[str | int] = []
    for at, key in enumerate(path):
        if isinstance(written, list) and passed[-1:] == ["steps"] and isinstance(key, int):
            sources = [
                (index, choice, inner)
                for index, item in enumerate(written)
                for choice in [choices.get(placeholder(item))]
                for inner in (range(len(choice.value)) if choice and isinstance(choice.value, list) else [None])
            ]
            key, choice, inner = sources[key]
            if choice and inner is not None:
                return ["matrix", placeholder(written[key]), choice.key, inner, *path[at + 1 :]]
        if not depth_in(written, [key]):
            return [*passed, *path[at:]]
        passed.append(key)
        written = written[key]
        if (choice := choices.get(placeholder(written))) and isinstance(choice.value, dict | list):
            return ["matrix", placeholder(written), choice.key, *path[at + 1 :]]
    return passed
