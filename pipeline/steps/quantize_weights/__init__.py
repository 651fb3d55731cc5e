"""Storing a model's weights in 4 or 8 bits, while it goes on computing in floats."""

from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import BuildError
from pipeline.graph.builder import Builder, Insertions
from pipeline.graph.fields import keep_only
from pipeline.graph.quantization.layers import WEIGHT_AT, Rules, Weight, WeightedLayer, select
from pipeline.graph.quantization.precision import BackendName
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.weights import Array, current_store
from pipeline.steps.quantize_weights.blocks import Blocks, round_blocks
from pipeline.util import progress

RULES = Rules(("MatMul", "Gemm", "Gather"), (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16), 21)


@step(changes="precision", weights=False, must_match=True)
def quantize_weights(
    model: onnx.ModelProto,
    *,
    bits: Literal[4, 8] = 4,
    block_size: int = 32,
    keep_nodes: tuple[str, ...] = (),
    backend: BackendName = None,
) -> Report:
    """Store the weights of MatMul and Gemm nodes, and embedding tables, in 4 or 8 bits. It needs no calibration.

    It suits language models. In a browser's wasm it saves download, and can take twice the time of FP32.

    Each `block_size` values along the axis that a product sums over share a scale and a zero point, chosen to minimize
    their error; the last block may be shorter. Weights may be FP32, FP16 or BF16, and activations keep their type. One
    that several nodes read, such as a tied embedding, is stored once. Weights are read in pieces, so memory stays far
    below the model's size.

    It writes only standard operators: UINT4 or UINT8 behind DequantizeLinear, so the opset rises if it is below 21.
    onnxruntime fuses that with its MatMul where `block_size` is a power of two from 16 to 256. TensorRT takes no zero
    points but 0, so this is not for it.

    `keep_nodes` lists nodes to leave as they are, by name or glob; an unnamed node goes by its first output. Nodes
    that share their weights stay too, as does all inside functions. It is an error if nothing can be quantized.

    4 bits move results by several percent a layer, so measure the model with an `accuracy` gate.
    """
    if not 2 <= block_size < 1 << 31:
        raise BuildError(f"a block cannot hold {block_size} values", fix="give a block_size such as 32, 64 or 128")
    selection, report = select(model, RULES, choose_nodes(model, keep_nodes))
    insertions = Insertions(selection.main)
    for weight in progress.tracked(selection.weights, "quantizing", lambda each: tensor_refs.byte_size(each.stored)):
        stored = _StoredWeight(insertions, weight, bits, block_size)
        for layer in weight.layers:
            stored.feed(layer)
        if weight.has_other_readers:
            stored.dequantize(insertions.redefine(weight.scope, weight.name), weight.name, transposed=False)
    insertions.finish()
    return report


class _StoredWeight:
    """Rounds a weight and stores it, and then writes the nodes that read it."""

    def __init__(self, insertions: Insertions, weight: Weight, bits: int, block_size: int) -> None:
        self._insertions, self._weight, self._bits, self._block_size = insertions, weight, bits, block_size
        rank = len(weight.shape)
        blocks = round_blocks(weight, rank - 2 if rank > 2 else 1 - weight.layers[0].channel_axis, bits, block_size)
        self._transposed = all(layer.transposed for layer in weight.layers)
        blocks = blocks.transposed() if self._transposed else blocks
        self._axis, self._parts = blocks.axis, self._store(blocks)

    def feed(self, layer: WeightedLayer) -> None:
        """Give the layer a DequantizeLinear of its own, which a runtime can fuse with it."""
        if layer.is_embedding and layer.transposed == self._transposed and self._axis == 1:
            self._look_up(layer)
            return
        node, name = layer.node.proto, self._insertions.names.take(f"{self._weight.name}_dequantized")
        self.dequantize(self._insertions.before[layer.node], name, transposed=layer.transposed)
        node.input[WEIGHT_AT[node.op_type]] = name
        keep_only(node.attribute, lambda attribute: attribute.name != "transB")

    def dequantize(self, builder: Builder, name: str, *, transposed: bool) -> None:
        parts, axis = self._parts, self._axis
        if transposed != self._transposed:
            parts = [builder.add("Transpose", part, like=f"{part}_transposed", perm=[1, 0]) for part in parts]
            axis = 1 - axis
        builder.add("DequantizeLinear", *parts, output=name, axis=axis, block_size=self._block_size)

    def _look_up(self, layer: WeightedLayer) -> None:
        """Gather first, so that a run widens the rows in use and not the whole table."""
        node, before = layer.node.proto, self._insertions.before[layer.node]
        codes, scale, zero_point = self._parts
        if self._bits == 4:  # Gather takes no 4-bit type
            codes, zero_point = (
                before.add("Cast", part, like=f"{part}_bytes", to=TensorProto.UINT8) for part in (codes, zero_point)
            )
        result = node.output[0]
        rows = [before.add("Gather", part, node.input[1], like=f"{part}_rows") for part in (scale, zero_point)]
        node.input[0], node.output[0] = codes, self._insertions.names.take(f"{result}_quantized")
        after = self._insertions.after[layer.node]
        after.add("DequantizeLinear", node.output[0], *rows, output=result, axis=-1, block_size=self._block_size)

    def _store(self, blocks: Blocks) -> list[str]:
        return [
            self._store_codes("quantized", blocks.codes),
            self._insertions.constant(self._weight.scope, f"{self._weight.name}_scale", blocks.scale),
            self._store_codes("zero_point", blocks.zero_point),
        ]

    def _store_codes(self, part: str, codes: Array) -> str:
        tensor = self._insertions.initializer(self._weight.scope, f"{self._weight.name}_{part}")
        tensor.data_type, tensor.dims[:] = TensorProto.UINT4 if self._bits == 4 else TensorProto.UINT8, codes.shape
        data = np.ascontiguousarray(codes).reshape(-1)
        if self._bits == 4:  # two in a byte, the first in the low half
            second, data = data[1::2] << 4, data[::2].copy()
            data[: len(second)] |= second
        current_store().put(tensor, data.data)
        return str(tensor.name)
