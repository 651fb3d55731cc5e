"""What the checks are told about one target: its source, and the file after each step.

The main process imports this module, so it needs neither onnx nor numpy.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pipeline.api import Changes, Effects, Run, Tensors
from pipeline.manifest.model import Verify


class Reference(Protocol):
    """A step's reference, with the step's parameters filled in."""

    def expected(self, before: Run, inputs: Tensors) -> object: ...
    def test_tensors(self, tensors: Tensors, rng: Any) -> Iterable[Tensors]: ...


@dataclass(frozen=True)
class Stage:
    label: str
    """How messages name the step, such as 'step 2 (rename)'."""
    path: Path
    """The skeleton that the step wrote."""
    changes: Changes = "nothing"
    renamed: Mapping[str, str] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    reference: Reference | None = None
    is_built_in: bool = True
    """False for a script or a plug-in, which may have touched any part of the file."""


@dataclass(frozen=True)
class Chain:
    source: Path
    """The source's skeleton. All skeletons and their weights share its folder, and never change during a check."""
    source_sha256: str
    stages: tuple[Stage, ...]
    verify: Verify
    """Its `inputs`, if any, is a path that can be opened as it stands."""
    samples: tuple[tuple[Path, ...], ...]
    """A model-zoo archive's test data: for each set, the serialized TensorProto of each input, in order."""
    evidence: Path
    """Where to save a failing input, as an `.npz`."""
    seed: int = 0
    is_flawed: bool = False
    """Whether the source fails ONNX's full check, so that it may not even load."""
