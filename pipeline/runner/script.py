"""The `command` step: a user's existing script, given a complete model."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from pipeline.declare import Report
from pipeline.graph.weights import current_store, take_over
from pipeline.graph.writer import write_model
from pipeline.sources.command import run_command


def run_script(model: onnx.ModelProto, arguments: Sequence[str], scratch: Path) -> Report:
    given = scratch / "input" / "model.onnx"
    given.parent.mkdir(parents=True)
    write_model(model, current_store().folder, given)
    take_over(model, run_command(arguments, scratch, given), "the command's output")
    return Report()
