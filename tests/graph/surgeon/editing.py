"""Running a function as a user's graphsurgeon step."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from pipeline import step
from tests.models import dense_model
from tests.runner import apply_step


def edited(model, edit, **settings):
    """The model after `edit(graph)`, through the step runner with lazy weights and the full check."""

    @step(**settings)
    def plugin(graph: gs.Graph):
        edit(graph)

    return apply_step(plugin, model)


def weights(graph):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def attribute(node, name):
    return onnx.helper.get_node_attr_value(node, name)


def scale_in_place(tensor):
    tensor.values *= 2


X = np.random.default_rng(1).standard_normal((2, 32), dtype=np.float32)
W = weights(dense_model().graph)["w"]
PAIR = np.float32([1, -2])
