"""ONNX's own test case for each use of each operator, collected once per process."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case import node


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
