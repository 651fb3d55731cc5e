"""Values that a step and its reference would both get wrong fail the check."""

import numpy as np
import onnx
import pytest

from pipeline.cli.apply import apply
from pipeline.errors import BuildError
from tests.models import parse, with_weights

POSE = "(float[1,14,64] x) => (float[1,14,64] y) { s = Sigmoid(x)  y = Mul(s, k) }"
POSE_SCALES = np.float32([320] * 4 + [1] + [320, 320, 1] * 3)[:, None]
SSD = """(float[1,12,4] concat, float[1,12,3] x, float[12,4] anchors) => (float[1,12,3] convert_scores) {
    convert_scores = Mul(x, k) }"""
SCALED = "(float[64] x) => (float[64] y) { y = Mul(x, k) }"


def applied(folder, text, k, step, parameters, **samples):
    onnx.save(with_weights(parse(f"g {text}"), k=np.float32(k)), folder / "m.onnx")
    np.savez(folder / "real.npz", **samples)
    verify = {"inputs": str(folder / "real.npz")} if samples else True
    return apply(step, folder / "m.onnx", folder / "out.onnx", parameters, verify=verify)


@pytest.mark.parametrize(
    ("text", "k", "step", "parameters", "message"),
    [
        (SCALED, 500, "set_types", {"types": {"y": "int8"}}, "becomes .* in int8"),
        (SCALED, 1e6, "set_types", {"types": {"y": "float16"}}, "becomes -?inf in float16"),
        (SCALED, 1e-12, "set_types", {"types": {"y": "float16"}}, "become 0 in float16"),
        (SCALED, 1e-3, "set_types", {"types": {"y": "int32"}}, "become 0 in int32"),
        (POSE, POSE_SCALES, "append_nms", {"head": "yolo"}, "not from 0 to 1"),
        (POSE, [[320]] * 4 + [[1]] * 10, "append_nms", {"head": "yolo", "num_classes": 9}, "as scores do"),
        (SSD, 3, "append_nms", {}, "after the Sigmoid or Softmax"),
    ],
)
def test_values_that_do_not_fit_fail_the_step(tmp_path, text, k, step, parameters, message):
    with pytest.raises(BuildError, match=message):
        applied(tmp_path, text, k, step, parameters)
    assert not (tmp_path / "out.onnx").exists()


def test_a_pose_head_passes_with_its_number_of_classes(tmp_path):
    applied(tmp_path, POSE, POSE_SCALES, "append_nms", {"head": "yolo", "num_classes": 1})
    assert onnx.load(tmp_path / "out.onnx").graph.output[4].name == "nmsed_extras"


def test_what_is_fed_counts_only_if_it_is_real(tmp_path):
    text, types = "(uint8[64] x) => (float[64] y) { f = Cast<to = 1>(x)  y = Mul(f, k) }", {"types": {"x": "float32"}}
    applied(tmp_path, text, 2, "set_types", types)
    with pytest.raises(BuildError, match=r"256.0 becomes 0 in uint8"):
        applied(tmp_path, text, 2, "set_types", types, x=np.arange(64, dtype=np.float32)[None] * 8)


@pytest.mark.parametrize("element", ["float", "float16", "uint8"])
def test_frames_that_are_shrunk_as_bytes_pass_the_check(tmp_path, element):
    text = f"({element}[1,3,24,32] x) => (float[1,3,24,32] y) {{ f = Cast<to = 1>(x)  y = Mul(f, k) }}"
    normalized = {} if element == "uint8" else {"mean": [100, 110, 120], "std": [50, 60, 70]}
    applied(tmp_path, text, 2, "preprocess", {"size": [333, 517], "backend": "onnxruntime", **normalized})
    assert onnx.load(tmp_path / "out.onnx").graph.node[0].op_type == "Resize"


def test_the_rounding_of_bytes_turns_no_later_decision(zoo):
    zoo.save("m.onnx", parse("g (float[1,3,24,32] x) => (float[1,3,24,32] y) { y = Identity(x) }"))
    zoo.manifest("""
        [models.m]
        source.path = "m.onnx"
        steps = [{ use = "preprocess", size = [333, 517] }, { use = "postprocess", kind = "argmax", axis = 1 }]
        targets.onnxruntime = {}
    """)
    zoo.doit()
    record = zoo.json("dist/m/onnxruntime/checks.json")["equivalence"]
    assert record["verdict"] == "close" and "end to end" not in str(record)
