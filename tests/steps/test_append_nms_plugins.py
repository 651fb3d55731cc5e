from copy import deepcopy

import numpy as np
import onnx
import pytest

from pipeline.steps.append_nms import append_nms
from tests.oracle import values_of
from tests.real_models import corpus
from tests.runner import apply_reporting, apply_step
from tests.steps.detectors import (
    KINDS,
    OUTPUTS,
    detector,
    interface,
    kernel_results,
    random_head,
)


def plugin_of(model):
    node = model.graph.node[-1]
    assert (node.domain, list(node.output)) == ("trt.plugins", OUTPUTS)
    assert [entry.version for entry in model.opset_import if entry.domain == "trt.plugins"] == [1]
    return node, {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def plugin_inputs(model, feeds):
    """What the plug-in node would be given."""
    trunk = deepcopy(model)
    return list(values_of(trunk, feeds, trunk.graph.node.pop().input).values())


def test_the_real_ssd_keeps_only_its_network_before_the_plugin():
    model = apply_step(append_nms, corpus("models/ssd-mobilenet-v1.onnx"), kind="tflite_trt")
    assert len(model.graph.node) == 113 + 2
    assert plugin_of(model)[1]["numClasses"] == 91
    image = {"normalized_input_image_tensor": np.zeros((1, 300, 300, 3), np.uint8)}
    assert [array.shape for array in plugin_inputs(model, image)] == [(1, 1917, 1, 4), (1, 1917, 91), (1, 1917, 4)]


def test_tflite_plugin_has_its_eleven_attributes_in_the_right_types():
    model, report = apply_reporting(append_nms, detector(), kind="tflite_trt", y_scale=8, iou_threshold=0.5)
    node, attributes = plugin_of(model)
    ints = {"maxClassesPerDetection": 1, "keepTopK": 10, "backgroundLabelId": 0, "numClasses": 3, "scoreBits": 16}
    floats = {"iouThreshold": 0.5, "scoreThreshold": 0.1, "yScale": 8, "xScale": 10, "hScale": 5, "wScale": 5}
    assert (node.op_type, report.warnings) == ("TFLiteNMS_TRT", [])
    assert attributes == pytest.approx(ints | floats)
    types = {name: type(value) for name, value in attributes.items()}
    assert types == dict.fromkeys(ints, int) | dict.fromkeys(floats, float)


@pytest.mark.parametrize("batch", ["3", "B", "?"])
@pytest.mark.parametrize("anchor_axes", [(12, 4), (1, 12, 4), (3, 12, 4)])
def test_tflite_plugin_gets_anchors_for_each_image(batch, anchor_axes):
    source = detector(f"{batch}, 12, 4", f"{batch}, 12, 3", str(anchor_axes)[1:-1], opset=9)
    feeds = random_head(np.random.default_rng(0), 3, 12, 3)
    expected = np.broadcast_to(feeds["anchors"], (3, 12, 4))
    feeds["anchors"] = np.broadcast_to(feeds["anchors"], anchor_axes).copy()
    anchors = plugin_inputs(apply_step(append_nms, source, kind="tflite_trt"), feeds)[2]
    np.testing.assert_array_equal(anchors, expected, strict=True)


@pytest.mark.parametrize("per_class", [False, True])
def test_efficient_plugin_gets_encodings_that_decode_to_the_kernels_boxes(per_class):
    parameters = {"y_scale": 2, "x_scale": 3, "h_scale": 4, "w_scale": 6, "per_class": per_class}
    model = apply_step(append_nms, detector(boxes="1, 12, 1, 4"), kind="efficient_trt", **parameters)
    node, attributes = plugin_of(model)
    assert node.op_type == "EfficientNMS_TRT"
    assert [type(attributes.pop(name)) for name in ("score_threshold", "iou_threshold")] == [float, float]
    assert attributes == {
        "max_output_boxes": 10,
        "background_class": 0,
        "score_activation": 0,
        "box_coding": 1,
        "class_agnostic": int(not per_class),
    }

    feeds = random_head(np.random.default_rng(0), 1, 12, 3)
    encodings, scores, anchors = plugin_inputs(model, feeds | {"concat": feeds["concat"][:, :, None]})
    best = scores[0, :, 1:].max(axis=1).argmax()
    encoding, anchor = encodings[0, best], anchors[0, best]
    centre, size = encoding[:2] * anchor[2:] + anchor[:2], np.exp(encoding[2:]) * anchor[2:]
    expected = kernel_results(feeds, **parameters)["nmsed_boxes"][0, 0]
    np.testing.assert_allclose([*(centre - size / 2), *(centre + size / 2)], expected, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_plugins_work_in_fp16_where_the_network_does(kind):
    source = detector(element="float16")
    source.graph.input[2].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    model = apply_step(append_nms, source, kind=kind)
    feeds = random_head(np.random.default_rng(0), 1, 12, 3)
    feeds |= {name: np.float16(feeds[name]) for name in ("concat", "convert_scores")}
    assert {array.dtype.name for array in plugin_inputs(model, feeds)} == {"float16"}
    assert interface(model)[1] == ("float16", [1, 10, 4])
