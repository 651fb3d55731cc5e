"""Which tasks a command line, or the manifest's `default`, asks for, and which those need."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from doit.task import Task

from pipeline.engine.dependencies import FileDependencies, Producers, folders_above
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.plan import Groups, matching_tasks, task_for, task_parts
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.manifest.places import place
from pipeline.util.paths import BUILD, DIST

_OUR_PREFIXES = ("build:", "fetch:", "tag:", "step:", "check:", "accuracy:", "budget:", f"{DIST}/", f"{BUILD}/")
_COMMAND_LINE = "the command line"


class Selector:
    def __init__(
        self, zoo: Zoo, dependencies: FileDependencies, tasks: Mapping[str, Task], is_ours: Callable[[str], bool]
    ) -> None:
        self._zoo = zoo
        self._tasks = tasks
        self._theirs = [task for task in tasks.values() if not is_ours(task.name)]
        self._producers = _link_by_files(dependencies, tasks, self._theirs)

    def default(self) -> list[str]:
        """What a bare `doit` builds."""
        if self._zoo.manifest.default is None:
            return ["build", *(task.name for task in self._theirs)]
        return [self._default_entry(entry) for entry in self._zoo.manifest.default]

    def refuse_mistaken_variables(self, variables: Mapping[str, str]) -> None:
        """doit takes any word with "=" for a variable, and would then build the default set."""
        for variable, value in variables.items():
            if variable.startswith(_OUR_PREFIXES):
                raise self._mistyped(f"{variable}={value}")

    def resolve(self, words: Sequence[str]) -> list[str]:
        """The command line with files replaced by their tasks. A word that selects nothing is refused."""
        resolved: list[str] = []
        for position, word in enumerate(words):
            task = self._tasks.get(word)
            if _takes_arguments(task):
                return [*resolved, *words[position:]]
            resolved.append(word if task else self._resolve(word))
        return resolved

    def depth_first(self, words: Sequence[str], groups: Groups) -> list[str]:
        """The selection with each group's members ahead of it. doit would else take one step of every model in turn.

        A model's checks come before its artifacts, which are being written meanwhile.
        """
        ordered: list[str] = []
        for position, word in enumerate(words):
            if _takes_arguments(self._tasks.get(word)):
                return [*ordered, *words[position:]]
            if word in groups:
                members = groups[word][1]
                ordered += [need.name for job in map(self._zoo.jobs.get, members) if job for need in job.needs]
                ordered += self.depth_first(members, groups)
            ordered.append(word)
        return ordered

    def reads_other_tasks(self, job: AnyJob) -> bool:
        """Whether the job needs a task beside its own needs."""
        return len(self._tasks[job.name].task_dep) > len(job.needs)

    def closure(self, names: Iterable[str], within: Callable[[str], bool] = lambda name: True) -> set[str]:
        """The tasks named, and all that they need. Only the needs of tasks that are `within` are followed."""
        found: set[str] = set()
        pending = [match for name in names for match in matching_tasks(name, self._tasks)]
        while pending:
            name = pending.pop()
            if name not in found:
                found.add(name)
                pending += self._tasks[name].task_dep if within(name) and name in self._tasks else ()
        return found

    def _resolve(self, word: str) -> str:
        if matching_tasks(word, self._tasks):
            return word
        if producer := self._producers.of(word):
            return producer
        if not word.startswith(_OUR_PREFIXES) and any(task.loader for task in self._theirs):
            return word  # it may name a task that is yet to be created
        raise self._mistyped(word)

    def _default_entry(self, entry: str) -> str:
        if word := task_for(entry, self._tasks):
            return word
        models = [model.name for model in self._zoo.manifest.models]
        others = [name for name, task in self._tasks.items() if not task.subtask_of]
        raise unknown("model, tag or task", entry, [*models, *others], place(["zoo", "default"]))

    def _mistyped(self, word: str) -> BuildError:
        prefix, model, target = task_parts(word)
        models = {model.name: model for model in self._zoo.manifest.models}
        if word.startswith("-"):
            fix = "put options before the task names, as in `doit -n 2 --continue build`"
            return BuildError(f'the option "{word}" follows a task', where=_COMMAND_LINE, fix=fix)
        if "*" in word:
            return BuildError(f'"{word}" matches no task', where=_COMMAND_LINE, fix="see `doit list`")
        if word in models:
            return BuildError(f'"{word}" is a model, not a task', where=_COMMAND_LINE, fix=f"run `doit build:{word}`")
        if prefix == "tag" and model:
            return unknown(
                "tag",
                word.removeprefix("tag:"),
                (tag for model in models.values() for tag in model.tags),
                _COMMAND_LINE,
            )
        if (
            prefix in ("build", "fetch", "convert", "check", "accuracy", "budget")
            and (model or target)
            and model not in models
        ):
            return unknown("model", model, models, _COMMAND_LINE)
        if prefix in ("build", "convert", "check") and target:
            return unknown("target", target, (target.name for target in models[model].targets), _COMMAND_LINE)
        files = "/" in word
        return unknown(
            "file" if files else "task", word, self._producers.by_file if files else self._tasks, _COMMAND_LINE
        )


def _takes_arguments(task: Task | None) -> bool:
    """The words after such a task may be its own."""
    return bool(task and (task.params or task.creator_params or task.pos_arg))


def _link_by_files(dependencies: FileDependencies, tasks: Mapping[str, Task], theirs: Sequence[Task]) -> Producers:
    producers = Producers(tasks, lambda name: tasks[name].targets)
    writers: dict[str, list[str]] = {}  # the user's tasks that make files in each folder, which may be a side folder
    for task in theirs:
        for folder in {folder for target in task.targets for folder in folders_above(target)}:
            writers.setdefault(folder, []).append(task.name)
        _add_edges(task, map(producers.for_reader, sorted(task.file_dep)))
    # Unless the user's tasks make files, the jobs that read a task's file are known already.
    for job in (
        dependencies.named if any(task.targets for task in theirs) else (*dependencies.suppliers, *dependencies.unmade)
    ):
        _add_edges(tasks[job.name], (producers.for_reader(path, job.model.name) for path in dependencies.named[job]))
        if isinstance(job, EmitJob):
            side_paths = (Path(os.path.relpath(path)).as_posix() for path in job.local_files().values())
            _add_edges(tasks[job.name], (name for path in side_paths for name in writers.get(path, ())))
    return producers


def _add_edges(task: Task, producers: Iterable[str]) -> None:
    task.task_dep += [
        producer
        for producer in dict.fromkeys(producers)
        if producer and producer != task.name and producer not in task.task_dep
    ]
