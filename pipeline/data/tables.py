"""Files of text as rows, read one at a time: plain lines, CSV, TSV and JSON Lines."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BuildError, no_file
from pipeline.util.text import some_quoted

_DELIMITERS = ",;\t|"
_NO_TEXT = re.compile("[\0\udc80-\udcff]")
_EXCEL_HINT = re.compile("sep=.?")
_LONGEST_LINE = 1 << 24


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, str]
    """By `column_key`."""


def column_key(name: str) -> str:
    return name.strip().casefold()


def read_rows(path: str, column: Collection[str]) -> Iterator[Row]:
    """The rows that are not blank. `column` has the names, one of which must head a column. A line is such a cell."""
    keys, suffix = [column_key(name) for name in column], Path(path).suffix.lower()
    if suffix in (".csv", ".tsv") or (suffix == ".txt" and _has_header(path, keys)):
        return _table_rows(path, keys)
    if suffix in (".jsonl", ".ndjson"):
        return _json_rows(path, keys)
    if suffix == ".txt":
        return (Row(at, {keys[0]: line.rstrip()}) for at, line in enumerate(lines_of(path), 1) if line.strip())
    raise BuildError(f"{path} is no kind of text that zoomake reads", fix="give a .txt, .csv, .tsv or .jsonl file")


def lines_of(path: str) -> Iterator[str]:
    if not Path(path).is_file():
        raise no_file(path, "name a file of text, relative to the manifest")
    with open(path, "rb") as start:
        encoding = json.detect_encoding(start.read(4))
    # A byte that cannot be decoded becomes a surrogate, so that its line can be named.
    with open(path, encoding=encoding, errors="surrogateescape") as file:
        for number in itertools.count(1):
            try:
                line = file.readline(_LONGEST_LINE)
            except UnicodeError:
                line = "\0"
            where = f"{path}, line {number}"
            if len(line) == _LONGEST_LINE:
                raise BuildError(f"a line has over {_LONGEST_LINE:,} characters", where=where, fix="split it")
            if _NO_TEXT.search(line):
                raise BuildError(f"{path} is neither UTF-8 nor UTF-16 text", where=where, fix="save it as UTF-8")
            if not line:
                return
            yield line.lstrip("\ufeff")  # files that were joined have a mark each


def _has_header(path: str, keys: list[str]) -> bool:
    """A spreadsheet saves a table with tabs as .txt. Other delimiters occur in prose too, but followed by a space."""
    first = next((line.strip() for line in lines_of(path) if line.strip()), "")
    cells = re.split(f"[{_DELIMITERS}](?! )", first)
    return len(cells) > 1 and any(column_key(cell.strip('"')) in keys for cell in cells)


def _table_rows(path: str, keys: list[str]) -> Iterator[Row]:
    lines = lines_of(path)
    blank = 0
    for first in lines:
        if first.strip(f"{_DELIMITERS} \n") and not _EXCEL_HINT.fullmatch(first.strip()):
            break
        blank += 1
    else:
        return
    csv.field_size_limit(_LONGEST_LINE)
    delimiters = ("\t" if path.lower().endswith(".tsv") else "") + _DELIMITERS
    headers = {
        each: [*map(column_key, next(csv.reader([first], delimiter=each, skipinitialspace=True)))]
        for each in delimiters
    }
    delimiter = next((each for each, header in headers.items() if not set(keys).isdisjoint(header)), None)
    if delimiter is None:
        raise _no_column(path, blank + 1, keys, max(headers.values(), key=len), "let the first line name the columns")
    header = headers[delimiter]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BuildError(f'two columns are named "{twice[0]}"', where=f"{path}, line {blank + 1}", fix="rename one")
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    end = blank
    try:
        for cells in reader:
            line, end = end + 1, blank + reader.line_num
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise BuildError(
                    f"the row has {len(cells)} cells, and the header {len(header)}",
                    where=f"{path}, line {line}",
                    fix=f"put a text with {delimiter!r} in it between double quotes",
                )
            if any(cells) and [*map(column_key, cells)] != header:
                yield Row(line, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")))
    except csv.Error as error:
        raise BuildError(
            f"the row cannot be read: {error}",
            where=f"{path}, line {end + 1}",
            fix="put a text with double quotes in it between double quotes, and write its own twice",
        ) from None


def _json_rows(path: str, keys: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            values = {column_key(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise BuildError(
                "the line is no JSON object",
                details=[error.msg] if isinstance(error, json.JSONDecodeError) else [],
                where=f"{path}, line {number}",
                fix=f'write one object on each line, such as {{"{keys[0]}": "..."}}',
            ) from None
        if values.keys().isdisjoint(keys):
            raise _no_column(path, number, keys, list(values), "give every line that key")
        if nested := [key for key in keys if isinstance(values.get(key), list | dict)]:
            raise BuildError(f'"{nested[0]}" is no text', where=f"{path}, line {number}", fix="make it a string")
        yield Row(number, {key: _cell(value) for key, value in values.items()})


def _cell(value: object) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return "" if value is None else str(value).encode(errors="replace").decode().strip()


def _no_column(path: str, line: int, keys: list[str], found: list[str], fix: str) -> BuildError:
    return BuildError(
        f'{path} has no column "{keys[0]}", only {some_quoted(name[:40] for name in found) or "none"}',
        where=f"{path}, line {line}",
        fix=fix + ('; or name the column in the data set, with column = "..."' if len(keys) == 1 else ""),
    )
