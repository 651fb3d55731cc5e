"""The operator tables in `operators/`. Each lists what a backend has, under a header that gives its source."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files


@dataclass(frozen=True, slots=True)
class Entry:
    since: int
    """The backend's first major version with this operator."""
    types: tuple[str, ...]
    requires: tuple[str, ...]
    """Limits, in the notation of `limits.py`, past which the backend is known to refuse."""
    advises: tuple[str, ...]
    """Limits that are documented, but were never seen to be enforced."""


@dataclass(frozen=True, slots=True)
class Table:
    source: str
    version: str
    operators: Mapping[str, Entry]

    @property
    def citation(self) -> str:
        return f"the operator table is that of {self.version}, from {self.source}"


@cache
def table(name: str) -> Table:
    lines = files(__package__).joinpath("operators", f"{name}.tsv").read_text("utf-8").splitlines()
    header = dict(line[2:].partition(": ")[::2] for line in lines if line.startswith("#"))
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t", restval="")
    operators = {
        row["operator"]: Entry(
            int(row.get("since", 0)),
            tuple(row.get("types", "").split()),
            _limits(row.get("requires", "")),
            _limits(row.get("advises", "")),
        )
        for row in rows
    }
    return Table(header["source"], header["version"], operators)


def _limits(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, cell.split("; ")))
