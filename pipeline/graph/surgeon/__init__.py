"""A model as a graphsurgeon graph, and back, losing nothing.

graphsurgeon's own importer and exporter rebuild a model from the little that its objects hold. Here each object keeps
the proto that it came from, and exporting copies that proto and changes only what the step changed.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.surgeon.completion import complete_types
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
    complete_types(edited, model, view.renamed)
    model.CopyFrom(edited)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is a great many linked objects, none of them garbage: searching them costs more than making them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
