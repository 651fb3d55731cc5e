"""The search with one step fixed: finding a target's `keep_nodes`, and writing the list into the manifest."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.engine.build import Build
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.keep_place import KeepPlace, keep_place, target_name
from pipeline.engine.searching import Searching, Slot, bring_up_to_date, emit_of, gate_of, no_gate, steps_of
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.graph.quantization.precision import NARROWING_STEPS
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io.reader import read_skeleton
from pipeline.search.contest import Contest
from pipeline.search.kept_layers.search import Ending, Search
from pipeline.search.recipes import KEY, Recipe
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_pairs


@dataclass(frozen=True)
class TuneRequest:
    target: str
    step: str | None
    """Its name or its number, where several narrow the target."""
    seconds: float
    samples: int
    reset: bool
    dry_run: bool


@dataclass
class Tuning:
    target: str
    step: str
    metric: str
    contest: Contest
    search: Search
    ending: Ending
    names: list[str]
    is_new: bool
    """Whether the list passes, and is not the one that the step had."""
    score: float
    """On all the samples, if it passes."""
    warnings: list[str]
    written: list[str] = field(default_factory=list)
    """Where it was written, in words."""


def tune(build: Build, request: TuneRequest, say: Callable[[str], None]) -> Tuning:
    deadline = time.monotonic() + request.seconds
    check = _check_job(build.zoo, request.target)
    emit = emit_of(build.zoo, check)
    if not (accuracy := gate_of(emit, check)):
        raise no_gate(emit)
    tuned = _tuned_step(check, request.step)
    place = None if request.dry_run else keep_place(build.zoo, check, tuned)
    at, present = check.steps.index(tuned), list(tuned.step.parameters[KEY])
    recipe = Recipe(tuned.step.use, (tuned.step,)).with_parameters(**{KEY: [] if request.reset else present})
    others = [each for each in emit.checks if each is not check and not check.target.accuracy]
    slots = [Slot(check, at, at + 1), *(Slot(each, len(steps_of(each)), len(steps_of(each))) for each in others)]

    def check_list(found: Recipe) -> None:
        try:
            searching.check({check: found})
        except BuildError as error:
            error.details.append(f"that is with {toml_pairs({KEY: found.kept})}, which passes the gate")
            raise

    with Searching(build, emit, slots, request.samples) as searching:
        contest = Contest(searching.trials[check], "size", recipe, (), check_list, say, is_fixed=True)
        contest.run(deadline)
    repair = next((each for each in reversed(contest.repairs) if each.search.trials), None)
    if not repair:
        raise KeyboardInterrupt  # nothing else ends it before its first trial
    best, record = repair.search.best, searching.records.get(check, {})
    names = contest.winner.recipe.kept if contest.winner else repair.names(best.kept)
    is_new, score = bool(contest.winner) and names != present, record.get("artifact", best.score)
    ending = "found" if contest.winner and repair.ending == "out of time" else repair.ending
    facts = contest, repair.search, ending, names, is_new, score, searching.warnings
    tuning = Tuning(target_name(check), tuned.step.use, accuracy.metric, *facts)
    if is_new and place:
        _require_in_all(build, place, names)
        tuning.written = place.write(names)
    return tuning


def _check_job(zoo: Zoo, word: str) -> CheckJob:
    checks = {target_name(job): job for job in zoo.jobs.values() if isinstance(job, CheckJob)}
    word = word.strip().removeprefix("build:")
    if word in checks:
        return checks[word]
    meant = [
        name
        for name, job in checks.items()
        if word in (job.model.name, f"{job.model.name}:{job.target.name}", f"{job.model.name}:{job.target.family}")
    ]
    meant = [name for name in meant if any(job.step.use in NARROWING_STEPS for job in checks[name].steps)] or meant
    if len(meant) == 1:
        return checks[meant[0]]
    if meant:
        raise BuildError(f'"{word}" stands for several, and tune takes one', fix=f"name one of {some_quoted(meant)}")
    raise unknown("target", word, checks)


def _tuned_step(check: CheckJob, wanted: str | None) -> StepJob:
    steps = {str(number): job for number, job in enumerate(check.steps, 1) if job.step.use in NARROWING_STEPS}
    if not steps:
        raise BuildError(
            "the target has no step that narrows it", where=check.where, fix=f"add one of {', '.join(NARROWING_STEPS)}"
        )
    chosen = [job for number, job in steps.items() if wanted in (None, number, job.step.use)]
    if len(chosen) != 1:
        raise BuildError(
            "several steps narrow the target" if chosen else f'no step "{wanted}" narrows the target',
            where=check.where,
            fix="give " + " or ".join(f"--step {number} for {job.step.use}" for number, job in steps.items()),
        )
    return chosen[0]


def _require_in_all(build: Build, place: KeepPlace, names: Sequence[str]) -> None:
    """The other targets may have other steps before this one, and so other nodes."""
    for target, job in place.others.items():
        bring_up_to_date(build, build.freshness.dependencies.leading_to(job.previous))
        try:
            choose_nodes(read_skeleton(Path(job.previous.output)), names)
        except BuildError as error:
            raise BuildError(
                f"the list does not suit {target}, which has its {job.step.use} from the same text",
                details=[error.what],
                where=job.where,
                fix=f"give the target a step of its own, with {toml_pairs({KEY: names})}",
            ) from None
