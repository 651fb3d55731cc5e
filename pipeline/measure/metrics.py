"""The metrics that judge one run's outputs: choosing one by its name, top1, cosine, and a function of the user's."""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from pipeline.checks.tolerance import cosine
from pipeline.errors import BuildError, require_known
from pipeline.manifest.model import Accuracy
from pipeline.measure.coco import MeanAveragePrecision
from pipeline.measure.detection import Boxes
from pipeline.measure.metric import Metric, Outputs, near_chance, numbers, tensor
from pipeline.measure.segmentation import MeanIoU
from pipeline.onnx_io.weights import Array
from pipeline.util.text import quoted

UserFunction = Callable[[list[Outputs], list[Outputs], Array | None], object]

_ENOUGH_TO_VARY = 8
_SAME = 1 - 1e-9  # a cosine that only rounding keeps from 1


def new_metric(accuracy: Accuracy, outputs: Collection[str], function: UserFunction | None) -> Metric:
    """`outputs` are the artifact's, and `function` is the user's own metric, if the table names one."""
    if accuracy.metric == "boxes":
        return Boxes(accuracy, outputs)
    if accuracy.metric == "map":
        return MeanAveragePrecision(accuracy, outputs)
    require_known("output in accuracy", filter(None, [accuracy.output]), outputs)
    if function:
        return UserMetric(accuracy.metric, list(outputs), function, accuracy.lower_is_better)
    if not accuracy.output and len(outputs) != 1:
        raise BuildError(
            f"{accuracy.metric} scores one output, and the artifact has {quoted(outputs)}",
            fix='name it in accuracy, with output = "..."',
        )
    kinds: dict[str, Callable[[list[str]], Metric]] = {"top1": Top1, "cosine": Cosine, "miou": MeanIoU}
    metric = kinds[accuracy.metric]([accuracy.output or next(iter(outputs))])
    metric.class_axis.given = accuracy.class_axis
    return metric


class Top1(Metric):
    """The share of right classes, or without labels of the source's. An output of integers holds the classes itself."""

    uses_labels = True

    def __init__(self, outputs: list[str]) -> None:
        super().__init__(outputs)
        self._rows = self._source_right = self._right = 0
        self._labels: Counter[object] = Counter()
        self._answers = Counter[object](), Counter[object]()
        self._is_labelled = False
        self.classes = 0
        """How many the output has scores for."""

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        scores = tensor(source, self.outputs[0])
        if label is not None and label.size == scores.size > 1 and scores.dtype.kind == "f":
            label = np.atleast_1d(label).argmax(-1)  # one-hot
        theirs, ours = (self._classes(name, tensor(each, self.outputs[0]), label) for each in (source, result))
        wanted = theirs if label is None else label.ravel()
        source_right = int(np.sum(theirs == wanted))
        right = int(np.sum(ours == wanted)) if ours.shape == wanted.shape else 0
        self._rows += wanted.size
        self._source_right += wanted.size if label is None else source_right
        self._right += right
        self._is_labelled = label is not None
        for counts, classes in zip((self._labels, *self._answers), (wanted, theirs, ours), strict=True):
            counts.update(dict(zip(*np.unique(classes, return_counts=True), strict=True)))
        if right < wanted.size:
            line = f"{wanted.size - right} of {wanted.size} rows are wrong"
            if wanted.size == ours.size == 1:
                truth = "" if label is None else f", and the label is {wanted[0]}"
                line = f"the artifact gives {_class_text(ours[0])}, the source {_class_text(theirs[0])}{truth}"
            self._blame((source_right - right) / wanted.size, f"{name}: {line}")

    def scores(self) -> tuple[float, float]:
        if not self._rows:
            raise BuildError(f'"{self.outputs[0]}" is empty for every sample', fix="measure on other samples")
        if len(self._labels) > 1:  # what the same answers would score if they were shuffled, as in Cohen's kappa
            hits = (sum(count * answers[each] for each, count in self._labels.items()) for answers in self._answers)
            self.chance = max(hits) / self._rows**2
        elif self._rows >= _ENOUGH_TO_VARY:
            whose = "every label is" if self._is_labelled else "the source always gives"
            self.doubt = f"{whose} {_class_text(next(iter(self._labels)))}, so an artifact that always did would pass"
        return self._source_right / self._rows, self._right / self._rows

    def _classes(self, name: str, value: Array, label: Array | None) -> Array:
        """A class for each row. That of a row with a NaN is NaN, which equals nothing."""
        if value.dtype.kind in "bOUS" or (value.dtype.kind in "iu" and (value.itemsize > 1 or value.size == 1)):
            if label is None or value.size == label.size:
                return value.ravel()
            if value.ndim and value[..., 0].size == label.size:  # the best of a top-k
                return value[..., 0].ravel()
            raise self._misfit(name, value, label)
        wide = [axis for axis in range(value.ndim) if value.shape[axis] > 1]
        if not value.size:
            return np.empty(0)
        if not wide:
            raise BuildError(
                f'"{self.outputs[0]}" has one value for each sample, so its arg max is always 0',
                fix='use metric = "cosine" or one of your own, or score another output',
            )
        possible = [axis for axis in wide if label is None or value.size == label.size * value.shape[axis]]
        if not possible:
            raise self._misfit(name, value, label)
        axis = self.class_axis.of(value.shape, possible)
        if label is not None:
            self._require_classes(name, label, value.shape[axis])
        self.classes, self.chance = value.shape[axis], 1 / value.shape[axis]
        scores = value.astype(np.float64)
        return np.where(np.isnan(scores).any(axis), np.nan, scores.argmax(axis)).ravel()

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
    _directions: Array | None = None
    """The sum of the source's results as unit vectors. None if they differ in size."""

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        theirs, ours = numbers(source, self.outputs[0]).ravel(), numbers(result, self.outputs[0]).ravel()
        self._source_has_values |= bool(theirs[np.isfinite(theirs)].any())
        self._add_direction(theirs)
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
        score = self._sum / self._count
        if self._directions is not None and self._count >= _ENOUGH_TO_VARY:
            # Results that share a large offset, as logits may, have a high cosine with their own mean.
            constant = float(np.linalg.norm(self._directions)) / self._count
            if score < min(near_chance(constant), _SAME):
                self.doubt = f"an artifact that gave one result for every sample would score {constant:.6g}"
        return 1.0, score

    def _add_direction(self, result: Array) -> None:
        direction = np.nan_to_num(result.astype(np.float64), nan=0, posinf=0, neginf=0)
        direction /= np.linalg.norm(direction) or 1
        if not self._count:
            self._directions = direction
        elif self._directions is not None and self._directions.size == direction.size:
            self._directions += direction
        else:
            self._directions = None


class UserMetric(Metric):
    """`function(results, source_results, labels)`, which takes all the samples at once."""

    uses_labels = True

    def __init__(self, name: str, outputs: list[str], function: UserFunction, lower_is_better: bool) -> None:
        super().__init__(outputs)
        self._name, self._function, self._sign = name, function, -1 if lower_is_better else 1
        self._samples: list[tuple[str, Outputs, Outputs, Array | None]] = []

    @property
    def useless(self) -> None:
        return None

    def add(self, name: str, result: Outputs, source: Outputs, label: Array | None) -> None:
        self._samples.append((name, result, source, label))

    def scores(self) -> tuple[float, float]:
        return self._scores(self._samples)

    def worst(self) -> list[str]:
        with contextlib.suppress(BuildError):  # a metric may have no meaning for a single sample
            for sample in self._samples:
                theirs, ours = self._scores([sample])
                if (loss := self._sign * (theirs - ours)) > 0:
                    self._blame(loss, f"{sample[0]}: the artifact scores {ours:.4g}, the source {theirs:.4g}")
        return super().worst()

    def _scores(self, samples: list[tuple[str, Outputs, Outputs, Array | None]]) -> tuple[float, float]:
        _, results, sources, labels = zip(*samples, strict=True)

        def score(whose: str, judged: tuple[Outputs, ...]) -> float:
            given = None if labels[0] is None else np.stack(labels)
            value = self._function(_copies(judged), _copies(sources), given)
            found = np.ravel(value) if isinstance(value, int | float | np.generic | np.ndarray) else np.empty(0)
            if found.size == 1 and found.dtype.kind in "biuf" and np.isfinite(found[0]):
                return float(found[0])
            raise BuildError(
                f"the metric {self._name} returned {str(value)[:40]} for the {whose}, which is no finite number",
                fix="let it return one number, higher for a better result",
            )

        return score("source", sources), score("artifact", results)


def _copies(samples: tuple[Outputs, ...]) -> list[Outputs]:
    """A function that edits its arguments must not change what it is shown next."""
    return [{name: copy.copy(value) for name, value in outputs.items()} for outputs in samples]
