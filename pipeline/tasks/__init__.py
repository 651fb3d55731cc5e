"""A zoo's doit tasks. A `dodo.py` needs only `from pipeline.tasks import *`."""

import os
from collections.abc import Iterator
from typing import Any

from doit.task import Task

from pipeline.engine.workers import Workers

__all__ = ["DOIT_CONFIG", "task_zoomake"]

# This database serves the user's own tasks; it is the only kind of doit's that survives a kill.
DOIT_CONFIG: dict[str, Any] = {"backend": "sqlite3", "dep_file": ".doit.db.sqlite3"}


def task_zoomake() -> Iterator[Task]:
    workers = Workers()
    if _is_work_likely():
        workers.start_one()
    from pipeline.tasks.hookup import attach  # only now, so that the worker imports its libraries meanwhile

    yield from attach(workers)


def _is_work_likely() -> bool:
    """A guess, which decides nothing but when the first worker starts."""
    try:
        return os.stat("models.toml").st_mtime_ns > os.stat("build/last-run.json").st_mtime_ns
    except OSError:
        return True
