"""Each of our own conversions between opsets, on large, tiny, empty and non-finite values."""

import numpy as np
import pytest

from pipeline.graph.opsets.rules import _RULES
from pipeline.steps.set_opset import set_opset
from tests.extremes import faults_at_extremes
from tests.models import parse
from tests.oracle import assert_same, run
from tests.runner import apply_step

CONSTANTS = """<float[2] k = {0.5, 2}, int64[4] shape = {2, 2, 7, 5}, float[1, 4] box = {0, 0, 3, 4},
    int64[1] image = {0}, float[4] mixed = {1, 1, 0.6, 1.5},
    float[2, 1, 2, 2] grid = {0.1, 0.2, 2, 0, -1, 1, 0.4, 0.7}>"""
EXAMPLES = {
    ("AveragePool", 19, 18): "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)",
    ("BatchNormalization", 14, 13): "y = BatchNormalization<training_mode = 0>(x, k, k, k, k)",
    ("BatchNormalization", 15, 14): "y = BatchNormalization(x, k, k, k, k)",
    ("Clip", 10, 11): "y = Clip<min = -0.5>(x)",
    ("Constant", 12, 11): "c = Constant<value_float = 3.0>()  y = Mul(x, c)",
    ("GridSample", 20, 19): 'y = GridSample<mode = "linear">(x, grid)',
    ("Hardmax", 13, 12): "y = Hardmax<axis = 2>(x)",
    ("LogSoftmax", 13, 12): "y = LogSoftmax<axis = 1>(x)",
    ("LpPool", 18, 17): "y = LpPool<kernel_shape = [2, 2], dilations = [1, 1]>(x)",
    ("Pad", 10, 11): "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x)",
    ("Pow", 12, 11): "y = Pow(x, x)",
    ("Pow", 15, 14): "y = Pow(x, x)",
    ("Reshape", 14, 13): "y = Reshape<allowzero = 1>(x, shape)",
    ("Resize", 10, 11): "s = Abs(mixed)  y = Resize(x, s)",
    ("Resize", 13, 12): 'y = Resize<mode = "linear">(x, "", mixed)',
    ("RoiAlign", 16, 15): 'y = RoiAlign<coordinate_transformation_mode = "output_half_pixel">(x, box, image)',
    ("Shape", 15, 14): "s = Shape<start = -1>(x)  y = Expand(x, s)",
    ("Softmax", 13, 12): "y = Softmax<axis = 1>(x)",
    ("Split", 18, 17): "e, y = Split<num_outputs = 2>(x)",
}


@pytest.mark.parametrize("rule", [key for key, rule in _RULES.items() if rule.__name__ != "refuse"], ids=str)
def test_a_conversion_holds_at_extreme_values(rule):
    _, start, end = rule
    model = parse(f"g (float[2, 2, 5, 7] x) => (float[a, b, c, d] y) {CONSTANTS} {{ {EXAMPLES[rule]} }}", start)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 2, 5, 7), np.float32)}
    assert_same(run(apply_step(set_opset, model, version=end), feeds), run(model, feeds))
    faults = faults_at_extremes(model, feeds, lambda source: apply_step(set_opset, source, version=end))
    assert not {kind: fault for kind, fault in faults.items() if fault}
