"""The metrics of the accuracy gate. Each is shown one sample at a time, and keeps as little of it as it can."""

import contextlib
import copy
import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pipeline.checks.tolerance import cosine
from pipeline.errors import BuildError, require_known
from pipeline.manifest.model import Accuracy
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted, quoted

Outputs = Mapping[str, Any]
UserFunction = Callable[[list[Outputs], list[Outputs], Array | None], object]

_WORST_SHOWN = 5
_MATCHING_IOU = 0.5
_NMS_COUNT = "num_detections"
_NMS_OUTPUTS = ("nmsed_boxes", "nmsed_scores", "nmsed_classes")


class Metric(ABC):
    """Higher is better."""

    uses_labels = False

    def __init__(self, outputs: list[str]) -> None:
        self.outputs = outputs
        """The outputs that it reads."""
        self.notes: list[str] = []
        self.chance = 0.0
        """What guessing would score, or 0 if that is unknown."""
        self._worst: list[tuple[float, int, str]] = []
        self._blamed = 0

    @abstractmethod
    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None: ...

    @abstractmethod
    def scores(self) -> tuple[float, float]:
        """The source's and the artifact's."""

    def worst(self) -> list[str]:
        """A line for each of the samples on which the artifact did worst."""
        return [line for _, _, line in sorted(self._worst, reverse=True)]

    def _blame(self, loss: float, line: str) -> None:
        self._blamed += 1
        keep = heapq.heappush if len(self._worst) < _WORST_SHOWN else heapq.heappushpop
        keep(self._worst, (loss, -self._blamed, line))


def new_metric(accuracy: Accuracy, outputs: Collection[str], function: UserFunction | None) -> Metric:
    """`outputs` are the artifact's, and `function` is the user's own metric, if the table names one."""
    if accuracy.metric == "boxes":
        return Boxes(accuracy, outputs)
    require_known("output in accuracy", filter(None, [accuracy.output]), outputs)
    if function:
        return UserMetric(accuracy.metric, list(outputs), function)
    if not accuracy.output and len(outputs) != 1:
        raise BuildError(
            f"{accuracy.metric} scores one output, and the artifact has {quoted(outputs)}",
            fix='name it in accuracy, with output = "..."',
        )
    return {"top1": Top1, "cosine": Cosine}[accuracy.metric]([accuracy.output or next(iter(outputs))])


def _tensor(outputs: Outputs, name: str) -> Array:
    value = outputs[name]
    if not isinstance(value, np.ndarray | np.generic):
        raise BuildError(f'the output "{name}" is no tensor', fix="score another output, or use a metric of your own")
    return np.asarray(value)


def _numbers(outputs: Outputs, name: str) -> Array:
    if (value := _tensor(outputs, name)).dtype.kind in "OUSc":
        raise BuildError(f'the output "{name}" holds no real numbers', fix="score another output, or use top1")
    return value.astype(np.float64)


class Top1(Metric):
    """The share of right classes, or without labels of the source's. An output of integers holds the classes itself."""

    uses_labels = True

    def __init__(self, outputs: list[str]) -> None:
        super().__init__(outputs)
        self._rows = self._source_right = self._right = 0
        self._labels: Counter[object] = Counter()

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        scores = _tensor(source, self.outputs[0])
        if label is not None and label.size == scores.size > 1 and scores.dtype.kind == "f":
            label = np.atleast_1d(label).argmax(-1)  # one-hot
        theirs, ours = (self._classes(name, _tensor(each, self.outputs[0]), label) for each in (source, result))
        wanted = theirs if label is None else label.ravel()
        source_right = int(np.sum(theirs == wanted))
        right = int(np.sum(ours == wanted)) if ours.shape == wanted.shape else 0
        self._rows += wanted.size
        self._source_right += wanted.size if label is None else source_right
        self._right += right
        if label is not None:
            self._labels.update(dict(zip(*np.unique(wanted, return_counts=True), strict=True)))
        if right < wanted.size:
            line = f"{wanted.size - right} of {wanted.size} rows are wrong"
            if wanted.size == ours.size == 1:
                truth = "" if label is None else f", and the label is {wanted[0]}"
                line = f"the artifact gives {_class_text(ours[0])}, the source {_class_text(theirs[0])}{truth}"
            self._blame((source_right - right) / wanted.size, f"{name}: {line}")

    def scores(self) -> tuple[float, float]:
        if not self._rows:
            raise BuildError(f'"{self.outputs[0]}" is empty for every sample', fix="measure on other samples")
        if len(self._labels) > 1:
            self.chance = max(self._labels.values()) / self._rows  # by always naming the commonest class
        return self._source_right / self._rows, self._right / self._rows

    def _classes(self, name: str, value: Array, label: Array | None) -> Array:
        """A class for each row. That of a row with a NaN is NaN, which equals nothing."""
        if value.dtype.kind in "bOUS" or (value.dtype.kind in "iu" and (value.itemsize > 1 or value.size == 1)):
            if label is None or value.size == label.size:
                return value.ravel()
            if value.ndim and value[..., 0].size == label.size:  # the best of a top-k
                return value[..., 0].ravel()
            raise self._misfit(name, value, label)
        wide = [axis for axis in reversed(range(value.ndim)) if value.shape[axis] > 1]
        if not value.size:
            return np.empty(0)
        if not wide:
            raise BuildError(
                f'"{self.outputs[0]}" has one value for each sample, so its arg max is always 0',
                fix='use metric = "cosine" or one of your own, or score another output',
            )
        axis = next((axis for axis in wide if label is None or value.size == label.size * value.shape[axis]), None)
        if axis is None:
            raise self._misfit(name, value, label)
        if label is not None:
            self._require_classes(name, label, value.shape[axis])
            self.chance = 1 / value.shape[axis]
        numbers = value.astype(np.float64)
        return np.where(np.isnan(numbers).any(axis), np.nan, numbers.argmax(axis)).ravel()

    def _require_classes(self, name: str, label: Array, classes: int) -> None:
        if label.dtype.kind not in "biuf" or not np.isin(label, np.arange(classes)).all():
            shown = ", ".join(map(repr, label.ravel()[:8].tolist()))
            raise BuildError(
                f'{name} has the label {shown}, and "{self.outputs[0]}" has {classes} classes',
                fix=f"number the labels, or the folders of the images, from 0 to {classes - 1}",
            )

    def _misfit(self, name: str, value: Array, label: Array | None) -> BuildError:
        shape = list(np.asarray(label).shape)
        return BuildError(
            f'{name} has labels of shape {shape}, and "{self.outputs[0]}" is {list(value.shape)}',
            fix="give one label for each row of that output, or score another output",
        )


def _class_text(value: Any) -> str:
    return str(value) if not isinstance(value, float) else "NaN" if math.isnan(value) else str(int(value))


class Cosine(Metric):
    """The mean cosine between a sample's whole result and the source's."""

    _sum, _count, _source_has_values = 0.0, 0, False

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        theirs, ours = _numbers(source, self.outputs[0]).ravel(), _numbers(result, self.outputs[0]).ravel()
        self._source_has_values |= bool(theirs[np.isfinite(theirs)].any())
        score, remark = 0.0, f", since it has {ours.size} values and the source {theirs.size}"
        if ours.size == theirs.size:
            masked = np.isinf(theirs) & (ours == theirs)
            theirs, ours = theirs[~masked], ours[~masked]
            remark = "" if np.isfinite(ours).all() and np.isfinite(theirs).all() else ", since it has NaN or infinity"
            score = 0.0 if remark else cosine(theirs, ours)
        self._sum += score
        self._count += 1
        if score < 1:
            self._blame(1 - score, f"{name}: cosine {score:.4f}{remark}")

    def scores(self) -> tuple[float, float]:
        if not self._source_has_values:
            raise BuildError(
                f'the source\'s "{self.outputs[0]}" is zero, empty or NaN for every sample, which proves nothing',
                fix="measure on other samples, or score another output",
            )
        return 1.0, self._sum / self._count


class Boxes(Metric):
    """F1 against the source's detections, over all samples together."""

    _matched = _found = _wanted = 0

    def __init__(self, accuracy: Accuracy, outputs: Collection[str]) -> None:
        named = accuracy.boxes, accuracy.scores, accuracy.classes
        if all(name in outputs for name in _NMS_OUTPUTS) and (not all(named[:2]) or named[0] == _NMS_OUTPUTS[0]):
            roles = [name or default for name, default in zip(named, _NMS_OUTPUTS, strict=True)]
            roles += [_NMS_COUNT] * (_NMS_COUNT in outputs)
        elif all(named[:2]):
            roles = list(filter(None, named))
        else:
            raise BuildError(
                f"the metric boxes finds no detections among the outputs {quoted(outputs)}",
                fix='end the steps with append_nms, or name the outputs in accuracy: boxes = "...", scores = "...", '
                'classes = "..."',
            )
        require_known("output in accuracy", roles, outputs)
        super().__init__(roles)
        self._threshold = accuracy.score_threshold

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        first_class = int(self._has_background(source))
        wanted, found = self._detections(source, first_class), self._detections(result, first_class)
        matched = _count_matches(wanted, found)
        self._matched += matched
        self._wanted += len(wanted)
        self._found += len(found)
        if errors := len(wanted) + len(found) - 2 * matched:
            told = (
                f"finds {matched} of the source's {counted(len(wanted), 'detection')}, and {len(found) - matched} more"
            )
            self._blame(errors, f"{name}: the artifact {told}")

    def scores(self) -> tuple[float, float]:
        if not self._wanted:
            raise BuildError(
                f"the source detects nothing above score_threshold = {self._threshold:g}, which proves nothing",
                fix="measure on images that hold objects, see to their scale, mean and std, or lower score_threshold",
            )
        return 1.0, 2 * self._matched / (self._wanted + self._found)

    def _table(self, outputs: Outputs) -> tuple[Array, Array]:
        """The boxes as `[N, 4]`, and their scores as `[N, columns]`."""
        boxes, scores = (_numbers(outputs, name) for name in self.outputs[:2])
        count = boxes.size // 4
        one_each = scores.size == count or (len(self.outputs) == 2 and scores.shape[-2:-1] == (count,))
        if boxes.shape[-1:] != (4,) or not one_each or any(np.size(outputs[n]) != count for n in self.outputs[2:3]):
            shapes = ", ".join(f'"{name}" {list(np.shape(outputs[name]))}' for name in self.outputs[:3])
            raise BuildError(
                f"the metric boxes cannot read {shapes}",
                fix="name outputs that hold four corners, a score and a class for each box",
            )
        return boxes.reshape(count, 4), scores.reshape(count, scores.size // count if count else 1)

    def _has_background(self, source: Outputs) -> bool:
        """In a softmax over the classes, a first column that wins for most boxes would drown the real detections."""
        scores = self._table(source)[1]
        found = (
            scores.shape[1] > 1 and np.allclose(scores.sum(1), 1, atol=0.01) and np.mean(scores.argmax(1) == 0) > 0.5
        )
        if found:
            self.notes = [f'the first column of "{self.outputs[1]}" was taken for the background']
        return bool(found)

    def _detections(self, outputs: Outputs, first_class: int) -> Array:
        """Rows of four corners and a class, the best first."""
        boxes, scores = self._table(outputs)
        above = scores > self._threshold
        above[:, :first_class] = False
        if _NMS_COUNT in self.outputs[3:]:
            above[int(_numbers(outputs, _NMS_COUNT).flat[0]) :] = False
        rows, columns = np.nonzero(above)
        classes = _numbers(outputs, self.outputs[2]).ravel()[rows] if len(self.outputs) > 2 else columns
        return np.column_stack([boxes[rows], classes])[np.argsort(-scores[rows, columns], kind="stable")]


def _count_matches(wanted: Array, found: Array) -> int:
    """Each found box in turn takes the free wanted box of its class that it overlaps most."""
    free = np.ones(len(wanted), bool)
    lows, highs = np.minimum(wanted[:, :2], wanted[:, 2:4]), np.maximum(wanted[:, :2], wanted[:, 2:4])
    for box in found if len(wanted) else ():
        low, high = np.minimum(box[:2], box[2:4]), np.maximum(box[:2], box[2:4])
        with np.errstate(all="ignore"):
            shared = (np.minimum(highs, high) - np.maximum(lows, low)).clip(0).prod(1)
            iou = np.nan_to_num(shared / ((highs - lows).prod(1) + (high - low).prod() - shared))
        iou[(wanted == box).all(1)] = 1  # even if the box has no area
        iou[~free | (wanted[:, 4] != box[4])] = 0
        best = iou.argmax()
        if iou[best] >= _MATCHING_IOU:
            free[best] = False
    return int(np.sum(~free))


class UserMetric(Metric):
    """`function(results, source_results, labels)`, which takes all the samples at once."""

    uses_labels = True

    def __init__(self, name: str, outputs: list[str], function: UserFunction) -> None:
        super().__init__(outputs)
        self._name, self._function = name, function
        self._samples: list[tuple[str, Outputs, Outputs, Array | None]] = []

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        self._samples.append((name, result, source, label))

    def scores(self) -> tuple[float, float]:
        return self._scores(self._samples)

    def worst(self) -> list[str]:
        with contextlib.suppress(BuildError):  # a metric may have no meaning for a single sample
            for sample in self._samples:
                theirs, ours = self._scores([sample])
                if ours < theirs:
                    self._blame(theirs - ours, f"{sample[0]}: the artifact scores {ours:.4g}, the source {theirs:.4g}")
        return super().worst()

    def _scores(self, samples: list[tuple[str, Outputs, Outputs, Array | None]]) -> tuple[float, float]:
        _, results, sources, labels = zip(*samples, strict=True)

        def score(whose: str, judged: tuple[Outputs, ...]) -> float:
            given = None if labels[0] is None else np.stack(labels)
            value = self._function(_copies(judged), _copies(sources), given)
            numbers = np.ravel(value) if isinstance(value, int | float | np.generic | np.ndarray) else np.empty(0)
            if numbers.size == 1 and numbers.dtype.kind in "biuf" and np.isfinite(numbers[0]):
                return float(numbers[0])
            raise BuildError(
                f"the metric {self._name} returned {str(value)[:40]} for the {whose}, which is no finite number",
                fix="let it return one number, higher for a better result",
            )

        return score("source", sources), score("artifact", results)


def _copies(samples: tuple[Outputs, ...]) -> list[Outputs]:
    """A function that edits its arguments must not change what it is shown next."""
    return [{name: copy.copy(value) for name, value in outputs.items()} for outputs in samples]
