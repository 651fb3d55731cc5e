import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.rename import rename
from tests.models import names_of, parse, record
from tests.oracle import assert_same, run, run_as_declared
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.float32([1, -2])
BRANCHES = """g (float[2] x, bool c) => (float[2] y) {
    y = If(c) <then_branch = t () => (float[2] a) { inner = Neg(x)  a = Relu(inner) },
               else_branch = e () => (float[2] b) { b = Abs(x) }> }"""


def difference():
    return parse("g (float[2] x, float[2] z) => (float[2] y) { [minus] logits = Sub(x, z)  y = Relu(logits) }")


def test_renames_inputs_outputs_and_inner_tensors_but_no_node():
    names = {"x": "image", "logits": "minus", "y": "scores:0"}
    result, report = apply_reporting(rename, difference(), names=names)
    assert [(node.name, node.input, node.output) for node in result.graph.node] == [
        ("minus", ["image", "z"], ["minus"]),
        ("", ["minus"], ["scores:0"]),
    ]
    assert_same(run_as_declared(result, {"image": X, "z": -X}), {"scores:0": np.float32([2, 0])})
    assert report.renamed == names


def test_two_names_can_be_swapped():
    result = apply_step(rename, difference(), names={"x": "z", "z": "x"})
    assert names_of(result.graph.input) == ["z", "x"]
    assert run(result, {"z": X, "x": -X})["y"].tolist() == [2, 0]


def test_no_change_is_no_error():
    result, report = apply_reporting(rename, difference(), names={"x": "x"})
    assert (result, report.changed) == (difference(), [])


def test_subgraphs_follow_and_their_own_tensors_can_be_renamed():
    result = apply_step(rename, parse(BRANCHES), names={"x": "in", "inner": "negated"})
    assert result.graph.node[0].attribute[0].g.node[0].output == ["negated"]
    for condition, expected in ((True, [0, 2]), (False, [1, 2])):
        assert run_as_declared(result, {"in": X, "c": np.array(condition)})["y"].tolist() == expected


@pytest.mark.parametrize("ir", [3, 8])
def test_an_initializer_that_is_an_input_stays_both(ir):
    source = parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {3, 4}> { y = Mul(x, w) }", 8, ir)
    result = apply_step(rename, source, names={"w": "gain"})
    assert (names_of(result.graph.input), names_of(result.graph.initializer)) == (["x", "gain"], ["gain"])
    assert run_as_declared(result, {"x": X})["y"].tolist() == [3, -8]


def test_records_follow_and_a_leftover_does_not_describe_the_newcomer():
    source = record(record(difference(), logits=[2], long_gone=[7, 7]), logits=[2])
    source.graph.quantization_annotation.add(tensor_name="logits").quant_parameter_tensor_names.add(key="S", value="z")
    result = apply_step(rename, source, names={"logits": "long_gone", "z": "scale"})
    assert [value.type for value in result.graph.value_info] == [source.graph.value_info[0].type] * 2
    assert names_of(result.graph.value_info) == ["long_gone"] * 2
    (annotation,) = result.graph.quantization_annotation
    assert (annotation.tensor_name, annotation.quant_parameter_tensor_names[0].value) == ("long_gone", "scale")


def test_a_sparse_initializer_is_renamed():
    source = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([1]))
    source.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2]))
    assert run(apply_step(rename, source, names={"w": "offset"}), {"x": X})["y"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"iner": "a2"}, 'unknown tensor "iner"\n.*did you mean "inner"'),
        ({"": "a2"}, 'unknown tensor ""'),
        ({"x": "y"}, 'cannot rename "x" to "y": another tensor has that name'),
        ({"x": "y", "y": "y"}, "another tensor has that name"),
        ({"x": "inner"}, "another tensor has that name"),
        ({"x": "same", "c": "same"}, '"c" and "x" cannot share the name "same"'),
        ({"x": ""}, "is empty"),
    ],
)
def test_refuses_unknown_and_colliding_names(names, message):
    with pytest.raises(BuildError, match=message):
        apply_step(rename, parse(BRANCHES), names=names)


@given(wired_graphs(), st.data())
def test_any_shuffle_of_the_names_computes_the_same(wired, data):
    old = ["x", "z", "flag", "weight", "bias", *wired.layers]
    names = dict(zip(old, data.draw(st.permutations([*old, "new", "newer"])), strict=False))
    result = apply_step(rename, wired.model, names=names)
    expected = {names[name]: array for name, array in run(wired.model, wired.feeds).items()}
    assert_same(run_as_declared(result, {names[name]: array for name, array in wired.feeds.items()}), expected)
    assert result.functions == wired.model.functions
