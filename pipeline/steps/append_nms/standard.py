"""TFLite_Detection_PostProcess in standard operators, for any batch.

NonMaxSuppression lists the survivors of all images together, in an order that differs between runtimes. So they are
scattered back into a table of a fixed shape, and TopK ranks each image's row. Its ties go to the lower index, which is
TFLite's rule: the lower class, then the lower anchor.
"""

import numpy as np
import onnx

from pipeline.graph.builder import Builder, Operand, integers
from pipeline.steps.append_nms.frame_pixels import BOX_COLUMNS, FrameMap, keypoint_columns
from pipeline.steps.append_nms.inputs import DetectionHead, Settings

LOWEST_OPSET = 11

_FLOAT = onnx.TensorProto.FLOAT
_TFLITE_DETECTIONS_PER_CLASS = 100
_LOWEST = float(np.finfo(np.float32).min)


def write(
    builder: Builder, head: DetectionHead, settings: Settings, frame: FrameMap | None
) -> list[onnx.ValueInfoProto]:
    writer = _Writer(builder, head, settings, frame)
    count, scores, classes, boxes, *extras = writer.regular() if settings.per_class else writer.fast()
    results = head.declare([count, boxes, scores, classes], settings.rows, _FLOAT, _FLOAT)
    if head.extras:
        shape = [head.batch, settings.rows, head.extras.shape[2]]
        results.append(onnx.helper.make_tensor_value_info(extras[0], _FLOAT, shape))
    return results


class _Writer:
    """In the comments B is the batch, N the anchors, C the classes without background and D `max_detections`."""

    def __init__(self, builder: Builder, head: DetectionHead, settings: Settings, frame: FrameMap | None) -> None:
        self._add = builder.add
        self._builder = builder
        self._head = head
        self._settings = settings
        # Any score below the threshold marks a suppressed box, and LiteRT cannot hold an infinity.
        self._suppressed = np.float32(max(2 * min(settings.score_threshold, 0) - 1, _LOWEST))
        self._corners = self._decode()
        self._scores = self._drop_background()
        self._classes = head.classes - (settings.background_label_id >= 0)
        boxes = frame.mapped(self._corners, BOX_COLUMNS[settings.head]) if frame else self._corners
        self._carried = [(boxes, 4)]
        """The tables [B,N,width] of which each detection gets its anchor's row."""
        if head.extras and head.rows:
            extras = head.extras.cast(builder, _FLOAT)
            if frame and head.rows.keypoints:
                extras = frame.mapped(extras, keypoint_columns(head.rows.extras, head.rows.keypoints))
            self._carried.append((extras, head.rows.extras))

    def fast(self) -> list[str]:
        """Each anchor competes with its best class, and a survivor fills a row for each of its best classes."""
        add, settings = self._add, self._settings
        rows_each = settings.max_classes_per_detection
        filled = min(rows_each, self._classes)
        scores, classes = self._best(self._scores, filled, axis=2)
        best = scores if filled == 1 else self._slice(scores, 0, 1, axis=2)
        ranked, positions = self._survivors(best, 1, settings.max_detections)
        anchors = self._split(positions)[1] if self._may_run_short(1) else positions
        valid = add("Greater", ranked, self._suppressed)

        carried = []
        for table, width in self._carried:
            rows = self._pick(table, width, anchors, valid)
            if rows_each > 1:
                rows = self._pad(add("Tile", rows, integers(1, 1, filled)), 3, 2, width * (rows_each - filled))
                rows = add("Reshape", rows, integers(0, settings.rows, width))
            carried.append(rows)
        tables = [self._pick(table, filled, anchors, valid) for table in (scores, add("Cast", classes, to=_FLOAT))]
        padded = [self._pad(table, 3, 2, rows_each - filled) for table in tables]
        return [self._count(valid), *(add("Reshape", table, integers(0, settings.rows)) for table in padded), *carried]

    def regular(self) -> list[str]:
        """Suppression within each class, and then the best of all classes."""
        add, settings = self._add, self._settings
        per_class = settings.max_detections
        if self._head.anchors:
            per_class = min(per_class, _TFLITE_DETECTIONS_PER_CLASS)
        ranked, positions = self._survivors(self._scores, self._classes, per_class)
        classes, anchors = self._split(positions)
        valid = add("Greater", ranked, self._suppressed)

        spare = settings.rows - settings.max_detections
        carried = [self._pad(self._pick(table, width, anchors, valid), 3, 1, spare) for table, width in self._carried]
        tables = [add("Where", valid, table, np.float32(0)) for table in (ranked, add("Cast", classes, to=_FLOAT))]
        return [self._count(valid), *(self._pad(table, 2, 1, spare) for table in tables), *carried]

    def _decode(self) -> str:
        """The corners as [B,N,4], the low ones first, in the head's own order of x and y."""
        add, builder, head = self._add, self._builder, self._head
        boxes = head.boxes.with_three_axes(builder, _FLOAT, 4)
        if head.anchors is None:
            centre, size = self._slice(boxes, 0, 2, 2), self._slice(boxes, 2, 4, 2)
        else:
            encodings = add("Div", boxes, np.array(self._settings.scales, np.float32))
            anchors, last = head.anchors.cast(builder, _FLOAT), len(head.anchors.shape) - 1
            anchor_centre, anchor_size = self._slice(anchors, 0, 2, last), self._slice(anchors, 2, 4, last)
            centre = add("Add", add("Mul", self._slice(encodings, 0, 2, 2), anchor_size), anchor_centre)
            size = add("Mul", add("Exp", self._slice(encodings, 2, 4, 2)), anchor_size)
        half = add("Mul", size, np.float32(0.5))
        return add("Concat", add("Sub", centre, half), add("Add", centre, half), axis=2)

    def _drop_background(self) -> str:
        width, background = self._head.classes, self._settings.background_label_id
        scores = self._head.scores.with_three_axes(self._builder, _FLOAT, width)
        if background < 0:
            return scores
        spans = [(start, end) for start, end in ((0, background), (background + 1, width)) if start < end]
        parts = [self._slice(scores, start, end, axis=2) for start, end in spans]
        return parts[0] if len(parts) == 1 else self._add("Concat", *parts, axis=2)

    def _survivors(self, scores: str, columns: int, most_per_column: int) -> list[str]:
        """The best D scores of [B,N,columns] that NMS leaves, and their positions, counted as column * N + anchor."""
        add, settings = self._add, self._settings
        candidates = add("Transpose", scores, perm=[0, 2, 1])
        limits = (integers(most_per_column), np.array([settings.iou_threshold], np.float32), self._score_floor())
        selected = add("NonMaxSuppression", self._corners, candidates, *limits)
        filler = onnx.numpy_helper.from_array(np.array([self._suppressed]))
        empty = add("ConstantOfShape", add("Shape", candidates), value=filler)
        table = add("Flatten", add("ScatterND", empty, selected, add("GatherND", candidates, selected)), axis=1)
        if self._may_run_short(columns):
            table = self._pad(table, 2, 1, settings.max_detections, self._suppressed)
        return self._best(table, settings.max_detections, axis=1)

    def _score_floor(self) -> Operand:
        """TFLite keeps a score that equals the threshold, and NonMaxSuppression does not."""
        below = np.nextafter(np.array([self._settings.score_threshold], np.float32), np.float32(-np.inf))
        tiny = np.finfo(np.float32).tiny
        return np.where((-tiny < below) & (below <= 0), -tiny, below)  # a runtime may flush a subnormal to 0

    def _may_run_short(self, columns: int) -> bool:
        """Whether there may be fewer candidates than TopK is asked for."""
        return (self._head.anchor_count or 0) * columns < self._settings.max_detections

    def _split(self, positions: str) -> tuple[str, str]:
        """Split flat positions into columns and anchors. A padding entry still gives a valid anchor."""
        add, count = self._add, self._head.anchor_count
        divisor = integers(count) if count else add("Gather", add("Shape", self._corners), integers(1))
        columns = add("Div", positions, divisor)
        return columns, add("Sub", positions, add("Mul", columns, divisor))

    def _pick(self, table: str, width: int, anchors: str, valid: str) -> str:
        """The rows of [B,N,width] at the anchors [B,D], and zeros for those that are not valid."""
        add, column = self._add, integers(0, self._settings.max_detections, 1)
        indices = add("Reshape", anchors, column)
        if width > 1:
            indices = add("Tile", indices, integers(1, 1, width))
        return add("Where", add("Reshape", valid, column), add("GatherElements", table, indices, axis=1), np.float32(0))

    def _count(self, valid: str) -> str:
        ones = self._add("Cast", valid, to=onnx.TensorProto.INT32)
        if self._builder.opset < 13:
            return self._add("ReduceSum", ones, axes=[1], keepdims=1)
        return self._add("ReduceSum", ones, integers(1), keepdims=1)

    def _best(self, table: str, count: int, axis: int) -> list[str]:
        return self._builder.add_with_outputs(2, "TopK", table, integers(count), axis=axis, largest=1, sorted=1)

    def _slice(self, table: str, start: int, end: int, axis: int) -> str:
        return self._add("Slice", table, integers(start), integers(end), integers(axis))

    def _pad(self, table: str, rank: int, axis: int, count: int, *value: Operand) -> str:
        """Lengthen one axis at its end, with zeros unless given a value."""
        pads = integers(*[0] * rank, *(count if position == axis else 0 for position in range(rank)))
        return self._add("Pad", table, pads, *value) if count else table
