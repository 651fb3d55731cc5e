"""Timing whole processes in turns, so that a machine that slows down slows all of them."""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_POLL_SECONDS = 0.025
_SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "OLIVE_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "DVC_NO_ANALYTICS": "1",
    "CI": "1",  # Olive reports unless it sees this too
}


@dataclass
class Contestant:
    name: str
    folder: Path
    command: Sequence[str | Path]
    prepare: Callable[[], object] = lambda: None
    """Called before each run, and not timed."""
    inspect: Callable[[], object] = lambda: None
    """Called after each run. It raises if the job was not done."""
    seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)

    @property
    def time(self) -> float:
        return statistics.median(self.seconds)

    @property
    def memory(self) -> float:
        return statistics.median(self.peak_bytes)


def race(contestants: Sequence[Contestant], rounds: int, *, warm_up: bool = True) -> None:
    """The warm-up round fills the page cache and compiles bytecode, and does not count."""
    for number in range(-warm_up, rounds):
        for contestant in contestants:
            contestant.prepare()
            os.sync()  # nobody pays for what the one before left unwritten
            seconds, peak = run(contestant.command, contestant.folder)
            contestant.inspect()
            print(f"  {contestant.name}: {seconds:.2f} s, {peak / 1e6:.0f} MB", file=sys.stderr)
            if number >= 0:
                contestant.seconds.append(seconds)
                contestant.peak_bytes.append(peak)


def run(command: Sequence[str | Path], folder: Path, *, may_fail: bool = False) -> tuple[float, int]:
    """The wall time, and the most that the peaks of the processes alive at one moment added up to."""
    log, done, sums = folder / "bench.log", threading.Event(), [0]

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            sums.append(sum(_peaks(process.pid)))

    with open(log, "wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=_environment(), stdout=output, stderr=output)
        threading.Thread(target=watch, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    done.set()
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode and not may_fail:
        sys.exit(f"error: {' '.join(map(str, command))} failed in {folder}:\n{log.read_text()[-2000:]}")
    # The largest single process may have ended between two looks. The kernel knows it, but starts counting at our size.
    largest = usage.ru_maxrss * 1024
    return seconds, max(*sums, largest if largest > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 else 0)


def remover(folder: Path, *patterns: str) -> Callable[[], None]:
    def remove() -> None:
        for path in [path for pattern in patterns for path in folder.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return remove


def bytes_below(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ZOOMAKE_", "PYTHONDONT"))}
    tools = {name: value for name, value in os.environ.items() if name == "ZOOMAKE_TOOLS"}
    return kept | tools | _SWITCHES


def _peaks(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError, IndexError):  # it ended meanwhile
        yield int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in Path(f"/proc/{pid}/task/{thread}/children").read_text().split():
                yield from _peaks(int(child))
