"""Reading a detector's outputs, and the metric boxes."""

from collections.abc import Collection
from typing import Any

import numpy as np

from pipeline.errors import BuildError, require_known
from pipeline.manifest.model import Accuracy
from pipeline.measure.metric import Metric, Outputs, numbers
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted, quoted

_TFLITE = "TFLite_Detection_PostProcess"
_KNOWN_OUTPUTS = (
    ("nmsed_boxes", "nmsed_scores", "nmsed_classes", "num_detections"),
    ("detection_boxes", "detection_scores", "detection_classes", "num_detections"),
    (_TFLITE, f"{_TFLITE}:2", f"{_TFLITE}:1", f"{_TFLITE}:3"),
)
"""The boxes, the scores, the classes and their count: of `append_nms`, TensorFlow and TFLite."""


class DetectionMetric(Metric):
    def __init__(self, accuracy: Accuracy, outputs: Collection[str], threshold: float) -> None:
        """`threshold` holds unless the gate has its own."""
        named = accuracy.boxes, accuracy.scores, accuracy.classes
        known = next((each for each in _KNOWN_OUTPUTS if all(name in outputs for name in each[:3])), None)
        if known and (not all(named[:2]) or named[0] == known[0]):
            roles = [name or default for name, default in zip(named, known, strict=False)]
            roles += [name for name in known[3:] if name in outputs]
        elif all(named[:2]):
            roles = list(filter(None, named))
        else:
            raise BuildError(
                f"the metric {accuracy.metric} finds no detections among the outputs {quoted(outputs)}",
                fix='end the steps with append_nms, or name the outputs in accuracy: boxes = "...", scores = "...", '
                'classes = "..."',
            )
        require_known("output in accuracy", roles, outputs)
        super().__init__(roles)
        self._name = accuracy.metric
        self._threshold = threshold if accuracy.score_threshold is None else accuracy.score_threshold

    def _table(self, outputs: Outputs) -> tuple[Array, Array]:
        """The boxes as `[N, 4]`, and their scores as `[N, columns]`."""
        boxes, scores = (numbers(outputs, name) for name in self.outputs[:2])
        count = boxes.size // 4
        one_each = scores.size == count or (len(self.outputs) == 2 and scores.shape[-2:-1] == (count,))
        if boxes.shape[-1:] != (4,) or not one_each or any(np.size(outputs[n]) != count for n in self.outputs[2:3]):
            shapes = ", ".join(f'"{name}" {list(np.shape(outputs[name]))}' for name in self.outputs[:3])
            raise BuildError(
                f"the metric {self._name} cannot read {shapes}",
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
        """Rows of four corners, a class and a score, the best first."""
        boxes, scores = self._table(outputs)
        above = scores > self._threshold
        above[:, :first_class] = False
        for count in self.outputs[3:]:
            above[int(np.nan_to_num(numbers(outputs, count).flat[0])) :] = False
        rows, columns = np.nonzero(above)
        classes = numbers(outputs, self.outputs[2]).ravel()[rows] if len(self.outputs) > 2 else columns
        table = np.column_stack([boxes[rows], classes, scores[rows, columns]])
        return table[np.argsort(-table[:, 5], kind="stable")]


class Boxes(DetectionMetric):
    """F1 against the source's detections, over all samples together."""

    _matched = _found = _wanted = 0

    def __init__(self, accuracy: Accuracy, outputs: Collection[str]) -> None:
        super().__init__(accuracy, outputs, threshold=0.5)

    def add(self, name: str, result: Outputs, source: Outputs, label: Any) -> None:
        first_class = int(self._has_background(source))
        wanted, found = self._detections(source, first_class), self._detections(result, first_class)
        matched = count_matches(wanted[:, :5], found[:, :5])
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


def count_matches(wanted: Array, found: Array, overlap: float = 0.5) -> int:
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
        if iou[best] >= overlap:
            free[best] = False
    return int(np.sum(~free))
