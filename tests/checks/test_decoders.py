"""A decoder is fed what it gets in use: lengths that add up, any token, an empty past and one new token."""

import numpy as np
import pytest

from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.guess import Guess, choose_sizes
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import HARMLESS, build, check, failure, replaced_by
from tests.models import parse, with_functions, with_noise

NAMES = [("past_length", '"past_length + length"'), ("past_length", "total_length"), ("p", '"p + length"')]


def decoder(past, total, hidden="hidden = Tanh(x)"):
    return parse(f"""g (float[batch, length, 4] x, float[batch, {past}, 4] keys, float[batch, {total}] attention_mask)
        => (float[batch, a, 4] present, float[batch, length, 4] hidden, float[batch, a] seen) {{
        present = Concat<axis = 1>(keys, x)  top = ReduceMax<axes = [2], keepdims = 0>(present)
        seen = Mul(top, attention_mask)  {hidden} }}""")


def reading(tensor, row):
    return f"""at = Constant<value_ints = [{row}]>()  row = Gather<axis = 1>({tensor}, at)
        zero = Sub(row, row)  same = Add(x, zero)  hidden = Tanh(same)"""


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize(("edit", "size"), [(reading("keys", -1), "[2, 0, 4]"), (reading("x", 1), "[2, 1, 4]")])
def test_an_empty_past_and_one_new_token_are_run(tmp_path, names, edit, size):
    assert size in failure(tmp_path, decoder(*names), replaced_by(decoder(*names, edit))).details[0]


@pytest.mark.parametrize("names", NAMES)
def test_the_backends_runtime_gets_both_sizes(tmp_path, names):
    result = check_equivalence(*build(tmp_path, decoder(*names), to_fp16))
    assert result.verdict().name == "close"
    prompt, token = (
        [feed[name].shape[1] for name in ("keys", "x", "attention_mask")] for feed in result.trial.feeds[-2:]
    )
    assert prompt == [0, 8, 8] and token == [token[0], 1, token[0] + 1]


def test_a_size_that_the_source_does_not_take_is_not_asked_of_the_artifact(tmp_path):
    record = check(tmp_path, decoder(*NAMES[0], reading("keys", -1)), HARMLESS)
    assert record["verdict"] == "identical" and "the source does not run at" in record["notes"][0]


@pytest.mark.parametrize(
    ("total", "dims", "sizes"),
    [
        ("past_n + n", {"past_n": 20, "n": 1}, (20, 1, 21)),
        ("n+past_n", {"n": 3}, (4, 3, 7)),
        ("past_n + 1", {"past_n": 9, "n": 1}, (9, 1, 10)),
        ("total_n", {"past_n": 20, "n": 2}, (20, 2, 22)),
        ("past_n + n", {"past_n + n": 32, "n": 1}, (31, 1, 32)),
    ],
)
def test_an_axis_named_as_a_sum_gets_that_sum(total, dims, sizes):
    chosen = choose_sizes({"mask": [1, total], "keys": [1, "past_n"], "ids": [1, "n"]}, dims, Guess(1, 64))
    assert tuple(chosen[name][1] for name in ("keys", "ids", "mask")) == sizes


def test_a_sum_follows_the_sizes_that_verify_names(tmp_path):
    record = check(tmp_path, decoder(*NAMES[0]), HARMLESS, sizes=[{"length": 5, "past_length": 30}])
    assert record["verdict"] == "identical" and '"attention_mask" [2, 35]' in record["inputs"]


@pytest.mark.parametrize(
    "body",
    [
        """on = Constant<value = bool {1}>()  y = If(on) <
            then_branch = t () => (float[b, n, 2] p) { p = Gather(E, ids) },
            else_branch = e () => (float[b, n, 2] q) { i = Identity(ids)  q = Gather(E, i) }> }""",
        "y = local.embed(E, ids) }\n<local>\nembed (table, at) => (rows) { rows = Gather(table, at) }",
        """once = Constant<value_int = 1>()  last, all = Loop(once, "", ids) <body = b (int64 i, bool c, int64[b, n] at)
            => (bool on, int64[b, n] next, float[b, n, 2] rows) {
            on = Identity(c)  next = Identity(at)  rows = Gather(E, at) }>
            y = ReduceMax<keepdims = 0>(all, first) }""",
    ],
)
def test_token_ids_cover_their_table_wherever_it_is_read(tmp_path, body):
    text = f"g (int64[b, n] ids) => (float[b, n, 2] y) <int64[1] first = {{0}}> {{ {body}"
    trial = check_equivalence(*build(tmp_path, with_noise(with_functions(text), E=(5000, 2)), HARMLESS)).trial
    ids = trial.feeds[0]["ids"]
    assert (ids.min(), ids.max()) == (0, 4999) and np.unique(ids // 500).size == 10
