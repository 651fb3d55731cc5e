"""Initializers, and what it means for one to be listed among a graph's inputs."""

from collections.abc import Container, Iterable

import onnx

from pipeline.graph.fields import keep_only, replace_all
from pipeline.graph.interface import fed_inputs
from pipeline.onnx_io import walk

OVERRIDABLE_FROM_IR = 4
"""Before it every initializer had to be listed as an input; from it on, one that is listed can be overridden."""


def raise_ir_version(model: onnx.ModelProto, version: int) -> None:
    """Make the IR version at least `version`. Weights that were constants stay so, by leaving the lists of inputs."""
    if model.ir_version < OVERRIDABLE_FROM_IR <= version:
        for graph in walk.graphs(model.graph):
            replace_all(graph.input, fed_inputs(graph))
    model.ir_version = max(model.ir_version, version)


def settable_inputs(body: walk.Body, ir_version: int) -> set[str]:
    """The inputs that a caller can give. An initializer among them is a default, and no constant."""
    if ir_version < OVERRIDABLE_FROM_IR and isinstance(body, onnx.GraphProto):
        return {value.name for value in fed_inputs(body)}
    return set(walk.input_names(body))


def overridable_inputs(model: onnx.ModelProto) -> set[str]:
    """The inputs that have a default."""
    return settable_inputs(model.graph, model.ir_version).intersection(walk.weight_names(model.graph))


def drop_weights(graph: onnx.GraphProto, names: Container[str]) -> None:
    keep_only(graph.initializer, lambda tensor: tensor.name not in names)
    keep_only(graph.sparse_initializer, lambda tensor: tensor.values.name not in names)


def withhold_defaults(model: onnx.ModelProto, but: Iterable[str] = ()) -> list[onnx.TensorProto]:
    """Take out and return the initializers that a caller can override, which a library would take for constants."""
    names = settable_inputs(model.graph, model.ir_version).difference(but)
    defaults = [tensor for tensor in model.graph.initializer if tensor.name in names]
    keep_only(model.graph.initializer, lambda tensor: tensor.name not in names)
    return defaults
