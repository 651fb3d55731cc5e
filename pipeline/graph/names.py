"""Giving tensors new names, with regard to the scopes of subgraphs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableSequence

import onnx

from pipeline.graph.dataflow import defined
from pipeline.onnx_io import walk


class FreshNames:
    """Hands out names that no tensor or node of a graph has, in its subgraphs either."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._tensors: set[str] = set()
        self._others: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        for inner in walk.graphs(graph):
            self._tensors.update(defined(inner))
            self._others.update([node.name for node in inner.node], [value.name for value in inner.value_info])

    def is_tensor(self, name: str) -> bool:
        return name in self._tensors

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._tensors or name in self._others:
            name = f"{wanted}_{next(self._numbers[wanted])}"
        self._others.add(name)
        return name


def rename_tensors(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Give tensors that `graph` can see new names, all at once. A subgraph's own tensor of such a name keeps it."""
    rename_mentions(graph, names)
    for node in graph.node:
        _rename_below(node, names)


def redirect_readers(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Make the nodes that read a tensor read another, in subgraphs too."""
    for node in graph.node:
        _replace(node.input, names)
        _rename_below(node, names)


def _rename_below(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    if node.attribute:
        for subgraph in walk.subgraphs(node):
            local = defined(subgraph)
            rename_tensors(subgraph, {old: new for old, new in names.items() if old not in local})


def rename_mentions(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Replace names in every place where this one graph, without its subgraphs, mentions a tensor."""
    for node in graph.node:
        _replace(node.input, names)
        _replace(node.output, names)
        for configuration in node.device_configurations:
            for sharding in configuration.sharding_spec:
                sharding.tensor_name = names.get(sharding.tensor_name, sharding.tensor_name)
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            if value.name in names:
                value.name = names[value.name]
    for sparse in graph.sparse_initializer:
        sparse.values.name = names.get(sparse.values.name, sparse.values.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)


def _replace(field: MutableSequence[str], names: Mapping[str, str]) -> None:
    present = field[:]
    if not names.keys().isdisjoint(present):
        field[:] = [names.get(name, name) for name in present]


def repeats_node_names(model: onnx.ModelProto) -> bool:
    """Whether two nodes of one graph have the same name."""
    listed = ([node.name for node in body.node if node.name] for body in walk.bodies(model))
    return any(len(set(names)) < len(names) for names in listed)
