"""Following `keep_nodes` and `keep_ops` through onnx2tf, which names its tensors after ONNX's nodes and tensors."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import onnx

from pipeline.errors import BuildError
from pipeline.graph import names, operators
from pipeline.graph.quantization.layers import WEIGHT_AT
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import walk
from pipeline.util.text import shortened

if TYPE_CHECKING:
    from pipeline.backends.litert.flatbuffer import Graph, Operator

_MARK = re.compile(r"zoomakekept\d+x")


class KeptNodes:
    def __init__(self, model: onnx.ModelProto, parameters: Mapping[str, Any]) -> None:
        self.model = deepcopy(model)
        """A copy, in which these nodes, their weights and their results have marks in their names."""
        self._layers: dict[str, str] = {}
        graph, is_named = self.model.graph, choose_nodes(model, parameters.get("keep_nodes", ()))
        stored, ports = operators.stored_tensors(graph), {value.name for value in (*graph.input, *graph.output)}
        kept = [node for node in graph.node if is_named(node) or node.op_type in parameters.get("keep_ops", ())]
        marked: dict[str, str] = {}
        for number, node in enumerate(kept):
            mark, weights = f"zoomakekept{number}x", [name for name in node.input if name in stored]
            is_layer = node.op_type in WEIGHT_AT and node.input[WEIGHT_AT[node.op_type]] in weights
            if is_layer and stored[node.input[WEIGHT_AT[node.op_type]]].data_type == onnx.TensorProto.FLOAT:
                self._layers[mark] = walk.label(node)
            node.name = mark
            for at, name in enumerate((*weights, *node.output)):
                if name and (name in stored or name not in ports):
                    marked[name] = f"{marked.get(name, '')}{mark}{at}"
        names.rename_tensors(graph, marked)
        self.count = len(kept)

    def in_graph(self, graph: "Graph") -> "set[Operator]":
        found, unfound = set(), dict(self._layers)
        for operator in graph.operators:
            constants = [tensor for tensor in operator.inputs if graph.floats(tensor) is not None]
            # A layer's result is often named after the node that reads it.
            for mark in _MARK.findall(" ".join(map(graph.name, constants or operator.outputs))):
                found.add(operator)
                unfound.pop(mark, None)
        if unfound:
            raise BuildError(
                f"{shortened(list(unfound.values()))} cannot be kept, since onnx2tf merged it with other nodes",
                fix="keep the nodes beside it too, or take it off the list",
            )
        return found
