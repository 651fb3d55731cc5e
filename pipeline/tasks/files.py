"""Ordering the zoo's tasks and the user's by the files that they read, however a path is spelt."""

from collections.abc import Iterable, Mapping, Sequence

from doit.task import Task

from pipeline.engine.dependencies import Links, Makers


def link_by_files(links: Links, tasks: Mapping[str, Task], theirs: Sequence[Task]) -> Makers:
    makers = Makers(tasks, lambda name: tasks[name].targets)
    for task in theirs:
        _add_edges(task, map(makers.of, sorted(task.file_dep)))
    # Unless the user's tasks make files, the jobs that read a task's file are known already.
    for job in links.named if any(task.targets for task in theirs) else (*links.suppliers, *links.unmade):
        _add_edges(tasks[job.name], map(makers.of, links.named[job]))
    return makers


def _add_edges(task: Task, makers: Iterable[str]) -> None:
    task.task_dep += [
        maker for maker in dict.fromkeys(makers) if maker and maker != task.name and maker not in task.task_dep
    ]
