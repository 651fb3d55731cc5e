"""A zoo under one of doit's commands: its tasks, and those of them that the command asks for."""

from collections.abc import Callable
from functools import cached_property

from pipeline.engine.build import Build
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.plan import groups_of
from pipeline.engine.zoo import Zoo
from pipeline.report.terminal import warn
from pipeline.store.cache import open_cache
from pipeline.tasks.doit_internals import Command
from pipeline.tasks.selection import Selector


class Session:
    def __init__(self, command: Command, zoo: Zoo) -> None:
        self.command = command
        self.zoo = zoo
        self.build = Build(zoo, open_cache(zoo.manifest.cache, warn))
        self.groups = groups_of(zoo.manifest, zoo.jobs)

    @cached_property
    def selector(self) -> Selector:
        """Only once doit has loaded every task."""
        return Selector(self.zoo, self.build.freshness.dependencies, self.command.tasks, self.is_ours)

    def is_ours(self, task: str) -> bool:
        return task in self.zoo.jobs or task in self.groups

    def jobs(self, tasks: list[str], within: Callable[[str], bool]) -> list[AnyJob]:
        """The jobs among these tasks and their needs, which are followed from the tasks that are `within`."""
        names = self.selector.closure(tasks, within)
        return [job for name, job in self.zoo.jobs.items() if name in names]

    def force(self, jobs: list[AnyJob], reason: str) -> None:
        # A download is pinned by its hash, so it is repeated only when it is asked for by name.
        named = self.selector.closure(
            self.command.selection, lambda name: name in self.groups and name.startswith("fetch")
        )
        for job in jobs:
            self.build.freshness.mark(job, again=reason, forced=True, download=job.name in named)
