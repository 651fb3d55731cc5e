"""NMS as a single node of a TensorRT plug-in.

TensorRT takes a field's type from the attribute's, without conversion, so each is written as a float or as an int.
"""

import numpy as np
import onnx

from pipeline.graph.builder import Builder, integers
from pipeline.steps.append_nms.inputs import OUTPUTS, DetectionHead, HeadTensor, Settings

DOMAIN = "trt.plugins"

_SCORE_BITS = 16
_MOST_TFLITE_CANDIDATES = 4096


def import_domain(model: onnx.ModelProto) -> None:
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)


def write_tflite(builder: Builder, head: DetectionHead, settings: Settings) -> list[onnx.ValueInfoProto]:
    most = min(head.anchor_count or _MOST_TFLITE_CANDIDATES, _MOST_TFLITE_CANDIDATES)
    settings.expect(
        "max_detections", settings.max_detections <= most, f"up to {most}, or TFLiteNMS_TRT writes no boxes"
    )
    assert head.anchors
    element = _element(head)
    scores = head.scores.cast(builder, element)
    results = builder.add_with_outputs(
        len(OUTPUTS),
        "TFLiteNMS_TRT",
        head.boxes.cast(builder, element),
        scores,
        _for_each_image(builder, head, head.anchors, element, scores),
        domain=DOMAIN,
        maxClassesPerDetection=settings.max_classes_per_detection,
        keepTopK=settings.max_detections,
        backgroundLabelId=settings.background_label_id,
        numClasses=head.classes,
        scoreBits=_SCORE_BITS,
        iouThreshold=float(settings.iou_threshold),
        scoreThreshold=float(settings.score_threshold),
        yScale=float(settings.y_scale),
        xScale=float(settings.x_scale),
        hScale=float(settings.h_scale),
        wScale=float(settings.w_scale),
    )
    return head.declare(results, settings.max_detections, element, element)


def write_efficient(builder: Builder, head: DetectionHead, settings: Settings) -> list[onnx.ValueInfoProto]:
    settings.expect("score_threshold", settings.score_threshold >= 0, "of 0 or more, as EfficientNMS_TRT demands")
    element = _element(head)
    boxes = head.boxes.with_three_axes(builder, element, 4)
    if head.anchors:  # the plug-in has no scales
        boxes = builder.add("Div", boxes, np.array(settings.scales, onnx.helper.tensor_dtype_to_np_dtype(element)))
    results = builder.add_with_outputs(
        len(OUTPUTS),
        "EfficientNMS_TRT",
        boxes,
        head.scores.with_three_axes(builder, element, head.classes),
        *([_batched(builder, head.anchors, element)] if head.anchors else []),
        domain=DOMAIN,
        score_threshold=float(settings.score_threshold),
        iou_threshold=float(settings.iou_threshold),
        max_output_boxes=settings.max_detections,
        background_class=settings.background_label_id,
        score_activation=0,
        box_coding=1,  # centre and size
        class_agnostic=int(not settings.per_class),
    )
    return head.declare(results, settings.max_detections, element, onnx.TensorProto.INT32)


def _element(head: DetectionHead) -> int:
    """The plug-ins take all three tensors in FP32, or all in FP16."""
    halves = head.boxes.element == head.scores.element == onnx.TensorProto.FLOAT16
    return onnx.TensorProto.FLOAT16 if halves else onnx.TensorProto.FLOAT


def _batched(builder: Builder, anchors: HeadTensor, element: int) -> str:
    name = anchors.cast(builder, element)
    return name if len(anchors.shape) == 3 else builder.add("Reshape", name, integers(1, -1, 4))


def _for_each_image(builder: Builder, head: DetectionHead, given: HeadTensor, element: int, scores: str) -> str:
    """TFLiteNMS_TRT does not broadcast its anchors."""
    anchors, present = _batched(builder, given, element), given.shape[0] if len(given.shape) == 3 else 1
    if head.batch is not None and present == head.batch:
        return anchors
    if isinstance(head.batch, int):
        return builder.add("Expand", anchors, integers(head.batch, 1, 1))
    batch = builder.add("Gather", builder.add("Shape", scores), integers(0))
    return builder.add("Expand", anchors, builder.add("Concat", batch, integers(1, 1), axis=0))
