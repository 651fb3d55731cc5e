"""The cases of cures.toml. The build's error, `zoomake check` and `zoomake add` must each arrive at a cure."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.util.toml_text import toml_value
from tests.cli.commands import reported
from tests.models import parse
from tests.oracle import run

CASES = {case["name"]: case for case in tomllib.loads(Path(__file__).with_name("cures.toml").read_text())["case"]}
REFUSED = [name for name, case in CASES.items() if case["backend"] != "onnx" and "quantize" not in case["steps"]]
VERDICTS = {"tensorrt": ("built", "parsed"), "opencv": ("ran",), "onnxruntime": ("ran",), "ax650": ("rules-only",)}
NEEDS = {"tensorrt": "tensorrt_rtx_bindings", "opencv": "cv2"}


def save(zoo, name):
    case = CASES[name]
    pytest.importorskip(NEEDS.get(case["backend"], "onnx"))
    zoo.save("m.onnx", source := parse(case["graph"], case["opset"], case["ir"]))
    return case, source


def declare(zoo, backend, steps):
    zoo.manifest(f'models.m = {{ source.path = "m.onnx", targets.{backend}.steps = {toml_value(steps)} }}')


def names(steps):
    return [step if isinstance(step, str) else step["use"] for step in steps]


def expected(case, source, feed):
    """By onnx.reference, on a copy that it can run."""
    model = onnx.ModelProto.FromString(source.SerializeToString())
    if case["name"] == "unsorted_nodes":
        model.graph.node.reverse()
    if case["name"] == "batchnorm_spatial0":
        s, b, m, v = (onnx.numpy_helper.to_array(each).reshape(2, 1, 1) for each in model.graph.initializer)
        return (feed["x"] - m) / np.sqrt(v + 1e-5) * s + b
    if case["name"] == "qdq_int32_bias":
        model.opset_import[0].version = 19
    with np.errstate(invalid="ignore"):
        return ReferenceEvaluator(model).run(None, feed)[0]


def feed_for(case, model):
    values = case.get("inputs") or {"s": [[[1, 2, 3, 4], [-np.inf] * 4]]}
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    return {name: np.array(value, onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, value in values.items()}


@pytest.mark.parametrize("name", [name for name in CASES if name != "quantize_tied_weights"])
@pytest.mark.slow
def test_the_cure_ships_a_model_with_the_same_results(zoo, name):
    case, source = save(zoo, name)
    declare(zoo, case["backend"], case["steps"])
    zoo.doit()
    folder = f"dist/m/{case['backend']}"
    onnx.checker.check_model(artifact := zoo.model(f"{folder}/model.onnx"), full_check=True)
    want = expected(case, source, feed_for(case, source))
    np.testing.assert_allclose(run(artifact, feed_for(case, artifact))["y"], want, atol=1e-5)
    checks = zoo.json(f"{folder}/checks.json")
    verdicts = checks["equivalence"]["verdict"], checks["backend"]["verdict"]
    if name in ("double_conv", "batchnorm_spatial0"):  # onnxruntime cannot run these sources
        assert verdicts[0] == "unverified"
    else:
        assert verdicts[0] in ("identical", "close") and verdicts[1] in VERDICTS.get(case["backend"], ["rules-only"])
    assert name != "ir_too_new" or artifact.ir_version == 8


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.slow
def test_the_build_check_and_add_all_find_the_cure(zoo, name):
    case, _ = save(zoo, name)
    backend, first = case["backend"], names(case["steps"])[0]
    declare(zoo, backend, [])
    advice = re.search(r"fix: add (.*?) to the target's steps", zoo.fails().output)
    steps = tomllib.loads(f"steps = [{advice[1]}]")["steps"]
    assert first in names(steps)

    told = zoo.zoomake("check", "m.onnx", "--backend", backend, "--json", check=False)
    assert told.returncode == 1 and json.loads(told.stdout)["steps"] == steps

    zoo.manifest("")
    assert reported(zoo, "add", "m.onnx", "--backend", backend)["targets"][backend] == {"steps": steps, "passes": True}
    zoo.doit()


def test_an_opset_that_lacks_a_node_is_reached_by_lowering_it(zoo):
    case, _ = save(zoo, "layernorm_to_opset16")
    declare(zoo, "onnx", case["steps"][1:])
    assert f"fix: put {toml_value(case['steps'][0])} before this step" in zoo.fails().output


@pytest.mark.slow
def test_tied_weights_keep_no_float_copy(zoo):
    case, source = save(zoo, "quantize_tied_weights")
    table = np.random.default_rng(0).standard_normal((512, 64), np.float32)
    source.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    for graph in (source.graph, *(attribute.g for attribute in source.graph.node[0].attribute)):
        graph.output[0].type.tensor_type.shape.dim[2].dim_value = 512
    zoo.save("m.onnx", source)
    declare(zoo, "onnxruntime", case["steps"])
    zoo.doit()
    artifact = zoo.model("dist/m/onnxruntime/model.onnx")
    assert artifact.ByteSize() < 0.6 * source.ByteSize()
    for cached in (True, False):
        feed = {"ids": np.array([[1, 5, 7]]), "cached": np.array([cached])}
        want, got = run(source, feed)["y"], run(artifact, feed)["y"]
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


def test_what_no_step_cures_gets_no_advice_that_was_seen_to_fail(zoo):
    zoo.save("m.onnx", parse("g (float[4] x) => (float[n] y) { y = Unique(x) }"))
    declare(zoo, "ax650", [])
    output = zoo.fails().output
    assert '"lower" was tried' in output and "to the target's steps" not in output


@pytest.mark.slow
def test_add_lowers_what_crashes_opencv_only_on_some_runs(zoo):
    pytest.importorskip("cv2")
    zoo.save("m.onnx", parse('g (float[3,3] x) => (float[3] y) { y = Einsum<equation = "ii->i">(x) }'))
    zoo.manifest("")
    added = reported(zoo, "add", "m.onnx", "--backend", "opencv")["targets"]["opencv"]
    assert added == {"steps": ["lower"], "passes": True}
    zoo.doit()
    artifact, matrix = zoo.model("dist/m/opencv/model.onnx"), np.arange(9, dtype=np.float32).reshape(3, 3)
    assert "Einsum" not in {node.op_type for node in artifact.graph.node}
    np.testing.assert_array_equal(run(artifact, {"x": matrix})["y"], np.diagonal(matrix))


@pytest.mark.slow
def test_add_guesses_a_profile_for_free_axes_and_marks_it(zoo):
    pytest.importorskip("tensorrt_rtx_bindings")
    zoo.save("m.onnx", parse("g (float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }"))
    zoo.manifest("")
    zoo.zoomake("add", "m.onnx", "--backend", "tensorrt")
    assert "options.max_shapes = { x = [8, 4] }  # a guess" in (zoo.root / "models.toml").read_text()
    zoo.doit()
    assert zoo.json("dist/m/tensorrt/checks.json")["backend"]["verdict"] == "built"


def test_rules_only_runs_no_model(zoo):
    save(zoo, "duplicate_node_names")
    assert reported(zoo, "check", "m.onnx", "--backend", "onnxruntime", "--rules-only")["passed"]


@pytest.mark.slow
def test_a_branch_on_an_input_points_to_bind_inputs(zoo):
    model = parse("""g (float[n, 4] x, int64 rate) => (float[n, 4] y) <int64 usual = {16000}> {
        is_usual = Equal(rate, usual)
        y = If(is_usual) <
            then_branch = a () => (float[n, 4] p) { p = Acos(x) }, else_branch = b () => (float[n, 4] q) { q = Relu(x) }
        >
    }""")
    zoo.save("m.onnx", model)
    declare(zoo, "ax650", [])
    assert 'if you always feed "rate" the same, bind_inputs' in zoo.fails().output
    bound = {"use": "bind_inputs", "values": {"rate": 8000}}
    declare(zoo, "ax650", [bound, {"use": "set_input_shapes", "dims": {"n": 1}}, "fold_constants"])
    zoo.doit()
    assert zoo.json("dist/m/ax650/checks.json")["equivalence"]["verdict"] == "identical"


@pytest.mark.slow
@pytest.mark.parametrize(("least", "passes"), [(0.5, True), (1.5, False)])
@pytest.mark.parametrize(
    ("backend", "graph", "step"),
    [
        ("ax650", "g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }", "set_input_shapes"),
        ("onnxruntime", "g (float[n, 4] x) => (float[n, 4] y) { [same] a = Relu(x)  [same] y = Neg(a) }", "repair"),
    ],
    ids=["rule", "runtime"],
)
def test_a_cure_must_pass_the_accuracy_gate(zoo, backend, graph, step, least, passes):
    zoo.save("m.onnx", parse(graph))
    np.savez(zoo.root / "x.npz", x=np.random.default_rng(0).random((3, 4), np.float32))
    zoo.write("metric.py", "def one(results, source_results, labels):\n    return 1.0\n")
    gate = f'accuracy = {{ inputs = "x.npz", metric = "metric.py:one", min = {least} }}'
    zoo.manifest(f'models.m = {{ source.path = "m.onnx", {gate}, targets.{backend} = {{}} }}')
    told = zoo.fails().output
    assert step in told and ("the accuracy is too low" not in told) == passes
    assert passes or "which cured a copy" not in told
