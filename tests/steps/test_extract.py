import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.extract import extract
from tests.models import names_of, parse, record, shapes_of
from tests.oracle import assert_same, run_as_declared, values_of
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.float32([[1, -2], [-3, 4]])


def chain():
    return parse("""g (float[batch, 2] x, float[batch, 2] skip) => (float[batch, 2] y)
        <float[2] first = {2, 3}, float[2] second = {5, 7}> {
        [stem] a = Mul(x, first)  [act] hidden = Relu(a)  [head] c = Mul(hidden, second)  [tail] y = Add(c, skip) }""")


@pytest.mark.parametrize(
    ("parameters", "inputs", "nodes", "weights"),
    [
        ({"inputs": ["a"], "outputs": ["c"]}, ["a"], ["act", "head"], ["second"]),
        ({"inputs": ["node:stem"], "outputs": ["hid*"]}, ["a"], ["act"], []),
        ({"outputs": ["hidden"]}, ["x"], ["stem", "act"], ["first"]),
        ({"inputs": ["skip", "c"]}, ["skip", "c"], ["tail"], []),
        ({"inputs": ["x", "first"], "outputs": ["a"]}, ["x", "first"], ["stem"], []),
        ({"inputs": ["a"], "outputs": ["a", "hidden"]}, ["a"], ["act"], []),
        ({}, ["x", "skip"], ["stem", "act", "head", "tail"], ["first", "second"]),
    ],
)
def test_keeps_just_the_part_between(parameters, inputs, nodes, weights):
    result = apply_step(extract, chain(), **parameters)
    graph = result.graph
    assert [names_of(part) for part in (graph.input, graph.node, graph.initializer)] == [inputs, nodes, weights]
    feeds = {"x": X, "skip": -X}
    expected = values_of(chain(), feeds, names_of(graph.output))
    assert_same(run_as_declared(result, values_of(chain(), feeds, inputs)), expected)


def test_the_cut_has_the_shapes_of_the_inputs_and_not_of_a_trace():
    source = record(record(chain(), a=[1, 2], c=[1, 2]), a=[1, 2])
    graph = apply_step(extract, source, inputs=["a"], outputs=["c"]).graph
    assert shapes_of([*graph.input, *graph.output]) == {"a": ["batch", 2], "c": ["batch", 2]}
    assert not graph.value_info


def test_a_listed_input_that_nothing_reads_stays_with_a_warning():
    result, report = apply_reporting(extract, chain(), inputs=["a", "hidden"], outputs=["c"])
    assert (names_of(result.graph.input), names_of(result.graph.node)) == (["a", "hidden"], ["head"])
    assert 'no output depends on "a"' in report.warnings[0]


def test_one_output_of_a_node_can_be_fed_while_the_other_is_computed():
    source = parse("g (float[4] x) => (float[2] y) { left, right = Split(x)  y = Sub(left, right) }")
    result = apply_step(extract, source, inputs=["x", "right"])
    assert run_as_declared(result, {"x": X.ravel(), "right": np.float32([10, 20])})["y"].tolist() == [-9, -22]


@pytest.mark.parametrize("ir", [3, 8])
def test_initializers_among_the_inputs_stay_so_if_they_are_read(ir):
    text = """g (float[2] x, float[2] v, float[2] w) => (float[2] y) <float[2] v = {2, 3}, float[2] w = {5, 7}> {
        a = Mul(x, v)  y = Mul(a, w) }"""
    result = apply_step(extract, parse(text, 8, ir), inputs=["a"])
    assert (names_of(result.graph.input), names_of(result.graph.initializer)) == (["a", "w"], ["w"])
    assert run_as_declared(result, {"a": X[0]})["y"].tolist() == [5, -14]


def test_a_cut_that_misses_an_input_shows_the_way_to_it():
    with pytest.raises(BuildError, match=r'still needs "x".*\n  "y" depends on it, by way of "a", "hidden"'):
        apply_step(extract, chain(), inputs=["skip"])


def test_an_input_that_only_a_subgraph_reads_is_needed():
    source = parse("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Neg(x) }, else_branch = e () => (float[2] b) { b = Abs(x) }> }""")
    with pytest.raises(BuildError, match='still needs "x"'):
        apply_step(extract, source, inputs=["c"])


@pytest.mark.parametrize("parameter", ["inputs", "outputs"])
def test_a_name_that_is_not_in_the_graph_is_an_error(parameter):
    with pytest.raises(BuildError, match='did you mean "hidden"'):
        apply_step(extract, chain(), **{parameter: ["hiden"]})


@given(wired_graphs(), st.data())
def test_any_cut_computes_the_same_from_the_values_at_its_inputs(wired, data):
    some = st.lists(st.sampled_from(wired.layers), min_size=1, max_size=3, unique=True)
    inputs, outputs = [*data.draw(some), *wired.feeds], data.draw(some)
    result = apply_step(extract, wired.model, inputs=inputs, outputs=outputs)
    feeds = values_of(wired.model, wired.feeds, inputs)
    assert_same(run_as_declared(result, feeds), values_of(wired.model, wired.feeds, outputs))
    assert {name for node in result.graph.node for name in node.output}.isdisjoint(inputs)
