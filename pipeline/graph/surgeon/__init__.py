"""A model as a graphsurgeon graph, and back, losing nothing.

graphsurgeon's own importer and exporter rebuild a model from the little that its objects hold. Here each object keeps
the proto that it came from, and exporting copies that proto and changes only what the step changed.
"""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError
from pipeline.graph import declared
from pipeline.graph.inference import infer_types
from pipeline.graph.surgeon.exporting import export_model
from pipeline.graph.surgeon.importing import import_model


@dataclass
class View:
    graph: gs.Graph
    renamed: dict[str, str] = field(default_factory=dict)
    """Old name to new, of the tensors that the edit renamed. It is filled in on exit."""


@contextmanager
def as_graph(model: onnx.ModelProto) -> Iterator[View]:
    """Edit `model` as a `gs.Graph`. The edits are written back on exit, unless the block raises."""
    with _collector_paused():
        view = View(import_model(model))
    yield view
    with _collector_paused():
        edited, view.renamed = export_model(view.graph, model)
    _complete_types(edited, model, view.renamed)
    model.CopyFrom(edited)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend longer scanning a large graph than it takes to build it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _complete_types(edited: onnx.ModelProto, source: onnx.ModelProto, renamed: Mapping[str, str]) -> None:
    """Infer the types of new outputs, and correct the declarations downstream of a changed input or weight."""
    graph = edited.graph
    before = {renamed.get(value.name, value.name): value.type for value in source.graph.output}
    untyped = [v for v in graph.output if not declared.has_rank(v.type) and before.get(v.name) != v.type]
    stale = (
        _unedited_declarations(graph, source.graph, renamed)
        if _inputs_or_weights_changed(graph, source.graph, renamed)
        else []
    )
    if not untyped and not stale:
        return
    inferred = infer_types(edited, [value.name for value in untyped + stale])
    for value in stale:
        found = inferred[value.name]
        if declared.contradicts(found, value.type):
            declared.set_shape(value.type, declared.shape(found) or [])
        value.type.tensor_type.elem_type = found.tensor_type.elem_type or value.type.tensor_type.elem_type
    for value in untyped:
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


def _inputs_or_weights_changed(graph: onnx.GraphProto, source: onnx.GraphProto, renamed: Mapping[str, str]) -> bool:
    """Whether an input or a weight has another type or shape."""
    inputs = {renamed.get(value.name, value.name): value.type for value in source.input}
    weights = {renamed.get(tensor.name, tensor.name): tensor for tensor in source.initializer}
    return any(inputs.get(value.name, value.type) != value.type for value in graph.input) or any(
        (old.data_type, old.dims) != (tensor.data_type, tensor.dims)
        for tensor in graph.initializer
        if (old := weights.get(tensor.name)) is not None
    )


def _unedited_declarations(
    graph: onnx.GraphProto, source: onnx.GraphProto, renamed: Mapping[str, str]
) -> list[onnx.ValueInfoProto]:
    records = {(renamed.get(v.name, v.name), v.type.SerializeToString()) for v in (*source.value_info, *source.output)}
    return [
        value
        for value in (*graph.value_info, *graph.output)
        if value.type.HasField("tensor_type") and (value.name, value.type.SerializeToString()) in records
    ]
