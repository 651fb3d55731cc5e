"""The step job's action: one edit, from a step file to the next."""

import json
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from pipeline.api import Effects, Report, Step
from pipeline.errors import BuildError
from pipeline.onnx_io.weights import current_store, take_over
from pipeline.onnx_io.writer import write_model
from pipeline.plugins.steps import find_step, users_step
from pipeline.sources.command import run_command
from pipeline.store.files import remove
from pipeline.work.edit import Saved, edit_file, run_step
from pipeline.work.messages import StepRequest, StepResult


def run(request: StepRequest, own: Step | None = None) -> StepResult:
    """`own` is a user's step that is given as a function, in place of a plug-in file."""
    source, output, scratch = (
        Path(os.path.abspath(path)) for path in (request.source, request.output, request.scratch)
    )
    if own or request.use != "command":
        with users_step(request.use) if own or request.plugin else nullcontext():
            step = own or find_step(request.use, request.plugin)
            return result_of(*run_step(step, request.parameters, source, output, request.flaws, request.setting), step)
    try:
        script = partial(
            run_script, arguments=request.parameters["run"], scratch=scratch, cuts=request.parameters["cuts"]
        )
        return result_of(*edit_file("the command", script, source, output, request.flaws))
    finally:
        remove(scratch)


def result_of(saved: Saved, report: Report, step: Step | None = None) -> StepResult:
    has_reference = bool(step and step.reference and (report.changed or not step.must_match))
    effects = {name: value for name, value in vars(_effects_of(report)).items() if value}
    fields = vars(saved) | vars(report) | {"effects": effects, "has_reference": has_reference}
    result: StepResult = json.loads(json.dumps(fields, default=str))
    return result


def _effects_of(report: Report) -> Effects:
    effects = report.effects
    if not isinstance(effects, Effects):
        raise BuildError("the effects in the step's Report are no Effects", fix="give effects=pipeline.Effects(...)")
    if effects.same_as and not _has_reference(effects.same_as):
        raise BuildError(
            f'the step reports same_as = "{effects.same_as}", which is no built-in step with a reference',
            fix="give the step a reference of its own",
        )
    return replace(effects, plugin_inputs=list(effects.plugin_inputs))


def _has_reference(built_in: str) -> bool:
    try:
        return bool(find_step(built_in, "").reference)
    except (ImportError, AttributeError):
        return False


def run_script(model: onnx.ModelProto, arguments: Sequence[str], scratch: Path, *, cuts: bool) -> Report:
    given = scratch / "input" / "model.onnx"
    given.parent.mkdir(parents=True)
    write_model(model, current_store().folder, given)
    take_over(model, run_command(arguments, scratch, given), "the command's output")
    return Report(effects=Effects(selects_outputs=cuts))
