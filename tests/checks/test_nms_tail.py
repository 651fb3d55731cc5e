"""The tail that append_nms writes is checked against a NumPy reference, and that against TFLite's own results."""

from copy import deepcopy

import numpy as np
import pytest

from pipeline.steps.append_nms import append_nms
from pipeline.steps.append_nms.reference import detect
from pipeline.steps.rename import rename
from pipeline.steps.set_outputs import set_outputs
from tests.checks.chains import HARMLESS, check, edit, failure
from tests.real_models import corpus, real
from tests.runner import apply_step
from tests.steps.detectors import RECORDED_CASES, detector, recorded_parameters


def miswritten(**wrong):
    """Writes the tail for other settings than those that it reports."""

    def write(model):
        honest = append_nms(deepcopy(model))
        append_nms(model, **wrong)
        return honest

    return edit(write)


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_the_reference_gives_the_results_of_tflite(case):
    cases = np.load(corpus("models/ssd-postprocess-cases.npz"))
    options = recorded_parameters(cases, case) | {"background_label_id": 0}
    found = detect(cases["box_encodings"], cases["class_scores"], cases["anchors"], options).outputs
    assert found["num_detections"].ravel().tolist() == cases[f"{case}_count"].ravel().tolist()
    for part in ("boxes", "scores", "classes"):
        ours = found[f"nmsed_{part}"]
        np.testing.assert_allclose(ours, cases[f"{case}_{part}"].reshape(ours.shape), atol=1e-6)


@pytest.mark.parametrize(
    "wrong",
    [
        {"iou_threshold": 0.95},
        {"score_threshold": 0.5},
        {"h_scale": 5.1},
        {"background_label_id": -1},
        {"per_class": True},
    ],
    ids=str,
)
def test_a_wrong_tail_is_stopped(tmp_path, wrong):
    error = failure(tmp_path, real("ssd"), HARMLESS, miswritten(**wrong), HARMLESS)
    assert error.what.startswith("step 2 (planted) disagrees with its reference")


def test_a_sound_tail_is_followed_through_later_steps(tmp_path):
    record = check(tmp_path, real("ssd"), append_nms, (rename, {"names": {"nmsed_boxes": "found"}}))
    assert record["verdict"] in ("identical", "close")
    assert {"found", "num_detections", "nmsed_scores", "nmsed_classes"} == {row["name"] for row in record["outputs"]}
    assert "agrees with its reference, on invented tensors too" in record["notes"][0]


@pytest.mark.parametrize(("kind", "node"), [("tflite_trt", "TFLiteNMS_TRT"), ("efficient_trt", "EfficientNMS_TRT")])
def test_a_plug_in_is_said_not_to_have_run(tmp_path, kind, node):
    record = check(tmp_path, real("ssd"), (append_nms, {"kind": kind, "max_detections": 4}), HARMLESS)
    [note] = record["notes"]
    assert record["verdict"] == "identical"
    assert node in note and "was not run" in note
    assert {"concat", "convert_scores"} <= {row["name"] for row in record["outputs"]}


def test_a_tensor_from_inside_the_tail_is_unverified(tmp_path):
    inner = next(node.output[0] for node in apply_step(append_nms, real("ssd")).graph.node if node.op_type == "Exp")
    record = check(tmp_path, real("ssd"), append_nms, (set_outputs, {"outputs": (inner,), "keep": True}))
    assert record["verdict"] == "unverified"
    assert "inside what step 1 (append_nms) wrote" in record["reason"]


WRAPPER = """
    import onnx
    from pipeline import Report, step
    from pipeline.steps.append_nms import append_nms

    @step
    def my_nms(model: onnx.ModelProto, *, spoil: bool = False):
        report = append_nms(model, max_detections=4)
        next(node for node in model.graph.node if node.op_type == "Exp").op_type = "Abs" if spoil else "Exp"
        return %s
"""


@pytest.mark.parametrize("returned", ["report", "Report(effects=report.effects)"])
@pytest.mark.slow
def test_a_plug_in_that_wraps_the_step_keeps_its_check(zoo, returned):
    zoo.save("m.onnx", detector())
    zoo.write("steps.py", WRAPPER % returned)
    zoo.manifest("""
        zoo = { plugins = ["steps.py"], require_verified = true }
        models.m.source.path = "m.onnx"
        models.m.targets.onnx.steps = [{ use = "my_nms", spoil = false }]
    """)
    zoo.doit()
    assert "agrees with its reference" in zoo.json("dist/m/onnx/checks.json")["equivalence"]["notes"][0]
    zoo.edit("models.toml", "false", "true")
    assert "step 1 (my_nms) disagrees with its reference" in zoo.fails().output
