"""Retyping a model's inputs and outputs, with a Cast at each."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Report, Run, Tensors, step
from pipeline.errors import BuildError, require_known
from pipeline.graph.casting import largest_whole, lost_in_cast
from pipeline.graph.op_groups import GATHERING, MOVING
from pipeline.graph.surgeon.toolkit import Editor, is_op, label, raise_opset, writer
from pipeline.onnx_io.weights import Array

ElementType = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"
]

_NUMBERED_TYPES_FROM = 6
"""Before it Cast took the type as a string."""
_WIDER = "choose a type that holds its values"


def expected(before: Run, inputs: Tensors, *, types: Mapping[str, ElementType]) -> Tensors:
    def cast(name: str, values: Array, dtype: np.dtype[Any], fix: str) -> Array:
        if loss := lost_in_cast(values, dtype):
            before.reject(f'loses the values of "{name}": {loss}', fix, as_fed=name in inputs)
        return values.astype(dtype)

    fix = "feed values that the model's own type holds, or leave it out of types"
    results = before({n: cast(n, x, before.inputs[n].dtype, fix) if n in types else x for n, x in inputs.items()})
    return {n: cast(n, y, np.dtype(types[n]), _WIDER) if n in types else y for n, y in results.items()}


@step(changes="rounding", reference=expected)
def set_types(graph: gs.Graph, *, types: Mapping[str, ElementType]) -> Report:
    """Give inputs and outputs other element types, such as int32 for a runtime whose callers have no int64.

    `types` maps a name to its new type. Each gets a Cast, and the model computes as before. A Cast to an integer type
    drops the fraction. The step fails if a value does not fit its new type: a class number or a token id that the
    graph allows for, or any value that the check sees.
    """
    edit = Editor(graph)
    interface = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    require_known("input or output", types, interface)
    for name in types:
        _require_numbers(edit, interface[name])
    changes = {name: np.dtype(new) for name, new in types.items() if edit.dtype(interface[name]) != np.dtype(new)}
    for name, new in changes.items():
        _require_room(edit, interface[name], new)
    if changes:
        raise_opset(edit, _NUMBERED_TYPES_FROM, "Cast")
    for name, new in changes.items():
        _retype(edit, name, new)
    return edit.report


def _require_numbers(edit: Editor, tensor: gs.Tensor) -> None:
    dtype = edit.dtype(tensor)
    if getattr(tensor, "type", "tensor_type") != "tensor_type" or not isinstance(dtype, np.dtype) or dtype.kind in "Oc":
        raise BuildError(f'"{tensor.name}" is no tensor of real numbers', fix="leave it out of types")
    if all(any(tensor is each for each in side) for side in (edit.graph.inputs, edit.graph.outputs)):
        raise BuildError(
            f'"{tensor.name}" is both an input and an output', fix="drop that output with set_outputs first"
        )


def _require_room(edit: Editor, tensor: gs.Tensor, new: np.dtype[Any]) -> None:
    """A run may well meet only small indices, so the largest one is read from the graph."""
    is_input = any(tensor is each for each in edit.graph.inputs)
    for node, values in _indices_read(edit, tensor) if is_input else _values_written(edit, tensor):
        too_large = values.dtype.kind in "iu" and values.max(initial=0) > largest_whole(new)
        if too_large or lost_in_cast(values, new):
            raise BuildError(
                f'{new} cannot hold "{tensor.name}", which ranges from {values.min():g} to {values.max():g} '
                f"for {label(node)}",
                fix=_WIDER,
            )


def _indices_read(edit: Editor, tensor: gs.Tensor) -> Iterator[tuple[gs.Node, Array]]:
    """The first and the last row of each table that the tensor indexes."""
    pending = [tensor]
    for each in pending:
        for node in each.outputs:
            if is_op(node, "Gather", "GatherElements") and node.inputs[1] is each:
                if rows := _length(edit, node):
                    yield node, np.array([0, rows - 1])
            elif is_op(node, *MOVING, "Cast") and node.inputs[0] is each:
                pending += node.outputs


def _values_written(edit: Editor, tensor: gs.Tensor) -> Iterator[tuple[gs.Node, Array]]:
    """Values that the tensor can hold, by the node that first writes them."""
    while is_op(node := writer(tensor), *MOVING, "Cast"):
        if is_op(node, "Cast") and edit.dtype(tensor) == np.bool_:
            return
        tensor = node.inputs[0]
        if is_op(node, *GATHERING) and (table := edit.constant(tensor)) is not None and table.dtype.kind in "iu":
            yield node, table
    if is_op(node, "ArgMax", "ArgMin", "TopK") and tensor is node.outputs[-1] and (count := _length(edit, node)):
        yield node, np.array([0, count - 1])
    elif is_op(node, "Softmax", "Sigmoid"):
        yield node, np.array([0.001, 0.999])


def _length(edit: Editor, node: gs.Node) -> int:
    """Of the node's first input along the node's axis, or 0 if that is not fixed."""
    shape = edit.shape(node.inputs[0])
    size = shape[edit.argument(node, "axis")] if shape else None
    return size if isinstance(size, int) else 0


def _retype(edit: Editor, name: str, new: np.dtype[np.generic]) -> None:
    tensor = next(tensor for tensor in (*edit.graph.inputs, *edit.graph.outputs) if tensor.name == name)
    old = edit.dtype(tensor)
    if any(tensor is each for each in edit.graph.inputs):
        edit.insert_before(tensor, lambda given: edit.add("Cast", given, to=old), dtype=new)
    else:
        (result,) = edit.insert_after(tensor, lambda computed: edit.add("Cast", computed, to=new))
        result.dtype, result.shape = new, None if tensor.shape is None else list(tensor.shape)
    edit.report.changed.append(f'"{name}" is now {new}, and was {old}')
