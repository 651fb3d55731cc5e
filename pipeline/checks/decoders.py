"""Cases for the two sizes at which a decoder is really run: a prompt with an empty past, and one new token."""

import re

import numpy as np

from pipeline.checks.cases import Cases
from pipeline.checks.feed_sizes import with_sums
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.shapes import shapes_of, summands
from pipeline.checks.subject import Subject
from pipeline.graph.axes import is_batch_axis
from pipeline.graph.op_groups import CASTS, QDQ
from pipeline.onnx_io import walk

Axis = tuple[str, int]
"""An input, and the index of one of its axes."""

_CACHE = re.compile("past|cache|(?<![a-z])kv", re.IGNORECASE)
_SAME_TENSOR = CASTS | QDQ | {"Identity"}
_PROMPT = 8


def decoder_sizes(subject: Subject) -> Cases[None]:
    file = subject.ends.artifact
    if not subject.result:
        return
    free = _free_axes(file)
    past = _past_axes(file, free)
    if not past:
        return
    feeds = [only(values, file.inputs) for values in subject.result.samples]
    check, cached = subject.sections[-1].size_check, {name for name, _ in past}
    # What a cache holds in full, such as an encoder's results, keeps its length.
    kept = {symbol for (name, _), symbol in free.items() if symbol and (name in cached or _CACHE.search(name))}
    symbols = set(free.values())
    masks = [axis for axis in free if _is_mask(axis[0]) and axis[1] == np.ndim(feeds[0][axis[0]]) - 1]
    new = [
        axis
        for axis, symbol in free.items()
        if axis not in past and symbol not in kept and not summands(symbol, symbols)
    ]
    tries = []
    # A merged decoder has a flag that chooses its branch.
    for feed in {_flags(feed): feed for feed in reversed(feeds)}.values():
        old = shapes_of(feed)
        past_length = max(old[name][at] for name, at in past)
        lengths = {old[name][at] for name, at in new if (name, at) not in masks}
        totals = [(name, at) for name, at in masks if old[name][at] - past_length in lengths]
        for before, count in ((0, _PROMPT), (past_length or _PROMPT, 1)):
            count = count if lengths else 0
            sizes = dict.fromkeys(new, count or 1) | dict.fromkeys(past, before) | dict.fromkeys(totals, before + count)
            shapes = {
                name: [sizes.get((name, at), size) for at, size in enumerate(shape)] for name, shape in old.items()
            }
            resized = check.resized([feed], with_sums(file, shapes))
            tries.append(resized | {name: np.ones_like(resized[name]) for name, _ in masks})
    yield from check.try_where_source_runs(feeds, tries, is_proved=subject.settings.is_proved)


def _free_axes(file: ModelFile) -> dict[Axis, str]:
    """The name, if any, of each free axis that is no batch."""
    return {
        (name, at): axis or ""
        for name, shape in file.input_shapes.items()
        if shape
        for at, axis in enumerate(shape)
        if not isinstance(axis, int) and not (is_batch_axis(shape, at) and not _CACHE.search(axis or ""))
    }


def _past_axes(file: ModelFile, free: dict[Axis, str]) -> list[Axis]:
    """Those that are named so; or else those along which an input is continued, to become one of several outputs."""
    if named := [axis for axis, symbol in free.items() if _CACHE.search(symbol) and "+" not in symbol]:
        return named
    if len(file.outputs) < 2:
        return []
    inputs, continued = {name: name for name in file.inputs}, set()
    nodes, results = list(walk.nodes_in(file.model.graph)), set(file.outputs)
    for node in reversed(nodes):
        if node.op_type in _SAME_TENSOR and results.intersection(node.output):
            results.update(node.input[:1])
    for node in nodes:
        name = inputs.get(node.input[0]) if node.input else None
        if name and node.op_type in _SAME_TENSOR:
            inputs[node.output[0]] = name
        elif name and node.op_type == "Concat" and (node.output[0] in results or _CACHE.search(name)):
            continued.add((name, walk.int_attribute(node, "axis") % len(file.input_shapes[name] or [1])))
    symbols = {free[axis] for axis in continued & free.keys()} - {""}
    return [axis for axis, symbol in free.items() if axis in continued or symbol in symbols]


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _flags(feed: Values) -> tuple[bool, ...]:
    arrays = (value for value in feed.values() if isinstance(value, np.ndarray))
    return tuple(bool(array.item()) for array in arrays if array.dtype.kind == "b" and array.size == 1)
