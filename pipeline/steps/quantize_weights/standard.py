"""Writing a rounded weight in standard operators: UINT4 or UINT8 behind DequantizeLinear."""

import numpy as np
from onnx import TensorProto

from pipeline.graph.builder import Builder, Insertions
from pipeline.graph.fields import keep_only
from pipeline.graph.quantization.layers import WEIGHT_AT, Weight, WeightedLayer
from pipeline.onnx_io.weights import Array, current_store
from pipeline.steps.quantize_weights.blocks import Blocks, packed


class StandardWeight:
    """For any runtime. Its nodes are those that a default onnxruntime session loads."""

    def __init__(self, insertions: Insertions, weight: Weight, blocks: Blocks) -> None:
        self._insertions, self._weight = insertions, weight
        self._transposed = all(layer.transposed for layer in weight.layers)
        self._blocks = blocks.transposed() if self._transposed else blocks
        self._parts = [
            store_codes(insertions, weight, "quantized", self._blocks.codes, blocks.bits),
            insertions.constant(weight.scope, f"{weight.name}_scale", self._blocks.scale),
            store_codes(insertions, weight, "zero_point", self._blocks.zero_point, blocks.bits),
        ]

    def write(self) -> None:
        weight = self._weight
        for layer in weight.layers:
            self._feed(layer)
        if weight.has_other_readers:
            self._dequantize(self._insertions.redefine(weight.scope, weight.name), weight.name, transposed=False)

    def _feed(self, layer: WeightedLayer) -> None:
        if layer.is_embedding and layer.transposed == self._transposed and self._blocks.axis == 1:
            self._look_up(layer)
        elif layer.scope is self._weight.scope:
            self._feed_whole(layer, self._insertions.before[layer.node])
        else:  # onnxruntime would fuse the two nodes inside a subgraph, and then not find the weight there
            self._feed_whole(layer, self._insertions.at_start(self._weight.scope))

    def _feed_whole(self, layer: WeightedLayer, builder: Builder) -> None:
        """Give the layer a DequantizeLinear of its own, which a runtime can fuse with it."""
        node, name = layer.node.proto, self._insertions.names.take(f"{self._weight.name}_dequantized")
        self._dequantize(builder, name, transposed=layer.transposed)
        node.input[WEIGHT_AT[node.op_type]] = name
        keep_only(node.attribute, lambda attribute: attribute.name != "transB")

    def _dequantize(self, builder: Builder, name: str, *, transposed: bool) -> None:
        parts, axis = self._parts, self._blocks.axis
        if transposed != self._transposed:
            parts = [builder.add("Transpose", part, like=f"{part}_transposed", perm=[1, 0]) for part in parts]
            axis = 1 - axis
        builder.add("DequantizeLinear", *parts, output=name, axis=axis, block_size=self._blocks.size)

    def _look_up(self, layer: WeightedLayer) -> None:
        """Gather first, so that a run widens the rows in use and not the whole table."""
        node, before, after = layer.node.proto, self._insertions.before[layer.node], self._insertions.after[layer.node]
        codes, scale, zero_point = self._parts
        if self._blocks.bits == 4:  # Gather takes no 4-bit type
            codes, zero_point = (
                before.add("Cast", part, like=f"{part}_bytes", to=TensorProto.UINT8) for part in (codes, zero_point)
            )
        result = node.output[0]
        scale, zero_point = (
            before.add("Gather", each, node.input[1], like=f"{each}_rows") for each in (scale, zero_point)
        )
        node.input[0], node.output[0] = codes, self._insertions.names.take(f"{result}_quantized")
        # onnxruntime would take 8-bit rows for the input of an integer MatMul, whose kernel knows no blocks.
        codes, zero_point = (
            after.add("Cast", part, like=f"{part}_words", to=TensorProto.UINT16)
            for part in (node.output[0], zero_point)
        )
        after.add("DequantizeLinear", codes, scale, zero_point, output=result, axis=-1, block_size=self._blocks.size)


def store_codes(insertions: Insertions, weight: Weight, part: str, codes: Array, bits: int) -> str:
    tensor = insertions.initializer(weight.scope, f"{weight.name}_{part}")
    tensor.data_type, tensor.dims[:] = TensorProto.UINT4 if bits == 4 else TensorProto.UINT8, codes.shape
    current_store().put(tensor, packed(np.ascontiguousarray(codes).reshape(-1), bits).data)
    return str(tensor.name)
