"""Small detectors, and what TFLite's kernel makes of their heads."""

import json

import numpy as np
import pytest

from pipeline.graph.interface import describe
from tests.models import parse
from tests.tflite_kernel import detect

OUTPUTS = ["num_detections", "nmsed_boxes", "nmsed_scores", "nmsed_classes"]
KINDS = ["onnx", "tflite_trt", "efficient_trt"]
SCALES = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
RECORDED_CASES = ["fast", "regular", "fast_strict", "regular_strict", "fast_100", "regular_100"]


def detector(boxes="1, 12, 4", scores="1, 12, 3", anchors="12, 4", element="float", opset=13):
    """A model that is fed the three tensors, and has an old tail."""
    inputs = f"{element}[{boxes}] concat, {element}[{scores}] convert_scores, {element}[{anchors}] anchors"
    return parse(f"g ({inputs}) => ({element}[{scores}] old) {{ old = Softsign(convert_scores) }}", opset=opset)


def random_head(rng, batch, count, width, ties=False):
    """Boxes that crowd each other. With `ties`, scores are eighths and so meet each other and the threshold."""
    scores = rng.random((batch, count, width), np.float32)
    return {
        "concat": rng.standard_normal((batch, count, 4), np.float32),
        "convert_scores": np.round(scores * 8) / 8 if ties else scores,
        "anchors": np.float32(np.hstack([rng.uniform(0.3, 0.7, (count, 2)), rng.uniform(0.1, 0.5, (count, 2))])),
    }


def kernel_results(feeds, **parameters):
    given = {"max_detections": 10, "max_classes_per_detection": 1, "iou_threshold": 0.6, "score_threshold": 0.1}
    given |= {"background_label_id": 0, "per_class": False, **SCALES, **parameters}
    scores = feeds["convert_scores"].reshape(feeds["convert_scores"].shape[:3])
    batch, count, width = scores.shape
    background = given["background_label_id"]
    if background > 0:  # the kernel wants that column first
        scores = scores[:, :, [background, *np.delete(np.arange(width), background)]]
    options = {key: given[key] for key in (*SCALES, "max_detections", "max_classes_per_detection")} | {
        "nms_iou_threshold": given["iou_threshold"],
        "nms_score_threshold": given["score_threshold"],
        "use_regular_nms": given["per_class"],
        "num_classes": width - (background >= 0),
    }
    heads = (feeds["concat"].reshape(batch, count, 4), scores, np.broadcast_to(feeds["anchors"], (batch, count, 4)))
    images = [detect(*head, **options) for head in zip(*heads, strict=True)]
    return {name: np.stack([image[name] for image in images]) for name in OUTPUTS}


def assert_same_detections(actual, expected, score_tolerance=0):
    assert list(actual) == OUTPUTS
    for name, tolerance in zip(OUTPUTS, (0, 1e-5, score_tolerance, 0), strict=True):
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name, strict=True)


def interface(model):
    return [(value["type"], value["shape"]) for value in describe(model)["outputs"]]


def recorded_parameters(recorded, case):
    """The parameters of append_nms for one of the kernel's recorded runs."""
    options = json.loads(str(recorded["options"]))[case]
    return {key: options[key] for key in (*SCALES, "max_detections", "max_classes_per_detection")} | {
        "iou_threshold": options["nms_iou_threshold"],
        "score_threshold": options["nms_score_threshold"],
        "per_class": bool(options.get("use_regular_nms")),
    }


def yolo(shape="B, 7, 40", element="float", opset=17):
    """A model that is fed what its head gives."""
    return parse(f"g ({element}[{shape}] x) => ({element}[{shape}] output0) {{ output0 = Identity(x) }}", opset, 8)


def random_yolo_head(rng, batch, classes=3, count=40):
    parts = [rng.uniform(40, 80, (batch, 2, count)), rng.uniform(10, 50, (batch, 2, count))]
    return np.concatenate([*parts, rng.random((batch, classes, count))], 1).astype(np.float32)


def by_opencv(head, score_threshold, iou_threshold, most, per_class=False):
    """The corners, scores and classes that `cv2.dnn.NMSBoxes` keeps of one image's YOLO head."""
    cv2 = pytest.importorskip("cv2")
    centres, sizes, table = head[:2].T, head[2:4].T, head[4:]
    boxes = np.hstack([centres - sizes / 2, sizes]).tolist()
    groups = [np.full(len(boxes), label) for label in range(len(table))] if per_class else [table.argmax(0)]
    kept = [
        (labels[anchor], anchor)
        for labels in groups
        for anchor in cv2.dnn.NMSBoxes(boxes, table[labels, range(len(boxes))].tolist(), score_threshold, iou_threshold)
    ]
    classes, anchors = np.array(sorted(kept, key=lambda pair: -table[pair])[:most], int).reshape(-1, 2).T
    return np.hstack([centres - sizes / 2, centres + sizes / 2])[anchors], table[classes, anchors], classes
