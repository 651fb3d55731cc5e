"""Where the QuantizeLinear and DequantizeLinear pairs go, so that a runtime finds its integer kernels.

Only what lies between two layers is quantized. What follows the last ones, such as box decoding and the joining of
boxes with scores, stays in floats.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.op_groups import QDQ_PROPAGATING
from pipeline.graph.quantization.precision import Form
from pipeline.onnx_io.weights import read_array
from pipeline.steps.quantize.folding import sole_reader, stored_in

AVERAGING = frozenset({"AveragePool", "GlobalAveragePool"})
_PASSING = QDQ_PROPAGATING | {"Flatten", "Split", "Resize"}
"""Their results keep the codes of their first input."""
_ACTIVATING = frozenset({"Sigmoid", "Mul", "LeakyRelu"})
"""onnxruntime has integer kernels for these. The others fuse them into the convolution before them."""
_COMBINING = frozenset({"Add", "Mul", "Concat"})
_ROUNDED_BY_ONNXRUNTIME = ("Conv", "ConvTranspose", "Gemm")
"""If one of these stands between two pairs, its optimizer rounds the weights, with a single scale."""


class Placement:
    def __init__(self, main: Scope, layers: Collection[Node], form: Form, kept: Collection[Node] = ()) -> None:
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        """The nodes that read a tensor through a pair. Any others read it as it is, unless it is `held`."""
        self.held: dict[Tensor, Node] = {}
        """The tensors that an integer kernel writes, each with its node. A Relu or Clip in between is left out."""
        self.shielded: list[Node] = []
        """Layers that compute in floats, and must not follow a pair directly."""
        self._form, self._layers, self._kept = form, layers, kept
        self._integer: dict[Node, Tensor] = {}
        for node in main.nodes:
            if node in layers:
                self.readers[node.inputs[0]].append(node)
        if form == "portable":
            self._hold_convolutions(main)
            return
        self._grow(main)
        self._prune()
        for node in self._integer:
            for tensor in () if node in layers else self._rounded_inputs(node):
                self.readers[tensor].append(node)
        if form == "onnxruntime":
            self.held = {tensor: node for node in self._integer for tensor in self._results(node)}
            floats = (node for node in main.nodes if node.standard_op in _ROUNDED_BY_ONNXRUNTIME and node not in layers)
            self.shielded = [node for node in floats if self._follows_pair(node.inputs[0])]

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.readers, *self.held]))

    def measured_at(self, tensor: Tensor) -> Tensor:
        """The tensor whose range this one takes."""
        reader, producer = sole_reader(tensor), tensor.producer
        if self._form == "portable":  # the values that are cut off there need no codes
            is_clipped = tensor in self.held and reader and reader.standard_op in ("Relu", "Clip")
            return reader.outputs[0] if reader and is_clipped else tensor
        if producer and producer in self._integer and producer.op_type in _PASSING and self._form != "tensorrt":
            return self.measured_at(producer.inputs[0])
        if reader and reader in self._integer and reader.op_type == "Concat" and self._form != "tensorrt":
            if self._form == "openvino":
                return self.measured_at(self._integer[reader])
            # The range of a Relu that is left out must not reach below 0, nor that of a Clip past its bound.
            if not ceiling_of(tensor) or ceiling_of(tensor) == ceiling_of(self._integer[reader]):
                return self._integer[reader]
        return tensor

    def _hold_convolutions(self, main: Scope) -> None:
        """onnxruntime runs a convolution in integers only if its result is quantized."""
        for node in main.nodes:
            if node in self._layers and node.op_type.startswith("Conv") and not self._must_stay_float(node.outputs[0]):
                self.held[node.outputs[0]] = node

    def _must_stay_float(self, tensor: Tensor) -> bool:
        return tensor.is_model_output or any(
            self._must_stay_float(node.outputs[0])
            if node.standard_op in QDQ_PROPAGATING | {"Identity"}
            else node.standard_op in _ROUNDED_BY_ONNXRUNTIME and node not in self._layers
            for node in tensor.consumers
        )

    def _grow(self, main: Scope) -> None:
        """From the convolutions on. The results of MatMul and Gemm stay floats: in a transformer they have outliers."""
        convolutions = {node for node in self._layers if node.op_type.startswith("Conv")}
        available = {node.inputs[0] for node in convolutions}
        for node in main.nodes:
            can_follow = node not in self._kept and _has_integer_kernel(node)
            if node in convolutions or (can_follow and available.issuperset(_data_inputs(node))):
                self._integer[node] = node.outputs[0] if node.op_type in _PASSING else _after_clipping(node.outputs[0])
                if node in convolutions or not any(tensor.is_model_output for tensor in self._results(node)):
                    available.update(self._results(node))
                else:
                    del self._integer[node]

    def _prune(self) -> None:
        for node in reversed(list(self._integer)):
            readers = (reader for tensor in self._results(node) for reader in tensor.consumers)
            if node not in self._layers and not any(each in self._integer or each in self._layers for each in readers):
                del self._integer[node]

    def _results(self, node: Node) -> list[Tensor]:
        return [self._integer[node], *node.results[1:]]

    def _rounded_inputs(self, node: Node) -> list[Tensor]:
        tensors = list(dict.fromkeys(_data_inputs(node)))
        if self._form == "onnxruntime":
            return tensors
        if node.op_type in _ACTIVATING or (self._form == "tensorrt" and node.op_type not in {"Add", *AVERAGING}):
            return []  # TensorRT itself moves a pair across what only moves values
        if node.op_type == "Add" and self._form == "tensorrt":  # a pair before the sum would part it from its Conv
            fused = [each for each in tensors if each.producer in self._layers and sole_reader(each)]
            return [each for each in tensors if each not in fused[:1]]
        return tensors

    def _follows_pair(self, tensor: Tensor) -> bool:
        while tensor not in self.held and tensor.producer and tensor.producer.standard_op in _PASSING | {"Identity"}:
            tensor = tensor.producer.inputs[0]
        return tensor in self.held


def _ceiling(node: Node) -> float | None:
    """The upper bound of a Relu, or of a Clip from 0. Unsigned codes do the work of such a node."""
    if node.standard_op == "Relu":
        return np.inf
    stored = [stored_in(tensor) for tensor in node.inputs[1:] if tensor]
    if node.standard_op != "Clip" or not stored or not node.inputs[1] or any(each is None for each in stored):
        return None
    low, high, *_ = *(read_array(each).item() for each in stored if each is not None), np.inf
    return float(high) if low == 0 < high else None


def ceiling_of(tensor: Tensor) -> float | None:
    producer = tensor.producer
    if producer and producer.standard_op == "Concat":
        bounds = {_ceiling(each.producer) if each.producer else None for each in producer.inputs}
        return bounds.pop() if len(bounds) == 1 else None
    return _ceiling(producer) if producer else None


def _after_clipping(tensor: Tensor) -> Tensor:
    reader = sole_reader(tensor)
    is_clipped = reader and _ceiling(reader) and not reader.outputs[0].is_model_output
    return reader.outputs[0] if reader and is_clipped else tensor


def _data_inputs(node: Node) -> list[Tensor]:
    return node.inputs if node.op_type in _COMBINING else node.inputs[:1]


def _has_integer_kernel(node: Node) -> bool:
    attributes = {each.name: each for each in node.proto.attribute}
    if node.standard_op == "Resize":
        is_nearest = "mode" not in attributes or attributes["mode"].s == b"nearest"
        return is_nearest and "extrapolation_value" not in attributes
    if node.standard_op == "MaxPool":
        return len(node.results) == 1
    if node.standard_op == "AveragePool":
        return "dilations" not in attributes
    return node.standard_op in _PASSING | _ACTIVATING | _COMBINING | AVERAGING
