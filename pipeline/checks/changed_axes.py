"""Which axes of the inputs had a fixed size that a step freed or changed, followed through the later steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline.checks.plan import CheckPlan
from pipeline.checks.transition import Transition
from pipeline.graph.axes import is_batch_axis


@dataclass(frozen=True)
class ChangedAxis:
    """An axis of an input whose size was fixed, and which a step freed or gave another size."""

    input: str
    index: int
    old: int | None
    """None where a step that reshapes the input brought the axis in."""
    step: str
    is_free: bool = False
    is_batch: bool = False


def changed_axes(plan: CheckPlan) -> list[ChangedAxis]:
    """Those of the plan's last file."""
    axes: list[ChangedAxis] = []
    for transition in plan.transitions:
        axes = [axis for name in transition.after.inputs for axis in _follow(transition, name, axes)]
    shapes = {name: shape or [] for name, shape in plan.artifact.input_shapes.items()}
    sizes = [shapes[axis.input][axis.index] for axis in axes]
    leading = {
        (axis.old, size)
        for axis, size in zip(axes, sizes, strict=True)
        if is_batch_axis(shapes[axis.input], axis.index)
    }
    return [
        replace(
            axis,
            is_free=not isinstance(size, int),
            is_batch=(axis.old, size) in leading and (axis.index == 0 or size is not None or axis.old == 1),
        )
        for axis, size in zip(axes, sizes, strict=True)
    ]


def _follow(transition: Transition, name: str, earlier: list[ChangedAxis]) -> Iterator[ChangedAxis]:
    old, new = transition.former_shape(name), transition.after.input_shapes[name]
    if old is None or new is None or transition.is_opaque:
        return
    inherited = {axis.index: axis for axis in earlier if axis.input == transition.origin(name)}
    keeps_axes = transition.keeps_axes(name)
    frees = sum(not isinstance(size, int) for size in new) > sum(not isinstance(size, int) for size in old)
    for index, size in enumerate(new):
        former = index if keeps_axes else old.index(size) if isinstance(size, str) and size in old else None
        former = 0 if former is None and index == 0 and old[:1] == [size] else former
        was = old[index] if keeps_axes else None
        if former in inherited:
            if inherited[former].old != size:
                yield replace(inherited[former], input=name, index=index)
        elif isinstance(was, int) and was != size:
            yield ChangedAxis(name, index, was, transition.stage.label)
        elif former is None and frees and not isinstance(size, int):
            yield ChangedAxis(name, index, None, transition.stage.label)
