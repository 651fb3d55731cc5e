"""How a job ended."""

from dataclasses import dataclass, field
from typing import Literal

from pipeline.engine.jobs.base import Result
from pipeline.errors import BuildError

Status = Literal["ran", "fresh", "restored", "failed", "blocked"]


@dataclass(slots=True)
class Outcome:
    status: Status
    reason: str
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    error: BuildError | None = None


@dataclass(frozen=True, slots=True)
class RemoteResult:
    """A job that another machine did. Its files are in the shared cache."""

    worker: str
    outcome: Outcome
    key: str
    result: Result | None
    evidence: str
    """The hash of the input on which a check failed, if one was saved."""


FRESH = Outcome("fresh", "up to date")
