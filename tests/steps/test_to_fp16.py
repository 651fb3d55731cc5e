import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from pipeline.errors import BuildError
from pipeline.onnx_io import walk
from pipeline.steps.to_fp16 import to_fp16
from tests.helpers import REPOSITORY
from tests.models import operators, parse
from tests.node_cases import runnable_cases
from tests.oracle import run, run_as_declared
from tests.real_models import EXPORTS, minilm_path
from tests.runner import apply_reporting, apply_step, store_source
from tests.steps.wired_graphs import wired_graphs

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
X = np.float32([[0.5, -1, 2, 0.25]])
TWO_LAYERS = """g (float[1, 4] x) => (float[1, 4] y) <float[4] a = {1, 2, 3, 4}, float[4] b = {0.1, 0.2, 0.3, 0.4}> {
    [scale] h = Mul(x, a)  y = Add(h, b) }"""


def weight_types(model):
    return {tensor.name: tensor.data_type for tensor in model.graph.initializer}


def narrowed_alike(model, feeds, **parameters):
    result = apply_step(to_fp16, model, **parameters)
    for name, expected in run(model, feeds).items():
        np.testing.assert_allclose(run(result, feeds)[name], expected, rtol=3e-3, atol=1e-3, strict=True)
    return result


def test_the_interface_stays_fp32_behind_casts():
    result = narrowed_alike(parse(TWO_LAYERS), {"x": X})
    assert operators(result.graph) == ["Cast", "Mul", "Add", "Cast"]
    assert weight_types(result) == {"a": HALF, "b": HALF}


def test_without_keep_io_there_is_no_cast():
    result = apply_step(to_fp16, parse(TWO_LAYERS), keep_io=False)
    assert operators(result.graph) == ["Mul", "Add"]
    assert run_as_declared(result, {"x": np.float16(X)})["y"].dtype == np.float16


@pytest.mark.parametrize(
    ("parameters", "kept"),
    [({"keep_ops": ["Add"]}, "b"), ({"keep_nodes": ["sc*"]}, "a"), ({"keep_nodes": ["y"]}, "b")],
)
def test_kept_nodes_keep_their_weights(parameters, kept):
    result = narrowed_alike(parse(TWO_LAYERS), {"x": X}, **parameters)
    assert weight_types(result) == {"a": HALF, "b": HALF, kept: FLOAT}


@pytest.mark.parametrize(("parameters", "hint"), [({"keep_ops": ["Ad"]}, "Add"), ({"keep_nodes": ["scal"]}, "scale")])
def test_a_misspelt_name_is_an_error(parameters, hint):
    with pytest.raises(BuildError, match=f'did you mean "{hint}"'):
        apply_step(to_fp16, parse(TWO_LAYERS), **parameters)


def test_nothing_to_narrow_fails_unless_optional():
    model = parse("g (int64[2] x) => (int64[2] y) { y = Neg(x) }")
    with pytest.raises(BuildError, match="to_fp16 rewrote nothing"):
        apply_step(to_fp16, model)
    assert apply_step(to_fp16, model, optional=True) == model


@pytest.mark.parametrize(("value", "stored"), [(30000, HALF), (1e6, FLOAT), (1e-12, FLOAT)])
def test_no_constant_is_clamped(value, stored):
    model = parse(f"g (float[1, 4] x) => (float[1, 4] y) <float k = {{{value}}}> {{ h = Tanh(x)  y = Mul(h, k) }}")
    result = apply_step(to_fp16, model)
    assert weight_types(result) == {"k": stored}
    np.testing.assert_allclose(run(result, {"x": X})["y"], np.tanh(X) * value, rtol=3e-3)


def test_a_mask_stays_fp32_up_to_its_softmax():
    model = parse("""g (float[1, 4] x, float[1, 4] hidden) => (float[1, 4] y) <float low = {-3.4e38}> {
        mask = Mul(hidden, low)  t = Tanh(x)  s = Add(t, mask)  p = Softmax(s)  y = Mul(p, t) }""")
    for hidden in ([0, 0, 1, 1], [1, 1, 1, 1]):
        narrowed_alike(model, {"x": X, "hidden": np.float32([hidden])})
    assert apply_reporting(to_fp16, model)[1].warnings == ['FP32 stays in 3 nodes, since FP16 cannot hold "low"']


def test_resize_scales_and_sizes_past_2048_do_not_round():
    model = parse("""g (float[1, n] x) => (float[1, m] y, int64[2] half)
        <float[2] scales = {1, 1.3333334}, float k = {0.5}> {
        y = Resize(x, "", scales)  s = Shape(x)  f = Cast<to = 1>(s)  h = Mul(f, k)  half = Cast<to = 7>(h) }""")
    result = narrowed_alike(model, {"x": np.ones((1, 4107), np.float32)})
    assert weight_types(result) == {"scales": FLOAT, "k": FLOAT}


def test_a_cast_to_float_is_retyped_with_its_tensor():
    model = parse("g (int64[4] i, float[1, 4] x) => (float[1, 4] y) { f = Cast<to = 1>(i)  y = Mul(f, x) }")
    assert narrowed_alike(model, {"i": np.arange(4), "x": X}).graph.node[0].attribute[0].i == HALF


def test_a_model_that_only_calls_a_function_gains_the_opset_of_its_casts():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["local" : 1]>
        g (float[1, 4] x) => (float[1, 4] y) { y = local.f(x) }
        <domain: "local", opset_import: ["" : 17]> f (i) => (o) { o = Tanh(i) }""")
    result = apply_step(to_fp16, model)
    assert walk.opset(result) == 17
    np.testing.assert_allclose(run(result, {"x": X})["y"], np.tanh(X), rtol=2e-3)


@given(wired_graphs(), st.booleans(), st.booleans())
def test_random_graphs_stay_close(wired, keep_io, keep_first):
    result = apply_step(to_fp16, wired.model, keep_io=keep_io, keep_nodes=["n0"] * keep_first, optional=True)
    types = {value.name: value.type.tensor_type.elem_type for value in result.graph.input}
    feeds = {name: np.float16(array) if types[name] == HALF else array for name, array in wired.feeds.items()}
    assert not keep_io or result.graph.input == wired.model.graph.input
    actual, expected = run_as_declared(result, feeds), run(wired.model, wired.feeds)
    for name, array in expected.items():
        assert np.abs(actual[name] - array).max() <= 0.02 * max(np.abs(array).max(), 1)


@pytest.mark.slow
def test_onnxs_node_tests_still_load_and_stay_close():
    changed = 0
    for name, model, feeds, expected in runnable_cases():
        result = apply_step(to_fp16, model, optional=True)
        changed += result != model
        for output, actual in run(result, feeds).items() if result != model else ():
            if isinstance(actual, np.ndarray) and actual.dtype.kind == "f":
                # Attention writes its type's lowest value for a masked score.
                actual, wanted = (np.maximum(side, -65504) for side in (actual, expected[output]))
                np.testing.assert_allclose(actual, wanted, rtol=0.02, atol=0.02, err_msg=name, strict=True)
    assert changed > 700


@pytest.mark.slow
def test_minilm_halves_and_stays_within_5e_3_with_padding_too():
    result = apply_step(to_fp16, minilm_path())
    assert result.ByteSize() < 0.51 * minilm_path().stat().st_size
    tokens = np.random.default_rng(0).integers(1000, 30000, (4, 64))
    mask = np.int64(np.arange(64) < np.array([[64], [40], [7], [0]]))
    padded = {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": tokens * 0}
    for feeds in (EXPORTS["minilm"], padded):
        (actual,), (expected,) = run(result, feeds).values(), run(str(minilm_path()), feeds).values()
        assert np.abs(actual - expected).max() <= 5e-3


@pytest.mark.slow
def test_minilm_is_no_worse_than_with_onnxruntimes_converter_where_its_weights_are_touchy():
    """At the closing token of some sentences, rounding the weights alone moves one channel by more than 5e-3."""
    tokens = np.random.default_rng(1).integers(1996, 3000, (32, 6))
    tokens[:, 0], tokens[:, -1] = 101, 102
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    source = onnx.load(minilm_path())
    expected = run(source, feeds)["last_hidden_state"]
    ours = run(apply_step(to_fp16, source), feeds)["last_hidden_state"]
    theirs = run(convert_float_to_float16(source, keep_io_types=True), feeds)["last_hidden_state"]
    assert np.abs(ours - expected).max() <= 1.25 * np.abs(theirs - expected).max()


_PEAK = """
import sys, tracemalloc
from pathlib import Path
from pipeline.work.edit import run_step
from pipeline.plugins.steps import find_step
folder = Path(sys.argv[1])
steps = [find_step(name, "") for name in ("to_fp16", "to_fp32")]
tracemalloc.start()
for at, step in enumerate(steps):
    run_step(step, {}, folder / f"{at}.onnx", folder / f"{at + 1}.onnx", {})
print(tracemalloc.get_traced_memory()[1])
"""


@pytest.mark.slow
def test_narrowing_and_widening_hold_one_tensor_at_a_time(tmp_path):
    count, weight = 24, np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    chain = " ".join(f"t{index + 1} = Add(t{index}, w{index})" for index in range(count))
    model = parse(f"g (float[512, 1024] t0) => (float[512, 1024] t{count}) {{ {chain} }}")
    model.graph.initializer.extend(numpy_helper.from_array(weight + index, f"w{index}") for index in range(count))
    store_source(model, tmp_path)[0].rename(tmp_path / "0.onnx")
    peak = subprocess.run([sys.executable, "-c", _PEAK, tmp_path], cwd=REPOSITORY, capture_output=True, check=True)
    assert int(peak.stdout) < 4 * weight.nbytes
    last = onnx.load(tmp_path / "2.onnx").graph.initializer[-1]
    np.testing.assert_array_equal(numpy_helper.to_array(last), np.float32(np.float16(weight + (count - 1))))
