"""What a build prints: a line for each job that did something, and a closing table of artifacts."""

import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TextIO

from pipeline.artifact.checks import Checks
from pipeline.artifact.description import read_artifact
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.outcome import Outcome
from pipeline.measure.timing import Timing
from pipeline.report.speed import latency_text, size_share, speed_remark, speedup_text
from pipeline.report.survey import Survey
from pipeline.report.terminal import Terminal, aligned, print_error
from pipeline.util.paths import INDEX
from pipeline.util.text import accuracy_text, counted
from pipeline.util.units import size_text

_WIDEST_NAME = 56
_WIDEST_REMARK = 100
_MOST_ROWS = 40
_COLUMNS = ("artifact", "size", "equivalence", "by", "backend")
_OPTIONAL_COLUMNS = ("accuracy", "of source", "latency", "speedup")


class BuildLog:
    def __init__(self, stream: TextIO, names: Collection[str] = ()) -> None:
        """`names` are those of the tasks that may be shown, and set the width of their column."""
        self._terminal = Terminal(stream)
        self._width = min(max(map(len, names), default=0), _WIDEST_NAME)

    def task(self, name: str, outcome: Outcome) -> None:
        reason = _brief(outcome.error.what) if outcome.error else outcome.reason
        self._terminal.row(f"{outcome.status:<8}", f"{name:<{self._width}}", f"{outcome.seconds:6.2f}s", reason)
        for warning in outcome.warnings:
            self._terminal.warning(f"{name}: {warning}")
        if outcome.error:
            print_error(outcome.error)

    def summary(
        self, outcomes: Sequence[tuple[AnyJob, Outcome]], survey: Survey, timing_of: Callable[[str], Timing | None]
    ) -> None:
        counts = Counter(outcome.status for _, outcome in outcomes)
        emits = [(job, outcome) for job, outcome in outcomes if isinstance(job, EmitJob)]
        if not outcomes:
            self._terminal.say("nothing to do: models.toml declares no model; `zoomake add` appends one")
            return
        if counts["fresh"] == len(outcomes) and not any(survey.stale.get(job.output) for job, _ in emits):
            number, noun = (len(emits), "artifact") if emits else (len(outcomes), "task")
            self._terminal.say(f"nothing to do: {counted(number, noun)} {'is' if number == 1 else 'are'} up to date")
            return
        if len(emits) > _MOST_ROWS:  # what went wrong comes first, then what is new
            emits.sort(key=lambda pair: ["failed", "blocked", "ran", "restored", "fresh"].index(pair[1].status))
        if emits:
            rows = [_row(job, outcome, survey, timing_of(job.output)) for job, outcome in emits[:_MOST_ROWS]]
            self._terminal.say("")
            columns = zip([*_COLUMNS, *_OPTIONAL_COLUMNS, ""], *rows, strict=True)
            filled = [each for each in columns if each[0] not in _OPTIONAL_COLUMNS or set(each[1:]) != {"-"}]
            for row in aligned(list(zip(*filled, strict=True))):
                self._terminal.row(*row)
        if len(emits) > _MOST_ROWS:
            self._terminal.say(f"and {len(emits) - _MOST_ROWS} more, listed in {INDEX}")
        self._terminal.say(
            ", ".join(f"{counts[s]} {s}" for s in ("ran", "restored", "fresh", "failed", "blocked") if counts[s])
        )


def _brief(text: str) -> str:
    """The start of what is told in full elsewhere."""
    return textwrap.shorten(text, _WIDEST_REMARK, placeholder=" ...")


def _row(job: AnyJob, outcome: Outcome, survey: Survey, timing: Timing | None) -> list[str]:
    if job.output not in survey.stale:
        return [job.output, *"--------", f"not built: {outcome.reason}" if outcome.status == "blocked" else "failed"]
    artifact = read_artifact(job.output)
    checks = Checks.read(job.output)
    equivalence, stale = checks.equivalence, survey.stale[job.output]
    notes = [] if checks.verified_by == "accuracy" else equivalence.get("notes", [])  # the score says more
    remarks = [equivalence["reason"]] if "reason" in equivalence else notes
    timing = timing or Timing()
    speed = [remark] if (remark := speed_remark(timing)) else []
    remarks = [*speed, *remarks] if timing.is_slower else [*remarks, *speed]
    return [
        job.output,
        size_text(artifact["bytes"] if artifact else 0),
        equivalence.get("verdict", "-"),
        checks.verified_by or "-",
        checks.backend.get("verdict", "-"),
        accuracy_text(checks.accuracy) if checks.accuracy else "-",
        size_share(timing),
        latency_text(timing),
        speedup_text(timing),
        f"stale: {stale}" if stale else _brief("; ".join(remarks)),
    ]
