"""Following tensors through steps that change the interface: a sound chain passes, and a fault beside it is found."""

import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.steps.duplicate_output import duplicate_output
from pipeline.steps.extract import extract
from pipeline.steps.rename import rename
from pipeline.steps.reshape_input import reshape_input
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_outputs import set_outputs
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import HARMLESS, build, check, edit, failure, record_of, replaced_by, scale
from tests.models import parse

TEXT = """g (float[n, 4, t] x) => (float[n, 4, t] y) <float a = {3}, float b = {5}> {
    first = Mul(x, a)  second = Mul(first, b)  y = Sin(second)
}"""
MODEL = parse(TEXT)
RECIPES = {
    "renamed": ([(rename, {"names": {"x": "in:0", "y": "out put", "first": "h"}})], ["out put"]),
    "traded": ([(rename, {"names": {"x": "y", "y": "x"}})], ["x"]),
    "exposed": ([(set_outputs, {"outputs": ("second",), "prune": True})], ["second"]),
    "exposed and renamed": (
        [(set_outputs, {"outputs": ("second",), "keep": True}), (rename, {"names": {"second": "inner"}})],
        ["y", "inner"],
    ),
    "duplicated": ([(duplicate_output, {"output": "y"})], ["y", "y_identity"]),
    "cut": ([(extract, {"inputs": ("first",), "outputs": ("second",)})], ["second"]),
    "fixed": ([(set_input_shapes, {"dims": {"n": 3, "t": 7}})], ["y"]),
    "reshaped": ([(reshape_input, {"shape": (0, 4, -1), "declare": ("n", 4, "t", 1)})], ["y"]),
    "flattened": (
        [(set_input_shapes, {"dims": {"n": 2, "t": 5}}), (reshape_input, {"shape": (2, 4, 5), "declare": (40,)})],
        ["y"],
    ),
    "cut, renamed and fixed": (
        [
            (extract, {"inputs": ("first",), "outputs": ("y",)}),
            (rename, {"names": {"first": "x"}}),
            (set_input_shapes, {"shapes": {"x": [3, 4, 7]}}),
        ],
        ["y"],
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_output_is_compared_with_its_origin(tmp_path, recipe):
    steps, outputs = RECIPES[recipe]
    record = check(tmp_path, MODEL, *steps)
    assert record["verdict"] == "identical"
    assert [row["name"] for row in record["outputs"]] == outputs


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fault_is_found_before_and_after_the_change(tmp_path, recipe):
    steps, _ = RECIPES[recipe]
    assert failure(tmp_path, MODEL, scale("b"), *steps).what.startswith("step 1 (planted) changed the results")
    assert failure(tmp_path, MODEL, *steps, scale("b")).what.startswith(f"step {len(steps) + 1} (planted) changed")


def test_a_retyped_interface_is_followed(tmp_path):
    narrowing = (set_outputs, {"outputs": ("second",), "prune": True}), (to_fp16, {"keep_io": False})
    assert check(tmp_path, MODEL, *narrowing)["verdict"] == "close"
    assert failure(tmp_path, MODEL, *narrowing, scale("b")).what.startswith("step 3 (planted)")


def test_an_input_retyped_by_a_script_gets_the_same_numbers(tmp_path):
    text = "g (%s[8] ids) => (float[8] y) <float[3] t = {1, 2, %d}> { y = Gather(t, ids) }"
    assert (
        check(tmp_path, parse(text % ("int64", 3)), replaced_by(parse(text % ("int32", 3))))["verdict"] == "identical"
    )
    assert "differs by 1" in failure(tmp_path, parse(text % ("int64", 3)), replaced_by(parse(text % ("int32", 4)))).what


def test_a_script_that_renames_without_telling_is_followed_by_position(tmp_path):
    renamed = TEXT.replace("] x", "] in").replace("(x,", "(in,").replace("y", "out")
    assert check(tmp_path, MODEL, replaced_by(parse(renamed)))["verdict"] == "identical"
    assert "changed the results" in failure(tmp_path, MODEL, replaced_by(parse(renamed.replace("Sin", "Cos")))).what


def test_a_fault_in_an_exposed_tensor_is_found_though_the_outputs_hide_it(tmp_path):
    hidden = replaced_by(parse(TEXT.replace("{3}", "{6}").replace("{5}", "{2.5}")))
    assert check(tmp_path, MODEL, hidden)["verdict"] == "identical"
    error = failure(tmp_path, MODEL, hidden, (set_outputs, {"outputs": ("first",), "keep": True}))
    assert error.what.startswith('step 1 (planted) changed the results: the first tensor that differs, "first"')


def test_a_new_output_is_unverified(tmp_path):
    def add_output(model):
        model.graph.node.append(onnx.helper.make_node("Neg", ["y"], ["extra"]))
        model.graph.output.add(name="extra", type=model.graph.output[0].type)

    record = check(tmp_path, MODEL, edit(add_output))
    assert record["verdict"] == "unverified"
    assert 'step 1 (planted) brought in "extra"' in record["reason"]


def test_the_steps_around_one_that_changes_the_results_are_still_checked(tmp_path):
    meant = scale("a", 2, "results")
    record = check(tmp_path, MODEL, HARMLESS, meant, HARMLESS)
    assert record["verdict"] == "unverified"
    assert "step 2 (planted) declares that it changes the results" in record["reason"]
    assert failure(tmp_path, MODEL, scale("b"), meant).what.startswith("step 1")
    assert failure(tmp_path, MODEL, meant, scale("b")).what.startswith("step 2")


def test_the_emitted_file_is_what_is_run(tmp_path):
    chain, artifact = build(tmp_path, MODEL, HARMLESS)
    emitted = onnx.load(artifact)
    emitted.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(4), "a"))
    onnx.save(emitted, artifact)
    with pytest.raises(BuildError, match="writing the artifact changed the results"):
        record_of(chain, artifact)
