"""Reaching a backend's real runtime, which may be missing, or may crash or hang."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pipeline import runtimes
from pipeline.backends.base import Comparison, LoadResult, Verdict
from pipeline.errors import install_hint
from pipeline.runtimes.libraries import import_problem
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import Arguments, ChildDied, ChildTimedOut, Result

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

_NOT_RUN = "it was not run, because the equivalence check has no inputs and results to compare it on"


def call(name: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run a function of `pipeline.runtimes` in the child. The death of the runtime `name` is raised as `Refused`."""
    try:
        return runtimes.call(function, *arguments)
    except ChildDied as ending:
        fix = "set ZOOMAKE_TIMEOUT to more seconds" if isinstance(ending, ChildTimedOut) else ""
        raise Refused(f"{name} {ending} on this model", fix=fix) from None


def without_extra(name: str, module: str, extra: str) -> LoadResult | None:
    """The result to give if the runtime's `module` cannot be imported, or None if it can."""
    if problem := call(name, import_problem, module):
        hint = f'{name} {problem}, so only the rules were applied; for the "{extra}" extra, {install_hint(extra)}'
        return LoadResult("rules-only", warnings=[hint])
    return None


def judged(
    trial: "Trial | None", outputs: list[dict[str, Any]], name: str, *, unrun: Verdict, precision: bool = False
) -> LoadResult:
    """Compare what the runtime gave for the trial's feeds. With no trial to run, the verdict is `unrun`."""
    if trial is None:
        return LoadResult(unrun, name, notes=[f"{name} loaded the model; {_NOT_RUN}"])
    comparison = Comparison(**trial.compare(outputs, name, precision=precision))
    warnings = [
        f'"{output}" differs in {name} and was not judged: it is random, or follows a decision that rounding can turn'
        for output in comparison.not_compared
    ]
    return LoadResult("ran", name, comparison, warnings=warnings)
