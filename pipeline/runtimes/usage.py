"""What a process uses of the machine."""

import sys
import time
from contextlib import suppress
from pathlib import Path

_NAP_SECONDS = 0.001
_LONGEST_WAIT_SECONDS = 0.25
_TICK_SECONDS = 0.012
"""The system may count another thread's time only at each tick of its scheduler."""


def resident_bytes(pid: int | None = None, *, peak: bool = False) -> int | None:
    """The memory of this process or of another: now, or the most since it started. None if the system does not say."""
    with suppress(OSError, IndexError):
        status = Path(f"/proc/{pid or 'self'}/status").read_bytes()
        return int(status.split(b"VmHWM:" if peak else b"VmRSS:")[1].split()[0]) * 1024
    if sys.platform == "darwin" and pid is None:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in a new process, the present size is the peak
    return None


def wait_until_idle(*, is_brief: bool) -> None:
    """A runtime's threads spin for a while after a run, on the cores that the next model needs."""
    nap = _NAP_SECONDS if is_brief else _TICK_SECONDS
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 4:
            return
