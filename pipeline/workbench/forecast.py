"""What a build would do with each job, told from the records alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.engine.freshness import Ledger
from pipeline.engine.parts import key_of
from pipeline.engine.plan import Job, jobs_by_task, matching_tasks, task_for
from pipeline.engine.results import stored_files
from pipeline.engine.zoo import Zoo
from pipeline.errors import unknown

Action = Literal["fresh", "run", "restore", "maybe", "fail"]


@dataclass(frozen=True)
class Forecast:
    name: str
    kind: str
    model: str
    action: Action
    reason: str


def forecast(zoo: Zoo, words: Sequence[str]) -> list[Forecast]:
    """For the jobs that `words` ask for, or that the manifest's default does, and for all that those need."""
    ledger = Ledger(zoo)
    foreseen: dict[Job, Forecast] = {}
    for job in ledger.links.in_order(_chosen(zoo, words)):
        due = [supplier for supplier in ledger.links.suppliers.get(job, ()) if foreseen[supplier].action != "fresh"]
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


def _chosen(zoo: Zoo, words: Sequence[str]) -> Iterator[Job]:
    named, default = jobs_by_task(zoo.manifest, zoo.jobs), zoo.manifest.default
    for word in words or (["build"] if default is None else default):
        tasks = matching_tasks(task_for(word, named) or "", named)
        if words and not tasks:  # the default may name one of the user's own tasks
            raise unknown("model, tag or task", word, [*(model.name for model in zoo.manifest.models), *named])
        yield from (job for task in tasks for job in named[task])
