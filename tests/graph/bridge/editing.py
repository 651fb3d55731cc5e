"""Running a function as a user's graphsurgeon step."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from pipeline import step
from tests.helpers import apply_step
from tests.zoo import dense_model


def edited(model, edit, **settings):
    """The model after `edit(graph)`, through the step runner with lazy weights and the full check."""

    @step(**settings)
    def plugin(graph: gs.Graph):
        edit(graph)

    return apply_step(plugin, model)


def with_functions(text, opset=18):
    """A model whose functions, written after the graph, are in the domain "local"."""
    imports = f'opset_import: ["" : {opset}, "local" : 1]'
    text = text.replace("<local", f'<domain: "local", {imports}')
    return onnx.parser.parse_model(f"<ir_version: 10, {imports}>\n{text}")


def with_weights(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def weights(graph):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def operators(graph):
    return [node.op_type for node in graph.node]


def names(items):
    return [item.name for item in items]


def attribute(node, name):
    return onnx.helper.get_node_attr_value(node, name)


def scale_in_place(tensor):
    tensor.values *= 2


X = np.random.default_rng(1).standard_normal((2, 32), dtype=np.float32)
W = weights(dense_model().graph)["w"]
PAIR = np.float32([1, -2])
