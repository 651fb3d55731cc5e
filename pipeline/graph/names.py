"""Tensor names: finding, choosing and changing them, with regard to the scopes of subgraphs."""

import fnmatch
import re
from collections.abc import Container, Iterable, Mapping, MutableSequence

import onnx

from pipeline.errors import BuildError, unknown
from pipeline.graph import declared, walk
from pipeline.graph.liveness import keep_only

_NODE_PREFIX = "node:"


def weight_names(graph: onnx.GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [tensor.values.name for tensor in graph.sparse_initializer]


def defined(graph: onnx.GraphProto) -> dict[str, None]:
    """The graph's own tensors, in order: inputs, initializers, then the nodes' outputs."""
    names = dict.fromkeys([value.name for value in graph.input] + weight_names(graph))
    names.update(dict.fromkeys([name for node in graph.node for name in node.output[:]]))
    names.pop("", None)
    return names


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node needs: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input[:] if name]
    if node.attribute:
        for subgraph in walk.subgraphs(node):
            local = defined(subgraph)
            used = [name for inner in subgraph.node for name in reads(inner)] + [v.name for v in subgraph.output]
            names += [name for name in used if name not in local]
    return names


def upstream(graph: onnx.GraphProto, names: Iterable[str], stop: Iterable[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that it takes to compute `names` if the tensors `stop` are given, in the graph's order."""
    nodes = graph.node[:]
    producer = {name: index for index, node in enumerate(nodes) for name in node.output[:]}
    for name in stop:
        producer.pop(name, None)
    needed: set[int] = set()
    pending = list(names)
    while pending:
        index = producer.get(pending.pop())
        if index is not None and index not in needed:
            needed.add(index)
            pending += reads(nodes[index])
    return [nodes[index] for index in sorted(needed)]


def select(graph: onnx.GraphProto, entries: Iterable[str]) -> list[str]:
    """The tensors that `entries` stand for, each once. An entry is a name, a glob, or `node:` and either of those."""
    tensors = defined(graph)
    by_node: dict[str, list[str]] = {}
    chosen: list[str] = []
    for entry in entries:
        if entry in tensors:
            chosen.append(entry)
        elif entry.startswith(_NODE_PREFIX):
            by_node = by_node or _outputs_by_node(graph)
            nodes = _matching("node", entry.removeprefix(_NODE_PREFIX), by_node)
            chosen += [name for node in nodes for name in by_node[node]]
        else:
            chosen += _matching_tensors(graph, entry, tensors)
    return list(dict.fromkeys(chosen))


def _outputs_by_node(graph: onnx.GraphProto) -> dict[str, list[str]]:
    outputs: dict[str, list[str]] = {}
    for node in graph.node:
        if node.name:
            outputs.setdefault(node.name, []).extend(filter(None, node.output))
    return outputs


def _matching(kind: str, pattern: str, names: Mapping[str, object]) -> list[str]:
    if pattern in names:
        return [pattern]
    if matches := list(filter(re.compile(fnmatch.translate(pattern)).match, names)):
        return matches
    raise unknown(kind, pattern, names)


def _matching_tensors(graph: onnx.GraphProto, pattern: str, tensors: Mapping[str, object]) -> list[str]:
    try:
        return _matching("tensor", pattern, tensors)
    except BuildError as error:
        if pattern in _outputs_by_node(graph):
            error.fix = f'that is a node; write "{_NODE_PREFIX}{pattern}" for its outputs'
        elif pattern in in_subgraphs(graph):
            error.fix = "that tensor exists only inside a subgraph; choose one of the main graph"
        raise


def in_subgraphs(graph: onnx.GraphProto) -> set[str]:
    """The tensors that are defined inside the graph's subgraphs, at any depth."""
    return {name for inner in declared.subgraphs(graph) for name in defined(inner)}


class FreshNames:
    """Hands out names that no tensor or node of a graph has, in its subgraphs either."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._tensors: set[str] = set()
        self._others: set[str] = set()
        for inner in (graph, *declared.subgraphs(graph)):
            self._tensors.update(defined(inner))
            self._others.update([node.name for node in inner.node], [value.name for value in inner.value_info])

    def is_tensor(self, name: str) -> bool:
        return name in self._tensors

    def take(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._tensors or name in self._others:
            number += 1
            name = f"{wanted}_{number}"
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


def drop_records(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Remove these names from `value_info`, where a leftover would describe the tensor that takes its name."""
    keep_only(graph.value_info, lambda value: value.name not in names)


def _replace(field: MutableSequence[str], names: Mapping[str, str]) -> None:
    present = field[:]
    if not names.keys().isdisjoint(present):
        field[:] = [names.get(name, name) for name in present]
