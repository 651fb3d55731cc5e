"""`build/last-run.json`: what the last run did with each job, and why."""

import json
from collections.abc import Iterable
from pathlib import Path

from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.outcome import Outcome
from pipeline.store.digest import write_atomically
from pipeline.util.paths import LAST_RUN

FORMAT = 1

_TEXT = json.encoder.encode_basestring_ascii


def write_last_run(outcomes: Iterable[tuple[AnyJob, Outcome]], error: str = "") -> None:
    """`error` is what kept the run from starting. A task is one line: json's indenting is slow on thousands."""
    rows = ",\n".join(
        f'    {{"name": {_TEXT(job.name)}, "kind": "{job.kind}", "model": {_TEXT(job.model.name)}, '
        f'"status": "{outcome.status}", "reason": {_TEXT(outcome.reason)}, "seconds": {outcome.seconds:.3f}}}'
        for job, outcome in outcomes
    )
    refusal = f'  "error": {_TEXT(error)},\n' if error else ""
    write_atomically(Path(LAST_RUN), f'{{\n  "format": {FORMAT},\n{refusal}  "tasks": [\n{rows}\n  ]\n}}\n'.encode())
