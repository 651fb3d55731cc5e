"""FP16 is `close` only where the inputs' range is known, and the decisions behind it stay."""

import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.steps.postprocess import postprocess
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import change_weight, check, failure
from tests.checks.test_trial import judged, trial_for
from tests.models import parse, with_noise

SUM = "g (float[1, 28, 28, 1] %s) => (float[1, 1, 1, 1] y) { s = ReduceL1(%s)  y = Sqrt(s) }"
SQUARE = parse("g (float[n, T] x) => (float[n, T] y) { a = Mul(x, x)  y = Sqrt(a) }")
FAINT = parse("""g (float[1, 64] x) => (float[1, 64] y) <float gain = {1}, float tiny = {1e-8}> {
    h = Mul(x, gain)  s = Sigmoid(h)  y = Mul(s, tiny) }""")


@pytest.mark.parametrize("name", ["image", "audio"])
def test_an_open_range_that_would_overflow_is_asked_for(tmp_path, name):
    model = parse(SUM % (name, name))
    assert "add verify = { ranges" in check(tmp_path, model, to_fp16)["reason"]
    assert check(tmp_path, model, to_fp16, ranges={name: [0, 1]})["verdict"] == "close"
    assert "keep_nodes" in failure(tmp_path, model, to_fp16, ranges={name: [0, 255]}).fix


def test_an_overflow_in_a_late_sample_is_found(tmp_path):
    samples = np.random.default_rng(0).standard_normal((200, 8), np.float32)
    samples[150, 3] = 1000
    np.savez(tmp_path / "real.npz", x=samples)
    assert "keep_nodes" in failure(tmp_path, SQUARE, to_fp16, inputs=str(tmp_path / "real.npz")).fix


def test_guesses_do_not_stand_in_for_real_samples(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((8, 1, 8), np.float32))
    steps = (set_input_shapes, {"dims": {"T": 16}}), to_fp16
    assert "none of the samples" in check(tmp_path, SQUARE, *steps, inputs=str(tmp_path / "real.npz"))["reason"]


def test_classes_that_rounding_turns_fail(tmp_path):
    model = with_noise(parse("g (float[n, 16] x) => (float[n, 99] y) { a = Abs(x)  y = MatMul(a, w) }"), w=(16, 99))
    steps = to_fp16, (postprocess, {"kind": "argmax"})
    assert check(tmp_path, model, *steps)["verdict"] == "close"
    change_weight(model, "w", lambda values: 1 + values * 1e-4)
    with pytest.raises(BuildError, match="turns later decisions"):
        check(tmp_path, model, *steps)


def test_an_output_below_the_tolerance_vouches_for_no_step_and_no_runtime(tmp_path):
    text = "g (float[1, 64] x) => (float[1, 64] y) <float b = {-18}> { t = Tanh(x)  h = Add(t, b)  y = Exp(h) }"
    assert "varies so little" in check(tmp_path, parse(text), to_fp16)["reason"]
    trial = trial_for(tmp_path, FAINT)
    assert judged(trial).verdict == "ran"
    wrong = judged(trial, gain=-1)
    assert wrong.verdict == "built" and "varies so little" in wrong.objections[0].text
