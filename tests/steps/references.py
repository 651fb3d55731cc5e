"""A step's reference on onnxruntime, without the checks."""

import numpy as np
import onnx

from pipeline.api import TensorSpec, declaration
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.plugins.signature import keywords_for
from tests.oracle import run, run_as_declared, values_of


class Before:
    def __init__(self, model):
        self.model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        self.inputs, self.outputs = (
            {value.name: TensorSpec(dtype_of(value), shape_of(value)) for value in values}
            for values in (fed_inputs(self.model.graph), self.model.graph.output)
        )
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}

    def reject(self, what, fix, *, as_fed=False):
        assert as_fed, what

    def __call__(self, inputs, tensors=None, within=None):
        return run(self.model, inputs) if tensors is None else values_of(self.model, inputs, tensors)


def by_reference(function, model, feeds, **parameters):
    declared = declaration(function)
    return declared.reference(Before(model), feeds, **keywords_for(declared.reference, declared, parameters))


def assert_close(actual, expected, tolerance=1e-5):
    """`tolerance` is relative to each output's largest value."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        margin = tolerance * max(float(np.abs(array.astype(float)).max(initial=0)), 1e-3) * (array.dtype.kind == "f")
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=margin, err_msg=name, strict=True)


def assert_follows_reference(function, source, result, feeds, tolerance=1e-5, **parameters):
    """Returns the result's outputs."""
    outputs = run_as_declared(result, feeds)
    assert_close(outputs, by_reference(function, source, feeds, **parameters), tolerance)
    return outputs
