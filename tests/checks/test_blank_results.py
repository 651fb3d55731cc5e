"""Results that a wrong model would give too: padding, zeros, and a few class numbers."""

import numpy as np
import pytest
from onnx import numpy_helper

from pipeline.errors import BuildError
from pipeline.steps.append_nms import append_nms
from pipeline.steps.rename import rename
from tests.checks.chains import check, edit, failure, nodes, replaced_by, set_attribute
from tests.checks.test_trial import judged, trial_for
from tests.models import parse

WEIGHTS = "<float gain = {1}, float limit = {1000}, float padding = {PADDING}>"
FILTER = "h = Mul(x, gain)  l = LeakyRelu<alpha = 0.1>(h)  found = Greater(l, limit)  y = Where(found, l, padding)"
CLASSIFIER = parse(
    "g (float[1, 100] x) => (int64[1, 1] y) <float gain = {1}> { h = Mul(x, gain) y = ArgMax<axis = 1>(h) }"
)
HEAD = parse("g (float[1, 6, 20] x) => (float[1, 6, 20] y) { s = Sigmoid(x)  y = LeakyRelu<alpha = 0.1>(s) }")
NMS = append_nms, {"head": "yolo", "score_threshold": 2.0}
REWRITE = edit(lambda model: set_attribute(nodes(model, "LeakyRelu")[0], "alpha", 0.5))


def detector(padding=0, more=""):
    return parse(f"g (float[40] x) => (float[40] y{more}) {WEIGHTS.replace('PADDING', str(padding))} {{ {FILTER} }}")


@pytest.mark.parametrize("padding", [0, -1])
def test_padding_verifies_no_step(tmp_path, padding):
    record = check(tmp_path, detector(padding), REWRITE, proof=True)
    assert record["verdict"] == "unverified" and "one value throughout" in record["reason"]
    assert check(tmp_path, detector(padding), REWRITE, ranges={"x": [0, 2000]})["verdict"] == "identical"


def test_an_output_of_zeros_among_others_needs_real_inputs(tmp_path):
    model = detector(more=", float[40] h")
    assert '"y" is all zeros' in check(tmp_path, model, REWRITE)["reason"]
    np.savez(tmp_path / "real.npz", x=np.random.default_rng(0).random((3, 40), np.float32))
    assert check(tmp_path, model, REWRITE, inputs=str(tmp_path / "real.npz"))["verdict"] == "identical"


def test_an_nms_that_finds_nothing_vouches_for_itself_and_for_no_later_rewrite(tmp_path):
    renaming = rename, {"names": {"nmsed_boxes": "boxes"}}
    assert check(tmp_path, HEAD, NMS, renaming, proof=True)["verdict"] == "identical"
    behind = edit(lambda model: set_attribute(nodes(model, "NonMaxSuppression")[0], "center_point_box", 1))
    assert check(tmp_path, HEAD, NMS, behind, proof=True)["verdict"] == "unverified"


def test_a_runtime_that_gives_the_same_padding_has_not_earned_ran(tmp_path):
    trial = trial_for(tmp_path, detector())
    result = judged(trial)
    assert result.verdict == "built" and "one value throughout" in result.warnings[0]
    with pytest.raises(BuildError, match='"l", which LeakyRelu'):
        judged(trial, gain=1.5)


def test_the_scores_behind_a_class_number_are_compared_in_the_runtime(tmp_path):
    trial = trial_for(tmp_path, CLASSIFIER)
    assert judged(trial).verdict == "ran"
    assert judged(trial, can_rerun=False).verdict == "built"
    with pytest.raises(BuildError, match='"h", which Mul'):
        judged(trial, gain=1.5)


def test_a_threshold_that_moved_is_found_in_a_scalar_of_any_rank(tmp_path):
    def raise_limit(model):
        model.graph.initializer.append(numpy_helper.from_array(np.float32([2000]), "higher"))
        nodes(model, "Greater")[0].input[1] = "higher"

    assert "2000 instead of 1000" in failure(tmp_path, detector(more=", float[40] h"), edit(raise_limit)).what


@pytest.mark.parametrize(("largest", "verdict"), [(1, "unverified"), (255, "identical")])
def test_real_samples_must_survive_a_new_input_type(tmp_path, largest, verdict):
    np.savez(tmp_path / "real.npz", x=np.random.default_rng(0).random((3, 40), np.float32) * largest)
    model = parse("g (float[40] x) => (float[40] y) { y = Sin(x) }")
    casting = parse("g (uint8[40] x) => (float[40] y) { f = Cast<to = 1>(x)  y = Sin(f) }")
    record = check(tmp_path, model, replaced_by(casting), inputs=str(tmp_path / "real.npz"))
    assert record["verdict"] == verdict
    assert ("cannot hold the values in real.npz" in record.get("reason", "")) == (largest == 1)
