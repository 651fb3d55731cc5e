"""What there is to do: the manifest as jobs, each from files to files. Paths are relative to the zoo."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.engine.jobs.base import AnyJob, SkeletonJob
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.jobs.fetch import FetchJob
from pipeline.engine.jobs.step import StepJob
from pipeline.manifest.model import Manifest, Model, StepUse, Target
from pipeline.util.paths import artifact_folder, model_folder

Groups = dict[str, tuple[str, list[str]]]
"""Each task that only gathers others, with its description and its members."""


def plan_jobs(manifest: Manifest) -> dict[str, AnyJob]:
    """The jobs by name, each after its needs."""
    return {job.name: job for model in manifest.models for job in _jobs_of(model)}


def groups_of(manifest: Manifest) -> Groups:
    models = manifest.models
    groups = {
        "build": ("Build every model", [f"build:{model.name}" for model in models]),
        "fetch": ("Get every model's source, and build nothing", [f"fetch:{model.name}" for model in models]),
    }
    tagged = defaultdict(list)
    for model in models:
        targets = [target.name for target in model.targets]
        groups[f"build:{model.name}"] = (
            f"Build {model.name}: {', '.join(dict.fromkeys(target.family or target.name for target in model.targets))}",
            [f"build:{model.name}:{t}" for t in targets],
        )
        for target in model.targets:
            if target.family:
                family = f"Build {model.name} for each combination of {target.family}", list[str]()
                groups.setdefault(f"build:{model.name}:{target.family}", family)[1].append(
                    f"build:{model.name}:{target.name}"
                )
        for tag in model.tags:
            tagged[tag].append(f"build:{model.name}")
    return groups | {
        f"tag:{tag}": (f"Build the models tagged {tag} ({len(members)})", members) for tag, members in tagged.items()
    }


def jobs_by_task(manifest: Manifest, jobs: Mapping[str, AnyJob]) -> dict[str, list[AnyJob]]:
    """Each job by its name, and each group with the jobs that it gathers."""
    groups = groups_of(manifest)

    def jobs_of(task: str) -> list[AnyJob]:
        return [job for member in groups[task][1] for job in jobs_of(member)] if task in groups else [jobs[task]]

    return {task: jobs_of(task) for task in (*groups, *jobs)}


def matching_tasks(word: str, tasks: Collection[str]) -> list[str]:
    """As doit reads a word: a task's name, or a pattern with a `*`."""
    return fnmatch.filter(tasks, word) if "*" in word else [word] * (word in tasks)


def task_for(entry: str, tasks: Collection[str]) -> str | None:
    """The word for doit that a model, a tag or a task stands for, if any task matches it."""
    return next((word for word in (f"build:{entry}", entry, f"tag:{entry}") if matching_tasks(word, tasks)), None)


def task_parts(name: str) -> tuple[str, str, str]:
    """A task name's prefix, its model, and its target or step. What it lacks is empty."""
    prefix, model, rest, *_ = *name.split(":", 2), "", ""
    return prefix, model, rest


def _jobs_of(model: Model) -> Iterator[AnyJob]:
    name = model.name
    fetch = FetchJob(f"fetch:{name}", model, (), f"{model_folder(name)}/source.onnx")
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
            # Targets that begin alike share those jobs, which go by the first target's name.
            same = last.name, json.dumps([step.use, step.parameters], default=str) if len(model.targets) > 1 else ""
            if same not in shared:
                shared[same] = _step_job(last, step, number, target)
                yield shared[same]
            steps.append(last := shared[same])
        check = CheckJob(f"check:{name}:{target.name}", model, [last], "", target, fetch, steps)
        yield check
        yield EmitJob(f"build:{name}:{target.name}", model, [check], artifact_folder(name, target.name), check)


def _step_job(previous: SkeletonJob[Any], step: StepUse, number: int, target: Target | None) -> StepJob:
    model, label = previous.model, f"step {number} ({step.use})"
    name = file = f"{number}-{step.use}"
    if target:
        name, file = f"{target.name}:{name}", f"{target.name}.{file}"
        label += f' of target "{target.name}"' if model.steps else ""
    output = f"{previous.folder}/{file}.onnx"
    return StepJob(f"step:{model.name}:{name}", model, [previous], output, previous, step, label)
