"""Which axis of each input and output is the batch. The step and its reference agree on this, and on nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.errors import BuildError, require_known
from pipeline.graph.interface import Dimension
from pipeline.util.text import shape_text

Shapes = Mapping[str, Sequence[Dimension] | None]


@dataclass(frozen=True)
class Batch:
    """The batch of the model before the step."""

    declared: Dimension
    input_axes: dict[str, int]
    """The inputs that hold samples, each with its batch axis."""
    chosen_axes: Mapping[str, int]
    """The step's `axes`."""
    other_names: frozenset[str]
    """The names of the inputs' other free axes."""
    input_names: tuple[str, ...]

    @property
    def size(self) -> int:
        """How many samples the model takes at once. A free batch counts as 1, the size that is usually baked in."""
        return self.declared if isinstance(self.declared, int) else 1

    def output_axis(self, name: str, declared: Sequence[Dimension] | None, actual: Sequence[Dimension]) -> int | None:
        """None if no axis fits. `actual` is the output's shape when the model runs on `size` samples."""
        if name in self.chosen_axes:
            return self.chosen_axes[name] % len(actual)
        names = declared if declared is not None and len(declared) == len(actual) else [None] * len(actual)
        if isinstance(self.declared, str) and self.declared in names:
            return list(names).index(self.declared)
        fitting = (axis for axis, size in enumerate(actual) if size == self.size)
        return next((axis for axis in fitting if names[axis] not in self.other_names), None)

    def require_valid(self, size: int | str, outputs: Shapes) -> None:
        require_known("input or output", self.chosen_axes, [*self.input_names, *outputs])
        for name in self.chosen_axes.keys() & outputs.keys():
            _checked_axis(name, outputs[name] or [], self.chosen_axes[name])
        if size in self.other_names:
            raise BuildError(f'another axis of the inputs is already called "{size}"', fix="choose another name")


def find_batch(shapes: Shapes, inputs: Sequence[str] | None, axes: Mapping[str, int]) -> Batch:
    names = [name for name, shape in shapes.items() if shape] if inputs is None else inputs
    require_known("input", names, shapes)
    if not names:
        raise BuildError("set_batch found no input with an axis", fix="name the inputs that hold samples in inputs")
    found: dict[str, int] = {}
    declared: Dimension = None
    for name in names:
        shape = shapes[name] or []
        if name in axes or not found:
            axis = _checked_axis(name, shape, axes.get(name, 0))
        else:
            axis = next((axis for axis, size in enumerate(shape) if size == declared), 0)
        declared = declared if found else shape[axis]
        if not shape or (
            isinstance(shape[axis], int) and shape[axis] != (declared if isinstance(declared, int) else 1)
        ):
            raise BuildError(
                f'input "{name}" {shape_text(shape)} does not have the batch of "{names[0]}", which is {declared}',
                fix="name the inputs that hold samples in inputs, and give their batch axes in axes",
            )
        found[name] = axis
    if declared == 0:
        raise BuildError(f'the batch of "{names[0]}" is 0', fix="give it a size with set_input_shapes first")
    others = {
        size
        for name, shape in shapes.items()
        for axis, size in enumerate(shape or ())
        if isinstance(size, str) and axis != found.get(name) and size != declared
    }
    return Batch(declared, found, axes, frozenset(others), tuple(shapes))


def _checked_axis(name: str, shape: Sequence[Dimension], axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise BuildError(f'"{name}" {shape_text(shape)} has no axis {axis}', fix="correct axes or inputs")
    return axis % len(shape)
