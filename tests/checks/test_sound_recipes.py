"""No correct recipe raises an alarm, whatever the seed. ZOOMAKE_SEEDS asks for more than the usual 20."""

import os
from dataclasses import replace

import pytest

from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.steps.append_nms import append_nms
from pipeline.steps.duplicate_output import duplicate_output
from pipeline.steps.extract import extract
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.fold_log_exp import fold_log_exp
from pipeline.steps.remove_uint8_casts import remove_uint8_casts
from pipeline.steps.rename import rename
from pipeline.steps.reshape_input import reshape_input
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_opset import set_opset
from pipeline.steps.set_outputs import set_outputs
from pipeline.steps.to_fp16 import to_fp16
from pipeline.steps.to_fp32 import to_fp32
from tests.checks.chains import HARMLESS, PASSED_GATE, build, check, record_of
from tests.real_models import real

SEEDS = range(int(os.environ.get("ZOOMAKE_SEEDS", 20)))
IDENTICAL, CLOSE = {"identical"}, {"identical", "close"}
FACE = "ultraface-rfb-320"
FROZEN = fold_constants, {"freeze_inputs": True}
LAYER = "/encoder/layer.{}/output/LayerNorm/Add_1_output_0".format

RECIPES = {
    "mask": ("faster-rcnn-uint8", [remove_uint8_casts], IDENTICAL),
    "outputs": (
        "yolo11n",
        [(set_outputs, {"outputs": ("/model.20/act/*", "output0")}), (duplicate_output, {"output": "output0"})],
        IDENTICAL,
    ),
    "depth": ("yolo-depth", [fold_log_exp], CLOSE),
    "jasper": (
        "jasper-fp16",
        [to_fp32, (reshape_input, {"shape": (0, 64, -1), "declare": ("batch", 64, "time", 1)})],
        CLOSE,
    ),
    "nms": ("ssd-mobilenet-v1", [append_nms], CLOSE),
    "nms by class": ("ssd", [(append_nms, {"per_class": True})], CLOSE),
    "cut": (
        "minilm",
        [
            (set_input_shapes, {"dims": {"batch_size": 1, "sequence_length": 16}}),
            (extract, {"inputs": (LAYER(0), "attention_mask"), "outputs": (LAYER(1),)}),
            (rename, {"names": {LAYER(0): "hidden", LAYER(1): "embedding"}}),
            fold_constants,
        ],
        CLOSE,
    ),
    "fp16": (FACE, [FROZEN, (to_fp16, {"keep_io": False})], CLOSE),
    "plug-in": ("ssd", [(append_nms, {"kind": "efficient_trt"})], IDENTICAL),
    "opset": ("jasper-fp16", [to_fp32, (set_opset, {"version": 17})], CLOSE),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_a_correct_recipe_passes_on_every_seed(tmp_path, recipe):
    model, steps, verdicts = RECIPES[recipe]
    chain, artifact = build(tmp_path, real(model), *steps)
    records = [record_of(replace(chain, seed=seed), artifact) for seed in SEEDS]
    assert [record for record in records if record["verdict"] not in verdicts] == []
    assert len({record["inputs"] for record in records}) == len(SEEDS)


@pytest.mark.parametrize(("verify", "score"), [({"shapes": {"input": [1, 576]}}, None), ({}, PASSED_GATE)])
@pytest.mark.slow
def test_a_recurrent_model_in_fp16_is_close_at_its_own_size_and_never_at_fault(tmp_path, verify, score):
    """At a guessed size, which Silero was not trained for, its LSTM now and then amplifies the rounding."""
    chain, artifact = build(tmp_path, real("silero-vad"), to_fp16, **verify)
    for seed in SEEDS:
        equivalence = check_equivalence(replace(chain, seed=seed), artifact, has_accuracy_gate=bool(score))
        assert equivalence.verdict(score).name in CLOSE


@pytest.mark.parametrize(
    "model",
    ["minilm", "silero-vad", FACE, "faster-rcnn-uint8-slice", "ssd-mobilenet-v1", "jasper-fp16", "yolo11n", "speech"],
)
@pytest.mark.slow
def test_an_ordinary_model_needs_no_settings(tmp_path, model):
    record = check(tmp_path, real(model), HARMLESS)
    assert (record["verdict"], record["notes"]) == ("identical", [])
    assert record["outputs"]


@pytest.mark.slow
def test_minilm_in_fp16_is_close(tmp_path):
    [row] = check(tmp_path, real("minilm"), to_fp16)["outputs"]
    assert 0 < row["max_abs_error"] < 0.02 < row["tolerance"]


@pytest.mark.slow
def test_a_detector_whose_decisions_flip_in_fp16_is_left_to_an_accuracy_gate(tmp_path):
    equivalence = check_equivalence(*build(tmp_path, real("faster-rcnn-uint8"), to_fp16), has_accuracy_gate=True)
    assert equivalence.verdict(PASSED_GATE).name == "close"
    with pytest.raises(BuildError, match="Each layer alone is within that tolerance"):
        equivalence.verdict()
