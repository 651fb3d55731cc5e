"""The three tensors that a detector hands to its tail, and whether their shapes fit each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from pipeline.errors import BuildError
from pipeline.graph import declared
from pipeline.graph.builder import Builder
from pipeline.graph.elements import FLOATS
from pipeline.graph.interface import Dimension, type_name
from pipeline.onnx_io.weights import Array
from pipeline.steps.append_nms.settings import Settings
from pipeline.util.text import shape_text

# A number is a size that the axis must have, and a letter one that the three tensors share.
_FORMS: dict[str, list[list[int | str]]] = {
    "boxes": [["B", "N", 4], ["B", "N", 1, 4]],
    "scores": [["B", "N", "C"], ["B", "N", "C", 1]],
    "anchors": [["N", 4], [1, "N", 4], ["B", "N", 4]],
}
_MEANINGS = {"B": "batch size", "N": "number of anchors"}


@dataclass(frozen=True)
class Tensor:
    name: str
    element: int
    shape: list[Dimension]

    def cast(self, builder: Builder, element: int) -> str:
        return self.name if self.element == element else builder.add("Cast", self.name, to=element)

    def with_three_axes(self, builder: Builder, element: int, width: int) -> str:
        """Boxes or scores as [B,N,width]. A width that the graph does not tell is enforced when it runs."""
        name = self.cast(builder, element)
        return name if self.shape[2:] == [width] else builder.add("Reshape", name, integers(0, 0, width))

    def __str__(self) -> str:
        return f'"{self.name}" {shape_text(self.shape)}'


@dataclass(frozen=True)
class Head:
    boxes: Tensor
    scores: Tensor
    anchors: Tensor
    batch: Dimension
    anchor_count: int | None
    classes: int
    """The width of the scores, background included."""

    def declare(self, names: Sequence[str], rows: int, element: int, class_element: int) -> list[onnx.ValueInfoProto]:
        """Declarations for a tail's count, boxes, scores and classes."""
        elements = (onnx.TensorProto.INT32, element, element, class_element)
        shapes = ([self.batch, 1], [self.batch, rows, 4], [self.batch, rows], [self.batch, rows])
        return list(map(onnx.helper.make_tensor_value_info, names, elements, shapes))


def integers(*values: int) -> Array:
    return np.array(values, np.int64)


def read_head(settings: Settings, num_classes: int | None, types: Mapping[str, onnx.TypeProto]) -> Head:
    tensors = {role: _tensor(role, getattr(settings, role), types) for role in _FORMS}
    sizes = [_sizes(role, tensor) for role, tensor in tensors.items()]
    batch, count = (_agreed(letter, sizes, list(tensors.values())) for letter in "BN")
    classes = _class_count(tensors["scores"], num_classes)
    background = settings.background_label_id
    settings.expect("background_label_id", -1 <= background < classes, f"below {classes}, or -1 for no background")
    settings.expect("background_label_id", classes > 1 or background < 0, "of -1, since the scores have one column")
    return Head(**tensors, batch=batch, anchor_count=count if isinstance(count, int) else None, classes=classes)


def _tensor(role: str, name: str, types: Mapping[str, onnx.TypeProto]) -> Tensor:
    element = types[name].tensor_type.elem_type
    if element not in FLOATS:
        raise BuildError(
            f'the {role} "{name}" are {type_name(types[name])}, and append_nms needs floating-point values',
            fix=f"set {role} to the tensor that holds them dequantized",
        )
    return Tensor(name, element, declared.shape(types[name]) or [])


def _sizes(role: str, tensor: Tensor) -> dict[str, Dimension]:
    """What the tensor's shape says of B, N and C."""
    for form in _FORMS[role]:
        if declared.could_equal(form, tensor.shape):
            return {letter: size for letter, size in zip(form, tensor.shape, strict=True) if isinstance(letter, str)}
    raise BuildError(
        f"the {role} {tensor} do not have the shape {' or '.join(map(shape_text, _FORMS[role]))}",
        fix=f"set {role} to the tensor that holds them, for a batch of B images with N anchors",
    )


def _agreed(letter: str, sizes: list[dict[str, Dimension]], tensors: list[Tensor]) -> Dimension:
    offers = [size for found in sizes if (size := found.get(letter)) is not None]
    fixed = {size for size in offers if isinstance(size, int)}
    if len(fixed) > 1 or 0 in fixed:
        raise BuildError(
            f"the boxes, scores and anchors do not share one {_MEANINGS[letter]} above 0",
            details=[f"{role}: {tensor}" for role, tensor in zip(_FORMS, tensors, strict=True)],
            fix="set boxes, scores and anchors to the three tensors that the detector's tail reads",
        )
    return next(iter(fixed or offers), None)


def _class_count(scores: Tensor, num_classes: int | None) -> int:
    width = scores.shape[2]
    if not isinstance(width, int):
        if num_classes is None or not 0 < num_classes < 2**31:
            raise BuildError(
                f"the graph does not tell how many classes the scores {scores} have",
                fix="set num_classes to their width, background included",
            )
        return num_classes
    if num_classes not in (None, width):
        raise BuildError(
            f"num_classes is {num_classes}, but the scores {scores} have {width} columns",
            fix=f"num_classes includes the background: set it to {width}, or leave it out",
        )
    return width
