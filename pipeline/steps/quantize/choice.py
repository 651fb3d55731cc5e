"""Choosing the nodes to quantize. Given all that it knows, the quantizer would round masks and pixel boxes too."""

from collections import defaultdict
from collections.abc import Callable, Container

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.graph import operators
from pipeline.graph.elements import FLOATS
from pipeline.graph.fields import keep_only
from pipeline.graph.index import GraphIndex, Scope, Tensor
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import read_array

ASKED = "keep_nodes"
_WEIGHT_AT = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
_SMALLEST_EMBEDDING = 16  # a narrower table holds anchors or coordinates, which must not round


class Choice:
    def __init__(self, model: onnx.ModelProto, is_kept: Callable[[onnx.NodeProto], bool], *, static: bool) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.left: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        """The nodes with a weight that stay FP32, by reason."""
        self._static, self._is_kept = static, is_kept
        self._kept_weights = {name for node in walk.nodes(model) if is_kept(node) for name in node.input}
        self._defaults = {tensor.name: tensor for tensor in model.graph.initializer}
        self._visit(GraphIndex(model).main, "")
        for function in model.functions:
            inside = list(walk.nodes_in(function))
            if found := [node for node in inside if node.op_type in _WEIGHT_AT.keys() - {"Gather"}]:
                self.left["inside a function"] += found

    @property
    def weights(self) -> set[str]:
        """The tensors that the chosen nodes read."""
        return {name for node in self.nodes for name in node.input}

    def _visit(self, scope: Scope, barred: str) -> None:
        """`barred` is the reason why nothing in this graph can be quantized, if there is one."""
        for node in scope.nodes:
            for subgraph in node.subgraphs:
                unseen = "inside a subgraph, where calibration cannot see" * self._static
                self._visit(subgraph, barred or (ASKED if self._is_kept(node.proto) else unseen))
            if node.op_type not in _WEIGHT_AT or not walk.is_standard(node.proto):
                continue
            tensor = node.inputs[_WEIGHT_AT[node.op_type]]
            weight = tensor.constant or self._defaults.get(tensor.name)
            if weight is None or not _is_weight(node.proto, weight):
                continue
            if reason := barred or self._objection(node.proto, tensor, weight):
                self.left[reason].append(node.proto)
            else:
                self.nodes.append(node.proto)

    def _objection(self, node: onnx.NodeProto, tensor: Tensor, weight: TensorProto) -> str:
        if tensor.name in self._kept_weights:
            return ASKED
        if tensor.constant is None:
            return "their weights are also inputs; put fold_constants with freeze_inputs = true first"
        if weight.data_type != TensorProto.FLOAT:
            return "their weights are not FP32" + "; put to_fp32 first" * (weight.data_type != TensorProto.DOUBLE)
        if not self._static and (node.op_type == "ConvTranspose" or _scales_or_turns(node)):
            return "they have no dynamic form; give calibration"
        if not np.isfinite(read_array(weight)).all():
            return "their weights hold NaN or infinity"
        return ""


def _is_weight(node: onnx.NodeProto, tensor: TensorProto) -> bool:
    if tensor.data_type not in FLOATS or len(tensor.dims) < 2 or 0 in tensor.dims:
        return False
    if node.op_type != "Gather":
        return True
    by_rows = len(tensor.dims) == 2 and not any(attribute.i for attribute in node.attribute)
    return by_rows and tensor.dims[1] >= _SMALLEST_EMBEDDING and tensor_refs.is_large(tensor)


def _scales_or_turns(node: onnx.NodeProto) -> bool:
    """Whether the node is a Gemm that is more than a MatMul and an Add."""
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    return any(onnx.helper.get_attribute_value(a) != plain[a.name] for a in node.attribute if a.name in plain)


def weights_as_initializers(graph: onnx.GraphProto, names: Container[str]) -> None:
    """The quantizer takes the result of a Constant for an activation."""
    moved = set()
    for node in graph.node:
        for inner in walk.subgraphs(node):
            weights_as_initializers(inner, names)
        if (tensor := operators.constant_of(node)) is not None and node.output[0] in names:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            moved.add(node.output[0])
    keep_only(graph.node, lambda node: moved.isdisjoint(node.output))
