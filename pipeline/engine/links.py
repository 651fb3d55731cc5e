"""Which task makes which file, and so which tasks a job must wait for beside the job before it."""

import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from pipeline.backends.catalog import BACKENDS, MODEL_FILE
from pipeline.engine.zoo import Zoo
from pipeline.jobs.artifact import ARTIFACT_FILE, CHECKS_FILE
from pipeline.layout import BUILD, DATA_SUFFIX, DIST
from pipeline.manifest.conform import map_paths
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import CommandSource, PathSource
from pipeline.plan import Job


class Makers:
    def __init__(self, tasks: Collection[str], files_of: Callable[[str], Iterable[str]]) -> None:
        self._tasks = tasks
        self._files_of = files_of

    @cached_property
    def by_file(self) -> dict[str, str]:
        return {_plain(file): task for task in self._tasks for file in self._files_of(task)}

    def of(self, path: str) -> str:
        """The task that makes a file or an artifact's folder, if any does."""
        plain = _plain(path) if path and "\0" not in path else ""
        parts = plain.split("/")
        # Whether an artifact has a data file can depend on its size, which no plan knows.
        is_artifact = parts[0] == DIST and (len(parts) in (2, 3) or parts[3:] == [MODEL_FILE + DATA_SUFFIX])
        artifact = ":".join(["build", *parts[1:3]]) if is_artifact else ""
        return self.by_file.get(plain) or (artifact if artifact in self._tasks else "")

    def awaited_by(self, zoo: Zoo, job: Job, *, anywhere: bool = False) -> list[str]:
        """The makers of what the job reads. Files outside build/ and dist/ are looked up only if `anywhere`."""
        named = [name for name in _files_named_by(zoo, job) if anywhere or DIST in name or BUILD in name]
        return [maker for maker in map(self.of, named) if maker and maker != job.name]


def files_made_by(job: Job) -> list[str]:
    if job.kind != "emit":
        return [job.output] if job.output else []
    assert job.target
    files = BACKENDS[job.target.backend].files(job.target.options, job.target.external_data)
    return [f"{job.output}/{name}" for name in (*files, ARTIFACT_FILE, CHECKS_FILE)]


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


def _plain(path: str) -> str:
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
