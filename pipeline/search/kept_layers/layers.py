"""Which layers a step narrows."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from pipeline.graph import inference
from pipeline.graph.index import GraphIndex, Node
from pipeline.graph.quantization.layers import Rules, Selection
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import tensor_refs
from pipeline.search.kept_layers.search import Layer
from pipeline.steps import quantize_weights
from pipeline.steps.quantize import dynamic, static
from pipeline.util.text import node_handle

TUNABLE = ("quantize", "quantize_weights", "to_fp16")


def narrowed_layers(
    model: onnx.ModelProto, use: str, parameters: Mapping[str, Any], fixed: Sequence[str]
) -> list[Layer]:
    """What the step narrows, in the order of the graph. A weight that several nodes share is one layer."""
    is_kept = choose_nodes(model, fixed)
    if use == "to_fp16":
        index = GraphIndex(model, typed=inference.infer_shapes(model))
        nodes = (node for root in (index.main, *index.called_functions) for node in root.all_nodes())
        narrowed = (node for node in nodes if _has_floats(node) and node.op_type not in parameters["keep_ops"])
        found = [(node, _weight_bytes(node)) for node in narrowed if not is_kept(node.proto)]
    else:
        weights = Selection(model, _rules(use, parameters), is_kept).weights
        found = [(weight.layers[0].node, tensor_refs.byte_size(weight.stored)) for weight in weights]
    layers: dict[str, Layer] = {}
    for node, size in found:
        name = node_handle(node.proto.name, node.proto.output)
        layers[name] = Layer(name, node.op_type, size + (layers[name].weight_bytes if name in layers else 0))
    return list(layers.values())


def _rules(use: str, parameters: Mapping[str, Any]) -> Rules:
    if use == "quantize_weights":
        return quantize_weights.RULES
    return static.RULES if parameters.get("calibration") else dynamic.RULES


def _has_floats(node: Node) -> bool:
    """Whether it computes in FP32, as far as is known. A constant, a branch or a call only follows other nodes."""
    if node.op_type in ("Constant", "Shape", "Size") or node.subgraphs or node.function:
        return False
    types = {tensor.element_type for tensor in (*node.inputs, *node.outputs) if tensor}
    return not types.isdisjoint((onnx.TensorProto.FLOAT, onnx.TensorProto.UNDEFINED))


def _weight_bytes(node: Node) -> int:
    constants = (constant for tensor in node.inputs if (constant := tensor.constant) is not None)
    return sum(tensor_refs.byte_size(each) for each in constants if each.data_type == onnx.TensorProto.FLOAT)
