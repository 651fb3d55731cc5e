"""Searching for a short list of layers to keep in full precision, with few trials.

A layer's sensitivity is the error that narrowing it alone causes on a few samples. These roughly add up, so a run of
layers is measured as one, and split only while it may hold the worst layer. The gate, which runs every sample, is tried
on the worst 1, 2, 4, ... layers until it passes. Bisection then shortens that list, and layers are dropped one by one.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

_PARTS = 6
_RANKING_SHARE = 0.6  # of the time; the rest is for the gate
_STEEP_FALL = 10
_MOST_FUTILE_DROPS = 3


@dataclass(frozen=True)
class Layer:
    name: str
    """Its entry in `keep_nodes`."""
    operator: str
    weight_bytes: int
    saving: int
    """What narrowing it gains, in any unit of bytes or of time."""


@dataclass(frozen=True)
class Candidate:
    """One choice of layers to keep, with the gate's result for it."""

    kept: tuple[Layer, ...]
    score: float
    passed: bool
    size: int
    narrows: bool = True
    """Whether anything was left for the step to do."""
    overflows: bool = False
    lower_is_better: bool = False


class Scorer(Protocol):
    def sensitivity(self, narrowed: Sequence[Layer]) -> float: ...
    def score(self, kept: Sequence[Layer]) -> Candidate: ...


class OutOfTime(Exception):
    """It is too late to begin another measurement."""


Ending = Literal["passes already", "found", "fails unnarrowed", "nothing passes", "out of time"]


@dataclass
class Search:
    """`run` fills the fields in."""

    layers: Sequence[Layer]
    scorer: Scorer
    seconds: float
    clock: Callable[[], float] = time.monotonic
    affordable: float = 1
    """The share of all the layers' saving that those which are kept may have."""
    sensitivities: dict[Layer, float] = field(default_factory=dict)
    """Of the layers that were measured alone."""
    trials: list[Candidate] = field(default_factory=list)
    """The first keeps nothing, and the second everything."""
    probes: int = 0
    cut_short: bool = False
    _started: float = 0

    def __post_init__(self) -> None:
        self._saving = sum(layer.saving for layer in self.layers)

    def run(self) -> Ending:
        self._started = self.clock()
        try:
            if self._passes([]):
                return "passes already"
            if not self._passes(self.layers):
                return "fails unnarrowed"
            self._shorten(self._grow())
        except OutOfTime:
            if not self.trials:
                raise
            self.cut_short = True
        return "found" if self.best.passed else "out of time" if self.cut_short else "nothing passes"

    @property
    def best(self) -> Candidate:
        """The cheapest list that passes, or else the one that scores best."""
        usable = [trial for trial in self.trials if trial.narrows and len(trial.kept) < len(self.layers)]
        passing = [trial for trial in usable if trial.passed]
        if passing:
            return min(passing, key=lambda trial: (sum(map(self._cost, trial.kept)), trial.size))
        return max(usable or self.trials, key=lambda trial: -trial.score if trial.lower_is_better else trial.score)

    def share(self, kept: Sequence[Layer]) -> float:
        """Of what narrowing all the layers saves."""
        return sum(layer.saving for layer in kept) / self._saving if self._saving else 0

    def _grow(self) -> list[Layer]:
        """The shortest start of the ranking that passes, or nothing."""
        ranking, ranked = self._ranking(), list[Layer]()
        failing, most = 0, len(self.layers) - 1
        while failing < most:
            for layer in ranking:
                if layer and self.share([*ranked, layer]) > self.affordable:
                    most = len(ranked)
                    break
                ranked += [layer] if layer else []
                if len(ranked) == min(2 * failing or 1, most) or (not layer and len(ranked) > failing):
                    break
            enough = len(ranked)
            if enough > failing and self._passes(ranked):
                while enough - failing > 1:
                    middle = (failing + enough) // 2
                    failing, enough = (failing, middle) if self._passes(ranked[:middle]) else (middle, enough)
                return ranked[:enough]
            failing = enough
        return []

    def _shorten(self, kept: list[Layer]) -> None:
        """The last layer is known to be needed. Of the others, those ranked lowest are the likeliest to be idle."""
        futile = 0
        for layer in reversed(kept[:-1]):
            rest = [other for other in kept if other != layer]
            kept, futile = (rest, 0) if self._passes(rest) else (kept, futile + 1)
            if futile == _MOST_FUTILE_DROPS:
                return

    def _ranking(self) -> Iterator[Layer | None]:
        """The layers by falling sensitivity for their cost. Once time is short, a run of layers comes unsplit.

        None marks a steep fall, where the gate is worth a try before the rest is ranked.
        """
        runs: list[tuple[float, int, Sequence[Layer]]] = [(-math.inf, 0, self.layers)]
        order = itertools.count(1)
        while runs:
            urgency, _, run = heapq.heappop(runs)
            if len(run) == 1 or not urgency or not self._may_rank():
                yield from run
                if runs and runs[0][0] * _STEEP_FALL > urgency:
                    yield None
                continue
            size = len(run) if len(run) <= _PARTS * 1.5 else _PARTS
            for part in (run[len(run) * at // size : len(run) * (at + 1) // size] for at in range(size)):
                own = -self._sensitivity(part) / min(map(self._cost, part)) if self._may_rank() else urgency / size
                heapq.heappush(runs, (own, next(order), part))

    def _may_rank(self) -> bool:
        late = self.clock() - self._started > self.seconds * _RANKING_SHARE
        self.cut_short |= late
        return not late

    def _cost(self, layer: Layer) -> float:
        """Half for the saving that is lost and half for being one more entry, so that the list is light and short."""
        return 1 / len(self.layers) + self.share([layer])

    def _sensitivity(self, layers: Sequence[Layer]) -> float:
        self.probes += 1
        sensitivity = self.scorer.sensitivity(layers)
        if len(layers) == 1:
            self.sensitivities[layers[0]] = sensitivity
        return sensitivity

    def _passes(self, kept: Sequence[Layer]) -> bool:
        if self.trials and self.clock() - self._started > self.seconds:
            raise OutOfTime
        self.trials.append(self.scorer.score(kept))
        return self.trials[-1].passed
