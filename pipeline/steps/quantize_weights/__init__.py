"""Storing a model's weights in 4 or 8 bits, while it goes on computing in floats."""

from typing import Literal

import onnx
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import BuildError
from pipeline.graph.builder import Insertions
from pipeline.graph.quantization.layers import Rules, select
from pipeline.graph.quantization.precision import BackendName, form_of
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import tensor_refs
from pipeline.steps.quantize_weights import equalizing, nbits
from pipeline.steps.quantize_weights.blocks import round_blocks
from pipeline.steps.quantize_weights.openvino import OpenVinoWeight
from pipeline.steps.quantize_weights.standard import StandardWeight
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

    Each `block_size` values along the axis that a product sums over share a scale and a zero point. Weights may be
    FP32, FP16 or BF16, or computed from constants. One that the model reads or holds twice, such as a tied embedding,
    is stored once. Input features of very different scales are evened out first, since runtimes round the input too.

    For onnxruntime it writes MatMulNBits where `block_size` is a power of two from 16 to 256, for OpenVINO the
    arithmetic that it fuses, and else DequantizeLinear. The opset rises to 21. TensorRT, LiteRT and ncnn refuse it.

    `keep_nodes` (names or globs) stay as they are, as do the nodes that share their weights and all inside functions.

    Measure the result with an `accuracy` gate. In onnxruntime, SmolLM2-135M took half of FP32's time a token with 8
    bits, at 0.2% more perplexity; with 4 bits, 0.4 of the time at 34% more.
    """
    if not 2 <= block_size < 1 << 31:
        raise BuildError(f"a block cannot hold {block_size} values", fix="give a block_size such as 32, 64 or 128")
    selection, report = select(model, RULES, choose_nodes(model, keep_nodes))
    insertions, form = Insertions(selection.main), form_of(backend)
    for weight in progress.tracked(selection.weights, "quantizing", lambda each: tensor_refs.byte_size(each.stored)):
        rank = len(weight.shape)
        axis = rank - 2 if rank > 2 else 1 - weight.layers[0].channel_axis
        factors = equalizing.input_factors(weight, axis)
        if factors is not None:
            equalizing.scale_inputs(insertions, weight, factors)
        blocks = round_blocks(weight, axis, bits, block_size, factors)
        if form == "onnxruntime" and nbits.takes(weight, block_size):
            nbits.NBitsWeight(insertions, weight, blocks).write()
            if all(each.domain != nbits.DOMAIN for each in model.opset_import):
                model.opset_import.add(domain=nbits.DOMAIN, version=1)
        else:
            (OpenVinoWeight if form == "openvino" else StandardWeight)(insertions, weight, blocks).write()
    insertions.finish()
    return report
