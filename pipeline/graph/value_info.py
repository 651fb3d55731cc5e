"""The types that a graph records in `value_info`. Exporters often leave sizes there that held only while tracing."""

from collections.abc import Container
from copy import deepcopy

import onnx

from pipeline.graph import declared, operators
from pipeline.graph.fields import keep_only
from pipeline.graph.interface import fed_inputs
from pipeline.onnx_io import walk


def recorded_types(graph: onnx.GraphProto, only: Container[str] | None = None) -> dict[str, onnx.TypeProto]:
    """The type that the graph records for each of its tensors, or for `only` these."""
    make = onnx.helper.make_tensor_type_proto
    types = {v.name: v.type for v in (*graph.value_info, *graph.output) if only is None or v.name in only}
    types.update({t.name: make(t.data_type, t.dims[:]) for t in graph.initializer if only is None or t.name in only})
    types.update({t.values.name: make(t.values.data_type, t.dims[:]) for t in graph.sparse_initializer})
    return types | {value.name: value.type for value in graph.input}


def hints(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Copies of the types in `value_info` and the outputs, without the sizes that look left over from tracing."""
    dynamic = not all(declared.is_static(value.type) for value in fed_inputs(graph))
    found: dict[str, onnx.TypeProto] = {}
    for value in graph.value_info:
        earlier = found.get(value.name, onnx.TypeProto())
        if declared.has_rank(earlier) and not declared.has_rank(value.type):
            continue
        hint = found[value.name] = _plain_copy(value.type)
        if (dynamic and declared.is_static(hint)) or (declared.has_rank(earlier) and earlier != hint):
            declared.forget_sizes(hint)
    return found | {value.name: _plain_copy(value.type) for value in graph.output if declared.has_rank(value.type)}


def _plain_copy(recorded: onnx.TypeProto) -> onnx.TypeProto:
    copy = deepcopy(recorded)
    for axis in declared.axes(copy):
        if axis.dim_value < 0:
            axis.ClearField("value")
    return copy


def drop_inferable(model: onnx.ModelProto, body: walk.Body) -> None:
    """Remove the entries of `value_info` that inference can make again."""
    if body.value_info:
        if opaque := opaque_outputs(model, body):
            keep_only(body.value_info, lambda value: value.name in opaque)
        else:
            del body.value_info[:]


def opaque_outputs(model: onnx.ModelProto, graph: walk.Body) -> set[str]:
    """The tensors whose types are known only by declaration, because ONNX does not know their operator."""
    kinds = {(node.domain, node.op_type) for node in graph.node}
    unknown = {(domain, op_type) for domain, op_type in kinds if not onnx.defs.has(op_type, walk.plain_domain(domain))}
    is_call = operators.function_calls(model)
    nodes = (node for node in graph.node if (node.domain, node.op_type) in unknown) if unknown else ()
    return {name for node in nodes if not is_call(node) for name in node.output}


def drop_records(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Remove these names from `value_info`, where a leftover would describe the tensor that takes its name."""
    keep_only(graph.value_info, lambda value: value.name not in names)


def forget_recorded_sizes(body: walk.Body) -> None:
    """Clear the sizes of the inner tensors and the outputs. Their element types and ranks stay."""
    for value in (*body.value_info, *(body.output if isinstance(body, onnx.GraphProto) else ())):
        declared.forget_sizes(value.type)
