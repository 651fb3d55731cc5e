"""What every kind of NMS is written from, checked: the step's parameters, and the outputs of the detection head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from pipeline.errors import BuildError
from pipeline.graph import declared
from pipeline.graph.builder import Builder, integers
from pipeline.graph.elements import FLOATS
from pipeline.graph.interface import Dimension, type_name
from pipeline.steps.append_nms.yolo import Rows
from pipeline.util.text import quoted, shape_text

Kind = Literal["onnx", "tflite_trt", "efficient_trt"]
Head = Literal["ssd", "yolo"]

OUTPUTS = ("num_detections", "nmsed_boxes", "nmsed_scores", "nmsed_classes")
EXTRAS = "nmsed_extras"

_MOST_ROWS = 1_000_000
_SPLIT_SIZES_AS_INPUT_FROM = 13
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)

# The accepted shapes. A number is a size that the axis must have, and a letter a size that the tensors share.
_SHAPES: dict[str, list[list[int | str]]] = {
    "boxes": [["B", "N", 4], ["B", "N", 1, 4]],
    "scores": [["B", "N", "C"], ["B", "N", "C", 1]],
    "anchors": [["N", 4], [1, "N", 4], ["B", "N", 4]],
}
_MEANINGS = {"B": "batch size", "N": "number of anchors"}


@dataclass(frozen=True)
class Settings:
    kind: Kind
    head: Head
    boxes: str
    scores: str
    anchors: str
    max_detections: int
    max_classes_per_detection: int
    iou_threshold: float
    score_threshold: float
    background_label_id: int
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    per_class: bool

    def __post_init__(self) -> None:
        if self.head == "yolo":
            self.expect("kind", self.kind != "tflite_trt", "of onnx or efficient_trt for a YOLO head")
            self.expect("background_label_id", self.background_label_id == -1, "of -1: a YOLO head has no background")
        self.expect("max_detections", 1 <= self.max_detections <= _MOST_ROWS, f"from 1 to {_MOST_ROWS}")
        most_classes = _MOST_ROWS // self.max_detections
        self.expect("max_classes_per_detection", 0 < self.rows <= _MOST_ROWS, f"from 1 to {most_classes}")
        self.expect("iou_threshold", _TINY <= self.iou_threshold <= 1, "above 0 and at most 1")
        self.expect("score_threshold", abs(self.score_threshold) < _HUGE, "that is finite")
        for name in ("y_scale", "x_scale", "h_scale", "w_scale"):
            self.expect(name, _TINY <= getattr(self, name) <= _HUGE, "that is finite and above 0")

    def expect(self, parameter: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise BuildError(
                f"append_nms cannot work with {parameter} = {getattr(self, parameter)}", fix=f"give a value {allowed}"
            )

    @property
    def rows(self) -> int:
        return self.max_detections * self.max_classes_per_detection

    @property
    def scales(self) -> list[float]:
        """In the order of an encoding's columns."""
        return [self.y_scale, self.x_scale, self.h_scale, self.w_scale]


@dataclass(frozen=True)
class HeadTensor:
    name: str
    element: int
    shape: list[Dimension]

    def cast(self, builder: Builder, element: int) -> str:
        return self.name if self.element == element else builder.add("Cast", self.name, to=element)

    def with_three_axes(self, builder: Builder, element: int, width: int) -> str:
        """Boxes or scores as [B,N,width]. A width that the graph does not tell is enforced when it runs."""
        name = self.cast(builder, element)
        return name if self.shape[2:] == [width] else builder.add("Reshape", name, integers(0, 0, width))

    def __str__(self) -> str:
        return f'"{self.name}" {shape_text(self.shape)}'


@dataclass(frozen=True)
class DetectionHead:
    """The tensors that the detector computes ahead of NMS, and the sizes on which they agree."""

    boxes: HeadTensor
    scores: HeadTensor
    anchors: HeadTensor | None
    """Without them the boxes are decoded already, as centres and sizes."""
    batch: Dimension
    anchor_count: int | None
    classes: int
    """The width of the scores, background included."""
    extras: HeadTensor | None = None
    rows: Rows | None = None
    """Of a YOLO head."""

    def declare(self, names: Sequence[str], rows: int, element: int, class_element: int) -> list[onnx.ValueInfoProto]:
        """The value infos of the four new outputs: count, boxes, scores and classes."""
        elements = (onnx.TensorProto.INT32, element, element, class_element)
        shapes = ([self.batch, 1], [self.batch, rows, 4], [self.batch, rows], [self.batch, rows])
        return list(map(onnx.helper.make_tensor_value_info, names, elements, shapes))


def head_tensors(head: Head, boxes: str | None, scores: str, anchors: str, ranks: Mapping[str, int]) -> list[str]:
    """The names of the tensors that the tail reads, the boxes first. `ranks` has the model's outputs."""
    if head == "ssd":
        return [boxes or "concat", scores, anchors]
    outputs = [name for name, rank in ranks.items() if rank == 3] or list(ranks)
    if not boxes and len(outputs) != 1:
        raise BuildError(
            f"the model has {len(ranks)} outputs, and append_nms names none as the YOLO head",
            fix=f"set boxes to {quoted(outputs[:20], ' or ')}",
        )
    return [boxes or outputs[0]]


def read_head(settings: Settings, num_classes: int | None, types: Mapping[str, onnx.TypeProto]) -> DetectionHead:
    tensors = {role: _tensor(role, getattr(settings, role), types) for role in _SHAPES}
    sizes = [_sizes(role, tensor) for role, tensor in tensors.items()]
    batch, count = (_shared_size(letter, sizes, list(tensors.values())) for letter in "BN")
    classes = _class_count(tensors["scores"], num_classes)
    background = settings.background_label_id
    settings.expect("background_label_id", -1 <= background < classes, f"below {classes}, or -1 for no background")
    settings.expect("background_label_id", classes > 1 or background < 0, "of -1, since the scores have one column")
    anchor_count = count if isinstance(count, int) else None
    return DetectionHead(tensors["boxes"], tensors["scores"], tensors["anchors"], batch, anchor_count, classes)


def split_yolo_head(builder: Builder, name: str, rows: Rows, types: Mapping[str, onnx.TypeProto]) -> DetectionHead:
    """Cut [B,4+C+E,N] into boxes [B,N,4], scores [B,N,C] and extras [B,N,E]."""
    whole = _tensor("boxes", name, types)
    batch, _, count = whole.shape
    by_box = builder.add("Transpose", name, perm=[0, 2, 1])
    widths = [4, rows.classes, *([rows.extras] if rows.extras else [])]
    if builder.opset < _SPLIT_SIZES_AS_INPUT_FROM:
        parts = builder.add_with_outputs(len(widths), "Split", by_box, axis=2, split=widths)
    else:
        parts = builder.add_with_outputs(len(widths), "Split", by_box, integers(*widths), axis=2)
    boxes, scores, *extras = (
        HeadTensor(part, whole.element, [batch, count, width]) for part, width in zip(parts, widths, strict=True)
    )
    anchor_count = count if isinstance(count, int) else None
    return DetectionHead(boxes, scores, None, batch, anchor_count, rows.classes, next(iter(extras), None), rows)


def _tensor(role: str, name: str, types: Mapping[str, onnx.TypeProto]) -> HeadTensor:
    element = types[name].tensor_type.elem_type
    if element not in FLOATS:
        raise BuildError(
            f'the {role} "{name}" are {type_name(types[name])}, and append_nms needs floating-point values',
            fix=f"set {role} to the tensor that holds them dequantized",
        )
    return HeadTensor(name, element, declared.shape(types[name]) or [])


def _sizes(role: str, tensor: HeadTensor) -> dict[str, Dimension]:
    """What the tensor's shape says of B, N and C."""
    for form in _SHAPES[role]:
        if declared.could_equal(form, tensor.shape):
            return {letter: size for letter, size in zip(form, tensor.shape, strict=True) if isinstance(letter, str)}
    raise BuildError(
        f"the {role} {tensor} do not have the shape {' or '.join(map(shape_text, _SHAPES[role]))}",
        fix=f"set {role} to the tensor that holds them, for a batch of B images with N anchors",
    )


def _shared_size(letter: str, sizes: list[dict[str, Dimension]], tensors: list[HeadTensor]) -> Dimension:
    offers = [size for found in sizes if (size := found.get(letter)) is not None]
    fixed = {size for size in offers if isinstance(size, int)}
    if len(fixed) > 1 or 0 in fixed:
        raise BuildError(
            f"the boxes, scores and anchors do not share one {_MEANINGS[letter]} above 0",
            details=[f"{role}: {tensor}" for role, tensor in zip(_SHAPES, tensors, strict=True)],
            fix="set boxes, scores and anchors to the three tensors that the detector's tail reads",
        )
    return next(iter(fixed or offers), None)


def _class_count(scores: HeadTensor, num_classes: int | None) -> int:
    width = scores.shape[2]
    if not isinstance(width, int):
        if num_classes is None or not 0 < num_classes < 2**31:
            raise BuildError(
                f"the graph does not tell how many classes the scores {scores} have",
                fix="set num_classes to their width, background included",
            )
        return num_classes
    if num_classes not in (None, width):
        raise BuildError(
            f"num_classes is {num_classes}, but the scores {scores} have {width} columns",
            fix=f"num_classes includes the background: set it to {width}, or leave it out",
        )
    return width
