"""Printing lines that hold other people's text, in colour where that is wanted."""

import os
import sys
from collections.abc import Sequence
from typing import TextIO

from pipeline.errors import BuildError, from_os_error

_COLOURS = {"ran": 32, "restored": 36, "failed": 31, "error": 31, "stale": 31, "warning": 33, "unverified": 33}


def aligned(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The cells, padded so that each column but the last has one width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[*(cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)), row[-1]] for row in rows]


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def say(self, line: str) -> None:
        self._write(_plain(line, keep=""))

    def warning(self, text: str) -> None:
        self._write(f"{self._paint('warning')}: {_plain(text)}")

    def error(self, error: BuildError) -> None:
        self._write(f"{self._paint('error')}: {_plain(str(error))}")

    def row(self, *cells: str) -> None:
        self._write("  ".join(self._paint(_plain(cell)) for cell in cells).rstrip())

    def _paint(self, cell: str) -> str:
        colour = _COLOURS.get(cell.strip().partition(":")[0]) if self._coloured else None
        return f"\x1b[{colour}m{cell}\x1b[0m" if colour else cell

    def _write(self, line: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        self._stream.flush()


def warn(*warnings: str) -> None:
    for warning in warnings:
        Terminal(sys.stderr).warning(warning)


def print_error(error: BuildError | OSError) -> None:
    Terminal(sys.stderr).error(from_os_error(error) if isinstance(error, OSError) else error)


def _plain(text: str, keep: str = "\n\t") -> str:
    """Names come from models, and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
