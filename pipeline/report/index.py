"""Writing the index, the sums and the page."""

import json
from pathlib import Path
from types import NoneType
from typing import Any

from pipeline.engine.artifact import ARTIFACT_FILE, CHECKS_FILE, parts_of, read_accuracy, read_artifact, read_checks
from pipeline.engine.freshness import Freshness
from pipeline.report.overview import arrange
from pipeline.report.page import render_page
from pipeline.report.survey import Survey, survey
from pipeline.report.terminal import warn
from pipeline.store.digest import hash_bytes, write_atomically
from pipeline.store.files import backup_path, json_bytes, read_json
from pipeline.store.json_spec import is_valid
from pipeline.util.paths import DIST, INDEX, INDEX_FILES, PAGE, SUMS

FORMAT = 1

_INDEX = {"format": int, "artifacts": list, "failures": list}
_VALUES = [{"shape": (list, NoneType)}]
_ARTIFACT = {
    "source": {"operators": dict, "sha256": str},
    "steps": [{"parameters": dict, "operators": dict, "changed": list, "declined": list, "warnings": list}],
    "inputs": _VALUES,
    "outputs": _VALUES,
}


def refresh_index(freshness: Freshness) -> Survey:
    """Bring the index, the sums and the page up to date, unless nothing that they tell has changed."""
    found, hashes, journal = survey(freshness), freshness.zoo.hashes, freshness.zoo.journal
    documents = [hashes.of(f"{folder}/{name}") for folder in found.stale for name in (ARTIFACT_FILE, CHECKS_FILE)]
    state = hash_bytes(
        json.dumps([found.stale, found.failures, documents, freshness.zoo.code.of_action([__name__]).parts]).encode()
    )
    if journal.tables["index"].get("written") != [state, *map(hashes.of, INDEX_FILES)]:
        Path(DIST).mkdir(exist_ok=True)
        ours = "written" in journal.tables["index"] or is_valid(read_json(Path(INDEX)), _INDEX)
        for path, content in _render(found, freshness).items():
            if hashes.of(path) != hash_bytes(content):
                if not ours and hashes.of(path):
                    backup = Path(path).rename(backup_path(Path(path)))
                    warn(f"{path} was not written by zoomake, and is kept as {backup.name}")
                hashes.note(path, write_atomically(Path(path), content))
        journal.put("index", "written", [state, *map(hashes.of, INDEX_FILES)])
    return found


def _render(found: Survey, freshness: Freshness) -> dict[str, bytes]:
    artifacts = []
    for folder, reason in found.stale.items():
        artifact = read_artifact(folder)
        # Else it was spoilt, and this run was not asked to mend it.
        if all(is_valid(part, _ARTIFACT) for part in parts_of(artifact).values()):
            artifacts.append(_entry(folder, reason, artifact, freshness))
    index = {"format": FORMAT, "artifacts": artifacts, "failures": found.failures}
    sums = [f"{sha256}  {entry['path']}/{name}\n" for entry in artifacts for name, sha256 in entry["files"].items()]
    return {SUMS: "".join(sums).encode(), INDEX: json_bytes(index), PAGE: _page(artifacts, found.failures)}


def _page(artifacts: list[dict[str, Any]], failures: list[dict[str, Any]]) -> bytes:
    """Each part is shown as a model of its own."""
    shown, checks = [], {}
    for entry in artifacts:
        for part, own in parts_of(entry).items():
            shown.append(own | {"model": f"{entry['model']}/{part}", "part": part} if part else own)
            checks[entry["path"] + part] = read_checks(f"{DIST}/{entry['path']}", part)
    return render_page(arrange(shown, checks, failures))


def _entry(folder: str, reason: str, artifact: dict[str, Any], freshness: Freshness) -> dict[str, Any]:
    _, model, target = folder.split("/")
    files = artifact["files"] | {ARTIFACT_FILE: freshness.zoo.hashes.of(f"{folder}/{ARTIFACT_FILE}")}
    head = {"model": model, "target": target, "backend": artifact.get("backend"), "path": f"{model}/{target}"}
    rest = {name: value for name, value in artifact.items() if name not in ("format", "files", *head)}
    if "parts" in rest:
        rest["parts"] = {part: _verdicts(folder, part) | own for part, own in rest["parts"].items()}
    status = {"stale": bool(reason), "stale_reason": reason} | _verdicts(folder)
    return head | status | {"files": dict(sorted(files.items()))} | rest


def _verdicts(folder: str, part: str = "") -> dict[str, Any]:
    verdicts = {name: record.get("verdict") for name, record in read_checks(folder, part).items()}
    return {"verdicts": verdicts} | ({"accuracy": accuracy} if (accuracy := read_accuracy(folder, part)) else {})
