"""Sending dist/ to a folder or to S3, so that a reader never meets half a release."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.artifact.checks import CHECKS_FILE
from pipeline.artifact.description import ARTIFACT_FILE
from pipeline.artifact.index import MAX_BYTES, Entry, Index, Signature, by_name, new_index, parse_index
from pipeline.engine.freshness import Freshness
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.release.bom import BOM_FILE, bill_of_materials
from pipeline.release.index_reader import INDEX_NAME, read_index
from pipeline.release.signing import PIN_FILE, SIGNATURE_FILE, PrivateKey
from pipeline.report.survey import survey
from pipeline.store.digest import hash_bytes
from pipeline.store.files import files_below, json_bytes
from pipeline.store.modes import make_executable
from pipeline.store.storage import FileInfo, SourceChanged, Storage, local_folder, open_storage, shown
from pipeline.util.paths import BUILD, DIST, INDEX, JOURNAL, MANIFEST_FILE
from pipeline.util.text import quoted, some_quoted

_CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(slots=True)
class Release:
    """What became of each artifact, named "model/target", when a release was published."""

    sent: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """In the manifest, but failed or not built. The previous release's entry stays in the index, marked stale."""
    missing: list[str] = field(default_factory=list)
    """In the manifest, but neither in dist/ nor in the previous release."""
    dropped: list[str] = field(default_factory=list)
    """In the previous release, but no longer in the manifest. They leave the index, and their files stay."""
    bytes_sent: int = 0
    signed_by: str | None = None
    """The fingerprint of the key."""


def publish(
    destination: str, warn: Callable[[str], None], *, key_file: str | None = None, unsigned: bool = False
) -> Release:
    """Send dist/ to `destination`, and replace its index last.

    Each file is hashed as it is sent, so no lock is needed, and a task of the build itself may publish.
    """
    _refuse_own_folders(destination)
    key = None if key_file is None else PrivateKey.read(key_file)
    index, release = read_index(INDEX), Release(signed_by=key.public.fingerprint if key else None)
    storage = open_storage(destination, durable=True)
    before = storage.read(INDEX_NAME, MAX_BYTES + 1)
    last_index = new_index() if before is None else _last_release(before, destination)
    last = by_name(last_index["artifacts"])
    last_signature = _own_signature(last_index, before or b"", key, warn)
    if "signature" in last_index and not key and not unsigned:
        what = "the release is signed, and whoever pulled it with its key would refuse an unsigned one"
        raise BuildError(what, where=shown(destination), fix="add --sign KEY.pem, or --unsigned to drop the signature")
    failures = by_name(index["failures"])
    entries = by_name(index["artifacts"])
    declared, behind = _zoo_state(index, warn)
    for name, entry in entries.items():
        if reason := entry["stale_reason"] or behind.get(f"{DIST}/{name}"):
            warn(f"{name} is published as stale: {reason}")
            entry.update({"stale": True, "stale_reason": reason})
        _warn_of_own_files(name, entry, warn)
        _send(storage, name, entry, last.get(name), release, warn)
        if key:
            _sign(storage, name, entry, key)
        if root := local_folder(destination):
            for file in entry["files"].keys() & entry.get("executable", ()):
                with contextlib.suppress(OSError):  # not every file system has the bit, and `pull` reads the index
                    make_executable(root / entry["path"] / file)
    for name in [name for name in declared if name not in entries]:
        if name in last:
            reason = f"{failures[name]['task']} failed" if name in failures else "it was not built"
            entries[name] = last[name]
            entries[name].update({"stale": True, "stale_reason": reason})
            release.kept.append(name)
            if not last_signature:  # anyone could have written this entry, so the key must not vouch for it
                entries[name].pop("signature_sha256", None)
        else:
            release.missing.append(name)
    release.dropped = [name for name in last if name not in entries]
    if not entries:
        raise BuildError(f"{DIST}/ holds no artifact to publish", fix="run `doit` first")
    artifacts = sorted(entries.values(), key=lambda entry: (entry["model"], entry["target"]))
    new = new_index(artifacts, index["failures"])
    new["bom_sha256"] = _write_if_changed(storage, BOM_FILE, bill_of_materials(artifacts))
    if key:
        new["signature"] = key.sign_index(new, last_signature)
    _write_if_changed(storage, INDEX_NAME, json_bytes(new))
    return release


def _own_signature(index: Index, data: bytes, key: PrivateKey | None, warn: Callable[[str], None]) -> Signature | None:
    """The signature of the last release, if this key made it."""
    if not key or "signature" not in index:
        return None
    if key.public.has_signed(data):
        return index["signature"]
    if index["signature"]["key"] == key.public.fingerprint:
        warn(f"the last {INDEX_NAME} was changed after it was signed; find out who else writes to the release")
    else:
        warn("the last release was signed with another key; whoever pulled it needs the new one, and --forget-key")
    return None


def _sign(storage: Storage, name: str, entry: Entry, key: PrivateKey) -> None:
    if taken := [file for file in entry["files"] if file.partition("/")[0].lower() in (SIGNATURE_FILE, PIN_FILE)]:
        what = f"{name} cannot be signed, since its own file {quoted(taken[:1])} has a name that signing needs"
        raise BuildError(what, details=["the last release stands"], fix="give the side file another name")
    bundle = key.sign_artifact(name, {**entry["files"], CHECKS_FILE: entry["checks_sha256"]})
    entry["signature_sha256"] = _write_if_changed(storage, f"{entry['path']}/{SIGNATURE_FILE}", bundle)


def _write_if_changed(storage: Storage, name: str, data: bytes) -> str:
    """Returns the sha256. The file is read anew, since another publisher may have replaced it meanwhile."""
    if storage.read(name, len(data) + 1) != data:
        storage.write(name, data)
    return hash_bytes(data)


def _zoo_state(index: Index, warn: Callable[[str], None]) -> tuple[list[str], dict[str, str]]:
    """The targets that the release should have, and why each artifact is out of date, by its folder.

    The index knows nothing of edits since the last build, but it is all there is for a dist/ that was built elsewhere.
    """
    built_here = os.path.exists(JOURNAL)
    if built_here or os.path.exists(MANIFEST_FILE):
        try:
            with open_zoo(writable=False) as zoo:
                declared = [folder.removeprefix(f"{DIST}/") for folder in zoo.artifacts]
                return declared, survey(Freshness(zoo)).stale if built_here else {}
        except BuildError as error:
            warn(f"whether {DIST}/ is up to date cannot be told: {error.what}")
    return [*by_name(index["failures"]), *by_name(index.get("unbuilt", []))], {}


def _refuse_own_folders(destination: str) -> None:
    if not destination.strip():
        raise BuildError("the destination is empty", fix="name a folder, or s3://bucket/prefix")
    folder = local_folder(destination)
    for own in (DIST, BUILD):
        if folder and folder.resolve().is_relative_to(Path(own).resolve()):
            raise BuildError(f"{destination} lies in {own}/, which the build writes", fix="name a folder outside it")


def _last_release(data: bytes, destination: str) -> Index:
    try:
        return parse_index(data, shown(destination))
    except BuildError as error:
        raise BuildError(
            f"the destination has an {INDEX_NAME} that cannot be read, so it is not replaced",
            details=[error.summary.partition("; fix:")[0]],
            where=shown(destination),
            fix="name another destination, or remove that file",
        ) from None


def _warn_of_own_files(name: str, entry: Entry, warn: Callable[[str], None]) -> None:
    """Those in an artifact's folder that are no part of it, less those that a file manager leaves."""
    folder = f"{DIST}/{name}"
    found = (Path(path).relative_to(folder) for path in files_below(folder) if path != folder)
    names = (path.as_posix() for path in found if path.name not in _CLUTTER)
    if left_out := [file for file in names if file not in entry["files"] and file != CHECKS_FILE]:
        warn(
            f"{folder} holds {some_quoted(left_out)}, which the release leaves out; "
            f"to ship a file with the model, move it out of {DIST}/ and list it under `files` in {MANIFEST_FILE}"
        )


def _send(
    storage: Storage, name: str, entry: Entry, last: Entry | None, release: Release, warn: Callable[[str], None]
) -> None:
    """Send those of an artifact's files that are not there yet, and put their place into its entry."""
    local, files = Path(DIST, name), dict(entry["files"])
    try:
        # artifact.json holds the hash of every other file, so its own stands for them all. It is sent last.
        identity = files.pop(ARTIFACT_FILE)
        checks = (local / CHECKS_FILE).read_bytes()
        files |= {CHECKS_FILE: hash_bytes(checks), ARTIFACT_FILE: identity}
        sizes = {file: (local / file).stat().st_size for file in files}
    except (KeyError, FileNotFoundError):
        raise _altered(f"a file of {local.as_posix()} is missing") from None
    folder, there, checks_hash = _place(storage, f"{name}/{identity}", checks, last)
    sent = False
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
    entry.update({"path": folder, "checks_sha256": checks_hash or files[CHECKS_FILE]})


def _place(storage: Storage, first: str, checks: bytes, last: Entry | None) -> tuple[str, dict[str, FileInfo], str]:
    """An artifact's folder in the release, the files there, and the hash of its checks.json if that can stay.

    A reader may be following an earlier index, so a sound file is never replaced. The same files with other findings go
    to a folder of their own.
    """
    other = f"{first}-{hash_bytes(checks)[:16]}"
    latest = [last["path"]] if last and last["path"].startswith(f"{first}-") else []
    for folder in dict.fromkeys([*latest, first, other]):
        there, path = storage.listing(folder), f"{folder}/{CHECKS_FILE}"
        published = (storage.read(path, MAX_BYTES) if path in there else None) or b""
        recorded = last["checks_sha256"] if last and last["path"] == folder else ""
        findings = _findings(published)
        is_sound = findings and recorded in ("", hash_bytes(published))
        if is_sound and findings == _findings(checks):
            return folder, there, hash_bytes(published)
        if not is_sound and folder in (first, other):
            break
    return folder, there, ""


def _findings(checks: bytes) -> object:
    """A checks.json less the errors measured on each output, whose last digits vary from one CPU to the next."""

    def without_errors(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key != "max_abs_error"}

    try:
        return json.loads(checks, object_hook=without_errors)
    except (ValueError, RecursionError):
        return None


def _altered(what: str) -> BuildError:
    return BuildError(what, details=["the last release stands"], fix="run `doit`, and publish again")
