"""The source's results, on the most telling inputs that it runs on."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pipeline.checks.feeds import MOST_VALUES, Feeder, Feeds
from pipeline.checks.route import Route
from pipeline.checks.snapshot import Values
from pipeline.checks.tolerance import arrays_in, is_float
from pipeline.errors import BuildError
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_bytes
from pipeline.util.process import ChildDied

_REMEMBERED_RUNS = 2  # one at each size
_recent: dict[str, list[Values]] = {}
"""A model's next target is likely to ask the same of the source."""


@dataclass(frozen=True)
class Baseline:
    feeds: Feeds
    samples: list[Values]
    """Each of the feeds, together with the source's results."""


class Worth(IntEnum):
    """How much it proves to reproduce some values."""

    VOID = 0
    PARTIAL = 1
    TELLING = 2


def run_source(route: Route, feeder: Feeder) -> Baseline | str:
    """The baseline, or else why there is none."""
    best: tuple[Worth, Baseline] | None = None
    reason = ""
    for feeds in feeder.candidates():
        try:
            samples = _run(route, feeds)
        except ChildDied as death:
            raise BuildError(
                f"onnxruntime {death} on the source model, before any step",
                details=[f"fed {feeds.description}"],
                fix=f"{feeder.advice()}; ZOOMAKE_TIMEOUT sets the time limit, and verify = false skips the check",
            ) from None
        except Refused as refusal:
            if not refusal.loaded:
                return f"onnxruntime cannot load the source: {refusal.details[0]}"
            reason = reason or f"the source does not run on {feeds.description} ({refusal.details[0]})"
            continue
        value = worth(samples, route.compared[0])
        if best is None or value > best[0]:
            best = value, Baseline(feeds, samples)
        if value == Worth.TELLING:
            break
    if best:
        return _with_other_sizes(best[1], route, feeder)
    return f"{reason or f'the inputs hold more than {MOST_VALUES:,} values'}; {feeder.advice()}"


def worth(samples: list[Values], names: Iterable[str]) -> Worth:
    arrays = [[array for values in samples for array in arrays_in(values[name])] for name in names]
    floats = [each for each in arrays if any(is_float(array.dtype) for array in each)]
    if not any(map(_holds_numbers, floats or arrays)):
        return Worth.VOID
    complete = all(map(_holds_numbers, arrays)) and not any(np.isnan(a).any() for each in floats for a in each)
    varied = any(array.any() for each in floats or arrays for array in each)
    return Worth.TELLING if complete and varied else Worth.PARTIAL


def _holds_numbers(arrays: list[Array]) -> bool:
    return any(np.isfinite(array).any() if is_float(array.dtype) else array.size for array in arrays)


def _with_other_sizes(first: Baseline, route: Route, feeder: Feeder) -> Baseline:
    """A step can be right at one batch size or length and wrong at another."""
    notes: list[str] = []
    for feeds in feeder.other_sizes(first.feeds):
        try:
            return Baseline(first.feeds.followed_by(feeds), first.samples + _run(route, feeds))
        except (Refused, ChildDied):
            notes = ["the source ran at only one of the sizes that were tried for its free axes"]
    return Baseline(first.feeds.noting(notes), first.samples)


def _run(route: Route, feeds: Feeds) -> list[Values]:
    key = hash_bytes(pickle.dumps((route.source.sha256, route.fetched[0], feeds.samples)))
    if key not in _recent:
        _recent[key] = route.source.run(feeds.samples, route.fetched[0])
        if len(_recent) > _REMEMBERED_RUNS:
            del _recent[next(iter(_recent))]
    return _recent[key]
