"""Adding a cure to a job's error. A failure is never stored, so this code is in no key."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pipeline.backends.base import TargetModel
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.search.cures.advice import with_cure
from pipeline.search.cures.attempts import Attempt, Outcome, Subject, edited
from pipeline.search.cures.search import find_cure, listed, seconds_to_search
from pipeline.store.files import remove
from pipeline.work.messages import CheckRequest, StepRequest, StepSetting
from pipeline.work.workspace import Workspace


def cure_check(error: BuildError, request: CheckRequest, target: TargetModel) -> BuildError:
    """`error` is the backend's: its broken rules, or its runtime's refusal or wrong results."""
    known = Outcome.of(error) if isinstance(error, Refused | WrongResults) else None
    if not seconds_to_search() or (isinstance(error, Refused) and error.timed_out):
        return error
    with _workspace(f"{request.stage}.cure") as workspace:
        stored, chain = workspace.copy(target.skeleton), request.chain
        if chain:
            stages = tuple(replace(each, path=workspace.copy(each.path).path) for each in chain.stages)
            evidence = workspace.folder / chain.evidence.name
            chain = replace(chain, source=workspace.copy(chain.source).path, stages=stages, evidence=evidence)
        cure = find_cure(Subject(workspace, stored, target, request.plugins, chain), known)
        return with_cure(cure, error if known else None)
    return error


def cure_opset(error: BuildError, request: StepRequest) -> BuildError:
    """`error` is that of `set_opset`, about a node that has no equal in the other opset."""
    with _workspace(request.scratch) as workspace:
        parameters = {name: value for name, value in request.parameters.items() if value is not None}
        start = Attempt(workspace.copy(Path(request.source)))
        steps = edited(workspace, start, {"use": request.use, **parameters}, "", StepSetting()).steps[:-1]
        error.fix = f"put {listed(steps)} before this step, which cured a copy of the model; or {error.fix}"
    return error


@contextmanager
def _workspace(folder: str) -> Iterator[Workspace]:
    """What goes wrong in the search, such as a full disk, must not hide the error that it is for."""
    path = Path(folder).absolute()
    try:
        with suppress(BuildError, OSError):
            remove(path)
            path.mkdir(parents=True)
            yield Workspace(path)
    finally:
        remove(path)
