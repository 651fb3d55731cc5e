"""What `quantize` writes for each runtime, judged by the kernels that really run and by the results."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from pipeline.errors import BuildError
from pipeline.steps.quantize import quantize
from tests.models import parse, with_noise, with_weights
from tests.oracle import run
from tests.runner import apply_reporting, apply_step
from tests.steps.quantized import error, matrices, run_by_default

BACKENDS = ["onnx", "onnxruntime", "openvino", "tensorrt"]
SEEN, UNSEEN = np.random.default_rng(0).uniform(-1, 1, (2, 16, 3, 8, 8)).astype(np.float32)
PADS = "<pads = [1, 1, 1, 1]>"
BLOCKS = {
    "relu": "c{n} = Conv{pads}({x}, w{n}, b)  {y} = Relu(c{n})",
    "relu6": "c{n} = Conv{pads}({x}, w{n}, b)  {y} = Clip(c{n}, zero, six)",
    "normalized": "c{n} = Conv{pads}({x}, w{n})  n{n} = BatchNormalization(c{n}, v, b, b, v)  {y} = Relu(n{n})",
    "shifted": "c{n} = Conv{pads}({x}, w{n})  n{n} = Add(c{n}, shift)  {y} = Relu(n{n})",
    "residual": "c{n} = Conv{pads}({x}, w{n}, b)  s{n} = Add(c{n}, {x})  {y} = Relu(s{n})",
    "silu": "c{n} = Conv{pads}({x}, w{n}, b)  s{n} = Sigmoid(c{n})  {y} = Mul(c{n}, s{n})",
    "depthwise": "c{n} = Conv<group = 8, pads = [1, 1, 1, 1]>({x}, d{n}, b)  {y} = LeakyRelu(c{n})",
    "pooled": "{y} = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({x})",
    "split": "l{n}, r{n} = Split<axis = 1>({x})  {y} = Concat<axis = 1>(r{n}, l{n})",
    "joined": """c{n} = Conv{pads}({x}, w{n})  r{n} = Relu(c{n})  e{n} = Conv<group = 8, pads = [1, 1, 1, 1]>({x}, d{n})
        j{n} = Concat<axis = 1>(r{n}, e{n})  {y} = Conv(j{n}, narrow)""",
    "gated": """g{n} = GlobalAveragePool({x})  c{n} = Conv{pads}(g{n}, w{n})  s{n} = Sigmoid(c{n})
        {y} = Mul({x}, s{n})""",
}


def network(*blocks, head="p = GlobalAveragePool({x})  f = Flatten(p)  y = Gemm<transB = 1>(f, dense, b)", **weights):
    rng = np.random.default_rng(1)
    lines = [
        BLOCKS.get(block, block).format(n=n, x=f"t{n}", y=f"t{n + 1}", pads=PADS) for n, block in enumerate(blocks)
    ]
    text = f"s = Conv{PADS}(x, stem)  t0 = Relu(s)  {'  '.join(lines)}  {head.format(x=f't{len(blocks)}')}"
    shapes = {"stem": (8, 3, 3, 3), "dense": (8, 8), "narrow": (8, 16, 1, 1), "b": (8,), "shift": (8, 1, 1)}
    for n in range(len(blocks)):
        shapes |= {f"w{n}": (8, 8, 3, 3), f"d{n}": (8, 1, 3, 3)}
    values = {name: rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}
    values |= {"zero": 0, "six": 1.5, "v": rng.uniform(0.5, 2, 8)} | weights
    rank = "n, c" if "Gemm" in head else "n, c, h, w"
    model = parse(f"g (float[n, 3, 8, 8] x) => (float[{rank}] y) {{ {text} }}", 17)
    read = {name for node in model.graph.node for name in node.input}
    return with_weights(model, **{name: np.array(each, np.float32) for name, each in values.items() if name in read})


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "seen.npz"
    np.savez(path, x=SEEN)
    return str(path)


def kernels(model, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "run.onnx").graph.node)


@pytest.mark.parametrize("backend", ["onnxruntime", "web", "triton"])
def test_onnxruntime_stays_in_integers_from_the_input_to_the_last_layer(tmp_path, calibration, backend):
    model = network(*BLOCKS)
    result = apply_step(quantize, model, calibration=calibration, backend=backend)
    found = kernels(result, tmp_path)
    assert (found["QuantizeLinear"], found["DequantizeLinear"], found["QGemm"]) == (1, 0, 1)
    assert found["QLinearConv"] == sum(node.op_type == "Conv" for node in model.graph.node)
    assert error(result, model, {"x": UNSEEN}) < 0.05


def test_openvino_runs_each_convolution_in_integers(tmp_path, calibration):
    openvino = pytest.importorskip("openvino")
    model = network(*BLOCKS)
    result = apply_step(quantize, model, calibration=calibration, backend="openvino")
    zeros = {node.input[2] for node in result.graph.node if node.op_type == "QuantizeLinear"}
    # Signed codes are far off on a CPU without AMX, which this one may have.
    assert {tensor.data_type for tensor in result.graph.initializer if tensor.name in zeros} == {TensorProto.UINT8}
    onnx.save(result, tmp_path / "m.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    types = {each["runtimePrecision"].astype(str) for each in layers if each["layerType"].astype(str) == "Convolution"}
    assert types and types <= {"u8", "i8"}
    expected = run(model, {"x": UNSEEN})["y"]
    assert np.linalg.norm(compiled(UNSEEN)[0] - expected) < 0.05 * np.linalg.norm(expected)


def test_tensorrt_gets_symmetric_pairs_on_inputs_and_skip_connections(calibration):
    result = apply_step(quantize, network("relu", "residual"), calibration=calibration, backend="tensorrt")
    nodes, stored = result.graph.node, {tensor.name: tensor for tensor in result.graph.initializer}
    writer = {node.output[0]: node.op_type for node in nodes}
    before = {node.op_type: [writer.get(name) for name in node.input] for node in nodes}
    assert before["Add"] == ["Conv", "DequantizeLinear"]
    assert before["Conv"] == before["Gemm"] == ["DequantizeLinear", "DequantizeLinear", None]
    assert "Conv" not in {writer.get(node.input[0]) for node in nodes if node.op_type == "QuantizeLinear"}
    zeros = [stored[node.input[2]] for node in nodes if node.op_type == "DequantizeLinear"]
    assert all(zero.data_type == TensorProto.INT8 and not numpy_helper.to_array(zero).any() for zero in zeros)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(sorted(BLOCKS)), max_size=3), st.sampled_from(BACKENDS), st.booleans())
def test_random_networks_stay_close(calibration, blocks, backend, per_channel):
    model = network(*blocks)
    result = apply_step(quantize, model, calibration=calibration, backend=backend, per_channel=per_channel)
    assert matrices(result, TensorProto.FLOAT) == []
    assert error(result, model, {"x": SEEN}) < 0.05


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_small_channel_beside_a_large_one_keeps_its_precision(calibration, backend):
    sizes = np.float32([64, *[1] * 7]).reshape(8, 1, 1, 1)
    stem = np.random.default_rng(2).normal(size=(8, 3, 3, 3)) * sizes
    model = network("depthwise", head="y = Neg({x})", stem=stem, d0=np.ones((8, 1, 3, 3)) / sizes)
    plain, even = (apply_step(quantize, model, calibration=calibration, backend=name) for name in ("onnx", backend))
    assert error(even, model, {"x": SEEN}) < error(plain, model, {"x": SEEN}) / 4


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_transformers_outlying_channel_is_smoothed(tmp_path, backend):
    rng = np.random.default_rng(0)
    model = parse("g (float[64, 32] x) => (float[64, 32] y) { y = MatMul(x, w) }")
    sizes = np.float32([60, *[1] * 31])
    with_weights(model, w=rng.standard_normal((32, 32), np.float32) / sizes[:, None])
    feed = {"x": rng.standard_normal((64, 32), np.float32) * sizes}
    np.savez(tmp_path / "d.npz", **feed)
    options = {"calibration": str(tmp_path / "d.npz")}
    plain, even = (apply_step(quantize, model, backend=name, **options) for name in ("onnx", backend))
    assert error(even, model, feed) < error(plain, model, feed) / 4


def test_the_bias_makes_up_for_the_rounding_of_the_weights(tmp_path):
    model = parse("g (float[4, 64] x) => (float[4, 2] y) { y = Gemm(x, w) }")
    with_weights(model, w=np.float32([[64, 64], *[[0.45, -0.45]] * 63]))  # all but the first row round to 0
    feed = {"x": np.ones((4, 64), np.float32)}
    np.savez(tmp_path / "d.npz", **feed)
    assert error(apply_step(quantize, model, calibration=str(tmp_path / "d.npz")), model, feed) < 0.01


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize(
    "head",
    [
        "a = Conv({x}, boxes)  l = Conv({x}, scores)  c = Sigmoid(l)  y = Concat<axis = 1>(a, c)",
        "y = Conv({x}, both)",
    ],
)
def test_scores_beside_boxes_in_pixels_keep_their_values(calibration, backend, head):
    scores, boxes = np.random.default_rng(2).normal(size=(2, 4, 8, 1, 1)) * np.reshape([0.3, 300], (2, 1, 1, 1, 1))
    model = network("relu", head=head, boxes=boxes, scores=scores, both=np.concatenate([boxes, scores]))
    result = apply_step(quantize, model, calibration=calibration, backend=backend)
    expected, actual = (run_by_default(each, {"x": SEEN})["y"][:, 4:] for each in (model, result))
    assert np.abs(actual - expected).max() < 0.1


def test_the_convolution_that_decodes_boxes_stays_in_floats(calibration):
    head = "p = Softmax<axis = 1>({x})  y = Conv(p, bins)"
    model = network(head=head, bins=np.arange(8).reshape(1, 8, 1, 1))
    result, report = apply_reporting(quantize, model, calibration=calibration, backend="onnxruntime")
    assert [list(node.input) for node in result.graph.node if "y" in node.output] == [["p", "bins"]]
    assert (report.declined, report.warnings) == (["1 Conv: they decode boxes"], [])


def test_onnxruntime_computes_only_the_kept_layer_in_floats(tmp_path, calibration):
    model = network("relu", "pooled", "relu", "relu")
    result = apply_step(quantize, model, calibration=calibration, backend="onnxruntime", keep_nodes=["c2"])
    found = kernels(result, tmp_path)
    assert (found["QLinearConv"], found["Conv"] + found["FusedConv"]) == (3, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_branch_reads_a_convolutions_true_result(calibration, backend):
    branch = "b{0} () => (float[n, 8, 8, 8] o{0}) {{{{ o{0} = Relu(c) }}}}"
    block = f"""c = Conv{PADS}({{x}}, w0)  flag = Constant<value = bool {{{{1}}}}>()
        i = If(flag) <then_branch = {branch.format(1)}, else_branch = {branch.format(2)}>
        e = Conv<group = 8, pads = [1, 1, 1, 1]>(c, d0)  {{y}} = Sub(i, e)"""
    model = network(block, w0=np.random.default_rng(2).normal(size=(8, 8, 3, 3)) * np.arange(1, 9)[:, None, None, None])
    assert error(apply_step(quantize, model, calibration=calibration, backend=backend), model, {"x": SEEN}) < 0.05


def test_without_calibration_a_convolution_runs_in_the_kernel_that_it_had(tmp_path):
    model = network("relu", "residual", head="y = Neg({x})")
    result, report = apply_reporting(quantize, model, backend="onnxruntime")
    assert kernels(result, tmp_path) == kernels(model, tmp_path)
    assert matrices(result, TensorProto.FLOAT) == []
    assert "give calibration" in report.warnings[0]


def test_without_calibration_openvino_gets_narrow_weights_and_tensorrt_asks_for_it():
    result = apply_step(quantize, network(), backend="openvino")
    assert matrices(result, TensorProto.FLOAT) == []
    assert "DynamicQuantizeLinear" not in {node.op_type for node in result.graph.node}
    with pytest.raises(BuildError, match="give quantize a calibration"):
        apply_step(quantize, network(), backend="tensorrt")


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(
    ("nodes", "x", "w"),
    [
        ("m = MatMul(x, w)  a = Add(m, b)  y = Relu(a)", (4, 8), (8, 8)),
        ("m = MatMul(x, w)  a = Add(b, m)  r = Relu(a)  y = MatMul(r, v)", (4, 8), (8, 8)),
        ("m = MatMul(x, w)  a = Add(m, b)  y = MatMul(a, v)", (2, 4, 8), (8, 8)),
        ("m = MatMul(x, w)  y = MatMul(m, w)", (2, 4, 8), (8, 8)),
        ("t = Transpose(w)  y = MatMul(x, t)", (2, 4, 8), (8, 8)),
        ("y = MatMul(x, w)", (2, 4, 8), (2, 8, 8)),
        ("g = Gemm(x, w, b)  r = Relu(g)  y = Gemm<transB = 1>(r, v)", (4, 8), (8, 8)),
        ("y = Gemm<transA = 1>(x, w, b)", (8, 4), (8, 8)),
        ("y = Gemm<alpha = 2.0>(x, w)", (4, 8), (8, 8)),
        ("i = Identity(b)  y = Gemm(x, w, i)", (4, 8), (8, 8)),
        ("m = MatMul(x, w)  a = Add(m, b)  y = Tanh(a)", (2, 4, 8), (8, 8)),
        ("y = Conv(x, w, b)", (1, 3, 9), (8, 3, 3)),
        ("c = Conv(x, w)  y = Relu(c)", (1, 3, 4, 4, 4), (8, 3, 1, 1, 1)),
        ("c = Conv(x, w, b)  y = Conv(c, w, b)", (1, 8, 4, 4), (8, 8, 1, 1)),
    ],
)
def test_each_form_of_layer_gets_an_integer_kernel(tmp_path, nodes, x, w, opset):
    model = parse(f"g (float{list(x)} x) => (float[{', '.join('pqrst'[: len(x)])}] y) {{ {nodes} }}", opset)
    with_noise(model, **{name: shape for name, shape in {"w": w, "v": (8, 8), "b": (8,)}.items() if name in nodes})
    feed = {"x": np.random.default_rng(0).standard_normal(x, np.float32)}
    np.savez(tmp_path / "d.npz", **feed)
    result = apply_step(quantize, model, calibration=str(tmp_path / "d.npz"), backend="onnxruntime")
    assert not kernels(result, tmp_path).keys() & {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
    assert error(result, model, feed) < 0.04
    assert max(np.abs(numpy_helper.to_array(each)).max() for each in matrices(result, TensorProto.INT8)) == 64
