"""Turning inputs into constants."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Report, Run, Tensors, step
from pipeline.errors import BuildError, require_known
from pipeline.graph import declared
from pipeline.graph.interface import Dimension
from pipeline.graph.surgeon.toolkit import Editor, raise_opset
from pipeline.onnx_io.weights import Array
from pipeline.util.text import shape_text

_EXPAND_FROM = 8
_LARGEST_STORED = 1 << 16
"""One value for a larger tensor is expanded when the model runs."""


def expected(before: Run, inputs: Tensors, *, values: Mapping[str, Any]) -> Tensors:
    sizes = {
        axis: size
        for name, array in inputs.items()
        for axis, size in zip(before.inputs[name].shape or (), getattr(array, "shape", ()), strict=False)
        if isinstance(axis, str)
    }
    bound = {}
    for name, value in values.items():
        spec = before.inputs[name]
        shape = [sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in spec.shape or ()]
        bound[name] = (
            np.array(value, spec.dtype) if np.ndim(value) else np.full(np.array(shape, int), value, spec.dtype)
        )
    return before(inputs | bound)


@step(changes="rounding", reference=expected)
def bind_inputs(graph: gs.Graph, *, values: Mapping[str, Any]) -> Report:
    """Turn inputs into constants, such as a sample rate, or token types that are always 0.

    `values` maps an input to nested lists of its shape, or to one value that fills it. One value can also fill free
    axes, if an input that stays has axes of the same names. The values take the input's type, which must hold them.
    Nothing is folded: `fold_constants` after it removes what the constants decide, such as the branch of an If.
    """
    edit = Editor(graph)
    require_known("input", values, [tensor.name for tensor in graph.inputs])
    arrays = {
        tensor.name: _as_array(edit, tensor, values[tensor.name]) for tensor in graph.inputs if tensor.name in values
    }
    if any(_is_expanded(arrays[tensor.name], edit.shape(tensor)) for tensor in graph.inputs if tensor.name in values):
        raise_opset(edit, _EXPAND_FROM, "Expand")
    bound = [tensor for tensor in graph.inputs if tensor.name in values]
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name not in values]
    for tensor in bound:
        name, array, shape = tensor.name, arrays[tensor.name], edit.shape(tensor) or []
        if _is_expanded(array, shape):
            sizes = edit.add("Concat", *(_size(edit, name, axis) for axis in shape), axis=0)
            edit.replace_uses(tensor, edit.add("Expand", array, sizes))
        else:
            edit.replace_uses(tensor, array if array.ndim else np.full(np.array(shape, int), array))
        edit.report.changed.append(f'"{name}" is now a constant')
    return edit.report


def _is_expanded(array: Array, shape: Sequence[Dimension] | None) -> bool:
    fixed = [size for size in shape or () if isinstance(size, int)]
    return not array.ndim and (len(fixed) < len(shape or ()) or math.prod(fixed) > _LARGEST_STORED)


def _size(edit: Editor, name: str, axis: Dimension) -> Any:
    """One size as a vector, read from another input if the axis is free."""
    if isinstance(axis, int):
        return np.array([axis], np.int64)
    for tensor in edit.graph.inputs if axis else ():
        if axis in (shape := edit.shape(tensor) or []):
            return edit.add("Gather", edit.add("Shape", tensor), [shape.index(axis)])
    called = f'the free axis "{axis}"' if axis else "a free axis without a name"
    raise BuildError(
        f'"{name}" has {called}, whose size no other input tells',
        fix="give its values as lists of the whole shape, or fix or name the axis with set_input_shapes first",
    )


def _as_array(edit: Editor, tensor: gs.Variable, value: Any) -> Array:
    dtype, shape = edit.dtype(tensor), edit.shape(tensor)
    if tensor.type != "tensor_type" or not isinstance(dtype, np.dtype):
        raise BuildError(f'input "{tensor.name}" is not a tensor, so it cannot be bound', fix="leave it out of values")
    given = np.array(value, object)
    if not all(_holds(dtype, item) for item in given.flat):
        raise BuildError(
            f'input "{tensor.name}" is {"a string" if dtype.kind == "O" else dtype}, which cannot hold {value!r:.60}',
            fix="give one such value, or lists of them that are equally long",
        )
    if given.ndim and not declared.could_equal(given.shape, shape):
        raise BuildError(
            f'input "{tensor.name}" is {shape_text(shape or [])}, and its values are {shape_text(given.shape)}',
            fix="give lists of the input's shape, or one value to fill it",
        )
    return np.array(value, dtype)


def _holds(dtype: np.dtype[Any], item: object) -> bool:
    """Whether the type has this value, up to a float's rounding."""
    if dtype.kind == "O" or not isinstance(item, int | float):
        return dtype.kind == "O" and isinstance(item, str)
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low <= item <= high and item == int(item)
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(item, dtype))) or not math.isfinite(item)
