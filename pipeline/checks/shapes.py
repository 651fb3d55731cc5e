"""Relating declared shapes: those of one input in two models, and axes that are named after others."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from pipeline.graph.declared import could_equal
from pipeline.graph.interface import Dimension

Shape = list[Dimension]


def shapes_of(feed: Mapping[str, object]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}


def overlay(shape: Shape, later: Shape) -> Shape:
    """`shape` with the sizes that `later`, of the same rank, fixes."""
    return [new if isinstance(new, int) else old for old, new in zip(shape, later, strict=True)]


def fixed_axes(shape: Sequence[Dimension] | None, later: Sequence[Dimension] | None) -> Iterator[tuple[str, int]]:
    """Each named axis of `shape` to which `later` gives a size, with that size."""
    for old, new in zip(shape or (), later or (), strict=False):
        if isinstance(old, str) and isinstance(new, int):
            yield old, new


def summands(axis: str, symbols: Collection[str]) -> list[str]:
    """The names and numbers whose sum the axis is, as in "past + sequence". Empty if it is no sum.

    A decoder's "total_sequence_length" is that of its past and its new tokens, if both are among `symbols`.
    """
    if "+" in axis:
        terms = [term.strip() for term in axis.split("+")]
        return terms if all(term in symbols or term.isdigit() or term.isidentifier() for term in terms) else []
    kind = axis.removeprefix("total_")
    return [f"past_{kind}", kind] if kind != axis and kind in symbols and f"past_{kind}" in symbols else []


def total_of(terms: Sequence[str], sizes: Mapping[str, int]) -> int:
    return sum(int(term) if term.isdigit() else sizes[term] for term in terms)


def before_reshape(shape: Shape, later: Shape) -> Shape:
    """`shape`, with as many sizes fixed as it takes for its values to fill an input of shape `later`."""
    if aligned := _without_ones(later, shape):
        return overlay(shape, [later[index] for index in aligned])
    free = [index for index, axis in enumerate(shape) if not isinstance(axis, int)]
    result = list(shape)
    if free and free[0] == 0 and later and isinstance(later[0], int):
        result[0] = later[0] if len(free) > 1 or not _is_static(later) else result[0]
    if free and _is_static(later):
        for index in free[:-1]:
            result[index] = result[index] if isinstance(result[index], int) else 1
        result[free[-1]] = 1
        result[free[-1]] = fixed_count(later) // (fixed_count(result) or 1)
    return result


def reshaped(sizes: Sequence[int], shape: Shape, later: Shape, *, only_ones: bool) -> list[int] | None:
    """The sizes in which an array of `sizes`, declared as `shape`, fills an input declared as `later`.

    With `only_ones`, no more may happen than that axes of length 1 come or go.
    """
    result = [axis if isinstance(axis, int) else 1 for axis in later]
    if (aligned := _without_ones(later, list(sizes))) is not None:
        for index, size in zip(aligned, sizes, strict=True):
            result[index] = size
        return result
    if (aligned := _without_ones(list(sizes), later)) is not None:
        return [sizes[index] for index in aligned]
    if only_ones:
        return None
    by_symbol = {axis: size for axis, size in zip(shape, sizes, strict=False) if axis is not None}
    free = [index for index, axis in enumerate(later) if not isinstance(axis, int)]
    unnamed = [index for index in free if later[index] not in by_symbol]
    for index in free:
        result[index] = by_symbol.get(later[index] or "", sizes[index] if index < len(sizes) else 1)
    if free:
        rest = (unnamed or free)[-1]
        result[rest] = 1
        result[rest] = math.prod(sizes) // (math.prod(result) or 1)
    return result if math.prod(result) == math.prod(sizes) else None


def _without_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of `longer` that stay when enough of its 1s are left out, last ones first, to agree with `shorter`."""
    surplus = len(longer) - len(shorter)
    if surplus < 0:
        return None
    ones = [index for index in reversed(range(len(longer))) if longer[index] == 1]
    for dropped in itertools.combinations(ones, surplus):
        kept = [index for index in range(len(longer)) if index not in dropped]
        if could_equal([longer[index] for index in kept], shorter):
            return kept
    return None


def _is_static(shape: Shape) -> bool:
    return all(isinstance(axis, int) for axis in shape)


def fixed_count(shape: Shape) -> int:
    return math.prod(axis for axis in shape if isinstance(axis, int))
