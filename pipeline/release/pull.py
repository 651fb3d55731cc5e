"""Fetching one artifact of a release into a folder, whole or not at all. It needs no zoo."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.artifact.checks import CHECKS_FILE, Checks
from pipeline.artifact.description import ARTIFACT_FILE, read_artifact, written_files
from pipeline.artifact.index import MAX_BYTES, Entry, Index, by_name, parse_index
from pipeline.artifact.install import install_artifact, stage_beside
from pipeline.errors import BuildError, unknown
from pipeline.release.index_reader import index_bytes, place_of
from pipeline.release.pinned_key import pin_for
from pipeline.release.signing import PIN_FILE, SIGNATURE_FILE, is_from_zoomake
from pipeline.store.digest import copy_hashing, hash_if_file
from pipeline.store.files import install_files
from pipeline.store.json_spec import FilePath, is_valid
from pipeline.store.modes import make_executable
from pipeline.store.storage import Oversized, Storage, local_folder, open_storage, shown
from pipeline.util.units import size_text

_REPUBLISH = "pull again; if that fails too, delete the file from the release and publish again"


@dataclass(slots=True)
class Pulled:
    model: str
    target: str
    folder: str
    files: dict[str, str]
    verdicts: dict[str, str | None]
    stale: bool
    changed: bool = False
    """False if the folder held this artifact already."""
    bytes_fetched: int = 0
    signed_by: str | None = None
    """The fingerprint of the key, if one was checked."""
    warnings: list[str] = field(default_factory=list)


def pull(
    release: str,
    artifact: str,
    destination: str,
    *,
    allow_stale: bool = False,
    key_file: str | None = None,
    forget_key: bool = False,
    allow_older: bool = False,
) -> Pulled:
    place, folder = place_of(release), Path(os.path.realpath(os.path.expanduser(destination)))
    pin = pin_for(folder, key_file, forget=forget_key)
    data = index_bytes(release)
    index = parse_index(data, shown(release))
    if pin:
        pin = pin.accept(index, data, shown(release), allow_older=allow_older)
    entry = _entry(index, artifact, release)
    _require_replaceable(folder, destination, place, entry)
    pulled = Pulled(entry["model"], entry["target"], destination, entry["files"], entry["verdicts"], entry["stale"])
    if pin:
        if "signature_sha256" not in entry:
            what = f"{artifact} was kept from a release that this key did not sign"
            raise BuildError(what, where=shown(release), fix="build it, and publish again with --sign")
        pulled.signed_by = pin.key.fingerprint
    if entry["stale"]:
        stale = f"{artifact} is stale: {entry['stale_reason'] or 'the index gives no reason'}"
        if not allow_stale:
            raise BuildError(stale, where=shown(release), fix="build and publish it again, or add --allow-stale")
        pulled.warnings.append(stale)
    storage = open_storage(place)
    held = {name for name, sha256 in entry["files"].items() if hash_if_file(folder / name) == sha256}
    executable = [name for name in entry.get("executable", ()) if name in entry["files"]]
    is_whole = len(held) == len(entry["files"]) and all(os.access(folder / name, os.X_OK) for name in executable)
    with stage_beside(folder, folder) as stage:
        stage.mkdir()
        checks = _fetch(storage, entry, CHECKS_FILE, entry["checks_sha256"], stage, release)
        found = Checks.read(stage)
        if not (found.equivalence and found.backend):  # a dist/ and an older release give no hash for it
            raise BuildError(f"{entry['path']}/{CHECKS_FILE} is damaged", where=shown(release), fix=_REPUBLISH)
        if "signature_sha256" in entry:
            _fetch(storage, entry, SIGNATURE_FILE, entry["signature_sha256"], stage, release)
        if pin:
            (stage / PIN_FILE).write_bytes(pin.to_bytes())
        signing = _signing_files(folder)
        pulled.changed = not is_whole or hash_if_file(folder / CHECKS_FILE) != checks
        if not pulled.changed and signing.keys() == _signing_files(stage).keys():
            if signing != _signing_files(stage):  # a later release with the same artifact: no need to copy it
                install_files({stage / name: folder / name for name in signing})
            return pulled
        for name, sha256 in entry["files"].items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if name not in held or copy_hashing(folder / name, stage / name) != sha256:
                _fetch(storage, entry, name, sha256, stage, release)
                pulled.bytes_fetched += (stage / name).stat().st_size
        for name in executable:
            make_executable(stage / name)
        described = read_artifact(stage)
        if not described or {**described["files"], ARTIFACT_FILE: entry["files"][ARTIFACT_FILE]} != entry["files"]:
            what = f"the index and the {ARTIFACT_FILE} of {artifact} do not list the same files"
            raise BuildError(what, where=shown(release), fix="publish again")
        # A file that was edited after the last pull is the user's now.
        ours = written_files(str(folder), {}, hash_if_file)
        written = dict.fromkeys([*(name for name in ours if ours[name]), *signing], True)
        pulled.warnings += install_artifact(stage, folder, written, whole=True)
    return pulled


def _signing_files(folder: Path) -> dict[str, str]:
    """The hashes of those that a pull put there."""
    names = [PIN_FILE, SIGNATURE_FILE] if is_from_zoomake(folder / SIGNATURE_FILE) else [PIN_FILE]
    return {name: sha256 for name in names if (sha256 := hash_if_file(folder / name))}


def _entry(index: Index, artifact: str, release: str) -> Entry:
    name, entries = artifact.replace(":", "/"), by_name(index["artifacts"])
    if name not in entries:
        if failure := by_name(index["failures"]).get(name):
            what = f"the release has no {artifact}, as {failure['task']} failed: {failure['reason']}"
            raise BuildError(what, where=shown(release), fix="mend the build, and publish again")
        if not entries:
            raise BuildError("the index lists no artifact", where=shown(release), fix="run `doit` first")
        raise unknown("artifact", artifact, (each.replace("/", ":") for each in entries), shown(release))
    entry = entries[name]
    names = [*entry["files"], CHECKS_FILE, PIN_FILE]
    if "signature_sha256" in entry:
        names.append(SIGNATURE_FILE)
    folders = {str(parent) for file in names for parent in PurePosixPath(file).parents}
    if not is_valid(entry["path"], FilePath):
        flaw = 'its "path" does not stay inside the release'
    elif ARTIFACT_FILE not in names or len(folders.union(names)) != len(folders) + len(names):
        flaw = f'its "files" lack {ARTIFACT_FILE}, or their names clash'
    else:
        return entry
    raise BuildError(f"the index cannot be trusted for {artifact}: {flaw}", where=shown(release), fix="publish again")


def _require_replaceable(folder: Path, destination: str, place: str, entry: Entry) -> None:
    release = local_folder(place)
    stored = (release / entry["path"]).resolve() if release else None
    if "://" in destination or (os.path.lexists(folder) and not folder.is_dir()):
        problem = "is no folder on this machine"
    elif Path.cwd().is_relative_to(folder):
        problem = "is or holds the current folder, which cannot be replaced in one step"
    elif os.path.ismount(folder):
        problem = "is a mount point, which cannot be replaced in one step"
    elif stored and (stored.is_relative_to(folder) or stored in folder.parents):
        problem = "overlaps the release"
    else:
        return
    raise BuildError(f'"{shown(destination)}" {problem}', fix=f"name a folder of its own, such as {entry['model']}")


def _fetch(storage: Storage, entry: Entry, name: str, sha256: str, stage: Path, release: str) -> str:
    """Returns the file's hash, which is `sha256` if that is given."""
    path = f"{entry['path']}/{name}"
    # The index gives the size of the model's and the side files together, so none of them can be larger.
    most = MAX_BYTES if name in (ARTIFACT_FILE, CHECKS_FILE, SIGNATURE_FILE) else entry["bytes"] or None
    try:
        found = storage.download(path, stage / name, most)
    except Oversized:
        details = [f"it is larger than the {size_text(most or 0)} that it can have"]
        raise BuildError(f"{path} is damaged", details=details, where=shown(release), fix=_REPUBLISH) from None
    if found is None:
        raise BuildError(f"{path} is missing from the release", where=shown(release), fix="publish again")
    if sha256 and found != sha256:
        details = [f"its sha256 is {found}", f"the index gives {sha256}"]
        raise BuildError(f"{path} is damaged", details=details, where=shown(release), fix=_REPUBLISH)
    return found
