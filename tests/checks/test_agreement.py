"""After INT8, `close` means that a user's decisions stay."""

import numpy as np
import pytest

from pipeline.checks.agreement import measure_agreement
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.steps.quantize import quantize
from tests.checks.chains import PASSED_GATE, build, check, failure, scale
from tests.models import parse, with_noise
from tests.real_models import corpus, real


def saved(folder, name, images):
    np.savez(folder / f"{name}.npz", image=np.float32(images)[:, None, None])
    return folder / f"{name}.npz"


@pytest.fixture
def digits():
    return (np.load(corpus("models/digits.npz"))["images"][:64] / 255 - 0.3) / 0.4


@pytest.mark.slow
def test_a_calibrated_model_is_close_only_on_enough_real_samples(tmp_path, digits):
    model, step = real("digits-cnn"), (quantize, {"calibration": saved(tmp_path, "all", digits)})
    record = check(tmp_path, model, step, inputs=str(tmp_path / "all.npz"))
    assert record["verdict"] == "close" and "the same arg max in 32 of 32 rows" in str(record["notes"])
    for name, images in {"few": digits[:3], "repeats": digits[[0, 1] * 16]}.items():
        assert "too few" in check(tmp_path, model, step, inputs=str(saved(tmp_path, name, images)))["reason"]
    assert "give verify real inputs" in failure(tmp_path, model, step).fix
    assert check(tmp_path, model, step, rtol=10, atol=10)["verdict"] == "close"


@pytest.mark.parametrize("factor", [0.05, 0.3, 40])
def test_a_badly_calibrated_model_is_never_close(tmp_path, digits, factor):
    step = quantize, {"calibration": saved(tmp_path, "wrong", digits * factor)}
    chain, artifact = build(tmp_path, real("digits-cnn"), step, inputs=str(saved(tmp_path, "right", digits)))
    with pytest.raises(BuildError, match=r"changed the results|lowest cosine of|is allowed for INT8"):
        check_equivalence(chain, artifact)
    gated = check_equivalence(chain, artifact, has_accuracy_gate=True)
    assert any("lowest cosine of" in case.text for case in gated.cases)
    assert gated.verdict(PASSED_GATE).name == "close"
    with pytest.raises(BuildError):
        gated.verdict()


def test_a_measured_accuracy_settles_no_other_gap(tmp_path, digits):
    steps = (quantize, {"calibration": saved(tmp_path, "all", digits)}), scale("w", 1, "results")
    model = with_noise(
        parse("g (float[1, 1, 8, 8] image) => (float[1, 1, 8, 8] y) { h = MatMul(image, v)  y = Mul(h, w) }"),
        v=(8, 8),
        w=(8,),
    )
    settled = check_equivalence(*build(tmp_path, model, *steps), has_accuracy_gate=True).verdict(PASSED_GATE)
    assert settled.reason.startswith("step 2") and "add verify" not in settled.reason


def test_scores_that_point_the_same_way_must_also_pick_the_same_class(tmp_path):
    text = (
        "g (float[n, 16] x) => (float[n, 10] %s) <float b = {1000}> { h = MatMul(x, w)  r = Round(h)  %s = Add(%s, b) }"
    )
    logits, embedding = (with_noise(parse(text % (name, name, "r")), w=(16, 10)) for name in ("logits", "embedding"))
    step = quantize, {"per_channel": False}
    assert "the same arg max" in failure(tmp_path, logits, step, dims={"n": 64}).what
    assert check(tmp_path, embedding, step, dims={"n": 64})["verdict"] == "close"


def test_the_figures_are_those_of_numpy():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((50, 10))
    actual = expected + rng.standard_normal((50, 10)) * 0.5
    found = measure_agreement("y", [expected], [actual], -1, tie=0)
    assert found.changed == np.sum(expected.argmax(1) != actual.argmax(1)) > 0
    rows = np.sum(expected * actual, 1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    assert measure_agreement("y", list(expected), list(actual), None).cosine == pytest.approx(rows.min())
