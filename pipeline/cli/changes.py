"""Compare two indexes, in Markdown: what failed, is stale, changed, was added or was removed, and why.

An index is named by its file, or by the folder or URL that holds it.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from pipeline.artifact.index import new_index
from pipeline.cli.common.output import report
from pipeline.release.changes import Changes, compare_indexes
from pipeline.release.index_reader import find_index, read_index
from pipeline.report.terminal import warn
from pipeline.store.storage import shown
from pipeline.util.paths import INDEX
from pipeline.util.text import accuracy_text
from pipeline.util.units import size_text

EXAMPLE = """
zoomake changes s3://bucket/releases
zoomake changes monday/index.json tuesday/index.json
"""


# What starts emphasis, code, a link or a formula. An underscore inside a word, as in a step's name, does not.
_MARKUP = re.compile(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(|(?<=www)\.|:(?=//)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier index")
    parser.add_argument("new", metavar="NEW", nargs="?", default=INDEX, help=f"the later index (default: {INDEX})")
    parser.add_argument("--missing-ok", action="store_true", help="if there is no OLD yet, call every artifact added")


def run(arguments: argparse.Namespace) -> int:
    old = find_index(arguments.old) if arguments.missing_ok else read_index(arguments.old)
    if old is None:
        warn(f"there is no index at {shown(arguments.old)}, so every artifact counts as added")
    changes = compare_indexes(old or new_index(), read_index(arguments.new))
    report(arguments, asdict(changes), markdown(changes).splitlines())
    return 0


def markdown(changes: Changes) -> str:
    sections = {
        "failed": [f"{_item(row, 'in')} {_code(row['task'])}: {_escaped(row['reason'])}" for row in changes.failed],
        "stale": [_item(row, row["reason"] or "out of date") for row in changes.stale],
        "changed": ["\n".join(_change_lines(row)) for row in changes.changed],
        "added": list(map(_brief_item, changes.added)),
        "removed": list(map(_brief_item, changes.removed)),
    }
    counts = [f"{len(items)} {title}" for title, items in sections.items() if items] or ["No changes"]
    blocks = ["## Artifacts", f"{', '.join(counts)}; {changes.unchanged} unchanged."]
    for title, items in sections.items():
        blocks += [f"### {title.capitalize()}", "\n".join(items)] if items else []
    return "\n\n".join(blocks) + "\n"


def _brief_item(row: dict[str, Any]) -> str:
    accuracy = [accuracy_text(row["accuracy"])] if "accuracy" in row else []
    return _item(row, ", ".join([row["backend"], size_text(row["bytes"]), *accuracy]))


def _change_lines(row: dict[str, Any]) -> Iterator[str]:
    before, after = row["bytes"]
    size = f"size {size_text(before)} to {size_text(after)} ({after - before:+,} bytes)"
    yield _item(row, size if before != after else f"same size, {size_text(after)}")
    details = [*(f"why: {cause}" for cause in row["why"]), *row["differences"]]
    if row["operators"]:
        details.append("operators: " + ", ".join(f"{op} {old} to {new}" for op, (old, new) in row["operators"].items()))
    yield from (f"  - {_escaped(detail)}" for detail in details)


def _item(row: dict[str, Any], text: str) -> str:
    return f"- **{_escaped(row['artifact'])}**: {_escaped(text)}"


def _escaped(text: str) -> str:
    """Escape Markdown and join the lines. Names come from models and manifests, and must stay plain text."""
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return _MARKUP.sub(r"\\\g<0>", line).translate(_ENTITIES)


def _code(task: str) -> str:
    """A task's name as inline code, since GitHub would draw the ":m:" in it as an emoji."""
    return f"`{task}`" if re.fullmatch(r"[\w:.-]+", task) else _escaped(task)
