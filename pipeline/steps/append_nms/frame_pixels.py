"""Taking coordinates from the model's input back to the frame that `preprocess` made it from."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from pipeline.errors import BuildError
from pipeline.graph.builder import Builder, Operand, integers
from pipeline.graph.frames import Framing
from pipeline.graph.interface import Dimension
from pipeline.steps.append_nms.inputs import Head
from pipeline.util.fitting import placement

Y, X, NEITHER = 0, 1, 2
"""What a column holds."""
BOX_COLUMNS = {"ssd": [Y, X, Y, X], "yolo": [X, Y, X, Y]}


def keypoint_columns(extras: int, keypoints: int) -> list[int]:
    return [X, Y, NEITHER][: extras // keypoints] * keypoints


class FrameMap:
    """Writes `value * scale - shift`, with a scale and a shift for each of Y, X and NEITHER."""

    def __init__(
        self, builder: Builder, framing: Framing, head: Head, inputs: Mapping[str, Sequence[Dimension] | None]
    ) -> None:
        if not (shape := inputs.get(framing.input)):
            raise BuildError(
                f'the model no longer has the input "{framing.input}" that preprocess gave it',
                fix="rename or cut the model after append_nms",
            )
        self._add = add = builder.add
        axes, sides = framing.axes(len(shape)), (framing.height or 0, framing.width or 0)
        height, width = (shape[axis] for axis in axes)
        fixed = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        frame = integers(*fixed) if fixed else add("Gather", add("Shape", framing.input), integers(*axes))
        model = integers(*sides) if all(sides) else add("Where", np.equal(sides, 0), frame, integers(*sides))
        sizes: Operand = model
        offsets: Operand = integers(0, 0)
        if framing.fit != "stretch" and fixed:
            sizes, offsets = np.array(placement(framing.fit, fixed, sides, framing.crop_fraction), np.int64).T.copy()
        elif framing.fit != "stretch":
            sizes, offsets = framing.add_placement(add, frame)
        ratio = add("Div", self._float(frame), self._float(sizes))
        scale = add("Mul", ratio, self._float(model)) if head == "ssd" else ratio  # an SSD's boxes run from 0 to 1
        self._scale = add("Concat", scale, np.ones(1, np.float32), axis=0)
        self._shift = add("Concat", add("Mul", self._float(offsets), ratio), np.zeros(1, np.float32), axis=0)

    def mapped(self, table: str, columns: Sequence[int]) -> str:
        scale, shift = (self._add("Gather", each, integers(*columns)) for each in (self._scale, self._shift))
        return self._add("Sub", self._add("Mul", table, scale), shift)

    def _float(self, sizes: Operand) -> Operand:
        return self._add("Cast", sizes, to=onnx.TensorProto.FLOAT) if isinstance(sizes, str) else np.float32(sizes)
