"""The types and shapes of a skeleton's tensors, worked out from its inputs and not from what it declares."""

from collections.abc import Iterable

import onnx

from pipeline.errors import BuildError
from pipeline.graph import declared, liveness

_INVENTED = ("unk__", "free__")
"""Symbols that ONNX's inference makes up, and those that we give to unnamed axes of inputs."""


def infer_types(model: onnx.ModelProto, names: Iterable[str]) -> dict[str, onnx.TypeProto]:
    """The best type that can be found for each of these tensors of the main graph. It may be empty or lack a rank."""
    names = list(names)
    types = _infer_afresh(model)
    hints = (
        declared.hints(model.graph)
        if not all(name in types and declared.has_rank(types[name]) for name in names)
        else {}
    )
    found = {
        name: types[name] if name in types and declared.has_rank(types[name]) else hints.get(name, onnx.TypeProto())
        for name in names
    }
    for result in found.values():
        for axis in declared.axes(result):
            if axis.dim_param.startswith(_INVENTED):
                axis.ClearField("value")
    return found


def describe_tensors(model: onnx.ModelProto, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    """Declarations that are complete enough for inputs and outputs. Those that the model has already are kept."""
    names = list(names)
    values = {value.name: value for value in (*model.graph.input, *model.graph.output) if declared.has_rank(value.type)}
    if missing := [name for name in names if name not in values]:
        for name, found in infer_types(model, missing).items():
            if not declared.has_rank(found):
                raise BuildError(f'cannot tell the type and rank of "{name}"', fix="declare it in value_info")
            values[name] = onnx.ValueInfoProto(name=name, type=found)
    return [values[name] for name in names]


def _infer_afresh(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    opaque = declared.opaque_outputs(model, bare.graph)
    liveness.keep_only(bare.graph.value_info, lambda value: value.name in opaque)
    liveness.keep_only(bare.graph.output, lambda value: value.name in opaque)
    graph = onnx.shape_inference.infer_shapes(bare, data_prop=True).graph
    return {value.name: value.type for value in (*graph.value_info, *graph.output)} | declared.given_types(graph)


def replace_outputs(graph: onnx.GraphProto, outputs: list[onnx.ValueInfoProto]) -> None:
    """Make these the outputs. A former output leaves its type behind, since inference may not find it again."""
    names = {value.name for value in outputs}
    sources = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    former = {value.name: value for value in graph.output if value.name not in names and value.name not in sources}
    liveness.keep_only(graph.value_info, lambda value: value.name not in names and value.name not in former)
    graph.value_info.extend(former.values())
    count = len(graph.output)
    graph.output.extend(outputs)
    del graph.output[:count]
