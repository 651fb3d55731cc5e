"""A layer that has its weight to itself, so that the weight and the bias can be adjusted to its input."""

from collections.abc import Iterator

import numpy as np

from pipeline.graph.index import Node, Tensor
from pipeline.graph.quantization.layers import Selection, Weight
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, read_array
from pipeline.runtimes.calibrator import Probe
from pipeline.steps.quantize.folding import sole_reader, stored_in
from pipeline.steps.quantize.int8 import values_of


class Kernel:
    """It holds only the adjustments, and reads the weight again whenever it needs it."""

    def __init__(self, weight: Weight) -> None:
        (layer,) = weight.layers
        self.weight, self.node = weight, layer.node
        self._is_transposed = layer.channel_axis == 1
        self.groups = walk.int_attribute(self.node.proto, "group") or 1
        outputs, inputs = weight.shape[::-1] if self._is_transposed else weight.shape[:2]
        self._input_factors = np.ones(inputs * self.groups, np.float32)
        self._output_divisors = np.ones(outputs, np.float32)
        self.bias_at = _bias_place(self.node, outputs)
        """The node and the input that hold its bias, or would."""

    @property
    def probe(self) -> Probe:
        return Probe(self.node.inputs[0].name, -1 if self.node.op_type == "MatMul" else 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self._input_factors)

    @property
    def result_form(self) -> tuple[int, int]:
        return len(self._output_divisors), len(self.weight.shape)

    def divide_outputs(self, divisors: Array) -> None:
        self._output_divisors *= divisors

    def multiply_inputs(self, factors: Array) -> None:
        self._input_factors *= factors

    def input_sizes(self) -> Array:
        """For each input channel, its largest weight as a share of that output channel's largest."""
        sizes = np.abs(self._grouped(values_of(self.weight))).max(3)
        shares: Array = sizes / np.maximum(sizes.max(2, keepdims=True), np.finfo(np.float32).tiny)
        return np.ravel(np.sqrt(np.square(shares).mean(1)))

    def values(self) -> Array:
        """The adjusted weight, in the shape in which it is stored."""
        grouped = self._grouped(values_of(self.weight)) * self._input_factors.reshape(self.groups, 1, -1, 1)
        rows = grouped.reshape(len(self._output_divisors), -1) / self._output_divisors[:, None]
        return rows.T if self._is_transposed else rows.reshape(self.weight.shape)

    def bias(self) -> Array:
        stored = stored_in(_input(*self.bias_at)) if self.bias_at else None
        bias: Array = (0 if stored is None else read_array(stored)) / self._output_divisors
        return bias

    def mean_effect(self, change: Array, means: Array) -> Array:
        """What a `change` of the adjusted weight adds to each output channel, given each input channel's mean."""
        divided = (means / self._input_factors).reshape(self.groups, 1, -1)
        return np.ravel((self._grouped(change).sum(3) * divided).sum(2))

    def _grouped(self, values: Array) -> Array:
        """By group, output channel, input channel and place in the window."""
        rows = values.T if self._is_transposed else values
        return rows.reshape(self.groups, len(rows) // self.groups, rows.shape[1], -1)


def kernels_of(selection: Selection) -> Iterator[Kernel]:
    for weight in selection.weights:
        node = weight.layers[0].node
        is_plain = node.op_type == "Conv" or (node.op_type in ("MatMul", "Gemm") and len(weight.shape) == 2)
        if is_plain and len(weight.layers) == 1 and not weight.has_other_readers and not _has_factors(node):
            kernel = Kernel(weight)
            if kernel.bias_at or node.op_type == "MatMul":
                yield kernel


def _has_factors(node: Node) -> bool:
    scales = any(each.name in ("alpha", "beta") and each.f != 1 for each in node.proto.attribute)
    return scales or bool(walk.int_attribute(node.proto, "transA"))


def _input(node: Node, at: int) -> Tensor:
    return node.inputs[at] if at < len(node.inputs) else Tensor("")


def _bias_place(node: Node, channels: int) -> tuple[Node, int] | None:
    at = 2
    if node.op_type == "MatMul":
        adder = sole_reader(node.outputs[0])
        if not adder or adder.standard_op != "Add":
            return None
        node, at = adder, int(adder.inputs[0] is node.outputs[0])
    bias = _input(node, at)
    stored = stored_in(bias)
    return (node, at) if not bias or (stored is not None and stored.dims == [channels]) else None
