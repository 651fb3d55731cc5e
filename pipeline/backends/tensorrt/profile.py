"""TensorRT's shape profile: the smallest, usual and largest shape of each dynamic input.

For a shape tensor, which is an input whose values decide a shape, the profile holds those values instead.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import onnx

from pipeline.backends import cures
from pipeline.backends.analysis import Analysis
from pipeline.backends.base import TargetModel
from pipeline.errors import BuildError, unknown
from pipeline.graph import declared
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.util.text import shape_text

_KEYS = ("min_shapes", "opt_shapes", "max_shapes")
_GUESSED_BATCH = 8
_LARGEST_SIZE = 2**31 - 1


class Range(NamedTuple):
    smallest: list[int]
    usual: list[int]
    largest: list[int]


def read_profile(target: TargetModel) -> dict[str, Range]:
    """The range of each dynamic input and shape tensor that the options mention. Raises on a mistake."""
    inputs = {value.name: value for value in fed_inputs(target.model.graph)}
    given: list[dict[str, list[int]]] = [dict(target.options.get(key) or {}) for key in _KEYS]
    counts = shape_tensors(target.model) if any(given) else {}
    for key, shapes in zip(_KEYS, given, strict=True):
        for name, shape in list(shapes.items()):
            if name not in inputs:
                raise unknown("input", name, inputs, named_by=key)
            if name not in counts:
                _check_fit(key, inputs[name], shape)
            elif len(shape) != counts[name] and list(shape) == shape_of(inputs[name]):
                del shapes[name]  # its own shape, which says nothing new
            else:
                _check_values(key, name, shape, counts[name])
    profile = {
        name: _complete(name, *(shapes.get(name) for shapes in given))
        for name, value in inputs.items()
        if any(name in shapes for shapes in given) and (name in counts or not declared.is_static(value.type))
    }
    _check_shared_axes(profile, inputs)
    return profile


def extreme_shapes(target: TargetModel) -> list[dict[str, list[int]]]:
    """The smallest and the largest shapes of the profile, if there is one."""
    dynamic = {value.name for value in fed_inputs(target.model.graph) if not declared.is_static(value.type)}
    profile = {name: each for name, each in read_profile(target).items() if name in dynamic}
    smallest = {name: each.smallest for name, each in profile.items()}
    return [smallest, {name: each.largest for name, each in profile.items()}] if profile else []


def guessed_profiles(inputs: Sequence[onnx.ValueInfoProto], shapes: Mapping[str, list[int]]) -> list[dict[str, Any]]:
    """Options for these dynamic inputs: a range of sizes, and a single size for a model that takes no other.

    `shapes` may give the usual ones. In the range, a batch goes up to 8, and a sequence goes down to 1.
    """
    usual = {name: shapes.get(name, guess) for name, guess in cures.guessed_shapes(inputs).items()}
    axes = {value.name: shape_of(value) or [None] * len(usual[value.name]) for value in inputs}
    batches = {shape[0] for name, shape in axes.items() if shape and usual[name][0] == 1} - {None}

    def bound(name: str, batch: int, length: int | None) -> list[int]:
        is_sequence = length and len(axes[name]) < 4 and 3 not in axes[name]
        sizes = []
        for position, (axis, size) in enumerate(zip(axes[name], usual[name], strict=True)):
            is_batch = axis in batches or (not position and size == 1)
            sizes.append(size if isinstance(axis, int) else batch if is_batch else (is_sequence and length) or size)
        return sizes

    smallest, largest = ({name: bound(name, *end) for name in usual} for end in ((1, 1), (_GUESSED_BATCH, None)))
    single = dict.fromkeys(_KEYS, usual)
    return [single] if smallest == largest else [dict(zip(_KEYS, (smallest, usual, largest), strict=True)), single]


def shape_tensors(model: onnx.ModelProto) -> dict[str, int]:
    """The inputs whose values decide a shape, each with the number of its values."""
    counts = {
        value.name: math.prod(axis.dim_value for axis in declared.axes(value.type))
        for value in fed_inputs(model.graph)
        if value.type.tensor_type.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        and declared.is_static(value.type)
        and len(declared.axes(value.type)) <= 1
    }
    if not counts:
        return {}
    analysis = Analysis(model)
    deciding = analysis.deciding_sizes()
    return {name: count for name, count in counts.items() if analysis.main.tensors.get(name) in deciding}


def _check_values(key: str, name: str, values: list[int], count: int) -> None:
    if len(values) != count or any(abs(value) > _LARGEST_SIZE for value in values):
        raise BuildError(
            f'{key} gives "{name}" {list(values)}, but the values of that input decide a shape',
            fix=f"give its {count} values, each within {_LARGEST_SIZE} of 0, in place of a shape",
        )


def _check_fit(key: str, value: onnx.ValueInfoProto, shape: list[int]) -> None:
    what = f'{key} gives "{value.name}" the shape {list(shape)}'
    if not all(0 <= size <= _LARGEST_SIZE for size in shape):
        raise BuildError(what, fix=f"give sizes from 0 to {_LARGEST_SIZE}")
    if (own := shape_of(value)) is None:
        return
    if len(own) != len(shape):
        raise BuildError(
            f"{what}, but that input has {len(own)} axes, {shape_text(own)}", fix="give a size for each axis"
        )
    if not declared.could_equal(own, shape):
        raise BuildError(
            f"{what}, but that input is {shape_text(own)}",
            fix="keep the sizes of the fixed axes, or free them with set_input_shapes",
        )


def _complete(name: str, smallest: list[int] | None, usual: list[int] | None, largest: list[int] | None) -> Range:
    given = [(key, shape) for key, shape in zip(_KEYS, (smallest, usual, largest), strict=True) if shape is not None]
    for (low_key, low), (high_key, high) in pairwise(given):
        if len(low) != len(high) or any(first > second for first, second in zip(low, high, strict=True)):
            raise BuildError(
                f'{low_key} gives "{name}" the shape {list(low)}, which does not lie within {list(high)} of {high_key}',
                fix="on every axis, keep min_shapes <= opt_shapes <= max_shapes",
            )
    usual = list(given[0][1] if usual is None else usual)
    return Range(list(smallest or usual), usual, list(largest or usual))


def _check_shared_axes(profile: Mapping[str, Range], inputs: Mapping[str, onnx.ValueInfoProto]) -> None:
    """TensorRT takes axes of the same name to be equal."""
    seen: dict[tuple[str, str], tuple[str, int]] = {}
    for name, shapes in profile.items():
        for key, shape in zip(_KEYS, shapes, strict=True):
            for axis, size in zip(shape_of(inputs[name]) or [], shape, strict=False):
                if not isinstance(axis, str):
                    continue
                first_name, first_size = seen.setdefault((key, axis), (name, size))
                if first_size != size:
                    raise BuildError(
                        f'in {key}, the axis "{axis}" is {first_size} in "{first_name}" and {size} in "{name}"',
                        fix="give it one size, or name the axes apart with set_input_shapes",
                    )
