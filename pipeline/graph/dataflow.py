"""Which tensors a graph defines, and which depend on which, with regard to the scopes of subgraphs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import onnx

from pipeline.errors import BuildError
from pipeline.graph.fields import replace_all
from pipeline.onnx_io import walk
from pipeline.onnx_io.walk import weight_names

Item = TypeVar("Item")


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
    producers = {name: node for node in nodes for name in node.output[:]}
    for name in stop:
        producers.pop(name, None)

    def writers(tensors: Iterable[str]) -> list[onnx.NodeProto]:
        return [producers[name] for name in tensors if name in producers]

    needed = reachable(writers(names), lambda node: writers(reads(node)))
    return [node for node in nodes if id(node) in needed]


def downstream(graph: onnx.GraphProto, origins: Iterable[onnx.NodeProto], cut: Collection[str] = ()) -> set[str]:
    """What the nodes `origins` write, and all that follows from it. Nothing follows from the tensors `cut`."""
    found = {name for node in origins for name in node.output}
    if found:
        for node in graph.node:
            if any(name in found and name not in cut for name in reads(node)):
                found.update(node.output)
    return found - {""}


def reachable(start: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> dict[int, Item]:
    """These items and all that can be reached from them, by identity."""
    found: dict[int, Item] = {}
    pending = list(start)
    while pending:
        item = pending.pop()
        if id(item) not in found:
            found[id(item)] = item
            pending += neighbours(item)
    return found


def in_order(
    items: Sequence[Item], needs: Callable[[Item], Iterable[Item]], label: Callable[[Item], str]
) -> list[Item]:
    """Each item once, after all that it needs. Items that are in order already stay as they are."""
    ordered: list[Item] = []
    placed: dict[int, bool] = {}
    for first in items:
        if id(first) in placed:
            continue
        placed[id(first)] = False
        stack = [(first, iter(needs(first)))]
        while stack:
            item, pending = stack[-1]
            for needed in pending:
                state = placed.get(id(needed))
                if state is None:
                    placed[id(needed)] = False
                    stack.append((needed, iter(needs(needed))))
                    break
                if not state:
                    raise BuildError(
                        f"the graph has a cycle through {label(needed)}",
                        fix="correct the step: nothing may depend on its own result",
                    )
            else:
                placed[id(item)] = True
                ordered.append(item)
                stack.pop()
    return ordered


def sort_nodes(body: walk.Body) -> bool:
    """Put each node after those that it or its subgraphs read from. Returns whether any had to move."""
    nodes = body.node[:]
    writers = {name: node for node in nodes for name in node.output}
    ordered = in_order(nodes, lambda node: (writers[name] for name in reads(node) if name in writers), walk.label)
    if moved := ordered != nodes:
        replace_all(body.node, ordered)
    return moved


def in_subgraphs(graph: onnx.GraphProto) -> set[str]:
    """The tensors that are defined inside the graph's subgraphs, at any depth."""
    return {name for inner in walk.graphs(graph)[1:] for name in defined(inner)}
