"""Which task makes which file, and the order that this gives the tasks."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from doit.task import Task

from pipeline.backends.catalog import BACKENDS
from pipeline.engine.zoo import Zoo
from pipeline.layout import BUILD, DIST
from pipeline.manifest.conform import map_paths
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import CommandSource, PathSource
from pipeline.plan import Job


class Makers:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self._tasks = tasks

    @cached_property
    def by_file(self) -> dict[str, str]:
        return {_plain(target): task.name for task in self._tasks.values() for target in task.targets}

    def of(self, path: str) -> str:
        """The task that makes a file or an artifact's folder, if any does."""
        plain = _plain(path) if path and "\0" not in path else ""
        parts = plain.split("/")
        # Whether an artifact has a data file can depend on its size, which no plan knows.
        is_artifact = parts[0] == DIST and (len(parts) in (2, 3) or parts[3:] == ["model.onnx.data"])
        artifact = ":".join(["build", *parts[1:3]]) if is_artifact else ""
        return self.by_file.get(plain) or (artifact if artifact in self._tasks else "")

    def link(self, zoo: Zoo, theirs: Sequence[Task]) -> None:
        """Order the zoo's tasks and the user's by the files that they read, however a path is spelt."""
        for task in theirs:
            _add_edges(task, map(self.of, sorted(task.file_dep)))
        anywhere = any(task.targets for task in theirs)
        for job in zoo.jobs.values():
            if named := [name for name in _files_named_by(zoo, job) if anywhere or DIST in name or BUILD in name]:
                _add_edges(self._tasks[job.name], map(self.of, named))


def _files_named_by(zoo: Zoo, job: Job) -> list[str]:
    """What the manifest gives a job that may be a file, and so may be the target of another task."""
    source = job.model.source
    named: list[str] = []

    def collect(path: str) -> str:
        named.append(path)
        return path

    if job.step:
        map_paths(job.step.parameters, zoo.steps[job.step.use].path_schema, collect)
        named += job.step.parameters["run"] if job.step.use == "command" else ()
    elif job.target:
        map_paths(job.target.options, BACKENDS[job.target.backend].options, collect)
        named += [job.target.verify.inputs] if job.target.verify else ()
    elif isinstance(source, PathSource | CommandSource):
        named += [source.path] if isinstance(source, PathSource) else [*source.command, *source.deps]
    return [name for text in named for name in possible_paths(text)]


def _add_edges(task: Task, makers: Iterable[str]) -> None:
    task.task_dep += [
        maker for maker in dict.fromkeys(makers) if maker and maker != task.name and maker not in task.task_dep
    ]


def _plain(path: str) -> str:
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
