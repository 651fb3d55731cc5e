"""Visiting every part of a model, in subgraphs and functions too."""

from collections.abc import Iterator

import onnx

from pipeline.util.text import node_label

Body = onnx.GraphProto | onnx.FunctionProto
"""Anything that holds nodes."""

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS
_TENSOR, _TENSORS = onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS
STANDARD_DOMAINS = ("", "ai.onnx")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        kind = attribute.type
        if kind == _GRAPH and attribute.HasField("g"):
            yield attribute.g
        elif kind == _GRAPHS:
            yield from attribute.graphs


def nested(body: Body) -> Iterator[Body]:
    """`body` and every graph inside it, outer ones first."""
    yield body
    for node in body.node:
        if node.attribute:
            for subgraph in subgraphs(node):
                yield from nested(subgraph)


def graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """`graph` and every graph inside it, outer ones first."""
    return [body for body in nested(graph) if isinstance(body, onnx.GraphProto)]


def roots(model: onnx.ModelProto) -> list[Body]:
    """The bodies that see no outer tensors: the main graph and the functions."""
    return [model.graph, *model.functions]


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """The main graph, the functions, and every graph inside those."""
    for root in roots(model):
        yield from nested(root)


def nodes_in(body: Body) -> Iterator[onnx.NodeProto]:
    """The body's nodes, and those of every graph inside it."""
    for inner in nested(body):
        yield from inner.node


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for root in roots(model):
        yield from nodes_in(root)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every dense tensor: the initializers, and the values of nodes' attributes."""
    for root in roots(model):
        yield from _tensors_in(root)


def _tensors_in(body: Body) -> Iterator[onnx.TensorProto]:
    if isinstance(body, onnx.GraphProto):
        yield from body.initializer
    for node in body.node:
        for attribute in node.attribute:
            kind = attribute.type
            if kind == _TENSOR and attribute.HasField("t"):
                yield attribute.t
            elif kind == _TENSORS:
                yield from attribute.tensors
            elif kind == _GRAPH and attribute.HasField("g"):
                yield from _tensors_in(attribute.g)
            elif kind == _GRAPHS:
                for graph in attribute.graphs:
                    yield from _tensors_in(graph)


def sparse_tensors(model: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.sparse_initializer
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("sparse_tensor"):
                    yield attribute.sparse_tensor
                yield from attribute.sparse_tensors


def is_standard(node: onnx.NodeProto) -> bool:
    """Whether the node is one of ONNX's own operators, and not a function or a vendor's namesake."""
    return node.domain in STANDARD_DOMAINS


def plain_domain(domain: str | None) -> str:
    return "" if domain is None or domain in STANDARD_DOMAINS else domain


def operator_name(node: onnx.NodeProto) -> str:
    """The node's operator, with its domain unless that is the standard one."""
    return str(node.op_type) if is_standard(node) else f"{node.domain}.{node.op_type}"


def int_attribute(node: onnx.NodeProto, name: str) -> int:
    """The value of an integer attribute, or 0 if it is absent."""
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def opset(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    """The version of the standard operator set, or 0 if it is not imported."""
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def label(node: onnx.NodeProto) -> str:
    return node_label(node.op_type, node.name, node.output)


def weight_names(graph: onnx.GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [tensor.values.name for tensor in graph.sparse_initializer]


def input_names(body: Body) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in body.input]


def output_names(body: Body) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in body.output]


def declarations(body: Body) -> list[onnx.ValueInfoProto]:
    """The body's `value_info`, with its inputs and outputs unless it is a function, where those have no types."""
    return [*body.value_info, *([*body.input, *body.output] if isinstance(body, onnx.GraphProto) else [])]


def graph_view(body: Body) -> onnx.GraphProto:
    """The body itself if it is a graph, and else a copy of the function's names and nodes in a graph."""
    if isinstance(body, onnx.GraphProto):
        return body
    types = {value.name: value.type for value in body.value_info}
    inputs = [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in body.input]
    outputs = [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in body.output]
    return onnx.GraphProto(node=body.node, input=inputs, output=outputs, value_info=body.value_info)
