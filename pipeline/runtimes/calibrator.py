"""Measuring a model's activations on one sample. Only the statistics leave the child process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.onnx_io.weights import Array
from pipeline.runtimes.ort import Unoptimized

BINS = 2048


class Probe(NamedTuple):
    tensor: str
    axis: int | None = None
    """That of its channels. Without one, the whole tensor is one channel."""


@dataclass(frozen=True)
class Channels:
    """Each array has an entry for each channel. The bounds include 0, and are NaN where one of the values is."""

    low: Array
    high: Array
    total: Array
    count: int

    @property
    def mean(self) -> Array:
        return self.total / max(self.count, 1)

    @property
    def peak(self) -> Array:
        peak: Array = np.maximum(self.high, -self.low)
        return peak

    def joined(self, other: "Channels") -> "Channels":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(low, high, self.total + other.total, self.count + other.count)


def channels(model: Unoptimized, feed: Mapping[str, Any], probes: Sequence[Probe]) -> dict[Probe, Channels]:
    results, found = model.run(feed, [probe.tensor for probe in probes]), {}
    for probe in probes:
        values = _by_channel(results[probe.tensor], probe.axis)
        with np.errstate(invalid="ignore"):
            total = values.sum((0, 2), np.float64)
        low, high = values.min((0, 2), initial=0), values.max((0, 2), initial=0)
        found[probe] = Channels(low, high, total, values.shape[0] * values.shape[2])
    return found


def histograms(model: Unoptimized, feed: Mapping[str, Any], limits: Mapping[Probe, Array]) -> dict[Probe, Array]:
    """For each tensor, the counts of its magnitudes in `BINS` equal bins up to the limit of their channel.

    Zeros are left out: every scale holds them exactly, and after a Relu they would outweigh the rest.
    """
    results, counts = model.run(feed, [probe.tensor for probe in limits]), {}
    for probe, limit in limits.items():
        values = _by_channel(results[probe.tensor], probe.axis)
        bins = np.minimum(np.abs(values) / limit.astype(np.float32)[:, None] * BINS, BINS - 1)
        counts[probe] = np.bincount(bins.astype(np.intp).ravel(), minlength=BINS)
        counts[probe][0] -= values.size - np.count_nonzero(values)
    return counts


def _by_channel(array: Array, axis: int | None) -> Array:
    """With three axes, of which the second has the channels."""
    if axis is None:
        return array.reshape(1, 1, -1)
    axis %= array.ndim
    before, after = np.prod(array.shape[:axis], dtype=int), np.prod(array.shape[axis + 1 :], dtype=int)
    return array.reshape(before, array.shape[axis], after)
