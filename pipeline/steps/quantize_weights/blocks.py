"""Rounding a weight in blocks, each with a scale and a zero point of its own."""

from dataclasses import dataclass

import numpy as np

from pipeline.graph.quantization.layers import Weight
from pipeline.onnx_io.weights import Array

# The shares of a block's range that its codes may span. With 16 codes, clipping the extremes a little often pays.
_SPANS = {4: (1, 0.95, 0.9, 0.85, 1.05), 8: (1,)}


@dataclass(frozen=True)
class Blocks:
    """`value = (code - zero_point) * scale`, with a scale and a zero point for each `size` along `axis`."""

    codes: Array
    scale: Array
    zero_point: Array
    axis: int
    size: int
    bits: int

    def transposed(self) -> "Blocks":
        return Blocks(self.codes.T, self.scale.T, self.zero_point.T, 1 - self.axis, self.size, self.bits)


def round_blocks(weight: Weight, axis: int, bits: int, block_size: int, input_factors: Array | None) -> Blocks:
    """The matrix is divided by `input_factors` along `axis`, if there are any."""
    grid = [-(-size // block_size) if at == axis else size for at, size in enumerate(weight.shape)]
    parts = np.empty(weight.shape, np.uint8), np.empty(grid, weight.dtype), np.empty(grid, np.uint8)
    result = Blocks(*parts, axis, block_size, bits)
    block_size = min(block_size, weight.shape[axis])
    for rows, values in weight.chunks(block_size if axis == 0 else 1):
        turned = np.moveaxis(values, axis, 0)
        if input_factors is not None:
            factors = input_factors[rows] if axis == 0 else input_factors
            turned = turned / np.where(factors, factors, np.float32(1))[:, None]
        length, *rest = turned.shape
        padded = np.zeros((-(-length // block_size) * block_size, *rest), np.float32)  # 0 always has an exact code
        padded[:length] = turned
        blocks = padded.reshape(-1, block_size, *rest)
        scale, zero_point = _fit(blocks, bits, weight.dtype)
        codes = _encode(blocks, scale.astype(np.float32), zero_point, bits) + zero_point
        result.codes[rows] = np.moveaxis(codes.reshape(padded.shape)[:length], 0, axis)
        grid_rows = slice(rows.start // block_size, -(-rows.stop // block_size)) if axis == 0 else rows
        result.scale[grid_rows] = np.moveaxis(scale[:, 0], 0, axis)
        result.zero_point[grid_rows] = np.moveaxis(zero_point[:, 0], 0, axis)
    return result


def packed(codes: Array, bits: int) -> Array:
    """As bytes. With 4 bits, each holds two neighbours along the last axis, the first in its low half."""
    if bits == 8:
        return codes
    data, second = codes[..., ::2].copy(), codes[..., 1::2] << 4
    data[..., : second.shape[-1]] |= second
    return data


def _fit(blocks: Array, bits: int, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    """The scale and zero point with the least squared error along axis 1. Large values count more, as in a product."""
    top = (1 << bits) - 1
    low, high = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    least = np.float32(np.finfo(np.float16).smallest_subnormal if dtype == np.float16 else np.finfo(np.float32).tiny)
    step = np.maximum((high - low) / np.float32(top), least)
    # In units of the plain step, so that squares neither overflow nor vanish.
    values, middle = blocks / step, (high + low) / step / 2
    importance = np.abs(values)
    importance += importance.mean(1, keepdims=True)
    best_gain, best_span, best_zero = np.full_like(step, -1), np.ones_like(step), np.zeros_like(step)
    for span in _SPANS[bits]:
        zero = np.clip(np.rint(top / 2 - middle / span), 0, top)
        codes = _encode(values, np.float32(span), zero, bits)
        weighted = codes * importance
        energy = np.maximum((weighted * codes).sum(1, keepdims=True), np.float32(1e-30))
        overlap = (weighted * values).sum(1, keepdims=True)
        gain = overlap * overlap / energy  # what the best scale for these codes takes off the error
        better = gain > best_gain
        for best, new in ((best_gain, gain), (best_span, overlap / energy), (best_zero, zero)):
            np.copyto(best, new, where=better)
    scale = np.maximum(step * best_span, least)
    if dtype == np.float16:  # its smallest numbers are far apart, and a scale that is too small would clip
        scale = np.where(scale < np.finfo(np.float16).tiny, np.ceil(scale / least) * least, scale)
    return scale.astype(dtype), best_zero


def _encode(values: Array, scale: Array | np.float32, zero_point: Array, bits: int) -> Array:
    """The codes, less the zero point."""
    codes: Array = values / scale
    np.rint(codes, out=codes)
    np.maximum(codes, -zero_point, out=codes)
    np.minimum(codes, (1 << bits) - 1 - zero_point, out=codes)
    return codes
