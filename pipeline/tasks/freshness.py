"""Answering doit's questions about zoomake's tasks from our own records.

doit's database calls wrong bytes up to date in several ordinary situations, and is written only when a run ends. It
still serves the user's own tasks.
"""

from collections.abc import Callable
from typing import Any

from doit.dependency import DependencyStatus, SqliteDB
from doit.task import Task


class Freshness:
    """Stands in for doit's `Dependency`."""

    def __init__(
        self,
        theirs: Any,
        is_ours: Callable[[str], bool],
        reason: Callable[[str], str],
        before_theirs: Callable[[], None],
    ) -> None:
        """`reason` says why one of our tasks must run. `before_theirs` is called before any other task is judged."""
        self._theirs = theirs
        self._is_ours = is_ours
        self._reason = reason
        self._before_theirs = before_theirs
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
            self._theirs.save_success(task, result_hash)

    def remove_success(self, task: Task) -> None:
        if not self._is_ours(task.name):
            self._theirs.remove_success(task)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


def _task_names(database: Any) -> set[str] | None:
    """All at once, where that can be had. A query for each task takes a tenth of a run with nothing to do."""
    if not isinstance(database, SqliteDB):
        return None
    return {row["task_id"] for row in database._conn.execute("select task_id from doit")}
