"""How far the outputs of two model files lie apart on the same inputs."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.model_file import only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import Sampler, run_source
from pipeline.checks.tolerance import EXACT, arrays_in, measure, worst
from pipeline.errors import BuildError
from pipeline.manifest.model import Verify
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import quoted
from pipeline.workbench.bench import open_bench

_ADVICE = "say what to feed with --verify, such as --verify shapes.NAME=1,3,224,224 or --verify inputs=real.npz"


def measure_drift(first: Path, second: Path, verify: Verify) -> dict[str, Any]:
    """A row for each output of `second` that has a counterpart in `first`, by name or else by position."""
    with open_bench() as bench:
        drafts = bench.load_file(first), bench.load_file(second)
        chain = bench.chain(*drafts, str(second), "precision", verify)
        plan = CheckPlan(chain, drafts[1].path)
        transition = plan.transitions[0]
        pairs = {name: old for name in transition.after.outputs if (old := transition.origin(name)) in plan.fetched[0]}
        if not pairs:
            raise BuildError("the two models have no output in common that can be run", fix="leave out --run")
        baseline = run_source(plan, Sampler(chain, plan))
        if isinstance(baseline, str):
            raise BuildError(f"{first} runs on none of the inputs that were tried", details=[baseline], fix=_ADVICE)
        expected = baseline.samples
        carried = [only(plan.carry(values, 0, 1), transition.after.inputs) for values in expected]
        if missing := [name for name in transition.after.inputs if any(name not in feed for feed in carried)]:
            raise BuildError(
                f"{first} has no input with a name and a shape to match {quoted(missing)} of {second}",
                fix="leave out --run",
            )
        try:
            actual = transition.after.run(carried, list(pairs))
        except ChildDied as death:
            raise BuildError(f"onnxruntime {death} on {second}", fix=_ADVICE) from None
        except Refused as refusal:
            raise refusal.at(str(second)) from None
    rows = [
        _row(name, [each[old] for each in expected], [each[name] for each in actual]) for name, old in pairs.items()
    ]
    return {"inputs": baseline.feeds.description, "outputs": rows}


def _row(name: str, expected: list[Any], actual: list[Any]) -> dict[str, Any]:
    diff = worst([measure(want, got, EXACT) for want, got in zip(expected, actual, strict=True)])
    sizes = [np.abs(array.astype(np.float64)) for array in arrays_in(expected) if array.dtype.kind not in "OUS"]
    largest = max((float(each[np.isfinite(each)].max(initial=0)) for each in sizes), default=0.0)
    measured = math.isfinite(diff.error)
    return {
        "name": name,
        "max_error": diff.error if measured else None,
        "largest_value": largest,
        "note": "" if measured else diff.fault,
    }
