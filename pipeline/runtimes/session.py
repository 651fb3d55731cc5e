"""A model that is loaded once in its runtime's child process, run often and closed.

A `Model` is the runtime's side, and exists only in the child. A `Session` is the parent's handle on it. Work that must
not cross the pipe for each run, such as reducing activations to statistics, is a function for `Session.call`.
"""

import ctypes
import os
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, Generic, Self, TypeVar

from pipeline import runtimes
from pipeline.api import Tensors
from pipeline.runtimes import usage
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import Arguments, ChildDied, ChildTimedOut, Result

Feed = Mapping[str, Any]

_TURN_SECONDS, _TURN_RUNS = 0.15, 16
_BRIEF_SECONDS = 0.0002
"""A run this short starts no other thread."""


class Model(ABC):
    """Its constructor loads it. That and `run` raise `Refused`."""

    name: str
    """The runtime and its version."""
    load_seconds = 0.0
    idle_bytes: int | None = None
    """The process's memory before it was loaded."""

    @abstractmethod
    def run(self, feed: Feed) -> Tensors:
        """The outputs by name, in memory that the next run leaves alone."""

    def timer(self, feed: Feed) -> Callable[[], float]:
        """A function that runs it once and gives the seconds, without what only zoomake does around a run."""

        def run() -> float:
            started = time.perf_counter()
            self.run(feed)
            return time.perf_counter() - started

        return run

    def peak_memory(self) -> tuple[int, int | None]:
        """The process that runs it, and the most by which that has grown since it began to load."""
        peak = usage.resident_bytes(peak=True)
        return os.getpid(), None if peak is None or self.idle_bytes is None else peak - self.idle_bytes

    def close(self) -> None:  # noqa: B027
        """Release what the garbage collector would not."""


Loaded = TypeVar("Loaded", bound=Model, covariant=True)


class Session(Generic[Loaded]):
    """A context manager. Several may be open, in one runtime or in many. A crash or a hang is raised as `ChildDied`.

    If the child dies, its sessions load their models again when they are next used, so the files must stay until then.
    """

    name: str
    """The runtime and its version, once it is open."""

    def __init__(self, load: Callable[[], Loaded], runtime: str = runtimes.ONNXRUNTIME, *, keep_as: str = "") -> None:
        """`load` is pickled, and called in the child of `runtime`.

        With `keep_as` the model outlives the session, until that child loads another. Meanwhile a session with the
        same `keep_as` takes it over.
        """
        self._load, self._runtime = load, runtime
        self._key = keep_as or uuid.uuid4().hex
        self._is_kept = bool(keep_as)
        self._has_restarted = False
        self._last_call: Callable[[], object]

    def __enter__(self) -> Self:
        self.name = self.call(getattr, "name")
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not runtimes.child(self._runtime).is_running:
            return
        try:
            self._request(partial(_release, self._key, self._is_kept), after=self._last_call)
        except (ChildDied, Refused):
            if failure is None:  # damaged memory often shows only when it is freed
                raise

    def run(self, feed: Feed) -> Tensors:
        return self.run_all([feed])[0]

    def run_all(self, feeds: Sequence[Feed]) -> list[Tensors]:
        """In one call, and so within one time limit."""
        return self.call(_run_all, feeds)

    def warm_up(self, feeds: Sequence[Feed]) -> None:
        """Run the feeds, and leave their results in the child."""
        self.call(_turn, feeds, 1, False)

    def time(self, feeds: Sequence[Feed], *, by_cpu: bool = False) -> float:
        """The seconds that the feeds take together: the median of a short turn of runs.

        `by_cpu` counts the processor's time where it can, which for one thread leaves out other programs' turns.
        """
        return self.call(_turn, feeds, _TURN_RUNS, by_cpu)

    def load_seconds(self) -> float:
        return float(self.call(attrgetter("load_seconds")))

    def peak_memory(self) -> tuple[int, int | None]:
        """As `Model.peak_memory`. It is the model's own only after `runtimes.restart`."""
        process, peak = self.call(methodcaller("peak_memory"))
        return process, peak

    def call(self, function: Callable[[Loaded, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Run `function(model, *arguments)` in the child."""
        request = partial(_apply, self._key, self._load, function, arguments)
        self._last_call = request
        result: Result = self._request(request)
        return result

    def _request(self, request: Callable[[], Result], after: Callable[[], object] | None = None) -> Result:
        """An earlier model may have caused a crash, so the first is tried again in a new child, following `after`."""
        may_restart = runtimes.child(self._runtime).is_running and not self._has_restarted
        try:
            return runtimes.call_once(self._runtime, request)
        except ChildDied as ending:
            if not may_restart or isinstance(ending, ChildTimedOut):
                raise
        self._has_restarted = True
        if after:
            runtimes.call_once(self._runtime, after)
        return runtimes.call_once(self._runtime, request)


def run_each(run: Callable[[Feed], Tensors], feeds: Iterable[Feed]) -> list[Tensors]:
    """A refusal then tells which feed it was."""
    results: list[Tensors] = []
    try:
        for feed in feeds:
            results.append(run(feed))
    except Refused as refusal:
        refusal.sample = len(results)
        raise
    return results


# The rest runs in the child.

_open: dict[str, Model] = {}
_kept: dict[str, Model] = {}


def _run_all(model: Model, feeds: Sequence[Feed]) -> list[Tensors]:
    return run_each(model.run, feeds)


def _turn(model: Model, feeds: Sequence[Feed], most_runs: int, by_cpu: bool) -> float:
    import statistics  # slow to import, and most sessions time nothing

    timers, times = [model.timer(feed) for feed in feeds], list[float]()
    if by_cpu and os.name == "posix" and model.peak_memory()[0] == os.getpid():  # Windows counts in steps of 16 ms
        timers = [partial(_cpu_seconds, timer) for timer in timers]
    while len(times) < most_runs and sum(times) < _TURN_SECONDS:
        times.append(sum(timer() for timer in timers))
    usage.wait_until_idle(is_brief=min(times) < _BRIEF_SECONDS)
    warm = times[1:] or times  # the first run finds the processor's caches filled by another model
    return max(statistics.median(warm), time.get_clock_info("perf_counter").resolution)


def _cpu_seconds(timer: Callable[[], float]) -> float:
    started = time.process_time()
    seconds = timer()
    return min(seconds, time.process_time() - started)


def _apply(key: str, load: Callable[[], Model], function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if key in _kept:
        _open[key] = _kept.pop(key)
    elif key not in _open:
        while _kept:
            _kept.popitem()[1].close()
        _return_freed_memory()
        idle, started = usage.resident_bytes(), time.perf_counter()
        model = _open[key] = load()
        model.idle_bytes, model.load_seconds = idle, time.perf_counter() - started
    return function(_open[key], *arguments)


def _return_freed_memory() -> None:
    """glibc keeps what the last model freed, which would add to the next one's peak."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library and hasattr(library, "malloc_trim"):
        library.malloc_trim(0)


def _release(key: str, keep: bool) -> None:
    if key in _open and keep:
        _kept[key] = _open.pop(key)
    elif key in _open:
        _open.pop(key).close()
