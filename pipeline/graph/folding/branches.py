"""Replacing an If whose condition is known with the nodes of its branch."""

from collections import Counter
from functools import cached_property

import onnx

from pipeline.graph import dataflow, names
from pipeline.graph.builder import Builder, constant_node
from pipeline.onnx_io import walk


class Namespace:
    """How often each name of a graph or function is defined and read, in its subgraphs too."""

    def __init__(self, root: walk.Body) -> None:
        view = walk.graph_view(root)
        graphs = [walk.graph_view(body) for body in walk.nested(view)]
        self.readers = Counter(name for graph in graphs for node in graph.node for name in node.input[:])
        self.readers.update(value.name for graph in graphs for value in graph.output)
        self.new_names: set[str] = set()
        self._view, self._graphs = view, graphs
        self._tensors: Counter[str] = Counter()
        self._nodes: Counter[str] = Counter()

    @cached_property
    def _fresh(self) -> names.FreshNames:
        return names.FreshNames(self._view)

    def new_name(self, like: str) -> str:
        """A new name for a tensor that has a reader."""
        name = self._fresh.take(like)
        self.new_names.add(name)
        self.readers[name] += 1
        return name

    def merge(self, node: onnx.NodeProto, branch: onnx.GraphProto) -> onnx.GraphProto:
        """A copy of `branch` whose nodes can stand in the place of the If `node`."""
        if not self._tensors:
            self._tensors.update(name for graph in self._graphs for name in dataflow.defined(graph))
            self._nodes.update(inner.name for graph in self._graphs for inner in graph.node)
        weights = [constant_node(tensor.name, tensor) for tensor in branch.initializer]
        merged = onnx.GraphProto(node=[*weights, *branch.node], output=branch.output, value_info=branch.value_info)
        own, deeper = dataflow.defined(merged), dataflow.in_subgraphs(merged)
        renamed: dict[str, str] = {}
        for inner, name in zip(merged.output, node.output, strict=True):
            if name and name not in deeper and inner.name in own and inner.name not in renamed:
                renamed[inner.name] = name
        for name in own:
            if name not in renamed and self._tensors[name] > 1:
                renamed[name] = self._fresh.take(name)
                self.new_names.add(renamed[name])
        for old, new in renamed.items():
            self.readers[new] += self.readers[old]
        names.rename_tensors(merged, renamed)
        for inner_node in merged.node:
            if inner_node.name and self._nodes[inner_node.name] > 1:
                inner_node.name = self._fresh.take(inner_node.name)
        copies = Builder(self._fresh)
        for inner, name in zip(merged.output, node.output, strict=True):
            if name and inner.name != name:
                copies.add("Identity", inner.name, output=name, name="")
        merged.node.extend(copies.nodes)
        return merged
