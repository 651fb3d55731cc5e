"""What the rows of a YOLO head hold: 4 for the box, the scores, and then keypoints or mask coefficients."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.errors import BuildError
from pipeline.graph.interface import Dimension
from pipeline.util.text import shape_text

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_ANCHORS_PER_CELL = 3


@dataclass(frozen=True)
class Rows:
    classes: int
    extras: int
    keypoints: int
    """How many keypoints the extras are, each as x, y and perhaps a visibility. 0 if they are none, or not known."""


def read_rows(
    name: str, shape: Sequence[Dimension], num_classes: int | None, keypoints: int | None, metadata: Mapping[str, str]
) -> Rows:
    """Where the parameters do not tell, the metadata that Ultralytics writes does."""
    head = f'"{name}" {shape_text(shape)}'
    if len(shape) != 3 or shape[2] == 0 or (isinstance(shape[1], int) and shape[1] <= 4):
        raise BuildError(
            f"{head} is no YOLO head, which has the shape [B, 4 + C, N]",
            fix="set boxes to the tensor that holds 4 box rows and C score rows, for a batch of B images with N boxes",
        )
    _, rows, count = shape
    if metadata.get("task") == "obb":
        raise BuildError(f"{head} has rotated boxes, which append_nms cannot compare", fix="run NMS on the host")
    named = len(_literal(metadata, "names")) if metadata.get("task") in ("pose", "segment") else 0
    if not isinstance(rows, int):
        if num_classes is None or not 0 < num_classes < 2**31:
            fix = "set num_classes to the number of rows after the first 4"
            raise BuildError(f"the graph does not tell how many classes {head} has", fix=fix)
        rows = 4 + num_classes
    classes = named or rows - 4 if num_classes is None else num_classes
    if not 0 < classes <= rows - 4:
        fix = "set num_classes to the number of score rows, which follow the first 4"
        raise BuildError(f"{head} has {rows - 4} score rows at most, and num_classes is {classes}", fix=fix)
    if isinstance(count, int) and count < rows - 4 and num_classes != rows - 4 and not named:
        raise BuildError(
            f"{head} would be read as {count} boxes with {rows - 4} classes",
            fix="if its boxes are on axis 1, transpose it first with postprocess and kind to_nhwc; "
            f"or else confirm it with num_classes = {rows - 4}",
        )
    extras = rows - 4 - classes
    if keypoints is None:
        keypoints = next(iter(_literal(metadata, "kpt_shape")), 0) if extras else 0
    if keypoints and extras not in (2 * keypoints, 3 * keypoints):
        raise BuildError(
            f"{head} has {extras} rows after its {classes} scores, which are not {keypoints} keypoints",
            fix="correct keypoints and num_classes: a keypoint has 2 or 3 rows",
        )
    return Rows(classes, extras, keypoints)


def refuse_objectness(name: str, count: int | None, images: Sequence[Sequence[Dimension]]) -> None:
    """YOLOv5 and YOLOv7 have three boxes for each cell of their grids. Their objectness looks like any other score."""
    for height, width in images:
        if isinstance(height, int) and isinstance(width, int):
            cells = (sum((height // stride) * (width // stride) for stride in strides) for strides in _STRIDES)
            if any(count == _ANCHORS_PER_CELL * each for each in cells):
                raise BuildError(
                    f'"{name}" has three boxes a cell, as YOLOv5 has, so its fifth row is an objectness and no class',
                    fix="multiply the scores by that row and drop it, in a step of your own",
                )


def _literal(metadata: Mapping[str, str], key: str) -> list[Any]:
    try:
        return list(ast.literal_eval(metadata[key]))
    except (KeyError, ValueError, SyntaxError, TypeError, RecursionError):
        return []
