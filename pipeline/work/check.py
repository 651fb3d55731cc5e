"""The check job's action: the target is evaluated as it is, and its files are left for the emit job."""

from pathlib import Path

from pipeline.errors import BuildError
from pipeline.store.files import remove
from pipeline.work.messages import CheckResult
from pipeline.work.stage import write_ahead
from pipeline.work.target import TargetSpec
from pipeline.work.variant import Evaluation, Level, Variant, evaluate


def check(target: TargetSpec, may_write_ahead: bool) -> CheckResult:
    """`may_write_ahead` says that the emit job will come to this worker, and that writing needs no runtime."""
    is_run = target.verify or target.accuracy
    evaluation = evaluate(target, Variant(), through=Level.VERDICT if is_run else Level.RULES)
    if evaluation.error:
        remove(Path(target.stage))
        raise _explained(evaluation.error, target, evaluation)
    if may_write_ahead and not is_run:
        write_ahead(evaluation.model, Path(target.stage))
    return _result(evaluation)


def _explained(error: BuildError, target: TargetSpec, evaluation: Evaluation) -> BuildError:
    if evaluation.score and evaluation.score.overflow:
        from pipeline.measure.accuracy import locate_overflow

        return locate_overflow(target.chain, evaluation.score.overflow) or error
    if "accuracy" in error.facts:  # the report charts a miss too
        error.facts["bytes"] = evaluation.size
    return error


def _result(evaluation: Evaluation) -> CheckResult:
    rules, loaded = evaluation.rules, evaluation.loaded
    backend = {"verdict": "rules-only", "name": evaluation.model.backend} | rules.record()
    if loaded:
        backend |= loaded.record() | {"warnings": rules.warnings + loaded.warnings, "notes": rules.notes + loaded.notes}
    result: CheckResult = {"equivalence": {"verdict": "skipped"}, "backend": backend, "checked": evaluation.files}
    if evaluation.equivalence and evaluation.verdict:
        result["equivalence"] = evaluation.equivalence.record(evaluation.verdict)
    if evaluation.score:
        result["accuracy"] = evaluation.score.record
    return result
