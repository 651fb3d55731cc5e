"""The nodes that bring a frame to the model's size."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.graph.frames import Framing
from pipeline.graph.interface import Dimension
from pipeline.graph.surgeon.toolkit import Editor
from pipeline.util.fitting import LETTERBOX_GREY, Interpolation, placement

RESIZES_BYTES = ("onnxruntime", "triton")
"""These resize uint8 frames as they come, which spares casting and transposing pixels that are never read."""

_FILTERS: dict[Interpolation, dict[str, Any]] = {
    "opencv": {"mode": "linear"},
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "bicubic": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
}

Size: TypeAlias = int | gs.Tensor
"""A number, or a tensor that holds one in the shape [1]."""


class Fitter:
    """Resizes `frames`, of this `shape`, and then cuts or pads them. The two may happen in different layouts."""

    def __init__(self, edit: Editor, framing: Framing, frames: gs.Tensor, shape: Sequence[Dimension]) -> None:
        self._edit, self._framing, self._rank = edit, framing, len(shape)
        actual = None if all(isinstance(size, int) for size in shape) else edit.add("Shape", frames)
        sizes: list[Size] = [
            size if isinstance(size, int) else edit.add("Gather", actual, [axis]) for axis, size in enumerate(shape)
        ]
        axes = framing.axes(len(shape))
        self._frame = height, width = sizes[axes[0]], sizes[axes[1]]
        *self._batch, self._channels = (size for axis, size in enumerate(sizes) if axis not in axes)
        self._sizes: list[Size] = [framing.height or height, framing.width or width]
        self._offsets: list[Size] = [0, 0]
        if framing.fit == "stretch":
            return
        assert framing.height and framing.width
        if isinstance(height, int) and isinstance(width, int):
            spans = placement(framing.fit, (height, width), (framing.height, framing.width), framing.crop_fraction)
            self._sizes, self._offsets = [span.size for span in spans], [span.offset for span in spans]
        else:
            pairs = framing.add_placement(edit.add, self._joined(self._frame))
            self._sizes, self._offsets = ([edit.add("Gather", pair, [axis]) for axis in (0, 1)] for pair in pairs)

    def resized(self, x: gs.Tensor, layout: str, interpolation: Interpolation, *, clips: bool) -> gs.Tensor:
        """With `clips` it goes as Pillow does on bytes: the width first, and no overshoot is kept after either axis."""
        for height, width in [(self._frame[0], self._sizes[1])] * clips + [(self._sizes[0], self._sizes[1])]:
            sides = [height, width, self._channels] if layout == "nhwc" else [self._channels, height, width]
            sizes = self._joined([*self._batch, *sides])
            settings = {"coordinate_transformation_mode": "half_pixel", **_FILTERS[interpolation]}
            x = self._edit.add("Resize", x, sizes=sizes, **settings)
            x = self._edit.add("Clip", x, 0.0, 255.0) if clips else x
        return x

    def placed(self, x: gs.Tensor) -> gs.Tensor:
        """`x` is resized, planar and float32."""
        framing, add = self._framing, self._edit.add
        model = [framing.height, framing.width]
        fills = all(isinstance(size, int) and size == whole for size, whole in zip(self._sizes, model, strict=True))
        if framing.fit == "stretch" or fills:
            return x
        if framing.fit == "crop":
            starts = [self._minus(0, offset) for offset in self._offsets]
            ends = [self._minus(size, offset) for size, offset in zip(model, self._offsets, strict=True)]
            return add("Slice", x, self._joined(starts), self._joined(ends), [self._rank - 2, self._rank - 1])
        spans = zip(model, self._sizes, self._offsets, strict=True)
        after = [self._minus(self._minus(whole, size), offset) for whole, size, offset in spans]
        others = [0] * (self._rank - 2)
        return add("Pad", x, self._joined([*others, *self._offsets, *others, *after]), float(LETTERBOX_GREY))

    def _minus(self, a: Any, b: Size) -> Any:
        return a - b if isinstance(a, int) and isinstance(b, int) else self._edit.add("Sub", a, b)

    def _joined(self, sizes: Sequence[Size]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64)
        return self._edit.add("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)
