"""What the subcommands print: lines for a person, or JSON for a program."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping, Sequence

from pipeline.report.terminal import Terminal, aligned
from pipeline.util.text import readable


def report(arguments: argparse.Namespace, document: Mapping[str, object], lines: Iterable[str]) -> None:
    if arguments.json:
        print_json({"format": 1, **document})
    else:
        print_lines(lines)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=readable))


def print_lines(lines: Iterable[str]) -> None:
    terminal = Terminal(sys.stdout)
    for line in lines:
        terminal.say(line)


def section(title: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """A titled table, or nothing if it has no rows."""
    return ["", title, *(f"  {line}" for line in table(rows))] if rows else []


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    return ["  ".join(cells).rstrip() for cells in aligned([[str(cell) for cell in row] for row in rows])]
