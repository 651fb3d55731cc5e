"""Whether an artifact computes what its source does."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pipeline.checks.chain import Chain
from pipeline.checks.compare import ChainComparison
from pipeline.checks.model_file import only
from pipeline.checks.plan import CheckPlan, coarsest, trace
from pipeline.checks.samples import Coverage, Sampler, coverage, run_source
from pipeline.checks.tolerance import EXACT, Difference, measure
from pipeline.checks.trial import OutputError, Sensitivity, Trial
from pipeline.graph import dataflow
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk
from pipeline.util.text import some_quoted


@dataclass(frozen=True)
class Equivalence:
    verdict: Literal["identical", "close", "unverified"]
    reason: str = ""
    """Why the verdict is "unverified"."""
    notes: list[str] = field(default_factory=list)
    inputs: str = "none"
    """What was fed, in words."""
    outputs: list[OutputError] = field(default_factory=list)
    trial: Trial | None = None
    """What a backend needs to compare its own runtime. None if onnxruntime did not run the artifact."""

    @property
    def record(self) -> dict[str, Any]:
        """The entry in checks.json."""
        reason = {"reason": self.reason} if self.reason else {}
        outputs = list(map(asdict, self.outputs))
        return {"verdict": self.verdict, **reason, "notes": self.notes, "inputs": self.inputs, "outputs": outputs}


def check_equivalence(chain: Chain, artifact: Path, await_artifact: Callable[[], object] = lambda: None) -> Equivalence:
    """Compare `artifact`, the emitted model or the last skeleton, with the source. A mismatch raises `BuildError`.

    The artifact is not read before `await_artifact` returns, so it can be written while the source runs.
    """
    if chain.evidence.resolve() != Path(chain.verify.inputs).resolve():  # the user may be replaying it
        chain.evidence.unlink(missing_ok=True)
    plan = CheckPlan(chain, artifact)
    sampler = Sampler(chain, plan)
    baseline = run_source(plan, sampler)
    await_artifact()
    if isinstance(baseline, str):
        return Equivalence("unverified", baseline)
    feeds = baseline.feeds
    comparison = ChainComparison(chain, plan, feeds, baseline.samples)
    comparison.run()
    finished = comparison.point.index == len(plan.transitions)
    reasons, notes = comparison.reasons, [*feeds.notes, *comparison.notes, *_freed_axes(plan)]
    if finished:
        _note_unseen(plan, comparison, sampler, reasons, notes)
    return Equivalence(
        "unverified" if reasons else "close" if comparison.moved else "identical",
        "; ".join(dict.fromkeys(reasons)),
        notes,
        feeds.description,
        _output_errors(comparison) if finished else [],
        _trial(plan, comparison) if finished and not plan.artifact.foreign_nodes else None,
    )


def _note_unseen(
    plan: CheckPlan, comparison: ChainComparison, sampler: Sampler, reasons: list[str], notes: list[str]
) -> None:
    """Say which of the artifact's outputs the comparison could not vouch for."""
    artifact, samples, compared = plan.artifact, comparison.point.samples, plan.compared[-1]
    if not artifact.uncomputable.isdisjoint(artifact.outputs):
        nodes = ", ".join(map(walk.label, artifact.foreign_nodes[:3]))
        plugins = sum(1 for transition in plan.transitions if transition.nms and transition.nms["kind"] != "onnx")
        if len(artifact.foreign_nodes) <= plugins:
            notes.append(f"the plug-in node {nodes} itself was not run; the trunk that feeds it was checked")
        else:
            reasons.append(f"onnxruntime lacks {nodes}, so only the graph before that was checked")
    missed = [] if reasons else [name for name in compared if name not in comparison.totals]
    of_tail = [name for name in missed if trace(plan.transitions, name) is None]  # any other new tensor gave a reason
    if exposed := [name for name in of_tail if name in artifact.outputs]:
        reasons.append(
            f"{some_quoted(exposed)} lies inside the NMS tail, and the source has nothing to compare it with"
        )
    if random := [name for name in compared if name in artifact.random or (name in missed and name not in of_tail)]:
        reasons.append(f"{some_quoted(random)} depends on a random operator, so the source differs from itself")
    if compared and coverage(samples, compared) == Coverage.NONE:
        reasons.append(f"the outputs are all empty or NaN on these inputs, which proves nothing; {sampler.advice()}")
    elif void := [name for name in compared if coverage(samples, [name]) == Coverage.NONE]:
        notes.append(f"{some_quoted(void)} held no numbers on these inputs")


def _freed_axes(plan: CheckPlan) -> list[str]:
    return [
        f'{transition.stage.label} frees an axis of "{name}" that the source fixes; only one size was tried'
        for transition in plan.transitions
        if transition.stage.use == "set_input_shapes"
        for name, value in transition.after.inputs.items()
        if any(
            isinstance(old, int) and not isinstance(new, int)
            for old, new in zip(shape_of(transition.before.inputs[name]) or [], shape_of(value) or [], strict=False)
        )
    ]


def _output_errors(comparison: ChainComparison) -> list[OutputError]:
    rows = []
    for name, total in comparison.totals.items():
        error = total.error
        if error and name in comparison.expected[0]:
            pairs = zip(comparison.expected, comparison.point.samples, strict=True)
            measured = max(measure(want[name], got[name], EXACT).error for want, got in pairs)
            error = min(error, measured)  # a sum of the steps' errors is only a bound
        if math.isfinite(error):
            rows.append(OutputError.of(name, Difference(error, total.allowed)))
    return rows


def _trial(plan: CheckPlan, comparison: ChainComparison) -> Trial:
    artifact, samples = plan.artifact, comparison.point.samples

    def sensitivity() -> Sensitivity:
        discrete = dataflow.downstream(artifact.model.graph, artifact.decisions)
        unstable = artifact.outputs.keys() if comparison.unstable else artifact.random
        return Sensitivity(artifact.arithmetic, coarsest(plan.transitions), frozenset(discrete), frozenset(unstable))

    return Trial(
        feeds=[only(values, artifact.inputs) for values in samples],
        expected=[only(values, artifact.outputs) for values in comparison.expected],
        own=[{name: values[name] for name in artifact.outputs} for values in samples],
        sensitivity=sensitivity,
        override=comparison.override,
    )
