"""`artifact.json`: how an artifact came about, its interface, and which files in its folder are zoomake's."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, cast

from pipeline.artifact.checks import CHECKS_FILE
from pipeline.errors import BuildError
from pipeline.store.files import read_json
from pipeline.store.json_spec import FileHashes, FileName, is_valid

ARTIFACT_FILE = "artifact.json"
FORMAT = 1
_FIRST_KEYS = ("format", "model", "target", "backend", "license", "source", "steps", "options", "libraries")

SideFiles = dict[str, dict[str, Any]]
"""Where each came from, by its name in the artifact."""


class Source(TypedDict):
    """With the keys that say where it came from, as in the manifest."""

    sha256: str
    skeleton_sha256: NotRequired[str]
    operators: dict[str, int]


class Step(TypedDict):
    use: str
    parameters: dict[str, Any]
    sha256: str
    changed: list[str]
    declined: list[str]
    warnings: list[str]
    operators: dict[str, int]


class Value(TypedDict):
    name: str
    type: str
    shape: list[Any] | None


class Unrepeatable(TypedDict):
    """The files that a compiler writes differently each time."""

    files: list[str]
    made_from: str
    """The hash of all that the compiler was given."""


class Part(TypedDict):
    """What is said of one model. Its backend may add keys. Read it through `parts_of`."""

    source: Source
    steps: list[Step]
    options: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    opsets: dict[str, int]
    operators: dict[str, int]
    deploy: NotRequired[object]
    unrepeatable: NotRequired[Unrepeatable]


class Origin(TypedDict):
    model: FileName
    target: FileName
    backend: str
    license: str
    libraries: dict[str, str]


class Contents(TypedDict):
    bytes: int
    files: FileHashes
    executable: NotRequired[list[str]]


class Artifact(Origin, Part, Contents):
    """Where a model has parts, the keys of `Part` stand under "parts" for each of them instead."""

    format: int
    side_files: NotRequired[SideFiles]
    parts: NotRequired[dict[str, Part]]


_Whole = TypeVar("_Whole", bound=Part)


def describe_artifact(origin: Mapping[str, Any], parts: Mapping[str, Any], contents: Contents) -> Artifact:
    """A model with no parts is given as one part with an empty name."""
    whole = {"format": FORMAT, **origin, **parts.get("", {"parts": parts}), **contents}
    return cast(Artifact, {key: whole[key] for key in _FIRST_KEYS if key in whole} | whole)


def read_artifact(folder: str | Path) -> Artifact | None:
    """None unless it at least lists its files, which is all that removing them needs. `is_sound` checks the rest."""
    artifact = read_json(Path(folder, ARTIFACT_FILE))
    return cast(Artifact, artifact) if is_valid(artifact, Contents) else None


def is_sound(artifact: Artifact) -> bool:
    return all(is_valid(part, Artifact) for part in parts_of(artifact).values())


def parts_of(record: _Whole) -> dict[str, _Whole]:
    """An artifact.json or an entry of the index, as it would be for each part alone.

    A model with no parts counts as one part with an empty name.
    """
    parts: Any = record.get("parts")
    if not parts or not is_valid(parts, dict[str, dict[str, Any]]):
        return {"": record}
    shared = {key: value for key, value in record.items() if key not in ("parts", "accuracy")}
    return {name: shared | own for name, own in parts.items()}


def model_size(folder: str, artifact: Artifact) -> int:
    """The bytes of the model's own files, without side files."""
    sides = artifact.get("side_files", {})
    own = (name for name in artifact["files"] if not any(Path(name).is_relative_to(side) for side in sides))
    return sum(os.path.getsize(f"{folder}/{name}") for name in own)


def require_distinct(names: Iterable[str]) -> None:
    """Refuse names that would be one file on some system, or of which one is the other's folder."""
    files: dict[str, str] = {}
    folders: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFC", name).casefold()
        above = [folded[:at] for at, letter in enumerate(folded) if letter == "/"]
        other = files.get(folded) or folders.get(folded) or next(filter(None, map(files.get, above)), "")
        if other:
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
        artifact["files"] if artifact else {},
        {path.removeprefix(f"{folder}/"): sha256 for path, sha256 in recorded.items()},
    )
    if not any(listings):
        return {}
    names = [name for listing in listings for name in listing if name not in (ARTIFACT_FILE, CHECKS_FILE)]
    originals = _originals_inside(folder, artifact) if artifact else []
    names = [name for name in names if not any(Path(name).is_relative_to(original) for original in originals)]
    intact = {name: hash_of(f"{folder}/{name}") in [listing.get(name) for listing in listings] for name in names}
    return {ARTIFACT_FILE: True, CHECKS_FILE: True} | intact


def _originals_inside(folder: str, artifact: Artifact) -> list[Path]:
    """The side files whose source lies in the artifact's own folder. 0.2.0 listed those, the user's only copies."""
    side_files = artifact["side_files"] if is_valid(artifact.get("side_files"), SideFiles) else {}
    sources = [Path(os.path.realpath(each["path"])) for each in side_files.values() if is_valid(each.get("path"), str)]
    home = os.path.realpath(folder)
    return [source.relative_to(home) for source in sources if source.is_relative_to(home)]
