"""graphsurgeon's classes, with those methods replaced that lose information or fail on valid models."""

from collections.abc import Iterator
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.errors import unknown
from pipeline.graph.bridge.ordering import graphs_in, in_order, sorted_nodes, subgraphs_of

_SORT_MODES = ("full", "nodes", "functions")


class Node(gs.Node):  # type: ignore[misc]
    def subgraphs(self, recursive: bool = False) -> Iterator[gs.Graph]:
        for subgraph in subgraphs_of(self):
            yield from graphs_in(subgraph) if recursive else [subgraph]

    def copy(self, inputs: Any = None, outputs: Any = None, tensor_map: Any = None) -> gs.Node:
        copied = super().copy(inputs, outputs, tensor_map)
        for name, value in copied.attrs.items():
            if isinstance(value, list):
                copied.attrs[name] = [item.copy(tensor_map) if isinstance(item, gs.Graph) else item for item in value]
        copied.__class__, copied.origin = Node, self.origin
        return copied


class Graph(gs.Graph):  # type: ignore[misc]
    def toposort(self, recurse_subgraphs: bool = True, recurse_functions: bool = True, mode: str = "full") -> "Graph":
        """As graphsurgeon's, but in linear time, at any depth, and leaving a sorted graph as it is."""
        if mode not in _SORT_MODES:
            raise unknown("mode of toposort", mode, _SORT_MODES)
        if mode != "functions":
            for root in [self, *(self.functions if recurse_functions else ())]:
                for graph in graphs_in(root) if recurse_subgraphs else [root]:
                    graph.nodes = sorted_nodes(graph.nodes)
        if mode != "nodes" and self.functions:
            self.functions[:] = _sorted_functions(self.functions)
        return self

    def copy(self, *arguments: Any, **keywords: Any) -> gs.Graph:
        copied = super().copy(*arguments, **keywords)
        copied.__class__, copied.origin = type(self), self.origin
        for ours, theirs in zip([self, *self.nodes], [copied, *copied.nodes], strict=True):
            for tensor, twin in zip(ours.inputs + ours.outputs, theirs.inputs + theirs.outputs, strict=True):
                vars(twin).update({key: vars(tensor)[key] for key in ("origin", "type") if key in vars(tensor)})
        return copied


class Function(Graph, gs.Function):  # type: ignore[misc]
    def toposort(self, recurse_subgraphs: bool = True, recurse_functions: bool = False, mode: str = "nodes") -> Graph:
        return super().toposort(recurse_subgraphs, recurse_functions, mode)


def _sorted_functions(functions: list[gs.Function]) -> list[gs.Function]:
    def overload(item: gs.Function | gs.Node) -> str:
        return item.origin.proto.overload if "origin" in vars(item) else ""

    by_call = {(function.domain, function.name, overload(function)): function for function in functions}

    def called(function: gs.Function) -> list[gs.Function]:
        calls = ((node.domain, node.op, overload(node)) for graph in graphs_in(function) for node in graph.nodes)
        return [by_call[call] for call in calls if call in by_call]

    return in_order(functions, called, lambda function: f'function "{function.name}"')
