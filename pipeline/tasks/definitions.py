"""The jobs of a zoo as doit tasks, with the groups that people type."""

from collections.abc import Callable, Iterator
from typing import Any

from doit.action import BaseAction
from doit.exceptions import TaskFailed
from doit.task import Task

from pipeline.engine.dependencies import files_made_by
from pipeline.engine.outcome import Outcome
from pipeline.engine.plan import Groups, Job
from pipeline.engine.zoo import Zoo
from pipeline.util.paths import INDEX_FILES

_UNCAPTURED = {"capture": False}


class JobAction(BaseAction):  # type: ignore[misc]
    """doit's Python actions swap `sys.stdout`, which threads cannot share."""

    out = err = result = None

    def __init__(self, job: Job, perform: Callable[[Job], Outcome]) -> None:
        self.values: dict[str, Any] = {}
        self._job = job
        self._perform = perform

    def execute(self, out: object = None, err: object = None) -> TaskFailed | None:
        error = self._perform(self._job).error
        return TaskFailed(f"error: {error}") if error else None


def define_tasks(zoo: Zoo, groups: Groups, perform: Callable[[Job], Outcome]) -> Iterator[Task]:
    for name, (description, members) in groups.items():
        yield Task(name, None, task_dep=members, doc=description, targets=INDEX_FILES if name == "build" else ())
    for job in zoo.jobs.values():
        yield Task(
            job.name,
            [JobAction(job, perform)],
            task_dep=[job.parent.name] if job.parent else (),
            targets=files_made_by(job),
            subtask_of=f"build:{job.model.name}" if job.kind in ("step", "check") else None,
            doc=_description(job),
            io=_UNCAPTURED,
        )


def _description(job: Job) -> str:
    if job.target:
        return f"{'Check' if job.kind == 'check' else 'Build'} {job.model.name} for {job.target.backend}"
    return f"Run {job.label}" if job.step else f"Get the source of {job.model.name}"
