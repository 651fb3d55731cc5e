"""The table of what ships, with no model."""

import itertools
from types import SimpleNamespace

import pytest

from pipeline.checks.cases import Case, Finding
from pipeline.checks.judge import SEVERITY, fails, judge
from pipeline.checks.tolerance import Difference

PASSED, NO_BOUND = SimpleNamespace(settles=True), SimpleNamespace(settles=False)
EQUAL = Case(Finding.COMPARED, differences={"y": Difference(0, 1)})
MOVED = Case(Finding.COMPARED, differences={"y": Difference(0.5, 1)})
GAP = Case(Finding.GAP, "all is padding", fix="give real inputs")
PROVED = Case(Finding.PROVED)

# The verdict with no gate, with a passed gate, and with a passed gate where the step changes precision.
TABLE = {
    Finding.PROVED: ("identical", "identical", "identical"),
    Finding.PROVED_IF_RUN: ("identical", "identical", "identical"),
    Finding.COMPARED: ("identical", "identical", "identical"),
    Finding.NOTE: ("identical", "identical", "identical"),
    Finding.DECLARED: ("unverified", "unverified", "close"),
    Finding.NO_RUNTIME: ("unverified", "unverified", "close"),
    Finding.GAP: ("failed", "failed", "close"),
    Finding.NO_COUNTERPART: ("failed", "failed", "close"),
    Finding.UNREPEATABLE: ("failed", "failed", "close"),
    Finding.RUNTIME_DRIFT: ("unverified", "unverified", "close"),
    Finding.DRIFT: ("failed", "unverified", "close"),
    Finding.DIFFERENCE: ("failed", "unverified", "close"),
    Finding.FAULT: ("failed", "failed", "failed"),
}


@pytest.mark.parametrize("finding", Finding)
def test_what_ships(finding):
    plain, narrowing = [EQUAL, Case(finding, "seen")], [EQUAL, Case(finding, "seen", narrows=True)]
    verdicts = judge(plain), judge(plain, PASSED), judge(narrowing, PASSED)
    assert tuple(verdict.name for verdict in verdicts) == TABLE[finding]
    assert judge(narrowing, NO_BOUND).name == TABLE[finding][0]


def test_a_verdict_needs_evidence():
    assert judge([Case(Finding.NOTE, "it loads")], PASSED).name == "failed"
    assert [judge(cases).name for cases in ([EQUAL], [EQUAL, MOVED])] == ["identical", "close"]


def allowed(cases, score=None, **policy):
    return judge(cases, score, allow_unverified=True, **policy)


def test_a_gap_fails_with_the_line_that_settles_it_unless_it_is_allowed():
    failure = judge([EQUAL, GAP, GAP]).failure
    assert GAP.text in failure.text and not failure.details
    assert failure.fix.startswith(GAP.fix) and '"unverified"' in failure.fix
    assert allowed([EQUAL, GAP, GAP]).reason == "all is padding; give real inputs"


@pytest.mark.parametrize("finding", [Finding.DRIFT, Finding.DIFFERENCE, Finding.FAULT])
def test_allow_accepts_no_difference(finding):
    assert allowed([EQUAL, Case(finding, "seen")]).name == "failed"


def test_require_verified_wins_over_allow():
    assert allowed([EQUAL, GAP], require_verified=True).failure.details == ["all is padding; give real inputs"]
    assert judge([EQUAL, GAP], require_verified=True).failure.fix == GAP.fix
    assert judge([EQUAL, Case(Finding.DECLARED, "meant")], require_verified=True).name == "failed"
    assert judge([MOVED], require_verified=True).name == "close"


def test_sixty_gaps_make_one_short_message():
    gaps = [Case(Finding.GAP, f"present.{layer} is all zeros") for layer in range(60)]
    failure = judge([EQUAL, *gaps, GAP]).failure
    assert GAP.text in failure.text and len(failure.details) <= 3
    assert allowed([EQUAL, *gaps]).reason.count("all zeros") < 15


def test_a_gate_is_offered_only_where_it_would_settle_everything():
    few = Case(Finding.GAP, "too few samples", narrows=True)
    assert "accuracy = {" in judge([MOVED, few]).failure.fix
    assert "accuracy = {" not in judge([MOVED, few, GAP]).failure.fix
    assert judge([MOVED, few, GAP], PASSED) == judge([MOVED, GAP])


def test_a_missing_counterpart_is_told_only_where_no_cause_is_known():
    missed = Case(Finding.NO_COUNTERPART, "y was not compared")
    assert missed.text in judge([EQUAL, missed]).failure.text
    assert judge([EQUAL, missed, GAP]) == judge([EQUAL, GAP])
    assert judge([EQUAL, missed, Case(Finding.DECLARED, "meant")]).reason == "meant"
    assert judge([EQUAL, missed, Case(Finding.GAP, "too few samples", narrows=True)], PASSED).name == "failed"


def test_a_proof_outweighs_a_gap_and_no_measured_difference():
    verdict = judge([PROVED, GAP], require_verified=True)
    assert (verdict.name, verdict.method) == ("identical", "proof") and GAP.text in verdict.notes[0]
    assert judge([Case(Finding.PROVED_IF_RUN), EQUAL, GAP]).name == "failed"
    assert judge([PROVED, Case(Finding.DIFFERENCE, "y differs")]).name == "failed"


def test_the_gravest_case_is_the_failure_and_each_has_a_fix():
    difference, fault = Case(Finding.DIFFERENCE, "a differs"), Case(Finding.FAULT, "b crashes", fix="mend it")
    assert judge([GAP, difference, fault]).failure == fault
    assert "accuracy = {" in judge([GAP, difference]).failure.fix


@pytest.mark.parametrize("score", [None, PASSED])
def test_the_order_does_not_matter_and_an_early_stop_loses_no_verdict(score):
    every = [
        MOVED,
        *(Case(finding, finding.name, narrows=narrows) for finding in SEVERITY for narrows in (False, True)),
    ]
    for cases in itertools.combinations(every, 3):
        verdict = judge(cases, score, allow_unverified=True)
        assert judge(cases[::-1], score) == judge(cases, score) == judge([*cases[1:], cases[0]], score)
        assert any(fails(case, gate_passed=bool(score)) for case in cases) == (verdict.name == "failed")
