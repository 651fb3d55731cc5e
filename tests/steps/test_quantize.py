import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.onnx_io import walk
from pipeline.steps.quantize import quantize
from tests.models import parse, with_noise
from tests.oracle import run, run_as_declared
from tests.real_models import corpus, minilm_path
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.random.default_rng(1).standard_normal((8, 4, 6, 6), np.float32)
SHAPES = {"kernel": (8, 4, 3, 3), "dense": (32, 128), "bias": (32,), "head": (32, 16)}


def network(opset=17, ir=10, inputs=""):
    model = parse(
        f"""g (float[n, 4, 6, 6] x{inputs}) => (float[n, 16] y) {{ [conv] c = Conv(x, kernel)  r = Relu(c)
        f = Flatten(r)  [fc] h = Gemm<transB = 1>(f, dense, bias)  y = MatMul(h, head) }}""",
        opset,
        ir,
    )
    return with_noise(model, **SHAPES)


def matrices(model, data_type):
    return [tensor for tensor in walk.tensors(model) if tensor.data_type == data_type and len(tensor.dims) > 1]


def error(result, model, feeds):
    """The root mean square of the error, as a fraction of the results'."""
    actual, expected = run_as_declared(result, feeds), run(model, feeds)
    return max(np.linalg.norm(actual[name] - array) / max(np.linalg.norm(array), 1) for name, array in expected.items())


@pytest.fixture(params=["dynamic", "static"])
def mode(request, tmp_path):
    np.savez(tmp_path / "data.npz", x=X[:, None])
    return {"calibration": str(tmp_path / "data.npz")} if request.param == "static" else {}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("opset", [9, 11, 21])
def test_weights_become_int8_and_results_stay_close(mode, per_channel, opset):
    model = network(opset)
    model.producer_name = "exporter"
    model.metadata_props.add(key="owner", value="us")
    result = apply_step(quantize, model, per_channel=per_channel, **mode)
    assert (len(matrices(result, TensorProto.INT8)), matrices(result, TensorProto.FLOAT)) == (3, [])
    assert ("QuantizeLinear" if mode else "DynamicQuantizeLinear") in count_operators(result)
    assert any(tensor.name.endswith("scale") and tensor.dims == [16] for tensor in walk.tensors(result)) == per_channel
    assert 0 < error(result, model, {"x": X}) < 0.04
    assert walk.opset(result) == max(opset, 13 if mode else 11)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert (result.producer_name, result.metadata_props) == ("exporter", model.metadata_props)


def test_static_ranges_are_symmetric_and_cover_every_sample(tmp_path):
    samples = X[:, None].copy()
    samples[5, 0, 0, 0, 0] = -12.7
    np.savez(tmp_path / "data.npz", x=samples)
    result = apply_step(quantize, network(), calibration=str(tmp_path / "data.npz"))
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    assert values["x_scale"] == pytest.approx(0.1, rel=0.01)
    assert not any(values[node.input[2]].any() for node in result.graph.node if node.op_type == "DequantizeLinear")


@pytest.mark.parametrize(("entry", "at", "weight"), [("conv", 0, "kernel"), ("f*", 3, "dense"), ("y", 4, "head")])
def test_a_kept_node_keeps_its_operator_and_its_weight(mode, entry, at, weight):
    result, report = apply_reporting(quantize, network(), keep_nodes=[entry], **mode)
    assert [tensor.name for tensor in matrices(result, TensorProto.FLOAT)] == [weight]
    assert [node.op_type for node in result.graph.node if weight in node.input] == [network().graph.node[at].op_type]
    assert not report.warnings
    assert error(result, network(), {"x": X}) < 0.04


def test_a_misspelt_node_is_an_error():
    with pytest.raises(BuildError, match='did you mean "conv"'):
        apply_step(quantize, network(), keep_nodes=["cnov"])


def test_weights_in_constant_nodes_are_quantized(mode):
    model = network()
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
    model.graph.CopyFrom(helper.make_graph([*nodes, *model.graph.node], "g", model.graph.input, model.graph.output))
    result = apply_step(quantize, model, **mode)
    assert matrices(result, TensorProto.FLOAT) == []
    assert error(result, model, {"x": X}) < 0.04


def test_an_overridable_weight_stays_so_with_a_warning(mode):
    model = network(inputs=", float[32, 16] head")
    result, report = apply_reporting(quantize, model, **mode)
    assert "1 MatMul: their weights are also inputs" in report.warnings[0]
    assert error(result, model, {"x": X, "head": np.eye(32, 16, dtype=np.float32)}) < 0.04


def test_a_model_with_nothing_to_quantize_stays_with_a_warning(mode):
    once = apply_step(quantize, network(), **mode)
    twice, report = apply_reporting(quantize, once, **mode)
    assert (twice, report.warnings) == (once, ["quantize found no node to quantize"])


def test_half_precision_weights_get_a_hint():
    model = parse("g (float16[1, 2] x) => (float16[1, 1] y) <float16[2, 1] w = {0, 0}> { y = MatMul(x, w) }")
    assert "put to_fp32 first" in apply_reporting(quantize, model)[1].warnings[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xx": X}, 'did you mean "x"'),
        ({"x": X[..., :5]}, "has shape"),
        ({"x": X * np.nan}, "NaN or infinity"),
        ({"x": X[:0]}, "holds no data"),
    ],
)
def test_bad_calibration_data_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(BuildError, match=message):
        apply_step(quantize, network(), calibration=str(tmp_path / "data.npz"))


def test_samples_that_the_model_cannot_run_on_are_reported(tmp_path):
    model = with_noise(parse("g (float[n, k] x) => (float[n, 4] y) { y = MatMul(x, w) }"), w=(8, 4))
    np.savez(tmp_path / "data.npz", x=np.ones((2, 5)))
    with pytest.raises(BuildError, match=r"(?s)quantizer fails.*runs on the calibration samples"):
        apply_step(quantize, model, calibration=str(tmp_path / "data.npz"))


@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm(x, w)", "Gemm<transB = 1>(x, w)"])
@pytest.mark.parametrize("outer", ["MatMul(b, w)", "Neg(b)"])
def test_a_weight_that_branches_read_from_outside(node, outer):
    model = parse(f"""g (float[3, 16] x, bool flag) => (float[3, 16] y) {{
        b = If(flag) <then_branch = t () => (float[3, 16] t) {{ t = {node} }},
            else_branch = e () => (float[3, 16] e) {{ n = Neg(x)  e = MatMul(n, w) }}>  y = {outer} }}""")
    result = apply_step(quantize, with_noise(model, w=(16, 16)))
    assert "MatMul" not in count_operators(result)
    for flag in (True, False):
        assert 0 < error(result, model, {"x": X.reshape(-1, 16)[:3], "flag": np.array(flag)}) < 0.04


@settings(max_examples=40)
@given(wired_graphs(), st.booleans(), st.booleans())
def test_random_graphs_stay_close(wired, static, per_channel):
    graph = wired.model.graph
    graph.node.insert(0, helper.make_node("MatMul", ["raw", "weight"], ["x"]))
    graph.input[0].name, feeds = "raw", {"raw": wired.feeds.pop("x") / 8, **wired.feeds}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), **feeds)
        mode = {"calibration": f"{folder}/data.npz"} if static else {}
        result = apply_step(quantize, wired.model, per_channel=per_channel, **mode)
    assert (result.graph.input, result.graph.output) == (graph.input, graph.output)
    assert error(result, wired.model, feeds) < 0.15


@pytest.mark.slow
def test_minilm_shrinks_to_a_quarter_and_its_sentences_keep_their_direction():
    result = apply_step(quantize, minilm_path(), per_channel=True)
    assert result.ByteSize() < 0.26 * minilm_path().stat().st_size
    tokens = np.int64([[101, 1996, 4937, 2938, 2006, 1996, 13523, 1012, 102]])
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    actual, expected = (run(model, feeds)["last_hidden_state"][0].mean(0) for model in (result, str(minilm_path())))
    assert actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.9


def test_a_calibrated_ssd_finds_the_same_things_in_photos(tmp_path):
    cases, name = np.load(corpus("models/ssd-postprocess-cases.npz")), "normalized_input_image_tensor"
    np.savez(tmp_path / "photos.npz", **{name: cases["input"]})
    source = corpus("models/ssd-mobilenet-v1.onnx")
    result = apply_step(quantize, source, calibration=str(tmp_path / "photos.npz"), per_channel=True)
    assert result.ByteSize() < 0.3 * source.stat().st_size
    onnx.checker.check_model(result, full_check=True)
    for photo, classes, scores in zip(cases["input"], cases["regular_classes"], cases["regular_scores"], strict=True):
        _, found, confidence, _ = run(result, {name: photo[None]}).values()
        assert (found[0, 0], confidence[0, 0]) == (classes[0], pytest.approx(scores[0], abs=0.1))
