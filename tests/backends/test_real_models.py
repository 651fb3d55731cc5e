"""Real exports on their way to real runtimes, through doit."""

import numpy as np
import pytest

from tests.real_models import corpus
from tests.zoo import Zoo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    zoo = Zoo(tmp_path_factory.mktemp("zoo"))
    zoo.manifest(f"""
        [models.rcnn]
        source.path = "{corpus("models/faster-rcnn-uint8.onnx")}"
        targets.raw = {{ backend = "tensorrt" }}
        targets.tensorrt = {{ steps = ["remove_uint8_casts"], options.opt_shapes.image = [3, 96, 128] }}

        [models.depth]
        source.path = "{corpus("models/yolo-depth.onnx")}"
        targets.raw = {{ backend = "ax637" }}
        targets.ax637 = {{ steps = ["fold_log_exp"] }}

        [models.jasper]
        source.path = "{corpus("models/jasper-fp16.onnx")}"
        steps = ["to_fp32"]
        targets = {{ opencv = {{}}, openvino = {{}}, onnxruntime = {{}}, ax637 = {{}} }}

        [models.ssd]
        source.path = "{corpus("models/ssd-mobilenet-v1.onnx")}"
        targets.tensorrt.steps = [{{ use = "append_nms", kind = "efficient_trt" }}]
    """)
    return zoo, zoo.fails("--continue")


def test_only_the_uncured_targets_fail(built):
    zoo, run = built
    assert sorted(run.with_status("failed")) == ["check:depth:raw", "check:jasper:ax637", "check:rcnn:raw"]
    assert not list(zoo.root.glob("dist/*/raw"))


@pytest.mark.parametrize(
    ("task", "culprit", "cure"),
    [
        ("check:rcnn:raw", 'Cast "/model/roi_heads/Cast_1"', "remove_uint8_casts"),
        ("check:depth:raw", 'Log "/model.23/Log"', "fold_log_exp"),
        ("check:jasper:ax637", 'input "input__0" [batch, 64, time]', "set_input_shapes"),
    ],
)
def test_a_refusal_names_the_culprit_and_its_cure(built, task, culprit, cure):
    assert f"{culprit} cure: {cure}" in built[1].tasks[task]["reason"]


def test_the_cured_detector_is_parsed_and_built_up_to_what_rtx_lacks(built):
    checks = built[0].json("dist/rcnn/tensorrt/checks.json")
    backend = checks["backend"]
    assert (checks["equivalence"]["verdict"], backend["verdict"]) == ("identical", "parsed")
    assert 1000 < backend["nodes_built"] < backend["nodes_parsed"] < backend["nodes"]
    assert any("cannot build NonZero" in note and "checked up to" in note for note in backend["notes"])


def test_the_cured_depth_model_claims_no_more_than_rules(built):
    checks = built[0].json("dist/depth/ax637/checks.json")
    assert (checks["equivalence"]["verdict"], checks["backend"]["verdict"]) == ("close", "rules-only")
    assert "there is no calibration set" in built[1].output


def test_a_plug_in_passes_the_rules_and_is_said_not_to_have_run(built):
    checks = built[0].json("dist/ssd/tensorrt/checks.json")
    assert (checks["equivalence"]["verdict"], checks["backend"]["verdict"]) == ("identical", "parsed")
    assert any("EfficientNMS_TRT" in note and "was not run" in note for note in checks["equivalence"]["notes"])


@pytest.mark.parametrize("backend", ["opencv", "openvino", "onnxruntime"])
def test_widened_jasper_runs_within_tolerance(built, backend):
    record = built[0].json(f"dist/jasper/{backend}/checks.json")["backend"]
    [row] = record["outputs"]
    assert record["verdict"] == "ran"
    assert record["runtime"].lower().startswith(backend)
    assert 0 < row["max_abs_error"] < 0.02 < row["tolerance"]


@pytest.mark.parametrize("backend", ["opencv", "openvino", "onnxruntime"])
def test_the_deploy_hint_gives_the_results_of_pytorch(built, backend, monkeypatch):
    reference = np.load(corpus("models/reference-outputs.npz"))
    monkeypatch.chdir(built[0].root / "dist/jasper" / backend)
    scope = {"inputs": {"input__0": reference["jasper_input"].astype(np.float32)}}
    exec(built[0].json(f"dist/jasper/{backend}/artifact.json")["deploy"], scope)
    np.testing.assert_allclose(scope["outputs"][0], reference["jasper_output"], atol=1e-4)
