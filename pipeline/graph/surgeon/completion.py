"""The types that follow from an edit: those of new outputs, and those downstream of a changed input or weight."""

from collections.abc import Mapping

import onnx

from pipeline.errors import BuildError
from pipeline.graph import declared
from pipeline.graph.inference import infer_types


def complete_types(edited: onnx.ModelProto, source: onnx.ModelProto, renamed: Mapping[str, str]) -> None:
    """Infer what the step left open, and correct the records that it left alone and made untrue."""
    graph = edited.graph
    before = {renamed.get(value.name, value.name): value.type for value in source.graph.output}
    vague = [v for v in graph.output if not declared.has_rank(v.type) and before.get(v.name) != v.type]
    doubtful = _untouched(graph, source.graph, renamed) if _has_new_premises(graph, source.graph, renamed) else []
    if not vague and not doubtful:
        return
    inferred = infer_types(edited, [value.name for value in vague + doubtful])
    for value in doubtful:
        found = inferred[value.name]
        if declared.contradicts(found, value.type):
            declared.set_shape(value.type, declared.shape(found) or [])
        value.type.tensor_type.elem_type = found.tensor_type.elem_type or value.type.tensor_type.elem_type
    for value in vague:
        given = value.type.tensor_type.elem_type
        if not value.type.tensor_type.HasField("shape"):
            value.type.MergeFrom(inferred[value.name])
        if element := given or inferred[value.name].tensor_type.elem_type:
            value.type.tensor_type.elem_type = element
        if not declared.has_rank(value.type):
            raise BuildError(
                f'the type and rank of output "{value.name}" are not given and cannot be inferred',
                fix="set the tensor's dtype and shape in the step, with None for a size that is not known",
            )


def _has_new_premises(graph: onnx.GraphProto, source: onnx.GraphProto, renamed: Mapping[str, str]) -> bool:
    """Whether an input or a weight has another type or shape."""
    inputs = {renamed.get(value.name, value.name): value.type for value in source.input}
    weights = {renamed.get(tensor.name, tensor.name): tensor for tensor in source.initializer}
    return any(inputs.get(value.name, value.type) != value.type for value in graph.input) or any(
        (old.data_type, old.dims) != (tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if (old := weights.get(tensor.name)) is not None
    )


def _untouched(
    graph: onnx.GraphProto, source: onnx.GraphProto, renamed: Mapping[str, str]
) -> list[onnx.ValueInfoProto]:
    records = {(renamed.get(v.name, v.name), v.type.SerializeToString()) for v in (*source.value_info, *source.output)}
    return [
        value
        for value in (*graph.value_info, *graph.output)
        if value.type.HasField("tensor_type") and (value.name, value.type.SerializeToString()) in records
    ]
