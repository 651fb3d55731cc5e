"""Adding a cure to a job's error."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import BrokenRules, BuildError
from pipeline.manifest.model import StepUse
from pipeline.runtimes.refusal import Refused
from pipeline.search.cures.advice import with_cure
from pipeline.search.cures.attempts import Attempt, Response, Subject, edited
from pipeline.search.cures.search import find_cure, listed, seconds_to_search
from pipeline.store.files import remove
from pipeline.work.messages import StepRequest
from pipeline.work.target import TargetSpec
from pipeline.work.workspace import StoredModel, Workspace


def with_target_cure(error: BuildError, target: TargetSpec) -> BuildError:
    """`error` is the backend's: its broken rules, or its runtime's refusal or wrong results."""
    known = None if isinstance(error, BrokenRules) else Response.of(error)
    if not seconds_to_search() or (isinstance(error, Refused) and error.timed_out):
        return error
    with _workspace(f"{target.stage}.cure") as workspace:
        cure = find_cure(Subject(target.copied_to(workspace)), known)
        return with_cure(cure, error if known else None)
    return error


def with_opset_cure(error: BuildError, request: StepRequest) -> BuildError:
    """`error` is that of `set_opset`, about a node that has no equal in the other opset."""
    with _workspace(request.scratch) as workspace:

        def run_step(base: Attempt, step: StepUse) -> StoredModel:
            return workspace.edit(base.stored, step.use, step.parameters)

        parameters = {name: value for name, value in request.parameters.items() if value is not None}
        start = Attempt(workspace.copy(Path(request.source)))
        steps = edited(run_step, start, {"use": request.use, **parameters}, "").steps[:-1]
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
