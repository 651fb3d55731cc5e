"""Which tasks a command line, or the manifest's `default`, asks for; and the edges that files imply between tasks."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from doit import doit_cmd
from doit.task import Task

from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, unknown
from pipeline.manifest.document import place
from pipeline.plan import BUILD, DIST, Groups, Job
from pipeline.tasks.definitions import files_named_by

_OUR_PREFIXES = ("build:", "fetch:", "tag:", "step:", "check:", f"{DIST}/", f"{BUILD}/")
_COMMAND_LINE = "the command line"


class Selector:
    def __init__(self, zoo: Zoo, tasks: Mapping[str, Task], is_ours: Callable[[str], bool]) -> None:
        self._zoo = zoo
        self._tasks = tasks
        self._theirs = [task for task in tasks.values() if not is_ours(task.name)]
        self._makers: dict[str, str] = {}

    def default(self) -> list[str]:
        """What a bare `doit` builds."""
        if self._zoo.manifest.default is None:
            return ["build", *(task.name for task in self._theirs)]
        return [self._default_entry(entry) for entry in self._zoo.manifest.default]

    def refuse_mistaken_variables(self) -> None:
        """doit takes any word with "=" for a variable, and would then build the default set."""
        for variable, value in (doit_cmd._CMDLINE_VARS or {}).items():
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
                ordered += [job.parent.name for job in map(self._zoo.jobs.get, members) if job and job.parent]
                ordered += self.depth_first(members, groups)
            ordered.append(word)
        return ordered

    def link_files(self) -> None:
        """Order tasks by the files that they read, however a path is spelt."""
        for task in self._theirs:
            _add_edges(task, map(self._maker, sorted(task.file_dep)))
        anywhere = any(task.targets for task in self._theirs)
        for job in self._zoo.jobs.values():
            if named := [name for name in files_named_by(self._zoo, job) if anywhere or DIST in name or BUILD in name]:
                _add_edges(self._tasks[job.name], map(self._maker, named))

    def reads_other_tasks(self, job: Job) -> bool:
        """Whether the job needs a task other than the job before it."""
        return len(self._tasks[job.name].task_dep) > bool(job.parent)

    def closure(self, names: Iterable[str], within: Callable[[str], bool] = lambda name: True) -> set[str]:
        """The tasks named, and all that they need. Only the needs of tasks that are `within` are followed."""
        found: set[str] = set()
        pending = [match for name in names for match in self._matching(name)]
        while pending:
            name = pending.pop()
            if name not in found:
                found.add(name)
                pending += self._tasks[name].task_dep if within(name) and name in self._tasks else ()
        return found

    def _matching(self, word: str) -> list[str]:
        if "*" in word:
            return fnmatch.filter(self._tasks, word)
        return [word] if word in self._tasks else []

    def _resolve(self, word: str) -> str:
        if self._matching(word):
            return word
        if maker := self._maker(word):
            return maker
        if not word.startswith(_OUR_PREFIXES) and any(task.loader for task in self._theirs):
            return word  # it may name a task that is yet to be created
        raise self._mistyped(word)

    def _maker(self, path: str) -> str:
        """The task that makes a file or an artifact's folder, if any does."""
        if not self._makers:
            self._makers = {_plain(target): task.name for task in self._tasks.values() for target in task.targets}
        plain = _plain(path) if path and "\0" not in path else ""
        parts = plain.split("/")
        # Whether an artifact has a data file can depend on its size, which no plan knows.
        is_artifact = parts[0] == DIST and (len(parts) in (2, 3) or parts[3:] == ["model.onnx.data"])
        artifact = ":".join(["build", *parts[1:3]]) if is_artifact else ""
        return self._makers.get(plain) or (artifact if artifact in self._tasks else "")

    def _default_entry(self, entry: str) -> str:
        for name in (f"build:{entry}", entry, f"tag:{entry}"):
            if self._matching(name):
                return name
        models = [model.name for model in self._zoo.manifest.models]
        others = [name for name, task in self._tasks.items() if not task.subtask_of]
        raise unknown("model, tag or task", entry, [*models, *others], place(["zoo", "default"]))

    def _mistyped(self, word: str) -> BuildError:
        prefix, _, rest = word.partition(":")
        model, _, target = rest.partition(":")
        models = {model.name: model for model in self._zoo.manifest.models}
        if word.startswith("-"):
            fix = "put options before the task names, as in `doit -n 2 --continue build`"
            return BuildError(f'the option "{word}" follows a task', where=_COMMAND_LINE, fix=fix)
        if "*" in word:
            return BuildError(f'"{word}" matches no task', where=_COMMAND_LINE, fix="see `doit list`")
        if word in models:
            return BuildError(f'"{word}" is a model, not a task', where=_COMMAND_LINE, fix=f"run `doit build:{word}`")
        if prefix == "tag" and rest:
            return unknown("tag", rest, (tag for model in models.values() for tag in model.tags), _COMMAND_LINE)
        if prefix in ("build", "fetch", "check") and rest and model not in models:
            return unknown("model", model, models, _COMMAND_LINE)
        if prefix in ("build", "check") and target:
            return unknown("target", target, (target.name for target in models[model].targets), _COMMAND_LINE)
        files = "/" in word
        return unknown("file" if files else "task", word, self._makers if files else self._tasks, _COMMAND_LINE)


def _takes_arguments(task: Task | None) -> bool:
    """The words after such a task may be its own."""
    return bool(task and (task.params or task.creator_params or task.pos_arg))


def _add_edges(task: Task, makers: Iterable[str]) -> None:
    task.task_dep += [
        maker for maker in dict.fromkeys(makers) if maker and maker != task.name and maker not in task.task_dep
    ]


def _plain(path: str) -> str:
    path = path.replace("\\", "/")
    return (os.path.relpath(path) if os.path.isabs(path) else os.path.normpath(path)).replace(os.sep, "/")
