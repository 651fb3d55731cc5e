"""A size that a step frees or changes is really run."""

import numpy as np
import onnx
import pytest

from pipeline.graph.declared import set_shape
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.rename import rename
from pipeline.steps.reshape_input import reshape_input
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_outputs import set_outputs
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import HARMLESS, PICKY, change_weight, check, edit, failure, scale
from tests.checks.test_reference import transposing
from tests.models import parse, with_noise
from tests.real_models import real

VERIFIED = ("identical", "close")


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


def test_a_huge_size_is_not_allocated(tmp_path):
    assert "was not tried" in check(tmp_path, TABLE, shaped(1, "t"), sizes=[{"t": 10**12}])["notes"][0]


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
