"""Measuring recipes on a target: each is built through `work.variant`, and nothing is measured twice."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from pipeline.checks.model_file import ModelFile, Values
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.data_kinds import DataSet
from pipeline.manifest.model import Accuracy, StepUse
from pipeline.measure.accuracy import fixed_values
from pipeline.measure.generation import BENCHMARKS
from pipeline.measure.timing import Effort
from pipeline.measure.workload import ENCODER_INPUT
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import Array, weights_in
from pipeline.plugins.backends import find_backend
from pipeline.plugins.steps import find_step
from pipeline.search.gate import Mark, Positions
from pipeline.search.kept_layers.layers import narrowed_layers
from pipeline.search.kept_layers.search import Layer, OutOfTime
from pipeline.search.kept_layers.sensitivity import Probes
from pipeline.search.recipes import KEY, Goal, Recipe
from pipeline.steps.quantize.calibration import Measurements, reusing
from pipeline.store.digest import hash_bytes
from pipeline.work.accuracy import benchmark_of, score_parts, score_stage
from pipeline.work.target import TargetSpec
from pipeline.work.timing import measure
from pipeline.work.variant import Evaluation, Level, Variant, build, evaluate, last_model

T = TypeVar("T")
_EFFORT = Effort(least_seconds=0.3, most_seconds=3)
_ANSWER = 16
"""Tokens. A decoder's first reads all of the encoder's result, and may take as long as these."""


@dataclass(frozen=True)
class Speed:
    time: float
    """As a share of the source's, which was taken in turns with it. In milliseconds, if the source does not run."""
    noise: float
    latency_ms: float
    speedup: float | None
    inputs: str = ""
    """What was fed, in words."""


@dataclass
class Memory:
    """What was measured, as JSON, so that it can serve the next search too."""

    records: dict[str, Any] = field(default_factory=dict)
    deadline: float = float("inf")
    """By `time.monotonic`. After it, only what is known can be had."""

    def recall(self, question: object, work_out: Callable[[], T]) -> T:
        key = hash_bytes(repr(question).encode())[:24]
        if key not in self.records:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            self.records[key] = work_out()
        answer: T = self.records[key]
        return answer


class Trials:
    """The recipes of a model, or of one of its parts."""

    def __init__(
        self,
        target: TargetSpec,
        earlier: Sequence[StepUse],
        later: Sequence[StepUse],
        accuracy: Accuracy,
        memory: Memory,
        probes: int,
    ) -> None:
        """`target` stands in a workspace of its own, after the steps `earlier`. A recipe goes between them and `later`.

        Sensitivity is measured on `probes` feeds.
        """
        assert target.workspace
        self.target, self.accuracy, self.memory = replace(target, verify=False), accuracy, memory
        self.others: list[Trials] = []
        """The other parts, if the gate runs them all together."""
        self.settled = Recipe("")
        """What this part is while another is tried."""
        self._workspace, self._earlier, self._later, self._probe_count = target.workspace, earlier, later, probes
        self._precision = find_backend(target.artifact.backend, target.artifact.plugin).precision
        self._calibrations: dict[str, Measurements] = defaultdict(Measurements)
        self._probes: dict[str, Probes] = {}
        self._files = contextlib.ExitStack()
        self._staged: tuple[tuple[StepUse, ...], TargetSpec, Evaluation] | None = None

    def close(self) -> None:
        self._staged = None
        self._files.close()

    @cached_property
    def model(self) -> onnx.ModelProto:
        return read_skeleton(Path(self.target.artifact.skeleton))

    @cached_property
    def feed_count(self) -> int:
        return self.memory.recall((self._identity(Recipe("")), "feeds"), self._count_feeds)

    @cached_property
    def _encoded(self) -> Array | None:
        """What a decoder gets of its encoder for a real sample. A guess would be far shorter."""
        follows_encoder = any(value.name == ENCODER_INPUT for value in self.model.graph.input)
        feed = self._typical_feed(self.target) if follows_encoder else None
        return feed[ENCODER_INPUT] if feed else None

    def size(self, recipe: Recipe) -> tuple[int, bool]:
        """Its bytes, and whether it changes the model. Raises if a step fails or the backend refuses it."""

        def work_out() -> tuple[int, bool]:
            return self._stage(recipe)[1].size, self._changes(recipe)

        size, changes = self.memory.recall((self._identity(recipe), "size"), work_out)
        return size, changes

    def speed(self, recipe: Recipe, attempt: int = 0) -> Speed | str:
        """Or why it cannot be timed. Each `attempt` is a timing of its own."""

        def work_out() -> dict[str, Any] | str:
            built, evaluation = self._stage(recipe)
            later_tokens = 0 if self._encoded is None else _ANSWER
            effort = replace(_EFFORT, by_cpu=built.budget.threads == 1, later_tokens=later_tokens)
            found = measure([built], evaluation.size, effort, encoded=self._encoded)
            if found.latency_ms is None:
                return found.note
            cost = 1 / found.speedup if found.speedup else found.latency_ms
            noise = found.speedup_noise if found.speedup else found.latency_noise
            return asdict(Speed(cost, noise, found.latency_ms, found.speedup, found.inputs))

        known = self.memory.recall((self._identity(recipe), "speed", self.target.budget.threads, attempt), work_out)
        return known if isinstance(known, str) else Speed(**known)

    def mark(self, recipe: Recipe, positions: Positions) -> Mark:
        def work_out() -> dict[str, Any]:
            try:
                return asdict(self._score(recipe, positions))
            except BuildError:  # a few samples may lack what the metric needs, such as a word or a box
                if len(positions) == self.feed_count:
                    raise
                return asdict(self._score(recipe, None))

        others = [other._identity(other.settled) for other in self.others]
        return Mark(**self.memory.recall((self._identity(recipe), others, positions), work_out))

    def layers(self, recipe: Recipe, goal: Goal) -> list[Layer]:
        """Those that it narrows, each with what narrowing it saves."""

        def work_out() -> list[dict[str, Any]]:
            step, prepared = recipe.steps[-1], build(self.target, Variant(recipe.steps[:-1]))
            path = Path(prepared.artifact.skeleton)
            feed = self._typical_feed(prepared) if goal == "speed" else None
            with weights_in(self._workspace.folder):
                return list(map(asdict, narrowed_layers(path, step.use, step.parameters, feed)))

        return [Layer(**each) for each in self.memory.recall((self._identity(recipe), "layers", goal), work_out)]

    def sensitivity(self, recipe: Recipe, kept: Sequence[str], all_names: Sequence[str], positions: Positions) -> float:
        """The error that it causes if it keeps `kept`, on those feeds of `positions` that it harms most."""
        step = recipe.steps[-1]
        if step.use in self._precision.converter:  # the graph would stay as it is, and show nothing
            recipe = recipe.with_parameters(backend="onnxruntime")
        subject = self._identity(recipe), positions, self._probe_count, self.accuracy.output

        def work_out() -> float | str:
            if repr(subject) not in self._probes:
                self._probes[repr(subject)] = self._find_probes(recipe, all_names, positions)
            with self._built(_keeping(recipe, kept)) as (built, narrows):
                return str(self._probes[repr(subject)].error_of(built) if narrows else 0)  # JSON has no infinity

        return float(self.memory.recall((subject, "sensitivity", list(kept)), work_out))

    def common_shapes(self) -> dict[str, list[int]]:
        """The free inputs' shapes, if all the samples have the same."""
        feeds = self._feeds(self.target, tuple(range(self.feed_count)))
        shapes = {tuple((name, np.shape(value)) for name, value in feed.items()) for feed in feeds}
        declared = {value.name: shape_of(value) for value in fed_inputs(self.model.graph)}
        found = dict(shapes.pop()) if len(shapes) == 1 and self.accuracy.metric not in BENCHMARKS else {}
        return {name: list(shape) for name, shape in found.items() if declared.get(name) not in (None, list(shape))}

    def _identity(self, recipe: Recipe) -> str:
        steps = [*self._earlier, *recipe.steps, *self._later]
        described = [(step.use, sorted(_plain(step).items())) for step in steps]
        return repr((self.target.artifact.part, described))

    def _count_feeds(self) -> int:
        parts = [build(each.target, Variant(tuple(map(each._optional, each._later)))) for each in (self, *self.others)]
        if not self.others:
            return benchmark_of(replace(parts[0], accuracy=self.accuracy)).feed_count
        return BENCHMARKS[self.accuracy.metric]({p.artifact.part: p.chain for p in parts}, self.accuracy).feed_count

    def _score(self, recipe: Recipe, positions: Positions | None) -> Mark:
        accuracy, (built, evaluation) = replace(self.accuracy, subset=positions), self._stage(recipe)
        if self.others:
            parts = [built, *(other._stage(other.settled)[0] for other in self.others)]
            score = score_parts(sorted(parts, key=lambda part: part.artifact.part), accuracy)
        else:
            score = score_stage(replace(built, accuracy=accuracy), evaluation.model)
        return Mark(score.artifact, score.source, score.samples, bool(score.overflow), score.labelled)

    def _stage(self, recipe: Recipe) -> tuple[TargetSpec, Evaluation]:
        """Its files stay until another recipe is staged."""
        if self._staged is None or self._staged[0] != recipe.steps:
            self.close()
            variant = self._files.enter_context(self._variant(recipe))
            evaluation = evaluate(self.target, variant, through=Level.RUNTIME)
            if evaluation.error:
                raise evaluation.error
            self._staged = recipe.steps, build(self.target, variant), evaluation
        return self._staged[1:]

    @contextlib.contextmanager
    def _variant(self, recipe: Recipe) -> Iterator[Variant]:
        """The recipe with the later steps. What its last step and they write is deleted afterwards."""
        prepared = last_model(build(self.target, Variant(recipe.steps[:-1])))
        calibration = recipe.steps[-1].parameters.get("calibration") if recipe.steps else None
        measurements = self._calibrations[repr((prepared.result["sha256"], calibration))]
        with self._workspace.discarding():
            with reusing(measurements):
                changes = self._changes(recipe)
            # A later step may be there only for what the narrowing one writes.
            yield Variant((*recipe.steps, *(self._later if changes else map(self._optional, self._later))))

    @contextlib.contextmanager
    def _built(self, recipe: Recipe) -> Iterator[tuple[TargetSpec, bool]]:
        with self._variant(recipe) as variant:
            yield build(self.target, variant), self._changes(recipe)

    def _changes(self, recipe: Recipe) -> bool:
        """Whether its narrowing step does; or if it has none, any of its steps."""
        count = len(recipe.steps)
        ends = [count] if recipe.narrowing else range(1, count + 1)
        return any(last_model(build(self.target, Variant(recipe.steps[:end]))).result["changed"] for end in ends)

    def _optional(self, step: StepUse) -> StepUse:
        if step.use == "command" or not find_step(step.use, self.target.plugin_steps.get(step.use, "")).must_match:
            return step
        return replace(step, parameters={**step.parameters, "optional": True})

    def _find_probes(self, recipe: Recipe, all_names: Sequence[str], positions: Positions) -> Probes:
        with self._built(_keeping(recipe, all_names)) as (full, _), self._built(recipe) as (narrow, _):
            return Probes.find(full, narrow, self._feeds(narrow, positions), self._probe_count, self.accuracy)

    def _feeds(self, built: TargetSpec, positions: Positions) -> Iterator[Values]:
        if not self.others:
            return benchmark_of(replace(built, accuracy=replace(self.accuracy, subset=positions))).feeds(len(positions))
        assert isinstance(self.accuracy.inputs, DataSet)
        file = ModelFile(Path(built.artifact.skeleton), "unused")
        data, fixed = replace(self.accuracy.inputs, part=built.artifact.part), fixed_values(built.chain, file)
        stream = read_samples(data, list(file.inputs.values()), fixed=fixed)
        each = len(stream) // self.feed_count  # a decoder has several feeds for a sample
        return (dict(feed) for feed in stream.only([at * each for at in positions]))

    def _typical_feed(self, built: TargetSpec) -> Values | None:
        with contextlib.suppress(BuildError):  # the samples may be for the model after the later steps
            return next(self._feeds(built, (0,)), None)
        return None


def _keeping(recipe: Recipe, names: Sequence[str]) -> Recipe:
    return recipe.with_parameters(**{KEY: list(names), "optional": True})


def _plain(step: StepUse) -> dict[str, Any]:
    """Its parameters, without what makes no difference to a model that it gives."""
    parameters = {name: value for name, value in step.parameters.items() if name != "optional"}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in parameters.items()}
