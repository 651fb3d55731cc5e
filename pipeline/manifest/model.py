"""What a manifest declares. Paths are as the user wrote them, with forward slashes, relative to the manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.manifest.data_kinds import DataSet
from pipeline.manifest.expansion import Origin
from pipeline.manifest.formats import DECODING_METRICS
from pipeline.manifest.places import Keys, Place, place
from pipeline.sources.base import Source

StepEntry = str | Mapping[str, Any]
"""A step as a manifest lists it."""


@dataclass(frozen=True, slots=True)
class Accuracy:
    """What to measure on real data, and the least that the artifact must score."""

    inputs: str | DataSet
    metric: str
    """A built-in metric's name, or a function of the user's as "file.py:name"."""
    output: str = ""
    min: float | None = None
    max: float | None = None
    max_drop: float | None = None
    is_drop_relative: bool = False
    """Whether `max_drop` is a share of the source's score."""
    class_axis: int | None = None
    boxes: str = ""
    scores: str = ""
    classes: str = ""
    score_threshold: float | None = None
    subset: tuple[int, ...] | None = None
    """The positions of the only feeds to score. A search sets it, and no manifest can."""

    @property
    def metric_file(self) -> str:
        """The file of the user's own metric, if it is one."""
        return self.metric.rpartition(":")[0]

    def allowed_drop(self, source: float) -> float | None:
        """`max_drop` in the metric's own units, for a source with that score."""
        return self.max_drop * abs(source) if self.max_drop and self.is_drop_relative else self.max_drop

    @property
    def is_gate(self) -> bool:
        """With no bound, the accuracy is only recorded."""
        return any(bound is not None for bound in (self.min, self.max, self.max_drop))

    @property
    def lower_is_better(self) -> bool:
        """A user's metric says so by its bounds."""
        return self.max is not None and self.min is None if self.metric_file else self.metric in DECODING_METRICS


@dataclass(frozen=True, slots=True)
class Verify:
    """How to run the checks. Every name is one of the source's inputs or symbolic axes."""

    shapes: Mapping[str, list[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    ranges: Mapping[str, list[float]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    inputs: str | DataSet = ""
    rtol: float | None = None
    atol: float | None = None
    sizes: Sequence[Mapping[str, int | list[int]]] = ()
    """More sizes to run the artifact at, each a table of its inputs' shapes or its axes' sizes."""

    @property
    def steers_guesses(self) -> bool:
        return bool(self.shapes or self.dims or self.ranges or self.values)


@dataclass(frozen=True, slots=True)
class Budget:
    """What an artifact may cost, in bytes and seconds."""

    size: float | None = None
    latency: float | None = None
    speedup: float | None = None
    memory: float | None = None
    threads: int | None = None

    @property
    def needs_timing(self) -> bool:
        return (self.latency, self.speedup, self.memory) != (None, None, None)

    @property
    def has_bounds(self) -> bool:
        return self.size is not None or self.needs_timing


NO_BUDGET = Budget()


@dataclass(frozen=True, slots=True)
class StepUse:
    use: str
    parameters: Mapping[str, Any]
    """Checked against the step's schema, with its defaults filled in."""
    keys: Keys = ()
    """Those that lead to it in the manifest."""

    @property
    def where(self) -> Place:
        return place(self.keys)


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    backend: str
    steps: tuple[StepUse, ...]
    """Those that follow the model's own."""
    verify: Verify | None
    """The model's settings overlaid with the target's, or None for `verify = false`."""
    allow: tuple[str, ...]
    external_data: bool | None
    options: Mapping[str, Any]
    family: str = ""
    """The target with a matrix that became this one, if any."""
    accuracy: Accuracy | None = None
    """The model's keys overlaid with the target's. Of a model with parts, only a gate across all of them."""
    gated_across_parts: bool = False
    """Whether this is a part's target, and the whole artifact has a gate."""
    files: Mapping[str, Source] = field(default_factory=dict)
    """The side files, the model's and the target's, by their names in the artifact."""
    budget: Budget = NO_BUDGET
    """The model's keys overlaid with the target's. It bounds the whole artifact, also where that has parts."""


@dataclass(frozen=True, slots=True)
class Model:
    """A model, or one part of a model. A part has the model's name, and targets of the same names."""

    name: str
    source: Source
    """Of a model with parts, the first part's."""
    license: str
    tags: tuple[str, ...]
    steps: tuple[StepUse, ...]
    targets: tuple[Target, ...]
    origin: Origin | None = None
    """How it was put together, if it has a template or a matrix."""
    declared_sources: tuple[tuple[Place, Source], ...] = ()
    """Every `source` table of the model, its parts and its side files."""
    parts: tuple["Model", ...] = ()
    part: str = ""
    """Its own name, if this is a part."""
    placed_files: tuple[tuple[str, Source], ...] = ()
    """The fetched side files that its data sets read, each with its path in `build/`."""

    @property
    def full_name(self) -> str:
        """As it stands in the names of tasks and in `build/`."""
        return f"{self.name}/{self.part}" if self.part else self.name

    def where(self, *keys: str) -> str:
        """The place of a value in this model's table."""
        return self.as_written(place(["models", self.name, *keys]))

    def as_written(self, where: Place) -> str:
        """A place in this model, as the user wrote it."""
        return place(*self.origin.trace(where.keys)) if self.origin else where


@dataclass(frozen=True, slots=True)
class Manifest:
    default: tuple[str, ...] | None
    plugins: tuple[str, ...]
    require_verified: bool
    cache: str
    models: tuple[Model, ...]
    text: str
    """The file as it was read."""
