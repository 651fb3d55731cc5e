"""Fetch one artifact of a release into a folder, whole or not at all. It needs no zoo.

Every file must have the hash that the index gives. An earlier artifact in the folder is replaced, and other files stay.
"""

import argparse
import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from filelock import FileLock

from pipeline.artifact.install import install_artifact
from pipeline.artifact.records import ARTIFACT_FILE, CHECKS_FILE, read_artifact, read_checks, written_files
from pipeline.cli.common.index_reader import CHECKS_HASH, Entry, Index, place_of, read_index
from pipeline.cli.common.output import add_json_option, report
from pipeline.errors import BuildError, unknown
from pipeline.report.terminal import warn
from pipeline.store.digest import copy_hashing, hash_file
from pipeline.store.json_spec import FILE_PATH, is_valid
from pipeline.store.storage import Storage, local_folder, open_storage, shown, temporary_name
from pipeline.util.units import size_text

EXAMPLE = """
zoomake pull s3://bucket/releases detector:tensorrt /srv/models/detector
zoomake pull https://example.org/releases detector:onnx detector
"""

_REPUBLISH = "pull again; if that fails too, delete the file from the release and publish again"


@dataclass(slots=True)
class Pulled:
    model: str
    target: str
    folder: str
    files: dict[str, str]
    verdicts: dict[str, str]
    stale: bool
    changed: bool = False
    """False if the folder held this artifact already."""
    bytes_fetched: int = 0
    warnings: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="RELEASE", help="a release or a dist/: a folder, s3:// or http(s)://")
    parser.add_argument("artifact", metavar="MODEL:TARGET", help="the artifact")
    parser.add_argument("folder", metavar="FOLDER", help="where to put it")
    parser.add_argument("--allow-stale", action="store_true", help="take it even if the index calls it stale")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    pulled = pull(arguments.release, arguments.artifact, arguments.folder, allow_stale=arguments.allow_stale)
    name = f"{pulled.model}:{pulled.target}"
    done = f"pulled {name} into {pulled.folder} ({size_text(pulled.bytes_fetched)} fetched)"
    report(arguments, asdict(pulled), [done if pulled.changed else f"{pulled.folder} holds {name} already"])
    warn(*pulled.warnings)
    return 0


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
    held = {name for name, sha256 in entry["files"].items() if _hash(folder / name) == sha256}
    with _stage_beside(folder) as stage:
        checks = _fetch(storage, entry, CHECKS_FILE, entry[CHECKS_HASH], stage, release)
        if not all(read_checks(stage).values()):  # a dist/ and an older release give no hash for it
            raise BuildError(f"{entry['path']}/{CHECKS_FILE} is damaged", where=shown(release), fix=_REPUBLISH)
        if len(held) == len(entry["files"]) and _hash(folder / CHECKS_FILE) == checks:
            return pulled
        for name, sha256 in entry["files"].items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            if name not in held or copy_hashing(folder / name, stage / name) != sha256:
                _fetch(storage, entry, name, sha256, stage, release)
                pulled.bytes_fetched += (stage / name).stat().st_size
        if read_artifact(stage).get("files") != {k: v for k, v in entry["files"].items() if k != ARTIFACT_FILE}:
            what = f"the index and the {ARTIFACT_FILE} of {artifact} do not list the same files"
            raise BuildError(what, where=shown(release), fix="publish again")
        # A file that was edited after the last pull is the user's now.
        ours = written_files(str(folder), {}, lambda path: _hash(Path(path)))
        pulled.warnings += install_artifact(stage, folder, {name: True for name in ours if ours[name]}, whole=True)
    pulled.changed = True
    return pulled


def _entry(index: Index, artifact: str, release: str) -> Entry:
    name = artifact.replace(":", "/")
    if name not in index.artifacts:
        if failure := index.failures.get(name):
            what = f"the release has no {artifact}, as {failure['task']} failed: {failure['reason']}"
            raise BuildError(what, where=shown(release), fix="mend the build, and publish again")
        if not index.artifacts:
            raise BuildError("the index lists no artifact", where=shown(release), fix="run `doit` first")
        raise unknown("artifact", artifact, (each.replace("/", ":") for each in index.artifacts), shown(release))
    entry = index.artifacts[name]
    names = [*entry["files"], CHECKS_FILE]
    folders = {str(parent) for file in names for parent in PurePosixPath(file).parents}
    if not is_valid(entry.get("path"), FILE_PATH):
        flaw = 'its "path" does not stay inside the release'
    elif ARTIFACT_FILE not in names or len(folders.union(names)) != len(folders) + len(names):
        flaw = f'its "files" lack {ARTIFACT_FILE}, or their names clash'
    else:
        return entry
    raise BuildError(f"the index cannot be trusted for {artifact}: {flaw}", where=shown(release), fix="publish again")


def _replaceable(destination: str, place: str, entry: Entry) -> Path:
    """The folder's real path, if it can be swapped for another."""
    folder, release = Path(os.path.realpath(os.path.expanduser(destination))), local_folder(place)
    if "://" in destination or (os.path.lexists(folder) and not folder.is_dir()):
        problem = "is no folder on this machine"
    elif Path.cwd().is_relative_to(folder):
        problem = "is or holds the current folder, which cannot be replaced in one step"
    elif os.path.ismount(folder):
        problem = "is a mount point, which cannot be replaced in one step"
    elif release and (
        (stored := (release / entry["path"]).resolve()).is_relative_to(folder) or stored in folder.parents
    ):
        problem = "overlaps the release"
    else:
        return folder
    raise BuildError(f'"{shown(destination)}" {problem}', fix=f"name a folder of its own, such as {entry['model']}")


@contextlib.contextmanager
def _stage_beside(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system. Those of killed pulls are removed; a running pull holds its lock."""
    prefix = f".{folder.name[:50]}.pull"
    folder.parent.mkdir(parents=True, exist_ok=True)
    for lock in folder.parent.glob(f"{glob.escape(prefix)}.*.part/lock"):
        with contextlib.suppress(OSError):  # a lock's Timeout is one too
            with FileLock(lock, blocking=False):
                in_mid_swap = (lock.parent / "new.old").exists()  # then it holds what the folder did
            if not in_mid_swap:
                shutil.rmtree(lock.parent)
    home = folder.with_name(prefix + temporary_name())
    home.mkdir()
    try:
        with FileLock(home / "lock"):
            (home / "new").mkdir()
            if folder.is_dir():
                shutil.copymode(folder, home / "new")
            yield home / "new"
    finally:
        if folder.exists() or not (home / "new.old").exists():
            shutil.rmtree(home, ignore_errors=True)


def _fetch(storage: Storage, entry: Entry, name: str, sha256: str, stage: Path, release: str) -> str:
    """Returns the file's hash, which is `sha256` if that is given."""
    path = f"{entry['path']}/{name}"
    found = storage.download(path, stage / name)
    if found is None:
        raise BuildError(f"{path} is missing from the release", where=shown(release), fix="publish again")
    if sha256 and found != sha256:
        details = [f"its sha256 is {found}", f"the index gives {sha256}"]
        raise BuildError(f"{path} is damaged", details=details, where=shown(release), fix=_REPUBLISH)
    return found


def _hash(path: Path) -> str:
    return hash_file(path) if path.is_file() else ""
