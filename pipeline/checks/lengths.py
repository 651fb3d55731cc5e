"""Feeds that are longer than an edited Slice allows. Guesses are short, so a cut at 512 tokens leaves them whole."""

from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.checks.edits import literals
from pipeline.checks.excerpt import Excerpt
from pipeline.checks.model_file import ModelFile, only
from pipeline.checks.probes import Probe
from pipeline.graph import dataflow
from pipeline.graph.interface import shape_of

_MOST_LENGTHS = 3
_LONGEST_WITH_ATTENTION = 2049
"""Its memory grows with the square of the length."""


def longer_feeds(excerpt: Excerpt, most_growth: int) -> Iterator[Probe]:
    """The later file's feed, with one free axis just past a limit that only one of the files holds."""
    step = excerpt.step
    old = _limits(step.before, [step.origin(name) or "" for name in excerpt.ends])
    limits = sorted(old ^ _limits(step.after, excerpt.ends))
    feed = only(excerpt.samples[1], step.after.inputs)
    axes: dict[object, list[tuple[str, int]]] = {}
    for name in filter(feed.__contains__, excerpt.starts):
        for at, size in enumerate(shape_of(step.after.inputs[name]) or ()):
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
        for length in [limit + 1 for limit in limits if usual <= limit < longest][-_MOST_LENGTHS:]:
            longer = dict(feed)
            for name, at in places:
                longer[name] = np.take(longer[name], np.arange(length), at, mode="wrap")
            yield f'"{first}" of shape {list(longer[first].shape)}', longer


def _limits(file: ModelFile, ends: Sequence[str]) -> set[int]:
    """The numbers from which the Slices before `ends` compute their bounds."""
    graph = file.model.graph
    slices = [node for node in dataflow.upstream(graph, ends) if node.op_type == "Slice"]
    sizes = {node.output[0] for node in graph.node if node.op_type in ("Shape", "Size")}
    bounds = dataflow.upstream(graph, [name for node in slices for name in node.input[1:3]], sizes)
    return {abs(int(each)) for each in literals(file, [*slices, *bounds]) if not isinstance(each, str)}
