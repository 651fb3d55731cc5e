"""The two documents in an artifact's folder, and which of the files there are zoomake's."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from pipeline.errors import BuildError
from pipeline.store.files import read_json
from pipeline.store.json_spec import ANY_TEXT, FILES, Absent, is_valid

ARTIFACT_FILE = "artifact.json"
CHECKS_FILE = "checks.json"
ARTIFACT_FORMAT = 1
_WEAKEST_FIRST = {
    "equivalence": ("skipped", "unverified", "close", "identical"),
    "backend": ("rules-only", "parsed", "built", "ran"),
}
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


def combined_checks(by_part: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """checks.json: the records of a single model, or the weakest part's verdicts with each part's under "parts"."""
    if "" in by_part:
        return dict(by_part[""])
    combined = {}
    for check, order in _WEAKEST_FIRST.items():
        part = min(by_part, key=lambda name: order.index(by_part[name][check]["verdict"]))
        record = by_part[part][check]
        combined[check] = {"verdict": record["verdict"], "part": part}
        if methods := {each[check].get("method") for each in by_part.values()} - {None}:
            combined[check]["method"] = "run" if "run" in methods else "proof"
        if "reason" in record:
            combined[check]["reason"] = f'part "{part}": {record["reason"]}'
    if measured := [records["accuracy"] | {"part": part} for part, records in by_part.items() if "accuracy" in records]:
        combined["accuracy"] = min(measured, key=lambda record: record["artifact"])
    return combined | {"parts": dict(by_part)}


def parts_of(record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """An artifact.json or an entry of the index, as it would be for each part alone.

    A model with no parts counts as one part with an empty name.
    """
    parts = record.get("parts")
    if not parts or not is_valid(parts, {ANY_TEXT: dict}):
        return {"": dict(record)}
    shared = {key: value for key, value in record.items() if key not in ("parts", "accuracy")}
    return {name: shared | own for name, own in parts.items()}


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names that would be one file on some system, or of which one is the other's folder."""
    files: dict[str, str] = {}
    folders: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFC", name).casefold()
        above = [folded[:at] for at, letter in enumerate(folded) if letter == "/"]
        if other := files.get(folded) or folders.get(folded) or next(filter(None, map(files.get, above)), ""):
            what = f'"{name}" clashes with the artifact\'s own file "{other}"'
            raise BuildError(what, fix="give the side file or the part another name")
        files[folded] = name
        folders |= dict.fromkeys(above, name)


def written_files(folder: str, recorded: Mapping[str, str], hash_of: Callable[[str], str]) -> dict[str, bool]:
    """The names under which zoomake wrote into the folder, each with whether the file may be deleted.

    One that was edited since may not. artifact.json comes first, since it makes the folder an artifact. `recorded` has
    the journal's hashes by path, which still tell once artifact.json is spoilt.
    """
    artifact = read_artifact(folder)
    listings = (
        artifact.get("files", {}),
        {path.removeprefix(f"{folder}/"): sha256 for path, sha256 in recorded.items()},
    )
    if not any(listings):
        return {}
    names = [name for listing in listings for name in listing if name not in (ARTIFACT_FILE, CHECKS_FILE)]
    originals = _originals_inside(folder, artifact)
    names = [name for name in names if not any(Path(name).is_relative_to(original) for original in originals)]
    intact = {name: hash_of(f"{folder}/{name}") in [listing.get(name) for listing in listings] for name in names}
    return {ARTIFACT_FILE: True, CHECKS_FILE: True} | intact


def _originals_inside(folder: str, artifact: Mapping[str, Any]) -> list[Path]:
    """The side files whose source lies in the artifact's own folder. 0.2.0 listed those, the user's only copies."""
    side_files = artifact["side_files"] if is_valid(artifact.get("side_files"), {ANY_TEXT: dict}) else {}
    sources = [Path(os.path.realpath(each["path"])) for each in side_files.values() if is_valid(each.get("path"), str)]
    home = os.path.realpath(folder)
    return [source.relative_to(home) for source in sources if source.is_relative_to(home)]
