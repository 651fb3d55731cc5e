"""onnxruntime as the oracle."""

from copy import deepcopy

import numpy as np
import onnx
import onnxruntime as ort

from tests.models import shapes_of


def run(model, feeds):
    """Outputs by name, with the optimizer off: the tests are of our rewrites, not of onnxruntime's."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def values_of(model, feeds, tensors):
    """What onnxruntime computes for any tensors, without the help of a step."""
    opened = deepcopy(model)
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensors))
    return run(opened, feeds)


def run_as_declared(model, feeds):
    """The outputs, once the model has passed the full check and each has shown the type and shape that it declares."""
    onnx.checker.check_model(model, full_check=True)
    results = run(model, feeds)
    arrays, symbols = feeds | results, {}
    for value in (*model.graph.input, *model.graph.output):
        if (array := arrays.get(value.name)) is not None:
            assert value.type.tensor_type.elem_type == onnx.helper.np_dtype_to_tensor_dtype(array.dtype), value.name
            for axis, size in zip(shapes_of([value])[value.name], array.shape, strict=True):
                assert size == (symbols.setdefault(axis, size) if isinstance(axis, str) else axis) or axis is None, (
                    value
                )
    return results


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
