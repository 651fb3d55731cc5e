"""The step job: one edit, from a step file to the next."""

import json
import os
from functools import partial
from pathlib import Path

from pipeline.declare import Report, Step
from pipeline.jobs.orders import Result, StepOrder
from pipeline.runner.edit import Saved, edit_file, run_step
from pipeline.runner.plugins import find_step, users_step
from pipeline.runner.script import run_script
from pipeline.store.files import remove


def run(order: StepOrder, own: Step | None = None) -> Result:
    """`own` is a user's step that is given as a function, in place of a plug-in file."""
    source, output, scratch = (Path(os.path.abspath(path)) for path in (order.source, order.output, order.scratch))
    if own or order.plugin:
        with users_step(order.use):
            step = own or find_step(order.use, order.plugin)
            return _result(*run_step(step, order.parameters, source, output, order.flaws))
    if order.use != "command":
        return _result(*run_step(find_step(order.use, ""), order.parameters, source, output, order.flaws))
    try:
        script = partial(run_script, arguments=order.parameters["run"], scratch=scratch)
        return _result(*edit_file("the command", script, source, output, order.flaws))
    finally:
        remove(scratch)


def _result(saved: Saved, report: Report) -> Result:
    result: Result = json.loads(json.dumps(vars(saved) | vars(report), default=str))
    return result
