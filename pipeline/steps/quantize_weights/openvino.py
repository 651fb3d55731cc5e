"""Writing a rounded weight as the arithmetic that OpenVINO turns into its kernels for compressed weights.

It reads DequantizeLinear too, but then widens a table and its transpose to FP32 when it compiles the model.
"""

import numpy as np

from pipeline.graph.builder import Builder, Insertions
from pipeline.graph.fields import keep_only
from pipeline.graph.quantization.layers import WEIGHT_AT, Weight
from pipeline.steps.quantize_weights.blocks import Blocks
from pipeline.steps.quantize_weights.standard import store_codes


class OpenVinoWeight:
    """It is stored with the blocks' axis last, and a further axis for the values in a block."""

    def __init__(self, insertions: Insertions, weight: Weight, blocks: Blocks) -> None:
        self._insertions, self._weight = insertions, weight
        self._is_turned = blocks.axis != len(weight.shape) - 1
        codes, scale, zero_point = (
            np.moveaxis(part, blocks.axis, -1) for part in (blocks.codes, blocks.scale, blocks.zero_point)
        )
        *rows, self._width = codes.shape
        size = min(blocks.size, self._width)
        codes = np.pad(codes, [*[(0, 0)] * len(rows), (0, -self._width % size)])
        self._shape = codes.shape
        self._codes = store_codes(insertions, weight, "quantized", codes.reshape(*rows, -1, size), blocks.bits)
        self._zero_point = store_codes(insertions, weight, "zero_point", zero_point[..., None], blocks.bits)
        self._scale = insertions.constant(weight.scope, f"{weight.name}_scale", scale[..., None])

    def write(self) -> None:
        """Each layer gets nodes of its own, in its own graph, so that they can be fused with it."""
        weight = self._weight
        for layer in weight.layers:
            node, name = layer.node.proto, self._insertions.names.take(f"{weight.name}_dequantized")
            self._dequantize(self._insertions.before[layer.node], name, transposed=layer.transposed)
            node.input[WEIGHT_AT[node.op_type]] = name
            keep_only(node.attribute, lambda attribute: attribute.name != "transB")
        if weight.has_other_readers:
            self._dequantize(self._insertions.redefine(weight.scope, weight.name), weight.name, transposed=False)

    def _dequantize(self, builder: Builder, name: str, *, transposed: bool) -> None:
        def integers(*values: int) -> str:
            return self._insertions.constant(self._weight.scope, f"{name}_sizes", np.array(values, np.int64))

        element, rank = self._weight.stored.data_type, len(self._shape)
        operands = (builder.add("Cast", part, like=name, to=element) for part in (self._codes, self._zero_point))
        values = builder.add("Mul", builder.add("Sub", *operands, like=name), self._scale, like=name)
        values = builder.add("Reshape", values, integers(*self._shape), like=name)
        if self._shape[-1] != self._width:
            values = builder.add("Slice", values, integers(0), integers(self._width), integers(-1), like=name)
        if transposed != self._is_turned:
            builder.add("Transpose", values, like=name, perm=[*range(rank - 2), rank - 1, rank - 2])
        builder.nodes[-1].output[0] = name
