"""What was measured of an artifact on one machine. The main process imports this, so it needs no NumPy."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.util.settings import is_on

UNTIMED = "ZOOMAKE_UNTIMED"


@dataclass(frozen=True, slots=True)
class Timing:
    """A figure is None where it was not measured, and `note` then says why. One run is one of each part."""

    runtime: str | None = None
    threads: int | None = None
    """None for the runtime's own choice."""
    latency_ms: float | None = None
    source_latency_ms: float | None = None
    speedup: float | None = None
    memory_bytes: int | None = None
    size_bytes: int = 0
    source_size_bytes: int | None = None
    load_ms: float | None = None
    first_token_ms: float | None = None
    next_token_ms: float | None = None
    """These two are a decoder's. Its `latency_ms` counts a later token."""
    latency_noise: float = 0.0
    speedup_noise: float = 0.0
    """The share by which each of the two figures may be off."""
    inputs: str = ""
    note: str = ""

    @property
    def is_slower(self) -> bool:
        """Than its source, and by more than the noise."""
        return self.speedup is not None and self.speedup * (1 + self.speedup_noise) < 1


@dataclass(frozen=True, slots=True)
class Effort:
    least_seconds: float = 0.0
    most_seconds: float = 2.0
    """Between the two, the timing ends as soon as its figures are steady."""
    memory: bool = False
    """Whether to measure the peak, for which the runtime's process must start anew."""
    by_cpu: bool = False
    """Whether to count the processor's time and not the clock's. That is the same only on one thread."""
    later_tokens: int = 0
    """If not 0, a decoder's run is its first token and so many more, in place of one later token."""


def builds_are_timed() -> bool:
    return not is_on(UNTIMED)


@cache
def this_machine() -> str:
    """What decides a timing. The host's name does not, since each container has its own."""
    import platform  # a run with nothing to do seldom comes here

    processor = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open("rb") as file:
        if named := re.search(rb"(?:model name|CPU part)\s*: (.*)", file.read(1024)):
            processor += f" {named[1].decode(errors='replace')}"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{processor}, {cores} cores"
