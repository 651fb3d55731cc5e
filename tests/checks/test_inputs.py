"""What the source is fed, and what is said when that proves nothing."""

import re
from copy import deepcopy

import numpy as np
import pytest
import tomli

from tests.checks.chains import HARMLESS, PICKY, check, edit, evidence, failure, replaced_by, scale
from tests.models import dense_model, parse

RARE = parse("""g (float[4] x) => (float[n] y) <float high = {100}> {
    found = Greater(x, high)  y = Compress(x, found)
}""")


def advised(record):
    """The `verify` line of the reason, read as a manifest's."""
    return tomli.loads(re.search(r"add (verify = \{.*\}) with the right numbers", record["reason"])[1])["verify"]


def test_a_source_that_runs_on_no_guess_is_unverified_until_the_line_is_added(tmp_path):
    record = check(tmp_path, PICKY, HARMLESS)
    assert record["verdict"] == "unverified"
    assert "the source does not run on" in record["reason"]
    verify = advised(record)
    verify["shapes"]["x"] = [77]
    assert check(tmp_path, PICKY, HARMLESS, **verify)["verdict"] == "identical"


def test_the_line_is_valid_whatever_the_input_is_called(tmp_path):
    model = deepcopy(PICKY)
    model.graph.input[0].name = model.graph.node[0].input[0] = name = 'a "b":\\0 \x7f😀'
    assert list(advised(check(tmp_path, model))["shapes"]) == [name]


def test_outputs_that_are_all_empty_prove_nothing(tmp_path):
    record = check(tmp_path, RARE, HARMLESS, ranges={"x": [0, 1]})
    assert record["verdict"] == "unverified"
    assert "all empty" in record["reason"]
    assert "ranges" in advised(record)
    assert check(tmp_path, RARE, HARMLESS, ranges={"x": [0, 300]})["verdict"] == "identical"


def test_outputs_that_are_all_nan_prove_nothing(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { zero = Sub(x, x)  y = Div(zero, zero) }")
    assert check(tmp_path, model, HARMLESS)["verdict"] == "unverified"


def test_a_logarithm_gets_positive_inputs(tmp_path):
    record = check(tmp_path, parse("g (float[40] x) => (float[40] y) { y = Log(x) }"), HARMLESS)
    assert record["verdict"] == "identical"
    assert "from 0 to 1" in record["inputs"]


def test_indices_reach_every_row_of_their_table_and_no_further(tmp_path):
    text = "g (int64[b, n] ids) => (float[b, n] y) <float[5] table = {1, 2, 3, 4, %d}> { y = Gather(table, ids) }"
    failure(tmp_path, parse(text % 5), replaced_by(parse(text % 6)))
    assert set(np.load(evidence(tmp_path))["ids"].flat) == {0, 1, 2, 3, 4}


def test_a_lone_integer_is_not_zero(tmp_path):
    model = parse("g (float[1, n] x, int64[1] k) => (float[1, m] y, int64[1, m] i) { y, i = TopK(x, k) }")
    assert '"k" int64 [1], all 1' in check(tmp_path, model, HARMLESS)["inputs"]


def test_a_flag_is_tried_both_ways(tmp_path):
    text = """g (float[200] x, bool flag) => (float[200] y) { y = If(flag) <
        then_branch = t () => (float[200] a) { a = %s(x) }, else_branch = e () => (float[200] b) { b = %s(x) }> }"""
    for wrong in (("Neg", "Relu"), ("Relu", "Neg")):
        assert (
            "changed the results"
            in failure(tmp_path, parse(text % ("Relu", "Relu")), replaced_by(parse(text % wrong))).what
        )


@pytest.mark.parametrize(
    "graph",
    [
        "(string[2] x) => (string[2] y) { y = Identity(x) }",
        "(seq(float[3]) x) => (float[n] y) { y = ConcatFromSequence<axis = 0>(x) }",
        "(float[4] x) => (seq(float[1]) y) { y = SplitToSequence(x) }",
        "(double x) => (double y) { y = Neg(x) }",
        "(uint8[2, 3] x, bool[2, 3] c) => (uint8[2, 3] y) { y = Where(c, x, x) }",
        "() => (float[2] y) { y = Constant<value = float[2] {1, 2}>() }",
        "(float[2] x) => (float[2] x) { }",
    ],
)
def test_uncommon_interfaces_need_no_settings(tmp_path, graph):
    assert check(tmp_path, parse(f"g {graph}"), HARMLESS)["verdict"] == "identical"


def test_a_random_model_is_compared_on_the_same_draws(tmp_path):
    model = parse("""g (float[40] x) => (float[40] y) <float w = {3}> {
        h = Mul(x, w)  noise = RandomNormalLike(h)  y = Add(h, noise)
    }""")
    assert check(tmp_path, model, HARMLESS)["verdict"] == "identical"
    assert '"h"' in failure(tmp_path, model, scale("w")).what


def test_a_custom_operator_is_unverified_and_the_graph_before_it_is_still_watched(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) <float w = {3}> { h = Mul(x, w)  y = mine.Odd(h) }", domains=["mine"])
    assert "onnxruntime lacks Odd" in check(tmp_path, model, HARMLESS)["reason"]
    assert '"h"' in failure(tmp_path, model, scale("w")).what


def test_the_users_samples_find_what_noise_misses(tmp_path):
    clipping = replaced_by(parse("g (float[2] x) => (float[2] y) <float top = {1000}> { y = Min(x, top) }"))
    model = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    assert check(tmp_path, model, clipping, ranges={"x": [-3, 3]})["verdict"] == "identical"
    np.savez(tmp_path / "real.npz", x=[[1, 2], [3, 5000], [5, 6]])
    assert "differs by 4e+03" in failure(tmp_path, model, clipping, inputs=str(tmp_path / "real.npz")).what
    assert np.load(evidence(tmp_path))["x"].tolist() == [3, 5000]


def test_verify_sets_sizes_and_values(tmp_path):
    model = parse("g (float[n, 2] x, int64 k) => (float[n, 2] y) { f = Cast<to = 1>(k)  y = Mul(x, f) }")
    spoil = edit(lambda model: setattr(model.graph.node[1], "op_type", "Add"))
    failure(tmp_path, model, spoil, dims={"n": 5}, ranges={"x": [10, 11]}, values={"k": 7})
    fed = np.load(evidence(tmp_path))
    assert (fed["x"].shape, fed["k"].item()) == ((5, 2), 7)
    assert 10 <= fed["x"].min() <= fed["x"].max() <= 11


@pytest.mark.parametrize(
    ("verify", "message"),
    [
        ({"shapes": {"input": [1, 32]}}, 'unknown input in verify "input"'),
        ({"dims": {"bach": 1}}, 'did you mean "batch"'),
        ({"shapes": {"x": [1, 31]}}, "that input takes [batch, 32]"),
        ({"ranges": {"x": [0, float("inf")]}}, "no range of float32"),
        ({"values": {"x": "text"}}, "no float32 tensor"),
        ({"inputs": __file__}, "is not an .npz file"),
    ],
)
def test_a_mistake_in_verify_is_an_error(tmp_path, verify, message):
    assert message in str(failure(tmp_path, dense_model(), **verify))


def test_a_huge_input_is_not_allocated(tmp_path):
    record = check(tmp_path, dense_model(), dims={"batch": 10**9})
    assert record["verdict"] == "unverified"
    assert "the inputs hold more than" in record["reason"]


def test_a_custom_operator_with_a_known_name_is_unverified_and_no_crash(tmp_path):
    model = parse("g (int64[4] x) => (float[4] y) { a = Cast<to = 1>(x)  y = v.GatherTop(a) }", domains=["v"])
    assert check(tmp_path, model, HARMLESS)["verdict"] == "unverified"


@pytest.mark.parametrize(
    ("graph", "says"),
    [
        ("(int64[3] x, float[3] e) => (int64[3] y) { y = Pow(x, e) }", '"e" float32 [3], the values 2, 1, 3'),
        (
            '(float[1, 1, 4, 4] x, int64[4] sizes) => (float[1, 1, 3, 2] y) { y = Resize(x, "", "", sizes) }',
            "1, 1, 3, 2",
        ),
        (
            '(float[1, 3, 4, 4] x, int64[4] s) => (float[1, 3, h, w] y) { r = Relu(x)  y = Resize(r, "", "", s) }',
            "1, 3, 8, 8",
        ),
        ('(float[1, 3, 4, 4] x, float[4] s) => (float[1, 3, h, w] y) { y = Resize(x, "", s) }', "1, 1, 2, 2"),
        ("(float[2, 6] x, int32[2] s) => (float[3, 4] y) { t = Cast<to = 7>(s)  y = Reshape(x, t) }", "values 3, 4"),
        ("(int64[3] shape) => (float[a, b, c] y) { y = ConstantOfShape(shape) }", "values 4, 4, 4"),
        ("(int32[40] x, int32[40] d) => (int32[40] y) { y = Div(x, d) }", '"d" int32 [40], from 1 to 9'),
        ("(float[2, 3, 4] x, int64[2] a) => (float[p, q, r] y) { y = ReduceSum(x, a) }", "values 0, 1"),
        ("(float[8] x, float sample_rate) => (float[8] y) { y = Mul(x, sample_rate) }", "all 16000"),
        ("(float[2, 8] state) => (float[2, 8] y) { y = Tanh(state) }", "from -0.1 to 0.1"),
    ],
)
def test_an_input_with_a_role_gets_values_that_suit_it(tmp_path, graph, says):
    record = check(tmp_path, parse(f"g {graph}"), HARMLESS)
    assert record["verdict"] == "identical" and says in record["inputs"]
