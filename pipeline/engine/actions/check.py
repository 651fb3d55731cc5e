"""The check job's action: the backend's rules, the equivalence and the real load, on the very files that will ship."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.backends import runner
from pipeline.engine.actions.stage import target_model_of, write_ahead, write_stage
from pipeline.engine.messages import CheckRequest, CheckResult
from pipeline.errors import BuildError
from pipeline.store.files import remove


def check(request: CheckRequest) -> CheckResult:
    target = target_model_of(request.artifact)
    review = runner.review(target)
    if error := review.error():
        raise error
    backend = {"verdict": "rules-only", "name": target.backend} | review.record()
    stage = Path(request.stage)
    if request.chain is None:
        if request.write_ahead:
            write_ahead(target, stage)
        return {"equivalence": {"verdict": "skipped"}, "backend": backend, "checked": None}
    artifact = runner.checked_model(target, stage)
    try:
        with ThreadPoolExecutor(1) as writer:
            writing = writer.submit(write_stage, target, stage)  # while the source runs
            from pipeline.checks.equivalence import check_equivalence  # not needed where verify = false

            equivalence = check_equivalence(
                request.chain, artifact, writing.result, profile=runner.sizes_to_run(target)
            )
        if request.require_verified and equivalence.verdict == "unverified":
            raise BuildError(
                "the artifact is unverified, and the zoo has require_verified = true",
                details=[equivalence.reason],
                fix="make the check possible, or give this target verify = false",
            )
        loaded = runner.load(target, stage, equivalence.trial)
    except BaseException:
        remove(stage)
        raise
    backend |= loaded.record() | {"warnings": review.warnings + loaded.warnings, "notes": review.notes + loaded.notes}
    return {"equivalence": equivalence.record, "backend": backend, "checked": writing.result()}
