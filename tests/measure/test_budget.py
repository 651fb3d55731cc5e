"""The decisions on timings, with figures that are made up so that nothing depends on this machine."""

import itertools
import random

import pytest

from pipeline.errors import BuildError
from pipeline.manifest.model import Budget
from pipeline.measure.budget import hold_to, require_size
from pipeline.measure.timing import Effort, Timing
from pipeline.measure.turns import Estimate, until_steady


def held(budget, *timings):
    """The warnings, and how many of the timings were taken."""
    rest = list(timings[1:])
    _, warnings = hold_to(budget, lambda effort: rest.pop(0), timings[0])
    return warnings, len(timings) - len(rest)


def taking(milliseconds, noise=0.03):
    return Timing(latency_ms=milliseconds, latency_noise=noise)


def test_a_timing_within_the_budget_is_taken_once():
    assert held(Budget(latency=0.04), taking(39), taking(99)) == ([], 1)


def test_a_miss_that_is_not_seen_again_passes():
    assert held(Budget(latency=0.04), taking(80), taking(39)) == ([], 2)


def test_a_miss_within_the_noise_is_a_warning():
    (warning,), tries = held(Budget(latency=0.04), taking(80), taking(44, 0.2), taking(44, 0.2))
    assert "within the noise: latency is 44 ms, and may be 40 ms" in warning
    assert tries == 3


@pytest.mark.parametrize(
    ("budget", "timing", "told"),
    [
        (Budget(latency=0.04), taking(52), "latency is 52 ms, and may be 40 ms"),
        (Budget(speedup=2), Timing(speedup=1.5, speedup_noise=0.1), "speedup is 1.5, and must be 2"),
        (Budget(memory=300e6), Timing(memory_bytes=400_000_000), "memory is 400.0 MB, and may be 300.0 MB"),
        (Budget(speedup=2), Timing(note="it has no source"), "speedup cannot be measured: it has no source"),
    ],
)
def test_a_repeated_miss_names_the_key_and_both_figures(budget, timing, told):
    with pytest.raises(BuildError, match=told):
        held(budget, timing, timing)


def test_a_size_is_exact():
    require_size(30_000_000, Budget(size=30e6))
    with pytest.raises(BuildError, match="size is 30,000,001 B, and may be 30,000,000 B"):
        require_size(30_000_001, Budget(size=30e6))


def rounds_taken(figures, seconds_each, effort):
    taken = []

    def one_round():
        taken.append(next(figures))
        return {"latency": taken[-1]}

    until_steady(one_round, effort, lambda: len(taken) * seconds_each)
    return len(taken)


@pytest.mark.parametrize(
    ("figures", "seconds_each", "effort", "rounds"),
    [
        ([1], 0.001, Effort(), 5),
        ([1], 0.125, Effort(least_seconds=1), 8),
        ([1, 2, 3], 0.001, Effort(), 15),
        ([1, 2, 3], 0.25, Effort(), 8),
        ([1], 1.5, Effort(), 3),
        ([1], 60, Effort(), 1),
    ],
)
def test_the_rounds_end_when_steady_or_out_of_time(figures, seconds_each, effort, rounds):
    assert rounds_taken(itertools.cycle(figures), seconds_each, effort) == rounds


def test_the_noise_covers_the_true_median():
    rng = random.Random(0)
    estimates = [Estimate.of([rng.lognormvariate(0, 0.2) for _ in range(15)]) for _ in range(200)]
    covered = [1 / (1 + each.noise) <= each.median <= 1 + each.noise for each in estimates]
    assert sum(covered) >= 170
    assert max(each.noise for each in estimates) < 0.3
