"""The graph as a backend's compiler meets it: functions inlined, types inferred, and what could be folded away."""

import contextlib
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import filterfalse

import onnx
import onnx.inliner

from pipeline.graph import inference, operators
from pipeline.graph.index import GraphIndex, Node, Scope, Tensor
from pipeline.graph.op_groups import MEASURING, RANDOM
from pipeline.onnx_io import walk

_SIZED_BY_DATA = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
# The position from which an operator's inputs decide the size of its result.
_SIZED_BY_INPUTS = {
    **dict.fromkeys(
        ("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range"), 0
    ),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot", "Pad", "Reshape", "Slice"), 1),
    **dict.fromkeys(("Split", "Squeeze", "STFT", "Tile", "TopK", "Unsqueeze", "Upsample"), 1),
    **dict.fromkeys(("MaxUnpool", "Resize"), 2),
}


class Dependence(IntEnum):
    """What the values of a tensor depend on. Each level includes those before it."""

    CONSTANTS = 0
    SHAPES = 1
    DEFAULTS = 2
    """Initializers that a caller can override."""
    DATA = 3


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the bodies of its local functions in place of their calls, as far as ONNX can do that."""
    if model.functions:
        with contextlib.suppress(*inference.INFERENCE_ERRORS):
            return onnx.inliner.inline_local_functions(model)
    return model


def operator_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """All nodes but the calls of local functions."""
    return filterfalse(operators.function_calls(model), walk.nodes(model))


def is_onnx_operator(node: onnx.NodeProto) -> bool:
    """Exporters often leave a plug-in's node in the default domain, so the domain alone does not tell."""
    return walk.is_standard(node) and onnx.defs.has(node.op_type)


def element_type(tensor: Tensor) -> int:
    """Falls back on what a Cast casts to, since inference does not reach into a function."""
    if not tensor.element_type and tensor.producer and tensor.producer.op_type == "Cast":
        return walk.int_attribute(tensor.producer.proto, "to")
    return tensor.element_type


def _size_inputs(node: Node) -> Sequence[Tensor]:
    first = 1 if node.op_type.startswith("Reduce") else _SIZED_BY_INPUTS.get(node.op_type, len(node.inputs))
    return node.inputs[first:]


class Analysis:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = inference.infer_shapes(inlined(model))
        self.opset = walk.opset(self.model)
        index, is_call = GraphIndex(self.model), operators.function_calls(self.model)
        roots = [index.main, *(index.functions[key] for key in operators.functions_by_id(self.model))]
        self.main: Scope = index.main
        self.weights = [
            weight
            for root in roots
            for scope in root.nested()
            for weight in (*scope.initializers, *scope.sparse_initializers)
        ]
        self.nodes: list[Node] = []
        """All but the calls of functions, in subgraphs and in functions that could not be inlined too."""
        self._dependence: dict[Tensor | Node, Dependence] = {
            weight: Dependence.DEFAULTS if weight.is_overridable else Dependence.CONSTANTS for weight in self.weights
        }
        self._sized_by_data: set[Tensor] = set()
        for root in roots:
            for node in root.all_nodes():
                self._propagate(node)
                if not is_call(node.proto):
                    self.nodes.append(node)

    def dependence(self, item: Tensor | Node) -> Dependence:
        """What the values of a tensor, or of a node's results, depend on."""
        return self._dependence.get(item, Dependence.DATA) if item else Dependence.CONSTANTS

    def needed_to_fold(self, node: Node) -> Dependence:
        """What must be known for fold_constants to remove the node. For an If, that is only its condition."""
        return self.dependence(node.inputs[0] if node.op_type == "If" and node.inputs else node)

    def deciding_sizes(self) -> set[Tensor]:
        """The tensors whose values some node's size is computed from."""
        pending = [tensor for node in self.nodes for tensor in _size_inputs(node)]
        pending += [node.inputs[0] for node in self.nodes if node.op_type == "Loop" and node.inputs]
        found: set[Tensor] = set()
        while pending:
            if (tensor := pending.pop()) and tensor not in found:
                found.add(tensor)
                if tensor.producer and tensor.producer.op_type not in (*MEASURING, *_SIZED_BY_DATA):
                    pending += tensor.producer.inputs
        return found

    def _propagate(self, node: Node) -> None:
        dependence = self._dependence[node] = self._of_results(node)
        for tensor in node.outputs:
            self._dependence[tensor] = dependence
        if dependence == Dependence.DATA and (
            node.op_type in _SIZED_BY_DATA
            or not self._sized_by_data.isdisjoint(node.inputs)
            or Dependence.DATA in map(self.dependence, _size_inputs(node))
        ):
            self._sized_by_data.update(node.outputs)

    def _of_results(self, node: Node) -> Dependence:
        if node.subgraphs:
            return Dependence.DATA
        found = max(map(self.dependence, node.inputs), default=Dependence.CONSTANTS)
        if node.op_type in MEASURING and node.inputs and node.inputs[0] not in self._sized_by_data:
            found = min(found, Dependence.SHAPES)
        if found < Dependence.DATA and (node.op_type in RANDOM or not is_onnx_operator(node.proto)):
            return Dependence.DATA
        return found
