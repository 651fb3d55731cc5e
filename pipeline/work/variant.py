"""Building and judging one variant of a target. The build's check and every search go through `evaluate`."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.backends import runner
from pipeline.backends.base import LoadResult, TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.narrowing import narrowing_after
from pipeline.checks.cases import Case, Finding
from pipeline.checks.judge import UNVERIFIED
from pipeline.checks.tolerance import Difference
from pipeline.checks.widening import require_narrow
from pipeline.errors import BuildError
from pipeline.manifest.model import StepUse
from pipeline.measure.timing import Effort, Timing
from pipeline.plugins.backends import find_backend
from pipeline.plugins.references import stage_of
from pipeline.plugins.steps import find_step
from pipeline.work.messages import Files, StepSetting
from pipeline.work.stage import target_model_of, write_stage
from pipeline.work.target import TargetSpec

if TYPE_CHECKING:
    from pipeline.checks.equivalence import Equivalence
    from pipeline.checks.judge import Verdict
    from pipeline.measure.score import Score
    from pipeline.work.workspace import StoredModel


@dataclass(frozen=True)
class Variant:
    """What is added to a target. The empty variant is the target as it is."""

    steps: tuple[StepUse, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


class Level(IntEnum):
    """What a variant must pass, in order. A level that the target switches off is passed."""

    NOTHING = 0
    RULES = 1
    RUNTIME = 2
    """Its files are written, checked for equivalence, and run in the backend's runtime."""
    VERDICT = 3
    """It passes the accuracy gate, and may ship if it has no budget."""
    BUDGET = 4
    """It is timed beside its source, with or without a budget, and keeps the budget."""


@dataclass
class Evaluation:
    """A field is None if its check was not reached, or is switched off."""

    model: TargetModel
    rules: Review
    passed: Level = Level.NOTHING
    error: BuildError | None = None
    """What a build of the variant fails with."""
    files: Files | None = None
    """They lie in the target's stage, until the next evaluation."""
    size: int = 0
    equivalence: "Equivalence | None" = None
    loaded: LoadResult | None = None
    score: "Score | None" = None
    verdict: "Verdict | None" = None
    timing: Timing | None = None


def evaluate(target: TargetSpec, variant: Variant, *, through: Level) -> Evaluation:
    """Stops at the first failure, which is part of the result. A step that fails or a mistaken option is raised."""
    built = build(target, variant)
    model = target_model_of(built.artifact)
    evaluation = Evaluation(model, _review_edited(model) if variant.steps else runner.review(model))
    levels = {Level.RULES: _require_rules, Level.RUNTIME: _run, Level.VERDICT: _decide, Level.BUDGET: _time}
    try:
        for level, check in levels.items():
            if level <= through:
                check(built, evaluation)
                evaluation.passed = level
    except BuildError as error:
        evaluation.error = error
    return evaluation


def build(target: TargetSpec, variant: Variant) -> TargetSpec:
    """The target with the variant's options, and its steps run. The workspace runs no step twice on one model."""
    if variant == Variant():
        return target
    artifact = replace(target.artifact, options={**target.artifact.options, **variant.options}, converted=None)
    target = replace(target, artifact=artifact)
    for step in variant.steps:
        target = _after_step(target, step)
    return target


def last_model(target: TargetSpec) -> "StoredModel":
    assert target.workspace
    return target.workspace.stored(Path(target.artifact.skeleton))


def _after_step(target: TargetSpec, step: StepUse) -> TargetSpec:
    assert target.workspace
    artifact, plugin = target.artifact, target.plugin_steps.get(step.use, "")
    setting = StepSetting(target.plugins)
    if step.parameters.get("backend") == artifact.backend:
        setting = replace(setting, options=artifact.options, allow=artifact.allow, is_targets=True)
    converter = find_backend(artifact.backend, artifact.plugin).precision.converter
    narrowing = narrowing_after(artifact.narrowing, step, artifact.backend, converter)
    stored = target.workspace.edit(last_model(target), step.use, step.parameters, setting, plugin)
    changes = step.parameters["changes"] if step.use == "command" else find_step(step.use, plugin).changes
    stage = stage_of(step.use, stored.path, changes, stored.result, stored.step)
    return replace(
        target,
        artifact=replace(artifact, skeleton=str(stored.path), original="", narrowing=narrowing),
        chain=replace(target.chain, stages=(*target.chain.stages, stage)),
    )


def _review_edited(model: TargetModel) -> Review:
    """A variant's step may remove an operator that `allow` names, which is then no mistake of the user's."""
    review = runner.review(replace(model, allow=()))
    return review.accepting({name.rpartition(".")[2] for name in model.allow})


def _require_rules(target: TargetSpec, evaluation: Evaluation) -> None:
    if broken := evaluation.rules.error():
        raise broken
    model = evaluation.model
    require_narrow(target.chain, converter=model.backend if model.declaration.precision.reads_only_floats else "")


def _run(target: TargetSpec, evaluation: Evaluation) -> None:
    model, stage = evaluation.model, Path(target.stage)
    with ThreadPoolExecutor(1) as writer:
        writing = writer.submit(write_stage, model, stage, target.artifact.converted)  # while the source runs
        if not model.declaration.onnx_file:
            writing.result()  # a converter's refusal spares the comparison
        if target.verify:
            evaluation.equivalence = _compare(target, model, writing.result)
    evaluation.files = writing.result()
    evaluation.size = sum((stage / name).stat().st_size for name in evaluation.files)
    if evaluation.equivalence:
        evaluation.loaded = runner.load(model, stage, evaluation.equivalence.trial)
        evaluation.equivalence = _as_it_runs(evaluation.equivalence, model, evaluation.loaded)


def _as_it_runs(equivalence: "Equivalence", model: TargetModel, loaded: LoadResult) -> "Equivalence":
    """The graphs were compared in onnxruntime with its optimizer off, and before any converter had narrowed them."""
    if model.backend == "onnx":
        return equivalence.as_deployed()
    cases = list(loaded.objections)
    if model.narrowing:
        equivalence = replace(equivalence, outputs=[])  # those errors are the float graph's, which does not ship
        what = f"{model.backend}'s converter narrowed the model to {model.converted_to.upper()}"
        cases.append(Case(Finding.COMPARED, what, differences={"": Difference(math.inf)}))
        is_calibrated = any(each.parameters.get("calibration") for each in model.narrowing)
        fix = 'add verify = { inputs = "real.npz" }'
        if not loaded.comparison:
            cases.append(Case(Finding.NO_RUNTIME, f"{what}, and nothing here ran the result", narrows=True))
        elif is_calibrated and not equivalence.has_real_inputs:
            text = f"{what}, and made-up inputs say nothing of calibrated ranges"
            cases.append(Case(Finding.GAP, text, fix=fix, narrows=True))
        elif loaded.verdict != "ran" and not loaded.objections:
            cases.append(Case(Finding.GAP, what, details=loaded.warnings[:1], fix=fix, narrows=True))
    return equivalence.including(cases)


def _compare(target: TargetSpec, model: TargetModel, await_files: Callable[[], Files]) -> "Equivalence":
    from pipeline.checks.equivalence import check_equivalence  # not needed where verify = false

    return check_equivalence(
        target.chain,
        runner.checked_model(model, Path(target.stage)),
        lambda: {Path(target.stage, name): sha256 for name, sha256 in await_files().items()},
        profile=runner.sizes_to_run(model),
        has_accuracy_gate=target.gated_across_parts or bool(target.accuracy and target.accuracy.is_gate),
        needs_trial=runner.can_run(model),
    )


class _LaterGate:
    """A part's verdict counts only if the gate across all parts passes, since nothing ships otherwise."""

    settles = True


def _decide(target: TargetSpec, evaluation: Evaluation) -> None:
    if target.accuracy:
        from pipeline.measure.score import require_passed  # most targets have none
        from pipeline.work.accuracy import score_stage

        evaluation.score = score_stage(target, evaluation.model)
        require_passed(evaluation.score)
        accuracy = target.accuracy
        if evaluation.equivalence and accuracy.is_gate and accuracy.output and not accuracy.metric_file:
            evaluation.equivalence = evaluation.equivalence.gated_on(accuracy.output)
    if evaluation.equivalence:
        evaluation.verdict = evaluation.equivalence.verdict(
            _LaterGate() if target.gated_across_parts else evaluation.score,
            require_verified=target.require_verified,
            allow_unverified=UNVERIFIED in target.artifact.allow,
        )


def _time(target: TargetSpec, evaluation: Evaluation) -> None:
    from pipeline.measure.budget import hold_to, require_size  # no check comes this far
    from pipeline.work.timing import measure

    budget, again = target.budget, partial(measure, [target], evaluation.size)
    require_size(evaluation.size, budget)
    evaluation.timing = again(Effort(memory=budget.memory is not None))
    evaluation.timing, _ = hold_to(budget, again, evaluation.timing)
