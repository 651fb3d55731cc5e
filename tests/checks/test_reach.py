"""An edit that the samples do not reach is judged where it was made."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.checks.chains import change_weight, check, edit, failure, replaced_by
from tests.models import parse, with_noise

CONSTANTS = "<float zero = {0}, float six = {6}, float ten = {10}, float nine = {9}, int64 rate = {16000}>"
BRANCHES = "If(c) <then_branch = t () => (float[1, 8] p) { %s }, else_branch = e () => (float[1, 8] q) { %s }>"
INNER = "d = Less(m, nine)  p = If(d) <then_branch = u () => (float[1, 8] r) { r = Sin(h) }, else_branch = v () => "


def layer(body):
    """`h` stays within 1 on guessed inputs."""
    text = f"g (float[1, 8] x, int64 sr) => (float[1, 8] y) {CONSTANTS} {{ h = MatMul(x, w)  {body} }}"
    model = with_noise(parse(text), w=(8, 8))
    change_weight(model, "w", lambda values: values / np.abs(values).max() / 32)
    return model


def nested(op):
    inner = f"{INNER} (float[1, 8] s) {{ s = {op}(h) }}>"
    return f"m = ReduceMax<keepdims = 0>(h)  c = Equal(sr, rate)  y = {BRANCHES % (inner, 'q = Cos(h)')}"


WRONG = {
    "a ceiling": ("y = Relu(h)", "y = Clip(h, zero, six)"),
    "a guard that went": ("y = Min(h, six)", "y = Identity(h)"),
    "another threshold": ("b = Greater(h, ten)  y = Where(b, zero, h)", "b = Greater(h, nine)  y = Where(b, zero, h)"),
    "a tie": ("b = Greater(h, ten)  y = Where(b, zero, h)", "b = GreaterOrEqual(h, ten)  y = Where(b, zero, h)"),
    "behind a threshold": tuple(
        f"m = ReduceMean(h)  b = Greater(m, ten)  f = {op}(h)  y = Where(b, f, h)" for op in ("Neg", "Abs")
    ),
    "a branch": tuple(f"c = Equal(sr, rate)  y = {BRANCHES % ('p = Sin(h)', f'q = {op}(h)')}" for op in ("Cos", "Exp")),
    "an inner branch": (nested("Cos"), nested("Exp")),
    "a branch that went": (f"c = Equal(sr, rate)  y = {BRANCHES % ('p = Sin(h)', 'q = Cos(h)')}", "y = Sin(h)"),
}
SOUND = {
    "a second Relu": ("a = Relu(h)  y = Relu(a)", "a = Relu(h)  y = Identity(a)"),
    "a ceiling above a Sigmoid": ("a = Sigmoid(h)  y = Min(a, six)", "y = Sigmoid(h)"),
    "another spelling": ("y = Relu(h)", "y = Max(h, zero)"),
    "in a branch": tuple(
        f"c = Equal(sr, rate)  y = {BRANCHES % ('p = Sin(h)', body)}" for body in ("q = Relu(h)", "q = Max(h, zero)")
    ),
}
ROUNDING = {
    "Softmax": ("a = Mul(h, six)  b = Div(a, ten)  y = Softmax(b)", "k = Div(six, ten)  b = Mul(h, k)  y = Softmax(b)"),
    "Sin": ("a = Mul(h, six)  b = Mul(a, nine)  y = Sin(b)", "k = Mul(six, nine)  b = Mul(h, k)  y = Sin(b)"),
    "Softplus": ("e = Exp(h)  one = Div(six, six)  a = Add(e, one)  y = Log(a)", "y = Softplus(h)"),
}


@pytest.mark.parametrize("name", WRONG)
def test_an_edit_that_no_guess_reaches_fails(tmp_path, name):
    old, new = map(layer, WRONG[name])
    assert "step 1 (planted) changed the results" in failure(tmp_path, old, replaced_by(new)).what


@pytest.mark.parametrize("name", ["a ceiling", "another threshold", "an inner branch"])
def test_rounding_excuses_none_of_them(tmp_path, name):
    old, new = map(layer, WRONG[name])
    assert "changed the results" in failure(tmp_path, old, replaced_by(new, "rounding")).what


@pytest.mark.parametrize("name", SOUND)
def test_an_edit_that_holds_for_all_values_passes(tmp_path, name):
    old, new = map(layer, SOUND[name])
    assert check(tmp_path, old, replaced_by(new))["verdict"] == "identical"


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_that_extreme_values_amplify_is_no_fault(tmp_path, name):
    old, new = map(layer, ROUNDING[name])
    assert check(tmp_path, old, replaced_by(new, "rounding"))["verdict"] in ("identical", "close")


def test_the_users_ranges_and_values_say_what_can_occur(tmp_path):
    old, new = map(layer, WRONG["a ceiling"])
    assert "ranges" in failure(tmp_path, old, replaced_by(new)).fix
    assert check(tmp_path, old, replaced_by(new), ranges={"x": [0, 1]})["verdict"] == "identical"
    old, new = map(layer, WRONG["a branch that went"])
    assert check(tmp_path, old, replaced_by(new), values={"sr": 16000})["verdict"] == "identical"


def test_the_ends_of_a_range_are_tried(tmp_path):
    text = f"g (float[400] x) => (float[400] y) {CONSTANTS} {{ m = ReduceMean(x)  a = %s  y = Mul(x, a) }}"
    old, new = parse(text % "Relu(m)"), parse(text % "Clip(m, zero, six)")
    assert "did not reach" in failure(tmp_path, old, replaced_by(new), ranges={"x": [0, 8]}).what


def tables(dtype, rows=5000):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = parse("g (int64[2] ids) => (float[2] y, float[2] z) { y = Gather(w, ids)  z = Gather(v, ids) }")
    for value in model.graph.output:
        value.type.tensor_type.elem_type = kind
    values = np.arange(rows) % 100 + 1
    values = values.astype(str).astype(object) if dtype is object else values.astype(dtype)
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name in "wv")
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, object])
def test_one_row_of_two_tables_is_found_in_any_type(tmp_path, dtype):
    def damage(model):
        for name in "wv":
            change_weight(model, name, lambda values: np.where(np.arange(len(values)) == 4001, values[0], values))

    assert "changed the results" in failure(tmp_path, tables(dtype), edit(damage)).what


def test_a_nan_is_found_in_a_table_that_is_too_long_to_sweep(tmp_path):
    def damage(model):
        change_weight(model, "w", lambda values: np.where(np.arange(len(values)) == 4001, np.nan, values))

    assert "nan instead of 2" in failure(tmp_path, tables(np.float32, rows=400_000), edit(damage)).what


def test_a_table_that_lost_its_last_row_fails(tmp_path):
    step = replaced_by(tables(np.float32, rows=999))
    assert "cannot run" in failure(tmp_path, tables(np.float32, rows=1000), step).what


def test_a_label_in_an_attribute_is_found(tmp_path):
    def encoder(last):
        node = helper.make_node(
            "LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", keys_strings=["a", "rare"], values_floats=[1.0, last]
        )
        x, y = (helper.make_tensor_value_info(*each, [40]) for each in (("x", onnx.TensorProto.STRING), ("y", 1)))
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)]
        return helper.make_model(helper.make_graph([node], "g", [x], [y]), opset_imports=opsets, ir_version=8)

    assert 'rare in "x"' in failure(tmp_path, encoder(2.0), replaced_by(encoder(3.0))).details[0]


def test_a_sound_edit_before_a_blank_output_is_shown_where_it_was_made(tmp_path):
    tail = "  b = Greater(a, ten)  y = Where(b, a, zero)"
    old, new = layer(f"a = Relu(h) {tail}"), layer(f"a = Max(h, zero) {tail}")
    assert check(tmp_path, old, replaced_by(new), proof=True)["verdict"] == "identical"


def integers(body):

    return parse(f"g (int64[8] x) => (int64[8] y) <int64 k = {{3}}> {{ {body} }}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y = Mod(x, k)", "y = Mod<fmod = 1>(x, k)"),
        ("y = Add(x, k)", "a = Cast<to = 1>(x)  b = Cast<to = 7>(a)  y = Add(b, k)"),
        ("y = Add(x, k)", "a = Cast<to = 5>(x)  b = Cast<to = 7>(a)  y = Add(b, k)"),
        ("a = Abs(x)  y = Add(a, k)", "y = Add(x, k)"),
    ],
)
def test_negative_and_large_integers_are_tried_unless_a_range_excludes_them(tmp_path, old, new):
    assert "did not reach" in failure(tmp_path, integers(old), replaced_by(integers(new))).what
    assert check(tmp_path, integers(old), replaced_by(integers(new)), ranges={"x": [0, 99]})["verdict"] == "identical"


def test_integers_may_pass_through_32_bits(tmp_path):
    new = integers("a = Cast<to = 6>(x)  b = Cast<to = 7>(a)  y = Add(b, k)")
    assert check(tmp_path, integers("y = Add(x, k)"), replaced_by(new))["verdict"] == "identical"


def test_an_integer_that_counts_is_not_made_negative(tmp_path):
    text = "g (int64[1] x) => (int64[n] y) <int64 one = {1}> { a = %s(x)  s = Squeeze(a)  y = Range(s, end, one) }"
    old, new = (parse(text.replace("<", "<int64 end = {50}, ") % op) for op in ("Abs", "Identity"))
    assert check(tmp_path, old, replaced_by(new))["verdict"] == "identical"


@pytest.mark.parametrize("test", ["b = IsNaN(a)", "b = IsInf(a)", "e = Equal(a, a)  b = Not(e)"])
def test_a_guard_against_missing_values_must_stay(tmp_path, test):
    text = f"g (float[8] x) => (float[8] y) {CONSTANTS} {{ a = Neg(x)  %s }}"
    old = parse(text % f"{test}  y = Where(b, zero, a)")
    assert "among the values" in failure(tmp_path, old, replaced_by(parse(text % "y = Identity(a)"))).details[0]
    respelled = parse(text % f"{test}  c = Not(b)  y = Where(c, a, zero)")
    assert check(tmp_path, old, replaced_by(respelled))["verdict"] == "identical"


def sliced(body):
    numbers = {"zero": 0, "one": 1, "cut": 512, "back": -512, "end": 2**62}
    constants = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in numbers.items())
    model = parse(f"g (float[1, t] x) => (float[1, u] y) <{constants}> {{ {body} }}")
    return with_noise(model, table=(1, 512)) if "table" in body else model


CUTS = [
    "s = Slice(x, zero, cut, one)",
    "s = Slice(x, back, end, one)",
    "n = Shape<start = 1>(x)  m = Min(n, cut)  s = Slice(x, zero, m, one)",
    "n = Size(x)  a = Squeeze(zero)  b = Squeeze(one)  r = Range(a, n, b)"
    "  m = Less(r, cut)  s = Compress<axis = 1>(x, m)",
]


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_that_only_long_inputs_meet_may_neither_come_nor_go(tmp_path, cut):
    whole, short = sliced("y = Tanh(x)"), sliced(f"{cut}  y = Tanh(s)")
    for old, new in ((whole, short), (short, whole)):
        assert '"x" of shape [1, 514]' in failure(tmp_path, old, replaced_by(new)).details[0]


def test_a_cut_where_the_table_of_positions_ends_changes_nothing(tmp_path):
    tail = "n = Shape<start = 1>(a)  p = Slice(table, zero, n, one)  y = Add(a, p)"
    old, new = sliced(f"a = Tanh(x)  {tail}"), sliced(f"{CUTS[0]}  a = Tanh(s)  {tail}")
    assert check(tmp_path, old, replaced_by(new))["verdict"] == "identical"


def test_an_infinite_limit_is_no_length_to_try(tmp_path):
    scale = "n = Size(x)  f = Cast<to = 1>(n)  most = Constant<value_float = inf>()  k = Min(f, most)"
    old, new = sliced(f"{scale}  y = Mul(x, k)"), sliced(f"{scale}  a = Neg(x)  b = Mul(a, k)  y = Neg(b)")
    assert check(tmp_path, old, replaced_by(new))["verdict"] == "identical"
