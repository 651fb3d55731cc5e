import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.steps.fold_constants import fold_constants
from tests.models import names_of, operators, parse, record, with_weights
from tests.node_cases import assert_folded_alike, runnable_cases
from tests.oracle import assert_same, run, run_as_declared
from tests.real_models import EXPORTS, real
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.arange(24, dtype=np.float32).reshape(6, 4)


def folded_alike(model, feeds, **parameters):
    result = apply_step(fold_constants, model, **parameters)
    np.testing.assert_equal(run(result, feeds), run(model, feeds), strict=True)
    return result


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("g (float[6, 4] x) => (int64[1] y) { y = Shape<start = 1>(x) }", ["Constant"]),
        ("g (float[6, 4] x) => (int64[1] y) { y = Shape<end = -1>(x) }", ["Constant"]),
        ("g (float[n, 4] x) => (int64 y) <int64 i = {-1}> { s = Shape(x)  y = Gather(s, i) }", ["Constant"]),
        ("g (float[n, 4] x) => (int64 y) <int64 i = {0}> { s = Shape(x)  y = Gather(s, i) }", ["Shape", "Gather"]),
        (
            """g (float[6, 4] x) => (int64[2] y) <float half = {0.5}> {
                s = Shape(x)  f = Cast<to = 1>(s)  h = Mul(f, half)  y = Cast<to = 7>(h) }""",
            ["Constant"],
        ),
        (
            """g (float[n, 4] x) => (int64[2] y) <float half = {0.5}> {
                s = Shape(x)  f = Cast<to = 1>(s)  h = Mul(f, half)  y = Cast<to = 7>(h) }""",
            ["Shape", "Cast", "Mul", "Cast"],
        ),
        (
            "g (float[6, 4] x) => (float[6, 4] y) { h = Constant<value_float = 0.1>()  q = Mul(h, h)  y = Mul(x, q) }",
            ["Mul"],
        ),
        (
            """g (float[6, 4] x) => (float[6, 4] y) <bool c = {0}> {
                y = If(c) <then_branch = t () => (float[6, 4] a) { a = Abs(x) },
                           else_branch = e () => (float[6, 4] b) <float k = {2}> { n = Neg(k)  b = Mul(x, n) }> }""",
            ["Mul"],
        ),
    ],
)
def test_results_stay_the_same(text, left):
    assert operators(folded_alike(parse(text), {"x": X}).graph) == left


def test_a_shape_left_over_from_a_trace_is_not_believed():
    model = record(parse("g (float[n, 4] x) => (int64[2] y) { t = Relu(x)  y = Shape(t) }"), t=[1, 4])
    assert run(apply_step(fold_constants, model), {"x": X})["y"].tolist() == [6, 4]


@pytest.mark.parametrize(
    "text",
    [
        "g () => (float[2] y) { r = RandomNormal<shape = [2]>()  y = Neg(r) }",
        "g () => (float[2] y) <float[2] w = {1, 2}, float p = {0.5}, bool on = {1}> { y = Dropout(w, p, on) }",
        "g (float w) => (float y) <float w = {1}> { y = Neg(w) }",
        "g () => (float[1024, 1024] y) <int64[2] s = {1024, 1024}> { z = ConstantOfShape(s)  y = Exp(z) }",
        "g () => (float[2] y) <int8[2] q = {1, 2}, float s = {0.5}> { y = DequantizeLinear(q, s) }",
    ],
)
def test_random_numbers_overridable_weights_large_fills_and_quantized_weights_stay(text):
    assert apply_step(fold_constants, parse(text)) == parse(text)


def test_an_unknown_operator_and_lazy_weights_hold_back_nothing_else():
    model = parse(
        "g () => (float z, float[32, 32] t) <float k = {2}> { a = Neg(k)  z = v.Op(a)  t = Transpose(w) }",
        domains=["v"],
    )
    weight = np.arange(1024, dtype=np.float32).reshape(32, 32)
    with_weights(model, w=weight)
    result = apply_step(fold_constants, model)
    assert operators(result.graph) == ["Op", "Constant"]
    assert names_of(result.graph.initializer) == ["a"]
    np.testing.assert_array_equal(numpy_helper.to_array(result.graph.node[1].attribute[0].t), weight.T)


def test_a_long_chain_on_one_shared_constant_is_folded():
    chain = " ".join(f"t{index + 1} = Add(t{index}, t0)" for index in range(3000))
    assert operators(folded_alike(parse(f"g () => (float t3000) <float t0 = {{1}}> {{ {chain} }}"), {}).graph) == [
        "Constant"
    ]


def test_max_bytes_limits_a_result_and_the_report_says_so():
    model = parse("g () => (float[4] y, float z) <float[4] w = {1, 2, 3, 4}, float k = {2}> { y = Neg(w)  z = Abs(k) }")
    result, report = apply_reporting(fold_constants, model, max_bytes=15)
    assert operators(result.graph) == ["Neg", "Constant"]
    assert report.declined == ["1 Neg: too large; see max_bytes"]
    assert operators(folded_alike(model, {}, max_bytes=16).graph) == ["Constant", "Constant"]
    with pytest.raises(BuildError, match="max_bytes is -1"):
        apply_step(fold_constants, model, max_bytes=-1)


def test_freeze_inputs_makes_an_overridable_weight_constant():
    model = parse("g (float[6, 4] x, float w) => (float[6, 4] y) <float w = {3}> { n = Neg(w)  y = Mul(x, n) }")
    result = folded_alike(model, {"x": X}, freeze_inputs=True)
    assert (names_of(result.graph.input), operators(result.graph)) == (["x"], ["Mul"])


def test_before_ir_4_a_weight_among_the_inputs_is_constant():
    text = "g (float[6, 4] x, float w) => (float[6, 4] y) <float w = {3}> { n = Neg(w)  y = Mul(x, n) }"
    assert operators(folded_alike(parse(text, opset=8, ir=3), {"x": X}).graph) == ["Mul"]


def test_a_range_whose_bound_turns_out_to_be_a_list_of_one_stays_valid():
    model = parse("""g (float[6, 4] x) => (int64[n] y) <int64 zero = {0}, int64 one = {1}, int64[1] k = {-6}> {
        rows = Abs(k)  y = Range(zero, rows, one) }""")
    assert operators(folded_alike(model, {"x": X}).graph) == ["Constant"]


def test_a_folded_cast_rounds_as_onnx_says_where_onnxruntime_may_skip_that():
    model = parse("g (float16[n] x) => (float16[n] y) <float k = {0.59460354}> { h = Cast<to = 10>(k)  y = Mul(x, h) }")
    x = np.linspace(1, 2, 200, dtype=np.float16)
    rounded, skipped = x * np.float16(0.59460354), np.float16(x * np.float32(0.59460354))
    assert (rounded != skipped).any()
    assert run(model, {"x": x})["y"].tolist() in (rounded.tolist(), skipped.tolist())
    np.testing.assert_array_equal(run(apply_step(fold_constants, model), {"x": x})["y"], rounded)


# Each writes {y}, of the shape [2, 4], from two earlier tensors of that shape.
_LINES = [
    "{y} = Add({a}, {b})",
    "{y} = Sin({a})",
    "{y}_t = Transpose({b})  {y}_m = MatMul({a}, {y}_t)  {y} = MatMul({y}_m, {a})",
    "{y}_i = Cast<to = 7>({a})  {y} = Cast<to = 1>({y}_i)",
    "{y}_s = Shape<start = -1>({a})  {y}_f = Cast<to = 1>({y}_s)  {y} = Div({b}, {y}_f)",
    "{y}_s = Shape({a})  {y} = ConstantOfShape<value = float[1] {{0.3}}>({y}_s)",
    "{y}_s = Shape({a})  {y}_f = Flatten<axis = 0>({b})  {y} = Reshape({y}_f, {y}_s)",
    """{y}_sum = ReduceSum<keepdims = 0>({a})  {y}_c = Greater({y}_sum, zero)
        {y} = If({y}_c) <then_branch = t () => (float[2, 4] {y}_t) {{ {y}_t = Neg({b}) }},
            else_branch = e () => (float[2, 4] {y}_e) {{ {y}_n = Cos(w)  {y}_e = Mul({a}, {y}_n) }}>""",
    """{y} = Loop(two, "", {a}) <body = l (int64 {y}_i, bool {y}_go, float[2, 4] {y}_old) => (bool {y}_on,
        float[2, 4] {y}_new) {{ {y}_on = Identity({y}_go)  {y}_n = Neg({b})  {y}_new = Add({y}_old, {y}_n) }}>""",
]


@given(st.data(), st.sampled_from(["2", "batch"]), st.sampled_from([None, 8, 1000]))
def test_random_mixtures_of_constants_and_inputs_keep_their_results(data, batch, max_bytes):
    tensors, lines = ["x", "v", "w"], []
    for index in range(data.draw(st.integers(1, 8))):
        a, b = data.draw(st.sampled_from(tensors[-2:])), data.draw(st.sampled_from(tensors))
        lines.append(data.draw(st.sampled_from(_LINES)).format(y=f"t{index}", a=a, b=b))
        tensors.append(f"t{index}")
    model = parse(f"""g (float[{batch}, 4] x, float[2, 4] v) => (float[2, 4] y)
        <float zero = {{0}}, int64 two = {{2}}, float[2, 4] v = {{1, 1, 1, 1, 1, 1, 1, 1}},
         float[2, 4] w = {{0.5, -1.5, 2.25, 0, 1, -0.1, 0.7, -3}}>
        {{ {" ".join(lines)}  y = Add(x, {tensors[-1]}) }}""")
    result = apply_step(fold_constants, model, max_bytes=max_bytes)
    for feeds in ({"x": X[:2] / 8}, {"x": X[2:4] / -9, "v": X[4:] / -20}):
        assert_same(run(result, feeds), run(model, feeds))
    if max_bytes != 8:
        assert apply_step(fold_constants, result, max_bytes=max_bytes) == result


@given(wired_graphs(), st.booleans())
def test_random_graphs_keep_their_results(wired, freeze_inputs):
    result = apply_step(fold_constants, wired.model, freeze_inputs=freeze_inputs)
    assert_same(run_as_declared(result, wired.feeds), run(wired.model, wired.feeds))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_no_result_of_onnxs_node_tests_changes(frozen):
    cases, emptied = runnable_cases(frozen), 0
    for name, model, feeds, expected in cases:
        result = apply_step(fold_constants, model)
        assert_folded_alike(name, model, run(result, feeds), expected)
        emptied += set(operators(result.graph)) <= {"Constant"}
    assert len(cases) > 1500
    assert emptied > 0.9 * len(cases) or not frozen


@pytest.mark.parametrize("name", ["minilm", "silero-vad", "ultraface-rfb-320", "faster-rcnn-uint8"])
@pytest.mark.slow
def test_real_exports_shrink_and_keep_their_results(name):
    model = onnx.load(real(name))
    result = folded_alike(model, EXPORTS[name], freeze_inputs=True)
    assert sum(count_operators(result).values()) < sum(count_operators(model).values())
