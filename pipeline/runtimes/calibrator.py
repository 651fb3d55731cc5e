"""Measuring a model's activations on one sample. Only the statistics leave the child process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.runtimes.ort import Unoptimized

BINS = 2048


def peaks(model: Unoptimized, feed: Mapping[str, Any], tensors: Sequence[str]) -> dict[str, float]:
    """The largest magnitude in each tensor. It is NaN where one of the values is."""
    results = model.run(feed, tensors)
    return {name: float(np.maximum(array.max(initial=0), -array.min(initial=0))) for name, array in results.items()}


def histograms(model: Unoptimized, feed: Mapping[str, Any], limits: Mapping[str, float]) -> dict[str, Any]:
    """For each tensor, the counts of its magnitudes in `BINS` equal bins up to its limit.

    Zeros are left out: every scale holds them exactly, and after a Relu they would outweigh the rest.
    """
    counts = {}
    for name, array in model.run(feed, list(limits)).items():
        bins = np.minimum(np.abs(array[array != 0]) / np.float32(limits[name]) * BINS, BINS - 1)
        counts[name] = np.bincount(bins.astype(np.intp), minlength=BINS)
    return counts
