"""Whether a user would draw the same conclusions from two sets of results.

INT8 and INT4 move single values so far that no limit on the error says much. So their results must also point the same
way, and pick the same classes, on enough samples.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.checks.cases import Case, Finding
from pipeline.checks.figures import Agreement, measure_agreement
from pipeline.checks.model_file import ModelFile, Values, fingerprint
from pipeline.checks.samples import ENOUGH_DECISIONS, SampleSet
from pipeline.checks.tolerance import (
    FP16,
    INT8,
    INT8_LAYER,
    Tolerance,
    UserTolerance,
    arrays_in,
    is_float,
    measure_all,
)
from pipeline.checks.transition import Transition, labels, trace
from pipeline.data.padding import without_padding
from pipeline.graph.op_groups import REORDERING
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted

ENOUGH_SAMPLES = 8
_PLENTY_OF_DECISIONS = 64
"""As many rows of scores, such as a text's tokens, make up for few samples."""
_ERROR_ON_NOISE = 0.06
"""Activations are rounded by the range of what is fed. Noise vouches for real inputs only with this much to spare."""
_MANY_CLASSES = 1000
LANGUAGE_MODEL = replace(INT8, peak=10, smallest_scale=1)
"""For its logits and its cache, whose single values harmless rounding moves further than damage does."""
_CACHE_NAMES = re.compile("present|past|cache", re.IGNORECASE)
_INPUTS_FIX = 'add verify = { inputs = "real.npz" }'
_NEAR_ZERO = 0.02
"""An error below this share of a tensor's largest value in any sample is a few steps of a quantizer."""
_FEW_VALUES = 32
_CUTTING_OFF = {"Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "Gelu", "ThresholdedRelu"}
_KEEPING_VALUES = REORDERING | {"Cast", "MaxPool"}
_SCORE_NAMES = re.compile("logit|score|prob|class", re.IGNORECASE)
_FEATURE_NAMES = re.compile("embed|feat|hidden|pool|state|box|wave|audio", re.IGNORECASE)


def agreement_of(file: ModelFile, name: str, expected: Sequence[Any], actual: Sequence[Any]) -> Agreement | None:
    """The figures for the tensor `name` of `file`. None for a decoder's cache, whose errors show in its logits."""
    if _is_cache(file, name):
        return None
    axis = score_axis(file, name, expected[0])
    return measure_agreement(name, expected, actual, axis, only_scores=_holds_scores(file, name))


def by_sample(name: str, results: Sequence[Values], feeds: Sequence[Values]) -> Iterator[Any]:
    """The tensor `name` for each sample, without padding. A batch would hide its worst row."""
    for each, feed in zip(results, feeds, strict=True):
        value, count = each[name], len(_rows_of(feed))
        if isinstance(value, np.ndarray) and value.shape[:1] == (count,) and value[0].size >= _FEW_VALUES:
            for rows in (slice(row, row + 1) for row in range(count)):
                yield without_padding({name: value[rows]}, feed, rows)[name]
        else:
            yield without_padding({name: value}, feed)[name]


def _is_cache(file: ModelFile, name: str) -> bool:
    return bool(_CACHE_NAMES.search(name)) and any("logits" in output for output in file.outputs)


def _holds_scores(file: ModelFile, name: str) -> bool:
    return _writer(file, name) in ("Softmax", "LogSoftmax") or bool(_SCORE_NAMES.search(name))


def score_axis(file: ModelFile, name: str, value: Any) -> int | None:
    """The axis along which a tensor holds the scores of classes, going by its name, its shape and what writes it."""
    if not isinstance(value, np.ndarray) or not value.ndim:
        return None
    is_row = value.ndim <= 2 or value.size == len(value) * value.shape[1]
    if _holds_scores(file, name):
        return 1 if value.ndim == 4 and (is_row or value.shape[1] < value.shape[3]) else -1
    return min(1, value.ndim - 1) if is_row and not _FEATURE_NAMES.search(name) else None


def fitted(tolerance: Tolerance, expected: Sequence[Any], file: ModelFile, name: str) -> Tolerance:
    """INT8's tolerance for the tensor `name` of `file`, widened where a value near 0 would get no room at all."""
    arrays = [array for array in arrays_in(list(expected)) if is_float(array.dtype) and array.size]
    if tolerance != INT8 or not arrays:
        return tolerance
    if _is_cache(file, name) or (_holds_scores(file, name) and arrays[0].shape[2:] >= (_MANY_CLASSES,)):
        return LANGUAGE_MODEL
    if max(array.size for array in arrays) < _FEW_VALUES:
        largest = max(float(np.abs(_finite(array)).max()) for array in arrays)
        return replace(INT8, floor=max(INT8.floor, _NEAR_ZERO * largest))
    return INT8_LAYER if _writer(file, name) in _CUTTING_OFF else INT8


def compare_decisions(
    steps: Sequence[Transition],
    feeds: SampleSet,
    expected: list[Values],
    actual: list[Values],
    override: UserTolerance | None,
) -> Iterator[Case]:
    """Whether decisions are shown to stay, after steps that have INT8's tolerance."""
    beyond_fp16 = any(measure_all(expected, actual, name, FP16).fault for name in expected[0])
    if not beyond_fp16 and not any(step.quantizes for step in steps):
        return
    lossy = [step for step in steps if step.tolerance == INT8]
    before, after = steps[0].before, steps[-1].after
    # A repeated sample would pass for more evidence of how little a channel varies.
    distinct = {fingerprint(sample): at for at, sample in enumerate(feeds.samples)}.values()
    fed, expected, actual = ([side[at] for at in distinct] for side in (feeds.samples, expected, actual))
    figures = []
    for name, value in expected[0].items():
        # A step may have renamed scores, or put a Cast behind their Softmax.
        is_known = score_axis(after, name, value) is not None
        file, known_as = (after, name) if is_known else (before, trace(steps, name) or name)
        wanted, got = (list(by_sample(name, side, fed)) for side in (expected, actual))
        if found := agreement_of(file, known_as, wanted, got):
            figures.append(replace(found, name=name))
    count = len({fingerprint(row) for feed in fed for row in _rows_of(feed)})
    shown = sorted(figures, key=lambda each: (each.holds, each.cosine))[:3]
    measured = f"after {labels(lossy)}, on {counted(count, 'sample')}: {'; '.join(map(str, shown)) or 'no floats'}"
    narrows = any(step.stage.changes == "precision" for step in steps)
    decisions = [each.decisions for each in figures if each.decisions]
    is_few = count < ENOUGH_SAMPLES or min(decisions, default=ENOUGH_DECISIONS) < ENOUGH_DECISIONS
    is_few &= not (count > 1 and min(decisions, default=0) >= _PLENTY_OF_DECISIONS)
    is_marginal = _rounds_activations(before, after) and any(each.error > _ERROR_ON_NOISE for each in figures)
    if override:
        yield Case(Finding.NOTE, measured)
    elif not all(each.holds for each in figures):
        yield Case(Finding.DIFFERENCE, measured, narrows=narrows, fed=feeds.description)
    elif not feeds.origin and any(step.calibrates for step in steps):
        text = f"{measured}. Made-up inputs say nothing of calibrated ranges"
        yield Case(Finding.GAP, text, fix=_INPUTS_FIX, narrows=narrows)
    elif not feeds.origin and is_marginal:
        text = f"{measured}. That is on made-up inputs, and real ones can fare far worse"
        yield Case(Finding.GAP, text, fix=_INPUTS_FIX, narrows=narrows)
    elif is_few:
        text = f"{measured}. That is too few: it takes {ENOUGH_SAMPLES} samples, and {ENOUGH_DECISIONS} rows of scores"
        yield Case(Finding.GAP, text, fix="give more as inputs in verify", narrows=narrows)
    else:
        yield Case(Finding.NOTE, measured)


def _rounds_activations(before: ModelFile, after: ModelFile) -> bool:
    old, new = (sum("DynamicQuantize" in node.op_type for node in walk.nodes(file.model)) for file in (before, after))
    return new > old


def _rows_of(feed: Values) -> list[Values]:
    """The samples of a batch, or else the feed itself."""
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray) and value.ndim}
    largest = max(arrays.values(), key=lambda array: array.size, default=np.zeros(1))
    is_batch = largest.ndim > 1 and not (largest.ndim == 3 and len(largest) == 3)  # else perhaps one image
    batched = {name: value for name, value in arrays.items() if len(value) == len(largest)}
    return [{name: value[row] for name, value in batched.items()} for row in range(len(largest) * is_batch)] or [feed]


def _writer(file: ModelFile, name: str) -> str:
    """The last operator that changed the tensor's values."""
    while (node := file.producers.get(name)) and node.op_type in _KEEPING_VALUES and node.input:
        name = node.input[0]
    return node.op_type if node else ""


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
