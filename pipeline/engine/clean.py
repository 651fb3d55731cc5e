"""`doit clean`: removing what jobs made, and nothing that was downloaded."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.engine.freshness import RESULTS, TASKS, Freshness
from pipeline.engine.jobs.base import AnyJob
from pipeline.store.digest import BLOB_NAME


def clean(freshness: Freshness, jobs: Iterable[AnyJob], delete: Callable[[str], None], *, dry_run: bool) -> None:
    """Call `delete` for each file of these jobs, and for the blobs that only they or no job needed."""
    cleaned = dict.fromkeys(jobs)
    needed = {job.folder: set[str]() for job in cleaned}
    for job in freshness.zoo.jobs.values():
        if job.folder in needed:
            needed[job.folder].update(map(os.path.basename, job.downloads()))
            needed[job.folder].update(() if job in cleaned else current_blobs(freshness, job))
    unneeded = [
        f"{folder}/{name}"
        for folder, kept in needed.items()
        for name in (sorted(os.listdir(folder)) if os.path.isdir(folder) else ())
        if BLOB_NAME.fullmatch(name) and name not in kept
    ]
    paths = [path for job in cleaned for path in job.files_to_clean(freshness.zoo, freshness.last_files(job))]
    paths += unneeded
    for path in filter(os.path.lexists, paths):
        delete(path)
    if dry_run:
        return
    keys = {freshness.last(job.name).get("key", "") for job in cleaned}
    for job in cleaned:
        freshness.zoo.journal.put(TASKS, job.name, None)
    for key in keys - freshness.keys_in_use():  # jobs with the same inputs share a result
        freshness.zoo.journal.put(RESULTS, key, None)
    for path in paths:
        freshness.zoo.hashes.forget(path)
    remove_empty_folders(paths)


def current_blobs(freshness: Freshness, job: AnyJob) -> list[str]:
    """The blobs that the job's last result needs."""
    result = freshness.last_result(job.name)
    return job.blobs(result) if result else []


def remove_empty_folders(paths: Iterable[str]) -> None:
    """Remove the folders of models and artifacts that deleting these files left empty."""
    folders = {folder for path in paths for folder in Path(path).parents if len(folder.parts) > 1}
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
