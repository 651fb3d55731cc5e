"""Whether a user would draw the same conclusions from two sets of results.

INT8 and INT4 move single values so far that no limit on the error says much. So their results must also point the same
way, and pick the same class, on enough samples.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.checks.cases import Case, Finding
from pipeline.checks.model_file import ModelFile, Values, fingerprint
from pipeline.checks.samples import ENOUGH_DECISIONS, SampleSet
from pipeline.checks.tolerance import (
    FP16,
    INT8,
    INT8_LAYER,
    Tolerance,
    UserTolerance,
    arrays_in,
    cosine,
    is_float,
    measure_all,
)
from pipeline.checks.transition import Transition, labels, trace
from pipeline.graph.op_groups import REORDERING
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted

ENOUGH_SAMPLES = 8
_LOWEST_COSINE = 0.99
_TIE = 0.01
"""Two scores that lie closer than this share of their row's spread are a tie, which either may win."""
_NEAR_ZERO = 0.02
"""An error below this share of a tensor's largest value in any sample is a few steps of a quantizer."""
_FEW_VALUES = 32
_CUTTING_OFF = {"Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "Gelu", "ThresholdedRelu"}
_KEEPING_VALUES = REORDERING | {"Cast", "MaxPool"}
_SCORE_NAMES = re.compile("logit|score|prob|class", re.IGNORECASE)
_FEATURE_NAMES = re.compile("embed|feat|hidden|pool|state|box|wave|audio", re.IGNORECASE)


@dataclass(frozen=True)
class Agreement:
    """How well one output agrees, over all samples."""

    name: str
    cosine: float
    """The lowest of any sample."""
    decisions: int = 0
    """The rows of scores that it holds, or 0 if it holds no scores."""
    changed: int = 0
    """The rows whose arg max differs, other than by a tie."""

    @property
    def holds(self) -> bool:
        return self.cosine >= _LOWEST_COSINE and not self.changed

    def __str__(self) -> str:
        kept = f", and the same arg max in {self.decisions - self.changed} of {self.decisions} rows"
        return f'"{self.name}" has a lowest cosine of {self.cosine:.4f}{kept if self.decisions else ""}'


def measure_agreement(
    name: str, expected: Sequence[Any], actual: Sequence[Any], score_axis: int | None, tie: float = _TIE
) -> Agreement | None:
    """None unless the output holds floats, in the same shapes on both sides."""
    wanted, got = arrays_in(list(expected)), arrays_in(list(actual))
    if [each.shape for each in wanted] != [each.shape for each in got]:
        return None
    pairs = [
        (_finite(one), _finite(other))
        for one, other in zip(wanted, got, strict=True)
        if is_float(one.dtype) and one.size
    ]
    if not pairs:
        return None
    if all(want.size == len(np.atleast_1d(want)) == 1 for want, _ in pairs):  # a lone number has no direction
        pairs = [(np.array([want.item() for want, _ in pairs]), np.array([each.item() for _, each in pairs]))]
        score_axis = None
    lowest, decisions, changed = min(cosine(*pair) for pair in pairs), 0, 0
    for want, other in pairs:
        if score_axis is not None and want.ndim and want.shape[score_axis] > 1:
            picked = np.take_along_axis(want, other.argmax(score_axis, keepdims=True), score_axis).squeeze(score_axis)
            decisions += picked.size
            changed += int(np.sum(want.max(score_axis) - picked > tie * np.ptp(want, score_axis)))
    return Agreement(name, lowest, decisions, changed)


def score_axis(file: ModelFile, name: str, value: Any) -> int | None:
    """The axis along which a tensor holds the scores of classes, going by its name, its shape and what writes it."""
    if not isinstance(value, np.ndarray) or not value.ndim:
        return None
    is_row = value.ndim <= 2 or value.size == len(value) * value.shape[1]
    if _writer(file, name) in ("Softmax", "LogSoftmax") or _SCORE_NAMES.search(name):
        return 1 if value.ndim == 4 and (is_row or value.shape[1] < value.shape[3]) else -1
    return min(1, value.ndim - 1) if is_row and not _FEATURE_NAMES.search(name) else None


def fitted(tolerance: Tolerance, expected: Sequence[Any], file: ModelFile, name: str) -> Tolerance:
    """INT8's tolerance for the tensor `name` of `file`, widened where a value near 0 would get no room at all."""
    arrays = [array for array in arrays_in(list(expected)) if is_float(array.dtype) and array.size]
    if tolerance != INT8 or not arrays:
        return tolerance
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
    figures = []
    for name in expected[0]:
        axis = score_axis(after, name, expected[0][name])
        axis = score_axis(before, trace(steps, name) or "", expected[0][name]) if axis is None else axis
        if found := measure_agreement(name, [want[name] for want in expected], [got[name] for got in actual], axis):
            figures.append(found)
    count = _count_samples(feeds.samples)
    shown = sorted(figures, key=lambda each: (each.holds, each.cosine))[:3]
    measured = f"after {labels(lossy)}, on {counted(count, 'sample')}: {'; '.join(map(str, shown)) or 'no floats'}"
    narrows = any(step.stage.changes == "precision" for step in steps)
    is_few = count < ENOUGH_SAMPLES or any(0 < each.decisions < ENOUGH_DECISIONS for each in figures)
    if not override and not all(each.holds for each in figures):
        text = f"{measured}. It takes a cosine of {_LOWEST_COSINE} and the same arg max"
        yield Case(Finding.DIFFERENCE, text, narrows=narrows, fed=feeds.description)
    elif any(step.calibrates for step in steps) and not (feeds.origin or override):
        text = f"{measured}. Made-up inputs say nothing of calibrated ranges"
        yield Case(Finding.GAP, text, fix='add verify = { inputs = "real.npz" }', narrows=narrows)
    elif is_few and not override:
        text = f"{measured}. That is too few: it takes {ENOUGH_SAMPLES} samples, and {ENOUGH_DECISIONS} rows of scores"
        yield Case(Finding.GAP, text, fix="give more as inputs in verify", narrows=narrows)
    else:
        yield Case(Finding.NOTE, measured)


def _count_samples(feeds: Sequence[Values]) -> int:
    """The number of different samples. Each row of a batch is one."""
    seen: set[str] = set()
    for feed in feeds:
        arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray) and value.ndim}
        largest = max(arrays.values(), key=lambda array: array.size, default=np.zeros(1))
        is_batch = largest.ndim > 1 and not (largest.ndim == 3 and len(largest) == 3)  # else perhaps one image
        batched = {name: value for name, value in arrays.items() if len(value) == len(largest)}
        rows = [{name: value[row] for name, value in batched.items()} for row in range(len(largest) * is_batch)]
        seen.update(map(fingerprint, rows or [feed]))
    return len(seen)


def _writer(file: ModelFile, name: str) -> str:
    """The last operator that changed the tensor's values."""
    while (node := file.producers.get(name)) and node.op_type in _KEEPING_VALUES and node.input:
        name = node.input[0]
    return node.op_type if node else ""


def _finite(array: Array) -> Array:
    return np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
