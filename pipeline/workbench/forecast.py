"""What a build would do with each job, told from the records alone."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.engine.ledger import Ledger
from pipeline.engine.links import Makers, files_made_by
from pipeline.engine.parts import key_of
from pipeline.engine.results import stored_files
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.plan import Job, groups_of, matching_tasks, task_for

Action = Literal["fresh", "run", "restore", "maybe", "fail"]
JobsByTask = dict[str, list[Job]]


@dataclass(frozen=True)
class Forecast:
    name: str
    kind: str
    model: str
    action: Action
    reason: str


def forecast(zoo: Zoo, words: Sequence[str]) -> list[Forecast]:
    """For the jobs that `words` ask for, or that the manifest's default does, and for all that those need."""
    ledger, named = Ledger(zoo), _jobs_by_task(zoo)
    suppliers = _with_suppliers(zoo, _chosen(zoo, words, named), named)
    foreseen: dict[Job, Forecast] = {}
    for job in _in_order(suppliers):
        due = [supplier for supplier in suppliers[job] if foreseen[supplier].action != "fresh"]
        foreseen[job] = Forecast(job.name, job.kind, job.model.name, *_foresee(ledger, job, due))
    return [foreseen[job] for job in zoo.jobs.values() if job in foreseen]


def _foresee(ledger: Ledger, job: Job, due: Sequence[Job]) -> tuple[Action, str]:
    """The jobs before `job` have been foreseen, and those whose results are known have them in the ledger.

    `due` are the jobs that are yet to write a file that it reads.
    """
    awaited = [job.parent] if job.parent and job.parent.name not in ledger.results else due
    if awaited:
        last = ledger.last(job.name)
        certain = last.get("again") or ("" if "key" in last else "not built before")
        return ("run", certain) if certain else ("maybe", f"it follows {awaited[0].name}")
    standing = ledger.standing(job)
    if not standing.reason:
        return "fresh", ""
    if standing.inputs is None:
        return "fail", standing.reason
    known = None if ledger.is_forced(job) else ledger.recorded(key_of(standing.inputs.parts))
    if known and all(map(ledger.zoo.hashes.find, stored_files(job, known).values())):
        ledger.results[job.name] = known
        return "restore", standing.reason
    return "run", standing.reason


def _chosen(zoo: Zoo, words: Sequence[str], named: JobsByTask) -> Iterator[Job]:
    default = zoo.manifest.default
    for word in words or (["build"] if default is None else default):
        tasks = matching_tasks(task_for(word, named) or "", named)
        if words and not tasks:  # the default may name one of the user's own tasks
            raise unknown("model, tag or task", word, [*(model.name for model in zoo.manifest.models), *named])
        yield from (job for task in tasks for job in named[task])


def _with_suppliers(zoo: Zoo, chosen: Iterable[Job], named: JobsByTask) -> dict[Job, list[Job]]:
    """The chosen jobs and all that they need, each with the jobs whose files it reads."""
    makers = Makers(named, lambda task: files_made_by(zoo.jobs[task]) if task in zoo.jobs else ())
    suppliers: dict[Job, list[Job]] = {}
    pending = list(chosen)
    while pending:
        if (job := pending.pop()) not in suppliers:
            suppliers[job] = [supplier for task in makers.awaited_by(zoo, job) for supplier in named[task]]
            pending += filter(None, [job.parent, *suppliers[job]])
    return suppliers


def _in_order(suppliers: Mapping[Job, list[Job]]) -> list[Job]:
    needs = {job: filter(None, [job.parent, *others]) for job, others in suppliers.items()}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(job.name for job in error.args[1])
        raise BuildError(f"these jobs wait for each other: {circle}", fix="let no model read its own result") from None


def _jobs_by_task(zoo: Zoo) -> JobsByTask:
    groups = groups_of(zoo.manifest)

    def jobs_of(task: str) -> list[Job]:
        return [job for member in groups[task][1] for job in jobs_of(member)] if task in groups else [zoo.jobs[task]]

    return {task: jobs_of(task) for task in (*groups, *zoo.jobs)}
