"""Visiting every part of a model, in subgraphs and functions too."""

from collections.abc import Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto
"""Anything that holds nodes."""

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS
_TENSOR, _TENSORS = onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS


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


def roots(model: onnx.ModelProto) -> list[Body]:
    """The bodies that see no outer tensors: the main graph and the functions."""
    return [model.graph, *model.functions]


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """The main graph, the functions, and every graph inside those."""
    for root in roots(model):
        yield from nested(root)


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for body in bodies(model):
        yield from body.node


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
    return node.domain in ("", "ai.onnx")


def opset(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    """The version of the standard operator set, or 0 if it is not imported."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def label(node: onnx.NodeProto) -> str:
    """How messages name a node: by its name, or else by what it writes."""
    if node.name or not node.output:
        return f'{node.op_type} "{node.name}"'
    return f'{node.op_type} writing "{node.output[0]}"'
