"""ONNX's own test case for each use of each operator, collected once per process."""

import warnings
from contextlib import suppress
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node

from tests.oracle import run


@cache
def node_cases():
    """The cases that pass the full check. Each has `name`, `model` and `data_sets`, to be left as is."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None)
    return tuple(case for case in cases if _is_valid(case.model))


def _is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


@cache
def runnable_cases(frozen=False):
    """Repeatable cases that onnxruntime runs, as (name, model, feeds, results). `frozen` makes the inputs weights."""
    found = []
    for case in node_cases():
        if "bernoulli" in case.name or "training" in case.name:  # random, or writing into its own inputs
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        values = zip(model.graph.input, case.data_sets[0][0], strict=True)
        feeds = {value.name: _as_feed(data) for value, data in values}
        with suppress(Exception):  # onnxruntime's errors have no common base
            if frozen:
                model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in feeds.items())
                model.graph.ClearField("input")
                model.ir_version, feeds = max(model.ir_version, 4), {}
            found.append((case.name, model, feeds, run(model, feeds)))
    return tuple(found)


def _as_feed(data):
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


def assert_folded_alike(name, model, actual, expected):
    """Equal bits, but for the last one after several FP16 nodes, between which onnxruntime may skip the rounding."""
    assert list(actual) == list(expected), name
    for output, value in expected.items():
        if isinstance(value, np.ndarray) and value.dtype == np.float16 and len(model.graph.node) > 1:
            np.testing.assert_allclose(actual[output], value, rtol=2**-10, err_msg=name, strict=True)
        else:
            np.testing.assert_equal(actual[output], value, err_msg=name, strict=True)
