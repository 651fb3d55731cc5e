"""Rounding a weight to symmetric INT8."""

import numpy as np

from pipeline.graph.quantization.layers import Weight
from pipeline.onnx_io.weights import Array

LARGEST_CODE = 127
# An x86 without VNNI adds two products of a uint8 and a weight in 16 bits, and 2 * 255 * 64 is the most that fits.
_LARGEST_REDUCED_CODE = 64


def shared_channel_axis(weight: Weight) -> int | None:
    """The axis along which scales may differ. Runtimes take none for a stack of matrices."""
    axes = {layer.channel_axis for layer in weight.layers}
    is_stack = len(weight.shape) > 2 and any(layer.node.op_type == "MatMul" for layer in weight.layers)
    return axes.pop() if len(axes) == 1 and not is_stack else None


def round_weight(
    weight: Weight, axis: int | None, *, reduce_range: bool, least_scale: float = 0
) -> tuple[Array, Array]:
    """The codes, and their scale: one number, or one for each entry of `axis`."""
    is_multiplied = not all(layer.is_embedding for layer in weight.layers)
    largest = _LARGEST_REDUCED_CODE if reduce_range and is_multiplied else LARGEST_CODE
    scale = np.maximum(_peaks(weight, axis) / np.float32(largest), np.float32(least_scale))
    # A channel of zeros takes any scale. One like its neighbours' leaves an integer kernel room for the bias.
    usable = scale >= np.finfo(np.float32).tiny
    scale[~usable] = scale.max() if usable.any() else 1
    codes = np.empty(weight.shape, np.int8)
    for rows, values in weight.chunks():
        codes[rows] = np.rint(values / (scale[rows] if axis == 0 else scale))
    return codes, scale.reshape(() if axis is None else -1)


def _peaks(weight: Weight, axis: int | None) -> Array:
    """The largest magnitude at each entry of `axis`, in a shape that broadcasts."""
    others = tuple(other for other in range(len(weight.shape)) if other != axis)
    peaks = np.zeros([size if at == axis else 1 for at, size in enumerate(weight.shape)], np.float32)
    for rows, values in weight.chunks():
        part = peaks[rows] if axis == 0 else peaks
        np.maximum(part, np.abs(values).max(others, keepdims=True), out=part)
    return peaks
