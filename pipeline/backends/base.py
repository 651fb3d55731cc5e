"""What a backend is given, what it must define, and what its real load gives back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import onnx

from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE
from pipeline.onnx_io.writer import write_model
from pipeline.store.digest import copy_hashing

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

Verdict = Literal["rules-only", "parsed", "built", "ran"]


@dataclass(frozen=True, slots=True)
class TargetModel:
    """A target's model after its last step, with the target's settings for the backend."""

    backend: str
    model: onnx.ModelProto
    """The skeleton that was read from `skeleton`. Its weights are in that file's folder."""
    skeleton: Path
    original: Path | None
    """The source, if it is a single file that no step has touched. It is then copied as it is."""
    options: Mapping[str, Any]
    """With the defaults filled in. Paths can be opened as they stand."""
    allow: tuple[str, ...]
    external_data: bool | None

    def write_model(self, folder: Path) -> dict[str, str]:
        """Write the complete ONNX model into `folder`. Returns each file's name and sha256."""
        if self.original and not self.external_data:
            return {MODEL_FILE: copy_hashing(self.original, folder / MODEL_FILE)}
        return write_model(self.model, self.skeleton.parent, folder / MODEL_FILE, self.external_data)


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a runtime's outputs compare with the source's."""

    max_abs_error: float
    outputs: list[dict[str, Any]]
    """The row of checks.json for each output that was judged."""
    not_compared: list[str]
    """The outputs that differ and cannot be judged."""


@dataclass(frozen=True, slots=True)
class NodeCounts:
    """How much of the main graph a compiler took, where it was shown the graph in parts."""

    total: int
    parsed: int
    built: int


@dataclass(slots=True)
class LoadResult:
    """What came of trying an artifact in its real runtime."""

    verdict: Verdict
    """The most that was done."""
    runtime: str = ""
    """Its name and version, if it was reached."""
    comparison: Comparison | None = None
    nodes: NodeCounts | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    optimized: "LoadResult | None" = None
    """The result for the optimized copy that ships beside the model. Its warnings and notes are among those above."""
    fp32: "LoadResult | None" = None
    """The result with FP32 weights, where FP16 weights left an output unjudged."""

    def record(self) -> dict[str, Any]:
        """As it stands in checks.json."""
        record = self._figures() | {"warnings": self.warnings, "notes": self.notes}
        if self.optimized:
            record["optimized"] = self.optimized._figures()
        if self.fp32:
            record["fp32"] = self.fp32.record()
        return record

    def _figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"verdict": self.verdict}
        if self.runtime:
            figures["runtime"] = self.runtime
        if self.comparison:
            figures |= asdict(self.comparison)
        if self.nodes:
            figures |= {"nodes": self.nodes.total, "nodes_parsed": self.nodes.parsed, "nodes_built": self.nodes.built}
        return figures


class Implementation(Protocol):
    """What a backend's module defines. `runner` documents each function."""

    RULES: tuple[str, ...]

    def apply_rules(self, target: TargetModel, review: Review) -> None: ...

    def write(self, target: TargetModel, folder: Path) -> dict[str, str]: ...

    def load(self, target: TargetModel, folder: Path, trial: "Trial | None") -> LoadResult: ...

    def deploy_hint(self, target: TargetModel) -> str: ...
