"""Which layers a step narrows."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from pipeline.checks.model_file import ModelFile, Values
from pipeline.data.decoder import cache_of
from pipeline.errors import BuildError
from pipeline.graph import inference
from pipeline.graph.index import GraphIndex, Node
from pipeline.graph.quantization.layers import Rules, Selection
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.reader import read_skeleton
from pipeline.search.kept_layers.search import Layer
from pipeline.steps import quantize_weights
from pipeline.steps.quantize import dynamic, static
from pipeline.util.process import ChildDied
from pipeline.util.text import node_handle


def narrowed_layers(path: Path, use: str, parameters: Mapping[str, Any], feed: Values | None) -> list[Layer]:
    """What the step narrows, in the order of the graph. A weight that several nodes share is one layer.

    Narrowing saves a layer's bytes; or, given a `feed`, its time, which goes by how often it reads those bytes.
    """
    model = read_skeleton(path)
    is_kept = choose_nodes(model, parameters["keep_nodes"])
    if use == "to_fp16":
        index = GraphIndex(model, typed=inference.infer_shapes(model))
        nodes = (node for root in (index.main, *index.called_functions) for node in root.all_nodes())
        narrowed = (node for node in nodes if _has_floats(node) and node.op_type not in parameters["keep_ops"])
        found = [([node], _weight_bytes(node)) for node in narrowed if not is_kept(node.proto)]
    else:
        weights = Selection(model, _rules(use, parameters), is_kept).weights
        found = [([each.node for each in weight.layers], tensor_refs.byte_size(weight.stored)) for weight in weights]
    reads = _reads(path, [node for readers, _ in found for node in readers], feed) if feed else None
    layers: dict[str, Layer] = {}
    for readers, size in found:
        name = node_handle(readers[0].proto.name, readers[0].proto.output)
        saving = size if reads is None else size * sum(reads[node] for node in readers)
        known = layers.get(name, Layer(name, readers[0].op_type, 0, 0))
        layers[name] = Layer(name, known.operator, known.weight_bytes + size, known.saving + saving)
    return list(layers.values())


def _reads(path: Path, nodes: Sequence[Node], feed: Values) -> dict[Node, int]:
    """How often each node multiplies by its weight. A decoder's do so once for a token."""
    file, shapes = ModelFile(path, f"{path.name}.copy"), {}
    if not cache_of(file.inputs):
        visible = {name for node in file.model.graph.node for name in node.output}
        with contextlib.suppress(BuildError, ChildDied):
            (shapes,) = file.shapes([feed], [node.proto.output[0] for node in nodes if node.proto.output[0] in visible])

    def positions(node: Node) -> int:
        shape = shapes.get(node.proto.output[0], ())
        if node.op_type.startswith("Conv"):
            return math.prod((*shape[:1], *shape[2:]))
        return math.prod(shape[:-1]) if node.op_type in ("MatMul", "Gemm") else 0

    return {node: positions(node) for node in nodes}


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
