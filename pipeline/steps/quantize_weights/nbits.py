"""Writing a rounded matrix for onnxruntime's own kernels, MatMulNBits and GatherBlockQuantized.

Its optimizer makes the first from standard nodes too, but only for a weight with one reader in the same graph. These
also serve both branches of a merged decoder and a tied embedding from one copy.
"""

import numpy as np
from onnx import TensorProto, helper

from pipeline.graph.builder import Insertions
from pipeline.graph.fields import replace_all
from pipeline.graph.quantization.layers import Weight, WeightedLayer
from pipeline.onnx_io import walk
from pipeline.steps.quantize_weights.blocks import Blocks, packed

DOMAIN = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_IN_INT8 = 4  # the accuracy level at which the input is rounded too, in the same blocks


def takes(weight: Weight, block_size: int) -> bool:
    axis = weight.layers[0].channel_axis
    if len(weight.shape) != 2 or weight.has_other_readers or weight.stored.data_type == TensorProto.BFLOAT16:
        return False
    has_whole_blocks = weight.shape[1 - axis] % block_size == 0
    return block_size in _BLOCK_SIZES and all(
        layer.channel_axis == axis and (has_whole_blocks or not layer.is_embedding) for layer in weight.layers
    )


class NBitsWeight:
    """It is stored with a row for each output channel or token."""

    def __init__(self, insertions: Insertions, weight: Weight, blocks: Blocks) -> None:
        self._insertions, self._weight = insertions, weight
        blocks = blocks if blocks.axis == 1 else blocks.transposed()
        self._rows, self._width = blocks.codes.shape
        self._settings = {"bits": blocks.bits, "block_size": blocks.size}
        codes = np.pad(blocks.codes, [(0, 0), (0, -self._width % blocks.size)]).reshape(self._rows, -1, blocks.size)
        parts = {
            "quantized": packed(codes, blocks.bits),
            "scale": blocks.scale,
            "zero_point": packed(blocks.zero_point, blocks.bits),
        }
        self._parts = [insertions.constant(weight.scope, f"{weight.name}_{part}", each) for part, each in parts.items()]

    def write(self) -> None:
        codes, *parameters = self._parts
        if any(layer.is_embedding for layer in self._weight.layers):
            scope = self._weight.scope
            shape = self._insertions.constant(scope, f"{codes}_shape", np.array([self._rows, -1], np.int64))
            codes = self._insertions.at_start(scope).add("Reshape", codes, shape, like=f"{codes}_table")
        for layer in self._weight.layers:
            if layer.is_embedding:
                inputs = [codes, layer.node.proto.input[1], *parameters]
                self._replace(layer, "GatherBlockQuantized", inputs, gather_axis=0, quantize_axis=1)
            else:
                self._multiply(layer)

    def _multiply(self, layer: WeightedLayer) -> None:
        node, before, after = layer.node.proto, self._insertions.before[layer.node], self._insertions.after[layer.node]
        values, result = node.input[0], node.output[0]
        factors = {attribute.name: attribute.f for attribute in node.attribute}
        bias = "".join(node.input[2:]) if factors.get("beta") != 0 else ""
        if walk.int_attribute(node, "transA"):
            values = before.add("Transpose", values, like=f"{values}_transposed", perm=[1, 0])
        if node.op_type == "Gemm":
            node.output[0] = self._insertions.names.take(f"{result}_product")
            terms = [self._times(layer, node.output[0], factors.get("alpha", 1))]
            terms += [self._times(layer, bias, factors.get("beta", 1))] if bias else []
            after.add("Add" if bias else "Identity", *terms, output=result)
        self._replace(
            layer, "MatMulNBits", [values, *self._parts], K=self._width, N=self._rows, accuracy_level=_IN_INT8
        )

    def _times(self, layer: WeightedLayer, name: str, factor: float) -> str:
        if factor == 1:
            return name
        constant = self._insertions.constant(layer.scope, f"{name}_factor", np.array(factor, self._weight.dtype))
        return self._insertions.after[layer.node].add("Mul", name, constant, like=f"{name}_scaled")

    def _replace(self, layer: WeightedLayer, operator: str, inputs: list[str], **attributes: int) -> None:
        node, graph = layer.node.proto, walk.graph_view(layer.scope.proto)
        node.op_type, node.domain, node.input[:] = operator, DOMAIN, inputs
        replace_all(node.attribute, [helper.make_attribute(*each) for each in (attributes | self._settings).items()])
        if layer.node.outputs[0].type is None:  # ONNX infers nothing past an operator that it does not know
            graph.value_info.append(helper.make_tensor_value_info(node.output[0], self._weight.stored.data_type, None))
