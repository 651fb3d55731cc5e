"""What a search needs of a zoo: a copy of the target to work on, what is known already, and a build's verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pipeline.engine.build import Build
from pipeline.engine.freshness import SEARCHES, TASKS
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.check import CheckJob, add_accuracy
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.keys import key_of, part_of
from pipeline.engine.resources import KeyBuilder
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy, Manifest, Model, StepUse
from pipeline.measure.timing import this_machine
from pipeline.search.recipes import PROPOSED_STEPS, Recipe
from pipeline.search.trials import Memory, Trials
from pipeline.work.workspace import Workspace, zoo_workspace

_JUDGING = ("convert", "check", "accuracy", "budget")


@dataclass(frozen=True)
class Slot:
    """The steps of a model or a part that a recipe takes the place of. They may be none."""

    check: CheckJob
    start: int
    stop: int

    def filled(self, recipe: Recipe) -> tuple[StepUse, ...]:
        steps = steps_of(self.check)
        return (*steps[: self.start], *recipe.steps, *steps[self.stop :])


class Searching:
    """A context manager, which stores what was measured however the search ends."""

    def __init__(self, build: Build, emit: EmitJob, slots: Sequence[Slot], probes: int) -> None:
        self._build, self._emit, self._slots = build, emit, {slot.check: slot for slot in slots}
        dependencies = build.freshness.dependencies
        skipped: set[AnyJob | None] = {emit.gate, *(job for each in emit.checks for job in (each, each.convert))}
        skipped.update(job for slot in slots for job in slot.check.steps[slot.start :])
        wanted: list[AnyJob] = [*self._slots, *filter(None, [emit.gate if len(slots) > 1 else None])]
        needed = dict.fromkeys(job for each in wanted for job in dependencies.leading_to(each))
        bring_up_to_date(build, [job for job in needed if job not in skipped])
        self._subject = self._describe()
        subject, records = build.zoo.journal.tables[SEARCHES].get(emit.name, ("", {}))
        self.memory = Memory(dict(records) if subject == self._subject else {})
        folder, self.trials = zoo_workspace().folder, dict[CheckJob, Trials]()
        for number, slot in enumerate(slots):
            (folder / str(number)).mkdir()
            self.trials[slot.check] = self._trials(slot, Workspace(folder / str(number)), probes)
        for check, trials in self.trials.items():
            trials.others = [each for each in self.trials.values() if each is not trials and not check.target.accuracy]
        self.records: dict[CheckJob, dict[str, Any]] = {}
        """What the gate of each gave in the last check that passed."""
        self.warnings: list[str] = []
        """Those of that check."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self._build.zoo.journal.put(SEARCHES, self._emit.name, [self._subject, self.memory.records])
        for trials in self.trials.values():
            trials.close()
        if isinstance(failure, BuildError):
            failure.at(next(iter(self._slots)).where)

    def check(self, recipes: Mapping[CheckJob, Recipe], *, with_budget: bool = False) -> None:
        """Run the jobs that a build would, if the manifest had these recipes. So that build finds their results."""
        zoo, emit = self._build.zoo, self._emit
        steps = {check.model.part: self._slots[check].filled(recipe) for check, recipe in recipes.items()}
        manifest = _with_steps(zoo.manifest, emit.model.name, emit.target.name, steps)
        build = Build(Zoo(zoo.journal, zoo.workers, manifest), self._build.cache)
        judges = {check: check.name if check.target.accuracy or not emit.gate else emit.gate.name for check in recipes}
        names = [*(check.name for check in recipes), *judges.values()]
        names += [emit.budget.name] if emit.budget and with_budget else []
        leading_to = build.freshness.dependencies.leading_to
        jobs = list(dict.fromkeys(job for name in names for job in leading_to(build.zoo.jobs[name])))
        # What the manifest's own target last did is none of this search's business.
        last = {job.name: zoo.journal.tables[TASKS].get(job.name) for job in jobs if job.kind in _JUDGING}
        try:
            bring_up_to_date(build, jobs)
        finally:
            for name, record in last.items():
                zoo.journal.put(TASKS, name, record)
        self.records = {check: build.freshness.results[name].get("accuracy", {}) for check, name in judges.items()}
        judging = (job for job in jobs if job.kind in _JUDGING)
        self.warnings = [warning for job in judging for warning in job.warnings(build.freshness.results[job.name])]

    def _trials(self, slot: Slot, workspace: Workspace, probes: int) -> Trials:
        check, steps = slot.check, steps_of(slot.check)
        target = replace(check, steps=check.steps[: slot.start], convert=None).spec(self._build.freshness.context)
        files = {step.use: self._build.zoo.steps[step.use].plugin for step in steps}
        copy = replace(target, plugin_steps=files).copied_to(workspace)
        accuracy = gate_of(self._emit, check)
        assert accuracy
        return Trials(copy, steps[: slot.start], steps[slot.stop :], accuracy, self.memory, probes)

    def _describe(self) -> str:
        """All that decides a measurement, but for the steps that a search may propose. The gate's bounds do not."""
        zoo, context = self._build.zoo, self._build.freshness.context
        key = KeyBuilder(resources=zoo)
        key.parts["the machine"] = this_machine()
        key.add(zoo.code.of_own(("search",)))
        for use in PROPOSED_STEPS:
            key.add(zoo.code.of_built_in(use))
        for check in self._slots:
            accuracy, own = gate_of(self._emit, check), KeyBuilder(resources=zoo)
            assert accuracy
            bare = replace(check, target=replace(check.target, accuracy=None), steps=())
            bare.add_declared(own)
            add_accuracy(own, replace(accuracy, min=None, max=None, max_drop=None, is_drop_relative=False))
            own.parts |= zoo.code.versions(check.backend(zoo).runtime_libraries)
            own.parts["the source"] = context.result_of(check.fetch)["sha256"]
            for job in check.steps:
                _add_step(own, job)
            key.parts[f"part {check.model.part}"] = key_of(own.parts)
        return key_of(key.parts)


def _add_step(key: KeyBuilder, job: StepJob) -> None:
    if job.step.use not in PROPOSED_STEPS:
        key.parts[f"step {part_of([job.step.use, job.step.parameters])}"] = key_of(
            job.declared_inputs(key.resources).parts
        )
    elif calibration := job.step.parameters.get("calibration"):
        key.track(calibration)


def _with_steps(manifest: Manifest, name: str, target: str, steps: Mapping[str, Sequence[StepUse]]) -> Manifest:
    """`steps` has all those of a part, the model's own first."""

    def changed(model: Model) -> Model:
        if model.parts:
            return replace(model, parts=tuple(map(changed, model.parts)))
        if model.part not in steps:
            return model
        shared, own = tuple(steps[model.part][: len(model.steps)]), tuple(steps[model.part][len(model.steps) :])
        targets = tuple(replace(each, steps=own) if each.name == target else each for each in model.targets)
        return replace(model, steps=shared, targets=targets)

    return replace(manifest, models=tuple(changed(each) if each.name == name else each for each in manifest.models))


def steps_of(check: CheckJob) -> tuple[StepUse, ...]:
    return (*check.model.steps, *check.target.steps)


def emit_of(zoo: Zoo, check: CheckJob) -> EmitJob:
    return next(job for job in zoo.artifacts.values() if check in job.checks)


def gate_of(emit: EmitJob, check: CheckJob) -> Accuracy | None:
    """A part's own gate, or else the one across all parts."""
    accuracy = check.target.accuracy or (emit.gate and emit.gate.accuracy)
    return accuracy if accuracy and accuracy.is_gate else None


def no_gate(emit: EmitJob) -> BuildError:
    return BuildError(
        "the target has no accuracy gate, so nothing would tell a good result from a ruined one",
        details=["`zoomake add OWNER/NAME --data PATH` writes a data set and a gate that suits the model"],
        where=emit.where,
        fix='give it one, such as accuracy = { inputs = "data:NAME", metric = "cosine", min = 0.99 }',
    )


def bring_up_to_date(build: Build, jobs: Sequence[AnyJob]) -> None:
    for job in jobs:
        if build.assess(job) and (error := build.perform(job).error):
            raise error
