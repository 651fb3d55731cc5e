"""What there is to do: the manifest as jobs, each from files to files. Paths are relative to the zoo."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.backends.registry import BackendInfo
from pipeline.engine.jobs.accuracy import AccuracyJob
from pipeline.engine.jobs.base import AnyJob, SkeletonJob
from pipeline.engine.jobs.budget import BudgetJob
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.convert import ConvertJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.jobs.fetch import FetchJob
from pipeline.engine.jobs.side_file import SideFileJob
from pipeline.engine.jobs.source import FilesJob
from pipeline.engine.jobs.step import StepJob
from pipeline.manifest.model import Manifest, Model, StepUse, Target
from pipeline.sources.base import Source
from pipeline.sources.member import MemberSource
from pipeline.store.digest import hash_bytes
from pipeline.util.paths import artifact_folder, model_folder
from pipeline.work.messages import FOLLOWING_BACKEND, LOWER

Backends = Mapping[str, BackendInfo]
Groups = dict[str, tuple[str, list[str]]]
"""Each task that only gathers others, with its description and its members."""


def plan_jobs(manifest: Manifest, backends: Backends) -> dict[str, AnyJob]:
    """The jobs by name, each after its needs."""
    return {job.name: job for model in manifest.models for job in _jobs_of(model, backends)}


def groups_of(manifest: Manifest, jobs: Mapping[str, AnyJob]) -> Groups:
    models = manifest.models
    groups = {
        "build": ("Build every model", [f"build:{model.name}" for model in models]),
        "fetch": ("Get every model's source, and build nothing", [f"fetch:{model.name}" for model in models]),
    }
    for job in jobs.values():
        if job.kind == "fetch" and (name := f"fetch:{job.model.name}") not in jobs:
            groups.setdefault(name, (f"Get all the files of {job.model.name}", []))[1].append(job.name)
    tagged = defaultdict(list)
    for model in models:
        name = f"build:{model.name}"
        written = dict.fromkeys(target.family or target.name for target in model.targets)
        groups[name] = f"Build {model.name}: {', '.join(written)}", [f"{name}:{each.name}" for each in model.targets]
        for target in model.targets:
            if target.family:
                family = f"Build {model.name} for each combination of {target.family}", list[str]()
                groups.setdefault(f"{name}:{target.family}", family)[1].append(f"{name}:{target.name}")
        for tag in model.tags:
            tagged[tag].append(name)
    return groups | {
        f"tag:{tag}": (f"Build the models tagged {tag} ({len(members)})", members) for tag, members in tagged.items()
    }


def jobs_by_task(manifest: Manifest, jobs: Mapping[str, AnyJob]) -> dict[str, list[AnyJob]]:
    """Each job by its name, and each group with the jobs that it gathers."""
    groups = groups_of(manifest, jobs)

    def jobs_of(task: str) -> list[AnyJob]:
        return [job for member in groups[task][1] for job in jobs_of(member)] if task in groups else [jobs[task]]

    return {task: jobs_of(task) for task in (*groups, *jobs)}


def matching_tasks(word: str, tasks: Collection[str]) -> list[str]:
    """As doit reads a word: a task's name, or a pattern with a `*`."""
    if "*" in word:
        return fnmatch.filter(tasks, word)
    return [word] if word in tasks else []


def task_for(entry: str, tasks: Collection[str]) -> str | None:
    """The word for doit that a model, a tag or a task stands for, if any task matches it."""
    return next((word for word in (f"build:{entry}", entry, f"tag:{entry}") if matching_tasks(word, tasks)), None)


def task_parts(name: str) -> tuple[str, str, str]:
    """A task name's prefix, its model, and its target or step. What it lacks is empty."""
    prefix, model, rest, *_ = *name.split(":", 2), "", ""
    return prefix, model, rest


def _jobs_of(model: Model, backends: Backends) -> Iterator[AnyJob]:
    obtaining = _FilesJobs(model)
    jobs: list[AnyJob] = []
    checks: dict[str, list[CheckJob]] = defaultdict(list)
    sole = not model.parts and not obtaining.is_needed
    for chain in model.parts or [model]:
        container = obtaining.job_for(chain.source) if isinstance(chain.source, MemberSource) else None
        name = f"fetch:{chain.full_name}" + ("" if sole or chain.part else ":model")
        output = f"{model_folder(chain.full_name)}/source.onnx"
        for job in _chain(FetchJob(name, chain, [container] if container else [], output, container), backends):
            jobs.append(job)
            if isinstance(job, CheckJob):
                checks[job.target.name].append(job)
    emits: dict[AnyJob, EmitJob] = {}
    for target in model.targets:
        fetched = {name: obtaining.job_for(each) for name, each in target.files.items() if not each.local_model()}
        own, gate, budget = checks[target.name], None, None
        if model.parts and target.accuracy:
            gate = AccuracyJob(f"accuracy:{model.name}:{target.name}", model, own, "", target, own, target.accuracy)
        if target.budget.has_bounds:
            budget = BudgetJob(f"budget:{model.name}:{target.name}", model, [gate] if gate else own, "", target, own)
        needs: list[AnyJob] = [*own, *filter(None, [gate, budget]), *dict.fromkeys(fetched.values())]
        name, output = f"build:{model.name}:{target.name}", artifact_folder(model.name, target.name)
        emits[own[-1]] = EmitJob(name, model, needs, output, target, own, fetched, budget, gate)
    placed = [_side_file_job(model, path, source, obtaining.job_for(source)) for path, source in model.placed_files]
    yield from obtaining.jobs
    yield from placed
    for job in jobs:
        yield job
        if job in emits:  # after its last check, so that a model's jobs are listed target by target
            yield from filter(None, [emits[job].gate, emits[job].budget, emits[job]])


def _side_file_job(model: Model, path: str, source: Source, container: FilesJob) -> SideFileJob:
    name = f"fetch:{model.name}:{path.removeprefix(f'{model_folder(model.name)}/.')}"
    return SideFileJob(name, model, [container], path, container, source.split()[1])


class _FilesJobs:
    """The jobs that obtain a model's archives, folders and side files. Equal sources share one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.jobs: list[FilesJob] = []
        self._by_identity: dict[int, FilesJob] = {}

    @property
    def is_needed(self) -> bool:
        model = self._model
        remote = any(not source.local_model() for target in model.targets for source in target.files.values())
        return remote or isinstance(model.source, MemberSource)

    def job_for(self, source: Source) -> FilesJob:
        if id(source) not in self._by_identity:  # every target asks for the model's files, and not all sources hash
            self._by_identity[id(source)] = self._shared_or_new(source)
        return self._by_identity[id(source)]

    def _shared_or_new(self, source: Source) -> FilesJob:
        model, whole, (container, _) = self._model, not isinstance(source, MemberSource), source.split()
        if job := next((job for job in self.jobs if (job.source, job.whole) == (container, whole)), None):
            return job
        where = next(where for where, each in model.declared_sources if each.split()[0] == container)
        name, folder = "/".join(map(str, where.keys[2:])), model_folder(model.name)
        if any(job.place == where for job in self.jobs):  # an archive may also be shipped as it is
            name += "/whole"
        if name != "source":  # jobs that run at once must not write into one folder
            folder += f"/.files-{hash_bytes(name.encode())[:12]}"
        self.jobs.append(FilesJob(f"fetch:{model.name}:{name}", model, [], "", container, whole, where, folder))
        return self.jobs[-1]


def _chain(fetch: FetchJob, backends: Backends) -> Iterator[AnyJob]:
    """The jobs of a model or a part, from its fetch to its checks."""
    model = fetch.model
    yield fetch
    trunk: list[StepJob] = []
    for number, step in enumerate(model.steps, 1):
        trunk.append(_step_job(trunk[-1] if trunk else fetch, step, number, None))
    yield from trunk
    shared: dict[tuple[str, str], StepJob] = {}
    for target in model.targets:
        steps = list(trunk)
        last = steps[-1] if steps else fetch
        for number, step in enumerate(target.steps, 1):
            # Targets that begin alike share those jobs, which go by the first target's name. A data set's repr has the
            # side files that it is read with, which may be the target's own.
            decisive = [step.use, step.parameters, _heeded(step, target)]
            same = last.name, json.dumps(decisive, default=repr) if len(model.targets) > 1 else ""
            if same not in shared:
                shared[same] = _step_job(last, step, number, target)
                yield shared[same]
            last = shared[same]
            steps.append(last)
        name, convert = f"{model.full_name}:{target.name}", None
        if backends[target.backend].has_converter(target.options):
            convert = ConvertJob(f"convert:{name}", model, [last], "", target, fetch, steps)
            yield convert
        yield CheckJob(f"check:{name}", model, [convert or last], "", target, fetch, steps, convert)


def _step_job(previous: SkeletonJob[Any], step: StepUse, number: int, target: Target | None) -> StepJob:
    model, label = previous.model, f"step {number} ({step.use})"
    name = file = f"{number}-{step.use}"
    if target:
        name, file = f"{target.name}:{name}", f"{target.name}.{file}"
        label += f' of target "{target.name}"' if model.steps else ""
    output = f"{previous.folder}/{file}.onnx"
    first, *others = [target] if target else model.targets
    heeded = _heeded(step, first)
    follows = first if heeded and all(_heeded(step, other) == heeded for other in others) else None
    return StepJob(f"step:{model.full_name}:{name}", model, [previous], output, previous, step, label, follows)


def _heeded(step: StepUse, target: Target) -> list[object]:
    """What of the target decides the step's result."""
    if step.use not in FOLLOWING_BACKEND or step.parameters.get("backend") != target.backend:
        return []
    return [target.options, target.allow] if step.use == LOWER else [target.backend]
