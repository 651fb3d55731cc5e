"""Which task makes which file, and so which tasks a job must wait for beside the job before it."""

import graphlib
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from pipeline.backends.registry import BACKENDS, MODEL_FILE
from pipeline.engine.artifact import ARTIFACT_FILE, CHECKS_FILE
from pipeline.engine.plan import Job, jobs_by_task
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.manifest.conform import map_paths
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import CommandSource, PathSource
from pipeline.util.paths import BUILD, DATA_SUFFIX, DIST


class Makers:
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
        is_artifact = parts[0] == DIST and (len(parts) in (2, 3) or parts[3:] == [MODEL_FILE + DATA_SUFFIX])
        artifact = ":".join(["build", *parts[1:3]]) if is_artifact else ""
        return self.by_file.get(plain) or (artifact if artifact in self._tasks else "")


class Links:
    """How the zoo's jobs depend on each other's files. Jobs that wait for each other are refused."""

    def __init__(self, zoo: Zoo) -> None:
        self.named = {job: names for job in zoo.jobs.values() if (names := _files_named_by(zoo, job))}
        """What the manifest gives each job that may be a file."""
        self.suppliers: dict[Job, list[Job]] = {}
        """The jobs whose files a job reads, beside the job before it."""
        self.unmade: dict[Job, list[str]] = {}
        """The files in `dist/` that a job reads, and that no job makes."""
        if ours := [
            (job, name) for job, names in self.named.items() for name in names if DIST in name or BUILD in name
        ]:
            self._link(zoo, ours)
            self.in_order(self.suppliers)

    def in_order(self, jobs: Iterable[Job]) -> list[Job]:
        """These jobs and all that they need, each after its needs."""
        needs: dict[Job, list[Job]] = {}
        pending = list(jobs)
        while pending:
            if (job := pending.pop()) not in needs:
                needs[job] = [*filter(None, [job.parent]), *self.suppliers.get(job, ())]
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

    def leading_to(self, job: Job) -> list[Job]:
        """The same for one job. Most read no other's files, and need no sorting."""
        chain = job.chain()
        return chain if self.suppliers.keys().isdisjoint(chain) else self.in_order([job])

    def _link(self, zoo: Zoo, reads: list[tuple[Job, str]]) -> None:
        by_task = jobs_by_task(zoo.manifest, zoo.jobs)
        makers = Makers(by_task, lambda task: files_made_by(zoo.jobs[task]) if task in zoo.jobs else ())
        for job, name in reads:
            if (maker := makers.of(name)) and maker != job.name:
                self.suppliers.setdefault(job, []).extend(by_task[maker])
            elif not maker and _plain(name).startswith(f"{DIST}/"):
                self.unmade.setdefault(job, []).append(_plain(name))


def files_made_by(job: Job) -> list[str]:
    if job.kind != "emit":
        return [job.output] if job.output else []
    assert job.target
    files = BACKENDS[job.target.backend].files(job.target.options, job.target.external_data)
    return [f"{job.output}/{name}" for name in (*files, ARTIFACT_FILE, CHECKS_FILE)]


def _files_named_by(zoo: Zoo, job: Job) -> list[str]:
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


def _plain(path: str) -> str:
    if not path or "\0" in path:
        return ""
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
