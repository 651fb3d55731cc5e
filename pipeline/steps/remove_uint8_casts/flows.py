"""Where a model passes elements on unchanged, and where it computes with them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.graph.operators import MEASURING
from pipeline.graph.surgeon.lookup import is_standard
from pipeline.graph.surgeon.objects import call_key, function_key
from pipeline.graph.surgeon.traversal import all_graphs

_FIRST, _ALL = slice(1), slice(None)
_DATA_AND_FILL = slice(0, 3, 2)

MOVERS: dict[str, tuple[int, slice]] = {
    "Compress": (9, _FIRST),
    "Concat": (4, _ALL),
    "ConcatFromSequence": (11, _FIRST),
    "Expand": (8, _FIRST),
    "Flatten": (9, _FIRST),
    "Gather": (1, _FIRST),
    "GatherElements": (11, _FIRST),
    "GatherND": (11, _FIRST),
    "Identity": (1, _FIRST),
    "Pad": (13, _DATA_AND_FILL),
    "Reshape": (5, _FIRST),
    "ReverseSequence": (10, _FIRST),
    "Scatter": (9, _DATA_AND_FILL),
    "ScatterElements": (11, _DATA_AND_FILL),
    "ScatterND": (11, _DATA_AND_FILL),
    "SequenceAt": (11, _FIRST),
    "SequenceConstruct": (11, _ALL),
    "SequenceErase": (11, _FIRST),
    "SequenceInsert": (11, slice(2)),
    "Slice": (1, _FIRST),
    "Split": (2, _FIRST),
    "SplitToSequence": (11, _FIRST),
    "Squeeze": (1, _FIRST),
    "TensorScatter": (24, slice(2)),
    "Tile": (6, _FIRST),
    "Transpose": (1, _FIRST),
    "Trilu": (14, _FIRST),
    "Unsqueeze": (1, _FIRST),
}
"""The opset from which both ONNX and onnxruntime let the operator move BOOL, and the inputs that it moves.

Where, DepthToSpace and SpaceToDepth take BOOL in ONNX, but onnxruntime has no such kernel.
"""

_INDIFFERENT = ("NonZero", "SequenceLength", *MEASURING)


class Flow(NamedTuple):
    """The elements of `holder[position]`, an input of a node or an output of a graph, end up in `target`."""

    holder: list[gs.Tensor]
    position: int
    target: gs.Tensor

    @property
    def source(self) -> gs.Tensor:
        return self.holder[self.position]

    @property
    def slot(self) -> tuple[int, int]:
        return id(self.holder), self.position


class Flows:
    """All of a model's flows. Tensors are keyed by identity."""

    def __init__(self, graph: gs.Graph) -> None:
        self.into: dict[int, list[Flow]] = defaultdict(list)
        self.out_of: dict[int, list[Flow]] = defaultdict(list)
        self.targets: dict[tuple[int, int], list[gs.Tensor]] = defaultdict(list)
        self.computed_by: dict[int, gs.Node] = {}
        """A reader to which it matters whether the tensor is BOOL or UINT8."""
        self._functions = {function_key(function): function for function in graph.functions}
        for owner in all_graphs(graph):
            for node in owner.nodes:
                self._add(node, owner.opset)

    def _add(self, node: gs.Node, opset: int) -> None:
        passed = set()
        for flow in self._flows(node, opset):
            if flow.source.name and flow.target.name:
                self.into[id(flow.target)].append(flow)
                self.out_of[id(flow.source)].append(flow)
                self.targets[flow.slot].append(flow.target)
            passed.add(flow.slot)
        if _takes_bool(node):
            passed.add((id(node.inputs), 0))
        for holder in (node.inputs, *(subgraph.outputs for subgraph in (node.subgraphs() if node.attrs else ()))):
            for position, tensor in enumerate(holder):
                if (id(holder), position) not in passed:
                    self.computed_by.setdefault(id(tensor), node)

    def _flows(self, node: gs.Node, opset: int) -> Iterator[Flow]:
        if self._functions and (function := self._functions.get(call_key(node))) is not None:
            yield from _pairs(node.inputs, 0, function.inputs)
            yield from _pairs(function.outputs, 0, node.outputs)
        elif not is_standard(node):
            return
        elif node.op in MOVERS:
            since, moved = MOVERS[node.op]
            if opset >= since and node.attrs.get("reduction", "none") == "none":
                for position in range(len(node.inputs))[moved]:
                    yield from (Flow(node.inputs, position, output) for output in node.outputs)
        elif node.op == "Cast" and node.attrs.get("to") == TensorProto.UINT8:
            yield from _pairs(node.inputs, 0, node.outputs)
        elif node.op == "If":
            for branch in node.subgraphs():
                yield from _pairs(branch.outputs, 0, node.outputs)
        elif node.op == "Loop" and isinstance(body := node.attrs.get("body"), gs.Graph):
            yield from _pairs(node.inputs, 2, body.inputs[2:])
            yield from _pairs(body.outputs, 1, body.inputs[2:])
            yield from _pairs(body.outputs, 1, node.outputs)
        elif node.op == "Scan" and opset >= 9 and isinstance(scanned := node.attrs.get("num_scan_inputs"), int):
            for body in node.subgraphs():
                yield from _pairs(node.inputs, 0, body.inputs)
                yield from _pairs(body.outputs, 0, body.inputs[: len(body.inputs) - scanned])
                yield from _pairs(body.outputs, 0, node.outputs)


def _pairs(holder: list[gs.Tensor], start: int, targets: Sequence[gs.Tensor]) -> Iterator[Flow]:
    for position, target in zip(range(start, len(holder)), targets, strict=False):
        yield Flow(holder, position, target)


def _takes_bool(node: gs.Node) -> bool:
    """Whether the node gives the same for a BOOL first input as for its zeros and ones."""
    if node.op == "Cast":  # runtimes disagree on how to spell a BOOL
        target = node.attrs.get("to")
        return is_standard(node) and isinstance(target, int) and target != TensorProto.STRING
    return node.op in _INDIFFERENT and is_standard(node)
