"""A wrong step in the middle of a chain on a real graph is stopped, and blamed."""

import re

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from pipeline import step
from pipeline.steps.append_nms import append_nms
from pipeline.steps.fold_log_exp import fold_log_exp
from pipeline.steps.remove_uint8_casts import remove_uint8_casts
from pipeline.steps.rename import rename
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.to_fp16 import to_fp16
from pipeline.steps.to_fp32 import to_fp32
from tests.checks import faults
from tests.checks.chains import HARMLESS, edit, evidence, failure
from tests.real_models import real

YOLO, DEPTH, FACE, SSD = "yolo11n", "yolo-depth", "ultraface-rfb-320", "ssd-mobilenet-v1"
JASPER, RCNN, VAD, MINILM = "jasper-fp16", "faster-rcnn-uint8", "silero-vad", "minilm"
SIZE_OF_ERROR = r"differs by (up to )?\d"


def case(name, model, fault, changes="nothing", *, before=HARMLESS, after=HARMLESS, says=SIZE_OF_ERROR):
    return pytest.param(model, before, fault, changes, after, says, id=name)


TWO_PERCENT = [
    case(f"2% in {model} as {changes}", model, faults.two_percent(op_type), changes)
    for model, op_type in [(YOLO, "Conv"), (FACE, "Conv"), (JASPER, "Conv"), (MINILM, "MatMul"), ("detector", "Conv")]
    for changes in ("nothing", "rounding", "precision")
]
BESIDE_FP16 = [
    case(f"2% as {changes} {side} to_fp16", YOLO, faults.two_percent(), changes, **{neighbour: to_fp16})
    for side, neighbour in [("before", "after"), ("after", "before")]
    for changes in ("nothing", "rounding", "precision")
]
KINDS = [
    case("one bit", FACE, faults.weight(lambda values: np.nextafter(values, np.float32(9)))),
    case("one value", YOLO, faults.weight(lambda values: faults.with_last_value(values, 0.5)), "precision"),
    case("flipped channels", JASPER, faults.weight(lambda values: values[:, ::-1]), before=to_fp32),
    case("weights rounded to FP16", SSD, faults.weight(lambda values: values.astype(np.float16))),
    case("NaN", YOLO, faults.weight(lambda values: faults.with_last_value(values, np.nan)), "precision", says="is nan"),
    case("infinity", JASPER, faults.weight(lambda v: faults.with_last_value(v, np.inf), "BatchNormalization", 2),
         "rounding", before=to_fp32, says="is inf"),
    case("lost bias", DEPTH, faults.lost_bias, after=fold_log_exp),
    case("lost residual", JASPER, faults.lost_residual, "rounding", before=to_fp32),
    case("other activation", FACE, faults.operator("Relu", "LeakyRelu"), "rounding"),
    case("other activation in FP16", YOLO, faults.operator("Sigmoid", "HardSigmoid"), "precision", before=to_fp16),
    case("shifted pooling", DEPTH, faults.attribute("MaxPool", "pads", [3, 3, 1, 1]), before=fold_log_exp),
    case("Tanh for Erf", MINILM, faults.operator("Erf", "Tanh"), "rounding"),
    case("epsilon", FACE, faults.attribute("BatchNormalization", "epsilon", 1e-3)),
    case("softmax axis", MINILM, faults.attribute("Softmax", "axis", 2),
         before=(set_input_shapes, {"dims": {"batch_size": 1, "sequence_length": 16}})),
    case("resize mode", YOLO, faults.attribute("Resize", "mode", "linear"), "rounding"),
    case("softmax over time", "speech", faults.attribute("Softmax", "axis", 1), before=to_fp32),
    case("reversed subtraction", YOLO, faults.reversed_operands("Sub")),
    case("reversed concatenation", DEPTH, faults.reversed_operands("Concat")),
    case("ignored attention mask", MINILM, faults.ignored_padding),
    case("threshold", RCNN, faults.operator("Greater", "Less"), before=remove_uint8_casts),
    case("trunk before NMS", SSD, faults.two_percent(), after=append_nms),
    case("trunk before a plug-in", SSD, faults.two_percent(), after=(append_nms, {"kind": "tflite_trt"})),
    case("trunk after NMS", SSD, faults.two_percent(), before=append_nms),
    case("only in a batch", JASPER, faults.first_row_for_all("Relu"), before=to_fp32),
    case("only without a batch", JASPER, faults.squeezed_batch("Relu"), before=to_fp32),
    case("only on longer input", JASPER, faults.short_window("Relu"), before=to_fp32),
    case("crossed outputs", SSD, faults.crossed_outputs),
    case("reordered outputs", FACE, faults.reordered_outputs, says="swapped outputs"),
    case("dropped output", VAD, faults.dropped_output, says="dropped the output"),
    case("narrowed labels", RCNN, faults.retyped_output(1, onnx.TensorProto.INT32), says="int32 instead of int64"),
    case("widened output", FACE, faults.retyped_output(0, onnx.TensorProto.DOUBLE), says="float64 instead of float32"),
]  # fmt: skip


@pytest.mark.parametrize(("model", "before", "fault", "changes", "after", "says"), TWO_PERCENT + BESIDE_FP16 + KINDS)
@pytest.mark.slow
def test_a_fault_is_blamed_on_its_step_and_tensor(tmp_path, model, before, fault, changes, after, says):
    spoilt = []
    error = failure(tmp_path, real(model), before, edit(lambda model: spoilt.append(fault(model)), changes), after)
    assert re.findall(r"step \d \(\w+\)", error.what) == ["step 2 (planted)"]
    assert error.what.split('"')[1] == spoilt[0]
    assert re.search(says, error.what)
    assert np.load(evidence(tmp_path)).files


@pytest.mark.parametrize("changes", ["nothing", "rounding", "precision"])
@pytest.mark.slow
def test_a_weight_in_a_branch_is_watched_too(tmp_path, changes):
    error = failure(tmp_path, real(VAD), HARMLESS, edit(faults.inner_constant, changes), HARMLESS)
    assert error.what.startswith("step 2 (planted) changed the results: the first tensor that differs")


@pytest.mark.slow
def test_a_step_that_narrows_and_also_spoils_a_weight_is_stopped(tmp_path):
    def narrow_badly(model):
        faults.two_percent("MatMul")(model)
        return to_fp16(model)

    error = failure(tmp_path, real(MINILM), HARMLESS, edit(narrow_badly, "precision", cleanup=False), HARMLESS)
    assert re.match(r"step 2 .*MatMul.* differs by", error.what)


def test_a_step_that_leaves_a_model_which_cannot_run_is_blamed(tmp_path):
    error = failure(
        tmp_path, real(FACE), HARMLESS, edit(lambda m: faults.reversed_operands("Concat")(m) and None), HARMLESS
    )
    assert error.what == "step 2 (planted) left a model that onnxruntime cannot run"
    assert "Concat" in error.details[0]


@pytest.mark.slow
def test_names_traded_through_graphsurgeon_are_no_renaming(tmp_path):
    @step
    def trade(graph: gs.Graph):
        classes, scores = graph.outputs[1:3]
        classes.name, scores.name = scores.name, classes.name
        graph.outputs[1:3] = scores, classes

    error = failure(tmp_path, real(SSD), HARMLESS, trade, HARMLESS)
    assert error.what.startswith("step 2 (trade) changed the results")


def test_the_tensor_is_named_as_the_faulty_step_knew_it(tmp_path):
    renaming = (rename, {"names": {"box_map": "grid", "images": "x"}}), (rename, {"names": {"grid": "later"}})
    error = failure(tmp_path, real("detector"), renaming[0], edit(faults.two_percent()), renaming[1])
    assert error.what.startswith('step 2 (planted) changed the results: the first tensor that differs, "grid"')


def test_the_saved_input_is_the_one_of_the_size_that_fails(tmp_path):
    steps = to_fp32, edit(faults.short_window("Relu"))
    failure(tmp_path, real(JASPER), *steps)
    saved = evidence(tmp_path)
    assert np.load(saved)["input__0"].shape[2] > 64
    assert failure(tmp_path, real(JASPER), *steps, inputs=str(saved)).what.startswith("step 2")
