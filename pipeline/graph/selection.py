"""Picking tensors and nodes by the names and globs that a user gives."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx

from pipeline.errors import BuildError, unknown
from pipeline.graph.dataflow import defined, in_subgraphs
from pipeline.onnx_io import walk
from pipeline.util.text import node_handle

_NODE_PREFIX = "node:"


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


def choose_nodes(model: onnx.ModelProto, entries: Sequence[str]) -> Callable[[onnx.NodeProto], bool]:
    """A test for the nodes that these names or globs stand for. An unnamed node goes by its first output."""
    if not entries:
        return lambda node: False
    known = dict.fromkeys(map(_handle, walk.nodes(model)))
    chosen = {name for entry in entries for name in _matching("node", entry, known)}
    return lambda node: _handle(node) in chosen


def _handle(node: onnx.NodeProto) -> str:
    return node_handle(node.name, node.output)
