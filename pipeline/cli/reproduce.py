"""Build again in an empty folder, reusing only downloads, and compare every file.

Where an artifact differs, the first step with other bytes is named. The exit status is 1 unless all are the same.
An entry that the index calls stale is not expected to be.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from pipeline.cli.common.candidate_paths import candidate_paths
from pipeline.cli.common.index_diff import declared_causes, differing_files, first_divergence, paired_parts
from pipeline.cli.common.index_reader import Entry, Index, find_index, read_index
from pipeline.cli.common.output import add_json_option, report
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError, require_known
from pipeline.manifest.model import Manifest
from pipeline.report.terminal import warn
from pipeline.store.cache import NO_CACHE, SharedCache, cache_location
from pipeline.store.digest import copy_hashing, hash_file
from pipeline.store.files import remove
from pipeline.store.storage import shown
from pipeline.util.paths import BUILD, DIST, INDEX, LAST_RUN, STATE

EXAMPLE = """
zoomake reproduce
zoomake reproduce s3://bucket/releases/index.json --model detector
"""


_DODO = "zoomake_reproduce.py"
_LARGEST_COPY = 1 << 20


@dataclass(frozen=True, slots=True)
class Reproduction:
    """How one artifact came out in the second build."""

    artifact: str
    status: Literal["same", "differs", "failed", "stale"]
    """It is "stale" if it is one that did not come out the same, and of which the index says that it is out of date."""
    task: str = ""
    """The first task whose bytes differ, or the one that failed."""
    files: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "index", metavar="INDEX", nargs="?", help="a published index.json (default: compare with dist/)"
    )
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help="only this model; may be repeated")
    parser.add_argument("--keep", action="store_true", help="leave the second build, for `zoomake diff`")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    home = Path(tempfile.mkdtemp(prefix="zoomake-reproduce-"))
    try:
        results = reproduce(arguments.index, arguments.model, home, warn)
    finally:
        kept = str(home) if arguments.keep and any(home.iterdir()) else None
        if not kept:
            remove(home)
    same = sum(result.status == "same" for result in results)
    lines = [line for result in results for line in _lines(result)]
    stale = sum(result.status == "stale" for result in results)
    total = f"{same} of {len(results) - stale} artifacts were reproduced byte for byte"
    lines.append(total + (f", not counting {stale} that the index calls stale" if stale else ""))
    lines += [f"the second build is in {kept}"] if kept else []
    report(arguments, {"artifacts": list(map(asdict, results)), "folder": kept}, lines)
    return int(not same or same + stale != len(results))


def _lines(result: Reproduction) -> Iterator[str]:
    yield f"{result.status:<8} {result.artifact}"
    if result.task:
        yield f"  {'first to differ' if result.files else 'in'}: {result.task}"
    if result.files:
        yield f"  files: {', '.join(result.files)}"
    yield from (f"  {reason}" for reason in result.reasons)


def reproduce(
    location: str | None, models: Sequence[str], home: Path, warn: Callable[[str], None]
) -> list[Reproduction]:
    """Build again in the empty folder `home`, and compare with the index at `location`, or else with dist/."""
    with open_zoo(writable=False) as zoo:
        manifest = zoo.manifest
        emits = {folder.removeprefix(f"{DIST}/"): job for folder, job in zoo.artifacts.items()}
    expected = _chosen(read_index(INDEX if location is None else location), models, location or INDEX)
    if location is None:
        expected = {name: _as_on_disk(name, entry) for name, entry in expected.items()}
    jobs = [emits[name] for name in expected if name in emits]
    built = Index()
    if jobs:
        mirror = _mirror_zoo(manifest, home)
        _copy_downloads(manifest, (each for job in jobs for each in job.chain()), mirror, warn)
        _build_mirror(mirror, [job.name for job in jobs])
        built = find_index(str(mirror / INDEX)) or built
    return [_excused(_compare(name, entry, built, emits.get(name)), entry) for name, entry in expected.items()]


def _chosen(index: Index, models: Sequence[str], location: str) -> dict[str, Entry]:
    known = dict.fromkeys(entry["model"] for entry in index.artifacts.values())
    if not known:
        raise BuildError(f"{shown(location)} lists no artifact to compare with", fix="run `doit` first")
    require_known("model", models, known, shown(location))
    return {name: entry for name, entry in index.artifacts.items() if not models or entry["model"] in models}


def _as_on_disk(name: str, entry: Entry) -> Entry:
    paths = {file: f"{DIST}/{name}/{file}" for file in entry["files"]}
    files = {file: hash_file(path) for file, path in paths.items() if os.path.isfile(path)}
    return entry | {"files": files, "altered": files != entry["files"]}


def _excused(result: Reproduction, expected: Entry) -> Reproduction:
    """A stale artifact was made by an earlier manifest, so today's need not give it."""
    if result.status == "same" or not expected["stale"] or expected.get("altered"):
        return result
    return replace(result, status="stale", reasons=[f"the index calls it stale: {expected['stale_reason']}"])


def _compare(name: str, expected: Entry, built: Index, emit: EmitJob | None) -> Reproduction:
    if emit is None:
        return Reproduction(name, "failed", reasons=["it is not in the manifest"])
    if failure := built.failures.get(name):
        return Reproduction(name, "failed", failure["task"], reasons=[failure["reason"]])
    if name not in built.artifacts:
        return Reproduction(name, "failed", reasons=["the second build stopped before it; see the error above"])
    entry = built.artifacts[name]
    if not (files := differing_files(expected, entry)):
        return Reproduction(name, "same")
    reasons = declared_causes(expected, entry)
    if expected.get("altered"):
        reasons.append(f"its files in {DIST}/ were changed after the build")
    stages = {part: first_divergence(old, new) for part, old, new in paired_parts(expected, entry)}
    diverged = (check.chain_jobs[at] for check in emit.checks if (at := stages.get(check.model.part)) is not None)
    return Reproduction(name, "differs", next(diverged, emit).name, files, reasons)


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
