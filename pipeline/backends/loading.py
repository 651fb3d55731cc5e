"""Reaching a backend's real runtime, which may be missing, or may crash or hang."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from pipeline import runtimes
from pipeline.api import Tensors
from pipeline.backends.base import Comparison, LoadResult, Opening, Verdict
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError, install_hint
from pipeline.runtimes.libraries import import_problem
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Loaded, Session
from pipeline.util.process import Arguments, ChildDied, ChildTimedOut, Result
from pipeline.util.text import some_quoted

NOT_RUN = "it was not run, because the equivalence check has no inputs and results to compare it on"


class Unavailable(BuildError):
    """The runtime is not installed. That fails a target which it could have run, unless `allow` accepts it."""


class BackendSession(Session[Loaded]):
    """The death of a backend's runtime is raised as its refusal of the model."""

    def _request(self, request: Callable[[], Result], after: Callable[[], object] | None = None) -> Result:
        with death_as_refusal(self._runtime):
            return super()._request(request, after)


def call(name: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run a function of `pipeline.runtimes` in the child of the runtime `name`. Its death is raised as `Refused`."""
    with death_as_refusal(name):
        return runtimes.call(function, *arguments, runtime=name)


@contextmanager
def death_as_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except ChildDied as ending:
        refusal = Refused(f"{name} {ending} on this model")
        if isinstance(ending, ChildTimedOut):
            refusal.fix, refusal.timed_out = "set ZOOMAKE_TIMEOUT to more seconds", True
        raise refusal from None


def require_extra(name: str, module: str, extra: str) -> None:
    """Raise `Unavailable` unless the runtime's `module` can be imported."""
    if problem := call(name, import_problem, module):
        raise Unavailable(f"{name} {problem}", fix=f'for the "{extra}" extra, {install_hint(extra)}')


def run_trial(trial: Trial | None, opening: Opening, *, unrun: Verdict, precision: bool = False) -> LoadResult:
    """Load the model, and run it on the trial's feeds if there is a trial."""
    with opening as session:
        if trial is None:
            return LoadResult(unrun, session.name, notes=[f"{session.name} loaded the model; {NOT_RUN}"])
        outputs = session.run_all(trial.feeds)
    return judged(trial, session.name, outputs, unrun=unrun, precision=precision)


def judged(trial: Trial, name: str, outputs: list[Tensors], *, unrun: Verdict, precision: bool = False) -> LoadResult:
    """Compare what the runtime `name` gave for the trial's feeds. The verdict is `unrun` unless that agrees."""
    found = trial.compare(outputs, name, precision=precision)
    rows = list(map(asdict, found.outputs))
    comparison = Comparison(
        max((row.max_abs_error for row in found.outputs), default=None), rows, list(found.not_compared)
    )
    by_reason = defaultdict(list)
    for output, reason in found.not_compared.items():
        by_reason[reason].append(output)
    warnings = [
        f"{'each of ' if len(same) > 1 else ''}{some_quoted(same)} {reason}" for reason, same in by_reason.items()
    ]
    if not found.outputs and not warnings:
        warnings = [f"{name} ran the model, but its outputs are all empty or NaN on these inputs, which proves nothing"]
    verdict = "ran" if found.agrees else unrun
    return LoadResult(verdict, name, comparison, warnings=warnings, notes=found.notes, objections=found.objections)
