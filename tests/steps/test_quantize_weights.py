import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from pipeline.api import declaration
from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.onnx_io import walk
from pipeline.steps.quantize_weights import quantize_weights
from pipeline.work.edit import run_step
from tests.backends.shipping import loaded, target_model, trial_of, written
from tests.models import parse, with_noise, with_weights
from tests.runner import apply_reporting, apply_step, store_source
from tests.steps.quantized import TIED_FEEDS, error, matrices, run_by_default, tied_decoder

RNG = np.random.default_rng(3)
MOST_ERROR = {4: 0.13, 8: 0.02}
FORMS = pytest.mark.parametrize("backend", ["onnx", "onnxruntime", "openvino"])


def product(node="MatMul(x, w)", shape=(64, 48), kind="float", opset=17, ir=10):
    model = parse(f"g ({kind}[n, k] x) => ({kind}[{'s, ' * (len(shape) - 2)}n, m] y) {{ y = {node} }}", opset, ir)
    dtype = np.float16 if kind == "float16" else np.float32
    return with_weights(model, w=np.random.default_rng(0).standard_normal(shape).astype(dtype))


def rounded(weight, **parameters):
    """The weight as the result holds it, by ONNX's reference implementation."""
    kind = "float16" if weight.dtype == np.float16 else "float"
    model = with_weights(parse(f"g ({kind}[n, k] x) => ({kind}[n, m] y) {{ y = MatMul(x, w) }}"), w=weight)
    result = apply_step(quantize_weights, model, **parameters)
    return ReferenceEvaluator(result).run(["w_dequantized"], {"x": np.zeros((1, len(weight)), weight.dtype)})[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize(
    ("node", "shape", "width"),
    [
        ("MatMul(x, w)", (64, 48), 64),
        ("MatMul(x, w)", (71, 9), 71),
        ("MatMul(x, w)", (7, 33), 7),
        ("MatMul(x, w)", (3, 40, 9), 40),
        ("Gemm(x, w)", (64, 48), 64),
        ("Gemm<transB = 1, alpha = 0.5>(x, w)", (9, 71), 71),
    ],
)
def test_a_product_stays_close_in_standard_operators(node, shape, width, kind, bits):
    model = product(node, shape, kind)
    result, report = apply_reporting(quantize_weights, model, bits=bits)
    feeds = {"x": RNG.standard_normal((5, width)).astype(np.float16 if kind == "float16" else np.float32)}
    assert 0 < error(result, model, feeds) < MOST_ERROR[bits]
    assert set(count_operators(result)) == {"DequantizeLinear", model.graph.node[0].op_type}
    assert result.graph.initializer[0].data_type == (TensorProto.UINT4 if bits == 4 else TensorProto.UINT8)
    assert "w" not in [tensor.name for tensor in result.graph.initializer]
    assert (walk.opset(result), report.changed[1]) == (21, "raised the opset from 17 to 21")


@pytest.mark.parametrize("block_size", [2, 24, 128, 512, 1 << 20])
def test_any_block_size_runs(block_size):
    model = product(shape=(1100, 8))
    result = apply_step(quantize_weights, model, block_size=block_size)
    assert error(result, model, {"x": RNG.standard_normal((5, 1100), np.float32)}) < 0.17


@pytest.mark.parametrize("block_size", [1, 0, -32])
def test_a_senseless_block_size_is_refused(block_size):
    with pytest.raises(BuildError, match="such as 32"):
        apply_step(quantize_weights, product(), block_size=block_size)


def test_the_error_is_below_that_of_rounding_to_the_nearest_of_evenly_spread_codes():
    weight = RNG.standard_t(5, (4200, 40)).astype(np.float32)  # more than one piece, and a short last block
    blocks = weight[:4192].reshape(-1, 32, 40)
    low = np.minimum(blocks.min(1, keepdims=True), 0)
    scale = (np.maximum(blocks.max(1, keepdims=True), 0) - low) / 15
    zero = np.rint(-low / scale)
    plain = (np.clip(np.rint(blocks / scale) + zero, 0, 15) - zero) * scale
    ours = rounded(weight)
    assert np.linalg.norm(ours[:4192] - weight[:4192]) < 0.97 * np.linalg.norm(plain - blocks)
    assert np.linalg.norm(ours[4192:] - weight[4192:]) < 0.1 * np.linalg.norm(weight[4192:])


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e-30), ("float32", 1e30), ("float16", 2e-5), ("float16", 2e3)]
)
@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_of_any_size_of_zeros_and_of_one_sign(dtype, size, bits):
    weight = RNG.standard_normal((32, 5))
    weight[:, 0], weight[:, 1], weight[:, 2], weight[:, 3] = 0, 1, np.abs(weight[:, 2]), -np.abs(weight[:, 3])
    weight = (weight * size).astype(dtype)
    difference = np.abs(rounded(weight, bits=bits).astype(float) - weight.astype(float)) / size
    assert not difference[:, 0].any()
    assert difference.max() < (0.4 if bits == 4 else 0.02)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_embedding_is_stored_once(bits):
    model = tied_decoder()
    result = apply_step(quantize_weights, model, bits=bits)
    assert result.ByteSize() < (0.19 if bits == 4 else 0.32) * model.ByteSize()
    for feeds in TIED_FEEDS:
        assert 0 < error(result, model, feeds) < MOST_ERROR[bits]


@pytest.mark.parametrize("ids", [np.array(3), np.int64([1, -1]), np.int64([[5, 0, 7]])])
def test_only_the_rows_in_use_are_dequantized(ids):
    sizes = "".join(f"{size}, " for size in ids.shape)
    model = parse(f"g (int64{list(ids.shape) or ''} ids) => (float[{sizes}41] y) {{ y = Gather(w, ids) }}")
    result = apply_step(quantize_weights, with_noise(model, w=(21, 41)))
    assert result.graph.node[-1].op_type == "DequantizeLinear"
    assert 0 < error(result, model, {"ids": ids}) < MOST_ERROR[4]


@pytest.mark.parametrize("other", ["Neg(w)", "Gemm<transB = 1>(w, w)", "Gemm<transB = 1>(x, w)", "Gather(t, i)"])
@FORMS
def test_other_readers_share_the_rounded_weight(other, backend):
    model = parse(f"""g (float[48, 48] x) => (float[48, 48] y, float[a, 48] z) <int64[2] i = {{3, 1}}> {{
        t = Transpose(w)  y = MatMul(x, t)  z = {other} }}""")
    result = apply_step(quantize_weights, with_noise(model, w=(48, 48)), backend=backend)
    assert [tensor.name for tensor in matrices(result, TensorProto.FLOAT)] == ["w_scale"]
    assert error(result, model, {"x": RNG.standard_normal((48, 48), np.float32)}) < MOST_ERROR[4]


def test_an_old_model_with_its_weight_among_the_inputs_or_in_a_constant_node():
    old, constant = product(opset=8, ir=3), product()
    old.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [64, 48]))
    constant.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=constant.graph.initializer.pop()))
    feeds = {"x": RNG.standard_normal((5, 64), np.float32)}
    old, constant = (apply_step(quantize_weights, model) for model in (old, constant))
    assert count_operators(constant) == count_operators(old) == {"DequantizeLinear": 1, "MatMul": 1}
    np.testing.assert_array_equal(run_by_default(old, feeds)["y"], run_by_default(constant, feeds)["y"])


def test_bfloat16_keeps_its_type():
    weight = RNG.standard_normal((64, 16)).astype(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    model = with_weights(parse("g (bfloat16[n, 64] x) => (bfloat16[n, 16] y) { y = MatMul(x, w) }"), w=weight)
    result = apply_step(quantize_weights, model, bits=8)
    onnx.checker.check_model(result, full_check=True)
    codes, scale, zero = (numpy_helper.to_array(tensor).astype(float) for tensor in result.graph.initializer)
    np.testing.assert_allclose((codes - zero.repeat(32, 0)) * scale.repeat(32, 0), weight.astype(float), atol=0.03)


def test_kept_and_unroundable_weights_stay_and_nothing_else_is_an_error():
    model = parse("g (float[n, 32] x) => (float[n, 32] y) { [a] p = MatMul(x, u)  q = MatMul(p, v)  y = MatMul(q, w) }")
    with_weights(with_noise(model, u=(32, 32), v=(32, 32)), w=np.full((32, 32), -np.inf, np.float32))
    result, report = apply_reporting(quantize_weights, model, keep_nodes=["a"])
    assert [tensor.name for tensor in matrices(result, TensorProto.FLOAT)] == ["u", "w"]
    assert report.warnings == ["not quantized: 1 MatMul: their weights hold NaN, infinity or a value near it"]
    with pytest.raises(BuildError, match="rewrote nothing"):
        apply_step(quantize_weights, model, keep_nodes=["a", "q"])
    assert apply_step(quantize_weights, model, keep_nodes=["a", "q"], optional=True) == model


def test_no_weight_is_held_whole(tmp_path):
    model = product(shape=(2048, 4096))
    source, saved = store_source(model, tmp_path)
    tracemalloc.start()
    try:
        run_step(declaration(quantize_weights), {}, source, tmp_path / "step.onnx", saved.flaws)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * model.ByteSize()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize(
    ("node", "shape", "rows"),
    [
        ("MatMul(x, w)", (71, 9), (5, 71)),
        ("Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, w, c)", (9, 96), (5, 96)),
        ("Gemm<transA = 1>(x, w)", (64, 9), (64, 5)),
    ],
)
def test_onnxruntime_gets_its_own_kernel_with_the_same_weights(node, shape, rows, kind, bits):
    dtype = np.float16 if kind == "float16" else np.float32
    model = with_weights(product(node, shape, kind), c=np.arange(9).astype(dtype))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    result, portable = (apply_step(quantize_weights, model, bits=bits, backend=each) for each in ("onnxruntime", None))
    assert count_operators(result)["com.microsoft.MatMulNBits"] == 1
    assert error(result, portable, {"x": RNG.standard_normal(rows).astype(dtype)}) < 0.01


@FORMS
@pytest.mark.parametrize("bits", [4, 8])
def test_a_merged_decoder_with_a_tied_table_runs_from_one_copy(backend, bits):
    model = tied_decoder()
    result = apply_step(quantize_weights, model, bits=bits, backend=backend)
    assert result.ByteSize() < (0.19 if bits == 4 else 0.32) * model.ByteSize()
    for feeds in TIED_FEEDS:
        assert 0 < error(result, model, feeds) < MOST_ERROR[bits]


@FORMS
def test_branches_that_share_a_matrix_load_in_a_default_session(backend):
    model = parse("""g (float[n, 64] x, bool c) => (float[n, 64] y) { y = If(c) <
        then_branch = t () => (float[n, 64] a) { a = MatMul(x, w) },
        else_branch = e () => (float[n, 64] b) { p = MatMul(x, w)  b = Neg(p) }> }""")
    result = apply_step(quantize_weights, with_noise(model, w=(64, 64)), backend=backend)
    for flag in (True, False):
        assert (
            error(result, model, {"x": RNG.standard_normal((5, 64), np.float32), "c": np.array(flag)}) < MOST_ERROR[4]
        )


@FORMS
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [64, 41])
def test_an_embedding_may_feed_a_product_directly(backend, bits, width):
    model = parse("g (int64[1, 4] ids) => (float[1, 4, 32] y) { rows = Gather(e, ids)  y = MatMul(rows, w) }")
    result = apply_step(quantize_weights, with_noise(model, e=(50, width), w=(width, 32)), bits=bits, backend=backend)
    assert 0 < error(result, model, {"ids": np.int64([[0, 7, -1, 49]])}) < MOST_ERROR[bits]


@FORMS
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("feature", "share"), [(2026, 0), (2026, 1e-4), (1e-3, 1e3)])
@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm<transB = 1>(x, w)"])
def test_a_feature_on_another_scale_spoils_neither_itself_nor_the_others(backend, bits, feature, share, node):
    weight, x = RNG.standard_normal((64, 16), np.float32), RNG.standard_normal((32, 64), np.float32)
    weight[3] *= share
    x[:, 3] = feature
    model = parse(f"g (float[n, 64] x) => (float[n, 16] y) {{ y = {node} }}")
    with_weights(model, w=np.ascontiguousarray(weight.T) if "transB" in node else weight)
    assert error(apply_step(quantize_weights, model, bits=bits, backend=backend), model, {"x": x}) < MOST_ERROR[bits]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_openvino_keeps_a_merged_decoders_tied_table_narrow_in_its_file(tmp_path, bits):
    model = tied_decoder()
    result = apply_step(quantize_weights, model, bits=bits, backend="openvino")
    target = target_model(tmp_path, result, "openvino")
    assert (written(target) / "model.bin").stat().st_size < (0.19 if bits == 4 else 0.32) * model.ByteSize()
    assert loaded(target, trial_of(result, *TIED_FEEDS))["verdict"] == "ran"


@pytest.mark.slow
def test_openvino_looks_up_and_multiplies_the_codes_themselves(tmp_path):
    import openvino

    model = parse("""g (int64[b, n] ids) => (float[b, n, 512] y) {
        e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  y = MatMul(h, t) }""")
    result = apply_step(quantize_weights, with_noise(model, table=(512, 128), w=(128, 128)), backend="openvino")
    compiled = openvino.Core().compile_model(written(target_model(tmp_path, result, "openvino")) / "model.xml", "CPU")
    kernels = [
        node.get_rt_info()["layerType"].astype(str)
        for node in compiled.get_runtime_model().get_ordered_ops()
        if any(port.get_element_type() == openvino.Type.u4 for port in node.inputs())
    ]
    assert kernels == ["Gather", "FullyConnected", "FullyConnected"]


@pytest.mark.parametrize("shape", [(71, 9), (7, 33), (3, 40, 9)])
def test_openvinos_form_holds_the_same_weights_with_a_short_block_or_a_stack(shape):
    result, portable = (apply_step(quantize_weights, product(shape=shape), backend=each) for each in ("openvino", None))
    assert error(result, portable, {"x": RNG.standard_normal((5, shape[-2]), np.float32)}) < 0.01
