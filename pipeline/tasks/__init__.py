"""A zoo's doit tasks. A `dodo.py` needs only `from pipeline.tasks import *`."""

from collections.abc import Iterator
from typing import Any

from doit.task import Task

from pipeline.engine.workers import Workers
from pipeline.tasks.database import DATABASE, open_database
from pipeline.tasks.doit_internals import allow_repeated_tasks, open_databases_with

__all__ = ["DOIT_CONFIG", "task_zoomake"]

# This database serves the user's own tasks; it is the only kind of doit's that survives a kill.
DOIT_CONFIG: dict[str, Any] = {"backend": "sqlite3", "dep_file": DATABASE}
open_databases_with(open_database)
allow_repeated_tasks()


def task_zoomake() -> Iterator[Task]:
    workers = Workers.for_this_zoo()
    from pipeline.tasks.loader import load_tasks  # only now, so that a worker imports its libraries meanwhile

    yield from load_tasks(workers)
