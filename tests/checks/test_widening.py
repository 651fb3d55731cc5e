"""What a step has narrowed stays narrow, through real builds."""

import pytest

from tests.models import parse, with_noise

CHIP = """
from pipeline import backend

@backend(files=["model.txt"], operators=["MatMul"])
def chip(model, folder):
    (folder / "model.txt").touch()
"""


def declare(zoo, backend, steps):
    zoo.save("m.onnx", with_noise(parse("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"), w=(64, 64)))
    zoo.write("chip.py", CHIP)
    head = '[zoo]\nplugins = ["chip.py"]\n[models.m]\nsource.path = "m.onnx"\nverify = false\n'
    zoo.manifest(f"{head}targets.{backend}.steps = [{steps}]")
    return zoo


def test_a_later_step_that_widens_the_weights_fails_the_build(zoo):
    declare(zoo, "onnx", '"quantize_weights", { use = "lower", ops = ["DequantizeLinear"] }')
    assert "step 2 (lower) widens the weights that step 1 (quantize_weights) narrowed" in zoo.fails().output
    assert not (zoo.root / "dist/m/onnx").exists()


@pytest.mark.parametrize("step", ["quantize_weights", "to_fp16"])
def test_no_cure_widens_them(zoo, step):
    output = declare(zoo, "chip", f'"{step}"').fails().output
    assert f"widens the weights that step 1 ({step}) narrowed" in output
    assert "to the target's steps" not in output


def test_a_user_may_ask_for_it_and_other_steps_may_follow(zoo):
    declare(zoo, "onnx", '"to_fp16", "to_fp32", "quantize_weights", "fold_constants"').doit()
    assert (zoo.root / "dist/m/onnx/model.onnx").stat().st_size < 64 * 64
