"""Putting nodes after the nodes that they read from, moving as few as possible."""

from collections.abc import Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

from pipeline.graph.dataflow import in_order
from pipeline.graph.surgeon.lookup import label
from pipeline.graph.surgeon.nesting import reads, stands_for_its_name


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


def sorted_nodes(nodes: Sequence[gs.Node]) -> list[gs.Node]:
    producers = Producers(nodes)
    return in_order(nodes, lambda node: producers.of(reads(node)), label)
