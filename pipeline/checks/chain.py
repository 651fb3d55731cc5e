"""What the checks are told about one target: its source, and the file after each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.api import Changes
from pipeline.manifest.model import Verify


@dataclass(frozen=True)
class Stage:
    label: str
    """How messages name the step, such as 'step 2 (rename)'."""
    use: str
    path: Path
    """The skeleton that the step wrote."""
    changes: Changes
    renamed: Mapping[str, str]
    facts: Mapping[str, Any]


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
