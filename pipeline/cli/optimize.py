"""Find the steps that make a target fastest, or smallest, while its accuracy gate and its budget hold.

It tries the ways to narrow and simplify a model that the backend runs, and writes the best into models.toml. If none
beats the target by more than the noise, it changes nothing. It exits with 1 if nothing keeps the gate and the budget.
"""

import argparse
import sys
from typing import Any

from pipeline.cli.common.confirmation import INTERRUPTED, confirmation, is_confirmed
from pipeline.cli.common.output import report, section
from pipeline.engine.build import Build
from pipeline.engine.optimizing import Optimization, OptimizeRequest, PartResult, optimize
from pipeline.engine.zoo import open_zoo
from pipeline.manifest.editing import step_text
from pipeline.report.terminal import Terminal, warn
from pipeline.search.contest import Trial
from pipeline.store.cache import open_cache
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.units import parse_duration, size_text, time_text

EXAMPLE = """
zoomake optimize whisper-tiny:onnxruntime
zoomake optimize classifier:web --for size --time-limit 2m --dry-run
"""

_LONGEST_OUTCOME = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODEL:TARGET", help="a target with an accuracy gate")
    parser.add_argument("--for", dest="goal", choices=("speed", "size"), default="speed", help="(default: speed)")
    parser.add_argument(
        "--time-limit", default="10m", metavar="TIME", help="such as 90s or 2h; no trial starts later (default: 10m)"
    )
    parser.add_argument(
        "--fixed-shapes", action="store_true", help="let it fix the inputs at the shapes that all the samples have"
    )
    parser.add_argument("--dry-run", action="store_true", help=f"print the steps, and leave {MANIFEST_FILE} alone")


def run(arguments: argparse.Namespace) -> int:
    seconds = parse_duration(arguments.time_limit, "--time-limit")
    request = OptimizeRequest(arguments.target, arguments.goal, seconds, arguments.fixed_shapes, arguments.dry_run)
    with open_zoo(writable=True) as zoo:
        found = optimize(Build(zoo, open_cache(zoo.manifest.cache, warn)), request, Terminal(sys.stderr).say)
    warn(*found.warnings)
    lines = [line for part in found.parts for line in (*_table(part), "", *_conclusion(part, found))]
    lines += found.notes
    if any(part.contest.cut_short for part in found.parts):
        lines.append("the search was cut short; another goes on from what this one measured")
    outcome = "found" if found.is_new else "unchanged" if found.is_found else "nothing passes"
    document = {"target": found.target, "goal": found.goal, "outcome": outcome, "written": bool(found.written)}
    parts = list(map(_figures, found.parts))
    report(arguments, {**document, "notes": found.notes, "parts": parts}, [*lines, *found.written])
    return INTERRUPTED if any(part.contest.interrupted for part in found.parts) else 0 if found.is_found else 1


def _table(part: PartResult) -> list[str]:
    contest = part.contest
    head = ["steps", "time", "speedup", "size", contest.trials.accuracy.metric.rpartition(":")[2], "samples", ""]
    speeds = [trial.speed for trial in contest.tried if trial.speed]
    source_ms = min((speed.latency_ms * speed.speedup for speed in speeds if speed.speedup), default=0)
    rows = [
        [*_cells(trial, source_ms), "chosen" if trial is contest.winner else _short(trial.outcome)]
        for trial in contest.tried
    ]
    timed_on = [f"  timed on {speed.inputs}" for speed in speeds]
    return [*section(f"tried on {part.part}" if part.part else "tried", [head, *rows]), *timed_on[:1]]


def _cells(trial: Trial, source_ms: float) -> list[str]:
    """A time follows from the speedup, since the machine may have been busier for one trial than for another."""
    speed, mark = trial.speed, trial.mark
    latency_ms = speed and (source_ms / speed.speedup if speed.speedup else speed.latency_ms)
    return [
        trial.recipe.name,
        time_text(latency_ms / 1000) if latency_ms else "-",
        f"{speed.speedup:.2f}x" if speed and speed.speedup else "-",
        "-" if trial.size is None else size_text(trial.size),
        str(mark or "-"),
        str(mark.samples) if mark else "-",
    ]


def _short(outcome: str) -> str:
    return outcome if len(outcome) <= _LONGEST_OUTCOME else f"{outcome[: _LONGEST_OUTCOME - 3]}..."


def _conclusion(part: PartResult, found: Optimization) -> list[str]:
    contest, subject = part.contest, f'the part "{part.part}"' if part.part else "the target"
    if not contest.winner:
        failure = [f"a refusal was: {contest.error}"] if contest.error else []
        return ["nothing that was tried keeps the gate and the budget, so nothing was changed", *failure]
    if not part.is_new:
        better = "faster by more than the noise" if found.goal == "speed" else "smaller"
        return [f"nothing that passes is {better}, so {subject} stays as it is"]
    steps = f"steps: {', '.join(map(step_text, part.entries))}" if part.entries else "it is best not narrowed"
    replaced = [f"that takes the place of its {step.use}" for step in contest.present.steps]
    return [steps, *replaced, *confirmation(contest)]


def _figures(part: PartResult) -> dict[str, Any]:
    def described(trial: Trial) -> dict[str, Any]:
        speed, mark = trial.speed, trial.mark
        return {
            "name": trial.recipe.name,
            "latency_ms": speed and speed.latency_ms,
            "speedup": speed and speed.speedup,
            "size_bytes": trial.size,
            "score": mark and mark.score,
            "source": mark and mark.source,
            "samples": mark and mark.samples,
            "outcome": trial.outcome,
        }

    contest, held_out = part.contest, part.contest.held_out
    return {
        "part": part.part,
        "steps": part.entries,
        "best": contest.winner and described(contest.winner),
        "accuracy": part.accuracy,
        "held_out": held_out and {"samples": held_out.samples, "score": held_out.score, "source": held_out.source},
        "confirmed": is_confirmed(contest),
        "cut_short": contest.cut_short,
        "trials": list(map(described, contest.tried)),
    }
