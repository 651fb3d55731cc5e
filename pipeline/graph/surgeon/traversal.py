"""Walking a `gs.Graph`: its subgraphs, what each node reads, and a topological order."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

from pipeline.graph.dataflow import in_order, reachable
from pipeline.graph.surgeon.lookup import label


def subgraphs_of(node: gs.Node) -> list[gs.Graph]:
    """The graphs in the node's attributes, those in lists too."""
    found = []
    for value in node.attrs.values():
        if isinstance(value, gs.Graph):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], gs.Graph):
            found += value
    return found


def graphs_in(graph: gs.Graph) -> Iterator[gs.Graph]:
    """`graph` and every graph inside it, outer ones first."""
    yield graph
    for node in graph.nodes:
        if node.attrs:
            for subgraph in subgraphs_of(node):
                yield from graphs_in(subgraph)


def all_graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    """The main graph, the functions, and every graph inside those."""
    for root in (graph, *graph.functions):
        yield from graphs_in(root)


def chosen_graphs(graph: gs.Graph, subgraphs: bool, functions: bool) -> list[gs.Graph]:
    """The graphs that a method with graphsurgeon's `recurse_` flags works on, outer ones first."""
    roots = [graph, *graph.functions] if functions and not isinstance(graph, gs.Function) else [graph]
    return [inner for root in roots for inner in graphs_in(root)] if subgraphs else roots


def reads(node: gs.Node) -> list[gs.Tensor]:
    """The node's inputs, and the constants and outer tensors that its subgraphs read."""
    tensors: list[gs.Tensor] = node.inputs
    for subgraph in subgraphs_of(node) if node.attrs else ():
        written = [*subgraph.inputs, *(tensor for inner in subgraph.nodes for tensor in inner.outputs)]
        own, names = set(map(id, written)), {tensor.name for tensor in written}
        read = [*(tensor for inner in subgraph.nodes for tensor in reads(inner)), *subgraph.outputs]
        tensors = tensors + [t for t in read if id(t) not in own and not (t.name in names and stands_for_its_name(t))]
    return tensors


def stands_for_its_name(tensor: gs.Tensor) -> bool:
    """Whether the step made this `Variable` only to refer, by name, to a tensor that is defined elsewhere."""
    return isinstance(tensor, gs.Variable) and not tensor.inputs and "origin" not in vars(tensor)


class Producers:
    """Which of one graph's nodes write which tensors."""

    def __init__(self, nodes: Sequence[gs.Node]) -> None:
        self._by_identity = {id(tensor): node for node in nodes for tensor in node.outputs if tensor.name}
        self._by_name = {tensor.name: node for node in nodes for tensor in node.outputs if tensor.name}

    def of(self, tensors: Iterable[gs.Tensor]) -> Iterator[gs.Node]:
        for tensor in tensors:
            if (found := self._by_identity.get(id(tensor))) is not None:
                yield found
            elif tensor.name in self._by_name and stands_for_its_name(tensor):
                yield self._by_name[tensor.name]

    def upstream(self, tensors: Iterable[gs.Tensor]) -> dict[int, gs.Node]:
        """The nodes that it takes to compute the tensors, by identity."""
        return reachable(self.of(tensors), lambda node: self.of(reads(node)))


def sorted_nodes(nodes: Sequence[gs.Node]) -> list[gs.Node]:
    """A topological order that moves as few nodes as possible."""
    producers = Producers(nodes)
    return in_order(nodes, lambda node: producers.of(reads(node)), label)
