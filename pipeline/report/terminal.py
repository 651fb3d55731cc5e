"""What a build prints: a line for each job that did something, and a closing table of artifacts."""

import os
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TextIO

from pipeline.engine.outcome import Outcome
from pipeline.errors import BuildError
from pipeline.jobs.orders import ARTIFACT_FILE, CHECKS_FILE
from pipeline.plan import Job
from pipeline.report.index import INDEX, Survey
from pipeline.store.files import read_json
from pipeline.units import size_text

_WIDEST_NAME = 56
_WIDEST_REMARK = 100
_MOST_ROWS = 40
_COLOURS = {"ran": 32, "restored": 36, "failed": 31, "error": 31, "stale": 31, "warning": 33, "unverified": 33}


def aligned(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The cells, padded so that each column but the last has one width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[*(cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)), row[-1]] for row in rows]


class Terminal:
    def __init__(self, stream: TextIO, names: Collection[str] = ()) -> None:
        """`names` are those of the tasks that may be shown, and set the width of their column."""
        self._stream = stream
        self._width = min(max(map(len, names), default=0), _WIDEST_NAME)
        self._coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def task(self, name: str, outcome: Outcome) -> None:
        reason = _brief(outcome.error.what) if outcome.error else outcome.reason
        self._line(f"{outcome.status:<8}", f"{name:<{self._width}}", f"{outcome.seconds:6.2f}s", reason)
        for warning in outcome.warnings:
            self.warning(f"{name}: {warning}")
        if outcome.error:
            self.error(outcome.error)

    def say(self, line: str) -> None:
        self._write(_plain(line, keep=""))

    def warning(self, text: str) -> None:
        self._write(f"{self._paint('warning')}: {_plain(text)}")

    def error(self, error: BuildError) -> None:
        Terminal(sys.stderr)._write(f"{Terminal(sys.stderr)._paint('error')}: {_plain(str(error))}")

    def summary(self, outcomes: Sequence[tuple[Job, Outcome]], survey: Survey) -> None:
        counts = Counter(outcome.status for _, outcome in outcomes)
        emits = [(job, outcome) for job, outcome in outcomes if job.kind == "emit"]
        if not outcomes:
            self._write("nothing to do: models.toml declares no model; `zoomake add` appends one")
            return
        if counts["fresh"] == len(outcomes):
            number, noun = (len(emits), "artifact") if emits else (len(outcomes), "task")
            self._write(f"nothing to do: {number} {noun}{' is' if number == 1 else 's are'} up to date")
            return
        if len(emits) > _MOST_ROWS:  # what went wrong comes first, then what is new
            emits.sort(key=lambda pair: ["failed", "blocked", "ran", "restored", "fresh"].index(pair[1].status))
        if emits:
            rows = [_row(job, outcome, survey) for job, outcome in emits[:_MOST_ROWS]]
            self._write("")
            for row in aligned([["artifact", "size", "equivalence", "backend", ""], *rows]):
                self._line(*row)
        if len(emits) > _MOST_ROWS:
            self._write(f"and {len(emits) - _MOST_ROWS} more, listed in {INDEX}")
        self._write(
            ", ".join(f"{counts[s]} {s}" for s in ("ran", "restored", "fresh", "failed", "blocked") if counts[s])
        )

    def _line(self, *cells: str) -> None:
        self._write("  ".join(self._paint(_plain(cell)) for cell in cells).rstrip())

    def _paint(self, cell: str) -> str:
        colour = _COLOURS.get(cell.strip().partition(":")[0]) if self._coloured else None
        return f"\x1b[{colour}m{cell}\x1b[0m" if colour else cell

    def _write(self, line: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        self._stream.flush()


def _plain(text: str, keep: str = "\n\t") -> str:
    """Names come from models, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def _brief(text: str) -> str:
    """The start of what is told in full elsewhere."""
    return textwrap.shorten(text, _WIDEST_REMARK, placeholder=" ...")


def _row(job: Job, outcome: Outcome, survey: Survey) -> list[str]:
    if job.output not in survey.stale:
        return [job.output, "-", "-", "-", f"not built: {outcome.reason}" if outcome.status == "blocked" else "failed"]
    size = read_json(Path(job.output, ARTIFACT_FILE)).get("bytes", 0)
    checks = read_json(Path(job.output, CHECKS_FILE))
    equivalence, stale = checks.get("equivalence", {}), survey.stale[job.output]
    remarks = [equivalence["reason"]] if "reason" in equivalence else equivalence.get("notes", [])
    return [
        job.output,
        size_text(size),
        equivalence.get("verdict", "-"),
        checks.get("backend", {}).get("verdict", "-"),
        f"stale: {stale}" if stale else _brief("; ".join(remarks)),
    ]
