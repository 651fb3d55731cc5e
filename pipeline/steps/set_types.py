"""Retyping a model's inputs and outputs, with a Cast at each."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Report, Run, Tensors, step
from pipeline.errors import BuildError, require_known
from pipeline.graph.surgeon.toolkit import Editor, raise_opset

ElementType = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"
]

_NUMBERED_TYPES_FROM = 6
"""Before it Cast took the type as a string."""


def expected(before: Run, inputs: Tensors, *, types: Mapping[str, ElementType]) -> Tensors:
    results = before({name: x.astype(before.inputs[name].dtype) if name in types else x for name, x in inputs.items()})
    return {name: y.astype(types[name]) if name in types else y for name, y in results.items()}


@step(changes="rounding", reference=expected)
def set_types(graph: gs.Graph, *, types: Mapping[str, ElementType]) -> Report:
    """Give inputs and outputs other element types, such as int32 for a runtime whose callers have no int64.

    `types` maps a name to its new type. Each gets a Cast, and the model computes as before. A Cast to an integer type
    drops the fraction, and the values must fit the type that they are cast to.
    """
    edit = Editor(graph)
    interface = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    require_known("input or output", types, interface)
    for name in types:
        _require_numbers(edit, interface[name])
    changes = {name: np.dtype(new) for name, new in types.items() if edit.dtype(interface[name]) != np.dtype(new)}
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


def _retype(edit: Editor, name: str, new: np.dtype[np.generic]) -> None:
    tensor = next(tensor for tensor in (*edit.graph.inputs, *edit.graph.outputs) if tensor.name == name)
    old = edit.dtype(tensor)
    if any(tensor is each for each in edit.graph.inputs):
        edit.insert_before(tensor, lambda given: edit.add("Cast", given, to=old), dtype=new)
    else:
        (result,) = edit.insert_after(tensor, lambda computed: edit.add("Cast", computed, to=new))
        result.dtype, result.shape = new, None if tensor.shape is None else list(tensor.shape)
    edit.report.changed.append(f'"{name}" is now {new}, and was {old}')
