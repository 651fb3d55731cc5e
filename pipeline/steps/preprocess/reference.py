"""What `preprocess` must compute, in plain NumPy."""

from typing import Any

import numpy as np

from pipeline.api import Run, Tensors
from pipeline.errors import named_or_only
from pipeline.onnx_io.weights import Array
from pipeline.steps.preprocess.image import ImageInput, Layout, PerChannel, swapped
from pipeline.steps.preprocess.resizing import RESIZES_BYTES
from pipeline.util.fitting import LETTERBOX_GREY, Interpolation, Span, placement

_BYTE_ROUNDING = 1.5
"""In grey levels. onnxruntime resizes bytes with weights of 10 bits, and drops the result's fraction."""


def expected(
    before: Run,
    inputs: Tensors,
    *,
    input: str | None,
    name: str | None,
    dtype: str,
    layout: Layout,
    model_layout: Layout | None,
    swap_channels: bool,
    scale: float,
    mean: PerChannel,
    std: PerChannel,
    fit: str,
    crop_fraction: float,
    interpolation: Interpolation,
    backend: str | None,
) -> Tensors:
    input = named_or_only("input", input, before.inputs)
    image = ImageInput.of(input, before.inputs[input].dtype, before.inputs[input].shape, model_layout)
    others = dict(inputs)
    pixels = others.pop(name or input).astype(np.float32)

    pixels = pixels if layout == "nhwc" else np.moveaxis(pixels, -3, -1)
    frame = pixels.shape[-3:-1]
    height, width = (
        new if isinstance(new, int) else old for old, new in zip(frame, (image.height, image.width), strict=True)
    )
    rows, columns = placement(fit, frame, (height, width), crop_fraction)
    for axis, span, size in ((-2, columns, width), (-3, rows, height)):
        pixels = _resized(pixels, axis, span.size, interpolation)
        pixels = _placed(pixels.clip(0, 255) if dtype == "uint8" else pixels, axis, span, size)
    if swap_channels:
        pixels = pixels[..., swapped(pixels.shape[-1])]
    values = (pixels * np.float32(scale) - np.array(mean, np.float32)) / np.array(std, np.float32)

    within = {}
    if dtype == "uint8" and backend in RESIZES_BYTES and frame != (height, width):
        levels = np.abs(_BYTE_ROUNDING * scale / np.array(std)) + (image.dtype.kind in "iu")
        limit = levels + np.abs(values) * (np.finfo(np.float16).eps if image.dtype == np.float16 else 0)
        within[input] = _in_layout(limit, image)
    if image.dtype.kind in "iu":
        values, limits = np.floor(values + 0.5), np.iinfo(image.dtype)
        if values.min() < limits.min - 1 or values.max() > limits.max + 1:
            what = f'clips values from {values.min():g} to {values.max():g} to fit "{input}", which is {image.dtype}'
            before.reject(what, "correct scale, mean and std", as_fed=True)
        values = values.clip(limits.min, limits.max)
    return before(others | {input: _in_layout(values, image).astype(image.dtype)}, within=within)


def _in_layout(values: Array, image: ImageInput) -> Array:
    return values if image.layout == "nhwc" else np.moveaxis(values, -1, -3)


def _resized(pixels: Array, axis: int, size: int, interpolation: Interpolation) -> Array:
    """Resize one axis. Pixel i covers i to i + 1, and each new one mixes the old ones around its centre."""
    old = pixels.shape[axis]
    if size == old:
        return pixels
    centres = (np.arange(size, dtype=np.float32) + 0.5) / np.float32(size / old) - 0.5
    if interpolation == "nearest":
        return pixels.take(np.floor(centres + 0.5).astype(int).clip(0, old - 1), axis)
    # Against aliasing, Pillow widens its filter by as much as the image shrinks.
    width = 1 if interpolation == "opencv" else max(old / size, 1)
    distances = np.abs(np.arange(old) - centres[:, None].astype(float)) / width
    weights = _cubic(distances) if interpolation == "bicubic" else np.maximum(1 - distances, 0)
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return np.moveaxis(np.tensordot(weights, pixels, (1, axis)), 0, axis)


def _cubic(d: Array) -> Any:
    """Keys' filter, with a = -0.5."""
    return np.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (((d - 5) * d + 8) * d - 4) * (d < 2))


def _placed(pixels: Array, axis: int, span: Span, size: int) -> Array:
    """Cut or pad one axis to `size`."""
    positions = np.arange(size) - span.offset
    inside = ((positions >= 0) & (positions < span.size)).reshape(-1, *[1] * (-axis - 1))
    return np.where(inside, pixels.take(positions.clip(0, span.size - 1), axis), np.float32(LETTERBOX_GREY))
