"""The step job's action: one edit, from a step file to the next."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx

from pipeline.api import Report, Step
from pipeline.engine.actions.edit import Saved, edit_file, run_step
from pipeline.engine.messages import StepRequest, StepResult
from pipeline.engine.plugins import find_step, users_step
from pipeline.onnx_io.weights import current_store, take_over
from pipeline.onnx_io.writer import write_model
from pipeline.sources.command import run_command
from pipeline.store.files import remove


def run(request: StepRequest, own: Step | None = None) -> StepResult:
    """`own` is a user's step that is given as a function, in place of a plug-in file."""
    source, output, scratch = (
        Path(os.path.abspath(path)) for path in (request.source, request.output, request.scratch)
    )
    if own or request.plugin:
        with users_step(request.use):
            step = own or find_step(request.use, request.plugin)
            return _result(*run_step(step, request.parameters, source, output, request.flaws))
    if request.use != "command":
        return _result(*run_step(find_step(request.use, ""), request.parameters, source, output, request.flaws))
    try:
        script = partial(run_script, arguments=request.parameters["run"], scratch=scratch)
        return _result(*edit_file("the command", script, source, output, request.flaws))
    finally:
        remove(scratch)


def _result(saved: Saved, report: Report) -> StepResult:
    result: StepResult = json.loads(json.dumps(vars(saved) | vars(report), default=str))
    return result


def run_script(model: onnx.ModelProto, arguments: Sequence[str], scratch: Path) -> Report:
    given = scratch / "input" / "model.onnx"
    given.parent.mkdir(parents=True)
    write_model(model, current_store().folder, given)
    take_over(model, run_command(arguments, scratch, given), "the command's output")
    return Report()
