import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.steps.slim import slim
from tests.models import parse, record
from tests.oracle import assert_same, run, run_as_declared
from tests.real_models import EXPORTS, real
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.random.default_rng(0).standard_normal((3, 2, 4), np.float32)
CONV_NORM = """g (float[n, 2, 4] x, float unread) => (float[n, 2, 4] y)
    <float[2, 2, 1] w = {1, 2, 3, 4}, float[2] gain = {2, 3}, float[2] shift = {1, -1}, float[2] spread = {4, 9}> {
    c = Conv(x, w)  b = BatchNormalization(c, gain, shift, shift, spread)  i = Identity(b)  [last] y = Tanh(i) }"""
FEEDS = {"x": X, "unread": np.array(0, np.float32)}


@pytest.mark.slow
def test_it_fuses_and_drops_nodes_and_loses_nothing_else():
    model = parse(CONV_NORM)
    model.doc_string = model.domain = model.graph.input[0].doc_string = model.graph.node[-1].doc_string = "kept"
    for owner in (model, model.graph, model.graph.node[-1]):
        owner.metadata_props.add(key="owner", value="us")
    result, report = apply_reporting(slim, model)
    assert count_operators(result) == {"Conv": 1, "Tanh": 1}
    assert report.changed == ["went from 4 to 2 nodes"]
    assert_same(run(result, FEEDS), run(model, FEEDS))
    assert (result.graph.node[-1].doc_string, len(result.graph.node[-1].metadata_props)) == ("kept", 1)
    for each in (model, result):
        del each.graph.node[:], each.graph.initializer[:]
    assert result == model


def test_an_overridable_weight_stays_so_with_a_warning():
    model = parse(CONV_NORM.replace("float unread", "float unread, float[2] gain"))
    result, report = apply_reporting(slim, model)
    assert "freeze_inputs" in report.warnings[0]
    for feeds in (FEEDS, FEEDS | {"gain": np.float32([0.1, -0.2])}):
        assert_same(run(result, feeds), run(model, feeds))


def test_before_ir_4_a_weight_among_the_inputs_is_constant():
    model = parse(
        "g (float[3, 2, 4] x, float w) => (float[3, 2, 4] y) <float w = {3}> { n = Neg(w)  y = Mul(x, n) }", 8, 3
    )
    result = apply_step(slim, model)
    assert count_operators(result) == {"Mul": 1}
    assert_same(run(result, {"x": X}), run(model, {"x": X}))


def test_an_opset_too_old_for_onnxslim_is_raised():
    text = "g (float[3, 2, 4] x) => (float[3, 2, 4] y) { i = Identity(x)  r = Relu(i)  y = Add(r, x) }"
    result, report = apply_reporting(slim, parse(text, 6, 3))
    assert report.changed == ["raised the opset from 6 to 7, which onnxslim needs", "went from 3 to 2 nodes"]
    np.testing.assert_array_equal(run(result, {"x": X})["y"], np.maximum(X, 0) + X)
    with pytest.raises(BuildError, match="slim needs opset 7"):  # no shapes are inferred in opset 1
        apply_step(slim, parse(text, 1, 3))


def test_an_output_declared_with_a_false_rank_does_not_stop_it():
    model = parse("g (float[3, 2, 4] x) => (float[1] y) { i = Identity(x)  y = ReduceL1<keepdims = 0>(i) }", 16)
    result = apply_step(slim, model)
    assert count_operators(result) == {"ReduceL1": 1} and result.graph.output == model.graph.output


def test_a_shape_left_over_from_a_trace_is_not_believed():
    text = "g (float[n, 2, 4] x) => (float[n, 2, 4] y) { t = Relu(x)  s = Shape(t)  f = Flatten(x)  y = Reshape(f, s) }"
    np.testing.assert_array_equal(run(apply_step(slim, record(parse(text), t=[1, 2, 4])), {"x": X})["y"], X)


def test_random_operators_are_neither_frozen_nor_merged_and_hold_back_no_folding():
    model = parse("""g (float[4] x) => (float[4] y) <float k = {2}, float p = {0.5}, bool on = {1}> {
        a = RandomNormal<shape = [4]>()  b = RandomUniformLike(x)  c = RandomUniformLike(x)  d = Dropout(x, p, on)
        n = Neg(k)  y = Sum(a, b, c, d, n) }""")
    result = apply_step(slim, model)
    assert count_operators(result) == {"Dropout": 1, "RandomNormal": 1, "RandomUniformLike": 2, "Sum": 1}
    assert (result.graph.input, result.opset_import) == (model.graph.input, model.opset_import)


def test_a_large_fill_is_not_expanded():
    model = parse("""g (float x) => (float[1024, 1024] y) <int64[2] s = {1024, 1024}> {
        z = ConstantOfShape<value = float[1] {2}>(s)  y = Mul(z, x) }""")
    assert apply_step(slim, model).ByteSize() < 1000


def test_without_the_extra_it_says_which(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxslim", None)
    with pytest.raises(BuildError, match=r'(?s)slim needs the "slim" extra.*pip install "\.\[slim\]"'):
        apply_step(slim, parse(CONV_NORM))


@settings(max_examples=40)
@given(wired_graphs())
@pytest.mark.slow
def test_random_graphs_keep_their_results_and_their_interface(wired):
    result = apply_step(slim, wired.model)
    assert (result.graph.input, result.graph.output) == (wired.model.graph.input, wired.model.graph.output)
    for feeds in (wired.feeds, wired.feeds | {"flag": np.array(not wired.feeds["flag"])}):
        assert_same(run_as_declared(result, feeds), run(wired.model, feeds))


@pytest.mark.parametrize("name", ["minilm", "silero-vad", "ultraface-rfb-320"])
@pytest.mark.slow
def test_real_exports_shrink_and_keep_their_results(name):
    model = onnx.load(real(name))
    result = apply_step(slim, model)
    assert sum(count_operators(result).values()) < 0.8 * sum(count_operators(model).values())
    assert_same(run(result, EXPORTS[name]), run(model, EXPORTS[name]))
