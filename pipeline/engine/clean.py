"""`doit clean`: removing what jobs made, and nothing that was downloaded."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.engine.artifact import ARTIFACT_FILE, CHECKS_FILE, read_artifact
from pipeline.engine.freshness import RESULTS, TASKS, Ledger
from pipeline.engine.plan import Job, downloads
from pipeline.engine.results import blobs
from pipeline.store.digest import BLOB_NAME


def clean(ledger: Ledger, jobs: Iterable[Job], delete: Callable[[str], None], *, dry_run: bool) -> None:
    """Call `delete` for each file of these jobs, and for the blobs that only they or no job needed."""
    cleaned = dict.fromkeys(jobs)
    needed = {job.folder: set(map(os.path.basename, downloads(job.model))) for job in cleaned}
    for job in ledger.zoo.jobs.values():
        if job not in cleaned and job.folder in needed:
            needed[job.folder].update(current_blobs(ledger, job))
    unneeded = [
        f"{folder}/{name}"
        for folder, kept in needed.items()
        for name in (sorted(os.listdir(folder)) if os.path.isdir(folder) else ())
        if BLOB_NAME.fullmatch(name) and name not in kept
    ]
    paths = [path for job in cleaned for path in _files_of(job)] + unneeded
    for path in filter(os.path.lexists, paths):
        delete(path)
    if dry_run:
        return
    keys = {ledger.last(job.name).get("key", "") for job in cleaned}
    for job in cleaned:
        ledger.zoo.journal.put(TASKS, job.name, None)
    for key in keys - ledger.keys_in_use():  # jobs with the same inputs share a result
        ledger.zoo.journal.put(RESULTS, key, None)
    for path in paths:
        ledger.zoo.hashes.forget(path)
    remove_empty_folders(paths)


def current_blobs(ledger: Ledger, job: Job) -> list[str]:
    result = ledger.last_result(job.name) if job.writes_skeleton else None
    return blobs(result) if result else []


def artifact_files(folder: str) -> list[str]:
    """The files that zoomake wrote into an artifact's folder, first artifact.json, which makes it an artifact."""
    listed = read_artifact(folder).get("files", ())
    return [f"{folder}/{name}" for name in (ARTIFACT_FILE, CHECKS_FILE, *listed) if name == os.path.basename(name)]


def remove_empty_folders(paths: Iterable[str]) -> None:
    """Remove the folders of models and artifacts that deleting these files left empty."""
    folders = {folder for path in paths for folder in Path(path).parents if len(folder.parts) > 1}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _files_of(job: Job) -> list[str]:
    if job.kind == "emit":
        return artifact_files(job.output)
    return [job.evidence if job.kind == "check" else job.output]
