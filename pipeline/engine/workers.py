"""The worker processes that do the jobs: one for each job in progress, kept for the next."""

import os
import threading
from collections.abc import Callable

from pipeline import runtimes
from pipeline.errors import BuildError, from_os_error
from pipeline.util.paths import JOURNAL, LAST_RUN, MANIFEST_FILE
from pipeline.util.process import Arguments, Child, ChildDied, Result

_PRELOAD = ["pipeline.work.fetch", "pipeline.work.step"]
# Half of a worker's start, and neither onnx nor numpy, which a run with nothing to do must not import.
_LIGHT_PRELOAD = [
    "pipeline.work.messages",
    "pipeline.store.digest",
    "importlib.metadata",
    "google.protobuf.json_format",
]


class Stopped(Exception):
    """The build is ending, so the job was abandoned."""


class Workers:
    def __init__(self) -> None:
        self.one_at_a_time = False
        """Set by a caller that never has two jobs in progress, so that one worker does them all."""
        self._all: list[Child] = []
        self._idle: list[Child] = []
        self._warmed: set[Child] = set()
        self._closed = False
        self._lock = threading.Lock()

    @classmethod
    def for_this_zoo(cls) -> "Workers":
        """If there is likely to be work, a first worker imports its libraries while the plan is being made."""
        workers = cls()
        if not os.path.exists(JOURNAL):
            workers._idle.append(workers._take(_PRELOAD))
        elif _modified(MANIFEST_FILE) > _modified(LAST_RUN):
            workers._idle.append(workers._take(_LIGHT_PRELOAD))
        return workers

    def call(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments, runtime_soon: bool = False
    ) -> Result:
        """Run `function` in a worker. With `runtime_soon` that worker starts its runtime process meanwhile."""
        worker = self._take(_PRELOAD)
        try:
            if runtime_soon and worker not in self._warmed:
                self._warmed.add(worker)
                worker.call(runtimes.warm_up)
            return worker.call(function, *arguments)
        except ChildDied:
            if self._closed:
                raise Stopped from None
            raise
        finally:
            self._idle.append(worker)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._all:
            worker.kill()
        for worker in list(self._idle):
            worker.close()

    def _take(self, preload: list[str]) -> Child:
        with self._lock:
            if self._closed:
                raise Stopped
            if self._idle:
                return self._idle.pop()
            worker = Child(preload)
            self._all.append(worker)
            worker.start()
            return worker


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.exists(path) else 0


def as_build_error(failure: BuildError | OSError | ChildDied) -> BuildError:
    if isinstance(failure, ChildDied):
        return BuildError(
            f"the worker process died: it {failure}",
            fix="look for a step that crashes or exits, or for a lack of memory; the other jobs are unharmed",
        )
    return from_os_error(failure) if isinstance(failure, OSError) else failure
