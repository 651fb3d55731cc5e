import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.onnx_io import walk
from pipeline.steps.set_opset import set_opset
from tests.models import names_of, parse, with_weights
from tests.node_cases import runnable_cases
from tests.oracle import assert_same, run, run_as_declared
from tests.real_models import EXPORTS, real
from tests.runner import apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.random.default_rng(0).standard_normal((1, 2, 5, 7), np.float32)


def converted_alike(model, version, feeds):
    result = apply_step(set_opset, model, version=version)
    assert {walk.opset(owner) for owner in (result, *result.functions)} == {version}
    assert_same(run(result, feeds), run(model, feeds))
    return result


@pytest.mark.parametrize(
    ("start", "end", "body"),
    [
        (11, 13, "y = Softmax<axis = 1>(x)"),
        (13, 11, "y = Softmax<axis = 1>(x)"),
        (13, 11, "y = LogSoftmax(x)"),
        (11, 13, "y = Hardmax<axis = 2>(x)"),
        (13, 11, "y = Hardmax<axis = 2>(x)"),
        (9, 13, "y = Clip<min = -0.5>(x)"),
        (9, 19, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x)"),
        (9, 13, "s = Constant<value = float[4] {1, 1, 2, 3}>()  y = Upsample(x, s)"),
        (9, 13, 's = Constant<value = float[4] {1, 1, 2, 1.5}>()  y = Upsample<mode = "linear">(x, s)'),
        (10, 13, "s = Constant<value = float[4] {1, 1, 0.6, 0.6}>()  y = Resize(x, s)"),
        (13, 11, 's = Constant<value = float[4] {1, 1, 2, 2}>()  y = Resize(x, "", s)'),
        (18, 13, "a, y = Split<axis = 3, num_outputs = 2>(x)"),
        (13, 18, "y, b = Split<axis = 1>(x)"),
        (11, 18, "y = ReduceMean<axes = [2]>(x)"),
        (18, 11, "a = Constant<value_ints = [2]>()  y = ReduceMean(x, a)"),
        (15, 13, "s = Shape<start = -1>(x)  y = Expand(x, s)"),
        (19, 17, "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)"),
    ],
)
def test_operators_whose_meaning_or_form_changed(start, end, body):
    converted_alike(parse(f"g (float[1, 2, 5, 7] x) => (float[a, b, c, d] y) {{ {body} }}", start), end, {"x": X})


@pytest.mark.parametrize(
    ("start", "end", "node", "reason"),
    [
        (20, 17, "Gelu(x)", "from opset 20 to 19: Gelu exists only from opset 20 on"),
        (18, 17, "ReduceMean(x, axes)", 'from opset 18 to 17: its input "axes" is no constant'),
        (19, 17, "AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)", 'from .* no attribute "dilations"'),
    ],
)
def test_a_node_with_no_equal_is_named(start, end, node, reason):
    model = parse(f"g (float[1, 2, 5, 7] x, int64[1] axes) => (float[a, b, c, d] y) {{ [odd] y = {node} }}", start)
    with pytest.raises(BuildError, match=f'"odd" cannot go {reason}'):
        apply_step(set_opset, model, version=end)


@pytest.mark.parametrize("version", [0, -1, 1000])
def test_a_version_that_does_not_exist_is_refused(version):
    with pytest.raises(BuildError, match=f"there is no opset {version}"):
        apply_step(set_opset, parse("g (float x) => (float y) { y = Neg(x) }"), version=version)


@pytest.mark.parametrize("length", [3, 5, 6, 70])
def test_a_split_of_unknown_size_stays_uneven(length):
    text = """g (float[1, n] x) => (float[1, a] y, float[1, b] z, float[1, c] w) {
        y, z, w = Split<axis = -1, num_outputs = 3>(x) }"""
    converted_alike(parse(text, 18), 11, {"x": X.reshape(1, -1)[:, :length]})


@pytest.mark.parametrize("scales", [(0.6, 0.7), (1.5, 2.4), (0.6, 1.5), (1, 1)])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_nearest_resize_of_opset_10_keeps_each_axis_direction(scales, is_fed):
    values = np.float32([1, 1, *scales])
    model = parse(
        f"g (float[1, 2, 5, 7] x{', float[4] s' if is_fed else ''}) => (float[a, b, c, d] y) {{ y = Resize(x, s) }}", 10
    )
    converted_alike(
        model if is_fed else with_weights(model, s=values), 13, {"x": X, **({"s": values} if is_fed else {})}
    )


def test_names_and_notes_stay():
    model = parse("g (float[1, 2, 5, 7] x) => (float[1, 1, 5, 7] y) { [sum] y = ReduceSum<axes = [1]>(x) }", 11)
    model.doc_string = model.graph.node[0].doc_string = "kept"
    model.metadata_props.add(key="owner", value="us")
    result = converted_alike(model, 13, {"x": X})
    assert (result.doc_string, result.metadata_props) == ("kept", model.metadata_props)
    assert (result.graph.node[-1].name, result.graph.node[-1].doc_string) == ("sum", "kept")
    assert apply_step(set_opset, model, version=11) == model


def test_weights_that_were_constant_before_ir_4_stay_so():
    model = parse("g (float[1, 2, 5, 7] x, float w) => (float[1, 2, 5, 7] y) <float w = {2}> { y = Mul(x, w) }", 8, 3)
    assert names_of(converted_alike(model, 17, {"x": X}).graph.input) == ["x"]


@settings(max_examples=25)
@given(wired_graphs(), st.integers(11, 23), st.integers(11, 23))
@pytest.mark.slow
def test_random_graphs_keep_their_results_there_and_back(wired, first, second):
    result = converted_alike(converted_alike(wired.model, first, wired.feeds), second, wired.feeds)
    run_as_declared(result, wired.feeds)


@pytest.mark.parametrize("version", [13, 18, 23])
@pytest.mark.slow
def test_onnxs_node_tests_keep_their_results_or_are_refused_with_a_reason(version):
    converted = 0
    for name, model, feeds, expected in runnable_cases()[version % 3 :: 3]:
        if len(model.graph.node) > 10:  # the expanded forms of large operators take long
            continue
        try:
            result = apply_step(set_opset, model, version=version)
        except BuildError as error:
            assert "cannot go from" in error.what or "not valid in opset" in error.what, name
            continue
        converted += 1
        for output, actual in run(result, feeds).items():
            if isinstance(actual, np.ndarray) and actual.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected[output], rtol=1e-5, atol=1e-5, err_msg=name, strict=True)
            else:
                np.testing.assert_equal(actual, expected[output], err_msg=name)
    assert converted > 200


@pytest.mark.parametrize(
    ("name", "version"),
    [("minilm", 18), ("silero-vad", 21), ("ultraface-rfb-320", 17), ("faster-rcnn-uint8", 18), ("yolo11n", 13)],
)
@pytest.mark.slow
def test_real_exports_keep_their_results(name, version):
    converted_alike(onnx.load(real(name)), version, EXPORTS[name])


def test_no_size_is_taken_from_a_weight_that_the_caller_can_override():
    text = """g (float[8] x, int64[2] s) => (float[?, ?] a, float[?, ?] b) <int64[2] s = {2, 4}> {
        r = Reshape(x, s)  a, b = Split<axis = 1, num_outputs = 2>(r) }"""
    converted_alike(parse(text, 18), 17, {"x": np.arange(8, dtype=np.float32), "s": np.int64([4, 2])})


@pytest.mark.parametrize("records", ["=> (float[2, 3, 4] y) <float[2, 3] r>", "=> (float[2, 3, 4] y, float[2, 3] r)"])
def test_a_recorded_rank_that_the_graph_contradicts_is_not_believed(records):
    model = parse(f"g (float[2, 3, 4] x) {records} {{ r = Relu(x)  y = Softmax<axis = 1>(r) }}", 13)
    converted_alike(model, 12, {"x": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)})


def test_a_recorded_rank_serves_where_inference_finds_none():
    text = (
        "g (float[6] x, int64[n] s) => (float[?, ?] y) <float[2, 3] r> { r = Reshape(x, s)  y = Softmax<axis = 1>(r) }"
    )
    result = converted_alike(parse(text, 13), 12, {"x": np.arange(6, dtype=np.float32), "s": np.int64([3, 2])})
    assert len(result.graph.node) == 2
