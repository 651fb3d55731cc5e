"""What a runtime is known to get wrong, or was not tried on, does not ship unless `allow` says so."""

from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest

from pipeline.backends import loading, runner
from pipeline.backends.batching import check_batching
from pipeline.errors import BuildError
from tests.backends.shipping import broken, loaded, review, target_model, trial_of, written
from tests.models import dense_model, parse


@pytest.mark.parametrize("zero_point", ["int8", "uint8"])
@pytest.mark.parametrize("version", [20, 21])
@pytest.mark.parametrize(
    ("tail", "affected"),
    [
        ("y = Transpose(d)", True),
        ("t = MaxPool<kernel_shape = [1, 1]>(d)  y = Sin(t)", True),
        ("t = Transpose(d)  p = QuantizeLinear(t, s, z)  y = DequantizeLinear(p, s, z)", False),
        ("y = Relu(d)", False),
    ],
)
def test_an_onnx_file_that_a_default_session_does_not_load_breaks_a_rule(zero_point, version, tail, affected):
    text = f"""g (float[1, 2, 5, 7] x) => (float[a, b, c, e] y) <float s = {{0.1}}, {zero_point} z = {{0}}> {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  {tail} }}"""
    model, options = parse(text, version), onnxruntime.SessionOptions()
    if affected and (zero_point, version) == ("int8", 21):
        assert broken(model, "onnx") == [("runtime-fault", "", [{"use": "set_opset", "version": 20}])]
        options.add_session_config_entry("session.qdqisint8allowed", "1")
    else:
        assert not broken(model, "onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    ("backend", "text", "rule", "steps"),
    [
        ("opencv", '(float[3,3] x) => (float[3] y) { y = Einsum<equation = "ii->i">(x) }', "runtime-fault", ["lower"]),
        ("tensorrt", "(double[3] x) => (double[3] y) { y = Neg(x) }", "type", ["to_fp32"]),
        ("tensorrt", "(float[3] x) => (float[3] y) { y = acme.Relu(x) }", "operator", []),
    ],
)
def test_a_fault_that_no_run_here_shows_breaks_a_rule(backend, text, rule, steps):
    model = parse(f"g {text}", domains=["acme"])
    assert [(each.rule, each.steps) for each in review(model, backend).broken] == [(rule, steps)]
    assert not broken(model, backend, allow=[rule])


def test_a_missing_runtime_that_could_have_run_the_model_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "call", lambda *_: "is not installed")
    with pytest.raises(BuildError, match=r'(?s)OpenCV is not installed.*allow = \["not-installed"\]'):
        loaded(target_model(tmp_path, dense_model(), "opencv"))
    allowed = target_model(tmp_path, dense_model(), "opencv", allow=["not-installed"])
    assert loaded(allowed)["verdict"] == "rules-only"
    assert loaded(target_model(tmp_path, dense_model(), "tensorrt"))["verdict"] == "rules-only"  # it never runs here


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "tail",
    [
        "a = ArgMax<axis = 1>(d)  y = Cast<to = 1>(a)",
        "g = Greater(x, m)  y = Cast<to = 1>(g)",
        "r = RandomUniformLike(x)  y = Add(d, r)",
        "y = Identity(d)",
    ],
)
def test_requests_must_not_mix_behind_a_decision_or_a_draw(tmp_path, tail, axis, rows):
    model = parse(f"g (float[n,8] x) => (float[n,k] y) {{ m = ReduceMean<axes = [{axis}]>(x)  d = Sub(x, m)  {tail} }}")
    trial = trial_of(model, {"x": np.random.default_rng(0).random((rows, 8), np.float32)}, folder=tmp_path)
    shipped = target_model(tmp_path, model, "triton")
    with pytest.raises(BuildError, match="change each other's results") if axis == 0 else nullcontext():
        check_batching(runner.open(shipped, written(shipped)), trial, 4)


def test_a_range_that_spans_the_batch_breaks_tritons_rule():
    model = parse(
        "g (float[n,8] x) => (float[n,8] y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"
    )
    assert broken(model, "triton", max_batch_size=4) == [("batch", "", [])]
    assert not broken(model, "triton")
