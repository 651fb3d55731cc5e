"""A size that a step frees or changes is really run."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline.checks import feed_sizes, resizing
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.graph.declared import set_shape
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.rename import rename
from pipeline.steps.reshape_input import reshape_input
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_outputs import set_outputs
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import (
    HARMLESS,
    PASSED_GATE,
    PICKY,
    build,
    change_weight,
    check,
    edit,
    failure,
    replaced_by,
    scale,
)
from tests.checks.test_reference import transposing
from tests.models import parse, with_noise
from tests.real_models import real

VERIFIED = ("identical", "close")


def objection(folder, model, *steps, **settings):
    """Why the check fails, or why it is no evidence."""
    try:
        return check(folder, model, *steps, **settings)["reason"]
    except BuildError as error:
        return str(error)


def head(target):
    text = f"""g (float[1, 2, 4, 4] x) => (float[1, 3] y) <int64[2] sizes = {{{target}}}> {{
        r = Relu(x)  [flatten] f = Reshape(r, sizes)  m = MatMul(f, w)  y = Softmax(m) }}"""
    return with_noise(parse(text), w=(32, 3))


def shaped(*shape):
    return set_input_shapes, {"shapes": {"x": shape}}


BAKED, SOUND = head("1, -1"), head("-1, 32")
TABLE = parse("""g (float[1, 8] x) => (float[1, 8] y) <float[12] t = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}> {
    zero = Constant<value = int64[1] {0}>()  n = Shape<start = 1>(x)
    [slice] p = Slice(t, zero, n)  [add] y = Add(x, p) }""")


@pytest.mark.parametrize("batch", ["N", -1, 4])
@pytest.mark.parametrize("later", [HARMLESS, to_fp16, (rename, {"names": {"x": "in"}}), transposing()])
def test_a_new_batch_must_give_the_single_results_stacked(tmp_path, batch, later):
    assert check(tmp_path, SOUND, shaped(batch, 2, 4, 4), later)["verdict"] in VERIFIED
    model = parse(
        "g (float[1, 2, 4, 4] x) => (float[1, 32] y) <int64[2] s = {1, -1}>"
        "{ [flatten] f = Reshape(x, s)  y = Softmax(f) }"
    )
    error = failure(tmp_path, model, shaped(batch, 2, 4, 4), later)
    assert error.what.endswith('Reshape "flatten" holds the old size') and "set_batch" in error.fix


def test_a_later_step_may_mend_the_size_or_cut_it_off(tmp_path):
    def mend(model):
        change_weight(model, "sizes", lambda _: [-1, 32])
        set_shape(model.graph.output[0].type, ["N", 3])

    freeing = shaped("N", 2, 4, 4)
    assert 'Reshape "flatten"' in failure(tmp_path, BAKED, freeing).what
    assert check(tmp_path, BAKED, freeing, edit(mend))["verdict"] in VERIFIED
    assert check(tmp_path, BAKED, freeing, (set_outputs, {"outputs": ("r",), "prune": True}))["verdict"] == "identical"
    assert check(tmp_path, BAKED, freeing, shaped(1, 2, 4, 4))["verdict"] == "identical"
    failure(tmp_path, BAKED, freeing, edit(mend), scale("w"))


def test_a_script_or_a_reshape_that_frees_the_batch_is_tried_too(tmp_path):
    script = edit(lambda model: set_shape(model.graph.input[0].type, ["N", 2, 4, 4]))
    assert 'Reshape "flatten"' in failure(tmp_path, BAKED, script).what
    reshaping = reshape_input, {"shape": (0, 2, 4, 4), "declare": ("N", 32)}
    assert 'Reshape "flatten"' in failure(tmp_path, BAKED, reshaping).what
    assert check(tmp_path, SOUND, reshaping)["verdict"] in VERIFIED


def test_samples_that_mix_without_any_size_are_traced_to_their_node(tmp_path):
    model = parse("g (float[1, 8] x) => (float[1, 8] y) { [top] m = ReduceMax(x)  y = Sub(x, m) }")
    assert 'ReduceMax "top"' in failure(tmp_path, model, shaped("N", 8)).what
    assert check(tmp_path, model, shaped("length", 8))["verdict"] == "identical"


def test_a_batch_that_is_not_the_first_axis_is_stacked_there(tmp_path):
    model = parse("g (float[1, 8] x, float[2, 1, 8] h) => (float[2, 1, 8] y) { y = Add(x, h) }")
    record = check(tmp_path, model, (set_input_shapes, {"shapes": {"x": ("N", 8), "h": (2, "N", 8)}}))
    assert record["verdict"] == "identical" and record["inputs"].endswith('and at "x" [3, 8], "h" [2, 3, 8]')


@pytest.mark.parametrize("size", [("h", "w"), (8, 8)])
@pytest.mark.parametrize("model", [BAKED, SOUND])
def test_another_image_size_is_run(tmp_path, model, size):
    error = failure(tmp_path, model, shaped(1, 2, *size))
    assert "a size that the model depends on" in error.what and error.fix.startswith("keep the model's own size")


def test_a_size_that_folding_baked_in_is_found(tmp_path):
    assert check(tmp_path, TABLE, shaped(1, "t"))["verdict"] == "identical"
    assert 'Add "add"' in failure(tmp_path, TABLE, fold_constants, shaped(1, "t"), sizes=[{"t": 5}]).what


@pytest.mark.parametrize(
    "named",
    [
        lambda n: {"sizes": [{"t": n}]},
        lambda n: {"sizes": [{"x": [1, n]}]},
        lambda n: {"dims": {"t": n}},
        lambda n: {"shapes": {"x": [1, n]}},
    ],
)
def test_verify_names_more_sizes(tmp_path, named):
    assert '"x" [1, 12]' in check(tmp_path, TABLE, shaped(1, "t"), **named(12))["inputs"]
    assert 'at "x" [1, 13], it does not run' in failure(tmp_path, TABLE, shaped(1, "t"), **named(13)).details


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"tt": 3}, 'unknown axis "tt"'), ({"z": [1]}, 'unknown input "z"'), ({"x": [2, 3]}, "artifact takes [1, t]")],
)
def test_a_mistake_in_sizes_is_an_error(tmp_path, sizes, message):
    assert message in failure(tmp_path, TABLE, shaped(1, "t"), sizes=[sizes]).what


def test_a_huge_size_is_not_allocated_and_is_no_evidence(tmp_path):
    assert "was not tried" in objection(tmp_path, TABLE, shaped(1, "t"), sizes=[{"t": 10**12}])


def test_a_batch_that_is_large_to_try_is_tried_at_two(tmp_path, monkeypatch):
    monkeypatch.setattr(feed_sizes, "_CHEAP_VALUES", 64)
    assert check(tmp_path, SOUND, shaped("N", 2, 4, 4))["inputs"].endswith('and at "x" [2, 2, 4, 4]')
    monkeypatch.setattr(resizing, "_MOST_VALUES", 63)
    assert "was not tried" in objection(tmp_path, SOUND, shaped("N", 2, 4, 4), proof=True)


def test_single_values_side_by_side_are_no_stacked_batch(tmp_path):
    text = (
        "g (float[1, 4] x) => (float[1, 1] y) <int64[2] s = {%s}> { m = ReduceMax<axes = [1]>(x)  y = Reshape(m, s) }"
    )
    assert "holds the old size" in failure(tmp_path, parse(text % "1, -1"), shaped("N", 4)).what
    assert check(tmp_path, parse(text % "-1, 1"), shaped("N", 4))["verdict"] == "identical"


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()  "


def image_model(body):
    """Its result is one number, so that no declared shape gives the old size away."""
    return parse("g (float[1, 2, 8, 8] x) => (float y) { %s  y = ReduceMean<keepdims = 0>(r) }" % body)  # noqa: UP031


def in_a_branch(body):
    return """on = Constant<value = bool {1}>()  r = If(on) <
        then_branch = t () => (float[] p) { %s  p = ReduceMean(r2) },
        else_branch = e () => (float[] q) { q = ReduceMean(x) }>""" % re.sub(r"\br\b", "r2", body)  # noqa: UP031


STALE = {
    "Reshape": ints("s", 1, -1, 64) + "r = Reshape(x, s)",
    "Reshape into rows": ints("s", 1, 2, -1, 8) + ints("f", 1, 2, -1) + "t = Reshape(x, f)  r = Reshape(t, s)",
    "Resize": ints("s", 1, 2, 8, 8)
    + 'm = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  r = Resize(m, "", "", s)',
    "AveragePool": "r = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(x)",
    "Slice": ints("a", 1) + ints("b", 8) + ints("c", 3) + "r = Slice(x, a, b, c)",
    "Gather": "i = Constant<value_int = 7>()  r = Gather<axis = 2>(x, i)",
    "TopK": ints("k", 8) + "r, i = TopK(x, k)",
    "Div": ints("a", 2, 3) + "n = Constant<value_float = 64.0>()  t = ReduceSum(x, a)  r = Div(t, n)",
}
ADAPTING = {
    "flattened": ints("s", 1, 2, -1) + "r = Reshape(x, s)",
    "windows": ints("s", 1, 2, 0, -1, 2) + "r = Reshape(x, s)",
    "first position": "i = Constant<value_int = 0>()  r = Gather<axis = 2>(x, i)",
    "last position": ints("a", -1) + ints("b", 2**62) + ints("c", 3) + "r = Slice(x, a, b, c)",
    "least size": "r = MaxPool<kernel_shape = [3, 3], dilations = [3, 3]>(x)",
    "scaled down": ints("s", 1, 2, 3, 3) + 'r = Resize(x, "", "", s)',
}


@pytest.mark.parametrize("place", [str, pytest.param(in_a_branch, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", STALE)
def test_an_old_size_is_found_in_a_node_that_still_runs(tmp_path, kind, place):
    found = objection(tmp_path, image_model(place(STALE[kind])), shaped(1, 2, "h", "w"), proof=True)
    assert re.search(f"({kind.split()[0]}|If) writing .* holds the old size", found)


@pytest.mark.parametrize("size", [("h", "w"), (16, 24)])
@pytest.mark.parametrize("kind", ADAPTING)
def test_a_node_that_adapts_to_the_size_passes(tmp_path, kind, size):
    assert check(tmp_path, image_model(ADAPTING[kind]), shaped(1, 2, *size), proof=True)["verdict"] == "identical"


def test_an_old_size_is_found_at_a_new_fixed_size(tmp_path):
    assert "holds the old size" in failure(tmp_path, image_model(STALE["Reshape"]), shaped(1, 2, 16, 16)).what


def test_an_old_size_is_found_whatever_the_axis_is_called(tmp_path):
    model = parse("g (float[1, 4] x) => (float[1, 4] y) <int64[2] s = {1, -1}> { f = Reshape(x, s)  y = Softmax(f) }")
    assert "holds the old size" in failure(tmp_path, model, shaped("length", 4)).what


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm = [0, 1, 3, 2]>(x)  r = Add(x, t)",
        "i = Constant<value_int = 5>()  r = Gather<axis = 2>(x, i)",
        ints("s", 1, 2, 8, -1) + "t = Reshape(x, s)  r = Add(x, t)",
    ],
)
def test_one_size_that_runs_does_not_excuse_a_crash_at_another(tmp_path, body):
    assert "holds the old size" in failure(tmp_path, image_model(body), shaped(1, 2, "h", "w")).what


def test_the_backends_runtime_gets_the_new_sizes(tmp_path):
    trial = check_equivalence(*build(tmp_path, SOUND, shaped("N", 2, 4, 4))).trial
    [expected] = ReferenceEvaluator(SOUND).run(None, trial.feeds[-1])
    assert expected.shape == (3, 3)
    np.testing.assert_allclose(trial.own[-1]["y"], expected, rtol=1e-4, atol=1e-6)


def test_real_samples_of_one_size_do_not_stand_for_a_free_axis(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((4, 6), np.float32))
    model, real_inputs = parse("g (float[1, t] x) => (float[1, t] y) { y = Relu(x) }"), str(tmp_path / "real.npz")
    trial = check_equivalence(*build(tmp_path, model, inputs=real_inputs)).trial
    assert {feed["x"].shape for feed in trial.feeds} == {(1, 6), (1, 8)}
    baked = parse("g (float[1, t] x) => (float[1, t] y) <int64[2] s = {1, 6}> { r = Relu(x)  y = Reshape(r, s) }")
    assert "allows no such size" in failure(tmp_path, model, replaced_by(baked), inputs=real_inputs).what


@pytest.mark.parametrize("length", ["8", "t"])
def test_a_gate_does_not_excuse_a_difference_that_comes_with_a_size(tmp_path, length):
    model = parse(f"g (float[1, {length}] x) => (float[1, {length}] y) {{ y = Relu(x) }}")
    narrowed = parse(f"""g (float[1, t] x) => (float[1, t] y) <int64 most = {{{8 if length == "8" else 64}}}> {{
        r = Relu(x)  s = Shape<start = 1>(x)  long = Greater(s, most)  y = Where(long, x, r) }}""")
    with pytest.raises(BuildError, match="differs by"):
        chain = build(tmp_path, model, replaced_by(narrowed, "precision"))
        check_equivalence(*chain, has_accuracy_gate=True).verdict(PASSED_GATE)


def test_real_samples_of_a_new_size_are_run(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((1, 13), np.float32))
    assert "holds the old size" in failure(tmp_path, TABLE, shaped(1, "t"), inputs=str(tmp_path / "real.npz")).what


def test_an_artifact_that_runs_on_no_input_fails(tmp_path):
    assert 'Reshape writing "y" allows no such size' in failure(tmp_path, PICKY, shaped(5)).what
    assert check(tmp_path, PICKY, shaped(77))["verdict"] == "identical"


@pytest.mark.parametrize("shape", [(4, 576), (1, 288)])
def test_a_recurrent_model_with_one_input_fixed_is_no_false_alarm(tmp_path, shape):
    fixing = set_input_shapes, {"shapes": {"input": shape}}
    assert check(tmp_path, real("silero-vad"), fixing)["verdict"] == "identical"


def test_the_ends_of_a_tensorrt_profile_are_run(zoo):
    zoo.save("m.onnx", TABLE)
    zoo.manifest("""
        [models.m]
        source.path = "m.onnx"
        steps = [{ use = "set_input_shapes", shapes = { x = [1, "t"] } }]
        targets.tensorrt.options = { min_shapes = { x = [1, 2] }, max_shapes = { x = [1, 13] } }
    """)
    assert 'at "x" [1, 13], it does not run' in zoo.fails().tasks["check:m:tensorrt"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("yolo11n", ("N", 3, 320, 320)), ("digits-cnn", (4, 1, 8, 8))])
def test_real_exports_with_a_baked_batch_are_stopped(tmp_path, name, shape):
    freeing = set_input_shapes, {"shapes": {onnx.load(real(name)).graph.input[0].name: shape}}
    error = failure(tmp_path, real(name), freeing)
    assert 'Reshape "' in str(error) and "set_batch" in error.fix
