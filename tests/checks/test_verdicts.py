"""The cases of verdicts.toml, on which a check can give the wrong verdict, built by the real doit."""

import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.util.toml_text import toml_value
from tests.models import parse
from tests.oracle import run
from tests.steps.quantized import error, matrices

CASES = {case["name"]: case for case in tomllib.loads(Path(__file__).with_name("verdicts.toml").read_text())["case"]}
ZERO_GAIN = """
    import onnx
    from pipeline import step

    @step
    def zero_gain(model: onnx.ModelProto):
        model.graph.initializer[0].float_data[0] = 0
"""


def declare(zoo, name, **changes):
    case = CASES[name] | changes
    source = parse(case["graph"], case["opset"], case["ir"])
    zoo.save("m.onnx", source)
    zoo.write("steps.py", ZERO_GAIN)
    target = {key: case[key] for key in ("backend", "steps", "verify") if key in case}
    zoo.manifest(f"""
        zoo = {{ require_verified = true, plugins = ["steps.py"] }}
        models.m = {{ source.path = "m.onnx", targets.t = {toml_value(target)} }}
    """)
    return source


def checks(zoo):
    zoo.doit()
    return zoo.json("dist/m/t/checks.json")


def reason(zoo):
    return zoo.fails().tasks["check:m:t"]["reason"]


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("batch_in_reshape", 'Reshape writing "f"'),
        ("batch_in_reshape_silent", 'Reshape writing "f"'),
        ("batch_in_reshape_fixed4", 'Reshape writing "f"'),
        ("batch_in_class_token", 'Concat writing "c"'),
    ],
)
@pytest.mark.slow
def test_a_baked_batch_fails_with_its_node_and_set_batch_cures_it(zoo, name, node):
    declare(zoo, name)
    assert re.match(rf"step 1 \(set_input_shapes\) .*{node} holds the old size.*fix: .*set_batch", reason(zoo))

    source = declare(zoo, name, steps=[{"use": "set_batch", "size": CASES[name]["steps"][0]["shapes"]["x"][0]}])
    assert checks(zoo)["equivalence"]["verdict"] in ("identical", "close")
    x = np.float32(CASES[name]["inputs"]["x"])
    singles = np.concatenate([run(source, {"x": sample[None]})["y"] for sample in x])
    np.testing.assert_allclose(run(zoo.model("dist/m/t/model.onnx"), {"x": x})["y"], singles, atol=1e-6)


@pytest.mark.parametrize("name", ["fp16_layernorm_overflow", "fp16_rms_norm"])
def test_a_spelled_out_norm_is_right_in_real_fp16(zoo, name):
    source = declare(zoo, name)
    assert checks(zoo)["equivalence"]["verdict"] == "close"
    noise = np.random.default_rng(0).uniform(300, 600, (1, 4, 8))
    feed = {"x": np.float32(CASES[name].get("inputs", {"x": noise})["x"])}
    [actual] = ReferenceEvaluator(zoo.model("dist/m/t/model.onnx")).run(None, feed)
    np.testing.assert_allclose(actual, run(source, feed)["y"], atol=0.01)


@pytest.mark.parametrize("verify", [{"values": {"noise_scale": 0}}, True])
@pytest.mark.slow
def test_a_fault_after_a_random_operator_is_found(zoo, verify):
    declare(zoo, "random_then_ruined", steps=["zero_gain"], verify=verify)
    assert reason(zoo).startswith("step 1 (zero_gain) changed the results")
    declare(zoo, "random_then_ruined", steps=[], verify=verify)
    assert checks(zoo)["equivalence"]["verdict"] == "identical"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["random_length", "nothing_compared"])
@pytest.mark.slow
def test_a_random_output_is_compared_on_the_same_draws(zoo, name, backend):
    declare(zoo, name, backend=backend)
    record = checks(zoo)
    assert (record["equivalence"]["verdict"], record["backend"]["verdict"]) == ("identical", "ran")
    assert [row["name"] for row in record["backend"]["outputs"]] == ["y"]
    assert "fixed random draws" in str(record["backend"]["notes"])
    assert not list(zoo.root.glob("build/m/.*"))


@pytest.mark.parametrize("count", [8, 64])
@pytest.mark.slow
def test_a_tiny_int8_error_near_zero_is_no_mismatch(zoo, count):
    declare(zoo, "int8_near_zero")
    np.savez(zoo.root / "noise.npz", x=np.random.default_rng(count).standard_normal((count, 1, 4, 8, 8), np.float32))
    record = checks(zoo)
    assert (record["equivalence"]["verdict"], record["backend"]["verdict"]) == ("close", "ran")


@pytest.mark.parametrize("name", ["quantize_gemm_transb", "quantize_3d_weight_per_channel"])
def test_an_unusual_weight_is_quantized_and_close(zoo, name):
    source = declare(zoo, name)
    record = checks(zoo)
    assert (record["equivalence"]["verdict"], record["backend"]["verdict"]) == ("close", "ran")
    artifact = zoo.model("dist/m/t/model.onnx")
    assert matrices(artifact, onnx.TensorProto.INT8)
    assert error(artifact, source, {"x": np.float32(CASES[name]["inputs"]["x"])}) < 0.05


def test_quantizing_nothing_fails_with_its_cure(zoo):
    declare(zoo, "int8_nothing_to_do")
    assert "fold_constants with freeze_inputs" in zoo.fails().output


@pytest.mark.slow
def test_openvino_draws_a_new_length_on_each_run(zoo):
    import openvino

    declare(zoo, "random_length", backend="openvino")
    zoo.doit()
    compiled = openvino.Core().compile_model(zoo.root / "dist/m/t/model.xml", "CPU")
    assert compiled.output().partial_shape.is_dynamic
    results = [compiled(np.ones((1, 64), np.float32))[0].tolist() for _ in range(8)]
    assert len(set(map(len, results))) > 1 and all(each == list(range(len(each))) for each in results)
