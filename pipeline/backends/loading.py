"""Reaching a backend's real runtime, which may be missing, or may crash or hang."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pipeline import runtimes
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


def without_extra(name: str, module: str, extra: str) -> dict[str, Any] | None:
    """The result of a load that cannot take place, or None if `module` can be imported."""
    if problem := call(name, import_problem, module):
        hint = f'{name} {problem}, so only the rules were applied; for the "{extra}" extra, {install_hint(extra)}'
        return {"verdict": "rules-only", "warnings": [hint]}
    return None


def judged(
    trial: "Trial | None", outputs: list[dict[str, Any]], name: str, *, unrun: str, precision: bool = False
) -> dict[str, Any]:
    """The result of a load that gave `outputs` for the trial's feeds. `unrun` is the verdict if there was no trial."""
    if trial is None:
        return {"verdict": unrun, "runtime": name, "warnings": [], "notes": [f"{name} loaded the model; {_NOT_RUN}"]}
    figures = trial.compare(outputs, name, precision=precision)
    warnings = [
        f'"{output}" differs in {name} and was not judged: it is random, or follows a decision that rounding can turn'
        for output in figures.get("not_compared", ())
    ]
    return {"verdict": "ran", "runtime": name, **figures, "warnings": warnings, "notes": []}
