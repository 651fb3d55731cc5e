"""What a worker is asked to do, and what it answers. Paths are relative to the zoo, the worker's current folder.

A result is stored in the journal and in the shared cache just as it is, so it is a typed dict of JSON values.
Names in one from the cache become paths, so their types are strict.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NotRequired, TypedDict

from pipeline.artifact import checks
from pipeline.backends.narrowing import Narrowing
from pipeline.graph.quantization.precision import NARROWING_STEPS
from pipeline.store.digest import BLOB_NAME
from pipeline.store.json_spec import FileHashes, Sha256

if TYPE_CHECKING:
    from pipeline.sources.redaction import Redactor

Files = dict[str, str]
"""File names or paths, each with its sha256."""
_Blob = Annotated[str, BLOB_NAME]


class SkeletonResult(TypedDict):
    """A model file in `build/`, whose weights lie in blobs beside it."""

    sha256: Sha256
    blobs: list[_Blob]
    flaws: dict[str, str]
    """What ONNX's full check finds wrong with it."""
    operators: dict[str, int]
    warnings: list[str]


class FetchResult(SkeletonResult):
    model_sha256: Sha256
    """The hash of the file as it came."""
    original: _Blob | Annotated[str, re.compile("")]
    """That file's blob, if it is a complete model that can be shipped byte for byte."""
    samples: list[list[_Blob]]
    """The blobs of each test data set in the source's archive."""


class UnpackResult(TypedDict):
    files: dict[str, Sha256]
    """By their names in the source. A source that was taken whole has one, with no name."""
    weights: dict[str, list[str]]
    """For each model among them, the names of its weight files."""
    executable: NotRequired[list[str]]


class StepResult(SkeletonResult):
    """With the fields of the step's `Report`."""

    changed: list[str]
    declined: list[str]
    renamed: dict[str, str]
    effects: dict[str, Any]
    has_reference: bool
    """Whether the step has a reference, and was not skipped as optional."""


class ConvertResult(TypedDict):
    files: FileHashes
    """By their names in the artifact. Each is kept as a blob beside the skeleton."""
    executable: list[str]


class CheckResult(TypedDict):
    equivalence: Annotated[dict[str, Any], checks.EquivalenceCheck]
    backend: Annotated[dict[str, Any], checks.BackendCheck]
    accuracy: NotRequired[Annotated[dict[str, Any], checks.Accuracy]]
    """These three are the records of checks.json."""
    checked: FileHashes | None
    """The files that the checks ran, if they ran any."""


class AccuracyResult(TypedDict):
    accuracy: Annotated[dict[str, Any], checks.Accuracy]


class BudgetResult(TypedDict):
    timing: dict[str, Any] | None
    """The fields of a `Timing`, unless only the size is bounded."""
    warnings: list[str]


class EmitResult(TypedDict):
    payload: FileHashes
    documents: FileHashes
    """artifact.json and checks.json."""
    executable: NotRequired[list[str]]
    warnings: NotRequired[list[str]]
    """About the user's files that were in the way."""


LOWER = "lower"
FOLLOWING_BACKEND = (LOWER, *NARROWING_STEPS)
"""The steps that are told of the plug-ins and of their backend."""


@dataclass(frozen=True, slots=True)
class StepSetting:
    """What a step that follows its backend is told of the zoo, beyond its parameters."""

    plugins: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    allow: tuple[str, ...] = ()
    """These two are the target's, if the step lowers for the target's backend."""
    is_targets: bool = False
    """Whether the step's backend is the one that gets its result."""


class StepRequest(NamedTuple):
    use: str
    plugin: str
    parameters: Mapping[str, Any]
    source: str
    output: str
    flaws: dict[str, str]
    scratch: str
    setting: StepSetting | None = None


@dataclass(frozen=True, slots=True)
class ArtifactSpec:
    """What goes into one artifact."""

    backend: str
    plugin: str
    """The user's file that declares the backend. Empty for a built-in one."""
    skeleton: str
    original: str
    options: Mapping[str, Any]
    allow: tuple[str, ...]
    external_data: bool | None
    name: str
    """What the artifact is called where it is deployed among others."""
    part: str = ""
    """The part's name, which its files carry, where the model has several."""
    converted: ConvertResult | None = None
    """The files that a convert job made of all this, if the backend has a converter."""
    narrowing: tuple[Narrowing, ...] = ()


class StagedModel(NamedTuple):
    """An artifact's model, or one of its parts."""

    part: str
    artifact: ArtifactSpec
    stage: str
    checked: Files | None
    """The files that the checks ran, if they ran any."""
    provenance: Mapping[str, Any]


class EmitRequest(NamedTuple):
    models: list[StagedModel]
    side_files: list[tuple[str, str]]
    """Each name in the artifact, with the file to copy there."""
    executable: list[str]
    """The names of those that are programs."""
    destination: str
    in_place: Files | None
    """The destination's files, if they need no change."""
    provenance: Mapping[str, Any]
    checks: bytes
    """checks.json."""
    written: Mapping[str, bool]
    """The names of zoomake's files in the destination, each with whether it is still as it was written."""
    redactor: "Redactor"
