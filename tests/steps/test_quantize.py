import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.onnx_io import walk
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.quantize import quantize
from tests.models import parse, record, with_noise, with_weights
from tests.oracle import run
from tests.real_models import corpus, minilm_path
from tests.runner import apply_reporting, apply_step
from tests.steps.quantized import TIED_FEEDS, error, matrices, run_by_default, tied_decoder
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


@pytest.fixture(params=["dynamic", "onnx", "onnxruntime"])
def mode(request, tmp_path):
    np.savez(tmp_path / "data.npz", x=X[:, None])
    return {} if request.param == "dynamic" else {"calibration": str(tmp_path / "data.npz"), "backend": request.param}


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
    assert not [warning for warning in report.warnings if "1 Conv: stored in INT8" not in warning]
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


def test_a_model_with_nothing_to_quantize_is_an_error_unless_optional(mode):
    once = apply_step(quantize, network(), **mode)
    with pytest.raises(BuildError, match=r"(?s)quantize rewrote nothing.*optional = true"):
        apply_step(quantize, once, **mode)
    assert apply_step(quantize, once, optional=True, **mode) == once


def test_weights_that_are_all_inputs_are_an_error_with_its_cure():
    model = parse("g (float[1, 4, 8, 8] x, float[4, 4, 1, 1] w) => (float[1, 4, 8, 8] y) { y = Conv(x, w) }", ir=8)
    with pytest.raises(BuildError, match="fold_constants with freeze_inputs = true"):
        apply_step(quantize, with_noise(model, w=(4, 4, 1, 1)))
    assert matrices(apply_step(quantize, apply_step(fold_constants, model, freeze_inputs=True)), TensorProto.INT8)


def test_half_precision_weights_get_a_hint():
    model = parse("g (float16[1, 2] x) => (float16[1, 1] y) <float16[2, 1] w = {0, 0}> { y = MatMul(x, w) }")
    with pytest.raises(BuildError, match="put to_fp32 first"):
        apply_step(quantize, model)


def calibrated_on(folder, static=True, **arrays):
    np.savez(folder / "real.npz", **arrays)
    return {"calibration": str(folder / "real.npz")} if static else {}


def noise(*shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def scale_of(model, name):
    return next(numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == f"{name}_scale")


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("node", "x", "w", "b"),
    [
        ("Gemm<transB = 1>(x, w, b)", (2, 4), (3, 4), (3,)),
        ("Gemm<transA = 1, alpha = 0.5, beta = -2.0>(x, w, b)", (16, 5), (16, 3), (5, 1)),
        ("Gemm<beta = 0.0>(x, w, b)", (5, 16), (16, 3), ()),
        ("MatMul(x, w)", (2, 3, 4), (2, 4, 5), ()),
        ("MatMul(x, w)", (16,), (16, 5), ()),
        ("Conv<group = 2, pads = [1, 1]>(x, w, b)", (1, 4, 9), (6, 2, 3), (6,)),
        ("Conv<strides = [2, 2]>(x, w)", (2, 4, 7, 7), (3, 4, 3, 3), ()),
    ],
)
def test_each_form_of_layer_runs_in_a_default_session(tmp_path, node, x, w, b, static, per_channel):
    model = parse(f"g (float{list(x)} x) => (float[{', '.join('pqrs'[: len(x)])}] y) {{ h = {node}  y = Neg(h) }}", 18)
    record(with_noise(model, w=w, b=b), w=w)
    result = apply_step(quantize, model, per_channel=per_channel, **calibrated_on(tmp_path, static, x=noise(*x)))
    assert (len(matrices(result, TensorProto.INT8)), "w" in {t.name for t in result.graph.initializer}) == (1, False)
    assert 0 < error(result, model, {"x": noise(*x)}) < 0.03


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_a_transposed_convolution(tmp_path, per_channel, static):
    model = parse("g (float[8, 4, 6, 6] x) => (float[8, 6, 8, 8] y) { y = ConvTranspose<group = 2>(x, w) }")
    with_noise(model, w=(4, 3, 3, 3))
    result = apply_step(quantize, model, per_channel=per_channel, **calibrated_on(tmp_path, static, x=X))
    assert 0 < error(result, model, {"x": X}) < 0.03


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("node", "shape"), [("MatMul", [4, 64]), ("Conv", [1, 64, 2, 2])])
def test_sums_do_not_saturate_by_default(tmp_path, node, shape, static):
    """The largest weights times the largest activations overflow 16 bits, on an x86 without VNNI."""
    model = parse(f"g (float{shape} x) => (float{shape} y) {{ h = {node}(x, w)  y = Neg(h) }}")
    with_weights(model, w=np.ones((64, 64, 1, 1)[: len(shape)], np.float32))
    feeds = {"x": np.ones(shape, np.float32)}
    options = calibrated_on(tmp_path, static, **feeds)
    assert error(apply_step(quantize, model, **options), model, feeds) < 0.01
    (full,) = matrices(apply_step(quantize, model, reduce_range=False, **options), TensorProto.INT8)
    assert numpy_helper.to_array(full).max() == 127


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_tied_embedding_is_stored_once(per_channel):
    model = tied_decoder()
    result = apply_step(quantize, model, per_channel=per_channel)
    assert result.ByteSize() < 0.34 * model.ByteSize()
    for feeds in TIED_FEEDS:
        assert 0 < error(result, model, feeds) < 0.03


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "head", ["MatMul(h, t)", "Gemm<transB = 1>(h, w)", "MatMul(h, w)", 'Einsum<equation = "ab,cb->ac">(h, w)']
)
def test_no_reader_of_a_table_keeps_a_float_copy(tmp_path, head, static, per_channel):
    transpose = "t = Transpose(w)" * ("t)" in head)
    model = parse(f"g (int64[3] i) => (float[3, 96] y) {{ e = Gather(w, i)  h = Tanh(e)  {transpose}  y = {head} }}")
    feeds = {"i": np.int64([4, 0, -1])}
    options = calibrated_on(tmp_path, static, **feeds)
    result = apply_step(quantize, with_noise(model, w=(96, 96)), per_channel=per_channel, **options)
    assert result.ByteSize() < 0.34 * model.ByteSize()
    assert 0 < error(result, model, feeds) < 0.04


def test_keeping_one_reader_of_a_tied_table_keeps_it_for_all():
    with pytest.raises(BuildError, match="2 Gather, 2 MatMul: keep_nodes"):
        apply_step(quantize, tied_decoder(), keep_nodes=["a"])


@pytest.mark.slow
def test_a_relu_near_zero_stays_close(zoo):
    model = parse("g (float[1, 4, 8, 8] x) => (float[1, 4, 8, 8] y) { c = Conv(x, w, b)  y = Relu(c) }", ir=8)
    zoo.save("m.onnx", with_noise(model, w=(4, 4, 1, 1), b=(4,)))
    np.savez(zoo.root / "noise.npz", x=noise(16, 4, 8, 8))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        verify = { inputs = "noise.npz" }
        targets.onnxruntime.steps = [{ use = "quantize", calibration = "noise.npz" }]
    """)
    zoo.doit()
    assert zoo.json("dist/m/onnxruntime/checks.json")["equivalence"]["verdict"] == "close"


def test_a_kept_convolution_between_quantized_ones_is_not_rounded_by_the_optimizer(tmp_path):
    model = parse("""g (float[8, 4, 6, 6] x) => (float[8, 4, 6, 6] y) {
        a = Conv(x, one)  p = MaxPool<kernel_shape = [1, 1]>(a)  b = Conv(p, w)  y = Conv(b, one) }""")
    weight = np.diag(np.float32([1000, 1, 1, 1]))[..., None, None]  # rounding leaves only the first channel
    with_weights(model, one=np.eye(4, dtype=np.float32)[..., None, None], w=weight)
    feeds = {"x": X * np.float32([0, 1, 1, 1])[:, None, None]}
    result = apply_step(quantize, model, keep_nodes=["b"], **calibrated_on(tmp_path, **feeds))
    assert error(result, model, feeds) < 0.03


def test_a_channel_with_tiny_weights_keeps_its_bias(tmp_path):
    model = parse("g (float[8, 4, 6, 6] x) => (float[8, 3, 6, 6] y) { c = Conv(x, w, b)  y = Neg(c) }")
    weight = noise(3, 4, 1, 1) * np.float32([1, 1e-12, 0])[:, None, None, None]
    with_weights(model, w=weight, b=np.float32([1, 3, -2]))
    assert error(apply_step(quantize, model, per_channel=True, **calibrated_on(tmp_path, x=X)), model, {"x": X}) < 0.03


def test_the_methods_differ_in_what_they_make_of_an_outlier(tmp_path):
    model = with_noise(parse("g (float[256, 32] x) => (float[256, 4] y) { y = MatMul(x, w) }"), w=(32, 4))
    samples = noise(8, 256, 32)
    samples[3, 0, 0] = 60
    options = calibrated_on(tmp_path, x=samples)
    results = {
        name: apply_step(quantize, model, method=name, **options) for name in ("minmax", "percentile", "entropy", "mse")
    }
    ranges = {name: 127 * scale_of(result, "x") for name, result in results.items()}
    assert ranges["minmax"] == pytest.approx(60)
    assert ranges["percentile"] == pytest.approx(np.quantile(np.abs(samples), 0.9999), rel=0.02)
    assert 3 < ranges["entropy"] < 8
    assert ranges["percentile"] < ranges["mse"] < ranges["minmax"]
    errors = {name: error(result, model, {"x": samples[0]}) for name, result in results.items()}
    assert max(errors["percentile"], errors["entropy"]) < errors["minmax"] / 4


def test_entropy_does_not_cut_into_evenly_spread_pixels(tmp_path):
    model = with_noise(parse("g (float[256, 32] x) => (float[256, 4] y) { y = MatMul(x, w) }"), w=(32, 4))
    options = calibrated_on(tmp_path, x=np.random.default_rng(0).integers(0, 17, (256, 32)))
    assert 127 * scale_of(apply_step(quantize, model, method="entropy", **options), "x") > 15.5


@pytest.mark.parametrize("static", [False, True])
def test_by_default_one_large_channel_does_not_starve_the_others(tmp_path, static):
    model = parse("g (float[2, 32] x) => (float[2, 7] y) { all = MatMul(x, w)  y = Gather <axis = 1> (all, small) }")
    with_weights(model, w=noise(32, 8) * np.float32([300, *[1] * 7]), small=np.arange(1, 8))
    feed = {"x": noise(2, 32)}
    options = calibrated_on(tmp_path, static, **feed)
    assert error(apply_step(quantize, model, **options), model, feed) < 0.05
    assert error(apply_step(quantize, model, per_channel=False, **options), model, feed) > 0.5


def test_a_method_needs_calibration():
    with pytest.raises(BuildError, match="give calibration"):
        apply_step(quantize, network(), method="entropy")


def test_the_last_bits_of_the_activations_do_not_reach_the_artifact(tmp_path):
    first = apply_step(quantize, network(), **calibrated_on(tmp_path, x=X))
    assert apply_step(quantize, network(), **calibrated_on(tmp_path, x=X * np.float32(1 + 1e-6))) == first


def test_activations_that_have_no_range(tmp_path):
    model = with_noise(parse("g (float[2, 8] x) => (float[2, 4] y) { l = Log(x)  y = MatMul(l, w) }"), w=(8, 4))
    with pytest.raises(BuildError, match='"l" holds NaN or infinity'):
        apply_step(quantize, model, **calibrated_on(tmp_path, x=noise(2, 8)))
    with pytest.raises(BuildError, match='the range of "l" is unknown'):
        apply_step(quantize, model, method="entropy", **calibrated_on(tmp_path, x=np.ones((2, 8))))


def test_memory_does_not_grow_with_the_calibration_set(tmp_path):
    model = parse("g (float[1, 3, 128, 128] x) => (float[1, 2, 128, 128] y) { c = Conv(x, w)  y = Neg(c) }")
    with_noise(model, w=(2, 3, 1, 1))
    for number in range(40):
        Image.new("RGB", (8, 8), (number, 9, 200)).save(tmp_path / f"{number}.png")
    photos = ImageFolder("photos", str(tmp_path))
    apply_step(quantize, model, calibration=photos)  # imports what reads images
    tracemalloc.start()
    try:
        apply_step(quantize, model, calibration=photos, method="percentile")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15 * 3 * 128 * 128 * 4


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
    with pytest.raises(BuildError, match=r"(?s)calibration fails.*runs on the calibration samples"):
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
@given(wired_graphs(), st.booleans(), st.booleans(), st.sampled_from([None, "onnxruntime", "openvino"]))
def test_random_graphs_stay_close(wired, static, per_channel, backend):
    graph = wired.model.graph
    graph.node.insert(0, helper.make_node("MatMul", ["raw", "weight"], ["x"]))
    graph.input[0].name, feeds = "raw", {"raw": wired.feeds.pop("x") / 8, **wired.feeds}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), **feeds)
        mode = {"calibration": f"{folder}/data.npz"} if static else {}
        try:
            result = apply_step(quantize, wired.model, per_channel=per_channel, backend=backend, **mode)
        except BuildError as refusal:
            assume("all is 0 there" not in refusal.what)  # such as a tensor minus itself
            raise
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


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnx", "onnxruntime"])
def test_a_calibrated_ssd_finds_the_same_things_in_photos(tmp_path, backend):
    cases, name = np.load(corpus("models/ssd-postprocess-cases.npz")), "normalized_input_image_tensor"
    np.savez(tmp_path / "photos.npz", **{name: cases["input"]})
    source = corpus("models/ssd-mobilenet-v1.onnx")
    result = apply_step(quantize, source, calibration=str(tmp_path / "photos.npz"), backend=backend)
    assert result.ByteSize() < 0.3 * source.stat().st_size
    onnx.checker.check_model(result, full_check=True)
    for photo, classes, scores in zip(cases["input"], cases["regular_classes"], cases["regular_scores"], strict=True):
        _, found, confidence, _ = run(result, {name: photo[None]}).values()
        assert (found[0, 0], confidence[0, 0]) == (classes[0], pytest.approx(scores[0], abs=0.1))


def face_crops(count):
    """Seeded crops around the faces in two photos, as ultraface takes them."""
    rng, crops = np.random.default_rng(0), []
    for number in range(count):
        name, x, y = (("astronaut", 0.44, 0.23), ("camera", 0.45, 0.3))[number % 4 == 3]
        with Image.open(corpus(f"photos/{name}.jpg")) as photo:
            width = rng.uniform(0.45, 1) * photo.width
            left = np.clip(x * photo.width - rng.uniform(0.3, 0.7) * width, 0, photo.width - width)
            top = np.clip(y * photo.height - rng.uniform(0.25, 0.45) * width, 0, photo.height - 0.75 * width)
            crop = photo.convert("RGB").resize((320, 240), box=(left, top, left + width, top + 0.75 * width))
        crops.append((np.asarray(crop, np.float32).transpose(2, 0, 1) - 127) / 128)
    return np.stack(crops)


@pytest.mark.slow
@pytest.mark.parametrize("per_channel", [False, True])
def test_ultraface_keeps_its_faces_in_a_default_session(tmp_path, per_channel):
    source, crops = corpus("models/ultraface-rfb-320.onnx"), face_crops(40)
    options = calibrated_on(tmp_path, input=crops[:16])
    with pytest.raises(BuildError, match="freeze_inputs"):
        apply_step(quantize, source, **options)
    frozen = apply_step(fold_constants, source, freeze_inputs=True)
    result, found = apply_step(quantize, frozen, per_channel=per_channel, **options), []
    for crop in crops[16:]:
        expected, actual = (run_by_default(model, {"input": crop[None]}) for model in (frozen, result))
        if expected["scores"][0, best := expected["scores"][0, :, 1].argmax(), 1] > 0.7:
            near = np.abs(actual["boxes"][0] - expected["boxes"][0, best]).max(1) < 0.04
            found.append((actual["scores"][0, near, 1] > 0.7).any())
    assert len(found) >= 16
    assert np.mean(found) >= 0.9
