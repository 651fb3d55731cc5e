"""Send dist/ to a folder or to S3, so that a reader never meets half a release.

Each artifact goes to DEST/<model>/<target>/<its hash>/, unless it is there already. DEST/index.json is replaced last.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pipeline.artifact.records import ARTIFACT_FILE, CHECKS_FILE
from pipeline.cli.common.index_reader import CHECKS_HASH, INDEX_NAME, MAX_BYTES, Entry, Index, parse_index, read_index
from pipeline.cli.common.output import add_json_option, report, table
from pipeline.engine.freshness import Freshness
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.index import FORMAT
from pipeline.report.survey import survey
from pipeline.report.terminal import warn
from pipeline.store.digest import hash_bytes, hash_file
from pipeline.store.files import files_below, json_bytes
from pipeline.store.storage import SourceChanged, Storage, local_folder, open_storage, shown
from pipeline.util.paths import BUILD, DIST, INDEX, JOURNAL, MANIFEST_FILE
from pipeline.util.text import quoted
from pipeline.util.units import size_text

EXAMPLE = """
zoomake publish /srv/models
zoomake publish s3://bucket/releases
"""

_NAMES_SHOWN = 5
_CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(slots=True)
class Release:
    """What became of each artifact, named "model/target", when a release was published."""

    sent: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Failed to build and missing from dist/. The previous release's entry stays in the index, marked stale."""
    dropped: list[str] = field(default_factory=list)
    """In the previous release, but not in dist/. They leave the index, and their files stay."""
    bytes_sent: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DEST", help="a folder, or s3://bucket/prefix")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    release = publish(arguments.destination, warn)
    rows = [
        *(["sent", name, ""] for name in release.sent),
        *(["kept", name, "its build failed, so the last release's stays, marked stale"] for name in release.kept),
        *(["dropped", name, "it is not in dist/, so it leaves the index"] for name in release.dropped),
    ]
    total = (
        f"published to {shown(arguments.destination)}: {len(release.sent)} sent ({size_text(release.bytes_sent)}), "
        f"{len(release.present)} there already"
    )
    report(arguments, asdict(release), [*table(rows), total])
    return 0


def publish(destination: str, warn: Callable[[str], None]) -> Release:
    """Send dist/ to `destination`, and replace its index last.

    Each file is hashed as it is sent, so no lock is needed, and a task of the build itself may publish.
    """
    _refuse_own_folders(destination)
    index, release = read_index(INDEX), Release()
    storage = open_storage(destination, durable=True)
    before = storage.read(INDEX_NAME, MAX_BYTES + 1)
    last = Index() if before is None else _last_release(before, destination)
    entries = {}
    behind = _stale_artifacts(warn)
    for name, entry in index.artifacts.items():
        if reason := entry["stale_reason"] or behind.get(f"{DIST}/{name}"):
            warn(f"{name} is published as stale: {reason}")
            entry = entry | {"stale": True, "stale_reason": reason}
        if left_out := _left_out(name, entry):
            more = f" and {len(left_out) - _NAMES_SHOWN} more" if len(left_out) > _NAMES_SHOWN else ""
            warn(
                f"{DIST}/{name} holds {quoted(left_out[:_NAMES_SHOWN])}{more}, which the release leaves out; "
                f"to ship a file with the model, list it under `files` in {MANIFEST_FILE}"
            )
        entries[name] = entry | _send(storage, name, entry, last.artifacts.get(name, {}), release, warn)
    for name, entry in last.artifacts.items():
        if name not in entries and name in index.failures:
            entries[name] = entry | {"stale": True, "stale_reason": f"{index.failures[name]['task']} failed"}
            release.kept.append(name)
        elif name not in entries:
            release.dropped.append(name)
    if not entries:
        raise BuildError(f"{DIST}/ holds no artifact to publish", fix="run `doit` first")
    artifacts = sorted(entries.values(), key=lambda entry: (entry["model"], entry["target"]))
    after = json_bytes({"format": FORMAT, "artifacts": artifacts, "failures": list(index.failures.values())})
    if after != before:
        storage.write(INDEX_NAME, after)
    return release


def _stale_artifacts(warn: Callable[[str], None]) -> dict[str, str]:
    """Why each artifact is out of date, by its folder. The index knows nothing of edits since the last build.

    Empty for a dist/ that was built elsewhere, since there is no journal to tell from.
    """
    if not os.path.exists(JOURNAL):
        return {}
    try:
        with open_zoo(writable=False) as zoo:
            return survey(Freshness(zoo)).stale
    except BuildError as error:
        warn(f"whether {DIST}/ is up to date cannot be told: {error.what}")
        return {}


def _refuse_own_folders(destination: str) -> None:
    if not destination.strip():
        raise BuildError("the destination is empty", fix="name a folder, or s3://bucket/prefix")
    folder = local_folder(destination)
    for own in (DIST, BUILD):
        if folder and folder.resolve().is_relative_to(Path(own).resolve()):
            raise BuildError(f"{destination} lies in {own}/, which the build writes", fix="name a folder outside it")


def _last_release(data: bytes, destination: str) -> Index:
    try:
        return parse_index(data, destination)
    except BuildError as error:
        raise BuildError(
            f"the destination has an {INDEX_NAME} that cannot be read, so it is not replaced",
            details=[error.summary.partition("; fix:")[0]],
            where=shown(destination),
            fix="name another destination, or remove that file",
        ) from None


def _left_out(name: str, entry: Entry) -> list[str]:
    """The files in an artifact's folder that are no part of it, less those that a file manager leaves."""
    folder = f"{DIST}/{name}"
    found = (Path(path).relative_to(folder) for path in files_below(folder) if path != folder)
    names = (path.as_posix() for path in found if path.name not in _CLUTTER)
    return [file for file in names if file not in entry["files"] and file != CHECKS_FILE]


def _send(
    storage: Storage, name: str, entry: Entry, last: Entry, release: Release, warn: Callable[[str], None]
) -> dict[str, str]:
    """Send those of an artifact's files that are not there yet, and return what the index must add to its entry."""
    local, files = Path(DIST, name), dict(entry["files"])
    try:
        # artifact.json holds the hash of every other file, so its own stands for them all. It is sent last.
        identity = files.pop(ARTIFACT_FILE)
        files |= {CHECKS_FILE: hash_file(local / CHECKS_FILE), ARTIFACT_FILE: identity}
        sizes = {file: (local / file).stat().st_size for file in files}
    except (KeyError, FileNotFoundError):
        raise _altered(f"a file of {local.as_posix()} is missing") from None
    folder = f"{name}/{identity}"
    there, sent = storage.listing(folder), False
    # checks.json has measured numbers, so the one that was published first stays, unless it is known to be damaged.
    checks = storage.read(f"{folder}/{CHECKS_FILE}", MAX_BYTES) if f"{folder}/{CHECKS_FILE}" in there else None
    recorded = last[CHECKS_HASH] if last.get("path") == folder else ""
    checks_hash = hash_bytes(checks) if checks and recorded in ("", hash_bytes(checks)) else ""
    for file, sha256 in files.items():
        found = there.get(f"{folder}/{file}")
        if found and (checks_hash if file == CHECKS_FILE else found.size == sizes[file]):
            continue
        try:
            storage.upload(local / file, f"{folder}/{file}", sha256)
        except SourceChanged:
            raise _altered(f"{local.as_posix()}/{file} does not have the hash that the index gives") from None
        if found:
            warn(f"the published {folder}/{file} was damaged, and was sent again")
        release.bytes_sent += sizes[file]
        sent = True
    (release.sent if sent else release.present).append(name)
    return {"path": folder, CHECKS_HASH: checks_hash or files[CHECKS_FILE]}


def _altered(what: str) -> BuildError:
    return BuildError(what, details=["the last release stands"], fix="run `doit`, and publish again")
