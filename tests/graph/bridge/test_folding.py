"""`graph.fold_constants()` in a user's step makes none of the mistakes of graphsurgeon's own."""

from copy import deepcopy

import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.graph.surgeon import as_graph
from tests.graph.bridge.editing import edited, weights
from tests.models import operators, parse, with_functions, with_weights
from tests.node_cases import assert_folded_alike, runnable_cases
from tests.oracle import run

X = np.arange(24, dtype=np.float32).reshape(6, 4)


def folded(model, **options):
    return edited(model, lambda graph: graph.fold_constants(**options).cleanup())


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("g (float[6, 4] x) => (int64[1] y) { y = Shape<start = 1>(x) }", []),
        ("g (float[n, 4] x) => (int64 y) <int64 i = {-1}> { s = Shape(x)  y = Gather(s, i) }", []),
        ("g (float[n, 4] x) => (int64 y) <int64 i = {0}> { s = Shape(x)  y = Gather(s, i) }", ["Shape", "Gather"]),
        (
            "g (float[n, 4] x) => (int64[1] y) <int64[1] a = {1}, int64[1] b = {9}> "
            "{ s = Shape(x)  y = Slice(s, a, b) }",
            [],
        ),
        (
            "g (float[n, 4] x) => (int64[2] y) <float[1, 4] traced> { traced = Relu(x)  y = Shape(traced) }",
            ["Relu", "Shape"],
        ),
        (
            """g (float[n, 4] x) => (int64[2] y) <float half = {0.5}, int64[2] s> {
                s = Shape(x)  f = Cast<to = 1>(s)  h = Mul(f, half)  y = Cast<to = 7>(h) }""",
            ["Shape", "Cast", "Mul", "Cast"],
        ),
        (
            "g (float[6, 4] x) => (float[6, 4] y) { h = Constant<value_float = 0.5>()  q = Mul(h, h)  y = Mul(x, q) }",
            ["Mul"],
        ),
        (
            """g (float[6, 4] x) => (float[6, 4] y) <bool c = {0}> {
                y = If(c) <then_branch = t () => (float[6, 4] a) { a = Abs(x) },
                           else_branch = e () => (float[6, 4] b) <float k = {2}> { n = Neg(k)  b = Mul(x, n) }> }""",
            ["Mul", "Identity"],
        ),
    ],
)
def test_results_stay_the_same(text, left):
    model = parse(text)
    result = folded(model)
    assert operators(result.graph) == left
    np.testing.assert_array_equal(run(result, {"x": X})["y"], run(model, {"x": X})["y"], strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "g () => (float[2] y) { y = RandomNormal<shape = [2]>() }",
        "g (float w) => (float y) <float w = {1}> { y = Neg(w) }",
        "g () => (float[1024, 1024] y) <int64[2] s = {1024, 1024}> { z = ConstantOfShape(s)  y = Exp(z) }",
        "g () => (float[2] y) <int8[2] q = {1, 2}, float s = {0.5}> { y = DequantizeLinear(q, s) }",
    ],
)
def test_random_numbers_overridable_weights_large_fills_and_quantized_weights_stay(text):
    assert folded(parse(text)) == parse(text)


def test_what_cannot_be_computed_holds_back_nothing_else():
    model = parse(
        """g () => (float[n] y, float z, float[32, 32] t) <float k = {2}, int64[1] s = {7}> {
        a = Neg(k)  y = Reshape(a, s)  z = vendor.Op(a)  t = Transpose(w) }""",
        domains=["vendor"],
    )
    lazy = np.arange(1024, dtype=np.float32).reshape(32, 32)
    result = folded(with_weights(model, w=lazy))
    assert operators(result.graph) == ["Reshape", "Op"]
    np.testing.assert_array_equal(weights(result.graph)["t"], lazy.T)
    with pytest.raises(BuildError, match='onnxruntime cannot compute Reshape writing "y"'):
        folded(model, error_ok=False)


def test_the_size_threshold_and_the_exclusion_are_honoured():
    model = parse("g () => (float[4] y, float z) <float[4] w = {1, 2, 3, 4}, float k = {2}> { y = Neg(w)  z = Abs(k) }")
    assert operators(folded(model, size_threshold=8).graph) == ["Neg"]
    assert operators(folded(model, should_exclude_node=lambda node: node.op == "Abs").graph) == ["Abs"]


def test_a_function_is_folded_up_to_its_callers_attributes():
    model = with_functions("""g (float[6, 4] x) => (float[6, 4] y) { y = local.f<gain = 3.0>(x) }
        <local> f <gain> (i) => (o) {
            g = Constant<value_float: float = @gain>()  k = Constant<value_float = 2.0>()
            n = Neg(k)  m = Mul(g, n)  o = Mul(i, m) }""")
    result = folded(model)
    assert operators(result.functions[0]) == ["Constant", "Constant", "Mul", "Mul"]
    np.testing.assert_array_equal(run(result, {"x": X})["y"], X * -6)


def test_a_long_chain_on_one_shared_constant_is_folded():
    chain = " ".join(f"t{index + 1} = Add(t{index}, t0)" for index in range(1200))
    result = folded(parse(f"g () => (int64 t1200) <int64 t0 = {{1}}> {{ {chain} }}"))
    assert weights(result.graph) == {"t1200": 1201}


@pytest.mark.slow
def test_folding_onnxs_node_tests_changes_no_result():
    cases, emptied = runnable_cases(frozen=True)[::3], 0
    for name, original, _, expected in cases:
        model = deepcopy(original)
        with as_graph(model) as view:
            view.graph.fold_constants().cleanup()
        onnx.checker.check_model(model, full_check=True)
        assert_folded_alike(name, original, run(model, {}), expected)
        emptied += not model.graph.node
    assert emptied > 0.8 * len(cases) > 200
