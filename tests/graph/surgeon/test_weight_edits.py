"""Editing the weights of a graph through the bridge."""

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import TensorProto

from pipeline.graph.interface import shape_of
from tests.graph.surgeon.editing import PAIR, W, X, attribute, edited, scale_in_place, weights
from tests.models import dense_model, parse, with_weights
from tests.oracle import run


def scale_elements(tensor):
    tensor.values[:] = tensor.values * 2


@pytest.mark.parametrize("scale", [scale_in_place, scale_elements])
def test_a_lazy_weight_is_read_and_written(scale):
    result = edited(dense_model(), lambda graph: scale(graph.tensors()["w"]))
    np.testing.assert_array_equal(weights(result.graph)["w"], W * 2)


def test_a_large_value_of_a_constant_node_is_edited_in_place():
    model = dense_model()
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    result = edited(model, lambda graph: scale_in_place(graph.nodes[0].attrs["value"]))
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(attribute(result.graph.node[0], "value")), W * 2)


@pytest.mark.parametrize("size", [5, 4099])
@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fnuz", "float8_e5m2", "int4", "uint4", "float4_e2m1fn"])
def test_a_rare_type_keeps_its_type_and_values_when_written(kind, size):
    values = np.resize([1, 2, 3, 4, 6], size).astype(getattr(ml_dtypes, kind))
    model = with_weights(parse("g () => (float[n] y) { y = Cast<to = 1>(w) }", opset=23, ir=11), w=values)

    def reverse(graph):
        graph.tensors()["w"].values = graph.tensors()["w"].values[::-1]

    written = weights(edited(model, reverse).graph)["w"]
    assert written.dtype == values.dtype
    np.testing.assert_array_equal(written.astype(float), values[::-1].astype(float))


def test_strings_are_written():
    def shout(graph):
        graph.tensors()["w"].values = np.array([text.upper() for text in graph.tensors()["w"].values])

    result = edited(parse('g () => (string[2] y) <string[2] w = {"a", "é"}> { y = Identity(w) }'), shout)
    assert run(result, {})["y"].tolist() == ["A", "É"]


def test_a_constant_is_exported_in_the_type_that_it_asks_for():
    def replace(graph):
        graph.nodes[0].inputs = [gs.Constant("w", PAIR, export_dtype=TensorProto.BFLOAT16)]

    result = edited(parse("g (float[2] x) => (float[2] y) { y = Cast<to = 1>(x) }"), replace)
    assert result.graph.initializer[0].data_type == TensorProto.BFLOAT16
    assert run(result, {"x": PAIR})["y"].tolist() == [1, -2]


def test_shapes_follow_a_weight_that_was_cut():
    def narrow(graph):
        graph.tensors()["w"].values = graph.tensors()["w"].values[:, :5]

    result = edited(onnx.shape_inference.infer_shapes(dense_model()), narrow)
    assert [shape_of(value) for value in (*result.graph.value_info, *result.graph.output)] == [["batch", 5]] * 2
    np.testing.assert_allclose(run(result, {"x": X})["y"], np.maximum(X @ W[:, :5], 0), atol=1e-5)
