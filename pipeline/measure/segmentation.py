"""The metric miou."""

from collections import Counter
from typing import Any

import numpy as np

from pipeline.data.annotations import OUTSIDE, VOID
from pipeline.data.pixels import bilinear
from pipeline.errors import BuildError
from pipeline.measure.metric import Metric, Outputs, tensor
from pipeline.onnx_io.weights import Array

_NO_CLASS = -2  # of a pixel with a NaN
Confusion = Counter[tuple[int, int]]
"""The number of pixels, by their true class and the one that they were given."""


class MeanIoU(Metric):
    """Over all pixels together, and the classes that either side has. Without masks, the source's classes are true."""

    uses_labels = True

    def __init__(self, outputs: list[str]) -> None:
        super().__init__(outputs)
        self._source, self._artifact = Confusion(), Confusion()
        self._class_count, self._has_masks = 0, False

    def add(self, name: str, result: Outputs, source: Outputs, label: Any) -> None:
        theirs, ours = (tensor(each, self.outputs[0]) for each in (source, result))
        mask = None if label is None else np.asarray(label).astype(np.int64)
        mask = mask.reshape(mask.shape[-2:]) if mask is not None and mask.ndim > 2 else mask
        if mask is not None and mask.ndim != 2:
            fix = "give the data set a folder of masks as annotations, or say labels = false"
            raise BuildError(f"the label of {name} is no mask", fix=fix)
        is_share = bool(theirs.size and theirs.min() >= 0 and theirs.max() <= 1)
        wanted = self._classes(theirs, mask, is_share)
        found = self._classes(ours, mask, is_share) if ours.shape == theirs.shape else np.full_like(wanted, _NO_CLASS)
        self._has_masks = mask is not None
        truth = wanted if mask is None else mask
        if self._class_count and (wrong := truth[(truth >= self._class_count) & (truth != VOID)]).size:
            raise BuildError(
                f'the mask of {name} has the class {wrong[0]}, and "{self.outputs[0]}" has {self._class_count} classes',
                fix=f"number the classes from 0, with {VOID} for a pixel of none",
            )
        self._source += _confusion(truth, wanted)
        self._artifact += _confusion(truth, found)
        if differing := float(np.mean(found != wanted)):
            self._blame(differing, f"{name}: {differing:.1%} of the pixels have another class than in the source")

    def scores(self) -> tuple[float, float]:
        source, artifact = map(self._counted, (self._source, self._artifact))
        truths = Counter[int]()
        for (truth, _), count in source.items():
            truths[truth] += count
        if not truths:
            raise BuildError("no pixel of any sample has a class", fix="measure on other samples")
        if len(truths) > 1:
            self.chance = max(truths.values()) / truths.total() / len(truths)  # by always naming the commonest class
        else:
            self.doubt = "every pixel has the same class, so an artifact that always gave it would pass"
        return _mean_iou(source), _mean_iou(artifact)

    def _counted(self, confusion: Confusion) -> Confusion:
        """For two classes, masks in black and white mean 0 and 1."""
        if not self._has_masks:
            return confusion
        if self._class_count <= 2 and {truth for truth, _ in confusion} - {OUTSIDE, 0} == {VOID}:
            confusion = Confusion({(min(truth, 1), given): count for (truth, given), count in confusion.items()})
        ignored = (OUTSIDE,) if self._class_count > VOID else (OUTSIDE, VOID)
        return Confusion({pair: count for pair, count in confusion.items() if pair[0] not in ignored})

    def _classes(self, value: Array, mask: Array | None, is_share: bool) -> Array:
        """A class for each pixel, at the mask's size. `is_share` tells a single channel's probability from a logit."""
        wide = [axis for axis, size in enumerate(value.shape) if size > 1]
        if len(wide) not in (2, 3) or value.dtype.kind in "OUSc":
            raise BuildError(
                f'"{self.outputs[0]}" is {value.dtype} {list(value.shape)}, which is no segmentation',
                fix="score an output with a class, or a score for each class, at each pixel",
            )
        if len(wide) == 2 and value.dtype.kind in "biu":
            classes = value.squeeze().astype(np.int64)
            for axis, size in enumerate(() if mask is None else mask.shape):
                classes = classes.take(((np.arange(size) + 0.5) * classes.shape[axis] / size).astype(int), axis)
            return classes
        planes = np.moveaxis(value, self.class_axis.of(value.shape, wide), 0).squeeze() if len(wide) == 3 else None
        planes = (value.squeeze()[None] if planes is None else planes).astype(np.float32)
        if mask is not None:
            planes = bilinear(bilinear(planes, 1, mask.shape[0]), 2, mask.shape[1])
        self._class_count = max(len(planes), 2)
        classes = planes.argmax(0) if len(planes) > 1 else planes[0] > (0.5 if is_share else 0)
        return np.where(np.isnan(planes).any(0), _NO_CLASS, classes)


def _confusion(truth: Array, given: Array) -> Confusion:
    pairs, counts = np.unique(truth.ravel() + 1j * given.ravel(), return_counts=True)
    return Confusion({(int(pair.real), int(pair.imag)): int(count) for pair, count in zip(pairs, counts, strict=True)})


def _mean_iou(confusion: Confusion) -> float:
    unions = Counter[int]()
    for pair, count in confusion.items():
        unions.update(dict.fromkeys(set(pair) - {_NO_CLASS}, count))
    return float(np.mean([confusion[each, each] / union for each, union in unions.items()] or [0]))
