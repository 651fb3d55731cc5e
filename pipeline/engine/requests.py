"""What a worker is told. Paths are relative to the zoo, which is the worker's current folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.checks.chain import Chain
from pipeline.manifest.model import Source

Result = dict[str, Any]


@dataclass(frozen=True, slots=True)
class FetchOrder:
    source: Source
    output: str
    present: Mapping[str, str]
    """Blobs known to lie whole beside the output: a pinned hash, or a local file's path, to its sha256."""
    scratch: str
    hashed: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Local files that were hashed already, each with its stamp and the sha256 that it has under that stamp."""

    def run(self) -> Result:
        from pipeline.engine.actions.fetch import fetch

        return fetch(self)


@dataclass(frozen=True, slots=True)
class StepOrder:
    use: str
    plugin: str
    parameters: Mapping[str, Any]
    source: str
    output: str
    flaws: dict[str, str]
    scratch: str

    def run(self) -> Result:
        from pipeline.engine.actions.step import run

        return run(self)


@dataclass(frozen=True, slots=True)
class Cargo:
    """What goes into one artifact."""

    backend: str
    skeleton: str
    original: str
    options: Mapping[str, Any]
    allow: tuple[str, ...]
    external_data: bool | None


@dataclass(frozen=True, slots=True)
class CheckOrder:
    cargo: Cargo
    chain: Chain | None
    """None if nothing may be run."""
    require_verified: bool
    stage: str
    """Where the artifact is written to be checked, and left for the emit job."""
    emits_here: bool
    """Whether the emit job will come to the same worker."""

    def run(self) -> Result:
        from pipeline.engine.actions.check import check

        return check(self)


@dataclass(frozen=True, slots=True)
class EmitOrder:
    cargo: Cargo
    stage: str
    destination: str
    checked: Mapping[str, str] | None
    """The hashes of the files that the checks ran, if they ran any."""
    in_place: Mapping[str, str] | None
    """The hashes of the destination's files, if they need no change."""
    provenance: Mapping[str, Any]
    checks: Mapping[str, Any]

    def run(self) -> Result:
        from pipeline.engine.actions.emit import emit

        return emit(self)
