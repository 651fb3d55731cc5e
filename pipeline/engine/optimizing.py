"""Searching for the steps that make a target fastest or smallest, and writing them into the manifest."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.engine.build import Build
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.searching import Searching, Slot, gate_of, no_gate, steps_of
from pipeline.engine.step_places import StepMaking, slot_of, splices_for
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.graph.quantization.precision import NARROWING_STEPS
from pipeline.manifest.editing import require_unedited, splice_steps, step_text
from pipeline.manifest.places import place
from pipeline.plugins.backends import find_backend
from pipeline.search.contest import Contest
from pipeline.search.gate import Split
from pipeline.search.recipes import UNNARROWED, Goal, Recipe, narrowings, preparation, simplifications
from pipeline.search.trials import Speed, Trials
from pipeline.util.text import some_quoted

_PROBES = 2
_FIRST_SHARE = 0.65
"""Of the time that is left, for a part that others follow. The dearest part is searched first."""


@dataclass(frozen=True)
class OptimizeRequest:
    target: str
    goal: Goal
    seconds: float
    fixed_shapes: bool
    dry_run: bool


@dataclass
class PartResult:
    part: str
    contest: Contest
    entries: list[dict[str, Any]]
    """The winner's steps, as the manifest lists them."""
    accuracy: dict[str, Any] = field(default_factory=dict)
    """The gate's record for it, on all the samples."""

    @property
    def is_new(self) -> bool:
        return bool(self.contest.winner and self.contest.winner.recipe != self.contest.present)


@dataclass
class Optimization:
    target: str
    goal: Goal
    parts: list[PartResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    """Where the steps were written, in words."""

    @property
    def is_found(self) -> bool:
        return all(part.contest.winner for part in self.parts)

    @property
    def is_new(self) -> bool:
        return self.is_found and any(part.is_new for part in self.parts)


def optimize(build: Build, request: OptimizeRequest, say: Callable[[str], None]) -> Optimization:
    deadline = time.monotonic() + request.seconds
    emit = _emit_job(build.zoo, request.target)
    gated = [check for check in emit.checks if gate_of(emit, check)]
    if not gated:
        raise no_gate(emit)
    slots = {check: slot_of(check, emit, may_be_shared=len(gated) == len(emit.checks)) for check in gated}
    if not request.dry_run:
        _require_a_place(emit, list(slots.values()))
    result = Optimization(emit.name.removeprefix("build:"), request.goal, notes=_left_alone(emit, slots))
    with Searching(build, emit, list(slots.values()), _PROBES) as searching:
        run = _Run(searching, emit, slots, request, result, say)
        run.search(deadline)
    result.warnings = searching.warnings
    if result.is_new and not request.dry_run:
        _write(build.zoo, emit, slots, result)
    return result


class _Run:
    """One part after another, each beside the best that was found for those before it."""

    def __init__(
        self,
        searching: Searching,
        emit: EmitJob,
        slots: dict[CheckJob, Slot],
        request: OptimizeRequest,
        result: Optimization,
        say: Callable[[str], None],
    ) -> None:
        self._searching, self._emit, self._slots = searching, emit, slots
        self._request, self._result, self._say = request, result, say
        self._chosen: dict[CheckJob, Recipe] = {}
        self._bytes = 0

    def search(self, deadline: float) -> None:
        order, parts = self._dearest_first(), self._result.parts
        for check in order:
            making, is_last = StepMaking(check), check is order[-1]
            contest = self._contest(check, making, is_last=is_last)
            contest.interrupted = any(part.contest.interrupted for part in parts)
            now = time.monotonic()
            contest.run(deadline if is_last else now + (deadline - now) * _FIRST_SHARE)
            winner = contest.winner
            entries = [making.entry(step) for step in winner.recipe.steps] if winner else []
            parts.append(PartResult(check.model.part, contest, entries))
            if not winner:
                return
            self._chosen[check] = contest.trials.settled = winner.recipe
            self._bytes += winner.size or 0
        for check, part in zip(order, parts, strict=True):
            part.accuracy = self._searching.records[check]

    def _dearest_first(self) -> list[CheckJob]:
        """It also finds out whether this machine can time the target."""
        costs, result = dict.fromkeys(self._slots, 0.0), self._result
        self._say("measuring the target before it is narrowed")
        for check, trials in self._searching.trials.items():
            with contextlib.suppress(BuildError):  # a backend may take only a narrow model
                costs[check] = trials.size(UNNARROWED)[0]
                speed = trials.speed(UNNARROWED)
                if result.goal == "speed" and isinstance(speed, Speed):
                    costs[check] = speed.latency_ms
                elif result.goal == "speed":
                    self._turn_to_size(str(speed))
            artifact = trials.target.artifact
            if result.goal == "speed" and not find_backend(artifact.backend, artifact.plugin).timed:
                self._turn_to_size(f"nothing on this machine runs the files of {artifact.backend}")
        return sorted(costs, key=lambda check: -costs[check])

    def _turn_to_size(self, reason: str) -> None:
        self._result.goal = "size"
        self._result.notes.append(f"time cannot be measured here, so the search was for size: {reason}")

    def _contest(self, check: CheckJob, making: StepMaking, *, is_last: bool) -> Contest:
        trials, slot, goal = self._searching.trials[check], self._slots[check], self._result.goal
        present = steps_of(check)[slot.start : slot.stop]
        shapes = trials.common_shapes() if self._request.fixed_shapes else {}
        if self._request.fixed_shapes and not shapes:
            self._result.notes.append("no shape was fixed: the samples' shapes differ, or the model's are fixed")
        size = self._emit.target.budget.size
        return Contest(
            trials,
            goal,
            Recipe(f"{present[0].use} as it is", present) if present else UNNARROWED,
            _recipes(trials, making, making.calibration(slot, trials.accuracy), goal),
            partial(self._check, check, is_last=is_last),
            (lambda line: self._say(f"{check.model.part}: {line}")) if check.model.part else self._say,
            list(simplifications(making, steps_of(check), shapes)),
            most_bytes=size - self._bytes if size and is_last else math.inf,
        )

    def _check(self, check: CheckJob, recipe: Recipe, *, is_last: bool) -> None:
        """Parts that are still to be searched are left out, unless the gate runs them all."""
        waiting = dict.fromkeys(self._slots, UNNARROWED) if self._emit.gate else {}
        self._searching.check(waiting | self._chosen | {check: recipe}, with_budget=is_last)


def _recipes(trials: Trials, making: StepMaking, samples: object, goal: Goal) -> list[Recipe]:
    count = trials.feed_count
    calibrated = Split.of(count).calibrated
    calibration = {"calibration": samples} | ({"calibration_limit": calibrated} if calibrated < count else {})
    artifact = trials.target.artifact
    precision = find_backend(artifact.backend, artifact.plugin).precision
    has_convolutions = any(node.op_type.startswith("Conv") for node in trials.model.graph.node)
    dynamic = Recipe("", (*preparation(trials.model, making), making("quantize")))
    layers = trials.layers(dynamic, goal) if has_convolutions else []
    return list(narrowings(trials.model, making, precision, goal, layers, calibration))


def _emit_job(zoo: Zoo, word: str) -> EmitJob:
    emits = {job.name.removeprefix("build:"): job for job in zoo.artifacts.values()}
    word = word.strip().removeprefix("build:")
    if word in emits:
        return emits[word]
    meant = [name for name, job in emits.items() if word in (job.model.name, f"{job.model.name}:{job.target.family}")]
    if len(meant) == 1:
        return emits[meant[0]]
    if meant:
        raise BuildError(
            f'"{word}" stands for several, and optimize takes one', fix=f"name one of {some_quoted(meant)}"
        )
    raise unknown("target", word, emits)


def _left_alone(emit: EmitJob, slots: dict[CheckJob, Slot]) -> list[str]:
    notes = [
        f'the part "{check.model.part}" has no gate, so it stays as it is'
        for check in emit.checks
        if check not in slots
    ]
    for slot in slots.values():
        others = [step for step in slot.filled(UNNARROWED) if step.use in NARROWING_STEPS]
        notes += [f"{step.use} stays as you wrote it, in {slot.check.model.as_written(step.where)}" for step in others]
    return list(dict.fromkeys(notes))


def _require_a_place(emit: EmitJob, slots: Sequence[Slot]) -> None:
    """Before the search, so that it is not in vain."""
    fix = "run with --dry-run, and put the steps where you want them"
    if emit.target.family:
        raise BuildError(
            f'the target is one of the matrix "{emit.target.family}", whose steps serve all its targets',
            where=emit.where,
            fix=f"give it a table of its own; or {fix}",
        )
    splice_steps(splices_for(emit, {slot: [{"use": "quantize"}] for slot in slots}), fix, dry=True)


def _write(zoo: Zoo, emit: EmitJob, slots: dict[CheckJob, Slot], result: Optimization) -> None:
    by_part = {slot.check.model.part: slot for slot in slots.values()}
    texts = [f"{part.part or 'it'} [{', '.join(map(step_text, part.entries))}]" for part in result.parts]
    fix = f"run optimize again, which is now quick; or add these steps yourself: {'; '.join(texts)}"
    require_unedited(zoo.manifest, emit.model.name, fix)
    unchanged = [by_part[part.part] for part in result.parts if not part.is_new]
    splices = splices_for(emit, {by_part[part.part]: part.entries for part in result.parts}, unchanged)
    splice_steps(splices, fix)
    result.written = [f"wrote {place(splice.at)}" for splice in splices]
    templates = {splice.written_at[1] for splice in splices if splice.written_at[:1] == ["templates"]}
    result.written += [f'the template "{name}" is unchanged: the model now has its own steps' for name in templates]
