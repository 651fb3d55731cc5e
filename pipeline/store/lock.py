"""One build at a time in a folder."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.errors import BuildError

_HELD = "ZOOMAKE_HELD_LOCK"


@contextlib.contextmanager
def build_lock(folder: Path) -> Iterator[None]:
    """Hold the lock in `folder`, waiting if need be. The system frees it when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, holder = FileLock(folder.resolve() / "lock", thread_local=False), folder / "lock-holder"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if os.environ.get(_HELD) == lock.lock_file:
            raise BuildError(
                "this command was started by the build that holds the folder's lock, and would wait for ever",
                fix="run it after that build",
            ) from None
        print(f"waiting for the lock on this zoo, held by {_read(holder)}", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        with contextlib.suppress(OSError):  # a full disk is reported by the job that needs the space
            command = " ".join([os.path.basename(sys.argv[0]), *sys.argv[1:]])
            holder.write_text(f"process {os.getpid()} ({command})", encoding="utf-8", errors="replace")
        os.environ[_HELD] = lock.lock_file
        yield
    finally:
        os.environ.pop(_HELD, None)
        lock.release()


def _read(holder: Path) -> str:
    with contextlib.suppress(OSError):
        if text := holder.read_text(encoding="utf-8", errors="replace"):
            return text
    return "another process"
