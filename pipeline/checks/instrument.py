"""Replacing nodes in the copy of a model that a check runs, in subgraphs and functions too."""

import itertools
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from pipeline.graph import operators
from pipeline.graph.elements import HALVES
from pipeline.graph.fields import replace_all
from pipeline.graph.inference import INFERENCE_ERRORS, infer_shapes
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import walk

Types = MutableMapping[str, int]
"""The element type of each tensor in scope, as far as it is known."""


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its functions' nodes in place of their calls, as far as ONNX can do that."""
    for convert_version in (True, False) if model.functions else ():
        with suppress(*INFERENCE_ERRORS):
            return onnx.inliner.inline_local_functions(model, convert_version=convert_version)
    return model


class NodeWriter:
    """Collects the nodes of one graph."""

    def __init__(self, fresh: Callable[[], str], opset: int) -> None:
        self.fresh = fresh
        """Gives a name that no tensor has."""
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Add a node, and return its output. An operand is a tensor's name, or the values of a constant."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [output or self.fresh()], **attributes))
        return str(self.nodes[-1].output[0])

    def _constant(self, values: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values)))


def rewrite_graphs(
    model: onnx.ModelProto, rewrite: Callable[[onnx.GraphProto, Types, NodeWriter], None]
) -> onnx.ModelProto:
    """A copy in which each graph, inner ones first, has the nodes that `rewrite` gave its writer."""
    model = infer_shapes(model, ignore="sizes")
    if not walk.opset(model):
        model.opset_import.add(domain="", version=13)
    names, numbers, versions = FreshNames(model.graph), itertools.count(), operators.versions(model)

    def visit(graph: onnx.GraphProto, outer: ChainMap[str, int]) -> None:
        types = outer.new_child({value.name: value.type.tensor_type.elem_type for value in walk.declarations(graph)})
        types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        types.update({tensor.values.name: tensor.values.data_type for tensor in graph.sparse_initializer})
        for node in graph.node:
            for subgraph in walk.subgraphs(node):
                visit(subgraph, types)
            _complete_types(node, types, versions)
        writer = NodeWriter(lambda: names.take(f"check_{next(numbers)}"), walk.opset(model))
        rewrite(graph, types, writer)
        replace_all(graph.node, writer.nodes)
        del graph.value_info[:]

    visit(model.graph, ChainMap())
    return model


def _complete_types(node: onnx.NodeProto, types: Types, versions: dict[str, int]) -> None:
    """Type the outputs that inference left out, as it does from an operator of onnxruntime's own onwards."""
    missing = [(at, name) for at, name in enumerate(node.output) if name and name not in types]
    schema = operators.schema(node.op_type, node.domain, versions.get(node.domain, 0)) if missing else None
    for at, name in missing:
        if node.op_type == "Cast":
            types[name] = walk.int_attribute(node, "to")
        elif schema and schema.inputs:
            variable = schema.outputs[min(at, len(schema.outputs) - 1)].type_str
            alike = [
                given for given, formal in zip(node.input, schema.inputs, strict=False) if formal.type_str == variable
            ]
            types[name] = max((types.get(given, 0) for given in alike), default=0)
        elif at == 0 and node.input and types.get(node.input[0]) in HALVES and "Quantize" not in node.op_type:
            types[name] = types[node.input[0]]
