"""From the manifest's tables to its dataclasses."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.errors import BuildError, unknown
from pipeline.manifest import schema
from pipeline.manifest.data_sets import DataSets, load_data_sets, with_data_sets
from pipeline.manifest.document import Document, checked
from pipeline.manifest.expansion import Origin
from pipeline.manifest.formats import METRICS, inner_name, require_encodable
from pipeline.manifest.model import Accuracy, Manifest, Model, StepEntry, StepUse, Target, Verify
from pipeline.manifest.names import RESERVED_NAMES, check_names
from pipeline.manifest.places import Keys, place
from pipeline.manifest.validation import Schema
from pipeline.sources.base import Source
from pipeline.sources.command import CommandSource
from pipeline.sources.hub import HubSource
from pipeline.sources.local import PathSource
from pipeline.sources.url import UrlSource
from pipeline.util.text import quoted

Table = dict[str, Any]

_SOURCE_CLASSES: dict[str, type[Source]] = {
    "url": UrlSource,
    "hf": HubSource,
    "path": PathSource,
    "command": CommandSource,
}


@dataclass(frozen=True)
class Vocabulary:
    """The schemas of what a manifest may use."""

    steps: Mapping[str, Schema]
    backends: Mapping[str, Schema]
    data: DataSets = field(default_factory=dict)
    """The manifest's own data sets, which `load_manifest` fills in."""


def step_names(document: Table) -> set[str]:
    """Every step that the manifest uses."""
    return {step_parts(entry)[0] for owner in _step_owners(document) for entry in owner.get("steps", ())}


def local_paths(document: Table) -> Iterator[str]:
    """The files that its sources seem to name."""
    sources = (model["source"] for model in document.get("models", {}).values())
    return (source["path"] for source in sources if isinstance(source.get("path"), str))


def load_manifest(document: Document, vocabulary: Vocabulary) -> Manifest:
    zoo, models = document.get("zoo", {}), document.get("models", {})
    check_names("model", models, place(["models"]), RESERVED_NAMES)
    vocabulary = replace(vocabulary, data=load_data_sets(document))
    with document.tracing():
        loaded = tuple(_model(name, table, document.origins.get(name), vocabulary) for name, table in models.items())
    return Manifest(
        default=tuple(zoo["default"]) if "default" in zoo else None,
        plugins=tuple(zoo.get("plugins", ())),
        require_verified=zoo.get("require_verified", False),
        cache=zoo.get("cache", ""),
        models=loaded,
    )


def step_parts(entry: StepEntry) -> tuple[str, Table]:
    """A step's name, and the parameters that it is given."""
    given: Table = {"use": entry} if isinstance(entry, str) else dict(entry)
    return str(given.pop("use", "")), given


def backend_parameters(step: Schema) -> list[str]:
    """The parameters of a step that name a backend."""
    return [name for name, each in step.get("properties", {}).items() if each.get("format") == "backend"]


def with_backend(given: Table, step: Schema, backend: str) -> Table:
    """The parameters, with the target's backend for each one that names a backend and was left out."""
    return dict.fromkeys(backend_parameters(step) if backend else (), backend) | given


def check_arguments(arguments: Sequence[str], where: str = "") -> None:
    if not any("{output}" in argument for argument in arguments):
        raise BuildError("the command is not told where to write", where=where, fix='add "{output}" to its arguments')
    for argument in arguments:
        if "\0" in argument:
            raise BuildError("an argument holds a NUL character", where=where, fix="remove it")
        require_encodable(argument, where)


def _step_owners(document: Table) -> Iterator[Table]:
    for model in document.get("models", {}).values():
        yield model
        yield from model.get("targets", {}).values()


def _model(name: str, table: Table, origin: Origin | None, vocabulary: Vocabulary) -> Model:
    keys = ["models", name]
    targets = table.get("targets") or {"onnx": {}}
    tags = tuple(dict.fromkeys(table.get("tags", ())))
    families = {target: variant.family for target, variant in origin.variants.items()} if origin else {}
    check_names("target", [*dict.fromkeys(families.values()), *targets], place([*keys, "targets"] if origin else keys))
    for tag in tags:
        check_names("tag", [tag], place(keys))
    return Model(
        name=name,
        source=_source(table["source"], [*keys, "source"]),
        license=table.get("license", ""),
        tags=tags,
        steps=_steps(table, keys, vocabulary),
        targets=tuple(
            _target(
                target,
                families.get(target, ""),
                entry,
                table,
                [*keys, "targets", target],
                vocabulary,
            )
            for target, entry in targets.items()
        ),
        origin=origin,
    )


def _target(name: str, family: str, table: Table, model: Table, keys: Keys, vocabulary: Vocabulary) -> Target:
    backend = table.get("backend", family or name).lower()
    if backend not in vocabulary.backends:
        error = unknown("backend", table.get("backend", family or name), vocabulary.backends, place(keys))
        if "backend" not in table:
            error.details.append('a target without `backend = "..."` uses the backend of its own name')
        raise error
    return Target(
        name=name,
        backend=backend,
        steps=_steps(table, keys, vocabulary, backend),
        verify=_verify(model.get("verify", True), table.get("verify"), keys, vocabulary.data),
        allow=tuple(table.get("allow", ())),
        external_data=table.get("external_data"),
        options=_values(table.get("options", {}), vocabulary.backends[backend], [*keys, "options"], vocabulary.data),
        accuracy=_accuracy(model.get("accuracy"), table.get("accuracy"), keys, vocabulary.data),
        family=family,
    )


def _values(given: Table, expected: Schema, keys: Keys, data: DataSets) -> Table:
    values: Table = with_data_sets(checked(given, expected, keys), expected, data, place(keys))
    return values


def _accuracy(
    of_model: bool | Table | None, of_target: bool | Table | None, keys: Keys, data: DataSets
) -> Accuracy | None:
    if not isinstance(of_model if of_target is None else of_target, dict):
        return None
    settings = {key: value for side in (of_model, of_target) if isinstance(side, dict) for key, value in side.items()}
    complete = {**schema.ACCURACY, "required": ["inputs", "metric"]}
    values = _values(settings, complete, [*keys, "accuracy"], data)
    for key in ("min", "score_threshold"):
        if not math.isfinite(values.get(key, 0)):
            raise BuildError(
                f"{values[key]} is out of range", where=place([*keys, "accuracy", key]), fix="give a finite number"
            )
    if values["metric"] in METRICS:
        for key in ("min", "max_drop"):
            if values.get(key, 0) > 1:
                raise BuildError(
                    f"{key} is {values[key]:g}, and {values['metric']} is never above 1",
                    where=place([*keys, "accuracy", key]),
                    fix=f"write a share, not a percentage: {key} = {values[key] / 100:g}",
                )
    return Accuracy(**values)


def _verify(of_model: bool | Table, of_target: bool | Table | None, keys: Keys, data: DataSets) -> Verify | None:
    if (of_model if of_target is None else of_target) is False:
        return None
    settings = {key: value for side in (of_model, of_target) if isinstance(side, dict) for key, value in side.items()}
    for name, (low, high) in settings.get("ranges", {}).items():
        if not -math.inf < low <= high < math.inf:
            raise BuildError(
                f'the range [{low}, {high}] of "{name}" holds no values to choose from',
                where=place([*keys, "verify", "ranges"]),
                fix="give two finite numbers, the lower first",
            )
    return Verify(**with_data_sets(settings, schema.VERIFY_TABLE, data, place([*keys, "verify", "inputs"])))


def _steps(owner: Table, keys: Keys, vocabulary: Vocabulary, backend: str = "") -> tuple[StepUse, ...]:
    """`backend` is the target's. A model's own steps have none."""
    entries = enumerate(owner.get("steps", ()))
    return tuple(_step(entry, [*keys, "steps", at], vocabulary, backend) for at, entry in entries)


def _step(entry: str | Table, keys: Keys, vocabulary: Vocabulary, backend: str) -> StepUse:
    (use, given), where = step_parts(entry), place(keys)
    if not use:
        raise BuildError("the step has no name", where=where, fix='add use = "<the step\'s name>"')
    if use not in vocabulary.steps:
        raise unknown("step", use, vocabulary.steps, where)
    given = with_backend(given, vocabulary.steps[use], backend)
    parameters = _values(given, schema.of_parameters(use, vocabulary.steps[use]), keys, vocabulary.data)
    for name in backend_parameters(vocabulary.steps[use]):
        if name in parameters and parameters[name] not in vocabulary.backends:
            raise unknown("backend", parameters[name], vocabulary.backends, place([*keys, name]))
    if use == "command":
        parameters["run"] = _arguments(parameters["run"], [*keys, "run"])
    return StepUse(use, parameters, where)


def _source(table: Table, keys: Keys) -> Source:
    kinds = [kind for kind in schema.SOURCES if kind in table]
    if len(kinds) != 1:
        every_key: dict[str, Schema] = {key: {} for kind in schema.SOURCES.values() for key in kind["properties"]}
        checked(table, schema.table(every_key), keys)
        raise BuildError(
            f"the source has {quoted(kinds, ' and ') or 'no kind'}",
            where=place(keys),
            fix=f"give exactly one of {quoted(schema.SOURCES)}",
        )
    values = checked(table, schema.SOURCES[kinds[0]], keys)
    if "command" in values:
        values["command"] = _arguments(values["command"], [*keys, "command"])
    if "data" in values:
        values["data"] = _data(values["data"], [*keys, "data"])
    if "hf" in values and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", values["hf"]):
        raise BuildError("this is no repository's name", where=place([*keys, "hf"]), fix='write it as "owner/name"')
    fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
    return _SOURCE_CLASSES[kinds[0]](**fields)


def _data(files: Table, keys: Keys) -> dict[str, str]:
    try:
        return {inner_name(name): sha256 for name, sha256 in files.items()}
    except BuildError as error:
        raise error.at(place(keys)) from None


def _arguments(arguments: list[str], keys: Keys) -> list[str]:
    check_arguments(arguments, place(keys))
    # A backslash may belong to a pattern, so it is changed only where that reveals a file.
    return [
        forward if (forward := argument.replace("\\", "/")) != argument and os.path.isfile(forward) else argument
        for argument in arguments
    ]
