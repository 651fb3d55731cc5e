"""What ships: the one place that turns cases into a verdict. It runs nothing, and their order does not matter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, Protocol

from pipeline.checks.cases import Case, Finding


class Severity(IntEnum):
    NONE = 0
    UNVERIFIED = 1
    FAILS_WITHOUT_GATE = 2
    FAILS = 3


SEVERITY = {
    Finding.PROVED: Severity.NONE,
    Finding.PROVED_IF_RUN: Severity.NONE,
    Finding.COMPARED: Severity.NONE,
    Finding.NOTE: Severity.NONE,
    Finding.TURNED_DECISION: Severity.NONE,
    Finding.DECLARED: Severity.UNVERIFIED,
    Finding.NO_RUNTIME: Severity.UNVERIFIED,
    Finding.GAP: Severity.UNVERIFIED,
    Finding.NO_COUNTERPART: Severity.UNVERIFIED,
    Finding.UNREPEATABLE: Severity.UNVERIFIED,
    Finding.RUNTIME_DRIFT: Severity.UNVERIFIED,
    Finding.DRIFT: Severity.FAILS_WITHOUT_GATE,
    Finding.DIFFERENCE: Severity.FAILS_WITHOUT_GATE,
    Finding.FAULT: Severity.FAILS,
}

_DIFFERENCE_FIX = (
    'judge the target on real data, with accuracy = { inputs = "real.npz", metric = "cosine", min = 0.99 }; '
    "or give verify real inputs, or your own rtol and atol"
)


class Score(Protocol):
    @property
    def settles(self) -> bool:
        """Whether the accuracy was measured against a bound, and passed."""


@dataclass(frozen=True)
class Verdict:
    name: Literal["identical", "close", "unverified", "failed"]
    method: Literal["proof", "run"] = "run"
    notes: tuple[str, ...] = ()
    reason: str = ""
    """Why it is "unverified"."""
    failure: Case | None = None
    """Why it is "failed"."""


def judge(cases: Iterable[Case], score: Score | None = None, *, require_verified: bool = False) -> Verdict:
    cases = sorted(cases, key=lambda case: (-_severity(case), case.text, repr(case)))
    findings = {case.finding for case in cases}
    problems = [case for case in cases if _severity(case)]
    notes = [case.text for case in cases if case.text and not _severity(case)]

    # A proof needs no run, so only a measured difference can speak against it.
    measured = any(_severity(case) >= Severity.FAILS_WITHOUT_GATE for case in problems)
    if (Finding.PROVED in findings and not measured) or (Finding.PROVED_IF_RUN in findings and not problems):
        notes += [f"a run could not confirm the proof: {text}" for text in _reasons(problems)]
        return Verdict("identical", "proof", _once(notes))

    gate_passed = score is not None and score.settles
    settled = [case for case in problems if gate_passed and case.narrows and _severity(case) < Severity.FAILS]
    if settled:
        problems = [case for case in problems if case not in settled]
        notes.append("the steps that change precision were judged by the measured accuracy")

    if failure := next((case for case in problems if fails(case, gate_passed=gate_passed)), None):
        return Verdict("failed", failure=replace(failure, fix=failure.fix or _DIFFERENCE_FIX))
    if not problems and Finding.COMPARED in findings:
        moved = settled or any(case.moved for case in cases)
        return Verdict("close" if moved else "identical", notes=_once(notes))

    reason = "; ".join(_reasons(problems)) or "nothing was compared"
    if problems and all(case.narrows for case in problems):
        reason += ". An accuracy gate on real data settles this"
    if require_verified:
        text = "the artifact is unverified, and the zoo has require_verified = true"
        fix = "make the check possible, or give this target verify = false"
        return Verdict("failed", failure=Case(Finding.GAP, text, details=[reason], fix=fix))
    return Verdict("unverified", notes=_once(notes), reason=reason)


def fails(case: Case, *, gate_passed: bool) -> bool:
    """Whether this case fails the artifact whatever the others are, so that nothing more needs to run."""
    return _severity(case) >= (Severity.FAILS if gate_passed else Severity.FAILS_WITHOUT_GATE)


def _severity(case: Case) -> Severity:
    return SEVERITY[case.finding]


def _reasons(problems: Sequence[Case]) -> tuple[str, ...]:
    causes = [case for case in problems if case.finding != Finding.NO_COUNTERPART]
    return _once(f"{case.text}; {case.fix}" if case.fix else case.text for case in causes or problems)


def _once(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
