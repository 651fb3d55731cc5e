"""Feeds that are longer than a limit in an edit. Guesses are short, so a cut at 512 tokens leaves them whole."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.checks.edits import literals
from pipeline.checks.excerpt import Excerpt
from pipeline.checks.model_file import ModelFile, only
from pipeline.checks.probes import Probe
from pipeline.graph import dataflow
from pipeline.graph.op_groups import COMPARING, MEASURING

_COMPARISONS = COMPARING - {"Equal"} | {"Min", "Max", "Clip", "Mod"}
_MOST_LENGTHS = 3
_MOST_GROWTH = 80
"""Enough for 4096 tokens. It spares a model a batch of 512, where that number is a limit on tokens."""
_LONGEST_WITH_ATTENTION = 2050
"""Its memory grows with the square of the length."""


def longer_feeds(excerpt: Excerpt, most_growth: int) -> Iterator[Probe]:
    """The later file's feed, with one free axis just past a limit that only one of the files holds."""
    step = excerpt.step
    old = _limits(step.before, [step.origin(name) or "" for name in excerpt.ends])
    limits = sorted(old ^ _limits(step.after, excerpt.ends))
    most_growth = min(most_growth, _MOST_GROWTH)
    feed = only(excerpt.samples[1], step.after.inputs)
    axes: dict[object, list[tuple[str, int]]] = {}
    for name in filter(feed.__contains__, excerpt.starts):
        for at, size in enumerate(step.after.input_shapes[name] or ()):
            if not isinstance(size, int) and feed[name].shape[at]:
                axes.setdefault(size or (name, at), []).append((name, at))
    attends = any(
        node.op_type.endswith(("Softmax", "Attention"))
        for node in dataflow.upstream(step.after.model.graph, excerpt.ends)
    )
    for places in axes.values():
        first, axis = places[0]
        usual = feed[first].shape[axis]
        longest = min(usual * most_growth, _LONGEST_WITH_ATTENTION) if attends else usual * most_growth
        # Positions count from 0, so it takes two more for one to exceed the limit.
        for length in [limit + 2 for limit in limits if usual < limit + 2 <= longest][-_MOST_LENGTHS:]:
            longer = dict(feed)
            for name, at in places:
                longer[name] = np.take(longer[name], np.arange(length), at, mode="wrap")
            yield f'"{first}" of shape {list(longer[first].shape)}', longer


def _limits(file: ModelFile, ends: Sequence[str]) -> set[int]:
    """The numbers at which the nodes before `ends` cut a tensor, or to which they compare a size or a position."""
    from_sizes: set[str] = set()
    limiting = []
    for node in dataflow.upstream(file.model.graph, ends):
        reads_sizes = not from_sizes.isdisjoint(node.input)
        if node.op_type == "Slice" or (reads_sizes and node.op_type in _COMPARISONS):
            limiting.append(node)
        if node.op_type in MEASURING or (
            reads_sizes and all(name in from_sizes or name not in file.varying for name in node.input)
        ):
            from_sizes.update(filter(None, node.output))
    operands = [name for node in limiting for name in (node.input[1:3] if node.op_type == "Slice" else node.input)]
    constant = [name for name in operands if name not in file.varying and name not in from_sizes]
    numbers = literals(file, [*limiting, *dataflow.upstream(file.model.graph, constant)])
    return {abs(int(each)) for each in numbers if not isinstance(each, str) and np.isfinite(each)}
