"""Which axis of an output holds the classes, where others hold pixels, tokens or frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pipeline.errors import BuildError

Shape = Sequence[int]


@dataclass
class ClassAxis:
    output: str
    given: int | None = None
    declared: Sequence[int | str | None] | None = None
    inputs: Sequence[Shape] = ()
    """The shapes of the feed that gave the output."""

    def of(self, shape: Shape, candidates: Sequence[int]) -> int:
        """`candidates` are the axes that the output's shape, and any labels, allow."""
        if self.given is not None:
            if -len(shape) <= self.given < len(shape) and self.given % len(shape) in candidates:
                return self.given % len(shape)
            what = f'axis {self.given} of "{self.output}" {list(shape)} cannot hold its classes'
            raise BuildError(what, fix=f"write class_axis = {candidates[-1]}, or leave it out")
        axes = list(candidates)
        exactly, nearly = (partial(self._leaves_an_image, pixels=pixels) for pixels in (0, 1))
        for may_hold_classes in (self._is_inner, self._is_fixed, exactly, nearly, self._is_no_length):
            axes = [axis for axis in axes if may_hold_classes(shape, axis)] or axes
        if len(axes) > 1:
            raise BuildError(
                f'"{self.output}" has shape {list(shape)}, and it is not clear which axis holds the classes',
                fix=f"say so in accuracy, with {' or '.join(f'class_axis = {axis}' for axis in axes)}",
            )
        return axes[0]

    def _is_inner(self, shape: Shape, axis: int) -> bool:
        """Neither the rows of a table, nor between the two sides of an image."""
        return axis in ((1, 3) if len(shape) == 4 else (1,) if len(shape) == 2 else range(len(shape)))

    def _is_fixed(self, shape: Shape, axis: int) -> bool:
        return self.declared is None or len(self.declared) != len(shape) or self.declared[axis] == shape[axis]

    def _leaves_an_image(self, shape: Shape, axis: int, pixels: int) -> bool:
        """Whether the other two axes have an input's proportions, give or take so many pixels."""
        if len(shape) < 3 or axis == len(shape) - 2 or 1 in shape[-3:]:
            return False
        height, width = shape[-3:-1] if axis == len(shape) - 1 else shape[-2:]
        images = [each[-2:] if each[-3] <= 4 else each[-3:-1] for each in self.inputs if len(each) >= 3]
        return any(abs(height * w - width * h) <= pixels * max(h, w) for h, w in images or [(1, 1)])

    def _is_no_length(self, shape: Shape, axis: int) -> bool:
        """Whether no input has a sequence of that length there."""
        return len(shape) != 3 or not any(axis < len(each) < 4 and each[axis] == shape[axis] for each in self.inputs)
