"""Reading `models.toml` into checked tables, and naming places in it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli

from pipeline.errors import BuildError
from pipeline.manifest import schema
from pipeline.manifest.conform import MAX_DEPTH, Mismatch, Schema, conform
from pipeline.store.text import read_text

FILE_NAME = "models.toml"
MAX_BYTES = 16 << 20

Keys = Sequence[str | int]

_NAMED_BY = {"models": "model", "targets": "target"}
# The parser's time grows with the square of a key's length.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", re.MULTILINE
)


def read_document(root: Path) -> dict[str, Any]:
    """The manifest in `root`, checked in all but its steps, sources and backends."""
    if not (root / FILE_NAME).is_file():
        raise BuildError(f"there is no {FILE_NAME} in this folder", fix="run `zoomake init` to make one")
    return parse_document(read_text(root / FILE_NAME, FILE_NAME, MAX_BYTES))


def parse_document(text: str) -> dict[str, Any]:
    try:
        if _LONG_KEY.search(text):
            raise RecursionError
        tables = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise _syntax_error(error) from None
    except (RecursionError, ValueError) as error:
        what = f"values are nested deeper than the limit of {MAX_DEPTH}"
        raise BuildError(
            what if isinstance(error, RecursionError) else str(error), where=FILE_NAME, fix="simplify the value"
        ) from None
    version = tables["zoo"].get("format") if isinstance(tables.get("zoo"), dict) else None
    if isinstance(version, int) and version > schema.FORMAT:
        raise BuildError(
            f"the manifest has format {version}, and this zoomake reads format {schema.FORMAT}",
            where=place(["zoo", "format"]),
            fix="upgrade zoomake",
        )
    document: dict[str, Any] = checked(tables, schema.MANIFEST, [])
    return document


def checked(value: Any, expected: Schema, keys: Keys) -> Any:
    """The conformed `value`, which stands at `keys` in the manifest."""
    try:
        return conform(value, expected)
    except Mismatch as mismatch:
        raise mismatch.error.at(place([*keys, *mismatch.keys])) from None


def place(keys: Keys) -> str:
    """A place in the user's words, such as: models.toml, model "m", target "t", step 2, names."""
    words, rest = [FILE_NAME], list(keys)
    for container, word in _NAMED_BY.items():
        if len(rest) > 1 and rest[0] == container:
            words.append(f'{word} "{rest[1]}"')
            rest = rest[2:]
    if len(rest) > 1 and rest[0] == "steps" and isinstance(rest[1], int):
        words.append(f"step {rest[1] + 1}")
        rest = rest[2:]
    if rest:
        words.append(
            "".join(f" (entry {key + 1})" if isinstance(key, int) else f".{key}" for key in rest[:8]).lstrip(". ")
        )
    return ", ".join(words)


def _syntax_error(error: tomli.TOMLDecodeError) -> BuildError:
    line = error.doc.split("\n")[error.lineno - 1]
    fix = "correct the TOML syntax there"
    if "\\" in line:
        fix = "write paths with forward slashes, or in 'single quotes'"
    elif re.search("[\u201c\u201d\u2018\u2019]", line):
        fix = 'replace the curly quotes with straight ones (")'
    elif re.search("[\u00a0\u200b\u2009\u202f]", line):
        fix = "replace the no-break or invisible space with a plain one"
    elif re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
        fix = "write true and false in lower case"
    return BuildError(
        f"{FILE_NAME} is not valid TOML: {error.msg}",
        where=f"{FILE_NAME}, line {error.lineno}, column {error.colno}",
        fix=fix,
    )
