"""Free what the manifest no longer reaches in build/ and dist/, and trim a shared cache.

Only files that zoomake wrote are removed. The cache is touched only with --max-age or --max-size.
"""

import argparse
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pipeline.artifact.records import ARTIFACT_FORMAT, read_artifact, written_files
from pipeline.cli.common.candidate_paths import candidate_paths
from pipeline.cli.common.output import add_json_option, report, table
from pipeline.engine.clean import current_blobs, remove_empty_folders
from pipeline.engine.freshness import RESULTS, TASKS, Freshness
from pipeline.engine.jobs.base import SkeletonJob
from pipeline.engine.plan import task_parts
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.index import refresh_index
from pipeline.store.cache import MAX_RECORD_BYTES, ROOT, Record, cache_location, file_entry, record_entry
from pipeline.store.digest import BLOB_NAME, BLOB_SUFFIX, SHA256
from pipeline.store.files import files_below, subfolders, temp_path_for
from pipeline.store.storage import TEMPORARY_NAME, Storage, local_folder, open_storage, shown
from pipeline.util.paths import BUILD, DIST, MANIFEST_FILE, TRIAL_PREFIX, artifact_folder, evidence_file, model_folder
from pipeline.util.settings import is_on
from pipeline.util.units import DAY, parse_age, parse_size, size_text

EXAMPLE = """
zoomake gc --dry-run
zoomake gc --max-age 30d --max-size 50GB
"""


# What a killed job leaves: a download, a blob, a step file or its weights half written, and a trial's files.
_PARTLY_WRITTEN = rf"\.({SHA256.pattern}(\.blob|\.decoded)?|incoming|.+\.onnx(\.weights)?)"
_UNFINISHED = re.compile(rf"({_PARTLY_WRITTEN}|{re.escape(TRIAL_PREFIX)}\w+)\.part")


_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Trimmed:
    removed: dict[str, int]
    """The size of each removed entry, by its name."""
    bytes_left: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")
    parser.add_argument(
        "--max-age", metavar="AGE", help="drop cache entries unused for this long: 12h, 30d, 8w; plain numbers are days"
    )
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        help="drop the longest unused until the cache fits: 500MB, 20GB; plain numbers are bytes",
    )
    parser.add_argument("--cache", metavar="LOCATION", help="trim only this cache, and leave any zoo alone")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    age = None if arguments.max_age is None else parse_age(arguments.max_age, "--max-age")
    size = None if arguments.max_size is None else parse_size(arguments.max_size, "--max-size")
    limited, dry_run = age is not None or size is not None, arguments.dry_run
    if arguments.cache is not None and not limited:
        raise BuildError("--cache needs a limit to trim to", fix="add --max-age or --max-size")
    removal, freed = ("would remove", "would free") if dry_run else ("removed", "freed")
    document: dict[str, object] = {"dry_run": dry_run}
    lines = []
    if arguments.cache is not None or (limited and not os.path.exists(MANIFEST_FILE)):
        location = _trimmable(cache_location("") if arguments.cache is None else arguments.cache, dry_run)
    else:
        with open_zoo(writable=not dry_run and os.path.exists(MANIFEST_FILE)) as zoo:
            location = _trimmable(cache_location(zoo.manifest.cache), dry_run) if limited else ""
            document["removed"] = removed = remove_garbage(Freshness(zoo), dry_run=dry_run)
        lines += table([[removal, path, size_text(count)] for path, count in removed.items()])
        lines.append(f"{freed} {size_text(sum(removed.values()))} in build/ and dist/")
    if location:
        trimmed = trim(location, age, size, dry_run=dry_run)
        document["cache"] = {"location": shown(location), "removed": trimmed.removed, "bytes_left": trimmed.bytes_left}
        lines.append(
            f"{freed} {size_text(sum(trimmed.removed.values()))} ({len(trimmed.removed)} entries) in the cache "
            f"{shown(location)}, leaving {size_text(trimmed.bytes_left)}"
        )
    report(arguments, document, lines)
    return 0


def _trimmable(location: str, dry_run: bool) -> str:
    if not location.strip():
        raise BuildError("there is no shared cache to trim", fix="name one with --cache or ZOOMAKE_CACHE")
    if is_on("ZOOMAKE_CACHE_READONLY") and not dry_run:
        raise BuildError("ZOOMAKE_CACHE_READONLY forbids trimming the cache", fix="unset it, or add --dry-run")
    return location


def remove_garbage(freshness: Freshness, *, dry_run: bool) -> dict[str, int]:
    """Remove what the manifest no longer reaches in build/ and dist/, and return each such file's size.

    A file is removed only on proof that zoomake wrote it.
    """
    in_use = _named_folders(freshness)
    found = dict.fromkeys([*_dropped_artifacts(freshness), *_dropped_outputs(freshness), *_loose_files(freshness)])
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
    if os.path.isdir(DIST):
        refresh_index(freshness)
    return sizes


def _named_folders(freshness: Freshness) -> set[Path]:
    """The folders that the manifest refers to, which are spared.

    A model's source may be an artifact or a step file that no job makes any longer, with its weights beside it.
    """
    made = {job.output for job in freshness.zoo.jobs.values()}
    named = [Path(os.path.relpath(path)) for path in candidate_paths() - made if os.path.exists(path)]
    return {folder for path in named if len((folder := path if path.is_dir() else path.parent).parts) > 1}


def _dropped_artifacts(freshness: Freshness) -> Iterator[str]:
    """The files of the artifacts whose targets have left the manifest."""
    current = {job.output for job in freshness.zoo.jobs.values()}
    for folder in (folder for model in _folders(DIST) for folder in _folders(model) if folder not in current):
        artifact = read_artifact(folder)
        # A user's copy of an artifact names another folder, and a file that they edited has another hash.
        home = artifact_folder(artifact.get("model", ""), artifact.get("target", ""))
        if artifact.get("format") == ARTIFACT_FORMAT and home == folder:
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
        elif kind in ("fetch", "step") and path not in current:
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
    keys = freshness.keys_in_use()
    for key in [key for key in journal.tables[RESULTS] if key not in keys]:
        journal.put(RESULTS, key, None)


def _folders(parent: str) -> list[str]:
    """The subfolders, less symbolic dependencies: zoomake did not write what lies behind those."""
    return [path for path in subfolders(parent) if not os.path.islink(path)]


def trim(location: str, max_age: float | None, max_size: float | None, *, dry_run: bool) -> Trimmed:
    """Trim a shared cache, least recently used first, and a record before its files. Foreign files are ignored.

    This is safe while builds run: one that misses an entry makes it again.
    """
    if (folder := local_folder(location)) and not folder.is_dir():
        raise BuildError(f"there is no cache at {folder}", fix="check the path")
    storage, now = open_storage(location), time.time()
    stored = storage.listing(ROOT)
    hashes = {name: found.group() for name in stored if (found := SHA256.search(name))}
    records = {name: key for name, key in hashes.items() if name == record_entry(key)}
    used = {name: stored[name].modified for name, key in hashes.items() if name in (file_entry(key), record_entry(key))}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for name, files in zip(records, pool.map(lambda key: _files_of(storage, key), records.values()), strict=True):
            for file in filter(used.__contains__, files):
                used[file] = max(used[file], used[name])
    removed = {
        name: entry.size
        for name, entry in stored.items()
        if TEMPORARY_NAME.fullmatch(name.rpartition("/")[2]) and now - entry.modified > DAY  # its writer is long dead
    }
    left = sum(stored[name].size for name in used)
    for name in sorted(used, key=lambda name: (used[name], name not in records, name)):
        if (max_age is not None and now - used[name] > max_age) or (max_size is not None and left > max_size):
            removed[name] = stored[name].size
            left -= stored[name].size
    for name in () if dry_run else removed:
        storage.delete(name)
    return Trimmed(removed, left)


def _files_of(storage: Storage, key: str) -> list[str]:
    record = Record.decode(key, storage.read(record_entry(key), MAX_RECORD_BYTES) or b"")
    return list(map(file_entry, record.files)) if record else []
