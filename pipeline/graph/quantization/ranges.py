"""Choosing the range of an activation from what calibration saw of it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.onnx_io.weights import Array

Method = Literal["minmax", "percentile", "entropy", "mse"]

_PERCENTILE = 0.9999
_LEAST_SHARE_BY_ENTROPY = 0.99  # on data with few distinct values, such as pixels, the divergence alone cuts far deeper
_LEVELS = 128
RANGE_BITS = 8


@dataclass(frozen=True)
class Range:
    """The values that a tensor's codes are to stand for. It includes 0."""

    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(self.high, -self.low)


def choose_range(whole: Range, histogram: Array | None, method: Method) -> Range:
    """`histogram` counts the magnitudes other than 0, in equal bins up to the peak. `minmax` needs none."""
    peak = whole.peak
    if histogram is not None and method != "minmax":
        if method == "mse":
            bins = _bins_by_squared_error(histogram, min(whole.high, -whole.low) / peak)
        else:
            bins = _bins_holding(histogram, _PERCENTILE) if method == "percentile" else _bins_by_entropy(histogram)
        peak *= bins / len(histogram)
    low, high = coarse(np.array([min(-whole.low, peak), min(whole.high, peak)]))
    return Range(-float(low), float(high))


def coarse(values: Array) -> Array:
    """Round up to a few bits. Processors differ in an activation's last bits, which then seldom reach the artifact."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    # The slack is for values such as 1 and 6, which lie on the grid and which rounding may just exceed.
    rounded: Array = np.ldexp(np.abs(np.ceil(np.ldexp(fraction, RANGE_BITS) - 1 / 64)), exponent - RANGE_BITS)
    return rounded


def _bins_holding(histogram: Array, share: float) -> int:
    return int(np.searchsorted(np.cumsum(histogram), share * histogram.sum())) + 1


def _bins_by_squared_error(histogram: Array, other_side: float) -> int:
    """The cut at which rounding and clipping together lose the least. The range's shorter side is a share of it."""
    size = len(histogram)
    cuts = np.arange(size, _LEVELS, -8)
    steps = (cuts + np.minimum(cuts, other_side * size)) / (2 * _LEVELS)
    clipped = np.square(np.maximum(np.arange(size) + 0.5 - cuts[:, None], 0)) @ histogram
    return int(cuts[np.argmin(np.square(steps) / 12 * histogram.sum() + clipped)])


def _bins_by_entropy(histogram: Array) -> int:
    """The cut that loses the least information, as the Kullback-Leibler divergence measures it."""
    least = max(_bins_holding(histogram, _LEAST_SHARE_BY_ENTROPY), _LEVELS)
    return min(range(len(histogram), least - 1, -8), key=lambda bins: _divergence(histogram, bins))


def _divergence(histogram: Array, bins: int) -> float:
    """Between the values clipped at `bins`, and those below it with each code's count spread over its bins."""
    inside = histogram[:bins].astype(np.float64)
    clipped = inside.copy()
    clipped[-1] += histogram[bins:].sum()
    used = clipped > 0
    codes = np.arange(bins) * _LEVELS // bins
    spread = (np.bincount(codes, inside) / np.maximum(np.bincount(codes, used), 1))[codes]
    true, coded = clipped[used], np.maximum(spread[used], 1e-4)
    return float((true / true.sum() * np.log(true / true.sum() / (coded / coded.sum()))).sum())
