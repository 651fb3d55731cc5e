"""The index, the sums and the page: what `dist/` holds, all of it, and whether each artifact is up to date."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.engine.ledger import Ledger
from pipeline.jobs.orders import ARTIFACT_FILE, CHECKS_FILE
from pipeline.plan import DIST, Job
from pipeline.report.overview import arrange
from pipeline.report.page import render_page
from pipeline.store.digest import hash_bytes, write_atomically
from pipeline.store.files import json_bytes, read_json, subfolders

FORMAT = 1
INDEX, SUMS, PAGE = f"{DIST}/index.json", f"{DIST}/SHA256SUMS", f"{DIST}/index.html"
INDEX_FILES = (INDEX, SUMS, PAGE)

_CHECKS = ("equivalence", "backend")
_ARTIFACT_FIELDS = {"files": dict, "source": dict, "steps": list, "inputs": list, "outputs": list, "bytes": int}
_STEP_FIELDS = {"parameters": dict, "operators": dict, "changed": list, "declined": list, "warnings": list}


@dataclass(frozen=True, slots=True)
class Survey:
    stale: dict[str, str]
    """The folder of every artifact, with why it is out of date, if it is."""
    failures: list[dict[str, Any]]
    """The targets whose last build failed."""


def survey(ledger: Ledger) -> Survey:
    emits = {job.output: job for job in ledger.zoo.jobs.values() if job.kind == "emit"}
    failures = {folder: failure for folder, job in emits.items() if (failure := _failure(ledger, job))}
    stale = {}
    for folder in _artifact_folders():
        if folder in failures:
            stale[folder] = f"{failures[folder]['task']} failed"
        else:
            stale[folder] = _staleness(ledger, emits[folder]) if folder in emits else "it is no longer in the manifest"
    return Survey(stale, list(failures.values()))


def refresh_index(ledger: Ledger) -> Survey:
    """Bring the index, the sums and the page up to date, unless nothing that they tell has changed."""
    found, hashes, journal = survey(ledger), ledger.zoo.hashes, ledger.zoo.journal
    documents = [hashes.of(f"{folder}/{name}") for folder in found.stale for name in (ARTIFACT_FILE, CHECKS_FILE)]
    state = hash_bytes(
        json.dumps([found.stale, found.failures, documents, ledger.zoo.code.of_kind("report").parts]).encode()
    )
    if journal.tables["index"].get("written") != [state, *map(hashes.of, INDEX_FILES)]:
        Path(DIST).mkdir(exist_ok=True)
        for path, content in _render(found, ledger).items():
            if hashes.of(path) != hash_bytes(content):
                hashes.note(path, write_atomically(Path(path), content))
        journal.put("index", "written", [state, *map(hashes.of, INDEX_FILES)])
    return found


def _render(found: Survey, ledger: Ledger) -> dict[str, bytes]:
    artifacts, checks_by_path = [], {}
    for folder, reason in found.stale.items():
        artifact, checks = read_json(Path(folder, ARTIFACT_FILE)), read_json(Path(folder, CHECKS_FILE))
        if _is_readable(artifact):
            checks = {name: part if isinstance(part := checks.get(name), dict) else {} for name in _CHECKS}
            artifacts.append(_entry(folder, reason, artifact, checks, ledger))
            checks_by_path[artifacts[-1]["path"]] = checks
    index = {"format": FORMAT, "artifacts": artifacts, "failures": found.failures}
    sums = [f"{sha256}  {entry['path']}/{name}\n" for entry in artifacts for name, sha256 in entry["files"].items()]
    page = render_page(arrange(artifacts, checks_by_path, found.failures))
    return {SUMS: "".join(sums).encode(), INDEX: json_bytes(index), PAGE: page}


def _is_readable(artifact: dict[str, Any]) -> bool:
    """False for an artifact.json that was spoilt, and that this run was not asked to mend."""
    return (
        _fits(artifact, _ARTIFACT_FIELDS)
        and _fits(artifact["source"], {"operators": dict, "sha256": str})
        and all(_fits(step, _STEP_FIELDS) for step in artifact["steps"])
        and all(_fits(value, {"shape": list | None}) for value in artifact["inputs"] + artifact["outputs"])
    )


def _fits(table: object, fields: dict[str, Any]) -> bool:
    return isinstance(table, dict) and all(isinstance(table.get(name, ...), kind) for name, kind in fields.items())


def _entry(
    folder: str, reason: str, artifact: dict[str, Any], checks: dict[str, Any], ledger: Ledger
) -> dict[str, Any]:
    _, model, target = folder.split("/")
    files = artifact["files"] | {ARTIFACT_FILE: ledger.zoo.hashes.of(f"{folder}/{ARTIFACT_FILE}")}
    head = {"model": model, "target": target, "backend": artifact.get("backend"), "path": f"{model}/{target}"}
    verdicts = {name: part.get("verdict") for name, part in checks.items()}
    rest = {name: value for name, value in artifact.items() if name not in ("format", "files", *head)}
    status = {"stale": bool(reason), "stale_reason": reason, "verdicts": verdicts}
    return head | status | {"files": dict(sorted(files.items()))} | rest


def _artifact_folders() -> list[str]:
    folders = (folder for model in subfolders(DIST) for folder in subfolders(model))
    return [folder for folder in folders if "/." not in folder and os.path.isfile(f"{folder}/{ARTIFACT_FILE}")]


def _staleness(ledger: Ledger, emit: Job) -> str:
    if emit.name not in ledger.results:
        return ledger.standing(emit).reason
    return next((last["again"] for job in emit.chain() if "again" in (last := ledger.last(job.name))), "")


def _failure(ledger: Ledger, emit: Job) -> dict[str, Any] | None:
    assert emit.target
    chain = emit.chain()
    failed = next((job for job in chain if "failed" in ledger.last(job.name)), None)
    if failed is None:
        return None
    return {
        "model": emit.model.name,
        "target": emit.target.name,
        "backend": emit.target.backend,
        "task": failed.name,
        "kind": failed.kind,
        "reason": ledger.last(failed.name)["failed"],
        "steps": [job.step.use for job in chain if job.step],
        "jobs_passed": chain.index(failed),
    }
