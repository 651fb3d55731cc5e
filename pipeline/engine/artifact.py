"""The two documents in an artifact's folder."""

import os
from pathlib import Path
from typing import Any

from pipeline.store.files import read_json
from pipeline.store.json_spec import Absent, is_valid

ARTIFACT_FILE = "artifact.json"
CHECKS_FILE = "checks.json"
ARTIFACT_FORMAT = 1
_CHECK = {"verdict": str, "reason": (str, Absent), "notes": ([str], Absent)}


def read_artifact(folder: str | Path) -> dict[str, Any]:
    """Its artifact.json, or nothing if that is missing or spoilt."""
    artifact = read_json(Path(folder, ARTIFACT_FILE))
    return artifact if is_valid(artifact, {"files": dict, "bytes": int}) else {}


def read_checks(folder: str | Path) -> dict[str, dict[str, Any]]:
    """The two records of its checks.json. One that is missing or spoilt is empty."""
    checks = read_json(Path(folder, CHECKS_FILE))
    return {name: checks[name] if is_valid(checks.get(name), _CHECK) else {} for name in ("equivalence", "backend")}


def artifact_files(folder: str) -> list[str]:
    """The files that zoomake wrote into an artifact's folder, first artifact.json, which makes it an artifact."""
    listed = read_artifact(folder).get("files", ())
    return [f"{folder}/{name}" for name in (ARTIFACT_FILE, CHECKS_FILE, *listed) if name == os.path.basename(name)]
