"""What the standard tail must compute: box decoding and TFLite's detection post-processing, in plain NumPy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.api import NearTie, Run, Tensors
from pipeline.graph.frames import Framing
from pipeline.onnx_io.weights import Array
from pipeline.steps.append_nms.frame_pixels import BOX_COLUMNS, NEITHER, keypoint_columns
from pipeline.steps.append_nms.inputs import EXTRAS, Head, head_tensors
from pipeline.steps.append_nms.yolo import Rows, read_rows
from pipeline.util.fitting import placement

_CROWD = 4
"""Candidates for each detection in the most crowded test tensors."""
_MOST_PER_CLASS = 100
_CLOSE_CALL = 1e-5
_SCORE_SLACK = 0.05
"""A quantized score may lie a step outside 0 to 1."""


def expected(
    before: Run, inputs: Tensors, *, head: Head, boxes: str | None, scores: str, anchors: str, **options: Any
) -> Tensors:
    ranks = {name: len(spec.shape or ()) for name, spec in before.outputs.items()}
    names, kept, rows = head_tensors(head, boxes, scores, anchors, ranks), [], None
    if head == "yolo":
        kept = [name for name in before.outputs if name not in names] if _may_have_extras(before, options) else []
        trunk = before(inputs, tensors=[*names, *kept])
        whole = trunk[names[0]]
        # The step has checked the head's shape, which here may be that of a tiny input.
        shape = [None, whole.shape[1], None]
        rows = read_rows(names[0], shape, options["num_classes"], options["keypoints"], before.metadata)
        _check_rows(before, inputs, names[0], whole, rows, options["score_threshold"])
        found, kept = detect_yolo(whole, rows.classes, options), kept if rows.extras else []
    else:
        trunk = before(inputs, tensors=names)
        if loss := _beyond_scores(trunk[scores], options["score_threshold"]):
            fix = "set scores to the tensor after the Sigmoid or Softmax"
            before.reject(f'takes "{scores}" for scores, {loss}', fix, as_fed=_is_fed(trunk[scores], inputs))
        found = detect(trunk[names[0]], trunk[scores], trunk[anchors], options)
    if options["frame_pixels"]:
        _to_frame(found, Framing.recorded(before.metadata), inputs, head, rows)
    outputs = found.outputs | {name: trunk[name] for name in kept}
    return NearTie(outputs) if found.close_call else outputs


def _may_have_extras(before: Run, options: Mapping[str, Any]) -> bool:
    return options["num_classes"] is not None or "task" in before.metadata


def _beyond_scores(values: Array, threshold: float) -> str:
    """A threshold outside 0 to 1 shows that the user knows the scores to be so too."""
    values = values.astype(np.float32)
    if not 0 <= threshold <= 1 or not (np.abs(values - 0.5) > 0.5 + _SCORE_SLACK).any():
        return ""
    return f"but they range from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}, not from 0 to 1"


def _is_fed(values: Array, inputs: Tensors) -> bool:
    """Whether the model only passes these values on from an input."""
    arrays = (each for each in inputs.values() if isinstance(each, np.ndarray) and each.dtype.kind == "f")
    return any(np.isin(values, each.astype(values.dtype)).all() for each in arrays if each.size >= values.size)


def _check_rows(before: Run, inputs: Tensors, name: str, head: Array, rows: Rows, threshold: float) -> None:
    scores, extras = np.split(head[:, 4:], [rows.classes], axis=1)
    if loss := _beyond_scores(scores, threshold):
        fix = "if keypoints or mask coefficients follow the scores, set num_classes; logits need a Sigmoid first"
        before.reject(f'takes {rows.classes} rows of "{name}" for scores, {loss}', fix, as_fed=_is_fed(scores, inputs))
    elif rows.extras and not rows.keypoints and ((extras >= 0) & (extras <= 1)).all():
        what = f'takes the last {rows.extras} rows of "{name}" for extras, but they lie from 0 to 1, as scores do'
        before.reject(what, "correct num_classes, or set keypoints", as_fed=_is_fed(extras, inputs))


def _to_frame(found: "Detections", framing: Framing, inputs: Tensors, head: Head, rows: Rows | None) -> None:
    frames = inputs[framing.input]
    height, width = (frames.shape[axis] for axis in framing.axes(frames.ndim))
    model = (framing.height or height, framing.width or width)
    spans = placement(framing.fit, (height, width), model, framing.crop_fraction)
    columns = {"nmsed_boxes": BOX_COLUMNS[head]}
    if rows and rows.keypoints:
        columns[EXTRAS] = keypoint_columns(rows.extras, rows.keypoints)
    for name, axes in columns.items():
        for column, axis in enumerate(axes):
            if axis != NEITHER:
                pixels = found.outputs[name][..., column] * (model[axis] if head == "ssd" else 1)
                in_frame = (pixels - spans[axis].offset) * (height, width)[axis] / spans[axis].size
                found.outputs[name][..., column] = np.where(found.used, in_frame, 0)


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
    used: Array
    """[B,K]: whether a row holds a detection."""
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


def detect_yolo(head: Array, classes: int, options: Mapping[str, Any]) -> Detections:
    centres, sizes, scores, extras = np.split(head.astype(np.float32).swapaxes(1, 2), [2, 4, 4 + classes], axis=2)
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=2)
    return _select(
        corners, scores, {**options, "most_per_class": options["max_detections"]}, extras if extras.shape[2] else None
    )


def _select(corners: Array, scores: Array, options: Mapping[str, Any], extras: Array | None = None) -> Detections:
    batch = len(scores)
    rows = options["max_detections"] * options["max_classes_per_detection"]
    result = Detections(
        {
            "num_detections": np.zeros((batch, 1), np.int32),
            "nmsed_boxes": np.zeros((batch, rows, 4), np.float32),
            "nmsed_scores": np.zeros((batch, rows), np.float32),
            "nmsed_classes": np.zeros((batch, rows), np.float32),
        },
        np.zeros((batch, rows), bool),
    )
    if extras is not None:
        result.outputs[EXTRAS] = np.zeros((batch, rows, extras.shape[2]), np.float32)
    choose = _per_class if options["per_class"] else _across_classes
    with np.errstate(all="ignore"):
        for image, boxes in enumerate(corners):
            found, result.outputs["num_detections"][image] = choose(boxes, scores[image], options, result)
            for row, anchor, label in found:
                result.outputs["nmsed_boxes"][image, row] = boxes[anchor]
                result.outputs["nmsed_scores"][image, row] = scores[image, anchor, label]
                result.outputs["nmsed_classes"][image, row] = label
                result.used[image, row] = True
                if extras is not None:
                    result.outputs[EXTRAS][image, row] = extras[image, anchor]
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
