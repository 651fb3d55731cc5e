"""`index.json`: all that a `dist/` or a release holds, and what it lacks. It may come from anywhere."""

import json
from collections.abc import Iterable
from typing import NotRequired, TypedDict, TypeVar, cast

from pipeline.artifact.checks import Accuracy, Checks, Summary
from pipeline.artifact.description import ARTIFACT_FILE, Artifact, Contents, Origin, Part, SideFiles, parts_of
from pipeline.errors import BuildError
from pipeline.store.json_spec import Sha256, validate

FORMAT = 1
MAX_BYTES = 256 << 20


class Target(TypedDict):
    model: str
    target: str


class _Listing(TypedDict):
    path: str
    stale: bool
    stale_reason: str
    checks_sha256: str
    """Only a release gives it. checks.json has measured numbers, so `files` lacks it."""
    signature_sha256: NotRequired[Sha256]
    """That of model.sig, in a signed release."""
    side_files: SideFiles


class EntryPart(Summary, Part):
    pass


class Entry(Origin, Contents, _Listing, EntryPart):
    """An artifact.json, with its own hash among its `files`, and with its place and verdicts."""

    parts: dict[str, EntryPart]


class Error(TypedDict):
    what: str
    where: str
    fix: str
    details: list[str]
    causes: NotRequired[list[str]]
    accuracy: NotRequired[Accuracy]
    bytes: NotRequired[int]


class Failure(Target):
    backend: str
    task: str
    kind: str
    reason: str
    error: Error
    steps: list[str]
    jobs_passed: int
    part: NotRequired[str]


class Signature(TypedDict):
    key: str
    serial: int
    """Higher for each later release."""
    value: str


class Index(TypedDict):
    format: int
    artifacts: list[Entry]
    failures: list[Failure]
    unbuilt: NotRequired[list[Target]]
    """The other targets of the manifest. A release has no such list."""
    bom_sha256: NotRequired[str]
    signature: NotRequired[Signature]


_Named = TypeVar("_Named", bound=Target)


def new_index(artifacts: Iterable[Entry] = (), failures: Iterable[Failure] = ()) -> Index:
    return Index(format=FORMAT, artifacts=list(artifacts), failures=list(failures))


def by_name(rows: Iterable[_Named]) -> dict[str, _Named]:
    """By "model/target"."""
    return {f"{row['model']}/{row['target']}": row for row in rows}


def entry_of(path: str, artifact: Artifact, sha256: str, checks: Checks, stale_reason: str) -> Entry:
    """The entry of the artifact in the folder `path`, whose artifact.json has this hash."""
    model, target = path.split("/")
    head = {"model": model, "target": target, "backend": artifact["backend"], "path": path}
    status = {"stale": bool(stale_reason), "stale_reason": stale_reason, **checks.summary}
    files = dict(sorted((artifact["files"] | {ARTIFACT_FILE: sha256}).items()))
    rest = {name: value for name, value in artifact.items() if name not in ("format", "files", *head)}
    if "" not in parts_of(artifact):
        parts = artifact["parts"].items()
        rest["parts"] = {name: {**checks.parts.get(name, checks).summary, **part} for name, part in parts}
    return cast(Entry, {**head, **status, "files": files, **rest})


def parse_index(data: bytes, where: str) -> Index:
    """A field that is absent is read as empty, and an optional one that is malformed as absent."""
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        document = json.loads(data, parse_constant=str)
        if not isinstance(document, dict) or "artifacts" not in document:
            raise ValueError('it has no "artifacts"')
        found = document.get("format")
        if isinstance(found, int) and found > FORMAT:
            what = f"the index has format {found}, which a later zoomake wrote"
            raise BuildError(what, where=where, fix="upgrade zoomake")
        if found != FORMAT:
            raise ValueError(f'its "format" is not {FORMAT}')
        return cast(Index, validate(document, Index, fill=True))
    except (ValueError, RecursionError) as error:
        fix = "name the index.json that `doit` or `zoomake publish` wrote"
        raise BuildError(f"this is no index of zoomake's: {error}", where=where, fix=fix) from None
