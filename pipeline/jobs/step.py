"""The step job: one edit, from a step file to the next."""

import json
import os
from pathlib import Path

from pipeline.declare import Step
from pipeline.jobs.orders import Result, StepOrder
from pipeline.runner.edit import edit_file, run_step
from pipeline.runner.plugins import find_step, users_step
from pipeline.runner.script import run_script
from pipeline.store.files import remove


def run(order: StepOrder, own: Step | None = None) -> Result:
    """`own` is a user's step that is given as a function, in place of a plug-in file."""
    source, output, scratch = (Path(os.path.abspath(path)) for path in (order.source, order.output, order.scratch))
    if own or order.plugin:
        with users_step(order.use):
            step = own or find_step(order.use, order.plugin)
            saved, report = run_step(step, order.parameters, source, output, order.flaws)
    elif order.use == "command":
        try:
            saved, report = edit_file(
                "the command",
                lambda model: run_script(model, order.parameters["run"], scratch),
                source,
                output,
                order.flaws,
            )
        finally:
            remove(scratch)
    else:
        saved, report = run_step(find_step(order.use, ""), order.parameters, source, output, order.flaws)
    result: Result = json.loads(json.dumps(vars(saved) | vars(report), default=str))
    return result
