"""What a build would do with each job, told from the records alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.engine.ledger import Ledger, outputs
from pipeline.engine.parts import Inputs, key_of
from pipeline.engine.zoo import Zoo
from pipeline.errors import unknown
from pipeline.jobs.orders import Result
from pipeline.plan import Job, groups_of, matching_tasks, task_for

Action = Literal["fresh", "run", "restore", "maybe", "fail"]


@dataclass(frozen=True)
class Forecast:
    name: str
    kind: str
    model: str
    action: Action
    reason: str


def forecast(zoo: Zoo, words: Sequence[str]) -> list[Forecast]:
    """For the jobs that `words` ask for, or that the manifest's default does."""
    ledger = Ledger(zoo)
    return [Forecast(job.name, job.kind, job.model.name, *_foresee(ledger, job)) for job in _chosen(zoo, words)]


def _foresee(ledger: Ledger, job: Job) -> tuple[Action, str]:
    """The jobs before `job` have been foreseen, and those whose results are known have them in the ledger."""
    last = ledger.last(job.name)
    if job.parent and job.parent.name not in ledger.results:
        certain = last.get("again") or ("" if "key" in last else "not built before")
        return ("run", certain) if certain else ("maybe", f"it follows {job.parent.name}")
    standing = ledger.standing(job)
    if not standing.reason:
        return "fresh", ""
    if standing.inputs is None:
        return "fail", standing.reason
    if not last.get("forced") and (known := _restorable(ledger, job, standing.inputs)):
        ledger.results[job.name] = known
        return "restore", standing.reason
    return "run", standing.reason


def _restorable(ledger: Ledger, job: Job, inputs: Inputs) -> Result | None:
    known = ledger.recorded(key_of(inputs.parts))
    needed = outputs(job, known).values() if known and job.kind != "emit" else ()  # an artifact is written anew
    return known if all(map(ledger.zoo.hashes.find, needed)) else None


def _chosen(zoo: Zoo, words: Sequence[str]) -> list[Job]:
    named = _jobs_by_task(zoo)
    default = zoo.manifest.default
    wanted: set[Job] = set()
    for word in words or (["build"] if default is None else default):
        tasks = matching_tasks(task_for(word, named) or "", named)
        if words and not tasks:  # the default may name one of the user's own tasks
            raise unknown("model, tag or task", word, [*(model.name for model in zoo.manifest.models), *named])
        wanted.update(needed for task in tasks for job in named[task] for needed in job.chain())
    return [job for job in zoo.jobs.values() if job in wanted]


def _jobs_by_task(zoo: Zoo) -> dict[str, list[Job]]:
    groups = groups_of(zoo.manifest)

    def jobs_of(task: str) -> list[Job]:
        return [job for member in groups[task][1] for job in jobs_of(member)] if task in groups else [zoo.jobs[task]]

    return {task: jobs_of(task) for task in (*groups, *zoo.jobs)}
