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
from pipeline.tasks.doit_internals import LazyTask
from pipeline.util.paths import INDEX_FILES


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
    def of_group(name: str) -> dict[str, Any]:
        return {"actions": None, "doc": groups[name][0], "targets": INDEX_FILES if name == "build" else ()}

    def of_job(name: str) -> dict[str, Any]:
        job = zoo.jobs[name]
        return {
            "actions": [JobAction(job, perform)],
            "targets": job.planned_files(zoo),
            "subtask_of": None if job.listed else f"build:{job.model.name}",
            "doc": job.description,
            "io": {"capture": False},
        }

    for name, (_, members) in groups.items():
        yield LazyTask(name, list(members), of_group)
    for name, job in zoo.jobs.items():
        yield LazyTask(name, [need.name for need in job.needs], of_job)
