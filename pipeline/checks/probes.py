"""Values that usual guesses miss: far larger and smaller ones, those at a threshold, and each row of a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.checks.model_file import Values
from pipeline.onnx_io.weights import Array

Bounds = tuple[float, float]
Probe = tuple[str, Values]
"""What it is, in words, and the tensors that it replaces."""

UNBOUNDED = -math.inf, math.inf
_SCALES = 300, 10, 1e5, 1e-3, 1
_MOST_FILLS = 8
_ENOUGH_VALUES = 256
_MOST_DRAWS = 16
_LARGEST_INTEGER = 1 << 16
"""An integer may be a size or a number of iterations."""
_FAR_INTEGERS = -1, -2, -7, 2049, (1 << 16) + 1, (1 << 24) + 1
"""Below 0, and the first that FP16, 16 bits and FP32 cannot hold."""


def float_probes(
    tensors: Values, bounds: Mapping[str, Bounds], thresholds: Sequence[float], rng: np.random.Generator
) -> Iterator[Probe]:
    """Other values for all of `tensors` at once, the most telling first."""

    def probe(text: str, draw: Any) -> Probe:
        return text, {name: _fitted(draw(like.shape), like, bounds[name]) for name, like in tensors.items()}

    if not tensors:
        return
    draws = min(-(-_ENOUGH_VALUES // max(min(like.size for like in tensors.values()), 1)), _MOST_DRAWS)
    ordered = np.sort(np.array(thresholds, np.float64))
    near = np.concatenate([ordered, ordered * 0.999, ordered * 1.001, (ordered[1:] + ordered[:-1]) / 2, [0]])
    for number in range(draws):
        yield probe("values near the constants that it holds", lambda shape: rng.choice(near, shape))
        for scale in _SCALES:
            yield probe(f"values of about ±{scale:g}", lambda shape, scale=scale: rng.standard_normal(shape) * scale)
            for signed in (scale, -scale):
                yield probe(f"values from 0 to {signed:g}", lambda shape, signed=signed: rng.random(shape) * signed)
        leading = sorted(thresholds[:_MOST_FILLS])
        between = [(low + high) / 2 for low, high in pairwise(leading)]
        for fill in () if number else dict.fromkeys([0.0, *leading, *between]):
            yield probe(f"the value {fill:g} throughout", lambda shape, fill=fill: np.full(shape, fill))


def discrete_probes(
    name: str, like: Array, bounds: Bounds, constants: Sequence[float | str], rng: np.random.Generator
) -> Iterator[Probe]:
    """For an input of integers, booleans or strings: each constant that it may be compared with, and its neighbours."""
    values: list[Any] = [each for each in constants if isinstance(each, str)]
    if like.dtype.kind != "O":
        whole = (int(each) for each in constants if not isinstance(each, str) and each % 1 == 0)
        near = [number + step for number in whole for step in (0, 1, -1) if number < 0 or number + step >= 0]
        limits = (0, 1) if like.dtype.kind == "b" else (np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)
        low, high = max(limits[0], bounds[0], -_LARGEST_INTEGER), min(limits[1], bounds[1], _LARGEST_INTEGER)
        values = [number for number in dict.fromkeys([*near, 0, 1, 2, 5]) if low <= number <= high]
    for value in values[: _MOST_FILLS * 3]:
        yield f'{value} in "{name}"', {name: np.full(like.shape, value, like.dtype)}
    yield from sweep(name, like, np.array(values, like.dtype), rng)


def far_integers(name: str, like: Array) -> Iterator[Probe]:
    """For an input that is only computed with, so that no value costs time or memory."""
    limits = np.iinfo(like.dtype)
    for value in _FAR_INTEGERS:
        if limits.min <= value <= limits.max:
            yield f'{value} in "{name}"', {name: np.full(like.shape, value, like.dtype)}


def missing_values(name: str, like: Array) -> Iterator[Probe]:
    """For an input that the model itself tests for NaN or infinity."""
    for value in (math.nan, math.inf, -math.inf):
        gaps = like.copy()
        gaps.flat[::3] = value
        yield f'{value} among the values of "{name}"', {name: gaps}


def sweep(name: str, like: Array, values: Array, rng: np.random.Generator) -> Iterator[Probe]:
    """Each of `values` once. They are shuffled, so that a sweep that is cut short still spreads over all."""
    shuffled = rng.permutation(values)
    for start in range(0, len(shuffled) if like.size else 0, like.size or 1):
        part = np.resize(shuffled[start : start + like.size], like.shape).astype(like.dtype)
        yield f'values such as {part.flat[0]} in "{name}"', {name: part}


def _fitted(values: Array, like: Array, bounds: Bounds) -> Array:
    largest = 6e4 if like.itemsize < 4 else 3e38
    return np.asarray(np.clip(values, max(bounds[0], -largest), min(bounds[1], largest)), like.dtype)
