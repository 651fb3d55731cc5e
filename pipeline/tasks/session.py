"""What each of doit's commands means for a zoo."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.engine.build import Build
from pipeline.engine.clean import clean
from pipeline.engine.zoo import Zoo
from pipeline.errors import unknown
from pipeline.plan import DIST, Job, groups_of
from pipeline.report.index import refresh_index
from pipeline.report.last_run import write_last_run
from pipeline.report.page import load_template
from pipeline.report.terminal import Terminal
from pipeline.settings import is_on, setting
from pipeline.store.cache import open_cache
from pipeline.tasks.freshness import Freshness
from pipeline.tasks.reporter import reporter_for
from pipeline.tasks.selection import Selector

Execute = Callable[..., Any]
Options = dict[str, Any]


class Session:
    def __init__(self, command: Any, zoo: Zoo) -> None:
        """`command` is doit's object for the command being run."""
        self.command = command
        self.zoo = zoo
        self.build = Build(zoo, open_cache(zoo.manifest.cache, Terminal(sys.stderr).warning))
        self.groups = groups_of(zoo.manifest)
        self._indexed = 0
        self._page_loader = threading.Thread(target=load_template)

    def execute(self, doits_own: Execute, options: Options) -> Any:
        """Do the command, with `doits_own` for doit's part of it."""
        command = self.command
        selector = Selector(self.zoo, {task.name: task for task in command.task_list}, self._is_ours)
        selector.refuse_mistaken_variables()
        selector.link_files()
        default = selector.default()
        name = command.get_name()
        if name == "info" and options["pos_args"]:
            options["pos_args"] = selector.resolve(options["pos_args"])
            if options["pos_args"][0] not in selector.closure(options["pos_args"][:1]):
                raise unknown("task", options["pos_args"][0], self.groups)
        if name not in ("run", "clean", "forget"):
            command.dep_manager = Freshness(command.dep_manager, self._is_ours, self._peek, lambda: None)
            return doits_own(**options)
        command.sel_tasks = default if command.sel_tasks is None else selector.resolve(command.sel_tasks)
        if options.get("pos_args"):
            options["pos_args"] = command.sel_tasks
        return {"run": self._run, "clean": self._clean, "forget": self._forget}[name](doits_own, options, selector)

    def _run(self, doits_own: Execute, options: Options, selector: Selector) -> Any:
        command, build = self.command, self.build
        wanted = self._jobs(
            selector.closure(command.sel_tasks, lambda name: not options["single"] or name in self.groups)
        )
        if options["always"]:
            self._force(wanted, selector, "it was asked for with --always-execute")
        if self.zoo.workers.started:
            self._prepare_page()
        console = options["reporter"] == "console"
        terminal = Terminal(sys.stdout) if console and options["outfile"] is sys.stdout else None
        build.retire_dropped_steps()
        stop = "the run was interrupted"
        try:
            idle = terminal and not options["single"] and self._all_fresh(wanted, selector)
            status = 0 if idle else self._let_doit_run(doits_own, options, wanted, selector)
            stop = "the run stopped at another task's failure" if status else "it is ignored, or needs a task that is"
            # With --continue, doit counts a task that a failure blocked as a graver error.
            return 1 if status and any(outcome.error for outcome in build.outcomes.values()) else status
        finally:
            if stop == "the run was interrupted":
                self.zoo.workers.close()
            if wanted or build.outcomes or "build" in command.sel_tasks:
                self._report(wanted, stop, terminal)

    def _let_doit_run(self, doits_own: Execute, options: Options, wanted: list[Job], selector: Selector) -> Any:
        command = self.command
        if not options["single"]:
            command.sel_tasks = selector.depth_first(command.sel_tasks, self.groups)
        # Threads only wait for our worker processes, whose death they survive. doit's own processes would hang.
        options["par_type"] = "thread"
        self.zoo.workers.one_at_a_time = options["num_process"] <= 1
        if options["reporter"] == "console":
            options["reporter"] = reporter_for(self.build, set(self.groups))
        command.dep_manager = Freshness(command.dep_manager, self._is_ours, self._assess, self._index_if_changed)
        with self._cluster(wanted, selector):
            return doits_own(**options)

    def _all_fresh(self, wanted: list[Job], selector: Selector) -> bool:
        """If so, doit need not walk its graph. Only jobs that no other task can affect may be judged so early."""
        if not all(map(self._is_ours, self.command.sel_tasks)) or any(map(selector.reads_other_tasks, wanted)):
            return False
        return bool(wanted) and not any(map(self.build.assess, wanted))

    @contextlib.contextmanager
    def _cluster(self, wanted: list[Job], selector: Selector) -> Iterator[None]:
        """Let a cluster work on the models meanwhile, if there is one. Those that read other tasks' files stay here."""
        address, warn = setting("ZOOMAKE_CLUSTER"), Terminal(sys.stderr).warning
        if address and is_on("ZOOMAKE_OFFLINE"):
            warn("ZOOMAKE_OFFLINE is set, so this run does not use the cluster")
        if not address or is_on("ZOOMAKE_OFFLINE"):
            yield
            return
        from pipeline.cluster.client import Cluster

        staying = {job.model.name for job in wanted if selector.reads_other_tasks(job)}
        with contextlib.closing(Cluster(address, self.build, warn)) as cluster:
            cluster.send([job for job in wanted if job.model.name not in staying])
            self.build.delivery = cluster.delivery
            yield

    def _report(self, wanted: list[Job], stop: str, terminal: Terminal | None) -> None:
        build = self.build
        for job in wanted:
            if job.name not in build.outcomes:
                build.unreached(job, stop)
        outcomes = [(job, build.outcomes[name]) for name, job in self.zoo.jobs.items() if name in build.outcomes]
        try:
            write_last_run(outcomes)
        finally:
            if self._page_loader.ident:
                self._page_loader.join()
            survey = refresh_index(build.ledger)
        if terminal:
            terminal.summary(outcomes, survey)

    def _clean(self, doits_own: Execute, options: Options, selector: Selector) -> Any:
        def delete(path: str) -> None:
            self.command.outstream.write(f"{'would remove' if options['dryrun'] else 'removing'} {path}\n")
            if not options["dryrun"]:
                os.unlink(path)

        everything = options["cleanall"] or (not options["pos_args"] and self.zoo.manifest.default is None)
        jobs = self._jobs(
            selector.closure(
                ["build"] if everything else self.command.sel_tasks,
                self._follows(options["cleandep"] or not options["pos_args"]),
            )
        )
        status = doits_own(**options)
        clean(self.build.ledger, jobs, delete, dry_run=options["dryrun"])
        if not options["dryrun"] and os.path.isdir(DIST):
            refresh_index(self.build.ledger)
        return status

    def _forget(self, doits_own: Execute, options: Options, selector: Selector) -> Any:
        command = self.command
        command.sel_tasks = sorted(selector.closure(command.sel_tasks, lambda name: False))
        if options["forget_all"]:
            command.sel_tasks = ["build"]
        elif command.sel_default_tasks and options["forget_disable_default"]:
            return doits_own(**options)
        jobs = self._jobs(
            selector.closure(command.sel_tasks, self._follows(options["forget_sub"] or options["forget_all"]))
        )
        self._force(jobs, selector, "it was forgotten")
        self.zoo.journal.flush()
        return doits_own(**options)

    def _follows(self, always: bool) -> Callable[[str], bool]:
        """A group or a target stands for all the jobs that it takes; a step or a check only for itself."""
        jobs = self.zoo.jobs
        whole = {
            job.name
            for name in self.command.sel_tasks
            if name in jobs and jobs[name].kind == "emit"
            for job in jobs[name].chain()
        }
        spread = any(name in self.groups or "*" in name for name in self.command.sel_tasks)
        return lambda name: always or name in whole or (spread and self._is_ours(name))

    def _force(self, jobs: list[Job], selector: Selector, reason: str) -> None:
        # A download is pinned by its hash, so it is repeated only when it is asked for by name.
        named = selector.closure(self.command.sel_tasks, lambda name: name == "fetch")
        for job in jobs:
            self.build.ledger.mark(job, again=reason, forced=True, download=job.name in named)

    def _jobs(self, names: set[str]) -> list[Job]:
        return [job for name, job in self.zoo.jobs.items() if name in names]

    def _is_ours(self, name: str) -> bool:
        return name in self.zoo.jobs or name in self.groups

    def _assess(self, name: str) -> str:
        settled = name in self.groups or name in self.build.outcomes
        if reason := "" if settled else self.build.assess(self.zoo.jobs[name]):
            self._prepare_page()
        return reason

    def _prepare_page(self) -> None:
        if not self._page_loader.ident:
            self._page_loader.start()  # this process only waits while a job runs

    def _peek(self, name: str) -> str:
        if name in self.groups:
            return next(filter(None, map(self._peek, self.groups[name][1])), "")
        return self.build.ledger.standing(self.zoo.jobs[name]).reason

    def _index_if_changed(self) -> None:
        """The user's own tasks may read the index, so it is not left to the end of the run."""
        if len(self.build.outcomes) != self._indexed:
            self._indexed = len(self.build.outcomes)
            refresh_index(self.build.ledger)
