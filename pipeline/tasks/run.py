"""`doit run`: the jobs that are asked for, and then the reports, however the run ends."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from doit.exceptions import BaseFail, UnmetDependency
from doit.reporter import ConsoleReporter
from doit.task import Task

from pipeline.artifact.last_run import LastRun, TaskRun
from pipeline.engine.build import Build
from pipeline.engine.timings import Timings
from pipeline.report.build_log import BuildLog
from pipeline.report.index import refresh_index
from pipeline.report.terminal import warn
from pipeline.tasks.doit_internals import Execute, Options
from pipeline.tasks.session import Session
from pipeline.util.settings import is_on, setting

_INTERRUPTED = "the run was interrupted"


class Run:
    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self._command, self._build, self._selector = session.command, session.build, session.selector
        self._wanted = session.jobs(
            self._command.selection, lambda name: not options["single"] or name in session.groups
        )
        self._indexed = 0

    def execute(self, doits_own: Execute) -> Any:
        build, options = self._build, self._options
        if options["always"]:
            self._session.force(self._wanted, "it was asked for with --always-execute")
        log = BuildLog(sys.stdout) if options["reporter"] == "console" and options["outfile"] is sys.stdout else None
        build.retire_dropped_steps()
        stop = _INTERRUPTED
        try:
            status = 0 if log and not options["single"] and self._all_fresh() else self._let_doit_run(doits_own)
            stop = "the run stopped at another task's failure" if status else "it is ignored, or needs a task that is"
            self._time_artifacts()
            # With --continue, doit counts a task that a failure blocked as a graver error.
            return 1 if status and any(outcome.error for outcome in build.outcomes.values()) else status
        finally:
            if stop == _INTERRUPTED:
                build.zoo.workers.close()
            if self._wanted or build.outcomes or "build" in self._command.selection:
                self._report(stop, log)

    def _time_artifacts(self) -> None:
        """Now that nothing else runs. A run with nothing to do measures nothing."""
        outcomes = self._build.outcomes
        if any(outcome.status != "fresh" for outcome in outcomes.values()):
            results, emits = self._build.freshness.results, self._build.zoo.artifacts.values()
            built = [emit for emit in emits if emit.name in outcomes and emit.name in results]
            Timings(self._build.freshness).complete(built, outcomes)

    def _all_fresh(self) -> bool:
        """If so, doit need not walk its graph. Only jobs that no other task can affect may be judged so early."""
        only_ours = all(map(self._session.is_ours, self._command.selection))
        if not only_ours or any(map(self._selector.reads_other_tasks, self._wanted)):
            return False
        return bool(self._wanted) and not any(map(self._build.assess, self._wanted))

    def _let_doit_run(self, doits_own: Execute) -> Any:
        session, command, options = self._session, self._command, self._options
        if not options["single"]:
            command.selection = self._selector.depth_first(command.selection, session.groups)
        # Threads only wait for our worker processes, whose death they survive. doit's own processes would hang.
        options["par_type"] = "thread"
        session.zoo.workers.one_at_a_time = options["num_process"] <= 1
        if options["reporter"] == "console":
            options["reporter"] = _reporter_for(self._build, set(session.groups))
        command.decide_freshness(session.is_ours, self._assess, self._index_if_changed, session.zoo.forget_answers)
        with self._cluster():
            return doits_own(**options)

    @contextlib.contextmanager
    def _cluster(self) -> Iterator[None]:
        """Let a cluster work on the models meanwhile, if there is one. Those that read other tasks' files stay here."""
        address = setting("ZOOMAKE_CLUSTER")
        if address and is_on("ZOOMAKE_OFFLINE"):
            warn("ZOOMAKE_OFFLINE is set, so this run does not use the cluster")
        if not address or is_on("ZOOMAKE_OFFLINE"):
            yield
            return
        from pipeline.cluster.client import Cluster

        staying = {job.model.name for job in self._wanted if self._selector.reads_other_tasks(job)}
        with contextlib.closing(Cluster(address, self._build, warn)) as cluster:
            cluster.send([job for job in self._wanted if job.model.name not in staying])
            self._build.remote_result = cluster.result_of
            yield

    def _assess(self, task: str) -> str:
        settled = task in self._session.groups or task in self._build.outcomes
        return "" if settled else self._build.assess(self._build.zoo.jobs[task])

    def _index_if_changed(self) -> None:
        """The user's own tasks may read the index, so it is not left to the end of the run."""
        if len(self._build.outcomes) != self._indexed:
            self._indexed = len(self._build.outcomes)
            refresh_index(self._build.freshness)

    def _report(self, stop: str, log: BuildLog | None) -> None:
        build = self._build
        for job in self._wanted:
            if job.name not in build.outcomes:
                build.unreached(job, stop)
        outcomes = [(job, build.outcomes[name]) for name, job in build.zoo.jobs.items() if name in build.outcomes]
        tasks = [
            TaskRun(job.name, job.kind, job.model.name, own.status, own.reason, own.seconds) for job, own in outcomes
        ]
        try:
            LastRun(tasks).write()
        finally:
            survey = refresh_index(build.freshness)
        if build.cache:
            build.cache.warn_if_locked_out()
        if log:
            log.summary(outcomes, survey, Timings(build.freshness).of)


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


def _reporter_for(build: Build, groups: set[str]) -> type:
    """doit takes a class, and makes the reporter itself."""
    return type("ZooReporter", (Reporter,), {"_build": build, "_groups": groups})
