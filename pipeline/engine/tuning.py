"""Searching a zoo's target for its `keep_nodes`, and writing the list into the manifest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.engine.build import Build
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.keep_place import KeepPlace, keep_place, target_name
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.model import Accuracy
from pipeline.onnx_io.reader import read_skeleton
from pipeline.search.kept_layers.layers import TUNABLE
from pipeline.search.kept_layers.scoring import KEY, VariantScorer
from pipeline.search.kept_layers.search import Candidate, Ending, Search
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_pairs
from pipeline.work.target import TargetSpec
from pipeline.work.workspace import zoo_workspace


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
    search: Search
    ending: Ending
    names: list[str]
    is_new: bool
    """Whether the list passes, and is not the one that the step had."""
    warnings: list[str]
    written: list[str] = field(default_factory=list)
    """Where it was written, in words."""


def tune(build: Build, request: TuneRequest, on_score: Callable[[Candidate, int], None]) -> Tuning:
    check = _check_job(build.zoo, request.target)
    accuracy, tuned = _gate(check), _tuned_step(check, request.step)
    place = None if request.dry_run else keep_place(build.zoo, check, tuned)
    present = list(tuned.step.parameters[KEY])
    needed = build.freshness.dependencies.leading_to(check)
    _bring_up_to_date(build, [job for job in needed if job not in (check, check.convert)])
    at = check.steps.index(tuned)
    target, steps = _before_step(build, check, at), [job.step for job in check.steps[at:]]
    try:
        scorer = VariantScorer(target, steps, [] if request.reset else present, request.samples, on_score)
        search = Search(scorer.layers, scorer, request.seconds)
        ending = search.run()
        names, passed = scorer.names(search.best.kept), search.best.passed
        warnings = _confirm(scorer, search.best) if passed else []
    except BuildError as error:
        raise error.at(check.where) from None
    is_new = passed and names != present
    tuning = Tuning(target_name(check), tuned.step.use, accuracy.metric, search, ending, names, is_new, warnings)
    if is_new and place:
        _require_in_all(build, place, names)
        tuning.written = place.write(names)
    return tuning


def _before_step(build: Build, check: CheckJob, at: int) -> TargetSpec:
    """A copy of the target, with only the steps before that position."""
    target = replace(check, steps=check.steps[:at], convert=None).spec(build.freshness.context)
    files = {job.step.use: build.zoo.steps[job.step.use].plugin for job in check.steps}
    copy = replace(target, plugin_steps=files).copied_to(zoo_workspace())
    return replace(copy, chain=replace(copy.chain, evidence=target.chain.evidence))  # it must outlast the workspace


def _confirm(scorer: VariantScorer, best: Candidate) -> list[str]:
    """Raise if a build would refuse the list. Returns the gate's warnings."""
    evaluation = scorer.confirm(best.kept)
    if error := evaluation.error:
        error.details.append(f"that is with {toml_pairs({KEY: scorer.names(best.kept)})}, which passes the gate")
        raise error
    return [evaluation.score.warning] if evaluation.score and evaluation.score.warning else []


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
    meant = [name for name in meant if any(job.step.use in TUNABLE for job in checks[name].steps)] or meant
    if len(meant) == 1:
        return checks[meant[0]]
    if meant:
        raise BuildError(f'"{word}" stands for several, and tune takes one', fix=f"name one of {some_quoted(meant)}")
    raise unknown("target", word, checks)


def _gate(check: CheckJob) -> Accuracy:
    accuracy = check.target.accuracy
    if accuracy is None or not accuracy.is_gate:
        raise BuildError(
            "the target has no accuracy gate to pass",
            where=check.where,
            fix='give it one, such as accuracy = { inputs = "data:NAME", metric = "cosine", min = 0.99 }',
        )
    return accuracy


def _tuned_step(check: CheckJob, wanted: str | None) -> StepJob:
    steps = {str(number): job for number, job in enumerate(check.steps, 1) if job.step.use in TUNABLE}
    if not steps:
        raise BuildError(
            "the target has no step that narrows it", where=check.where, fix=f"add one of {', '.join(TUNABLE)}"
        )
    chosen = [job for number, job in steps.items() if wanted in (None, number, job.step.use)]
    if len(chosen) != 1:
        raise BuildError(
            "several steps narrow the target" if chosen else f'no step "{wanted}" narrows the target',
            where=check.where,
            fix="give " + " or ".join(f"--step {number} for {job.step.use}" for number, job in steps.items()),
        )
    return chosen[0]


def _bring_up_to_date(build: Build, jobs: Sequence[AnyJob]) -> None:
    for job in jobs:
        if build.assess(job) and (error := build.perform(job).error):
            raise error


def _require_in_all(build: Build, place: KeepPlace, names: Sequence[str]) -> None:
    """The other targets may have other steps before this one, and so other nodes."""
    for target, job in place.others.items():
        _bring_up_to_date(build, build.freshness.dependencies.leading_to(job.previous))
        try:
            choose_nodes(read_skeleton(Path(job.previous.output)), names)
        except BuildError as error:
            raise BuildError(
                f"the list does not suit {target}, which has its {job.step.use} from the same text",
                details=[error.what],
                where=job.where,
                fix=f"give the target a step of its own, with {toml_pairs({KEY: names})}",
            ) from None
