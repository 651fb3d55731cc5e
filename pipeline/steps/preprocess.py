"""Moving an image model's pre-processing into the graph, so that it takes a camera's frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Report, Run, Tensors, step
from pipeline.errors import BuildError, named_or_only
from pipeline.graph import declared
from pipeline.graph.interface import Dimension
from pipeline.graph.surgeon.toolkit import Editor, is_op, with_needed_opset
from pipeline.onnx_io.weights import Array
from pipeline.util.text import shape_text

Layout = Literal["nhwc", "nchw"]
PerChannel = float | tuple[float, ...]

_USUAL_CHANNELS = (3, 1, 4)


def expected(
    before: Run,
    inputs: Tensors,
    *,
    input: str | None,
    name: str | None,
    layout: Layout,
    model_layout: Layout | None,
    swap_channels: bool,
    scale: float,
    mean: PerChannel,
    std: PerChannel,
) -> Tensors:
    input = named_or_only("input", input, before.inputs)
    image = ImageInput.of(input, before.inputs[input].dtype, before.inputs[input].shape, model_layout)
    others = dict(inputs)
    pixels = others.pop(name or input).astype(np.float32)

    pixels = pixels if layout == "nhwc" else np.moveaxis(pixels, -3, -1)
    pixels = _bilinear(_bilinear(pixels, -3, image.height), -2, image.width)
    if swap_channels:
        pixels = pixels[..., _swapped(pixels.shape[-1])]
    values = (pixels * np.float32(scale) - np.array(mean, np.float32)) / np.array(std, np.float32)
    values = values if image.layout == "nhwc" else np.moveaxis(values, -1, -3)

    if image.dtype.kind in "iu":
        values = np.floor(values + 0.5).clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return before(others | {input: values.astype(image.dtype)})


def _bilinear(pixels: Array, axis: int, size: Dimension) -> Array:
    """Resize one axis. Pixel i covers i to i + 1, and each new one mixes the two old ones nearest to its centre."""
    old = pixels.shape[axis]
    if not isinstance(size, int) or size == old:
        return pixels
    centres = ((np.arange(size, dtype=np.float32) + 0.5) / np.float32(size / old) - 0.5).clip(0, old - 1)
    low = centres.astype(int)
    weight = (centres % 1).reshape(-1, *[1] * (-axis - 1))
    mixed: Array = pixels.take(low, axis) * (1 - weight) + pixels.take(np.minimum(low + 1, old - 1), axis) * weight
    return mixed


def _swapped(channels: int) -> list[int]:
    """Red for blue. Grey and alpha stay."""
    return [2, 1, 0, *range(3, channels)] if channels >= 3 else list(range(channels))


@dataclass(frozen=True)
class ImageInput:
    """The input of the model before the step."""

    name: str
    dtype: np.dtype[Any]
    layout: Layout
    batch: list[Dimension]
    """Empty for a model that takes one image."""
    channels: Dimension
    height: Dimension
    width: Dimension

    @classmethod
    def of(cls, name: str, dtype: Any, shape: Sequence[Dimension] | None, layout: Layout | None) -> "ImageInput":
        if shape is None or len(shape) not in (3, 4) or dtype is None or np.dtype(dtype).kind in "bOc":
            raise BuildError(
                f'input "{name}" is no image: preprocess needs numbers with a height, a width and channels',
                details=[] if shape is None else [f"it is {np.dtype(dtype)} {shape_text(shape)}"],
                fix="choose another input, or give it an axis of channels with reshape_input first",
            )
        *batch, first, middle, last = shape
        if layout is None and first not in _USUAL_CHANNELS and last not in _USUAL_CHANNELS:
            raise BuildError(
                f'cannot tell which axis of "{name}" {shape_text(shape)} holds the channels',
                fix='set model_layout to "nchw" or "nhwc"',
            )
        if layout == "nchw" or (layout is None and first in _USUAL_CHANNELS):
            return cls(name, np.dtype(dtype), "nchw", batch, first, middle, last)
        return cls(name, np.dtype(dtype), "nhwc", batch, last, first, middle)


@step(changes="rounding", reference=expected)
def preprocess(
    graph: gs.Graph,
    *,
    input: str | None = None,
    name: str | None = None,
    dtype: Literal["uint8", "float32"] = "uint8",
    layout: Layout = "nhwc",
    swap_channels: bool = False,
    size: tuple[int | str, int | str] | None = None,
    scale: float = 1.0,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    model_layout: Layout | None = None,
) -> Report:
    """Make an image input take raw frames: resize them, swap red and blue, and normalize.

    `input` may be left out if the model has only one, and keeps its name unless `name` is given. `dtype`, `layout` and
    `size` describe the frames. `size` is a height and a width, each a number or a name for a free axis; by default it
    is the model's. Frames of another size are stretched to the model's as `cv2.resize` does it by default: bilinear,
    with half-pixel centres and no antialiasing. An axis that the model leaves free is not resized.

    `swap_channels` turns BGR into RGB, or back. The model then gets `(pixel * scale - mean) / std`, where `mean` and
    `std` are one number, or one for each channel in the model's order. This is computed in float32, and rounded for a
    model that takes integers. The frames go straight into a Cast, as TensorRT demands of UINT8.

    The model's channels are taken to be on the axis of size 1, 3 or 4, before the height or else after the width.
    `model_layout` settles any other case. A model without a batch axis takes frames without one.
    """
    edit = Editor(graph)
    old = _find(graph, named_or_only("input", input, [tensor.name for tensor in graph.inputs]))
    image = ImageInput.of(old.name, edit.dtype(old), edit.shape(old), model_layout)
    height, width = _frame_size(image, size)
    _check_numbers(image, scale, mean, std)
    channels = image.channels if isinstance(image.channels, int) else max(np.size(mean), np.size(std), 0)
    channels = 3 if swap_channels and channels == 1 != image.channels else channels
    declared_channels = channels if channels > 1 else image.channels
    axes = [height, width, declared_channels] if layout == "nhwc" else [declared_channels, height, width]
    resizes = any(isinstance(new, int) and new != old for old, new in ((height, image.height), (width, image.width)))
    normalizes = scale != 1 or np.any(np.not_equal(mean, 0)) or np.any(np.not_equal(std, 1))
    planar = "nchw" if resizes else image.layout  # NPUs and TensorRT resize only the last two axes
    rank = len(image.batch) + 3

    def convert(frames: gs.Variable) -> gs.Tensor:
        x = frames if dtype == "float32" else edit.add("Cast", frames, to=np.float32)
        x = _transposed(edit, x, rank, layout, planar)
        if resizes:
            x = _resized(edit, x, image, [*image.batch, declared_channels, height, width])
        if swap_channels and channels >= 3:
            axis = rank - (3 if planar == "nchw" else 1)  # ncnn gets a Gather along it wrong
            planes = [edit.add("Slice", x, starts=[at], ends=[at + 1], axes=[axis]) for at in _swapped(channels)]
            x = edit.add("Concat", *planes, axis=axis)
        for op, numbers, neutral in (("Mul", scale, 1), ("Sub", mean, 0), ("Div", std, 1)):
            if np.any(np.not_equal(numbers, neutral)):
                operand = np.array(numbers, np.float32)
                per_channel = [-1, 1, 1] if planar == "nchw" else [1, 1, -1]
                x = edit.add(op, x, operand.reshape([1] * len(image.batch) + per_channel if operand.size > 1 else []))
        x = _transposed(edit, x, rank, planar, image.layout)
        x = _in_model_type(edit, x, image, is_whole=dtype == "uint8" and not (resizes or normalizes))
        if resizes:  # inference does not always follow computed sizes
            x.dtype, x.shape = edit.dtype(x), edit.shape(_find(graph, image.name))
        return x

    shape = [*image.batch, *axes]
    new = with_needed_opset(
        edit,
        lambda: edit.insert_before(_find(graph, image.name), convert, name=name or "", dtype=dtype, shape=shape),
        "preprocess",
    )
    edit.report.changed.append(f'"{new.name}" takes {dtype} frames {shape_text(shape)}')
    return edit.report


def _find(graph: gs.Graph, name: str) -> gs.Variable:
    return next(tensor for tensor in graph.inputs if tensor.name == name)


def _frame_size(image: ImageInput, size: Sequence[int | str] | None) -> list[Dimension]:
    if size is None:
        return [image.height, image.width]
    parsed = declared.parse_shape(size, "size")
    if 0 in parsed or any(isinstance(axis, str) and axis in image.batch for axis in parsed):
        raise BuildError(
            f"preprocess cannot work with size = {list(size)}",
            fix="give a height and a width, each a number from 1 on or a name that the batch does not have",
        )
    return parsed


def _check_numbers(image: ImageInput, scale: float, mean: PerChannel, std: PerChannel) -> None:
    largest = float(np.finfo(np.float32).max)
    counts = {np.size(mean), np.size(std), image.channels if isinstance(image.channels, int) else 1}
    for parameter, numbers in (("scale", scale), ("mean", mean), ("std", std)):
        values = np.ravel(numbers).tolist()
        if len(values) != 1 and (len(counts - {1}) > 1 or image.channels == 1 or not values):
            raise BuildError(
                f'{parameter} has {len(values)} numbers, and the channels of "{image.name}" number {image.channels}',
                fix="give one number, or one for each channel",
            )
        if not all(math.isfinite(v) and abs(v) < largest and (np.float32(v) or parameter == "mean") for v in values):
            raise BuildError(
                f"preprocess cannot work with {parameter} = {values if len(values) > 1 else values[0]}",
                fix="give finite numbers" + ("" if parameter == "mean" else " other than 0"),
            )


def _transposed(edit: Editor, x: gs.Tensor, rank: int, source: str, target: str) -> gs.Tensor:
    order = [source.index(letter) + rank - 4 for letter in target[4 - rank :]]
    return x if source == target else edit.add("Transpose", x, perm=order)


def _resized(edit: Editor, x: gs.Tensor, image: ImageInput, shape: list[Dimension]) -> gs.Tensor:
    """`x` is planar and has `shape`."""
    wanted = [None] * (len(shape) - 2) + [image.height, image.width]
    known = [new if isinstance(new, int) else old for old, new in zip(shape, wanted, strict=True)]
    sizes: Any = known
    if not all(isinstance(size, int) for size in known):
        actual = edit.add("Shape", x)
        parts = [[size] if isinstance(size, int) else edit.add("Gather", actual, [i]) for i, size in enumerate(known)]
        sizes = edit.add("Concat", *parts, axis=0)
    return edit.add("Resize", x, sizes=sizes, mode="linear", coordinate_transformation_mode="half_pixel")


def _in_model_type(edit: Editor, x: gs.Tensor, image: ImageInput, *, is_whole: bool) -> gs.Tensor:
    """`is_whole` says that `x` still holds whole numbers from 0 to 255."""
    if image.dtype.kind not in "iu":
        return x if image.dtype == np.float32 else edit.add("Cast", x, to=image.dtype)
    limits = np.iinfo(image.dtype)
    if not is_whole or limits.max < 255:
        x = edit.add("Add", x, 0.5)
        # Cast rounds towards 0, which is down for unsigned types. Not every NPU has Floor.
        x = edit.add("Clip", edit.add("Floor", x) if limits.min < 0 else x, float(limits.min), float(limits.max))
    # TensorRT has no UINT8 inside a graph, and a model that begins with a Cast needs none.
    only_cast = all(is_op(reader, "Cast") for reader in _find(edit.graph, image.name).outputs)
    is_output = any(tensor.name == image.name for tensor in edit.graph.outputs)
    return edit.add("Cast", x, to=np.int32 if image.dtype == np.uint8 and only_cast and not is_output else image.dtype)
