"""The one permission that a shipped file carries: whether it is a program."""

import os
import stat
from pathlib import Path


def is_executable(path: str | Path) -> bool:
    return bool(os.stat(path).st_mode & stat.S_IXUSR)


def make_executable(path: Path) -> None:
    """Whoever may read the file may then run it."""
    mode = path.stat().st_mode
    path.chmod(mode | (mode & 0o444) >> 2)
