"""Which task makes which file, and so which jobs must wait for others because they read their files."""

import graphlib
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.plan import jobs_by_task, task_parts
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

    @cached_property
    def _shipped_folders(self) -> set[str]:
        """The folders in which an artifact is known to have files."""
        return {folder for file in self.by_file for folder in folders_above(file) if file.startswith(f"{DIST}/")}

    def of(self, path: str) -> str:
        """The task that is known to make a file or a folder, if any is."""
        plain = _plain(path)
        artifact = self._artifact_around(plain)
        if plain in self.by_file or not artifact:
            return self.by_file.get(plain, "")
        # No plan knows what a side folder holds, nor whether an artifact is large enough to have a data file.
        in_side_folder = any(self.by_file.get(folder) == artifact for folder in folders_above(plain))
        is_known = in_side_folder or plain in self._shipped_folders or plain.endswith(f".onnx{DATA_SUFFIX}")
        return artifact if is_known else ""

    def for_reader(self, path: str, model: str = "") -> str:
        """The task to wait for before reading a path: a backend may write more files than it declares.

        In the artifacts of the reader's own `model`, such a file is taken to be the user's.
        """
        artifact = self._artifact_around(_plain(path))
        return self.of(path) or (artifact if task_parts(artifact)[1] != model else "")

    def _artifact_around(self, plain: str) -> str:
        top, *below = plain.split("/")
        task = ":".join(["build", *below[:2]])
        return task if top == DIST and below and task in self._tasks else ""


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
            producer = producers.for_reader(name, job.model.name)
            if producer and producer != job.name:
                self.suppliers.setdefault(job, []).extend(by_task[producer])
            elif not producer and _plain(name).startswith(f"{DIST}/"):
                self.unmade.setdefault(job, []).append(_plain(name))


def folders_above(path: str) -> list[str]:
    plain = _plain(path)
    return [plain[:at] for at, letter in enumerate(plain) if letter == "/"]


def _plain(path: str) -> str:
    if not path or "\0" in path:
        return ""
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
