"""doit's database, which serves only the user's own tasks, and so must never end a command in a traceback."""

import os
import sqlite3
from collections.abc import Callable

from pipeline.errors import BuildError
from pipeline.report.terminal import print_error

DATABASE = ".doit.db.sqlite3"
REFUSED = 3
"""doit's exit status for an error outside any task."""


def open_database(connect: Callable[[str], sqlite3.Connection], path: str) -> sqlite3.Connection:
    """Where none can be made, as in a read-only zoo, one in memory does: a job that must write says what is wrong."""
    try:
        return connect(path)
    except sqlite3.Error as failure:
        if not os.path.exists(path) or not os.path.getsize(path):
            return connect(":memory:")
        print_error(database_error(failure, path))
        raise SystemExit(REFUSED) from None


def database_error(failure: sqlite3.Error, path: str = DATABASE) -> BuildError:
    if isinstance(failure, sqlite3.OperationalError):
        return BuildError(
            f"doit cannot use its database {path}: {failure}",
            fix="check the free space and the permissions of the zoo's folder, and that no other doit is running",
        )
    return BuildError(
        f"doit's database {path} is damaged: {failure}",
        fix="delete it; no model is built again, as it holds only `doit ignore` and the state of your own tasks",
    )
