"""doit's console reporter, leaving zoomake's own tasks to the build's log."""

from typing import Any, TextIO

from doit.exceptions import BaseFail, UnmetDependency
from doit.reporter import ConsoleReporter
from doit.task import Task

from pipeline.engine.build import Build
from pipeline.report.build_log import BuildLog


class Reporter(ConsoleReporter):  # type: ignore[misc]
    _build: Build
    _groups: set[str]

    def __init__(self, stream: TextIO, options: dict[str, Any]) -> None:
        super().__init__(stream, options)
        self._log = BuildLog(stream, self._build.zoo.jobs)

    def execute_task(self, task: Task) -> None:
        if task.name not in self._build.zoo.jobs:
            super().execute_task(task)

    def skip_uptodate(self, task: Task) -> None:
        """A task that did nothing gets no line."""

    def add_success(self, task: Task) -> None:
        if outcome := self._build.outcomes.get(task.name):
            self._log.task(task.name, outcome)

    def add_failure(self, task: Task, fail: BaseFail) -> None:
        if task.name not in self._build.zoo.jobs and task.name not in self._groups:
            super().add_failure(task, fail)
        elif not isinstance(fail, UnmetDependency):
            self.add_success(task)


def reporter_for(build: Build, groups: set[str]) -> type:
    """doit takes a class, and makes the reporter itself."""
    return type("ZooReporter", (Reporter,), {"_build": build, "_groups": groups})
