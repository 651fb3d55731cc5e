"""Removing what the manifest no longer reaches in `build/` and `dist/`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pipeline.artifact.description import FORMAT, read_artifact, written_files
from pipeline.engine.clean import current_blobs, remove_empty_folders
from pipeline.engine.freshness import RESULTS, SEARCHES, TASKS, Freshness
from pipeline.engine.jobs.base import SkeletonJob
from pipeline.engine.plan import task_parts
from pipeline.engine.timings import TIMINGS
from pipeline.manifest.candidate_paths import candidate_paths
from pipeline.store.digest import BLOB_NAME, BLOB_SUFFIX, SHA256
from pipeline.store.files import files_below, subfolders, temp_path_for
from pipeline.util.paths import BASELINES, BUILD, DIST, TRIAL_PREFIX, artifact_folder, evidence_file, model_folder

# What a killed job leaves: a download, a blob, a step file or its weights half written, and a trial's files.
_PARTLY_WRITTEN = rf"\.({SHA256.pattern}(\.blob|\.decoded)?|incoming|.+\.onnx(\.weights)?)"
_UNFINISHED = re.compile(rf"({_PARTLY_WRITTEN}|{re.escape(TRIAL_PREFIX)}\w+)\.part")


def remove_garbage(freshness: Freshness, *, dry_run: bool) -> dict[str, int]:
    """Remove what the manifest no longer reaches in build/ and dist/, and return each such file's size.

    A file is removed only on proof that zoomake wrote it.
    """
    in_use = _named_folders(freshness)
    found = dict.fromkeys([*_dropped_artifacts(freshness), *_dropped_outputs(freshness), *_loose_files(freshness)])
    found |= dict.fromkeys(files_below(BASELINES) if os.path.isdir(BASELINES) else ())  # made again when needed
    sizes = {
        path: os.path.getsize(path)
        for path in found
        if os.path.isfile(path) and not os.path.islink(path) and in_use.isdisjoint(Path(path).parents)
    }
    if dry_run:
        return sizes
    for path in reversed(sizes):  # artifact.json goes last, so that an interrupted run can be taken up again
        os.unlink(path)
        freshness.zoo.hashes.forget(path)
    remove_empty_folders(sizes)
    _drop_records(freshness)
    return sizes


def _named_folders(freshness: Freshness) -> set[Path]:
    """The folders that the manifest refers to, which are spared.

    A model's source may be an artifact or a step file that no job makes any longer, with its weights beside it.
    """
    made = {job.output for job in freshness.zoo.jobs.values()}
    named = [Path(os.path.relpath(path)) for path in candidate_paths() - made if os.path.exists(path)]
    folders = (path if path.is_dir() else path.parent for path in named)
    return {folder for folder in folders if len(folder.parts) > 1}


def _dropped_artifacts(freshness: Freshness) -> Iterator[str]:
    """The files of the artifacts whose targets have left the manifest."""
    current = {job.output for job in freshness.zoo.jobs.values()}
    for folder in (folder for model in _folders(DIST) for folder in _folders(model) if folder not in current):
        artifact = read_artifact(folder)
        if not artifact or artifact.get("format") != FORMAT:
            continue
        # A user's copy of an artifact names another folder, and a file that they edited has another hash.
        if folder == artifact_folder(artifact.get("model", ""), artifact.get("target", "")):
            ours = written_files(folder, {}, freshness.zoo.hashes.of)
            yield from (f"{folder}/{name}" for name, intact in ours.items() if intact)


def _dropped_outputs(freshness: Freshness) -> Iterator[str]:
    """The files in build/ that were written by jobs which have left the manifest."""
    jobs = freshness.zoo.jobs
    current = {job.output for job in jobs.values()}
    for name in [name for name in freshness.zoo.journal.tables[TASKS] if name not in jobs]:
        kind, model, target = task_parts(name)
        path = freshness.last(name).get("output", "")
        if kind == "check":
            yield evidence_file(model, target)
        elif kind in ("fetch", "step") and path and path not in current:  # an archive's job has only blobs
            result = freshness.last_result(name)
            if result and freshness.zoo.hashes.of(path) == result["sha256"]:
                yield path


def _loose_files(freshness: Freshness) -> Iterator[str]:
    """The blobs that no current file needs, and what killed jobs left."""
    zoo = freshness.zoo
    needed: dict[str, set[str]] = defaultdict(set)
    unknown = set()
    for job in zoo.jobs.values():
        needed[job.folder].update(current_blobs(freshness, job))
        unrecorded = isinstance(job, SkeletonJob) and not freshness.last_result(job.name)
        if unrecorded and os.path.exists(job.output):
            unknown.add(job.folder)
    pinned = {path: pin for job in zoo.jobs.values() for path, pin in job.downloads().items()}
    # A download that its model lacks may be under way, or lie in the folder of the model's former name.
    awaited = {pin for path, pin in pinned.items() if not os.path.exists(path)}
    spared = {name for pin in awaited for name in (pin + BLOB_SUFFIX, temp_path_for(Path(pin)).name)}
    hashed = {path for path in zoo.hashes.known_paths() if path.endswith(BLOB_SUFFIX)}
    ours = {*needed, *map(os.path.dirname, hashed)}
    ours.update(model_folder(task_parts(name)[1]) for name in zoo.journal.tables[TASKS])
    for folder in (each for model in _folders(BUILD) for each in (model, *_folders(model))):  # parts have their own
        for name in sorted(set(os.listdir(folder)) - spared) if folder in ours else ():
            path = f"{folder}/{name}"
            loose = BLOB_NAME.fullmatch(name) and not (folder in unknown or path in pinned or name in needed[folder])
            if _UNFINISHED.fullmatch(name) or (loose and (path in hashed or zoo.hashes.of(path) + BLOB_SUFFIX == name)):
                yield from [] if os.path.islink(path) else files_below(path)


def _drop_records(freshness: Freshness) -> None:
    """Remove from the journal the jobs that have left the manifest, and the outdated results of the others."""
    journal = freshness.zoo.journal
    for name in [name for name in journal.tables[TASKS] if name not in freshness.zoo.jobs]:
        journal.put(TASKS, name, None)
    for name in list(journal.tables[SEARCHES]):
        journal.put(SEARCHES, name, None)
    for folder in [folder for folder in journal.tables[TIMINGS] if folder not in freshness.zoo.artifacts]:
        journal.put(TIMINGS, folder, None)
    keys = freshness.keys_in_use()
    for key in [key for key in journal.tables[RESULTS] if key not in keys]:
        journal.put(RESULTS, key, None)


def _folders(parent: str) -> list[str]:
    """The subfolders, less symbolic links: zoomake did not write what lies behind those."""
    return [path for path in subfolders(parent) if not os.path.islink(path)]
