"""What `dist/` holds, all of it, and whether each artifact is up to date."""

import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, cast

from pipeline.artifact.description import ARTIFACT_FILE
from pipeline.artifact.index import Error, Failure
from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.sources.redaction import map_texts
from pipeline.store.files import subfolders
from pipeline.util.paths import DIST


@dataclass(frozen=True, slots=True)
class Survey:
    stale: dict[str, str]
    """The folder of every artifact, with why it is out of date, if it is."""
    failures: list[Failure]
    """The targets whose last build failed."""
    unbuilt: list[tuple[str, str, str]]
    """The model, name and backend of each other target that has no artifact."""


def survey(freshness: Freshness) -> Survey:
    emits = freshness.zoo.artifacts
    failures = {folder: failure for folder, job in emits.items() if (failure := _failure(freshness, job))}
    folders = _artifact_folders()
    dropped = [folder for folder in folders if folder not in emits]
    stale = {}
    for folder in folders:
        if folder not in emits:
            stale[folder] = "it is no longer in the manifest"
        elif folder in failures:
            stale[folder] = f"{failures[folder]['task']} failed"
        else:
            stale[folder] = _staleness(freshness, emits[folder]) or _inherited(freshness, emits[folder], dropped)
    unbuilt = [
        (job.model.name, job.target.name, job.target.backend)
        for folder, job in emits.items()
        if folder not in stale and folder not in failures
    ]
    public = {folder: reason and freshness.zoo.redactor.public(reason) for folder, reason in stale.items()}
    return Survey(public, list(failures.values()), unbuilt)


def _artifact_folders() -> list[str]:
    folders = (folder for model in subfolders(DIST) for folder in subfolders(model))
    return [folder for folder in folders if "/." not in folder and os.path.isfile(f"{folder}/{ARTIFACT_FILE}")]


def _staleness(freshness: Freshness, job: AnyJob) -> str:
    if job.name not in freshness.results:
        return freshness.state(job).reason
    records = (freshness.last(each.name) for each in job.chain())
    return next((record["again"] for record in records if "again" in record), "")


def _inherited(freshness: Freshness, emit: AnyJob, dropped: list[str]) -> str:
    """An artifact that was made from another one's files is only as fresh as that."""
    dependencies = freshness.dependencies
    for job in dependencies.leading_to(emit) if dependencies.suppliers or dependencies.unmade else ():
        for supplier in dependencies.suppliers.get(job, ()):
            if _staleness(freshness, supplier):
                return f"it is made from {supplier.output}, which is out of date"
        for path, folder in product(dependencies.unmade.get(job, ()), dropped):
            if Path(path).is_relative_to(folder) or Path(folder).is_relative_to(path):
                return f"it is made from {folder}, which is no longer in the manifest"
    return ""


def _failure(freshness: Freshness, emit: EmitJob) -> Failure | None:
    if emit.name in freshness.results and not freshness.dependencies.suppliers:  # then all before it have passed
        return None
    for reached in emit.chain():
        if failed := _failed_before(freshness, reached):
            last, public = freshness.last(failed.name), freshness.zoo.redactor.public
            # A record of 0.1.0 has only the one line.
            error = {"what": last["failed"], "where": "", "fix": "", "details": []} | last.get("error", {})
            return _described(emit, reached, failed, public(last["failed"]), map_texts(error, public))
    return None


def unreadable(emit: EmitJob) -> Failure:
    """The failure of a target whose artifact.json is spoilt, so that the index cannot list its artifact."""
    what = f"its {ARTIFACT_FILE} is damaged"
    error = Error(what=what, where=emit.output, fix=f"run `doit {emit.name}`", details=[])
    return _described(emit, emit, emit, what, error)


def _described(emit: EmitJob, reached: AnyJob, failed: AnyJob, reason: str, error: Error) -> Failure:
    """`reached` is the target's own job that did not pass: `failed` itself, or one that reads what that job makes."""
    check = next((check for check in emit.checks if reached in check.chain()), emit.checks[0])
    chain = [*check.chain_jobs, check, emit]
    if reached in (check.convert, emit.gate, emit.budget):  # the report shows it as a part of the check
        reached = check
    if missed := cast(dict[str, Any], error).get("missed"):  # the index holds no timing
        reason = f"the budget is missed: {', '.join(missed)}"
        error = Error(what=reason, where=error["where"], fix=f"run `doit {emit.name}` for the figures", details=[])
    if failed not in (check, emit.gate):  # the figures are another artifact's
        error.pop("accuracy", None)
    if failed is not check or check.model.part or emit.target.files:  # the size is not that of this whole artifact
        error.pop("bytes", None)
    failure = Failure(
        model=emit.model.name,
        target=emit.target.name,
        backend=emit.target.backend,
        task=failed.name,
        kind=failed.kind,
        reason=reason,
        error=error,
        steps=[job.step.use for job in check.steps],
        jobs_passed=chain.index(reached) if reached in chain else 0,
    )
    if reached.model.part and failed is not emit.gate:
        failure["part"] = reached.model.part
    return failure


def _failed_before(freshness: Freshness, job: AnyJob) -> AnyJob | None:
    """The job if it failed, or one that failed on the way to a file that it reads."""
    suppliers = freshness.dependencies.suppliers.get(job)
    needed = freshness.dependencies.in_order(suppliers) if suppliers else []
    return next((each for each in (*needed, job) if "failed" in freshness.last(each.name)), None)
