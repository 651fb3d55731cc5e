"""The two documents in an artifact's folder, and which of the files there are zoomake's."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from pipeline.store.files import read_json
from pipeline.store.json_spec import FILES, Absent, is_valid

ARTIFACT_FILE = "artifact.json"
CHECKS_FILE = "checks.json"
ARTIFACT_FORMAT = 1
_CHECK = {"verdict": str, "reason": (str, Absent), "notes": ([str], Absent)}
ACCURACY_RECORD = {
    "metric": str,
    "samples": int,
    "source": (float, int, NoneType),
    "artifact": (float, int),
    "passed": bool,
    "runtime": str,
}


def read_artifact(folder: str | Path) -> dict[str, Any]:
    """Its artifact.json, or nothing if that is missing or spoilt."""
    artifact = read_json(Path(folder, ARTIFACT_FILE))
    return artifact if is_valid(artifact, {"files": FILES, "bytes": int}) else {}


def read_checks(folder: str | Path) -> dict[str, dict[str, Any]]:
    """The two records of its checks.json. One that is missing or spoilt is empty."""
    checks = read_json(Path(folder, CHECKS_FILE))
    return {name: checks[name] if is_valid(checks.get(name), _CHECK) else {} for name in ("equivalence", "backend")}


def read_accuracy(folder: str | Path) -> dict[str, Any]:
    """The record `accuracy` of its checks.json, or nothing if that is missing or spoilt."""
    record = read_json(Path(folder, CHECKS_FILE)).get("accuracy")
    return dict(record) if record and is_valid(record, ACCURACY_RECORD) else {}


def written_files(folder: str, recorded: Mapping[str, str], hash_of: Callable[[str], str]) -> dict[str, bool]:
    """The names under which zoomake wrote into the folder, each with whether the file may be deleted.

    One that was edited since may not. artifact.json comes first, since it makes the folder an artifact. `recorded` has
    the journal's hashes by path, which still tell once artifact.json is spoilt.
    """
    listings = (
        read_artifact(folder).get("files", {}),
        {path.removeprefix(f"{folder}/"): sha256 for path, sha256 in recorded.items()},
    )
    if not any(listings):
        return {}
    names = [name for listing in listings for name in listing if name not in (ARTIFACT_FILE, CHECKS_FILE)]
    intact = {name: hash_of(f"{folder}/{name}") in [listing.get(name) for listing in listings] for name in names}
    return {ARTIFACT_FILE: True, CHECKS_FILE: True} | intact
