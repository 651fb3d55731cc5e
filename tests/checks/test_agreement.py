"""After INT8, `close` means that a user's decisions stay."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.figures import measure_agreement
from pipeline.errors import BuildError
from pipeline.steps.quantize import quantize
from tests.checks.chains import PASSED_GATE, build, check, failure, replaced_by, scale
from tests.models import parse, with_noise, with_weights
from tests.oracle import run
from tests.real_models import corpus, real


def saved(folder, name, images):
    np.savez(folder / f"{name}.npz", image=np.float32(images)[:, None, None])
    return folder / f"{name}.npz"


@pytest.fixture
def digits():
    return (np.load(corpus("models/digits.npz"))["images"][:64] / 255 - 0.3) / 0.4


def test_a_corrected_bias_behind_a_matmul_is_no_damaged_weight(zoo):
    rng = np.random.default_rng(0)
    model = parse("g (float[n, 4, 64] x) => (float[n, 4, 64] y) { a = MatMul(x, w)  b = Add(a, bias)  y = Erf(b) }")
    weight, bias = rng.standard_normal((64, 64), np.float32) / 16, rng.standard_normal(64, np.float32) / 1000
    np.savez(zoo.root / "real.npz", x=rng.random((16, 4, 64), np.float32))
    zoo.save("m.onnx", with_weights(model, w=weight, bias=bias))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        verify.inputs = "real.npz"
        steps = [{ use = "quantize", calibration = "real.npz", backend = "openvino" }]
    """)
    zoo.doit(env={"ZOOMAKE_UNTIMED": "1"})
    assert zoo.json("dist/m/onnx/checks.json")["equivalence"]["verdict"] == "close"


def test_a_batch_does_not_hide_its_worst_sample(tmp_path):
    rng = np.random.default_rng(0)
    samples, weight = rng.standard_normal((32, 64), np.float32), rng.standard_normal((64, 64), np.float32)
    samples[5] /= 100  # it is rounded by the range of the others in its batch
    np.savez(tmp_path / "real.npz", x=samples)
    model = with_weights(parse("g (float[4, 64] x) => (float[4, 64] features) { features = MatMul(x, w) }"), w=weight)
    chain, artifact = build(tmp_path, model, quantize, inputs=str(tmp_path / "real.npz"))
    ours = run(onnx.load(artifact), {"x": samples[4:8]})["features"][1]
    theirs = samples[5] @ weight
    lowest = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
    assert lowest < 0.95
    assert f"lowest cosine of {lowest:.4f}" in str(check_equivalence(chain, artifact, has_accuracy_gate=True).cases)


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


def test_scores_that_point_the_same_way_must_also_pick_the_same_class():
    expected = np.random.default_rng(0).uniform(-1, 0, (64, 100))
    expected[:, :2] = 1, 0.8
    for rows, holds in ((1, True), (8, False)):
        actual = expected.copy()
        actual[:rows, :2] = 0.8, 1
        assert measure_agreement("logits", [expected], [actual], -1).holds == holds
        assert measure_agreement("embedding", [expected], [actual], None).holds


def test_the_figures_are_those_of_numpy():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((50, 40))
    actual = expected + rng.standard_normal((50, 40)) * 0.5
    found = measure_agreement("y", list(expected), list(actual), -1)
    assert 0 < found.changed <= np.sum(expected.argmax(1) != actual.argmax(1))
    rows = np.sum(expected * actual, 1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    assert found.cosine == pytest.approx(rows.min())
    assert found.error == pytest.approx(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std())


def head():
    """Boxes in pixels, and scores that are near 0 but for a few objects."""
    rng = np.random.default_rng(0)
    scores = np.where(rng.random((8, 1, 80, 500)) < 0.002, 0.9, 1e-4)
    return np.concatenate([rng.random((8, 1, 4, 500)) * 640, scores], 2)


def features():
    return np.random.default_rng(0).standard_normal((8, 16, 384))


DAMAGE = {
    "scores beside boxes": (head, lambda y: np.where(y < 1, 0, y)),
    "a third of each score": (head, lambda y: np.where(y < 1, y / 3, y)),
    "a dead channel": (features, lambda y: y * (np.arange(384) != 7)),
    "an offset": (lambda: features() + 50, lambda y: y + 0.18),
    "no signal above a large mean": (lambda: features() + 50, lambda y: y[::-1]),
    "a gain": (features, lambda y: y * 1.3),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_that_a_cosine_hides_is_found_and_noise_is_not(name):
    make, damage = DAMAGE[name]
    expected = make()
    found = measure_agreement("y", list(expected), list(damage(expected)), None)
    assert found.cosine > 0.99 and not found.holds
    noise = np.random.default_rng(1).standard_normal(expected.shape) * np.where(expected == 1e-4, 1e-3, 0.05)
    assert measure_agreement("y", list(expected), list(expected + noise), None).holds


def test_a_default_session_is_what_must_agree(tmp_path):
    """onnxruntime fuses these two nodes into one that rounds its input to 8 bits, by a range that one feature sets."""
    rng = np.random.default_rng(0)
    weight, x = rng.integers(-127, 128, (64, 16)).astype(np.int8), rng.standard_normal((32, 64), np.float32)
    weight[0], x[:, 0] = 0, 2000
    source = parse("g (float[n, 64] x) => (float[n, 16] features) { features = MatMul(x, w) }")
    source.opset_import[0].version, source.ir_version = 21, 10
    narrow = onnx.ModelProto.FromString(source.SerializeToString())
    source.graph.initializer.append(numpy_helper.from_array(np.float32(weight), "w"))
    narrow.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", ["q", "s"], ["w"], axis=0, block_size=32))
    narrow.graph.initializer.extend(map(numpy_helper.from_array, (weight, np.ones((2, 16), np.float32)), "qs"))
    np.savez(tmp_path / "real.npz", x=x)
    found = check_equivalence(
        *build(tmp_path, source, replaced_by(narrow, "precision"), inputs=str(tmp_path / "real.npz"))
    )
    assert found.verdict().name == "identical"
    with pytest.raises(BuildError, match="default options"):
        found.as_deployed().verdict()
