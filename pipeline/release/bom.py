"""A release's bill of materials, in CycloneDX 1.6. It has no time stamp, so equal releases have equal ones."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from pipeline.artifact.description import ARTIFACT_FILE, parts_of
from pipeline.artifact.index import Entry
from pipeline.store.digest import SHA256
from pipeline.store.files import json_bytes

BOM_FILE = "bom.cdx.json"
_MODEL = "machine-learning-model"

_Component = dict[str, Any]


def bill_of_materials(entries: Sequence[Entry]) -> bytes:
    tools = {_tool_reference(*tool): tool for entry in entries for tool in entry["libraries"].items()}
    libraries = [
        {"type": "library", "bom-ref": reference, "name": name, "version": version, "scope": "excluded"}
        for reference, (name, version) in sorted(tools.items())
    ]
    dependencies = [
        {"ref": _name(entry), "dependsOn": sorted(_tool_reference(*tool) for tool in entry["libraries"].items())}
        for entry in entries
    ]
    return json_bytes(
        {
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {"tools": {"components": [{"type": "application", "name": "zoomake"}]}},
            "components": [*map(_artifact, entries), *libraries],
            "dependencies": dependencies,
        }
    )


def _artifact(entry: Entry) -> _Component:
    parts = parts_of(entry)
    facts = [("backend", entry["backend"]), ("path", entry["path"])]
    facts += [(f"verdict:{check}", verdict) for check, verdict in entry["verdicts"].items() if verdict]
    if entry["stale"]:
        facts.append(("stale", entry["stale_reason"]))
    for part, record in parts.items():
        for number, step in enumerate(record["steps"], 1):
            label = ":".join(filter(None, ["step", part, str(number)]))
            facts.append((label, json.dumps({"use": step["use"], **step["parameters"]}, ensure_ascii=False)))
    component = {
        "type": _MODEL,
        "bom-ref": _name(entry),
        "name": _name(entry),
        "version": entry["files"].get(ARTIFACT_FILE, ""),
        "hashes": _hashes(entry["files"].get(ARTIFACT_FILE)),
        "licenses": [_license(entry["license"])] if entry["license"] else [],
        "pedigree": {
            "ancestors": [_source(part or entry["model"], record["source"]) for part, record in parts.items()]
        },
        "components": [
            {"type": "file", "name": file, "hashes": _hashes(sha256)} for file, sha256 in entry["files"].items()
        ],
        "properties": _properties(facts),
    }
    scored = {part: record["accuracy"] for part, record in parts.items() if "accuracy" in record}
    if not scored and "accuracy" in entry:  # a gate on all parts together
        scored = {"": entry["accuracy"]}
    if scored:
        metrics = [metric for part, accuracy in scored.items() for metric in _metrics(part, accuracy)]
        component["modelCard"] = {"quantitativeAnalysis": {"performanceMetrics": metrics}}
    return component


def _license(text: str) -> dict[str, Any]:
    """Scanners read SPDX's own spelling, and the Hub writes "apache-2.0"."""
    try:
        return {"expression": canonicalize_license_expression(text)}
    except InvalidLicenseExpression:
        return {"license": {"name": text}}


def _source(name: str, source: Mapping[str, Any]) -> _Component:
    component: _Component = {"type": _MODEL, "name": str(source.get("hf", name)), "hashes": _hashes(source["sha256"])}
    revision = str(source.get("revision") or "")
    if revision:
        component["version"] = revision
    if "hf" in source:
        version = f"@{quote(revision, safe='')}" if revision else ""
        component["purl"] = f"pkg:huggingface/{quote(str(source['hf']))}{version}"
    if isinstance(source.get("url"), str):
        address = quote(source["url"], safe=":/%@+,=")
        component["externalReferences"] = [{"type": "distribution", "url": address}]
    origin = {key: value for key, value in source.items() if key not in ("sha256", "skeleton_sha256", "operators")}
    facts = [(f"source:{key}", value if isinstance(value, str) else json.dumps(value)) for key, value in origin.items()]
    return component | {"properties": _properties(facts)}


def _metrics(part: str, accuracy: Mapping[str, Any]) -> list[dict[str, str]]:
    """CycloneDX takes a metric's value as text."""
    measured = f"{accuracy['samples']} samples in {accuracy['runtime']}"
    return [
        {
            "type": accuracy["metric"],
            "value": str(accuracy[whose]),
            "slice": ", ".join(filter(None, [whose, part, measured])),
        }
        for whose in ("artifact", "source")
        if accuracy[whose] is not None
    ]


def _hashes(sha256: str | None) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}] if sha256 and SHA256.fullmatch(sha256) else []


def _properties(facts: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"name": f"zoomake:{name}", "value": value} for name, value in facts]


def _name(entry: Entry) -> str:
    return f"{entry['model']}/{entry['target']}"


def _tool_reference(name: str, version: str) -> str:
    return f"tool:{name}@{version}"
