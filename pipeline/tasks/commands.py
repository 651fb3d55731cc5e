"""What each of doit's commands means for a zoo."""

import os
from functools import partial
from typing import Any

from pipeline.engine.clean import clean
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.plan import jobs_by_task, matching_tasks
from pipeline.errors import unknown
from pipeline.report.index import refresh_index
from pipeline.tasks.doit_internals import Execute, Options
from pipeline.tasks.run import Run
from pipeline.tasks.session import Session
from pipeline.util.paths import DIST


def execute(session: Session, doits_own: Execute, options: Options) -> Any:
    command, selector = session.command, session.selector
    selector.refuse_mistaken_variables(command.variables)
    default, name = selector.default(), command.name
    if name not in WRITING_COMMANDS:
        return _look(session, doits_own, options)
    command.selection = selector.resolve(command.selection) if command.has_selection else default
    if options.get("pos_args"):
        options["pos_args"] = command.selection
    return WRITING_COMMANDS[name](session, doits_own, options)


def _look(session: Session, doits_own: Execute, options: Options) -> Any:
    command, selector = session.command, session.selector
    if command.name == "info" and options["pos_args"]:
        options["pos_args"] = selector.resolve(options["pos_args"])
        if options["pos_args"][0] not in selector.closure(options["pos_args"][:1]):
            raise unknown("task", options["pos_args"][0], session.groups)
    command.decide_freshness(session.is_ours, partial(_reason, session))
    return doits_own(**options)


def _reason(session: Session, task: str) -> str:
    if task in session.groups:
        return next(filter(None, (_reason(session, member) for member in session.groups[task][1])), "")
    return session.build.freshness.state(session.zoo.jobs[task]).reason


def _run(session: Session, doits_own: Execute, options: Options) -> Any:
    return Run(session, options).execute(doits_own)


def _clean(session: Session, doits_own: Execute, options: Options) -> Any:
    command, freshness, dry_run = session.command, session.build.freshness, options["dryrun"]

    def delete(path: str) -> None:
        command.output.write(f"{'would remove' if dry_run else 'removing'} {path}\n")
        if not dry_run:
            os.unlink(path)

    everything = options["cleanall"] or (not options["pos_args"] and session.zoo.manifest.default is None)
    words = ["build"] if everything else command.selection
    jobs = _jobs_meant(session, words, options["cleandep"] or not options["pos_args"])
    status = doits_own(**options)
    clean(freshness, jobs, delete, dry_run=dry_run)
    if not dry_run and os.path.isdir(DIST):
        refresh_index(freshness)
    return status


def _forget(session: Session, doits_own: Execute, options: Options) -> Any:
    command = session.command
    command.selection = sorted(session.selector.closure(command.selection, lambda name: False))
    if options["forget_all"]:
        command.selection = ["build"]
    elif command.selection_is_default and options["forget_disable_default"]:
        return doits_own(**options)
    session.force(_jobs_meant(session, command.selection, options["forget_sub"]), "it was forgotten")
    session.zoo.journal.flush()
    return doits_own(**options)


def _jobs_meant(session: Session, words: list[str], with_needs: bool) -> list[AnyJob]:
    """A target stands for its own jobs, and not for the models whose files it reads; any other job for itself."""
    if with_needs:
        return session.jobs(words, lambda name: True)
    by_task = jobs_by_task(session.zoo.manifest, session.zoo.jobs)
    named = (job for word in words for task in matching_tasks(word, by_task) for job in by_task[task])
    meant = {each for job in named for each in (job.chain() if isinstance(job, EmitJob) else [job])}
    return [job for job in session.zoo.jobs.values() if job in meant]


WRITING_COMMANDS = {"run": _run, "clean": _clean, "forget": _forget}
