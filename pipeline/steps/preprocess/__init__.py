"""Moving an image model's pre-processing into the graph, so that it takes a camera's frames."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.api import Report, step
from pipeline.errors import BuildError, named_or_only
from pipeline.graph import declared
from pipeline.graph.fields import replace_all
from pipeline.graph.frames import METADATA_KEY, Framing
from pipeline.graph.interface import Dimension
from pipeline.graph.quantization.precision import BackendName
from pipeline.graph.surgeon import as_graph
from pipeline.graph.surgeon.toolkit import Editor, is_op, with_needed_opset
from pipeline.steps.preprocess.image import (
    ImageInput,
    Layout,
    PerChannel,
    check_fit,
    check_numbers,
    check_range,
    swapped,
)
from pipeline.steps.preprocess.reference import expected
from pipeline.steps.preprocess.resizing import RESIZES_BYTES, Fitter
from pipeline.util.fitting import Fit, Interpolation
from pipeline.util.text import shape_text

_LARGE_FRAME = 320 * 240
"""In pixels. Casting a smaller one costs next to nothing."""


@step(changes="rounding", weights=False, reference=expected)
def preprocess(
    model: onnx.ModelProto,
    *,
    input: str | None = None,
    name: str | None = None,
    dtype: Literal["uint8", "float32"] = "uint8",
    layout: Layout = "nhwc",
    swap_channels: bool = False,
    size: tuple[int | str, int | str] | None = None,
    fit: Fit = "stretch",
    crop_fraction: float = 1.0,
    interpolation: Interpolation = "opencv",
    scale: float = 1.0,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    model_layout: Layout | None = None,
    backend: BackendName = None,
) -> Report:
    """Make an image input take raw frames: resize them, swap red and blue, and normalize.

    `input` may be left out if the model has only one, and keeps its name unless `name` is given. `dtype`, `layout` and
    `size` describe the frames. `size` is a height and a width, each a number or a name for a free axis; by default it
    is the model's. An axis that the model leaves free is not resized.

    `fit`, `crop_fraction` and `interpolation` mean what they do for a data set of images. `opencv` is the default of
    `cv2.resize`: bilinear, with no antialiasing. `bilinear` and `bicubic` are Pillow's, and need opset 18.

    `swap_channels` turns BGR into RGB, or back. The model then gets `(pixel * scale - mean) / std`, where `mean` and
    `std` are one number, or one for each channel in the model's order. This is computed in float32, and rounded for a
    model that takes integers, whose type must hold it. The frames go straight into a Cast, as TensorRT demands of
    UINT8. Only for the `backend` onnxruntime or triton are large or free frames shrunk first, as bytes: that is far
    faster, and about one grey level off.

    The model's channels are taken to be on the axis of size 1, 3 or 4, before the height or else after the width.
    `model_layout` settles any other case. A model without a batch axis takes frames without one.
    """
    with as_graph(model) as view:
        graph, edit = view.graph, Editor(view.graph)
        old = _find(graph, named_or_only("input", input, [tensor.name for tensor in graph.inputs]))
        image = ImageInput.of(old.name, edit.dtype(old), edit.shape(old), model_layout)
        height, width = _frame_size(image, size)
        check_numbers(image, scale, mean, std)
        check_range(image, dtype, scale, mean, std)
        check_fit(image, fit, crop_fraction)
        sides = [side if isinstance(side, int) else None for side in (image.height, image.width)]
        framing = Framing(name or old.name, layout, fit, crop_fraction, sides[0], sides[1])
        channels = image.channels if isinstance(image.channels, int) else max(np.size(mean), np.size(std), 0)
        channels = 3 if swap_channels and channels == 1 != image.channels else channels
        declared_channels = channels if channels > 1 else image.channels
        axes = [height, width, declared_channels] if layout == "nhwc" else [declared_channels, height, width]
        shape = [*image.batch, *axes]
        resizes = crop_fraction != 1 or any(
            new not in (None, was) for was, new in zip((height, width), sides, strict=True)
        )
        as_bytes = resizes and dtype == "uint8" and backend in RESIZES_BYTES and _pays(framing, shape, old, graph)
        normalizes = scale != 1 or np.any(np.not_equal(mean, 0)) or np.any(np.not_equal(std, 1))
        planar = "nchw" if resizes else image.layout  # NPUs and TensorRT resize only the last two axes

        def convert(frames: gs.Variable) -> gs.Tensor:
            x = frames if dtype == "float32" or as_bytes else edit.add("Cast", frames, to=np.float32)
            fitter = Fitter(edit, framing, x, shape) if resizes else None
            if fitter and as_bytes:
                x = _transposed(edit, fitter.resized(x, layout, interpolation, clips=False), len(shape), layout, planar)
                x = edit.add("Cast", x, to=np.float32)
            else:
                x = _transposed(edit, x, len(shape), layout, planar)
                clips = interpolation == "bicubic" and dtype == "uint8"
                x = fitter.resized(x, planar, interpolation, clips=clips) if fitter else x
            x = fitter.placed(x) if fitter else x
            if swap_channels and channels >= 3:
                axis = len(shape) - (3 if planar == "nchw" else 1)  # ncnn gets a Gather along it wrong
                planes = [edit.add("Slice", x, starts=[at], ends=[at + 1], axes=[axis]) for at in swapped(channels)]
                x = edit.add("Concat", *planes, axis=axis)
            per_channel = [1] * len(image.batch) + ([-1, 1, 1] if planar == "nchw" else [1, 1, -1])
            for op, numbers, neutral in (("Mul", scale, 1), ("Sub", mean, 0), ("Div", std, 1)):
                if np.any(np.not_equal(numbers, neutral)):
                    operand = np.array(numbers, np.float32)
                    x = edit.add(op, x, operand.reshape(per_channel if operand.size > 1 else []))
            x = _transposed(edit, x, len(shape), planar, image.layout)
            x = _in_model_type(edit, x, image, is_whole=dtype == "uint8" and not (resizes or normalizes))
            if resizes:  # inference does not always follow computed sizes
                x.dtype, x.shape = edit.dtype(x), edit.shape(_find(graph, image.name))
            return x

        with_needed_opset(
            edit,
            lambda: edit.insert_before(_find(graph, image.name), convert, name=name or "", dtype=dtype, shape=shape),
            "preprocess",
        )
    replace_all(model.metadata_props, [entry for entry in model.metadata_props if entry.key != METADATA_KEY])
    model.metadata_props.add(key=METADATA_KEY, value=framing.record())
    edit.report.changed.append(f'"{framing.input}" takes {dtype} frames {shape_text(shape)}')
    edit.report.renamed = view.renamed | edit.report.renamed
    return edit.report


def _pays(framing: Framing, shape: Sequence[Dimension], old: gs.Tensor, graph: gs.Graph) -> bool:
    """Whether to resize bytes. The check can allow for their rounding only where the main graph reads the image."""
    if len(shape) != 4 or not (framing.height and framing.width):
        return False
    height, width = (shape[axis] for axis in framing.axes(4))
    is_small = isinstance(height, int) and isinstance(width, int) and height * width < _LARGE_FRAME
    return not is_small and any(tensor is old for node in graph.nodes for tensor in node.inputs)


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


def _transposed(edit: Editor, x: gs.Tensor, rank: int, source: str, target: str) -> gs.Tensor:
    order = [source.index(letter) + rank - 4 for letter in target[4 - rank :]]
    return x if source == target else edit.add("Transpose", x, perm=order)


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
