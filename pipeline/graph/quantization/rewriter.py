"""Putting nodes and constants around the layers of an indexed graph, in subgraphs too."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx

from pipeline.graph.fields import keep_only, replace_all
from pipeline.graph.index import Node, Scope
from pipeline.graph.initializers import drop_weights
from pipeline.graph.names import FreshNames
from pipeline.graph.quantization.layers import Weight
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, write_array


class Cursor:
    """A place in a graph, with the nodes to insert there."""

    def __init__(self, names: FreshNames) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = names

    def add(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Add a node, and return its output, which gets a name like `output`."""
        return self.write(op_type, inputs, [self._names.take(output)], **attributes)[0]

    def write(self, op_type: str, inputs: list[str], outputs: list[str], **attributes: Any) -> list[str]:
        """Add a node with exactly these outputs."""
        name = self._names.take(f"{outputs[0]}_{op_type}")
        self.nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs


class Rewriter:
    """Constants are stored at once. Nodes enter the graphs in `finish`, so the index stays valid until then."""

    def __init__(self, main: Scope) -> None:
        self.names = FreshNames(walk.graph_view(main.proto))
        self.before: dict[Node, Cursor] = defaultdict(lambda: Cursor(self.names))
        self.after: dict[Node, Cursor] = defaultdict(lambda: Cursor(self.names))
        self._first: dict[Scope, Cursor] = defaultdict(lambda: Cursor(self.names))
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

    def redefine(self, weight: Weight) -> Cursor:
        """Drop a weight that nodes still read. The caller adds a node that writes its name, at the place returned."""
        self._dropped[weight.scope].add(weight.name)
        return self._first[weight.scope]

    def finish(self) -> None:
        for scope in reversed(list(self._main.nested())):  # a node is copied with its subgraphs, so those come first
            nodes = list(self._first[scope].nodes)
            dropped = self._dropped[scope]
            for node in scope.nodes:
                if dropped.isdisjoint(node.proto.output):
                    nodes += [*self.before[node].nodes, node.proto, *self.after[node].nodes]
            replace_all(scope.proto.node, nodes)
            drop_weights(walk.graph_view(scope.proto), dropped)


def drop_attributes(node: onnx.NodeProto, *names: str) -> None:
    keep_only(node.attribute, lambda attribute: attribute.name not in names)
