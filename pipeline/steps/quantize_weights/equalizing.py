"""Evening out a matrix whose input features differ widely in scale, such as a year among standardized values.

A large feature has small weights, which round to 0 in a block of ordinary ones. And onnxruntime and OpenVINO round
the input in blocks too, where the large feature wipes out its neighbours. So the input is scaled down, and the weights
up, by a power of two.
"""

import numpy as np

from pipeline.graph.builder import Insertions
from pipeline.graph.quantization.layers import Weight
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array

_TOLERATED_BITS, _MOST_BITS = 4, 14  # FP16 holds a factor of up to 14 bits either way


def input_factors(weight: Weight, axis: int) -> Array | None:
    """A factor for each entry of `axis`, which the layers sum over; None if all are 1. It is 0 for an unused one."""
    is_plain = all(not layer.is_embedding and layer.channel_axis != axis for layer in weight.layers)
    if len(weight.shape) != 2 or weight.has_other_readers or not is_plain:
        return None
    peaks = np.zeros(weight.shape[axis], np.float32)
    for rows, values in weight.chunks():
        part = peaks[rows] if axis == 0 else peaks
        np.maximum(part, np.abs(values).max(1 - axis), out=part)
    used = peaks > 0
    if not used.any():
        return None
    exponents = np.frexp(peaks)[1]
    bits = np.clip(exponents - int(np.median(exponents[used])), -_MOST_BITS, _MOST_BITS)
    # An FP16 input that is scaled up could overflow.
    is_odd = (bits < -_TOLERATED_BITS) | ((bits > _TOLERATED_BITS) & (weight.dtype != np.float16))
    factors: Array = np.ldexp(used.astype(np.float32), np.where(is_odd, bits, 0))
    return None if (factors == 1).all() else factors


def scale_inputs(insertions: Insertions, weight: Weight, factors: Array) -> None:
    for layer in weight.layers:
        node = layer.node.proto
        shaped = factors[:, None] if walk.int_attribute(node, "transA") else factors
        name = insertions.constant(weight.scope, f"{weight.name}_input_factors", shaped.astype(weight.dtype))
        node.input[0] = insertions.before[layer.node].add("Mul", node.input[0], name, like=f"{node.input[0]}_evened")
