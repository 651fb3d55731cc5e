"""The jobs of a zoo as doit tasks, with the groups that people type."""

from collections.abc import Callable, Iterator
from typing import Any

from doit.action import BaseAction
from doit.exceptions import TaskFailed
from doit.task import Task

from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.outcome import Outcome
from pipeline.engine.plan import Groups
from pipeline.engine.zoo import Zoo
from pipeline.tasks.doit_internals import TrustedTask
from pipeline.util.paths import INDEX_FILES

_UNCAPTURED = {"capture": False}


class JobAction(BaseAction):  # type: ignore[misc]
    """doit's Python actions swap `sys.stdout`, which threads cannot share."""

    out = err = result = None

    def __init__(self, job: AnyJob, perform: Callable[[AnyJob], Outcome]) -> None:
        self.values: dict[str, Any] = {}
        self._job = job
        self._perform = perform

    def execute(self, out: object = None, err: object = None) -> TaskFailed | None:
        error = self._perform(self._job).error
        return TaskFailed(f"error: {error}") if error else None


def define_tasks(zoo: Zoo, groups: Groups, perform: Callable[[AnyJob], Outcome]) -> Iterator[Task]:
    for name, (description, members) in groups.items():
        yield TrustedTask(name, None, task_dep=members, doc=description, targets=INDEX_FILES if name == "build" else ())
    for job in zoo.jobs.values():
        yield TrustedTask(
            job.name,
            [JobAction(job, perform)],
            task_dep=[need.name for need in job.needs],
            targets=job.planned_files(zoo),
            subtask_of=None if job.listed else f"build:{job.model.name}",
            doc=job.description,
            io=_UNCAPTURED,
        )
