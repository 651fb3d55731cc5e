"""Writing the index, the sums and the page."""

import json
from pathlib import Path
from types import NoneType
from typing import Any

from pipeline.artifact.records import ARTIFACT_FILE, CHECKS_FILE, parts_of, read_artifact
from pipeline.engine.freshness import Freshness
from pipeline.engine.own_code import REPORT_CODE
from pipeline.report.survey import Survey, survey, unreadable
from pipeline.report.terminal import warn
from pipeline.report.verdicts import Checks
from pipeline.store.digest import hash_bytes, write_atomically
from pipeline.store.files import backup_path, json_bytes, read_json
from pipeline.store.json_spec import ANY_TEXT, is_valid
from pipeline.util.paths import DIST, INDEX, INDEX_FILES, PAGE, SUMS

FORMAT = 1

_INDEX = {"format": int, "artifacts": list, "failures": list}
_VALUES = [{"name": str, "type": str, "shape": (list, NoneType)}]
_OPERATORS = {ANY_TEXT: int}
_LINES = {"changed": [str], "declined": [str], "warnings": [str]}
_ARTIFACT = {
    "source": {"operators": _OPERATORS, "sha256": str},
    "steps": [{"use": str, "parameters": dict, "operators": _OPERATORS, **_LINES}],
    "inputs": _VALUES,
    "outputs": _VALUES,
}


def refresh_index(freshness: Freshness) -> Survey:
    """Bring the index, the sums and the page up to date, unless nothing that they tell has changed."""
    found, hashes, journal = survey(freshness), freshness.zoo.hashes, freshness.zoo.journal
    documents = [hashes.of(f"{folder}/{name}") for folder in found.stale for name in (ARTIFACT_FILE, CHECKS_FILE)]
    code = freshness.zoo.code.of_own(REPORT_CODE).parts
    state = hash_bytes(json.dumps([found.stale, found.failures, found.unbuilt, documents, code]).encode())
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
    from pipeline.report.overview import arrange  # a run with nothing to do does not come here
    from pipeline.report.page import render_page

    artifacts, checks, failures = [], {}, list(found.failures)
    for folder, reason in found.stale.items():
        artifact = read_artifact(folder)
        if all(is_valid(part, _ARTIFACT) for part in parts_of(artifact).values()):
            own = Checks.read(folder)
            artifacts.append(_entry(folder, reason, artifact, own, freshness))
            checks[artifacts[-1]["path"]] = own
        elif emit := freshness.zoo.artifacts.get(folder):
            failure = unreadable(emit)
            warn(f"{folder} is listed as failed: {failure['reason']}")
            if all((each["model"], each["target"]) != (emit.model.name, emit.target.name) for each in failures):
                failures.append(failure)
    index = {"format": FORMAT, "artifacts": artifacts, "failures": failures}
    if found.unbuilt:
        index["unbuilt"] = [{"model": model, "target": target} for model, target, _ in found.unbuilt]
    sums = [f"{sha256}  {entry['path']}/{name}\n" for entry in artifacts for name, sha256 in entry["files"].items()]
    page = render_page(arrange(artifacts, checks, failures, found.unbuilt))
    return {SUMS: "".join(sums).encode(), INDEX: json_bytes(index), PAGE: page}


def _entry(folder: str, reason: str, artifact: dict[str, Any], checks: Checks, freshness: Freshness) -> dict[str, Any]:
    _, model, target = folder.split("/")
    files = artifact["files"] | {ARTIFACT_FILE: freshness.zoo.hashes.of(f"{folder}/{ARTIFACT_FILE}")}
    head = {"model": model, "target": target, "backend": artifact.get("backend"), "path": f"{model}/{target}"}
    rest = {name: value for name, value in artifact.items() if name not in ("format", "files", *head)}
    if "" not in parts_of(artifact):
        rest["parts"] = {part: checks.parts.get(part, checks).summary | own for part, own in rest["parts"].items()}
    status = {"stale": bool(reason), "stale_reason": reason} | checks.summary
    return head | status | {"files": dict(sorted(files.items()))} | rest
