"""Freeing what the manifest no longer reaches in `build/` and `dist/`. A file goes only on proof that we wrote it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pipeline.engine.artifact import ARTIFACT_FORMAT, read_artifact
from pipeline.engine.clean import artifact_files, current_blobs, remove_empty_folders
from pipeline.engine.freshness import RESULTS, TASKS, Ledger
from pipeline.engine.plan import downloads, task_parts
from pipeline.nightly.mentions import mentioned_paths
from pipeline.report.index import refresh_index
from pipeline.store.digest import BLOB_NAME, BLOB_SUFFIX, SHA256
from pipeline.store.files import files_below, subfolders, temp_path_for
from pipeline.util.paths import BUILD, DIST, TRIAL_PREFIX, artifact_folder, evidence_file, model_folder

# What a killed job leaves: a download, a blob, a step file or its weights on the way, and a trial's files.
_ON_THE_WAY = rf"\.({SHA256.pattern}(\.blob|\.decoded)?|incoming|.+\.onnx(\.weights)?)"
_UNFINISHED = re.compile(rf"({_ON_THE_WAY}|{re.escape(TRIAL_PREFIX)}\w+)\.part")


def sweep(ledger: Ledger, *, dry_run: bool) -> dict[str, int]:
    """Remove the garbage, and return each file's size."""
    in_use = _named_folders(ledger)
    found = dict.fromkeys([*_dropped_artifacts(ledger), *_dropped_outputs(ledger), *_loose_files(ledger)])
    sizes = {
        path: os.path.getsize(path)
        for path in found
        if os.path.isfile(path) and not os.path.islink(path) and in_use.isdisjoint(Path(path).parents)
    }
    if dry_run:
        return sizes
    for path in reversed(sizes):  # artifact.json goes last, so that an interrupted sweep can be taken up again
        os.unlink(path)
        ledger.zoo.hashes.forget(path)
    remove_empty_folders(sizes)
    _drop_records(ledger)
    if os.path.isdir(DIST):
        refresh_index(ledger)
    return sizes


def _named_folders(ledger: Ledger) -> set[Path]:
    """A model's source may be an artifact or a step file that no job makes any longer, with its weights beside it."""
    made = {job.output for job in ledger.zoo.jobs.values()}
    named = [Path(os.path.relpath(path)) for path in mentioned_paths() - made if os.path.exists(path)]
    return {folder for path in named if len((folder := path if path.is_dir() else path.parent).parts) > 1}


def _dropped_artifacts(ledger: Ledger) -> Iterator[str]:
    current = {job.output for job in ledger.zoo.jobs.values()}
    for folder in (folder for model in _folders(DIST) for folder in _folders(model) if folder not in current):
        artifact = read_artifact(folder)
        # A user's copy of an artifact names another folder, and a file that they edited has another hash.
        home = artifact_folder(artifact.get("model", ""), artifact.get("target", ""))
        if artifact.get("format") == ARTIFACT_FORMAT and home == folder:
            for path in artifact_files(folder):
                if artifact["files"].get(os.path.basename(path)) in (None, ledger.zoo.hashes.of(path)):
                    yield path


def _dropped_outputs(ledger: Ledger) -> Iterator[str]:
    jobs = ledger.zoo.jobs
    current = {job.output for job in jobs.values()}
    for name in [name for name in ledger.zoo.journal.tables[TASKS] if name not in jobs]:
        kind, model, target = task_parts(name)
        path = ledger.last(name).get("output", "")
        if kind == "check":
            yield evidence_file(model, target)
        elif kind in ("fetch", "step") and path not in current:
            result = ledger.last_result(name)
            if result and ledger.zoo.hashes.of(path) == result["sha256"]:
                yield path


def _loose_files(ledger: Ledger) -> Iterator[str]:
    """The blobs that no current file needs, and what killed jobs left."""
    zoo = ledger.zoo
    needed: dict[str, set[str]] = defaultdict(set)
    unknown = set()
    for job in zoo.jobs.values():
        needed[job.folder].update(current_blobs(ledger, job))
        unrecorded = job.writes_skeleton and not ledger.last_result(job.name)
        if unrecorded and os.path.exists(job.output):
            unknown.add(job.folder)
    pinned = {path: pin for model in zoo.manifest.models for path, pin in downloads(model).items()}
    # A download that its model lacks may be under way, or lie in the folder of the model's former name.
    awaited = {pin for path, pin in pinned.items() if not os.path.exists(path)}
    spared = {name for pin in awaited for name in (pin + BLOB_SUFFIX, temp_path_for(Path(pin)).name)}
    hashed = {path for path in zoo.hashes.known_paths() if path.endswith(BLOB_SUFFIX)}
    ours = {*needed, *map(os.path.dirname, hashed)}
    ours.update(model_folder(task_parts(name)[1]) for name in zoo.journal.tables[TASKS])
    for folder in _folders(BUILD):
        for name in sorted(set(os.listdir(folder)) - spared) if folder in ours else ():
            path = f"{folder}/{name}"
            loose = BLOB_NAME.fullmatch(name) and not (folder in unknown or path in pinned or name in needed[folder])
            if _UNFINISHED.fullmatch(name) or (loose and (path in hashed or zoo.hashes.of(path) + BLOB_SUFFIX == name)):
                yield from [] if os.path.islink(path) else files_below(path)


def _drop_records(ledger: Ledger) -> None:
    """Those of dropped jobs, and the results of earlier versions of the others."""
    journal = ledger.zoo.journal
    for name in [name for name in journal.tables[TASKS] if name not in ledger.zoo.jobs]:
        journal.put(TASKS, name, None)
    keys = ledger.keys_in_use()
    for key in [key for key in journal.tables[RESULTS] if key not in keys]:
        journal.put(RESULTS, key, None)


def _folders(parent: str) -> list[str]:
    """What lies behind a link is not ours."""
    return [path for path in subfolders(parent) if not os.path.islink(path)]
