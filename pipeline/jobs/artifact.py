"""The two documents in an artifact's folder."""

from pathlib import Path
from typing import Any

from pipeline.store.files import read_json

ARTIFACT_FILE = "artifact.json"
CHECKS_FILE = "checks.json"
ARTIFACT_FORMAT = 1


def read_artifact(folder: str | Path) -> dict[str, Any]:
    """Its artifact.json, or nothing if that is missing or no longer lists its files."""
    artifact = read_json(Path(folder, ARTIFACT_FILE))
    return artifact if isinstance(artifact.get("files"), dict) else {}
