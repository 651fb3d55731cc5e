"""All that zoomake uses of doit beyond its documented interface, which is why doit's version is pinned.

A zoo has only its `dodo.py`, and whatever that sets in `DOIT_CONFIG` a user or a flag can replace. The lock, the
records and the index must not depend on that, so they are wrapped around the running command itself.
"""

import functools
import inspect
import sqlite3
from collections.abc import Callable
from typing import Any, TextIO

from doit import doit_cmd
from doit.cmd_base import DoitCmdBase
from doit.dependency import DatabaseException, DependencyStatus, SqliteDB
from doit.task import Task

Execute = Callable[..., Any]
"""doit's own part of a command. It takes the options as keywords."""
Options = dict[str, Any]


class LazyTask(Task):  # type: ignore[misc]
    """A task of ours, which is set up when it is first asked for more than its name and its needs.

    A run with nothing to do asks no more, and would otherwise spend a tenth of its time on making tasks.
    """

    def __init__(self, name: str, task_dep: list[str], arguments: Callable[[str], dict[str, Any]]) -> None:
        """`arguments` gives the other arguments of `Task`, for the task's name."""
        self.name, self.task_dep, self._arguments = name, task_dep, arguments

    def __getattr__(self, attribute: str) -> Any:
        if "_arguments" not in self.__dict__:
            raise AttributeError(attribute)
        arguments = self.__dict__.pop("_arguments")
        assigned = dict(self.__dict__)
        super().__init__(self.name, **arguments(self.name))
        self.__dict__.update(assigned)
        return getattr(self, attribute)

    @staticmethod
    def check_attr(task: str, attribute: str, value: object, valid: object) -> None:
        """Checking the types of its 19 attributes is a third of what setting one up costs."""


def open_databases_with(opener: Callable[[Callable[[str], sqlite3.Connection], str], sqlite3.Connection]) -> None:
    """Have `opener` called with doit's own function and the path. doit does this before it loads any task."""
    doits_own = SqliteDB._sqlite3

    def connect(database: Any, path: str) -> Any:
        try:
            return doits_own(database, path)
        except DatabaseException as error:
            raise error.__context__ or error from None

    SqliteDB._sqlite3 = lambda database, path: opener(functools.partial(connect, database), path)


def allow_repeated_tasks() -> None:
    """doit drops the rest of a selection, without a word, where it meets a task for the second time."""
    doits_own = Task.init_options
    Task.init_options = lambda task, args=None: doits_own(task, args) if task.options is None else args


class Command:
    """The doit command that is loading its tasks, such as `run` or `clean`. A program may load them with none."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), DoitCmdBase):
            frame = frame.f_back
        self._command: Any = frame.f_locals["self"] if frame else None
        self.name: str = self._command.get_name() if self._command else ""
        self.uses_tasks = hasattr(self._command, "_execute") and self.name != "help"

    def wrap(self, around: Callable[[Execute, Options], Any]) -> None:
        """Have `around` called in place of the command's work, once doit has loaded every task."""
        doits_own = self._command._execute

        @functools.wraps(doits_own)  # doit picks the options to pass by the signature
        def execute(**options: Any) -> Any:
            return around(doits_own, options)

        self._command._execute = execute

    @property
    def tasks(self) -> dict[str, Task]:
        return {task.name: task for task in self._command.task_list}

    @property
    def has_selection(self) -> bool:
        """Whether the command line or `DOIT_CONFIG` names any task."""
        return self._command.sel_tasks is not None

    @property
    def selection_is_default(self) -> bool:
        return bool(self._command.sel_default_tasks)

    @property
    def selection(self) -> list[str]:
        words: list[str] = self._command.sel_tasks
        return words

    @selection.setter
    def selection(self, words: list[str]) -> None:
        self._command.sel_tasks = words

    @property
    def variables(self) -> dict[str, str]:
        """The words of the command line that have the form NAME=VALUE."""
        return doit_cmd._CMDLINE_VARS or {}

    @property
    def output(self) -> TextIO:
        stream: TextIO = self._command.outstream
        return stream

    def decide_freshness(
        self,
        is_ours: Callable[[str], bool],
        reason: Callable[[str], str],
        before_theirs: Callable[[], None] = lambda: None,
        after_theirs: Callable[[], None] = lambda: None,
    ) -> None:
        """`reason` says why one of our tasks must run. The others are called before and after each of the user's."""
        command = self._command
        command.dep_manager = _Dependency(command.dep_manager, is_ours, reason, before_theirs, after_theirs)


class _Dependency:
    """Stands in for doit's `Dependency`, and answers for zoomake's tasks from zoomake's own records.

    doit's database calls wrong bytes up to date in several ordinary situations, and is written only when a run ends. It
    still serves the user's own tasks.
    """

    def __init__(
        self,
        theirs: Any,
        is_ours: Callable[[str], bool],
        reason: Callable[[str], str],
        before_theirs: Callable[[], None],
        after_theirs: Callable[[], None],
    ) -> None:
        self._theirs = theirs
        self._is_ours = is_ours
        self._reason = reason
        self._before_theirs = before_theirs
        self._after_theirs = after_theirs
        self._in_database = _task_names(theirs.backend)

    def status_is_ignore(self, task: Task) -> bool:
        if self._in_database is not None and task.name not in self._in_database:
            return False
        return bool(self._theirs.status_is_ignore(task))

    def get_status(self, task: Task, tasks: dict[str, Task], get_log: bool = False) -> DependencyStatus:
        if not self._is_ours(task.name):
            self._before_theirs()
            return self._theirs.get_status(task, tasks, get_log)
        status = DependencyStatus(get_log)
        if reason := self._reason(task.name):
            status.add_reason("uptodate_false", (reason, [], {}))
        return status

    def get_values(self, name: str) -> Any:
        return {} if self._is_ours(name) else self._theirs.get_values(name)

    def save_success(self, task: Task, result_hash: str | None = None) -> None:
        if not self._is_ours(task.name):
            self._after_theirs()
            self._theirs.save_success(task, result_hash)

    def remove_success(self, task: Task) -> None:
        if not self._is_ours(task.name):
            self._after_theirs()
            self._theirs.remove_success(task)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


def _task_names(database: Any) -> set[str] | None:
    """All at once, where that can be had. A query for each task takes a tenth of a run with nothing to do."""
    if not isinstance(database, SqliteDB):
        return None
    return {row["task_id"] for row in database._conn.execute("select task_id from doit")}
