"""`build/last-run.json`: what the last run did with each job, and why."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.store.digest import write_atomically
from pipeline.util.paths import LAST_RUN

FORMAT = 1

_text = json.encoder.encode_basestring_ascii
_WRITERS: dict[type, Callable[[Any], str]] = {str: _text, float: "{:.3f}".format}


class TaskRun(NamedTuple):
    name: str
    kind: str
    model: str
    status: str
    reason: str
    seconds: float


class LastRun(NamedTuple):
    tasks: Sequence[TaskRun]
    error: str = ""
    """What kept the run from starting."""

    def write(self) -> None:
        """A task is one line. They are written a field at a time, since json's indenting is slow on thousands."""
        line = "    {" + ", ".join(f'"{name}": %s' for name in TaskRun._fields) + "}"
        writers = [_WRITERS.get(kind, json.dumps) for kind in TaskRun.__annotations__.values()]
        columns = map(map, writers, zip(*self.tasks, strict=True))
        lines = ",\n".join(line % values for values in zip(*columns, strict=True))
        refusal = f'  "error": {_text(self.error)},\n' if self.error else ""
        text = f'{{\n  "format": {FORMAT},\n{refusal}  "tasks": [\n{lines}\n  ]\n}}\n'
        write_atomically(Path(LAST_RUN), text.encode())
