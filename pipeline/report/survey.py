"""What `dist/` holds, all of it, and whether each artifact is up to date."""

import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from pipeline.engine.artifact import ARTIFACT_FILE
from pipeline.engine.freshness import Ledger
from pipeline.engine.plan import Job
from pipeline.store.files import subfolders
from pipeline.util.paths import DIST


@dataclass(frozen=True, slots=True)
class Survey:
    stale: dict[str, str]
    """The folder of every artifact, with why it is out of date, if it is."""
    failures: list[dict[str, Any]]
    """The targets whose last build failed."""


def survey(ledger: Ledger) -> Survey:
    emits = {job.output: job for job in ledger.zoo.jobs.values() if job.kind == "emit"}
    failures = {folder: failure for folder, job in emits.items() if (failure := _failure(ledger, job))}
    folders = _artifact_folders()
    dropped = [folder for folder in folders if folder not in emits]
    stale = {}
    for folder in folders:
        if folder not in emits:
            stale[folder] = "it is no longer in the manifest"
        elif folder in failures:
            stale[folder] = f"{failures[folder]['task']} failed"
        else:
            stale[folder] = _staleness(ledger, emits[folder]) or _inherited(ledger, emits[folder], dropped)
    return Survey(stale, list(failures.values()))


def _artifact_folders() -> list[str]:
    folders = (folder for model in subfolders(DIST) for folder in subfolders(model))
    return [folder for folder in folders if "/." not in folder and os.path.isfile(f"{folder}/{ARTIFACT_FILE}")]


def _staleness(ledger: Ledger, job: Job) -> str:
    if job.name not in ledger.results:
        return ledger.standing(job).reason
    return next((last["again"] for each in job.chain() if "again" in (last := ledger.last(each.name))), "")


def _inherited(ledger: Ledger, emit: Job, dropped: list[str]) -> str:
    """An artifact that was made from another one's files is only as fresh as that."""
    links = ledger.links
    for job in links.leading_to(emit) if links.suppliers or links.unmade else ():
        for supplier in links.suppliers.get(job, ()):
            if _staleness(ledger, supplier):
                return f"it is made from {supplier.output}, which is out of date"
        for path, folder in product(links.unmade.get(job, ()), dropped):
            if Path(path).is_relative_to(folder) or Path(folder).is_relative_to(path):
                return f"it is made from {folder}, which is no longer in the manifest"
    return ""


def _failure(ledger: Ledger, emit: Job) -> dict[str, Any] | None:
    assert emit.target
    chain = emit.chain()
    stops = ((job, failed) for job in chain if (failed := _failed_before(ledger, job)))
    if (stop := next(stops, None)) is None:
        return None
    reached, failed = stop
    return {
        "model": emit.model.name,
        "target": emit.target.name,
        "backend": emit.target.backend,
        "task": failed.name,
        "kind": failed.kind,
        "reason": ledger.last(failed.name)["failed"],
        "steps": [job.step.use for job in chain if job.step],
        "jobs_passed": chain.index(reached),
    }


def _failed_before(ledger: Ledger, job: Job) -> Job | None:
    """The job if it failed, or one that failed on the way to a file that it reads."""
    suppliers = ledger.links.suppliers.get(job)
    needed = ledger.links.in_order(suppliers) if suppliers else []
    return next((each for each in (*needed, job) if "failed" in ledger.last(each.name)), None)
