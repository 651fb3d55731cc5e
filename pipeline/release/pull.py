"""Fetching one artifact of a release into a folder, whole or not at all. It needs no zoo."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.artifact.checks import CHECKS_FILE, Checks
from pipeline.artifact.description import ARTIFACT_FILE, read_artifact, written_files
from pipeline.artifact.index import MAX_BYTES, Entry, Index, by_name
from pipeline.artifact.install import install_artifact, stage_beside
from pipeline.errors import BuildError, unknown
from pipeline.release.index_reader import place_of, read_index
from pipeline.store.digest import copy_hashing, hash_if_file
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
    warnings: list[str] = field(default_factory=list)


def pull(release: str, artifact: str, destination: str, *, allow_stale: bool = False) -> Pulled:
    place = place_of(release)
    entry = _entry(read_index(release), artifact, release)
    folder = _replaceable(destination, place, entry)
    pulled = Pulled(entry["model"], entry["target"], destination, entry["files"], entry["verdicts"], entry["stale"])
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
        if is_whole and hash_if_file(folder / CHECKS_FILE) == checks:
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
        pulled.warnings += install_artifact(stage, folder, {name: True for name in ours if ours[name]}, whole=True)
    pulled.changed = True
    return pulled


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
    names = [*entry["files"], CHECKS_FILE]
    folders = {str(parent) for file in names for parent in PurePosixPath(file).parents}
    if not is_valid(entry["path"], FilePath):
        flaw = 'its "path" does not stay inside the release'
    elif ARTIFACT_FILE not in names or len(folders.union(names)) != len(folders) + len(names):
        flaw = f'its "files" lack {ARTIFACT_FILE}, or their names clash'
    else:
        return entry
    raise BuildError(f"the index cannot be trusted for {artifact}: {flaw}", where=shown(release), fix="publish again")


def _replaceable(destination: str, place: str, entry: Entry) -> Path:
    """The folder's real path, if it can be swapped for another."""
    folder, release = Path(os.path.realpath(os.path.expanduser(destination))), local_folder(place)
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
        return folder
    raise BuildError(f'"{shown(destination)}" {problem}', fix=f"name a folder of its own, such as {entry['model']}")


def _fetch(storage: Storage, entry: Entry, name: str, sha256: str, stage: Path, release: str) -> str:
    """Returns the file's hash, which is `sha256` if that is given."""
    path = f"{entry['path']}/{name}"
    # The index gives the size of the model's and the side files together, so none of them can be larger.
    most = MAX_BYTES if name in (ARTIFACT_FILE, CHECKS_FILE) else entry["bytes"] or None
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
