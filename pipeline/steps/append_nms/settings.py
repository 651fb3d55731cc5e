"""The parameters of the new tail, and the ranges in which they mean something."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.errors import BuildError

Kind = Literal["onnx", "tflite_trt", "efficient_trt"]

OUTPUTS = ("num_detections", "nmsed_boxes", "nmsed_scores", "nmsed_classes")

_MOST_ROWS = 1_000_000
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Settings:
    kind: Kind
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
