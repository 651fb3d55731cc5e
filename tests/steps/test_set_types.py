import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.steps.set_types import set_types
from tests.models import names_of, parse, shapes_of
from tests.runner import apply_reporting, apply_step
from tests.steps.references import assert_follows_reference


def lookup(opset=17, ir=8):
    return parse(
        """g (int64[n] ids, float[n] x, float[3] table = {0.5, 1.5, 2.5}) => (float[n] y, float[n] z) {
            y = Gather(table, ids)  z = Add(y, x) }""",
        opset,
        ir,
    )


@pytest.mark.parametrize(("opset", "ir"), [(7, 3), (21, 10)])
def test_casts_at_the_boundary_only(opset, ir):
    types = {"ids": "int32", "x": "float16", "y": "uint8"}
    result = apply_step(set_types, lookup(opset, ir), types=types)
    feeds = {"ids": np.int32([2, 0]), "x": np.float16([1, 2])}
    found = assert_follows_reference(set_types, lookup(opset, ir), result, feeds, types=types)
    np.testing.assert_array_equal(found["y"], np.uint8([2, 0]), strict=True)
    np.testing.assert_array_equal(found["z"], np.float32([3.5, 2.5]), strict=True)
    assert names_of(result.graph.input) == ["ids", "x", "table"]
    assert shapes_of(result.graph.output) == {"y": ["n"], "z": ["n"]}


def test_a_subgraph_reads_the_old_type():
    source = parse(
        """g (bool c, int64[2] x) => (int64[2] y) {
            y = If(c) <then_branch = a () => (int64[2] p) { p = Neg(x) },
                       else_branch = b () => (int64[2] q) { q = Identity(x) }> }"""
    )
    types = {"c": "uint8", "x": "int32", "y": "float32"}
    result, feeds = apply_step(set_types, source, types=types), {"c": np.array(7, np.uint8), "x": np.int32([1, 2])}
    assert assert_follows_reference(set_types, source, result, feeds, types=types)["y"].tolist() == [-1, -2]


def test_the_same_type_changes_nothing():
    result, report = apply_reporting(set_types, lookup(), types={"ids": "int64"})
    assert (result, report.changed) == (lookup(), [])


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (lookup(), "id", 'did you mean "ids"'),
        (lookup(), "table", "unknown input or output"),
        (parse("g (string[1] x) => (string[1] y) { y = Identity(x) }"), "x", "no tensor of real numbers"),
        (parse("g (float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }"), "y", "no tensor of real numbers"),
        (parse("g (float[1] x) => (float[1] x, float[1] y) { y = Neg(x) }"), "x", "both an input and an output"),
    ],
)
def test_refuses(source, name, message):
    with pytest.raises(BuildError, match=message):
        apply_step(set_types, source, types={name: "int32"})


@pytest.mark.parametrize(
    ("text", "name", "too_small", "enough"),
    [
        ("(float[n,300] x) => (int64[n,1] y) { y = ArgMax<axis = 1>(x) }", "y", "uint8", "int16"),
        (
            "(float[n,3000] x) => (int64[n] y) { a = ArgMin<axis = 1>(x) y = Squeeze(a, one) }",
            "y",
            "float16",
            "float32",
        ),
        ("(float[n,200] x) => (int64[n,1] y) { v, y = TopK(x, one) }", "y", "int8", "uint8"),
        ("(int64[n] x) => (int64[n] y) { y = Gather(labels, x) }", "y", "uint8", "int8"),
        ("(float[n,3] x) => (float[n,3] y) { y = Softmax(x) }", "y", "uint8", "float16"),
        ("(float[n,3] x) => (float[n,3] y) { y = Sigmoid(x) }", "y", "bool", "float64"),
        ("(int64[n] x, float[50000] t) => (float[n] y) { i = Identity(x) y = Gather(t, i) }", "x", "int16", "uint16"),
    ],
)
def test_a_type_must_hold_all_that_the_graph_allows_for(text, name, too_small, enough):
    source = parse("g " + text.replace(" { ", " <int64[1] one = {1}, int64[2] labels = {-1, 90}> { "))
    assert apply_reporting(set_types, source, types={name: enough})[1].changed
    with pytest.raises(BuildError, match=f'{too_small} cannot hold "{name}"'):
        apply_step(set_types, source, types={name: too_small})
