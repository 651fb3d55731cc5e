"""The metric map: COCO's mean average precision, by pycocotools."""

import contextlib
import io
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from pipeline.data.annotations import Objects
from pipeline.errors import missing_extra
from pipeline.manifest.model import Accuracy
from pipeline.measure.detection import DetectionMetric, count_matches
from pipeline.measure.metric import Outputs
from pipeline.onnx_io.weights import Array

_MOST_DETECTIONS = 1000
_IMAGES_TRIED = 100
_ORDERS = ("x, y, x, y", "y, x, y, x", "centre and size")
_UNITS = ("pixels", "shares")
_CLASSES = ("ids", "ids less 1", "positions", "positions from 1", "ids plus 1")


@dataclass(frozen=True)
class _Reading:
    """What a detector's numbers mean. No file says so, and they differ from family to family."""

    order: str
    unit: str
    depth: int
    """How many of an image's views lead to the picture that the boxes are in."""
    classes: str

    def __str__(self) -> str:
        picture = "the input" if self.depth == 1 else "the model's own input"
        return f"boxes were read as {self.order} in {self.unit} of {picture}, and classes as category {self.classes}"

    def of(self, detections: Array, objects: Objects) -> Array:
        """Rows of x, y, x, y in the annotations' pixels, the category, and the score."""
        boxes, views = detections[:, :4], objects.views[: self.depth]
        if self.order == _ORDERS[1]:
            boxes = boxes[:, [1, 0, 3, 2]]
        elif self.order == _ORDERS[2]:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        if self.unit == "shares":
            boxes = boxes * (views[-1].picture[::-1] * 2)
        for view in reversed(views):
            boxes = view.in_image(boxes)
        boxes = boxes * np.tile(np.divide(objects.size, views[0].image)[::-1], 2)
        kind, known = _CLASSES.index(self.classes), objects.categories
        numbers = [[each, each - 1, place, place + 1, each + 1][kind] for place, each in enumerate(known)]
        category = dict(zip(numbers, known, strict=True))
        return np.column_stack([boxes, [category.get(each, -1) for each in detections[:, 4]], detections[:, 5]])


class MeanAveragePrecision(DetectionMetric):
    """The reading under which the source finds the most objects holds for the artifact too."""

    uses_labels = True

    def __init__(self, accuracy: Accuracy, outputs: Collection[str]) -> None:
        if not find_spec("pycocotools"):
            raise missing_extra("the metric map", "coco")
        super().__init__(accuracy, outputs, threshold=0)
        self._names: list[str] = []
        self._objects: list[Objects] = []
        self._source: list[Array] = []
        self._artifact: list[Array] = []

    @property
    def useless(self) -> float:
        return 0.01

    def add(self, name: str, result: Outputs, source: Outputs, label: Any) -> None:
        first_class = int(self._has_background(source))
        self._names.append(name)
        self._objects.append(label)
        for found, outputs in ((self._source, source), (self._artifact, result)):
            detections = self._detections(outputs, first_class)
            found.append(detections[np.isfinite(detections).all(1)][:_MOST_DETECTIONS])

    def scores(self) -> tuple[float, float]:
        depths = range(1, len(self._objects[0].views) + 1)
        reading = max(itertools.starmap(_Reading, itertools.product(_ORDERS, _UNITS, depths, _CLASSES)), key=self._fit)
        self.notes.append(str(reading))
        source, artifact = (list(map(reading.of, each, self._objects)) for each in (self._source, self._artifact))
        for name, objects, theirs, ours in zip(self._names, self._objects, source, artifact, strict=True):
            wanted, found = _found(objects, theirs), _found(objects, ours)
            if found < wanted:
                self._blame(wanted - found, f"{name}: the artifact finds {found} objects, and the source {wanted}")
        return _average_precision(self._objects, source), _average_precision(self._objects, artifact)

    def _fit(self, reading: _Reading) -> float:
        """A box that is nearly square and central also matches when it is misread, but less well."""
        annotated = (pair for pair in zip(self._objects, self._source, strict=True) if pair[0].annotations)
        return sum(
            _found(objects, reading.of(detections[: 2 * len(objects.annotations)], objects), overlap)
            for objects, detections in itertools.islice(annotated, _IMAGES_TRIED)
            for overlap in (0.5, 0.75, 0.9)
        )


def _found(objects: Objects, detections: Array, overlap: float = 0.5) -> int:
    rows = np.reshape([[*each["bbox"], each["category_id"]] for each in objects.annotations], (-1, 5))
    rows[:, 2:4] += rows[:, :2]
    return count_matches(rows, detections[: 2 * len(rows), :5], overlap)


def _average_precision(images: Sequence[Objects], detections: Sequence[Array]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(annotations: Sequence[Sequence[Any]]) -> Any:
        rows = [{**each, "image_id": image} for image, found in enumerate(annotations) for each in found]
        index = COCO()
        index.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": category} for category in images[0].categories],
            "annotations": [{**row, "id": number} for number, row in enumerate(rows, 1)],
        }
        index.createIndex()
        return index

    with contextlib.redirect_stdout(io.StringIO()):
        found = indexed([list(map(_as_annotation, each.tolist())) for each in detections])
        evaluation = COCOeval(indexed([each.annotations for each in images]), found, "bbox")
        settings = evaluation.params  # only the figure for all sizes and 100 detections
        settings.areaRng, settings.areaRngLbl, settings.maxDets = settings.areaRng[:1], ["all"], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return float(precision[precision > -1].mean()) if (precision > -1).any() else 0.0


def _as_annotation(row: Sequence[float]) -> dict[str, Any]:
    left, top, right, bottom, category, score = row
    width, height = right - left, bottom - top
    return {"bbox": [left, top, width, height], "area": width * height, "category_id": int(category), "score": score}
