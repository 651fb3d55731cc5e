"""What ships: the one place that turns cases into a verdict. It runs nothing, and their order does not matter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, Protocol

from pipeline.checks.cases import Case, Finding
from pipeline.util.text import abridged


class Severity(IntEnum):
    NONE = 0
    UNVERIFIED = 1
    FAILS_UNLESS_ALLOWED = 2
    FAILS_WITHOUT_GATE = 3
    FAILS = 4


SEVERITY = {
    Finding.PROVED: Severity.NONE,
    Finding.PROVED_IF_RUN: Severity.NONE,
    Finding.COMPARED: Severity.NONE,
    Finding.NOTE: Severity.NONE,
    Finding.DECLARED: Severity.UNVERIFIED,
    Finding.NO_RUNTIME: Severity.UNVERIFIED,
    Finding.GAP: Severity.FAILS_UNLESS_ALLOWED,
    Finding.NO_COUNTERPART: Severity.FAILS_UNLESS_ALLOWED,
    Finding.UNREPEATABLE: Severity.FAILS_UNLESS_ALLOWED,
    Finding.RUNTIME_DRIFT: Severity.UNVERIFIED,
    Finding.DRIFT: Severity.FAILS_WITHOUT_GATE,
    Finding.DIFFERENCE: Severity.FAILS_WITHOUT_GATE,
    Finding.FAULT: Severity.FAILS,
}

UNVERIFIED = "unverified"
"""In a target's `allow`, it accepts that too little could be compared. Nothing accepts a fault."""

_GATE_FIX = 'judge the target on real data, with accuracy = { inputs = "real.npz", metric = "cosine", min = 0.99 }'
_DIFFERENCE_FIX = f"{_GATE_FIX}; or give verify real inputs, or your own rtol and atol"
_INPUTS_FIX = 'add verify = { inputs = "real.npz" }'
_ALLOW_FIX = f'add "{UNVERIFIED}" to the target\'s allow'
_MOST_REASONS = 3
_STOPPING = Finding.DECLARED, Finding.NO_RUNTIME, Finding.GAP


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


def judge(
    cases: Iterable[Case],
    score: Score | None = None,
    *,
    require_verified: bool = False,
    allow_unverified: bool = False,
    allow_fix: str = _ALLOW_FIX,
) -> Verdict:
    """`allow_fix` tells the user how to set `allow_unverified`."""
    cases = sorted(cases, key=lambda case: (-_severity(case), case.text, repr(case)))
    findings = {case.finding for case in cases}
    problems = _causes([case for case in cases if _severity(case)])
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

    problems = problems or [Case(Finding.GAP, "nothing was compared")]
    gaps = [case for case in problems if _severity(case) == Severity.FAILS_UNLESS_ALLOWED]
    if gaps and not allow_unverified:
        return Verdict("failed", failure=_as_failure(gaps, "" if require_verified else allow_fix))
    reason = "; ".join(abridged(_reasons(problems), _MOST_REASONS))
    if all(case.narrows for case in problems):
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


def _causes(problems: list[Case]) -> list[Case]:
    """An output that was compared with nothing follows from any other problem that stops the comparison."""
    has_cause = any(case.finding in _STOPPING and not case.narrows for case in problems)
    return [case for case in problems if not (has_cause and case.finding == Finding.NO_COUNTERPART)]


def _as_failure(gaps: Sequence[Case], allow_fix: str) -> Case:
    """One message for all the gaps, led by one that says how to settle it."""
    first = min(gaps, key=lambda case: not case.fix)
    others = [text for text in _once(case.text for case in gaps) if text != first.text]
    fixes = [first.fix] if first.fix else []
    if all(case.narrows for case in gaps):
        fixes.append(_GATE_FIX)
    fix = "; or ".join(fixes) or _INPUTS_FIX
    return replace(
        first,
        text=f"too little could be compared: {first.text}",
        details=[*first.details, *others[:_MOST_REASONS]],
        fix=f"{fix}; or, to ship it unchecked, {allow_fix}" if allow_fix else fix,
    )


def _reasons(problems: Sequence[Case]) -> tuple[str, ...]:
    return _once(f"{case.text}; {case.fix}" if case.fix else case.text for case in problems)


def _once(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
