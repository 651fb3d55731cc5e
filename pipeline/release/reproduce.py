"""Building again in an empty folder, reusing only downloads, and comparing every file with an index."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pipeline.artifact.description import ARTIFACT_FILE
from pipeline.artifact.index import Entry, Failure, Index, by_name, new_index
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError, require_known
from pipeline.manifest.candidate_paths import candidate_paths
from pipeline.manifest.model import Manifest
from pipeline.measure.timing import UNTIMED
from pipeline.release.index_diff import declared_causes, differing_files, first_divergence, paired_parts
from pipeline.release.index_reader import find_index, read_index
from pipeline.store.cache import NO_CACHE, SharedCache, cache_location
from pipeline.store.digest import copy_hashing, hash_if_file
from pipeline.store.storage import shown
from pipeline.util.paths import BUILD, DIST, INDEX, LAST_RUN, STATE

_DODO = "zoomake_reproduce.py"
_LARGEST_COPY = 1 << 20


@dataclass(frozen=True, slots=True)
class Reproduction:
    """How one artifact came out in the second build."""

    artifact: str
    status: Literal["same", "varies", "differs", "failed", "stale"]
    """It "varies" if all is the same but for files that cannot be made twice, and all that went into those is too.

    It is "stale" if it did not come out the same, and the index says that it is out of date.
    """
    task: str = ""
    """The first task whose bytes differ, or the one that failed."""
    files: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


def reproduce(
    location: str | None, models: Sequence[str], home: Path, warn: Callable[[str], None]
) -> list[Reproduction]:
    """Build again in the empty folder `home`, and compare with the index at `location`, or else with dist/."""
    with open_zoo(writable=False) as zoo:
        manifest = zoo.manifest
        emits = {folder.removeprefix(f"{DIST}/"): job for folder, job in zoo.artifacts.items()}
    expected = _chosen(read_index(INDEX if location is None else location), models, location or INDEX)
    altered = set()
    for name, entry in expected.items() if location is None else ():
        on_disk = {file: hash_if_file(f"{DIST}/{name}/{file}") for file in entry["files"]}
        if on_disk != entry["files"]:
            altered.add(name)
            entry["files"] = on_disk
    jobs = [emits[name] for name in expected if name in emits]
    built = new_index()
    if jobs:
        mirror = _mirror_zoo(manifest, home)
        _copy_downloads(manifest, (each for job in jobs for each in job.chain()), mirror, warn)
        _build_mirror(mirror, [job.name for job in jobs])
        built = find_index(str(mirror / INDEX)) or built
    entries, failures = by_name(built["artifacts"]), by_name(built["failures"])
    results = []
    for name, entry in expected.items():
        result = _compare(name, entry, failures.get(name), entries.get(name), emits.get(name))
        if result.status in ("varies", "differs") and name in altered:
            result = replace(result, status="differs", reasons=result.reasons if result.status == "differs" else [])
            result.reasons.append(f"its files in {DIST}/ were changed after the build")
        elif result.status not in ("same", "varies") and entry["stale"]:
            # An earlier manifest made it, so today's need not.
            result = replace(result, status="stale", reasons=[f"the index calls it stale: {entry['stale_reason']}"])
        results.append(result)
    return results


def _chosen(index: Index, models: Sequence[str], location: str) -> dict[str, Entry]:
    known = dict.fromkeys(entry["model"] for entry in index["artifacts"])
    if not known:
        raise BuildError(f"{shown(location)} lists no artifact to compare with", fix="run `doit` first")
    require_known("model", models, known, shown(location))
    return by_name(entry for entry in index["artifacts"] if not models or entry["model"] in models)


def _compare(
    name: str, expected: Entry, failure: Failure | None, entry: Entry | None, emit: EmitJob | None
) -> Reproduction:
    if emit is None:
        return Reproduction(name, "failed", reasons=["it is not in the manifest"])
    if failure:
        return Reproduction(name, "failed", failure["task"], reasons=[failure["reason"]])
    if not entry:
        return Reproduction(name, "failed", reasons=["the second build stopped before it; see the error above"])
    files = differing_files(expected, entry)
    if not files:
        return Reproduction(name, "same")
    stages = {part: first_divergence(old, new) for part, old, new in paired_parts(expected, entry)}
    places = ((check, stages.get(check.model.part)) for check in emit.checks)
    diverged = (check.chain_jobs[at] for check, at in places if at is not None)
    first, causes = next(diverged, emit), declared_causes(expected, entry)
    varying = []
    for _, old, new in paired_parts(expected, entry):
        if "unrepeatable" in new and old.get("unrepeatable") == new["unrepeatable"]:
            varying += new["unrepeatable"]["files"]
        elif "unrepeatable" in new:
            causes.append("the compiler was given another model, other samples or other settings")
    differing = [file for file in varying if file in files]
    if differing and first is emit and not causes and set(files) <= {*varying, ARTIFACT_FILE}:
        reason = (
            f"{', '.join(differing)} cannot be made twice, since the compiler's bytes differ from run to run; "
            "the model, the samples and the settings that went into it are the same"
        )
        return Reproduction(name, "varies", files=files, reasons=[reason])
    return Reproduction(name, "differs", first.name, files, causes)


def _mirror_zoo(manifest: Manifest, home: Path) -> Path:
    """Mirror the zoo's sources in `home`, and return the new zoo's folder.

    Parent folders are mirrored too, as far up as the manifest's paths reach with "..".
    """
    root = Path.cwd()
    height = min(max((path.split("/").count("..") for path in candidate_paths()), default=0), len(root.parents))
    sources = (source for model in manifest.models for _, source in model.declared_sources)
    # Weights may lie behind a link only if their model does.
    linked = {os.path.abspath(path) for source in sources if (path := source.local_model())}
    mirror = home
    for level in range(height, 0, -1):
        below = root.parts[-level]
        _mirror_folder(root.parents[level - 1], mirror, {below}, linked)
        mirror /= below
    records = [name for name in os.listdir() if name.startswith(".doit.db")]
    _mirror_folder(root, mirror, {BUILD, DIST, "__pycache__", _DODO, *records}, linked)
    # The user's own tasks may have left sources in build/.
    ours = {Path(STATE).name, Path(LAST_RUN).name, *(model.name for model in manifest.models)}
    _mirror_folder(root / BUILD, mirror / BUILD, ours, linked)
    return mirror


def _copy_downloads(manifest: Manifest, jobs: Iterable[AnyJob], mirror: Path, warn: Callable[[str], None]) -> None:
    """Copy the jobs' downloads from build/, or else from the shared cache. The build downloads the rest."""
    location = cache_location(manifest.cache)
    cache = SharedCache(location, writable=False, warn=warn) if location else None
    for path, sha256 in {path: pin for job in jobs for path, pin in job.downloads().items()}.items():
        (mirror / path).parent.mkdir(parents=True, exist_ok=True)
        # A copy, since onnx refuses weights behind a link.
        if not (os.path.isfile(path) and copy_hashing(Path(path), mirror / path) == sha256) and cache:
            cache.get_file(sha256, mirror / path)


def _build_mirror(mirror: Path, tasks: list[str]) -> None:
    """Run doit in the mirror, with its progress on stderr. dodo.py is imported for its settings, not its tasks."""
    lines = ["import dodo"] if (mirror / "dodo.py").is_file() else []
    lines += ["from pipeline.tasks import *", f"DOIT_CONFIG['default_tasks'] = {tasks!a}"]
    # Set last, since dodo.py may set them too.
    lines += ["import os", f"os.environ['ZOOMAKE_CACHE'] = {NO_CACHE!a}", "os.environ.pop('ZOOMAKE_CLUSTER', None)"]
    lines.append(f"os.environ[{UNTIMED!a}] = '1'")  # the bytes do not depend on this machine's speed
    (mirror / _DODO).write_text("\n".join(lines) + "\n", encoding="ascii")
    command = [sys.executable, "-m", "doit", "--file", _DODO, "--dir", ".", "--continue"]
    subprocess.run(command, cwd=mirror, stdout=sys.stderr, check=False)


def _mirror_folder(folder: Path, mirror: Path, without: Collection[str], linked: Collection[str]) -> None:
    """Small files are copied. Folders, large files and those in `linked` are linked, where the system allows."""
    mirror.mkdir(parents=True, exist_ok=True)
    for name in set(os.listdir(folder) if folder.is_dir() else ()).difference(without):
        source = folder / name
        with contextlib.suppress(PermissionError):  # the first build cannot have read it either
            if source.is_file() and source.stat().st_size <= _LARGEST_COPY and str(source) not in linked:
                shutil.copy(source, mirror / name)
            elif source.exists():
                _link(source, mirror / name)


def _link(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source, source.is_dir())
    except OSError:  # Windows asks for a privilege
        (shutil.copytree if source.is_dir() else shutil.copy)(source, link)
