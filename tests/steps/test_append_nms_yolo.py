from copy import deepcopy

import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.steps.append_nms import append_nms
from pipeline.steps.preprocess import preprocess
from tests.models import parse, with_weights
from tests.oracle import run_as_declared, values_of
from tests.runner import apply_reporting, apply_step
from tests.steps.detectors import OUTPUTS, by_opencv, interface, random_yolo_head, yolo
from tests.steps.references import assert_close, by_reference

LIMITS = {"head": "yolo", "score_threshold": 0.5, "iou_threshold": 0.45}


def assert_as_opencv(found, heads, most, per_class=False):
    for image, head in enumerate(heads):
        expected = by_opencv(head.astype(np.float32), 0.5, 0.45, most, per_class)
        count = len(expected[0])
        assert found["num_detections"][image, 0] == count
        for name, wanted in zip(OUTPUTS[1:], expected, strict=True):
            np.testing.assert_allclose(found[name][image, :count], wanted, atol=1e-4)
            assert not found[name][image, count:].any()


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("most", [3, 200])
@pytest.mark.parametrize(("shape", "batch", "opset"), [("1,7,40", 1, 9), ("4,7,40", 4, 12), ("B,7,N", 3, 18)])
def test_keeps_the_boxes_that_opencv_keeps(shape, batch, opset, most, per_class):
    source, heads = yolo(shape, opset=opset), random_yolo_head(np.random.default_rng(0), batch)
    heads[1:2, 4:] *= 0.4  # an image with nothing in it
    parameters = LIMITS | {"max_detections": most, "per_class": per_class}
    found = run_as_declared(apply_step(append_nms, source, **parameters), {"x": heads})
    assert_as_opencv(found, heads, most, per_class)
    assert_close(found, by_reference(append_nms, source, {"x": heads}, **parameters))


def test_one_class_can_fill_every_row():
    heads = np.ones((1, 5, 150), np.float32)
    heads[0, 0], heads[0, 4] = np.arange(150) * 2, np.linspace(0.9, 0.6, 150)
    parameters = LIMITS | {"max_detections": 300, "per_class": True}
    found = run_as_declared(apply_step(append_nms, yolo("1,5,150"), **parameters), {"x": heads})
    assert_as_opencv(found, heads, 300, per_class=True)
    assert_close(found, by_reference(append_nms, yolo("1,5,150"), {"x": heads}, **parameters))


def test_reads_an_fp16_head_by_name():
    source = parse("g (float16[B,7,40] x) => (float16[B,7,40] a, float16[B,7,40] b) { a = Neg(x)  b = Relu(x) }")
    heads = random_yolo_head(np.random.default_rng(1), 2).astype(np.float16)
    assert_as_opencv(run_as_declared(apply_step(append_nms, source, boxes="b", **LIMITS), {"x": heads}), heads, 10)
    with pytest.raises(BuildError, match='set boxes to "a" or "b"'):
        apply_step(append_nms, source, **LIMITS)


def test_says_that_it_raised_the_opset():
    assert "raised the opset from 9 to 11" in apply_reporting(append_nms, yolo(opset=9), **LIMITS)[1].changed[0]


@pytest.mark.parametrize("element", ["float", "float16"])
def test_the_efficient_plugin_gets_centres_and_sizes_without_anchors(element):
    model = apply_step(append_nms, yolo(element=element), kind="efficient_trt", **LIMITS)
    dtype = "float32" if element == "float" else element
    assert interface(model) == [("int32", ["B", 1]), (dtype, ["B", 10, 4]), (dtype, ["B", 10]), ("int32", ["B", 10])]
    trunk = deepcopy(model)
    plugin = trunk.graph.node.pop()
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in plugin.attribute}
    assert plugin.op_type == "EfficientNMS_TRT"
    assert attributes == pytest.approx(
        {"score_threshold": 0.5, "iou_threshold": 0.45, "max_output_boxes": 10, "background_class": -1}
        | {"score_activation": 0, "box_coding": 1, "class_agnostic": 1}
    )
    heads = random_yolo_head(np.random.default_rng(0), 2).astype(dtype)
    boxes, scores = values_of(trunk, {"x": heads}, plugin.input).values()
    np.testing.assert_array_equal(boxes, heads[:, :4].transpose(0, 2, 1), strict=True)
    np.testing.assert_array_equal(scores, heads[:, 4:].transpose(0, 2, 1), strict=True)


@pytest.mark.parametrize(
    ("shape", "parameters", "message"),
    [
        ("1,4,40", {}, "is no YOLO head"),
        ("1,2100,84", {}, "transpose it first"),
        ("1,2100,84", {"num_classes": 80}, "transpose it first"),
        ("1,14,40", {"num_classes": 1, "keypoints": 4}, "not 4 keypoints"),
        ("1,14,40", {"num_classes": 1, "kind": "efficient_trt"}, "onnx for extras"),
        ("1,7,40", {"frame_pixels": True}, "preprocess first"),
        ("7,40", {}, "is no YOLO head"),
        ("1,R,40", {}, "does not tell how many classes"),
        ("1,7,40", {"num_classes": 80}, "has 3 score rows"),
        ("1,7,40", {"kind": "tflite_trt"}, "onnx or efficient_trt"),
        ("1,7,40", {"background_label_id": 2}, "background_label_id = 2"),
        ("1,7,40", {"boxes": "output"}, 'did you mean "output0"'),
    ],
)
def test_refuses(shape, parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(append_nms, yolo(shape), **LIMITS, **parameters)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("told_by", ["num_classes", "metadata"])
def test_a_segmentation_keeps_its_coefficients_and_its_prototypes(told_by, per_class):
    source = parse("g (float[B,11,40] x, float[B,4,2,2] p) => (float[B,11,40] y, float[B,4,2,2] protos) "
                   "{ y = Identity(x)  protos = Neg(p) }")  # fmt: skip
    parameters = LIMITS | {"per_class": per_class, "max_detections": 50}
    if told_by == "metadata":
        onnx.helper.set_model_props(source, {"task": "segment", "names": "{0: 'a', 1: 'b', 2: 'c'}"})
    else:
        parameters["num_classes"] = 3
    rng = np.random.default_rng(0)
    heads, coefficients = random_yolo_head(rng, 2), rng.standard_normal((2, 4, 40), np.float32)
    feeds = {"x": np.concatenate([heads, coefficients], 1), "p": np.ones((2, 4, 2, 2), np.float32)}
    found = run_as_declared(apply_step(append_nms, source, **parameters), feeds)
    assert list(found) == [*OUTPUTS, "nmsed_extras", "protos"]
    assert_as_opencv(found, heads, 50, per_class)
    for image, [count] in enumerate(found["num_detections"]):
        anchors = [np.argwhere(heads[image, 4:] == score)[0, 1] for score in found["nmsed_scores"][image, :count]]
        np.testing.assert_array_equal(found["nmsed_extras"][image, :count], coefficients[image].T[anchors])
        assert not found["nmsed_extras"][image, count:].any()
    assert_close(found, by_reference(append_nms, source, feeds, **parameters))


@pytest.mark.parametrize("size", [(100, 200), ("h", "w")])
@pytest.mark.parametrize(
    ("fit", "box", "point"),
    [("stretch", [50, 37.5, 150, 62.5], [150, 25]), ("letterbox", [50, 25, 150, 75], [150, 0]),
     ("crop", [75, 37.5, 125, 62.5], [125, 25])],
)  # fmt: skip
def test_boxes_and_keypoints_can_be_in_the_frames_pixels(fit, box, point, size):
    head = np.zeros((1, 8, 20), np.float32)
    head[0, :, 3] = 20, 20, 20, 10, 0.9, 30, 10, 0.7
    pose = with_weights(parse("g (float[1,3,40,40] x) => (float[1,8,20] y) { y = Identity(head) }"), head=head)
    source, feeds = apply_step(preprocess, pose, size=size, fit=fit), {"x": np.zeros((1, 100, 200, 3), np.uint8)}
    parameters = LIMITS | {"num_classes": 1, "keypoints": 1, "frame_pixels": True, "max_detections": 2}
    found = run_as_declared(apply_step(append_nms, source, **parameters), feeds)
    np.testing.assert_allclose(found["nmsed_boxes"], [[box, [0] * 4]], atol=1e-4)
    np.testing.assert_allclose(found["nmsed_extras"], [[[*point, 0.7], [0] * 3]], atol=1e-4)
    assert_close(found, by_reference(append_nms, source, feeds, **parameters))


def test_a_head_with_an_objectness_is_refused():
    source = parse("g (float[1,3,64,64] image, float[1,85,252] x) => (float[1,85,252] y) { y = Sigmoid(x) }")
    with pytest.raises(BuildError, match="objectness"):
        apply_step(append_nms, source, **LIMITS)
