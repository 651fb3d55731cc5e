"""Which recipes a model and a backend get."""

import numpy as np
import onnx
import pytest

from pipeline.data.samples import calibration_samples
from pipeline.errors import BuildError
from pipeline.graph.quantization.precision import Precision
from pipeline.manifest.model import StepUse
from pipeline.search.kept_layers.search import Layer
from pipeline.search.recipes import narrowings, preparation
from tests.models import parse, with_weights


def make(use, **given):
    return StepUse(use, given)


def product(*also_inputs):
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w)  y = Mul(a, gain) }")
    model = with_weights(model, w=np.eye(4, dtype=np.float32), gain=np.ones(4, np.float32))
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in also_inputs)
    return model


@pytest.mark.parametrize(("inputs", "is_frozen"), [((), False), (("gain",), False), (("w", "gain"), True)])
def test_only_an_exporters_habit_is_frozen_and_no_default_that_a_caller_may_set(inputs, is_frozen):
    assert bool(preparation(product(*inputs), make)) == is_frozen


@pytest.mark.parametrize(
    ("form", "operator", "names"),
    [
        ("onnxruntime", "MatMul", ["dynamic INT8", "static INT8", "8-bit weights", "4-bit weights", "FP16"]),
        ("onnxruntime", "Conv", ["static INT8", "FP16"]),
        ("tensorrt", "MatMul", ["static INT8", "FP16"]),
    ],
)
def test_a_recipe_that_cannot_be_fast_is_left_out(form, operator, names):
    found = narrowings(product(), make, Precision(form), "speed", [Layer("n", operator, 1, 1)], {})
    assert [recipe.name for recipe in found] == names


def test_calibration_takes_only_so_many_samples(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.arange(6, dtype=np.float32).repeat(4).reshape(6, 4))
    assert [feed["x"].max() for feed in calibration_samples(tmp_path / "x.npz", 3, product())] == [0, 2, 4]
    with pytest.raises(BuildError, match="calibration_limit is 0"):
        calibration_samples(tmp_path / "x.npz", 0, product())
