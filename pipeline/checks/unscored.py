"""The outputs that an accuracy gate does not score. A detector's scores can pass beside ruined boxes."""

from collections.abc import Iterator, Sequence

from pipeline.checks.cases import Case, Finding
from pipeline.checks.tolerance import FP16
from pipeline.checks.trial import Trial
from pipeline.graph import dataflow

_FIX = "drop it with set_outputs, score it too with a metric of your own, or accept that with rtol and atol in verify"


def unscored_outputs(trial: Trial, scored: str, cases: Sequence[Case]) -> Iterator[Case]:
    """The gate vouches for `scored` and for what that is computed from. `cases` are those found so far."""
    file = trial.artifact
    vouched_for = {scored, *(name for node in dataflow.upstream(file.model.graph, [scored]) for name in node.output)}
    # After a decision such as NMS, sound results may come in another order.
    decided = dataflow.downstream(file.model.graph, file.decisions)
    for name in (name for name in file.outputs if name not in vouched_for):
        found = [case.text for case in cases if case.output == name and case.finding == Finding.DIFFERENCE]
        if trial.steps >= FP16 and name not in decided:
            found.append(trial.damage(name, trial.own))
        if details := list(filter(None, found)):
            text = f'"{name}" is damaged, and the accuracy gate scores only "{scored}"'
            yield Case(Finding.FAULT, text, details=details[:1], fix=_FIX)
