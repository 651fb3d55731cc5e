"""From the manifest's tables to its dataclasses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pipeline.errors import BuildError, require_known, unknown
from pipeline.manifest import schema
from pipeline.manifest.data_binding import bind_data_sets
from pipeline.manifest.data_sets import DataSets, load_data_sets, with_data_sets
from pipeline.manifest.document import Document, checked
from pipeline.manifest.expansion import Origin
from pipeline.manifest.formats import DECODING_METRICS, METRICS, METRICS_ACROSS_PARTS
from pipeline.manifest.model import NO_BUDGET, Accuracy, Budget, Manifest, Model, StepEntry, StepUse, Target, Verify
from pipeline.manifest.names import RESERVED_NAMES, check_names
from pipeline.manifest.places import Keys, place
from pipeline.manifest.sources import ModelSources, command_arguments
from pipeline.manifest.validation import Schema
from pipeline.sources.base import Source
from pipeline.util.units import parse_latency, parse_percentage, parse_size

Table = dict[str, Any]
_BUDGET_UNITS = {"size": parse_size, "memory": parse_size, "latency": parse_latency}


class HasOptions(Protocol):
    @property
    def options(self) -> Schema: ...


@dataclass(frozen=True)
class Vocabulary:
    """The schemas of what a manifest may use."""

    steps: Mapping[str, Schema]
    backends: Mapping[str, HasOptions]
    data: DataSets = field(default_factory=dict)
    """The manifest's own data sets, which `load_manifest` fills in."""
    parameters: dict[tuple[str, str], Table] = field(default_factory=dict)
    """The checked parameters of each step so far, by its text and backend. A large zoo repeats the same few steps."""


def step_names(document: Table) -> set[str]:
    """Every step that the manifest uses."""
    return {step_parts(entry)[0] for owner in _step_owners(document) for entry in owner.get("steps", ())}


def local_paths(document: Table) -> Iterator[str]:
    """The files that its sources seem to name."""
    sources = (model.get("source", {}) for model in document.get("models", {}).values())
    return (source["path"] for source in sources if isinstance(source.get("path"), str))


def load_manifest(document: Document, vocabulary: Vocabulary) -> Manifest:
    zoo, models = document.get("zoo", {}), document.get("models", {})
    check_names("model", models, place(["models"]), RESERVED_NAMES)
    vocabulary = replace(vocabulary, data=load_data_sets(document), parameters={})
    with document.tracing():
        loaded = tuple(_model(name, table, document.origins.get(name), vocabulary) for name, table in models.items())
    if vocabulary.data:
        loaded = tuple(map(bind_data_sets, loaded))
    return Manifest(
        default=tuple(zoo["default"]) if "default" in zoo else None,
        plugins=tuple(zoo.get("plugins", ())),
        require_verified=zoo.get("require_verified", False),
        cache=zoo.get("cache", ""),
        models=loaded,
        text=document.text,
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


def _step_owners(document: Table) -> Iterator[Table]:
    for model in document.get("models", {}).values():
        for owner in (model, *model.get("targets", {}).values()):
            yield owner
            yield from owner.get("parts", {}).values()


def _model(name: str, table: Table, origin: Origin | None, vocabulary: Vocabulary) -> Model:
    keys = ["models", name]
    tables, parts = table.get("targets") or {"onnx": {}}, table.get("parts", {})
    tags = tuple(dict.fromkeys(table.get("tags", ())))
    families = {target: variant.family for target, variant in origin.variants.items()} if origin else {}
    check_names("target", [*dict.fromkeys(families.values()), *tables], place([*keys, "targets"] if origin else keys))
    check_names("part", parts, place([*keys, "parts"]) if parts else "")
    for tag in tags:
        check_names("tag", [tag], place(keys))
    sources = ModelSources(table, keys)
    of_parts = {part: sources.of_part(entry, [*keys, "parts", part]) for part, entry in parts.items()}
    files = sources.of_files(table, keys)
    targets = []
    for target, entry in tables.items():
        at = [*keys, "targets", target]
        if "parts" in entry:
            require_known("part", entry["parts"], parts, place([*at, "parts"]))
        own_files = files | sources.of_files(entry, at)
        targets.append(_target(target, families.get(target, ""), own_files, [table], [(entry, at)], vocabulary))
    if parts and "source" in table and not sources.has_members:
        fix = "give a part a `member` of it, or remove it"
        raise BuildError("nothing uses the model's source", where=place([*keys, "source"]), fix=fix)
    source = next(iter(of_parts.values())) if parts else sources.of_model()
    declared = tuple(sources.declared.items())
    steps, with_own = _own_steps(targets, [(table, keys)], vocabulary)
    model = Model(name, source, table.get("license", ""), tags, steps, with_own, origin, declared)
    if not parts:
        return model
    return replace(model, parts=tuple(_part(model, *part, table, vocabulary) for part in of_parts.items()))


def _part(model: Model, part: str, source: Source, table: Table, vocabulary: Vocabulary) -> Model:
    """The part as a model of its own, with the model's steps and settings under its own."""
    keys, own, targets = ["models", model.name], table["parts"][part], []
    for target in model.targets:
        entry, at = table.get("targets", {}).get(target.name, {}), [*keys, "targets", target.name]
        layers = [(entry, at), (entry.get("parts", {}).get(part, {}), [*at, "parts", part])]
        targets.append(_target(target.name, target.family, {}, [table, own], layers, vocabulary))
    steps, with_own = _own_steps(targets, [(table, keys), (own, [*keys, "parts", part])], vocabulary)
    return replace(model, source=source, steps=steps, targets=with_own, part=part)


def _own_steps(
    targets: Sequence[Target], owners: Sequence[tuple[Table, Keys]], vocabulary: Vocabulary
) -> tuple[tuple[StepUse, ...], tuple[Target, ...]]:
    """A model's steps and its targets. From the first that follows a backend on, they go to each if those differ."""
    by_backend = {
        backend: tuple(step for owner, keys in owners for step in _steps(owner, keys, vocabulary, backend))
        for backend in dict.fromkeys(target.backend for target in targets)
    }
    steps = by_backend[targets[0].backend]
    settings = [(each.backend, each.options, each.allow) for each in targets]
    if all(each == settings[0] for each in settings):
        return steps, tuple(targets)
    shared = next((at for at, step in enumerate(steps) if backend_parameters(vocabulary.steps[step.use])), len(steps))
    return steps[:shared], tuple(replace(t, steps=by_backend[t.backend][shared:] + t.steps) for t in targets)


def _target(
    name: str,
    family: str,
    files: Mapping[str, Source],
    inherited: Sequence[Table],
    layers: Sequence[tuple[Table, Keys]],
    vocabulary: Vocabulary,
) -> Target:
    """`layers` has the target's table, and then what it adds for a part. `inherited` has the model's and the part's."""
    table, keys = layers[0]
    backend = table.get("backend", family or name).lower()
    if backend not in vocabulary.backends:
        error = unknown("backend", table.get("backend", family or name), vocabulary.backends, place(keys))
        if "backend" not in table:
            error.details.append('a target without `backend = "..."` uses the backend of its own name')
        raise error
    owners = [*inherited, *(layer for layer, _ in layers)]
    options = {key: value for layer, _ in layers for key, value in layer.get("options", {}).items()}
    options_at = next((at for layer, at in reversed(layers) if "options" in layer), keys)
    accuracy, is_part = _overlaid(owners, "accuracy", False), len(layers) > 1
    whole = _overlaid([inherited[0], table], "accuracy", False) or {}
    is_across_parts = "parts" in inherited[0] and whole.get("metric") in METRICS_ACROSS_PARTS
    if is_part and is_across_parts:
        accuracy = _overlaid([inherited[1], layers[1][0]], "accuracy", False)
    elif "parts" in inherited[0] and not is_part and not is_across_parts:
        accuracy = None  # it is each part's, and they may complete it
    return Target(
        name=name,
        backend=backend,
        steps=tuple(step for layer, at in layers for step in _steps(layer, at, vocabulary, backend)),
        verify=_verify(_overlaid(owners, "verify", True), keys, vocabulary.data),
        allow=tuple(each for layer, _ in layers for each in layer.get("allow", ())),
        external_data=table.get("external_data"),
        options=_values(options, vocabulary.backends[backend].options, [*options_at, "options"], vocabulary.data),
        accuracy=_accuracy(accuracy, keys, vocabulary.data),
        gated_across_parts=is_part and is_across_parts and not whole.keys().isdisjoint(["min", "max", "max_drop"]),
        budget=_budget(_overlaid(owners, "budget", False), keys),
        family=family,
        files=files,
    )


def _overlaid(owners: Sequence[Table], key: str, default: bool) -> Table | None:
    """The tables under `key`, of which a later one's keys win. None if the last word is `false`."""
    values = [default, *(owner[key] for owner in owners if key in owner)]
    if values[-1] is False:
        return None
    return {name: value for each in values if isinstance(each, dict) for name, value in each.items()}


def _values(given: Table, expected: Schema, keys: Keys, data: DataSets) -> Table:
    values: Table = with_data_sets(checked(given, expected, keys), expected, data, keys)
    return values


def _accuracy(settings: Table | None, keys: Keys, data: DataSets) -> Accuracy | None:
    if settings is None:
        return None
    complete = {**schema.ACCURACY, "required": ["inputs", "metric"]}
    values = _values(settings, complete, [*keys, "accuracy"], data)
    for key in ("min", "max", "score_threshold"):
        if not math.isfinite(values.get(key, 0)):
            raise BuildError(
                f"{values[key]} is out of range", where=place([*keys, "accuracy", key]), fix="give a finite number"
            )
    if isinstance(drop := values.get("max_drop"), str):
        try:
            values |= {"max_drop": parse_percentage(drop, "max_drop"), "is_drop_relative": True}
        except BuildError as error:
            raise error.at(place([*keys, "accuracy", "max_drop"])) from None
    metric = values["metric"]
    better, wrong, right = ("lower", "min", "max") if metric in DECODING_METRICS else ("higher", "max", "min")
    if metric in METRICS and wrong in values:
        raise BuildError(
            f"in {metric} {better} is better, so {wrong} stops no bad model",
            where=place([*keys, "accuracy", wrong]),
            fix=f"write {right} in its place",
        )
    if metric in METRICS and metric != "perplexity":
        for key in ("min", "max", "max_drop"):
            if values.get(key, 0) > 1:
                raise BuildError(
                    f"{key} is {values[key]:g}, and {metric} is {'a share' if metric == 'wer' else 'never above 1'}",
                    where=place([*keys, "accuracy", key]),
                    fix=f"write a share, not a percentage: {key} = {values[key] / 100:g}",
                )
    return Accuracy(**values)


def _budget(settings: Table | None, keys: Keys) -> Budget:
    if not settings:
        return NO_BUDGET
    values = dict(settings)
    for key in settings:
        try:
            if key in _BUDGET_UNITS:
                values[key] = _BUDGET_UNITS[key](str(settings[key]), key)
            if not 0 < values[key] < math.inf:
                raise BuildError(f"{key} is {settings[key]}", fix="give a finite amount above 0")
            if key == "threads" and values[key] > schema.MAX_THREADS:
                raise BuildError(f"threads is {values[key]}", fix=f"give at most {schema.MAX_THREADS}")
        except BuildError as error:
            raise error.at(place([*keys, "budget", key])) from None
    return Budget(**values)


def _verify(settings: Table | None, keys: Keys, data: DataSets) -> Verify | None:
    if settings is None:
        return None
    for name, (low, high) in settings.get("ranges", {}).items():
        if not -math.inf < low <= high < math.inf:
            raise BuildError(
                f'the range [{low}, {high}] of "{name}" holds no values to choose from',
                where=place([*keys, "verify", "ranges"]),
                fix="give two finite numbers, the lower first",
            )
    return Verify(**with_data_sets(settings, schema.VERIFY_TABLE, data, [*keys, "verify", "inputs"]))


def _steps(owner: Table, keys: Keys, vocabulary: Vocabulary, backend: str) -> tuple[StepUse, ...]:
    """`backend` is the target's."""
    entries = enumerate(owner.get("steps", ()))
    return tuple(_step(entry, [*keys, "steps", at], vocabulary, backend) for at, entry in entries)


def _step(entry: str | Table, keys: Keys, vocabulary: Vocabulary, backend: str) -> StepUse:
    use, given = step_parts(entry)
    if not use:
        raise BuildError("the step has no name", where=place(keys), fix='add use = "<the step\'s name>"')
    if use not in vocabulary.steps:
        raise unknown("step", use, vocabulary.steps, place(keys))
    if (same := (repr(entry), backend)) not in vocabulary.parameters:
        vocabulary.parameters[same] = _parameters(use, given, keys, vocabulary, backend)
    return StepUse(use, vocabulary.parameters[same], keys)


def _parameters(use: str, given: Table, keys: Keys, vocabulary: Vocabulary, backend: str) -> Table:
    given = with_backend(given, vocabulary.steps[use], backend)
    parameters = _values(given, schema.of_parameters(use, vocabulary.steps[use]), keys, vocabulary.data)
    for name in backend_parameters(vocabulary.steps[use]):
        if name in parameters and parameters[name] not in vocabulary.backends:
            raise unknown("backend", parameters[name], vocabulary.backends, place([*keys, name]))
    if use == "command":
        parameters["run"] = command_arguments(parameters["run"], [*keys, "run"])
    return parameters
