"""The backends that really run the model: onnxruntime, OpenCV and OpenVINO."""

import numpy as np
import onnx
import pytest

from pipeline.checks.tolerance import FP16, UserTolerance
from pipeline.errors import BuildError
from pipeline.steps.set_input_shapes import set_input_shapes
from tests.backends.shipping import broken, loaded, review, target_model, trial_of, with_input, written
from tests.checks.chains import change_weight
from tests.models import dense_model, parse
from tests.oracle import run
from tests.real_models import EXPORTS, real
from tests.runner import apply_step

RUNNING = ["onnxruntime", "opencv", "openvino"]
FEED = {"x": np.random.default_rng(0).standard_normal((2, 32), np.float32)}


def off_by_two_percent():
    model = dense_model()
    change_weight(model, "w", lambda values: values * 1.02)
    return model


@pytest.mark.parametrize("backend", RUNNING)
@pytest.mark.parametrize("name", ["x", 'a "b": c', "it's <&> é", "a,b"])
def test_a_model_runs_whatever_its_input_is_called(tmp_path, backend, name):
    model = with_input(name)
    result = loaded(target_model(tmp_path, model, backend), trial_of(model, {name: np.float32([[-1, 0, 1, 2]])}))
    assert (result["verdict"], result["max_abs_error"]) == ("ran", 0)


@pytest.mark.parametrize("backend", RUNNING)
def test_other_results_fail_and_allow_does_not_accept_them(tmp_path, backend):
    with pytest.raises(BuildError, match=r'computes other results .*"y" differs by'):
        loaded(target_model(tmp_path, off_by_two_percent(), backend, ["load"]), trial_of(dense_model(), FEED))


def test_a_runtime_does_not_inherit_the_tolerance_of_a_widening_step(tmp_path):
    model = dense_model()
    change_weight(model, "w", lambda values: values * 1.005)
    trial = trial_of(dense_model(), FEED, steps=FP16)
    with pytest.raises(BuildError, match="another runtime's rounding"):
        loaded(target_model(tmp_path, model, "opencv"), trial)


def test_the_users_tolerance_holds_for_the_runtime_too(tmp_path):
    trial = trial_of(dense_model(), FEED, override=UserTolerance(rtol=0.03, atol=1e-4))
    assert loaded(target_model(tmp_path, off_by_two_percent(), "opencv"), trial)["max_abs_error"] > 0.1


@pytest.mark.parametrize(
    ("backend", "verdict"), [("onnxruntime", "built"), ("opencv", "parsed"), ("openvino", "built")]
)
def test_without_inputs_the_verdict_is_not_ran(tmp_path, backend, verdict):
    result = loaded(target_model(tmp_path, dense_model(), backend))
    assert result["verdict"] == verdict
    assert "it was not run" in result["notes"][0]


@pytest.mark.parametrize("backend", ["onnxruntime", "opencv"])
def test_an_allowed_operator_that_the_runtime_lacks_leaves_rules_only(tmp_path, backend):
    model = parse("g (float[2] x) => (float[2] y) { y = mine.Odd(x) }", domains=["mine"])
    with pytest.raises(BuildError, match="cannot load the model"):
        loaded(target_model(tmp_path, model, backend))
    assert loaded(target_model(tmp_path, model, backend, ["mine.Odd"]))["verdict"] == "rules-only"


@pytest.mark.parametrize("external_data", [None, True])
def test_the_optimized_graph_is_portable_and_stands_alone(tmp_path, external_data):
    model = dense_model()
    model.graph.node[0].input[1] = "same"
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["w"], ["same"]))
    folder = written(target_model(tmp_path, model, "onnxruntime", external_data=external_data, optimize=True))
    for path in folder.glob("model.onnx*"):
        path.unlink()
    optimized = onnx.load(folder / "model.optimized.onnx")
    assert [(node.domain, node.op_type) for node in optimized.graph.node] == [("", "MatMul"), ("", "Relu")]
    np.testing.assert_allclose(run(optimized, FEED)["y"], run(model, FEED)["y"], atol=1e-5)


@pytest.mark.parametrize(("fp16", "dtype"), [(False, np.float32), (True, np.float16)])
def test_openvino_keeps_fp32_unless_asked(tmp_path, fp16, dtype):
    model = dense_model()
    shipped = target_model(tmp_path, model, "openvino", fp16=fp16)
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0])
    assert (written(shipped) / "model.bin").read_bytes() == weight.astype(dtype).tobytes()
    assert (loaded(shipped, trial_of(model, FEED))["max_abs_error"] > 1e-4) == fp16


def test_opencv_needs_a_single_file():
    assert broken(dense_model(), "opencv", external_data=True) == [("single-file", "", [])]


@pytest.mark.parametrize(
    ("equation", "shape", "refused"),
    [
        ("ii", "3,3", True),
        ("k k -> k", "3,3", True),
        ("...ii->...i", "3,3", True),
        ("...ii->...i", "2,3,3", False),
        ("bii->b", "2,3,3", False),
        ("ij->i", "3,3", False),
    ],
)
def test_opencv_refuses_the_einsum_that_damages_its_heap(equation, shape, refused):
    model = parse(f'g (float[{shape}] x) => (float[] y) {{ [sum] y = Einsum<equation = "{equation}">(x) }}')
    found = review(model, "opencv")
    assert [(each.rule, each.nodes) for each in found.broken] == [("runtime-fault", ('Einsum "sum"',))] * refused


def test_opencv_warns_of_what_only_version_5_has():
    model = parse("g (float[2] x) => (int64[1, ?] y) { y = NonZero(x) }")
    assert review(model, "opencv").warnings == ["the model needs OpenCV 5, since 4.x has no NonZero"]


@pytest.mark.parametrize(
    ("graph", "steps"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", []),
        ("(bfloat16[2] x) => (bfloat16[2] y) { y = Relu(x) }", ["to_fp32"]),
    ],
)
def test_opencv_refuses_the_types_that_it_lacks(graph, steps):
    assert broken(parse(f"g {graph}"), "opencv") == [("type", "", steps)]


def test_a_file_that_only_the_optimizer_refuses_is_told_apart(tmp_path):
    feed = EXPORTS["silero-vad"]
    shapes = {name: list(feed[name].shape) for name in ("input", "state")}
    model = apply_step(set_input_shapes, real("silero-vad"), shapes=shapes)
    with pytest.raises(BuildError) as refusal:
        loaded(target_model(tmp_path, model, "onnxruntime"), trial_of(model, feed))
    assert "the same file runs with onnxruntime's graph optimizer off" in refusal.value.details
