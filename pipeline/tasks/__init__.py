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
    last_run = _modified("build/last-run.json")
    if _modified("models.toml") > last_run:
        workers.start_one(on_a_guess=bool(last_run))
    from pipeline.tasks.hookup import attach  # only now, so that the worker imports its libraries meanwhile

    yield from attach(workers)


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.exists(path) else 0
