"""Replacing nodes in the copy of a model that a check runs, in subgraphs and functions too."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping
from contextlib import suppress

import onnx
import onnx.inliner

from pipeline.graph import operators
from pipeline.graph.builder import DEFAULT_OPSET, Builder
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


def rewrite_graphs(
    model: onnx.ModelProto, rewrite: Callable[[onnx.GraphProto, Types, Builder], None]
) -> onnx.ModelProto:
    """A copy in which each graph, inner ones first, has the nodes that `rewrite` gave its builder."""
    model = infer_shapes(model, ignore="sizes")
    if not walk.opset(model):
        model.opset_import.add(domain="", version=DEFAULT_OPSET)
    names, versions = FreshNames(model.graph), operators.versions(model)

    def visit(graph: onnx.GraphProto, outer: ChainMap[str, int]) -> None:
        types = outer.new_child({value.name: value.type.tensor_type.elem_type for value in walk.declarations(graph)})
        types.update({tensor.name: tensor.data_type for tensor in graph.initializer})
        types.update({tensor.values.name: tensor.values.data_type for tensor in graph.sparse_initializer})
        for node in graph.node:
            for subgraph in walk.subgraphs(node):
                visit(subgraph, types)
            _complete_types(node, types, versions)
        builder = Builder(names, "check", walk.opset(model), constant_nodes=True)
        rewrite(graph, types, builder)
        replace_all(graph.node, builder.nodes)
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
