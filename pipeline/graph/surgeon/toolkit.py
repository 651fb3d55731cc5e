"""What plug-ins get as `from pipeline import toolkit`."""

from collections.abc import Callable
from typing import TypeVar

import onnx

from pipeline.errors import DeclinedNode
from pipeline.graph.opsets import convert_opset
from pipeline.graph.surgeon.arguments import OpsetTooOld
from pipeline.graph.surgeon.editor import Editor, producer
from pipeline.graph.surgeon.exporting import export_alone
from pipeline.graph.surgeon.importing import import_model
from pipeline.graph.surgeon.lookup import is_op, label, writer
from pipeline.graph.surgeon.lowering import Rewriter, lowering

__all__ = [
    "DeclinedNode",
    "Editor",
    "OpsetTooOld",
    "Rewriter",
    "is_op",
    "label",
    "lowering",
    "producer",
    "raise_opset",
    "with_needed_opset",
    "writer",
]

_Result = TypeVar("_Result")


def raise_opset(edit: Editor, version: int, needed_for: str) -> None:
    """Convert the model to opset `version` if it has an older one, and say so in the report.

    The conversion makes new nodes and tensors, so look up those that you need after it.
    """
    graph, before = edit.graph, edit.graph.opset
    if before >= version:
        return
    model, renamed = export_alone(graph)
    _, warnings = convert_opset(model, version)
    reload(edit, model, renamed)
    edit.report.changed.append(f"raised the opset from {before} to {version} for {needed_for}")
    edit.report.warnings += warnings


def with_needed_opset(edit: Editor, action: Callable[[], _Result], needed_for: str) -> _Result:
    """Call `action`. If a node that it adds needs a newer opset, raise the opset and call it again.

    So `action` must look up its tensors itself, and add its nodes before it changes an existing one.
    """
    while True:
        try:
            with edit.inside(edit.graph):
                return action()
        except OpsetTooOld as reason:
            raise_opset(edit, reason.needed, needed_for)


def reload(edit: Editor, model: onnx.ModelProto, renamed: dict[str, str]) -> None:
    """Go on with `model`, an edited export of the graph, in place of the graph."""
    vars(edit.graph).pop("names", None)
    vars(edit.graph).update(vars(import_model(model)))
    edit.refresh()
    edit.report.renamed |= renamed
