"""Checking the tail that `append_nms` writes against TFLite's detection post-processing in plain NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks.model_file import Values, only
from pipeline.checks.plan import NMS_INPUTS, NMS_OUTPUTS, Transition
from pipeline.checks.tolerance import EXACT, FP16, ROUNDING, Difference, measure
from pipeline.onnx_io.weights import Array

_MOST_PER_CLASS = 100
_CLOSE_CALL = 1e-5


@dataclass
class Detections:
    outputs: dict[str, Array]
    close_call: bool = False
    """Whether an overlap lay so near the threshold that rounding may decide otherwise."""


def detect(encodings: Array, scores: Array, anchors: Array, options: Mapping[str, Any]) -> Detections:
    batch, count = scores.shape[:2]
    encodings = encodings.reshape(batch, count, -1)[..., :4]
    anchors = anchors.reshape(-1, count, 4)
    scores = scores.reshape(batch, count, -1).astype(np.float32)
    if options["background_label_id"] >= 0:
        scores = np.delete(scores, options["background_label_id"], axis=2)
    rows = options["max_detections"] * options["max_classes_per_detection"]
    result = Detections(
        {
            "num_detections": np.zeros((batch, 1), np.int32),
            "nmsed_boxes": np.zeros((batch, rows, 4), np.float32),
            "nmsed_scores": np.zeros((batch, rows), np.float32),
            "nmsed_classes": np.zeros((batch, rows), np.float32),
        }
    )
    choose = _per_class if options["per_class"] else _across_classes
    with np.errstate(all="ignore"):
        for image, boxes in enumerate(_decode(encodings, anchors, options)):
            found, result.outputs["num_detections"][image] = choose(boxes, scores[image], options, result)
            for row, anchor, label in found:
                result.outputs["nmsed_boxes"][image, row] = boxes[anchor]
                result.outputs["nmsed_scores"][image, row] = scores[image, anchor, label]
                result.outputs["nmsed_classes"][image, row] = label
    return result


def _decode(encodings: Array, anchors: Array, options: Mapping[str, Any]) -> Array:
    scaled = encodings.astype(np.float64) / [options[f"{axis}_scale"] for axis in "yxhw"]
    centres = (scaled[..., :2] * anchors[..., 2:] + anchors[..., :2]).astype(np.float32)
    halves = (0.5 * np.exp(scaled[..., 2:]) * anchors[..., 2:]).astype(np.float32)
    return np.concatenate([centres - halves, centres + halves], axis=-1)


Found = tuple[list[tuple[int, int, int]], int]
"""Row, anchor and class of each detection, and the count to report."""


def _across_classes(boxes: Array, scores: Array, options: Mapping[str, Any], result: Detections) -> Found:
    kept = _suppress(boxes, scores.max(axis=1), options["max_detections"], options, result)
    each = options["max_classes_per_detection"]
    found = [
        (place * each + rank, anchor, int(label))
        for place, anchor in enumerate(kept)
        for rank, label in enumerate(np.argsort(-scores[anchor], kind="stable")[:each])
    ]
    return found, len(kept)


def _per_class(boxes: Array, scores: Array, options: Mapping[str, Any], result: Detections) -> Found:
    most = options["max_detections"]
    best: list[tuple[int, int]] = []
    for label, column in enumerate(scores.T):
        if len(best) == most:  # whatever scores lower than the last of them cannot get in
            column = np.where(column >= scores[best[-1]], column, np.nan)
        best += [(anchor, label) for anchor in _suppress(boxes, column, min(most, _MOST_PER_CLASS), options, result)]
        best = sorted(best, key=lambda pair: -scores[pair])[:most]
    return [(row, anchor, label) for row, (anchor, label) in enumerate(best)], len(best)


def _suppress(boxes: Array, scores: Array, most: int, options: Mapping[str, Any], result: Detections) -> list[int]:
    passing = np.flatnonzero(scores >= np.float32(options["score_threshold"]))
    kept: list[int] = []
    for anchor in passing[np.argsort(-scores[passing], kind="stable")]:
        if len(kept) == most:
            break
        overlaps = _overlaps(boxes[anchor], boxes[kept])
        doubtful = ~(np.abs(overlaps - options["iou_threshold"]) > _CLOSE_CALL)
        result.close_call |= bool(doubtful.any() or not (boxes[anchor, :2] <= boxes[anchor, 2:]).all())
        if not (overlaps > options["iou_threshold"]).any():
            kept.append(int(anchor))
    return kept


def _overlaps(box: Array, others: Array) -> Array:
    shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(axis=1)
    area, areas = (box[2:] - box[:2]).prod(), (others[:, 2:] - others[:, :2]).prod(axis=1)
    return np.where((area > 0) & (areas > 0), shared / (area + areas - shared), 0)


_CROWD = 4
"""Candidates for each detection in the crowded scene."""


@dataclass(frozen=True)
class TailResult:
    sample: int
    diffs: dict[str, Difference]
    close_call: bool


def check_tail(transition: Transition, samples: list[Values], seed: int) -> Iterator[TailResult]:
    """Run the tail on the trunk's results, and on invented ones: a detector finds little in noise."""
    assert transition.nms
    trunk = [transition.successor(transition.nms[role]) or transition.nms[role] for role in NMS_INPUTS]
    scenes = [(index, [values[name] for name in trunk]) for index, values in enumerate(samples)]
    scenes += [(0, scene) for scene in _invented(scenes[0][1], transition, seed)]
    for index, tensors in scenes:
        reference = detect(tensors[0], tensors[1], tensors[2], transition.nms)
        pins = dict(zip(trunk[:2], tensors, strict=False))
        actual = transition.after.run_pinned(only(samples[index], transition.after.inputs), pins, NMS_OUTPUTS)
        boxes = FP16 if actual["nmsed_boxes"].itemsize < 4 else ROUNDING
        diffs = {
            name: measure(reference.outputs[name], actual[name], boxes if name == "nmsed_boxes" else EXACT)
            for name in NMS_OUTPUTS
        }
        yield TailResult(index, diffs, reference.close_call)


def _invented(real: list[Any], transition: Transition, seed: int) -> Iterator[list[Any]]:
    """A scene with fewer candidates than rows, and one whose candidates are many and lie next to each other."""
    assert transition.nms
    encodings, scores, anchors = real
    rng = np.random.default_rng(seed)
    boxes = rng.standard_normal(encodings.shape).astype(encodings.dtype)
    batch, count = scores.shape[:2]
    for candidates in (transition.nms["max_detections"] // 2 + 1, transition.nms["max_detections"] * _CROWD):
        threshold = transition.nms["score_threshold"]
        invented = np.zeros(scores.shape, scores.dtype).reshape(batch, count, -1)
        for image in invented:
            near = image[rng.integers(max(count - candidates, 0) + 1) :][:candidates]
            near[:] = rng.uniform(0, threshold, near.shape) if threshold > 0 else 0
            for row in near:
                labels = rng.choice(min(len(row), 3), 2)
                row[labels] = threshold + abs(1 - threshold) * rng.uniform(-0.2, 1, 2)
        yield [boxes, invented.reshape(scores.shape), anchors]
