"""The check job's action: the backend's rules, equivalence, the real load and accuracy, on the files that will ship."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.backends.findings import Review
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.store.files import remove
from pipeline.work.messages import CheckRequest, CheckResult, Files
from pipeline.work.stage import target_model_of, write_ahead, write_stage

if TYPE_CHECKING:
    from pipeline.checks.equivalence import Equivalence


def check(request: CheckRequest) -> CheckResult:
    target = target_model_of(request.artifact)
    review = runner.review(target)
    try:
        if broken := review.error():
            raise _with_cure(broken, request, target)
        return _check(request, target, review)
    except (Refused, WrongResults) as error:
        raise _with_cure(error, request, target) from None


def _with_cure(error: BuildError, request: CheckRequest, target: TargetModel) -> BuildError:
    from pipeline.search.cures.in_build import cure_check

    return cure_check(error, request, target)


def _check(request: CheckRequest, target: TargetModel, review: Review) -> CheckResult:
    backend = {"verdict": "rules-only", "name": target.backend} | review.record()
    stage = Path(request.stage)
    result: CheckResult = {"equivalence": {"verdict": "skipped"}, "backend": backend, "checked": None}
    if not (request.chain or request.accuracy):
        if request.write_ahead:
            write_ahead(target, stage)
        return result
    try:
        with ThreadPoolExecutor(1) as writer:
            writing = writer.submit(write_stage, target, stage)  # while the source runs
            equivalence = _compare(request, target, writing.result)
        result["checked"] = writing.result()
        if equivalence:
            loaded = runner.load(target, stage, equivalence.trial)
            backend |= loaded.record()
            backend |= {"warnings": review.warnings + loaded.warnings, "notes": review.notes + loaded.notes}
        score = None
        if spec := request.accuracy:
            from pipeline.work.accuracy import run_gate  # most targets have none

            score = run_gate(spec.accuracy, spec.chain, spec.shared, target, stage)
            result["accuracy"] = score.record
        if equivalence:
            verdict = equivalence.verdict(score, require_verified=request.require_verified)
            result["equivalence"] = equivalence.record(verdict)
    except BaseException as error:
        if isinstance(error, BuildError) and "accuracy" in error.facts:  # the report charts a miss too
            error.facts["bytes"] = sum((stage / name).stat().st_size for name in result["checked"] or ())
        remove(stage)
        raise
    return result


def _compare(request: CheckRequest, target: TargetModel, await_files: Callable[[], Files]) -> "Equivalence | None":
    if not request.chain:
        return None
    from pipeline.checks.equivalence import check_equivalence  # not needed where verify = false

    return check_equivalence(
        request.chain,
        runner.checked_model(target, Path(request.stage)),
        lambda: {Path(request.stage, name): sha256 for name, sha256 in await_files().items()},
        profile=runner.sizes_to_run(target),
        has_accuracy_gate=bool(request.accuracy and request.accuracy.accuracy.is_gate),
        needs_trial=runner.can_run(target),
    )
