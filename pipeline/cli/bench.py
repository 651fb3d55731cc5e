"""Measure artifacts on this machine: the time of one run, the speedup over the source, memory and size.

It measures what is in dist/, and builds nothing. A folder that `zoomake pull` wrote needs no zoo, and has no speedup.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from pipeline.artifact.description import ARTIFACT_FILE
from pipeline.cli.common.options import add_verify_option
from pipeline.cli.common.output import report, table
from pipeline.cli.common.parameters import VERIFY, from_arguments, verify_settings
from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.timings import Timings
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError, unknown
from pipeline.manifest.model import Verify
from pipeline.manifest.schema import MAX_THREADS
from pipeline.measure.timing import Effort, Timing, this_machine
from pipeline.report.index import refresh_index
from pipeline.report.speed import latency_text, size_share, speedup_text
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.units import size_text, time_text
from pipeline.work.shipped import require_artifact, time_folder

EXAMPLE = """
zoomake bench
zoomake bench detector:openvino --threads 1
zoomake bench models/detector --verify shapes.image=1,3,640,640
"""
_EFFORT = Effort(least_seconds=3, most_seconds=5, memory=True)

Measured = tuple[str, str, Timing]
"""With its model and its target."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts", nargs="*", metavar="MODEL[:TARGET]|FOLDER", help="what to measure (default: all of dist/)"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="default: the budget's, or the runtime's own choice")
    add_verify_option(parser)


def run(arguments: argparse.Namespace) -> int:
    threads = arguments.threads
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise BuildError(f"--threads is {threads}", fix=f"give a number from 1 to {MAX_THREADS}")
    folders = list(filter(_is_folder, dict.fromkeys(arguments.artifacts)))
    words = [word for word in arguments.artifacts if word not in folders]
    in_zoo = bool(words or not folders)
    if in_zoo and arguments.verify:
        raise BuildError("--verify is for a folder", fix=f"give the target its verify in {MANIFEST_FILE}")
    verify = verify_settings(from_arguments(arguments.verify, VERIFY))
    rows = list(_of_zoo(words, threads)) if in_zoo else []
    for folder in folders:
        artifact = require_artifact(folder)
        rows.append((artifact["model"], artifact["target"], time_folder(folder, verify, threads, _EFFORT)))
    records = [{"model": model, "target": target, **asdict(timing)} for model, target, timing in rows]
    report(arguments, {"machine": this_machine(), "artifacts": records}, _lines(rows))
    return 0


def _is_folder(word: str) -> bool:
    """A model's name has no slash, and there may be a folder of that name with its source."""
    if not os.path.exists(MANIFEST_FILE):
        return True
    return "/" in word or os.sep in word or os.path.isfile(os.path.join(word, ARTIFACT_FILE))


def _of_zoo(words: Sequence[str], threads: int | None) -> Iterator[Measured]:
    with open_zoo(writable=os.path.exists(MANIFEST_FILE)) as zoo:  # the lock keeps a build from running meanwhile
        freshness = Freshness(zoo)
        timings = Timings(freshness)
        for emit in _chosen(zoo, words):
            own = threads or emit.target.budget.threads
            if stale := freshness.state(emit).reason:
                timing = time_folder(emit.output, Verify(), own, _EFFORT)
                if timing.latency_ms:
                    timing = replace(timing, note=f"it is out of date, so its source was not timed: {stale}")
            else:
                timing = timings.measure(emit, own, _EFFORT)
                if own == emit.target.budget.threads:
                    timings.keep(emit.output, timing)
            yield emit.model.name, emit.target.name, timing
        refresh_index(freshness)


def _chosen(zoo: Zoo, words: Sequence[str]) -> list[EmitJob]:
    named: dict[str, list[EmitJob]] = {}
    for emit in zoo.artifacts.values():
        model, target = emit.model.name, emit.target
        for name in dict.fromkeys([model, f"{model}:{target.name}", f"{model}:{target.family or target.name}"]):
            named.setdefault(name, []).append(emit)
    built = [emit for emit in zoo.artifacts.values() if os.path.isfile(f"{emit.output}/{ARTIFACT_FILE}")]
    if not words and not built:
        raise BuildError("dist/ holds no artifact to measure", fix="run `doit` first")
    chosen = []
    for word in (word.strip().removeprefix("build:") for word in words):
        if word not in named:
            raise unknown("model or target", word, named)
        own = [emit for emit in named[word] if emit in built]
        if not own:
            raise BuildError(f'"{word}" is not built', fix=f"run `doit build:{word}` first")
        chosen += own
    return list(dict.fromkeys(chosen)) or built


def _lines(rows: Sequence[Measured]) -> Iterator[str]:
    head = ["artifact", "latency", "speedup", "memory", "size", "load", "runtime"]
    yield from table([head, *(_cells(*row) for row in rows)])
    yield ""
    for model, target, timing in rows:
        remarks = [f"fed {timing.inputs}" if timing.inputs else "", timing.note]
        yield f"{model}:{target}: {'; '.join(filter(None, remarks))}"
    yield f"measured on {this_machine()}"


def _cells(model: str, target: str, timing: Timing) -> list[str]:
    return [
        f"{model}:{target}",
        latency_text(timing),
        speedup_text(timing),
        "-" if timing.memory_bytes is None else size_text(timing.memory_bytes),
        size_text(timing.size_bytes) + (f", {size_share(timing)}" if timing.source_size_bytes else ""),
        "-" if timing.load_ms is None else time_text(timing.load_ms / 1000),
        (timing.runtime or "-") + (f", threads = {timing.threads}" if timing.runtime and timing.threads else ""),
    ]
