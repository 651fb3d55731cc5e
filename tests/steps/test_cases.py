"""Each case of cases.toml, through the step runner alone, so that no check of a build can hide a wrong result."""

import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from tests.models import mentioned, parse
from tests.oracle import run
from tests.runner import apply_step

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())["case"]


def source_of(case):
    model = parse(case["graph"], opset=case.get("opset", 13), ir=case.get("ir", 8))
    onnx.checker.check_model(model, full_check=True)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True) if case.get("infer") else model


def feeds_of(case, model):
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    return {name: np.array(v, onnx.helper.tensor_dtype_to_np_dtype(types[name])) for name, v in case["inputs"].items()}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case):
    parameters = dict(case["step"])
    name = parameters.pop("use")
    source = source_of(case)
    try:
        result = apply_step(getattr(import_module(f"pipeline.steps.{name}"), name), source, **parameters)
    except BuildError as error:
        assert case["expect"] != "rewritten", error
        assert "full check" not in error.what, "the step wrote a broken model instead of declining"
        assert error.details or error.fix
        return
    assert case["expect"] != "declined"

    onnx.checker.check_model(result, full_check=True)
    found = set(mentioned(onnx.shape_inference.infer_shapes(result)))
    assert found.isdisjoint(case.get("gone", [])) and found.issuperset(case.get("present", []))
    before, after = run(source, feeds_of(case, source)), run(result, feeds_of(case, result))
    assert list(after) == case.get("outputs", list(before))
    for output in before.keys() & after.keys():
        assert after[output].shape == before[output].shape
        np.testing.assert_allclose(np.float64(after[output]), before[output], rtol=0, atol=case.get("atol", 1e-5))
