"""Deciding which jobs are fresh, from the journal: the parts of each job's last key, and every result by its key."""

import os
from dataclasses import dataclass
from typing import Any

from pipeline.engine.dependencies import FileDependencies
from pipeline.engine.jobs.base import AnyJob, Context, Result
from pipeline.engine.keys import Inputs, explain
from pipeline.engine.workers import Stopped, as_build_error
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.util.process import ChildDied

TASKS, RESULTS = "tasks", "results"
SEARCHES = "searches"
"""What the last searches of each target measured."""


@dataclass(slots=True)
class JobState:
    """A job is fresh if there is no reason to run it."""

    reason: str
    inputs: Inputs | None = None
    error: BuildError | None = None
    """Why its inputs cannot be worked out, when they are absent."""


class Freshness:
    def __init__(self, zoo: Zoo) -> None:
        self.zoo = zoo
        self.dependencies = FileDependencies(zoo)
        self.context = Context(zoo)
        self.results = self.context.results
        self._tasks: dict[str, dict[str, Any]] = zoo.journal.tables[TASKS]
        self._by_key: dict[str, Result] = zoo.journal.tables[RESULTS]

    def state(self, job: AnyJob) -> JobState:
        for need in job.needs:
            if need.name in self.results or not (cause := self.state(need).reason):
                continue
            reason = cause if cause.startswith("needs ") else f"needs {need.name}: {cause}"
            return JobState(reason, error=BuildError(f"its input is out of date; it {reason}", fix="build that first"))
        try:
            inputs = job.inputs(self.context)
            reason = self._reason(job, inputs)
        except (BuildError, OSError, ChildDied) as failure:
            error = as_build_error(failure)
            return JobState(error.what, error=error)
        except Stopped:  # a new source is read by a worker, and an interrupted run has none left
            return JobState("its source changed", error=BuildError("the run was interrupted"))
        if not reason:
            self.results[job.name] = self._by_key[self._tasks[job.name]["key"]]
        return JobState(reason, inputs)

    def last(self, name: str) -> dict[str, Any]:
        """What is known of a job's last run: its `key` and `parts`, its `output`, and any mark on it."""
        return self._tasks.get(name, {})

    def is_forced(self, job: AnyJob) -> bool:
        """Whether it must really run, so that no known result will do."""
        return bool(self.last(job.name).get("forced"))

    def recorded(self, key: str) -> Result | None:
        return self._by_key.get(key)

    def last_result(self, name: str) -> Result | None:
        return self.recorded(self.last(name).get("key", ""))

    def last_files(self, job: AnyJob) -> dict[str, str]:
        """The files that the job's last run wrote, with their hashes."""
        result = self.last_result(job.name)
        return job.files(result) if result else {}

    def keys_in_use(self) -> set[str]:
        return {last["key"] for last in self._tasks.values() if "key" in last}

    def record(self, job: AnyJob, key: str, inputs: Inputs, result: Result) -> None:
        self.zoo.journal.put(RESULTS, key, result)
        self.zoo.journal.put(TASKS, job.name, {"key": key, "parts": inputs.parts, "output": job.output})

    def mark(self, job: AnyJob, **marks: object) -> None:
        """Add to what is known of a job, until it next succeeds.

        `again` is why it must be performed, `forced` that it must really run, `download` that this goes for its
        downloads too, `failed` its error on one line, `error` the same as data, and `shared` the cache with its result.
        """
        self.zoo.journal.put(TASKS, job.name, self.last(job.name) | marks)

    def damage(self, files: dict[str, str]) -> str:
        """What is wrong with the first of these files that does not have its hash."""
        for path, sha256 in files.items():
            if self.zoo.hashes.of(path) != sha256:
                return f"{path} was changed" if os.path.lexists(path) else f"{path} is missing"
        return ""

    def _reason(self, job: AnyJob, inputs: Inputs) -> str:
        last = self.last(job.name)
        if "parts" in last and last["parts"] != inputs.parts:
            return explain(last["parts"], inputs.parts)
        if "again" in last:
            return str(last["again"])
        result = self.last_result(job.name)
        if not result:
            return "not built before"
        return self.damage(job.files(result)) or job.damage(result)
