"""Say what the next build would do, and why. Nothing is written or downloaded.

run       the job is out of date
restore   its result is still in build/
maybe     it runs only if a job before it gives a new result
fail      a file that it needs is missing or refused
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.cli.common.output import report, table
from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.keys import key_of
from pipeline.engine.plan import jobs_by_task, matching_tasks, task_for
from pipeline.engine.workers import as_build_error
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError, unknown

EXAMPLE = """
zoomake plan
zoomake plan build:detector tag:vision
"""


Action = Literal["fresh", "run", "restore", "maybe", "fail"]


@dataclass(frozen=True)
class PlannedJob:
    """What the next build would do with one job, and why."""

    name: str
    kind: str
    model: str
    action: Action
    reason: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="*", metavar="TASK", help="models, tags or tasks (default: what a bare `doit` builds)"
    )


def run(arguments: argparse.Namespace) -> int:
    with open_zoo(writable=False) as zoo:
        rows = plan_build(zoo, arguments.tasks)
    due = [row for row in rows if row.action != "fresh"]
    counts = ", ".join(f"{count} {action}" for action, count in Counter(row.action for row in rows).items())
    lines = [*table([[row.action, row.name, row.reason] for row in due]), counts] if due else ["nothing to do"]
    report(arguments, {"tasks": [vars(row) for row in due], "fresh": len(rows) - len(due)}, lines)
    return 0


def plan_build(zoo: Zoo, words: Sequence[str]) -> list[PlannedJob]:
    """Predict from the journal what a build of `words`, or of the manifest's default, would do with each job."""
    freshness = Freshness(zoo)
    planned: dict[AnyJob, PlannedJob] = {}
    for job in freshness.dependencies.in_order(_chosen(zoo, words)):
        due = [
            supplier
            for supplier in freshness.dependencies.suppliers.get(job, ())
            if planned[supplier].action != "fresh"
        ]
        planned[job] = PlannedJob(job.name, job.kind, job.model.name, *_predict(freshness, job, due))
    return [planned[job] for job in zoo.jobs.values() if job in planned]


def _predict(freshness: Freshness, job: AnyJob, due: Sequence[AnyJob]) -> tuple[Action, str]:
    """The action and the reason for one job. Call it in dependency order: it records the results that it predicts.

    `due` are the jobs that have yet to write a file that `job` reads.
    """
    awaited = [need for need in job.needs if need.name not in freshness.results] or due
    if awaited and not due:
        try:
            job.declared_inputs(freshness.zoo)
        except (BuildError, OSError) as failure:
            return "fail", as_build_error(failure).what
    if awaited:
        last = freshness.last(job.name)
        certain = last.get("again") or ("" if "key" in last else "not built before")
        return ("run", certain) if certain else ("maybe", f"it follows {awaited[0].name}")
    state = freshness.state(job)
    if not state.reason:
        return "fresh", ""
    if state.inputs is None:
        return "fail", state.reason
    known = None if freshness.is_forced(job) else freshness.recorded(key_of(state.inputs.parts))
    if known and all(map(freshness.zoo.hashes.find, job.stored_files(known).values())):
        freshness.results[job.name] = known
        return "restore", state.reason
    return "run", state.reason


def _chosen(zoo: Zoo, words: Sequence[str]) -> Iterator[AnyJob]:
    named, default = jobs_by_task(zoo.manifest, zoo.jobs), zoo.manifest.default
    for word in words or (["build"] if default is None else default):
        tasks = matching_tasks(task_for(word, named) or "", named)
        if words and not tasks:  # the default may name one of the user's own tasks
            raise unknown("model, tag or task", word, [*(model.name for model in zoo.manifest.models), *named])
        yield from (job for task in tasks for job in named[task])
