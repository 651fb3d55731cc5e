"""Timing several things in turns, so that a machine that slows down slows all of them."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.measure.timing import Effort

_STEADY = 0.04
_LEAST_NOISE = 0.03
_NOISE_OF_FEW = 0.25
_FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 3, 5, 15
_OVERTIME = 3
"""How many times its limit a slow model may take, to come to the fewest rounds."""
_MAD_TO_INTERVAL = 1.96 * 1.253 * 1.483
"""From the median absolute deviation to half the 95% confidence interval of a median, for one value."""


@dataclass(frozen=True, slots=True)
class Estimate:
    median: float
    noise: float
    """The share by which it may be off."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        logs = [math.log(value) for value in values]
        middle = statistics.median(logs)
        deviation = statistics.median(abs(each - middle) for each in logs)
        least = _LEAST_NOISE if len(logs) >= _FEWEST_ROUNDS else _NOISE_OF_FEW
        return cls(math.exp(middle), max(math.expm1(_MAD_TO_INTERVAL * deviation / math.sqrt(len(logs))), least))


def until_steady(
    one_round: Callable[[], dict[str, float]], effort: Effort, clock: Callable[[], float] = time.monotonic
) -> dict[str, Estimate]:
    """Repeat a round, which gives positive figures by name, until all are steady or the effort is spent."""
    started, rounds = clock(), []
    while True:
        rounds.append(one_round())
        estimates = {name: Estimate.of([each[name] for each in rounds]) for name in rounds[0]}
        spent = clock() - started
        limit = effort.most_seconds * (1 if len(rounds) >= _FEWEST_ROUNDS else _OVERTIME)
        is_steady = len(rounds) >= _ENOUGH_ROUNDS and all(each.noise <= _STEADY for each in estimates.values())
        if spent >= limit or (spent >= effort.least_seconds and (is_steady or len(rounds) >= _MOST_ROUNDS)):
            return estimates
