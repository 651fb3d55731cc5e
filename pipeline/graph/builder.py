"""Writing new nodes as protos, under names that collide with nothing. Steps on a `gs.Graph` use `Editor` instead."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx

from pipeline.graph.fields import replace_all
from pipeline.graph.index import Node, Scope
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, drop_weights
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, write_array

Operand = str | Array | np.generic
"""A tensor's name, or the values of a constant."""

DEFAULT_OPSET = 13
"""For a model that had no standard operator."""


class Builder:
    """Collects nodes in order. With a `prefix` they are named `PREFIX/Op`, and else after their first output.

    Constants become initializers in `insert`. For a caller that places `nodes` itself, they can be `constant_nodes`.
    """

    def __init__(self, names: FreshNames, prefix: str = "", opset: int = 0, *, constant_nodes: bool = False) -> None:
        self.names = names
        self.opset = opset or DEFAULT_OPSET
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix
        self._constant_nodes = constant_nodes
        self._constants: dict[tuple[str, tuple[int, ...], bytes], onnx.TensorProto] = {}

    def add(self, op_type: str, *operands: Operand, output: str = "", like: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return that: `output` itself, or else a new name, like `like` if given."""
        output = self.names.take(like) if like else output
        return self.add_with_outputs([output] if output else 1, op_type, *operands, **attributes)[0]

    def add_with_outputs(
        self, outputs: int | list[str], op_type: str, *operands: Operand, name: str | None = None, **attributes: Any
    ) -> list[str]:
        """Add a node that writes these tensors, or this many new ones. An empty `name` leaves the node unnamed."""
        if name is None:
            name = (
                f"{self._prefix}/{op_type}" if self._prefix or isinstance(outputs, int) else f"{outputs[0]}_{op_type}"
            )
        name = name and self.names.take(name)
        if isinstance(outputs, int):
            outputs = [self.names.take(f"{name}_output_{index}") for index in range(outputs)]
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def insert(self, model: onnx.ModelProto, position: int) -> None:
        """Put the nodes at that position in the main graph, and store their constants."""
        graph = model.graph
        if not walk.opset(model):
            model.opset_import.add(domain="", version=self.opset)
        graph.initializer.extend(self._constants.values())
        if model.ir_version < OVERRIDABLE_FROM_IR:  # which wants every initializer among the inputs
            describe = onnx.helper.make_tensor_value_info
            graph.input.extend(describe(t.name, t.data_type, t.dims[:]) for t in self._constants.values())
        for at, node in enumerate(self.nodes, position):
            graph.node.insert(at, node)

    def _constant(self, values: Array | np.generic) -> str:
        array = np.asarray(values)
        if self._constant_nodes:
            return self.add("Constant", value=onnx.numpy_helper.from_array(array))
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = onnx.TensorProto(name=self.names.take(f"{self._prefix}/constant"))
            write_array(self._constants[key], array)
        return self._constants[key].name


class Insertions:
    """A `Builder` before and after each node of an indexed graph and its subgraphs.

    Constants are stored at once. Nodes enter the graphs in `finish`, so the index stays valid until then.
    """

    def __init__(self, main: Scope) -> None:
        self.names = FreshNames(walk.graph_view(main.proto))
        self.before: dict[Node, Builder] = defaultdict(lambda: Builder(self.names))
        self.after: dict[Node, Builder] = defaultdict(lambda: Builder(self.names))
        self._first: dict[Scope, Builder] = defaultdict(lambda: Builder(self.names))
        self._dropped: dict[Scope, set[str]] = defaultdict(set)
        self._main = main

    def constant(self, scope: Scope, name: str, values: Array | np.generic) -> str:
        tensor = self.initializer(scope, name)
        write_array(tensor, np.asarray(values))
        return str(tensor.name)

    def initializer(self, scope: Scope, name: str) -> onnx.TensorProto:
        """A new, empty initializer."""
        tensor: onnx.TensorProto = walk.graph_view(scope.proto).initializer.add(name=self.names.take(name))
        return tensor

    def at_start(self, scope: Scope) -> Builder:
        """For nodes that read initializers alone."""
        return self._first[scope]

    def redefine(self, scope: Scope, name: str) -> Builder:
        """Drop a weight that nodes still read. The caller adds a node that writes its name, to the builder returned."""
        self._dropped[scope].add(name)
        return self._first[scope]

    def finish(self) -> None:
        for scope in reversed(list(self._main.nested())):  # a node is copied with its subgraphs, so those come first
            nodes = list(self._first[scope].nodes)
            dropped = self._dropped[scope]
            for node in scope.nodes:
                if dropped.isdisjoint(node.proto.output):
                    nodes += [*self.before[node].nodes, node.proto, *self.after[node].nodes]
            replace_all(scope.proto.node, nodes)
            drop_weights(walk.graph_view(scope.proto), dropped)


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def constant_node(name: str, tensor: onnx.TensorProto) -> onnx.NodeProto:
    """For a body that cannot have initializers, such as a function."""
    return onnx.helper.make_node("Constant", [], [name], value=tensor)
