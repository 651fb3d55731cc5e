"""What there is to do: the manifest as jobs, each from files to files. Paths are relative to the zoo."""

import fnmatch
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pipeline.manifest.document import place
from pipeline.manifest.model import Manifest, Model, StepUse, Target, pins_of
from pipeline.store.digest import blob_name
from pipeline.util.paths import artifact_folder, evidence_file, model_folder

Kind = Literal["fetch", "step", "check", "emit"]
Groups = dict[str, tuple[str, list[str]]]
"""Each task that only gathers others, with its description and its members."""


@dataclass(slots=True, eq=False)
class Job:
    name: str
    kind: Kind
    model: Model
    parent: "Job | None"
    output: str
    """The skeleton that a fetch or a step writes, or the folder of an artifact. A check has none."""
    step: StepUse | None = None
    label: str = ""
    """How messages name a step."""
    target: Target | None = None

    @property
    def folder(self) -> str:
        return model_folder(self.model.name)

    @property
    def writes_skeleton(self) -> bool:
        return self.kind in ("fetch", "step")

    @property
    def evidence(self) -> str:
        """Where a check saves the input on which it failed."""
        assert self.target
        return evidence_file(self.model.name, self.target.name)

    @property
    def where(self) -> str:
        if self.step:
            return self.step.where
        return place(["models", self.model.name, *(["targets", self.target.name] if self.target else ["source"])])

    def chain(self) -> list["Job"]:
        """Every job from the fetch to this one."""
        jobs = [self]
        while parent := jobs[-1].parent:
            jobs.append(parent)
        return jobs[::-1]


def plan_jobs(manifest: Manifest) -> dict[str, Job]:
    """The jobs by name, each after the one that it needs."""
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
            f"Build {model.name}: {', '.join(targets)}",
            [f"build:{model.name}:{t}" for t in targets],
        )
        for tag in model.tags:
            tagged[tag].append(f"build:{model.name}")
    return groups | {
        f"tag:{tag}": (f"Build the models tagged {tag} ({len(members)})", members) for tag, members in tagged.items()
    }


def jobs_by_task(manifest: Manifest, jobs: Mapping[str, Job]) -> dict[str, list[Job]]:
    """Each job by its name, and each group with the jobs that it gathers."""
    groups = groups_of(manifest)

    def jobs_of(task: str) -> list[Job]:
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


def blob_file(model: Model, sha256: str) -> str:
    return f"{model_folder(model.name)}/{blob_name(sha256)}"


def downloads(model: Model) -> dict[str, str]:
    """The files that the model's source pins, with their hashes."""
    return {blob_file(model, pin): pin for pin in pins_of(model.source)}


def _jobs_of(model: Model) -> Iterator[Job]:
    name = model.name
    trunk = Job(f"fetch:{name}", "fetch", model, None, f"{model_folder(name)}/source.onnx")
    yield trunk
    for number, step in enumerate(model.steps, 1):
        trunk = _step_job(trunk, step, number, None)
        yield trunk
    shared: dict[tuple[str, str], Job] = {}
    for target in model.targets:
        last = trunk
        for number, step in enumerate(target.steps, 1):
            # Targets that begin alike share those jobs, which go by the first target's name.
            same = last.name, json.dumps([step.use, step.parameters], default=str) if len(model.targets) > 1 else ""
            if same not in shared:
                shared[same] = _step_job(last, step, number, target)
                yield shared[same]
            last = shared[same]
        check = Job(f"check:{name}:{target.name}", "check", model, last, "", target=target)
        yield check
        yield Job(
            f"build:{name}:{target.name}", "emit", model, check, artifact_folder(name, target.name), target=target
        )


def _step_job(parent: Job, step: StepUse, number: int, target: Target | None) -> Job:
    model, label = parent.model, f"step {number} ({step.use})"
    name = file = f"{number}-{step.use}"
    if target:
        name, file = f"{target.name}:{name}", f"{target.name}.{file}"
        label += f' of target "{target.name}"' if model.steps else ""
    return Job(f"step:{model.name}:{name}", "step", model, parent, f"{parent.folder}/{file}.onnx", step, label)
