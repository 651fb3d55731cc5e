"""Which task makes which file, and so which jobs must wait for others because they read their files."""

import graphlib
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.plan import jobs_by_task
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.manifest.formats import possible_paths
from pipeline.util.paths import BUILD, DATA_SUFFIX, DIST


class Producers:
    """The task that makes each file."""

    def __init__(self, tasks: Collection[str], files_of: Callable[[str], Iterable[str]]) -> None:
        self._tasks = tasks
        self._files_of = files_of

    @cached_property
    def by_file(self) -> dict[str, str]:
        return {_plain(file): task for task in self._tasks for file in self._files_of(task)}

    def of(self, path: str) -> str:
        """The task that makes a file or an artifact's folder, if any does."""
        plain = _plain(path)
        parts = plain.split("/")
        # Whether an artifact has a data file can depend on its size, which no plan knows.
        is_artifact = parts[0] == DIST and (len(parts) in (2, 3) or plain.endswith(f".onnx{DATA_SUFFIX}"))
        artifact = ":".join(["build", *parts[1:3]]) if is_artifact else ""
        return self.by_file.get(plain) or (artifact if artifact in self._tasks else "")


class FileDependencies:
    """How the zoo's jobs depend on each other's files. Jobs that wait for each other are refused."""

    def __init__(self, zoo: Zoo) -> None:
        named = ((job, job.named_files(zoo)) for job in zoo.jobs.values())
        self.named = {job: [path for text in texts for path in possible_paths(text)] for job, texts in named if texts}
        """What the manifest gives each job that may be a file."""
        self.suppliers: dict[AnyJob, list[AnyJob]] = {}
        """The jobs whose files a job reads, beside its needs."""
        self.unmade: dict[AnyJob, list[str]] = {}
        """The files in `dist/` that a job reads, and that no job makes."""
        if ours := [
            (job, name) for job, names in self.named.items() for name in names if DIST in name or BUILD in name
        ]:
            self._link(zoo, ours)
            self.in_order(self.suppliers)

    def in_order(self, jobs: Iterable[AnyJob]) -> list[AnyJob]:
        """These jobs and all that they need, each after its needs."""
        needs: dict[AnyJob, list[AnyJob]] = {}
        pending = list(jobs)
        while pending:
            if (job := pending.pop()) not in needs:
                needs[job] = [*job.needs, *self.suppliers.get(job, ())]
                pending += needs[job]
        try:
            return list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            circle = error.args[1]
            raise BuildError(
                f"these jobs wait for each other: {' -> '.join(job.name for job in circle)}",
                where=next(job.where for job in circle if job in self.suppliers),
                fix="let no model read its own result",
            ) from None

    def leading_to(self, job: AnyJob) -> list[AnyJob]:
        """One job and all that it needs, in order. Most jobs read no other's files, and need no sorting."""
        chain = job.chain()
        return chain if self.suppliers.keys().isdisjoint(chain) else self.in_order([job])

    def _link(self, zoo: Zoo, reads: list[tuple[AnyJob, str]]) -> None:
        by_task = jobs_by_task(zoo.manifest, zoo.jobs)
        producers = Producers(by_task, lambda task: zoo.jobs[task].planned_files(zoo) if task in zoo.jobs else ())
        for job, name in reads:
            if (producer := producers.of(name)) and producer != job.name:
                self.suppliers.setdefault(job, []).extend(by_task[producer])
            elif not producer and _plain(name).startswith(f"{DIST}/"):
                self.unmade.setdefault(job, []).append(_plain(name))


def _plain(path: str) -> str:
    if not path or "\0" in path:
        return ""
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
