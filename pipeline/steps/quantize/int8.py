"""Rounding a weight to symmetric INT8."""

from collections.abc import Callable, Iterable

import numpy as np
from onnx import TensorProto

from pipeline.graph.builder import Insertions
from pipeline.graph.quantization.layers import Weight
from pipeline.onnx_io.weights import Array

Chunks = Callable[[], Iterable[tuple[slice, Array]]]

LARGEST_CODE = 127
# An x86 without VNNI adds two products of a uint8 and a weight in 16 bits, and 2 * 255 * 64 is the most that fits.
_LARGEST_REDUCED_CODE = 64


def shared_channel_axis(weight: Weight) -> int | None:
    """The axis along which scales may differ. Runtimes take none for a stack of matrices."""
    axes = {layer.channel_axis for layer in weight.layers}
    is_stack = len(weight.shape) > 2 and any(layer.node.op_type == "MatMul" for layer in weight.layers)
    return axes.pop() if len(axes) == 1 and not is_stack else None


def values_of(weight: Weight) -> Array:
    return np.concatenate([values for _, values in weight.chunks()])


def round_weight(
    weight: Weight, axis: int | None, *, reduce_range: bool, least_scale: Array | float = 0, values: Array | None = None
) -> tuple[Array, Array]:
    """The codes, and their scale: one number, or one for each entry of `axis`. `values` stand in for the weight's."""
    chunks: Chunks = weight.chunks if values is None else lambda: [(slice(None), values)]
    is_multiplied = not all(layer.is_embedding for layer in weight.layers)
    is_convolved = all(layer.node.op_type == "Conv" for layer in weight.layers)
    largest = _LARGEST_REDUCED_CODE if reduce_range and is_multiplied else LARGEST_CODE
    peaks = _peaks(weight.shape, chunks, axis)
    least = np.reshape(least_scale, peaks.shape) if np.size(least_scale) == peaks.size else np.max(least_scale)
    scale = np.maximum(peaks / np.float32(largest), least.astype(np.float32))
    # A channel of zeros takes any scale. One like its neighbours' leaves an integer kernel room for the bias.
    usable = scale >= np.finfo(np.float32).tiny
    scale[~usable] = scale.max() if usable.any() else 1
    codes = np.empty(weight.shape, np.int8)
    for rows, part in chunks():
        exact = part / (scale[rows] if axis == 0 else scale)
        codes[rows] = _round_windows(exact, largest) if is_convolved else np.rint(exact)
    return codes, scale.reshape(() if axis is None else -1)


def add_widening(insertions: Insertions, weight: Weight, axis: int | None) -> None:
    """Store the weight of layers that compute in floats. A runtime widens it once, as it loads the model.

    Behind a DequantizeLinear, onnxruntime would widen it on every run, and do without its fastest convolutions.
    """
    codes, scale = round_weight(weight, axis, reduce_range=False)
    shape = [-1 if at == axis else 1 for at in range(codes.ndim)]
    builder = insertions.redefine(weight.scope, weight.name)
    stored = insertions.constant(weight.scope, f"{weight.name}_quantized", codes)
    unscaled = builder.add("Cast", stored, like=f"{weight.name}_unscaled", to=TensorProto.FLOAT)
    scales = insertions.constant(weight.scope, f"{weight.name}_scale", scale.reshape(shape))
    builder.add("Mul", unscaled, scales, output=weight.name)


def _round_windows(exact: Array, largest: int) -> Array:
    """Round so that each window of a convolution keeps its sum: neighbouring pixels are alike, so its errors cancel.

    The values that were nearest to a half go the other way.
    """
    windows = exact.reshape(*exact.shape[:2], -1)
    codes = np.rint(windows)
    if windows.shape[2] > 1:
        lost = windows - codes
        owed = np.rint(lost.sum(2, np.float64, keepdims=True)).astype(np.float32)
        direction = np.sign(owed)
        ranks = np.argsort(-lost * direction, 2, kind="stable").argsort(2)
        codes = np.clip(codes + direction * (ranks < np.abs(owed)), -largest, largest)
    return np.reshape(codes, exact.shape)


def _peaks(shape: tuple[int, ...], chunks: Chunks, axis: int | None) -> Array:
    """The largest magnitude at each entry of `axis`, in a shape that broadcasts."""
    others = tuple(other for other in range(len(shape)) if other != axis)
    peaks = np.zeros([size if at == axis else 1 for at, size in enumerate(shape)], np.float32)
    for rows, values in chunks():
        part = peaks[rows] if axis == 0 else peaks
        np.maximum(part, np.abs(values).max(others, keepdims=True), out=part)
    return peaks
