"""graphsurgeon's classes, with those methods replaced that lose information or fail on valid models."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_graphsurgeon as gs

from pipeline.errors import unknown
from pipeline.graph.bridge import folding
from pipeline.graph.bridge.ordering import graphs_in, in_order, sorted_nodes, subgraphs_of
from pipeline.graph.bridge.origins import origin_of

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

    def fold_constants(
        self,
        fold_shapes: bool = True,
        recurse_subgraphs: bool = True,
        partitioning: str | None = None,
        error_ok: bool = True,
        flatten_subgraphs: bool = True,
        size_threshold: int | None = None,
        should_exclude_node: Callable[[gs.Node], bool] | None = None,
        recurse_functions: bool = True,
    ) -> "Graph":
        """As graphsurgeon's, without the folds that change results."""
        options = {"partitioning": partitioning, "error_ok": error_ok, "size_threshold": size_threshold}
        for root in [self, *(self.functions if recurse_functions and not isinstance(self, gs.Function) else ())]:
            graphs = []
            for graph in graphs_in(root) if recurse_subgraphs else [root]:
                folding.fold(graph, fold_shapes, should_exclude_node, options)
                graphs.append(graph)
            for graph in reversed(graphs) if flatten_subgraphs else ():
                folding.inline_decided_branches(graph)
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


def function_key(function: gs.Function) -> tuple[str, str, str]:
    return function.domain, function.name, _overload(function)


def call_key(node: gs.Node) -> tuple[str, str, str]:
    """The `function_key` of the function that the node calls, if it calls one."""
    return node.domain or "", node.op, _overload(node)


def _overload(item: gs.Function | gs.Node) -> str:
    origin = origin_of(item)
    return origin.proto.overload if origin else ""


def _sorted_functions(functions: list[gs.Function]) -> list[gs.Function]:
    by_key = {function_key(function): function for function in functions}

    def called(function: gs.Function) -> list[gs.Function]:
        calls = (call_key(node) for graph in graphs_in(function) for node in graph.nodes)
        return [by_key[call] for call in calls if call in by_key]

    return in_order(functions, called, lambda function: f'function "{function.name}"')
