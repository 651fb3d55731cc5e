"""What the standard tail must compute: box decoding and TFLite's detection post-processing, in plain NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.api import NearTie, Run, Tensors
from pipeline.onnx_io.weights import Array
from pipeline.steps.append_nms.inputs import Head, head_tensors

_CROWD = 4
"""Candidates for each detection in the most crowded test tensors."""
_MOST_PER_CLASS = 100
_CLOSE_CALL = 1e-5


def expected(
    before: Run, inputs: Tensors, *, head: Head, boxes: str | None, scores: str, anchors: str, **options: Any
) -> Tensors:
    names = head_tensors(head, boxes, scores, anchors, list(before.outputs))
    trunk = before(inputs, tensors=names)
    if head == "yolo":
        found = detect_yolo(trunk[names[0]], options)
    else:
        found = detect(trunk[names[0]], trunk[scores], trunk[anchors], options)
    return NearTie(found.outputs) if found.close_call else found.outputs


def invented_heads(
    trunk: Tensors,
    rng: np.random.Generator,
    *,
    head: Head,
    scores: str,
    anchors: str,
    max_detections: int,
    score_threshold: float,
) -> Iterator[Tensors]:
    """A detector finds little in noise. So: fewer candidates than rows, as few at the threshold, and a crowd."""
    boxes, values = next(iter(trunk.items()))
    few, headroom = max_detections // 2 + 1, abs(1 - score_threshold)
    for candidates, spread in ((few, headroom), (few, headroom / 50), (max_detections * _CROWD, headroom)):
        if head == "yolo":
            batch, rows, count = values.shape
            centres, sizes = rng.uniform(100, 140, (batch, 2, count)), rng.uniform(20, 80, (batch, 2, count))
            invented = _invented_scores((batch, count, rows - 4), candidates, score_threshold, spread, rng)
            yield {boxes: np.concatenate([centres, sizes, invented.swapaxes(1, 2)], axis=1)}
        else:
            encodings = rng.standard_normal(values.shape)
            invented = _invented_scores(trunk[scores].shape[:3], candidates, score_threshold, spread, rng)
            # Anchors that are an input are fed noise, and runtimes rightly differ on a box of negative size.
            upright = {anchors: np.abs(trunk[anchors])} if (trunk[anchors][..., 2:] < 0).any() else {}
            yield {boxes: encodings, scores: invented.reshape(trunk[scores].shape), **upright}


def _invented_scores(
    shape: tuple[int, ...], candidates: int, threshold: float, spread: float, rng: np.random.Generator
) -> Array:
    """[B,N,C], in which a run of anchors of each image scores from just below the threshold to `spread` above it."""
    invented = np.zeros(shape, np.float32)
    for image in invented:
        near = image[rng.integers(max(len(image) - candidates, 0) + 1) :][:candidates]
        near[:] = rng.uniform(0, threshold, near.shape) if threshold > 0 else 0
        for row in near:
            labels = rng.choice(min(len(row), 3), 2)
            row[labels] = threshold + spread * rng.uniform(-0.2, 1, 2)
    return invented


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
    with np.errstate(all="ignore"):
        return _select(_decode(encodings, anchors, options), scores, {**options, "most_per_class": _MOST_PER_CLASS})


def detect_yolo(head: Array, options: Mapping[str, Any]) -> Detections:
    centres, sizes, scores = np.split(head.astype(np.float32).swapaxes(1, 2), [2, 4], axis=2)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=2)
    return _select(corners, scores, {**options, "most_per_class": options["max_detections"]})


def _select(corners: Array, scores: Array, options: Mapping[str, Any]) -> Detections:
    batch = len(scores)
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
        for image, boxes in enumerate(corners):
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
        kept = _suppress(boxes, column, min(most, options["most_per_class"]), options, result)
        best += [(anchor, label) for anchor in kept]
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
