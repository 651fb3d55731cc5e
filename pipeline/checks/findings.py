"""What a check has found so far, short of a fault, and how it reports a fault."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.checks.chain import Chain
from pipeline.checks.model_file import Values
from pipeline.checks.tolerance import UserTolerance
from pipeline.data.npz import save_feed
from pipeline.errors import BuildError

MISMATCH_FIX = (
    'correct the step; if the change is meant, declare it with changes = "..." or a reference, '
    "or allow it with rtol and atol in verify"
)


@dataclass(frozen=True)
class Doubt:
    """A reason for the verdict "unverified"."""

    text: str
    precision: bool = False
    """Whether it is about a step that changes precision, so that a measured accuracy settles it."""
    past_bounds: bool = False
    """Whether a difference was measured, which fails the check unless an accuracy gate passes."""


class Findings:
    def __init__(self, chain: Chain, *, has_accuracy_gate: bool = False) -> None:
        verify = chain.verify
        self.override = None if verify.rtol is None and verify.atol is None else UserTolerance(verify.rtol, verify.atol)
        self.seed = chain.seed
        self.has_accuracy_gate = has_accuracy_gate
        self.doubts: list[Doubt] = []
        self.notes: list[str] = []
        self.moved = False
        """Whether any value differs at all."""
        self.unstable = False
        """Whether a difference was put down to rounding or to the runtime, and not to a step."""
        self.is_proved = False
        """Whether the last file is known to give the first one's results, so that it need not be run."""
        self._evidence = chain.evidence

    def doubt(self, text: str, *, precision: bool = False, past_bounds: bool = False) -> None:
        self.doubts.append(Doubt(text, precision, past_bounds))

    def failure(
        self, what: str, feed: Values, description: str, details: Iterable[str] = (), fix: str = MISMATCH_FIX
    ) -> BuildError:
        """The error for a fault that `feed` shows. The feed is saved, so that the user can try it again."""
        save_feed(feed, self._evidence)
        fed = [f"fed {description}", f"the failing input is saved as {os.path.relpath(self._evidence)}"]
        return BuildError(what, details=[*details, *fed], fix=fix)
