"""Whether a user would draw the same conclusions from two sets of results.

INT8 and INT4 move single values so far that no limit on the error says much. So their results must also point the same
way, and pick the same class, on enough samples.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.checks.findings import Findings
from pipeline.checks.model_file import ModelFile, Values, fingerprint
from pipeline.checks.tolerance import FP16, INT8, INT8_LAYER, Tolerance, arrays_in, is_float, measure
from pipeline.checks.transition import Transition, labels, trace
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted

if TYPE_CHECKING:
    from pipeline.checks.samples import SampleSet

ENOUGH_SAMPLES = 8
ENOUGH_DECISIONS = 16
_LOWEST_COSINE = 0.99
_TIE = 0.01
"""Two scores that lie closer than this share of their row's spread are a tie, which either may win."""
_NEAR_ZERO = 0.02
"""An error below this share of a tensor's largest value in any sample is a few steps of a quantizer."""
_FEW_VALUES = 32
_CUTTING_OFF = {"Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "Gelu", "ThresholdedRelu"}
_KEEPING_VALUES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool"}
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
        kept = f", and the same arg max in {self.decisions - self.changed} of {self.decisions} rows" * bool(
            self.decisions
        )
        return f'"{self.name}" has a lowest cosine of {self.cosine:.4f}{kept}'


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
    cosine, decisions, changed = min(_cosine(*pair) for pair in pairs), 0, 0
    for want, other in pairs:
        if score_axis is not None and want.ndim and want.shape[score_axis] > 1:
            picked = np.take_along_axis(want, other.argmax(score_axis, keepdims=True), score_axis).squeeze(score_axis)
            decisions += picked.size
            changed += int(np.sum(want.max(score_axis) - picked > tie * np.ptp(want, score_axis)))
    return Agreement(name, cosine, decisions, changed)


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


def judge_steps(
    steps: Sequence[Transition], feeds: "SampleSet", expected: list[Values], actual: list[Values], findings: Findings
) -> None:
    """Note the figures of steps that have INT8's tolerance, and doubt them unless decisions are shown to stay."""
    pairs = list(zip(expected, actual, strict=True))
    beyond_fp16 = any(measure(want[name], got[name], FP16).fault for want, got in pairs for name in want)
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
    past_bounds = not findings.override and not all(each.holds for each in figures)
    if any(step.calibrates for step in steps) and not feeds.origin:
        lack = "Made-up inputs say nothing of calibrated ranges; give real ones as inputs in verify"
    elif findings.override:
        lack = ""
    elif past_bounds:
        lack = f"It takes a cosine of {_LOWEST_COSINE} and the same arg max"
    elif count < ENOUGH_SAMPLES or any(0 < each.decisions < ENOUGH_DECISIONS for each in figures):
        lack = f"That is too few: it takes {ENOUGH_SAMPLES} samples, and {ENOUGH_DECISIONS} rows of scores"
    else:
        lack = ""
    if lack:
        narrows = any(step.stage.changes == "precision" for step in steps)
        findings.doubt(f"{measured}. {lack}", precision=narrows, past_bounds=past_bounds)
    else:
        findings.notes.append(measured)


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


def _cosine(one: Array, other: Array) -> float:
    lengths = float(np.linalg.norm(one) * np.linalg.norm(other))
    return float(np.vdot(one, other)) / lengths if lengths else float(np.allclose(one, other))
