"""Static quantization, as QuantizeLinear and DequantizeLinear pairs.

Zero points are 0 and biases stay FP32, since TensorRT takes nothing else.
"""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from pipeline.graph.builder import Builder, Insertions
from pipeline.graph.index import Node, Tensor
from pipeline.graph.op_groups import QDQ_PROPAGATING
from pipeline.graph.quantization.layers import WEIGHT_AT, Rules, Selection, Weight, WeightedLayer
from pipeline.onnx_io.weights import read_array
from pipeline.steps.quantize.int8 import LARGEST_CODE, round_weight, shared_channel_axis

_LARGEST_BIAS_CODE = 1 << 30


def _objection(node: Node, in_subgraph: bool) -> str:
    return "inside a subgraph, where calibration cannot see" if in_subgraph else ""


RULES = Rules(WEIGHT_AT, [TensorProto.FLOAT], 13, _objection)


class StaticPlan:
    """The activations to quantize: the input of each layer, and the result of each convolution.

    onnxruntime runs a convolution in integers only if its result is quantized. It needs that of no MatMul or Gemm,
    whose results have outliers in a transformer.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._layers = {layer.node for layer in selection.layers if not layer.is_embedding}
        self._nodes = [node for node in selection.main.nodes if node in self._layers]
        clips = {node for node in selection.main.nodes if node.standard_op in ("Relu", "Clip")}
        self._results = {
            node.outputs[0]: _after_clipping(node.outputs[0], clips)
            for node in self._nodes
            if node.op_type.startswith("Conv") and not self._must_stay_float(node.outputs[0])
        }
        self._measured_at = {node.inputs[0]: node.inputs[0] for node in self._nodes} | self._results

    @property
    def measured(self) -> list[str]:
        """The tensors whose ranges are needed."""
        return list(dict.fromkeys(tensor.name for tensor in self._measured_at.values()))

    def apply(self, ranges: Mapping[str, float], *, per_channel: bool, reduce_range: bool) -> None:
        insertions = Insertions(self._selection.main)
        scales = {tensor: (ranges[at.name] / LARGEST_CODE) or 1 for tensor, at in self._measured_at.items()}
        rounded: dict[Tensor, str] = {}
        for node in self._nodes:
            values, result = node.inputs[0], node.outputs[0]
            if values not in rounded:
                rounded[values] = self._round_trip(insertions, insertions.before[node], values, scales[values])
            node.proto.input[0] = rounded[values]
            if result in self._results:
                rounded[result] = self._round_trip(insertions, insertions.after[node], result, scales[result])
                _redirect(result, rounded[result])
        for weight in self._selection.weights:
            self._store(insertions, weight, scales, per_channel, reduce_range)
        insertions.finish()

    def _store(
        self,
        insertions: Insertions,
        weight: Weight,
        scales: Mapping[Tensor, float],
        per_channel: bool,
        reduce_range: bool,
    ) -> None:
        embeddings = [layer.node for layer in weight.layers if layer.is_embedding]
        axis = shared_channel_axis(weight) if per_channel and not embeddings else None
        least = max(_least_scale(layer, scales) for layer in weight.layers)
        codes, scale = round_weight(weight, axis, reduce_range=reduce_range, least_scale=least)
        parts = {"quantized": codes, "scale": scale, "zero_point": np.zeros(scale.shape, np.int8)}
        inputs = [insertions.constant(weight.scope, f"{weight.name}_{part}", values) for part, values in parts.items()]
        insertions.redefine(weight.scope, weight.name).add("DequantizeLinear", *inputs, output=weight.name, axis=axis)
        for node in embeddings:
            # This pair loses nothing, and lets a runtime look up the codes instead of widening the whole table.
            rows = node.outputs[0]
            if self._layers.isdisjoint(rows.consumers) and not self._must_stay_float(rows):
                _redirect(rows, self._round_trip(insertions, insertions.after[node], rows, float(scale)))

    def _round_trip(self, insertions: Insertions, builder: Builder, tensor: Tensor, scale: float) -> str:
        main = self._selection.main
        parameters = [
            insertions.constant(main, f"{tensor.name}_scale", np.float32(scale)),
            insertions.constant(main, f"{tensor.name}_zero_point", np.int8(0)),
        ]
        codes = builder.add("QuantizeLinear", tensor.name, *parameters, like=f"{tensor.name}_quantized")
        return builder.add("DequantizeLinear", codes, *parameters, like=f"{tensor.name}_dequantized")

    def _must_stay_float(self, tensor: Tensor) -> bool:
        """Whether it is an output, or feeds a layer that is kept: onnxruntime would quantize that between two pairs."""
        return tensor.is_model_output or any(
            self._must_stay_float(node.outputs[0])
            if node.standard_op in QDQ_PROPAGATING | {"Identity"}
            else node.standard_op in ("Conv", "ConvTranspose", "Gemm") and node not in self._layers
            for node in tensor.consumers
        )


def _after_clipping(tensor: Tensor, clips: set[Node]) -> Tensor:
    """What a Relu or Clip makes of `tensor`, if nothing else reads it. The values cut off there need no codes."""
    readers = tensor.consumers
    return readers[0].outputs[0] if len(readers) == 1 and readers[0] in clips else tensor


def _redirect(tensor: Tensor, name: str) -> None:
    for node in tensor.consumers:
        node.proto.input[:] = [name if old == tensor.name else old for old in node.proto.input]


def _least_scale(layer: WeightedLayer, scales: Mapping[Tensor, float]) -> float:
    """A runtime holds the bias in INT32, in units of the input's scale times the weight's, and it has to fit."""
    inputs = layer.node.inputs
    if len(inputs) < 3 or (bias := inputs[2].constant) is None:
        return 0
    values = np.abs(read_array(bias))
    return float(values.max(initial=0, where=np.isfinite(values))) / scales[inputs[0]] / _LARGEST_BIAS_CODE
