"""Building an index's artifacts again from nothing but downloads, and comparing every file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipeline.engine.plan import Job
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError, require_known
from pipeline.nightly.comparison import declared_causes, differing_files, first_divergence
from pipeline.nightly.indexes import Entry, Index, find_index, read_index
from pipeline.nightly.twin import build_twin, lend_downloads, make_twin
from pipeline.store.digest import hash_file
from pipeline.store.storage import shown
from pipeline.util.paths import DIST, INDEX


@dataclass(frozen=True, slots=True)
class Finding:
    artifact: str
    status: Literal["same", "differs", "failed"]
    task: str = ""
    """The first task whose bytes differ, or the one that failed."""
    files: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


def reproduce(location: str | None, models: Sequence[str], home: Path, warn: Callable[[str], None]) -> list[Finding]:
    """Compare with the index at `location`, or else with the files in `dist/`. `home` is an empty folder."""
    with open_zoo(writable=False) as zoo:
        manifest = zoo.manifest
        emits = {job.output.removeprefix(f"{DIST}/"): job for job in zoo.jobs.values() if job.kind == "emit"}
    expected = _chosen(read_index(INDEX if location is None else location), models, location or INDEX)
    if location is None:
        expected = {name: _as_on_disk(name, entry) for name, entry in expected.items()}
    jobs = [emits[name] for name in expected if name in emits]
    built = Index()
    if jobs:
        twin = make_twin(manifest, home)
        lend_downloads(manifest, (job.model for job in jobs), twin, warn)
        build_twin(twin, [job.name for job in jobs])
        built = find_index(str(twin / INDEX)) or built
    return [_finding(name, entry, built, emits.get(name)) for name, entry in expected.items()]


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


def _finding(name: str, expected: Entry, built: Index, emit: Job | None) -> Finding:
    if emit is None:
        return Finding(name, "failed", reasons=["it is not in the manifest"])
    if failure := built.failures.get(name):
        return Finding(name, "failed", failure["task"], reasons=[failure["reason"]])
    if name not in built.artifacts:
        return Finding(name, "failed", reasons=["the second build stopped before it; see the error above"])
    entry = built.artifacts[name]
    if not (files := differing_files(expected, entry)):
        return Finding(name, "same")
    reasons = declared_causes(expected, entry)
    if expected["stale"]:
        reasons.append(f"the index calls it stale: {expected['stale_reason']}")
    if expected.get("altered"):
        reasons.append(f"its files in {DIST}/ were changed after the build")
    stage = first_divergence(expected, entry)
    return Finding(name, "differs", (emit if stage is None else emit.chain()[stage]).name, files, reasons)
