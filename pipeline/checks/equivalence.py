"""Whether an artifact computes what its source does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.checks.baseline import Worth, run_source, worth
from pipeline.checks.chain import Chain
from pipeline.checks.feeds import Feeder
from pipeline.checks.judge import Judge
from pipeline.checks.link import coarsest, trace
from pipeline.checks.route import Route
from pipeline.checks.snapshot import only
from pipeline.checks.tolerance import EXACT, Gap, measure
from pipeline.checks.trial import Leeway, Trial, row
from pipeline.graph import dataflow
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk
from pipeline.util.text import some_quoted


@dataclass(frozen=True)
class Equivalence:
    record: dict[str, Any]
    """For checks.json."""
    trial: Trial | None
    """None if onnxruntime did not run the artifact."""


def check_equivalence(chain: Chain, artifact: Path, await_artifact: Callable[[], object] = lambda: None) -> Equivalence:
    """Compare `artifact`, the emitted model or the last skeleton, with the source. A mismatch raises `BuildError`.

    The artifact is not read before `await_artifact` returns, so it can be written while the source runs.
    """
    if chain.evidence.resolve() != Path(chain.verify.inputs).resolve():  # the user may be replaying it
        chain.evidence.unlink(missing_ok=True)
    route = Route(chain, artifact)
    feeder = Feeder(chain, route)
    baseline = run_source(route, feeder)
    await_artifact()
    if isinstance(baseline, str):
        return Equivalence(
            {"verdict": "unverified", "reason": baseline, "notes": [], "inputs": "none", "outputs": []}, None
        )
    feeds = baseline.feeds
    judge = Judge(chain, route, feeds, baseline.samples)
    judge.walk()
    finished = judge.point.index == len(route.links)
    reasons, notes = judge.reasons, [*feeds.notes, *judge.notes, *_freed_axes(route)]
    if finished:
        _note_unseen(route, judge, feeder, reasons, notes)
    record: dict[str, Any] = {"verdict": "unverified" if reasons else "close" if judge.moved else "identical"}
    record |= {"reason": "; ".join(dict.fromkeys(reasons))} if reasons else {}
    record |= {"notes": notes, "inputs": feeds.description, "outputs": _rows(judge) if finished else []}
    return Equivalence(record, _trial(route, judge) if finished and not route.artifact.foreign_nodes else None)


def _note_unseen(route: Route, judge: Judge, feeder: Feeder, reasons: list[str], notes: list[str]) -> None:
    """Say which of the artifact's outputs the comparison could not vouch for."""
    artifact, samples, compared = route.artifact, judge.point.samples, route.compared[-1]
    if not artifact.out_of_reach.isdisjoint(artifact.outputs):
        nodes = ", ".join(map(walk.label, artifact.foreign_nodes[:3]))
        plugins = sum(1 for link in route.links if link.nms and link.nms["kind"] != "onnx")
        if len(artifact.foreign_nodes) <= plugins:
            notes.append(f"the plug-in node {nodes} itself was not run; the trunk that feeds it was checked")
        else:
            reasons.append(f"onnxruntime lacks {nodes}, so only the graph before that was checked")
    missed = [] if reasons else [name for name in compared if name not in judge.totals]
    of_tail = [name for name in missed if trace(route.links, name) is None]  # any other new tensor gave a reason
    if exposed := [name for name in of_tail if name in artifact.outputs]:
        reasons.append(
            f"{some_quoted(exposed)} lies inside the NMS tail, and the source has nothing to compare it with"
        )
    if random := [name for name in compared if name in artifact.random or (name in missed and name not in of_tail)]:
        reasons.append(f"{some_quoted(random)} depends on a random operator, so the source differs from itself")
    if compared and worth(samples, compared) == Worth.VOID:
        reasons.append(f"the outputs are all empty or NaN on these inputs, which proves nothing; {feeder.advice()}")
    elif void := [name for name in compared if worth(samples, [name]) == Worth.VOID]:
        notes.append(f"{some_quoted(void)} held no numbers on these inputs")


def _freed_axes(route: Route) -> list[str]:
    return [
        f'{link.stage.label} frees an axis of "{name}" that the source fixes; only one size was tried'
        for link in route.links
        if link.stage.use == "set_input_shapes"
        for name, value in link.after.inputs.items()
        if any(
            isinstance(old, int) and not isinstance(new, int)
            for old, new in zip(shape_of(link.before.inputs[name]) or [], shape_of(value) or [], strict=False)
        )
    ]


def _rows(judge: Judge) -> list[dict[str, Any]]:
    rows = []
    for name, total in judge.totals.items():
        error = total.error
        if error and name in judge.expected[0]:
            pairs = zip(judge.expected, judge.point.samples, strict=True)
            measured = max(measure(want[name], got[name], EXACT).error for want, got in pairs)
            error = min(error, measured)  # a sum of the steps' errors is only a bound
        if math.isfinite(error):
            rows.append(row(name, Gap(error, total.allowed)))
    return rows


def _trial(route: Route, judge: Judge) -> Trial:
    artifact, samples = route.artifact, judge.point.samples

    def leeway() -> Leeway:
        discrete = dataflow.downstream(artifact.model.graph, artifact.decisions)
        unstable = artifact.outputs.keys() if judge.unstable else artifact.random
        return Leeway(artifact.arithmetic, coarsest(route.links), frozenset(discrete), frozenset(unstable))

    return Trial(
        feeds=[only(values, artifact.inputs) for values in samples],
        expected=[only(values, artifact.outputs) for values in judge.expected],
        own=[{name: values[name] for name in artifact.outputs} for values in samples],
        leeway=leeway,
        override=judge.override,
    )
