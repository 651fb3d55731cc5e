"""What a backend is given, and what its runtime gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import onnx

from pipeline.backends.declaration import Backend
from pipeline.backends.registry import MODEL_FILE, STEM, built_in, file_name
from pipeline.onnx_io.writer import write_model
from pipeline.store.digest import copy_hashing

Verdict = Literal["rules-only", "parsed", "built", "ran"]
Feeds = Sequence[Mapping[str, Any]]
"""The inputs of several runs, by their names in the ONNX model."""


class Results(NamedTuple):
    runtime: str
    """Its name and version. Empty if nothing was run or loaded."""
    outputs: list[dict[str, Any]]
    """For each feed, by the names and in the layouts of the ONNX model."""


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
    part: str = ""
    """The part's name, which its files carry, where the model has several."""
    plugin: Backend | None = None
    """The backend's declaration, unless it is built in."""
    name: str = STEM
    """What the artifact is called where it is deployed among others."""

    @property
    def declaration(self) -> Backend:
        return self.plugin or built_in(self.backend)

    def file(self, name: str) -> str:
        """The path in the artifact of the file that the backend declares as `name`."""
        return file_name(name, self.part, self.declaration.files)

    def write_model(self, folder: Path, name: str = MODEL_FILE) -> dict[str, str]:
        """Write the complete ONNX model into `folder`, as the file `name`. Returns each file's path and sha256."""
        path = folder / self.file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.original and not self.external_data:
            files = {path.name: copy_hashing(self.original, path)}
        else:
            files = write_model(self.model, self.skeleton.parent, path, self.external_data)
        return {path.with_name(file).relative_to(folder).as_posix(): sha256 for file, sha256 in files.items()}


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a runtime's outputs compare with the source's."""

    max_abs_error: float | None
    """None if no output was judged."""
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
            figures |= {key: value for key, value in asdict(self.comparison).items() if value is not None}
        if self.nodes:
            figures |= {"nodes": self.nodes.total, "nodes_parsed": self.nodes.parsed, "nodes_built": self.nodes.built}
        return figures
