"""Turning inner tensors into inputs and outputs, which must each have a type and a rank."""

from collections.abc import Iterable, Mapping

import onnx

from pipeline.api import Report
from pipeline.errors import BuildError
from pipeline.graph import declared, records
from pipeline.graph.fields import replace_all
from pipeline.graph.inference import infer_types
from pipeline.graph.interface import shape_of
from pipeline.graph.records import drop_records
from pipeline.graph.trial_run import observe
from pipeline.onnx_io import walk
from pipeline.onnx_io.walk import weight_names
from pipeline.util.text import some_quoted


def describe_tensors(model: onnx.ModelProto, tensors: Iterable[str], report: Report) -> list[onnx.ValueInfoProto]:
    """A declaration for each tensor: the one that it has as an input or output, or else a new one."""
    tensors = list(tensors)
    graph = model.graph
    values = {value.name: value for value in (*graph.input, *graph.output) if declared.has_rank(value.type)}
    if missing := [name for name in tensors if name not in values]:
        for name, found in ranked_types(model, missing, report).items():
            values[name] = onnx.ValueInfoProto(name=name, type=found)
    return [values[name] for name in tensors]


def ranked_types(model: onnx.ModelProto, tensors: list[str], report: Report) -> dict[str, onnx.TypeProto]:
    """Inferred types. Where inference finds no rank, a trial run supplies it, and `report` gets a warning.

    Records of the model that inference proves false are corrected, since a true declaration would clash with them.
    """
    graph = model.graph
    inferred = infer_types(model, tensors, in_passing=(value.name for value in (*graph.value_info, *graph.output)))
    _correct_records(graph, inferred, report)
    types = {name: inferred[name] for name in tensors}
    if rankless := [name for name, found in types.items() if not declared.has_rank(found)]:
        try:
            types.update(observe(model, rankless))
        except BuildError as failure:
            raise BuildError(
                f"cannot tell the type and rank of {some_quoted(rankless)}",
                details=[f"shape inference does not find them, and a trial run failed: {failure.summary}"],
                fix="fix the input sizes with set_input_shapes first, or record the tensor in the model's value_info",
            ) from None
        report.warnings.append(
            f"shape inference finds no rank for {some_quoted(rankless)}; it is taken from one trial run"
        )
    return types


def replace_outputs(graph: onnx.GraphProto, outputs: list[onnx.ValueInfoProto]) -> None:
    """Make these the outputs. A former output leaves its type behind, since inference may not find it again."""
    described = {*(value.name for value in (*outputs, *graph.input)), *weight_names(graph)}
    former = {value.name: value for value in graph.output if value.name not in described}
    drop_records(graph, {value.name for value in outputs} | former.keys())
    graph.value_info.extend(former.values())
    replace_all(graph.output, outputs)


def _correct_records(graph: onnx.GraphProto, inferred: Mapping[str, onnx.TypeProto], report: Report) -> None:
    def is_false(value: onnx.ValueInfoProto) -> bool:
        found = inferred[value.name]
        return value.type != found and not declared.could_equal(declared.shape(found), shape_of(value))

    false = dict.fromkeys(value.name for value in (*graph.value_info, *graph.output) if is_false(value))
    if not false:
        return
    for value in filter(is_false, graph.output):
        value.type.CopyFrom(inferred[value.name])
    drop_records(graph, false)
    for value in graph.value_info:  # these come from the same trace
        declared.forget_sizes(value.type)
    for subgraph in walk.graphs(graph)[1:]:
        records.forget_recorded_sizes(subgraph)
    report.warnings.append(f"the shapes recorded for {some_quoted(false)} contradict the inputs, and are replaced")
