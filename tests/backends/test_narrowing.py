"""How the steps that narrow a model follow the backend, through real builds."""

import numpy as np
import pytest

from tests.models import parse, with_noise

CHIP = """
import json
from pipeline import backend
from pipeline.backends.base import TargetModel
from pipeline.graph.quantization.precision import Precision

@backend(files=["model.json"], precision=Precision(converter=["quantize"]))
def chip(target: TargetModel, folder):
    (asked,) = target.narrowing
    seen = {
        "operators": [node.op_type for node in target.model.graph.node],
        "method": asked.parameters["method"],
        "peak": max(float(feed["x"].max()) for feed in asked.samples(target.model)),
        "type": target.converted_to,
    }
    (folder / "model.json").write_text(json.dumps(seen))
"""
QUANTIZE = '{ use = "quantize", calibration = "data.npz", method = "percentile" }'


@pytest.fixture
def declare(zoo):
    zoo.save("m.onnx", with_noise(parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }"), w=(32, 32)))
    np.savez(zoo.root / "data.npz", x=np.full((2, 1, 32), 3, np.float32))
    zoo.write("chip.py", CHIP)
    head = '[zoo]\nplugins = ["chip.py"]\n[models.m]\nsource = { path = "m.onnx" }\nverify = false\n'
    return lambda *lines: zoo.manifest(head + "\n".join(lines))


@pytest.mark.slow
def test_a_models_step_serves_a_converter_and_an_onnx_file(zoo, declare):
    declare(f"steps = [{QUANTIZE}]", "targets.chip = {}", "targets.onnx = {}")
    zoo.doit()
    seen = {"operators": ["MatMul"], "method": "percentile", "peak": 3, "type": "int8"}
    assert zoo.json("dist/m/chip/model.json") == seen
    assert "QuantizeLinear" in [node.op_type for node in zoo.model("dist/m/onnx/model.onnx").graph.node]

    np.savez(zoo.root / "data.npz", x=np.full((2, 1, 32), 5, np.float32))
    zoo.doit()
    assert zoo.json("dist/m/chip/model.json")["peak"] == 5


def test_a_step_that_is_left_to_another_backends_converter_is_refused(zoo, declare):
    declare('targets.onnx.steps = [{ use = "quantize", backend = "chip" }]')
    assert "chip does the work of quantize while it converts" in zoo.fails().output
