"""Ordering the zoo's tasks and the user's by the files that they read, however a path is spelt."""

from collections.abc import Iterable, Mapping, Sequence

from doit.task import Task

from pipeline.engine.links import Makers
from pipeline.engine.zoo import Zoo


def link_by_files(zoo: Zoo, tasks: Mapping[str, Task], theirs: Sequence[Task]) -> Makers:
    makers = Makers(tasks, lambda name: tasks[name].targets)
    for task in theirs:
        _add_edges(task, map(makers.of, sorted(task.file_dep)))
    anywhere = any(task.targets for task in theirs)
    for job in zoo.jobs.values():
        if awaited := makers.awaited_by(zoo, job, anywhere=anywhere):
            _add_edges(tasks[job.name], awaited)
    return makers


def _add_edges(task: Task, makers: Iterable[str]) -> None:
    task.task_dep += [
        maker for maker in dict.fromkeys(makers) if maker and maker != task.name and maker not in task.task_dep
    ]
