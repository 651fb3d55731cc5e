"""`graph.fold_constants()` in a user's step makes none of the mistakes of graphsurgeon's own."""

from copy import deepcopy

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from pipeline.errors import BuildError
from pipeline.graph.surgeon import as_graph
from pipeline.steps.fold_constants import fold_constants
from tests.graph.surgeon.editing import edited, weights
from tests.models import operators, parse, with_functions, with_weights
from tests.node_cases import assert_folded_alike, runnable_cases
from tests.oracle import run
from tests.real_models import EXPORTS, real
from tests.runner import apply_step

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


def test_the_step_and_the_method_leave_the_same_nodes():
    source = onnx.load(real("ultraface-rfb-320"))
    by_step, by_method = apply_step(fold_constants, source), folded(source)
    assert list(by_method.graph.node) == list(by_step.graph.node)
    assert len(by_step.graph.node) == 163 < len(source.graph.node)
    feed = EXPORTS["ultraface-rfb-320"]
    for name, expected in run(source, feed).items():
        np.testing.assert_array_equal(run(by_method, feed)[name], expected, strict=True)


BRANCHING = """g (float[6, 4] x, float w) => (float[6, 4] y) <bool c = {1}, float w = {3}, float k = {2}> {
    y = If(c) <then_branch = t () => (float[6, 4] a) { n = Neg(k)  v = Abs(w)  a = Sum(x, n, v) },
               else_branch = e () => (float[6, 4] b) { m = Exp(k)  b = Mul(x, m) }> }"""


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, ["Abs", "Sum", "Identity"]),
        ({"recurse_subgraphs": False}, ["Neg", "Abs", "Sum", "Identity"]),
        ({"should_exclude_node": lambda node: node.op == "Neg"}, ["Neg", "Abs", "Sum", "Identity"]),
        ({"flatten_subgraphs": False}, ["If"]),
    ],
)
def test_the_options_reach_into_branches(options, left):
    assert operators(folded(parse(BRANCHING), **options).graph) == left


def test_a_subgraph_or_a_function_can_be_folded_by_itself():
    result = edited(parse(BRANCHING), lambda graph: graph.nodes[0].attrs["then_branch"].fold_constants().cleanup())
    assert [operators(branch.g) for branch in result.graph.node[0].attribute] == [["Abs", "Sum"], ["Exp", "Mul"]]
    model = with_functions("""g (float[6, 4] x) => (float[6, 4] y) { y = local.f(x) }
        <local> f (i) => (o) { k = Constant<value_float = 2.0>()  n = Neg(k)  o = Mul(i, n) }""")
    result = edited(model, lambda graph: graph.functions[0].fold_constants().cleanup())
    assert operators(result.functions[0]) == ["Constant", "Mul"]


def test_shapes_stay_if_the_caller_says_so():
    model = parse("g (float[6, 4] x) => (int64[2] y) { y = Shape(x) }")
    assert operators(folded(model, fold_shapes=False).graph) == ["Shape"]


def test_the_objects_that_the_caller_holds_are_folded_and_keep_their_names():
    with as_graph(parse("g (float x) => (float y) <float k = {2}> { n = Neg(k)  y = Mul(x, n) }")) as view:
        graph, tensors = view.graph, view.graph.tensors()
        unread = gs.Variable("n")
        graph.nodes.append(gs.Node("Abs", inputs=[tensors["n"]], outputs=[unread]))
        graph.fold_constants()
        assert graph.nodes[1].inputs[1] is tensors["n"]
        assert [(tensor.name, tensor.values) for tensor in (tensors["n"], unread)] == [("n", -2), ("n", 2)]


def test_a_tensor_that_was_made_an_input_has_the_shape_that_the_step_gave_it():
    def cut(graph):
        graph.inputs = [graph.tensors()["r"].to_variable(np.float32, ["n", 4])]
        graph.fold_constants().cleanup()

    result = edited(parse("g (float[6, 4] x) => (int64[2] y) { r = Relu(x)  y = Shape(r) }"), cut)
    assert operators(result.graph) == ["Shape"]
