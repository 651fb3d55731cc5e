"""How well a quantized model's output agrees with the source's, in figures that tell good models from damaged ones.

One cosine would miss an offset, a dead channel, and scores that stand beside boxes. The limits lie between the figures
of trained models that kept their accuracy and of those that lost it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks.tolerance import arrays_in, cosine, is_float
from pipeline.onnx_io.weights import Array

_MEAN_COSINE, _LOWEST_COSINE = 0.98, 0.95
_ERROR, _SCORES_ERROR, _OFFSET = 0.2, 0.35, 0.15
"""As shares of the standard deviation of the source's values."""
_CHANNEL_ERROR, _CLASS_ERROR = 0.6, 1.5
"""As shares of the channel's own. One of many classes may hardly vary over a few samples."""
_TIE, _WIDE_TIE = 0.01, 0.05
"""Two scores that lie closer than this share of their row's spread may change places."""
_TURNED, _CLEARLY_TURNED = 0.1, 0.05
_FEW_VALUES, _MANY_CHANNELS, _FEWEST_IN_A_CHANNEL = 32, 32, 8
_FAINT_SCORE, _CLEAR_SCORE = 0.05, 0.25

Pairs = Sequence[tuple[Array, Array]]


@dataclass(frozen=True)
class Agreement:
    """How well one output agrees, over all samples."""

    name: str
    cosine: float
    """The lowest of any sample."""
    error: float
    """The root mean square, as a share of the standard deviation of the source's values."""
    decisions: int
    """The rows of scores that it holds, or 0 if it holds no scores."""
    changed: int
    """The rows whose arg max differs, other than by a tie."""
    flaw: str
    """The first limit that it misses. It reads on from the name."""

    @property
    def holds(self) -> bool:
        return not self.flaw

    def __str__(self) -> str:
        kept = f", and the same arg max in {self.decisions - self.changed} of {self.decisions} rows"
        figures = f"a lowest cosine of {self.cosine:.4f}, an error of {self.error:.1%}{kept if self.decisions else ''}"
        return f'"{self.name}" has {figures}{f", but {self.flaw}" if self.flaw else ""}'


def measure_agreement(
    name: str, expected: Sequence[Any], actual: Sequence[Any], score_axis: int | None, *, only_scores: bool = False
) -> Agreement | None:
    """None unless the output holds floats, in the same shapes on both sides.

    With `only_scores` it is known to hold nothing else, so that the direction of a row means little.
    """
    pairs = _pairs(expected, actual)
    if not pairs:
        return None
    if all(want.size < _FEW_VALUES for want, _ in pairs):  # a few numbers have no steady direction
        cosines = [cosine(*(np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1)))]
    else:
        cosines = [cosine(*pair) for pair in pairs]
    whole = _Moments.of(pairs, None)
    spread = max(float(whole.deviation[0]), 1e-3 * float(whole.size[0]), 1e-30)
    error, offset = float(whole.error[0]) / spread, float(whole.offset[0]) / spread
    leads = _lost_leads(pairs, score_axis)
    changed, most_error = int(np.sum(leads > _TIE)), _SCORES_ERROR if leads.size else _ERROR

    flaw = ""
    if changed > _TURNED * leads.size or np.sum(leads > _WIDE_TIE) > _CLEARLY_TURNED * leads.size:
        flaw = f"it must be the same in {1 - _CLEARLY_TURNED:.0%} of them"
    elif not (only_scores and leads.size) and (np.mean(cosines) < _MEAN_COSINE or min(cosines) < _LOWEST_COSINE):
        flaw = f"the mean cosine must reach {_MEAN_COSINE}, and the lowest {_LOWEST_COSINE}"
    elif error > most_error:
        flaw = f"the error must stay within {most_error:.0%} of its standard deviation"
    elif abs(offset) > _OFFSET:
        flaw = f"it is shifted by {whole.offset[0]:.3g}"
    else:
        flaw = _lost_channel(pairs, 1, bool(leads.size)) or _lost_channel(pairs, -1, bool(leads.size))
    return Agreement(name, min(cosines), error, leads.size, changed, flaw)


def is_drowned(expected: Sequence[Any], actual: Sequence[Any]) -> bool:
    """Whether results differ about as much as they vary, so that a tolerance which they keep says nothing of them."""
    pairs = _pairs(expected, actual)
    if not pairs:
        return False
    whole = _Moments.of(pairs, None)
    spread, size = float(whole.deviation[0]), float(whole.size[0])
    return bool(whole.error[0] > _SCORES_ERROR * (spread if spread > 1e-5 * size else size) > 0)


@dataclass(frozen=True)
class _Moments:
    """For each slice along one axis, over all samples."""

    count: int
    size: Array
    """The root mean square of the source's values."""
    deviation: Array
    other_deviation: Array
    error: Array
    offset: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, pairs: Pairs, axis: int | None) -> "_Moments":
        count, sums, lows, highs = 0, [], [], []
        for pair in pairs:
            at = 0 if axis is None else axis % pair[0].ndim
            shape = (1, 1, -1) if axis is None else (math.prod(pair[0].shape[:at]), pair[0].shape[at], -1)
            want, got = (array.reshape(shape) for array in pair)
            count += want.size // want.shape[1]
            errors = got - want
            plain = [array.sum((0, 2), np.float64) for array in (want, got)]
            sums.append([*plain, *(np.einsum("ijk,ijk->j", a, a, dtype=np.float64) for a in (want, got, errors))])
            lows.append(want.min((0, 2)))
            highs.append(want.max((0, 2)))
        mean, other_mean, square, other_square, error = np.sum(sums, 0) / count
        deviations = (np.sqrt(np.maximum(s - m**2, 0)) for m, s in ((mean, square), (other_mean, other_square)))
        deviation, other_deviation = deviations
        extremes = np.min(lows, 0), np.max(highs, 0)
        return cls(count, np.sqrt(square), deviation, other_deviation, np.sqrt(error), other_mean - mean, *extremes)


def _lost_channel(pairs: Pairs, axis: int, holds_scores: bool) -> str:
    """Says which slice along `axis` went dead, or has an error about as large as its own values' spread."""
    lengths = {want.shape[axis] if want.ndim > 1 else 1 for want, _ in pairs}
    if len(lengths) > 1 or lengths == {1}:
        return ""
    each = _Moments.of(pairs, axis)
    if each.count < _FEWEST_IN_A_CHANNEL:
        return ""
    are_many = len(each.size) >= _MANY_CHANNELS
    typical = np.median(each.deviation) if are_many else 0
    # Between 0 and 1 it may be a probability, which matters only where it is high.
    is_share, span = (each.low >= 0) & (each.high <= 1), each.high - each.low
    varies = np.where(is_share, span >= _FAINT_SCORE, each.deviation > np.maximum(typical / 4, each.size / 100))
    is_dead = varies & (each.other_deviation < each.deviation / 10)
    scale = np.maximum(each.deviation, np.where(is_share & (each.count > 256), 0, np.maximum(typical, each.size / 100)))
    limit = _CLASS_ERROR if holds_scores and are_many else _CHANNEL_ERROR
    is_off = np.where(is_share, span >= _CLEAR_SCORE, each.deviation > 0) & (each.error > limit * scale)
    for lost, what in ((is_dead, "no longer varies"), (is_off, "is off by about as much as it varies")):
        if lost.any():
            return f"its slice {lost.argmax()} along axis {axis} {what}"
    return ""


def _lost_leads(pairs: Pairs, axis: int | None) -> Array:
    """For each row of scores, how far the source puts the other's choice behind its own, as a share of the spread."""
    leads, spreads = [], []
    for want, got in pairs:
        if axis is not None and want.ndim and want.shape[axis] > 1:
            picked = np.take_along_axis(want, got.argmax(axis, keepdims=True), axis).squeeze(axis)
            leads.append(np.ravel(want.max(axis) - picked))
            spreads.append(np.ravel(np.ptp(want, axis)))
    if not leads:
        return np.zeros(0)
    spread = np.concatenate(spreads)
    # With two classes the lead is the row's whole spread, however small.
    shares: Array = np.concatenate(leads) / np.maximum(spread, max(np.median(spread), 1e-30))
    return shares


def _pairs(expected: Sequence[Any], actual: Sequence[Any]) -> Pairs:
    """The arrays of floats. There are none if any shape differs."""
    wanted, got = arrays_in(list(expected)), arrays_in(list(actual))
    if [each.shape for each in wanted] != [each.shape for each in got]:
        return []
    return [_numbers(one, other) for one, other in zip(wanted, got, strict=True) if is_float(one.dtype) and one.size]


def _numbers(want: Array, got: Array) -> tuple[Array, Array]:
    """With 0 where either has no number, or a mask's stand-in for infinity. The tolerance judges those places."""
    wide = np.float64 if want.itemsize > 4 else np.float32
    want, got = want.astype(wide, copy=False), got.astype(wide, copy=False)
    is_number = (np.abs(want) < 1e18) & np.isfinite(got)
    return (want, got) if is_number.all() else (np.where(is_number, want, 0), np.where(is_number, got, 0))
