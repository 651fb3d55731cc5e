"""The sizes of a feed: keeping sums of axes true, what they cost, and how messages name them."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.shapes import shapes_of, summands, total_of

Sizes = Mapping[str, int | Sequence[int]]
"""Sizes to try, as a user names them: the shape of an input, or the size of a named axis."""
Shapes = Mapping[str, Sequence[int]]

_CHEAP_VALUES = 1 << 26
_MOST_ALIKE = 3


def with_sums(file: ModelFile, shapes: Shapes, but: Container[str] = ()) -> dict[str, list[int]]:
    """The shapes, in which each axis that is named as a sum of others has that sum."""
    axes = {name: list(zip(file.input_shapes[name] or shape, shape, strict=True)) for name, shape in shapes.items()}
    sizes = {axis: size for each in axes.values() for axis, size in each if isinstance(axis, str)}
    for axis in sizes:
        terms = summands(axis, sizes)
        if terms and axis not in but and all(term in sizes or term.isdigit() for term in terms):
            sizes[axis] = total_of(terms, sizes)
    return {
        name: [sizes[axis] if isinstance(axis, str) and summands(axis, sizes) else size for axis, size in each]
        for name, each in axes.items()
    }


def describe_sizes(feed: Values) -> str:
    return in_words(shapes_of(feed))


def in_words(shapes: Shapes) -> str:
    """Of a decoder's many cache inputs, which have one shape, only the first is named."""
    counts = Counter(map(tuple, shapes.values()))
    parts, seen = [], set()
    for name, shape in shapes.items():
        alike = counts[tuple(shape)]
        if alike <= _MOST_ALIKE:
            parts.append(f'"{name}" {list(shape)}')
        elif tuple(shape) not in seen:
            parts.append(f'"{name}" and {alike - 1} more {list(shape)}')
        seen.add(tuple(shape))
    return ", ".join(parts)


def is_costly(shapes: Shapes) -> bool:
    return count_values(shapes) > _CHEAP_VALUES


def count_values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
