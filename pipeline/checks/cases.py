"""What a check found, as plain facts. What follows from them is for `judge` to say."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import TypeVar

from pipeline.api import Tensors
from pipeline.checks.tolerance import Difference


class Finding(Enum):
    PROVED = auto()
    """The graphs compute the same on every input."""
    PROVED_IF_RUN = auto()
    """They do, but that says nothing of whether the artifact works on real samples or at a new size."""
    COMPARED = auto()
    """Results were compared. If they lie past the bounds, another case says so."""
    NOTE = auto()
    DECLARED = auto()
    """The user declared that a step changes the results."""
    NO_RUNTIME = auto()
    """onnxruntime lacks an operator."""
    GAP = auto()
    """Too little could be compared."""
    NO_COUNTERPART = auto()
    """An output was compared with nothing. Most often another case has the cause."""
    UNREPEATABLE = auto()
    """The same model gives other values on each run."""
    RUNTIME_DRIFT = auto()
    """A backend's runtime gives other results than onnxruntime, and a near-tie may be the cause."""
    DRIFT = auto()
    """A step moves an output past its bounds, and rounding may be the cause."""
    DIFFERENCE = auto()
    """Results lie past the bounds in another measure: in their decisions, at another size, or end to end."""
    FAULT = auto()
    """A step or a runtime is shown to be wrong, or a model crashes or does not load."""


@dataclass(frozen=True)
class Case:
    finding: Finding
    text: str = ""
    """What was found, with the user's own names for the step, the size or the runtime."""
    _: KW_ONLY
    details: Sequence[str] = ()
    fix: str = ""
    """What would settle it, such as a line for the manifest."""
    differences: Mapping[str, Difference] = field(default_factory=dict)
    output: str = ""
    """The output that a runtime's case concerns. The text reads on from its name."""
    narrows: bool = False
    """Whether it concerns a step that changes precision."""
    feed: Tensors | None = field(default=None, compare=False, repr=False)
    """An input that shows it. Results are large, so a case holds none."""
    fed: str = ""
    """What was fed, in words."""

    @property
    def moved(self) -> bool:
        return any(diff.error for diff in self.differences.values())


Result = TypeVar("Result")
Cases = Generator[Case, None, Result]
"""Yields cases as it finds them, and returns what later checks build on. It is not resumed after a `FAULT`."""
