"""Compare two indexes, in Markdown: what failed, is stale, changed, was added or was removed, and why.

An index is named by its file, or by the folder or URL that holds it.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.cli.common.index_diff import causes, differing_files, effects, operator_counts
from pipeline.cli.common.index_reader import Entry, Index, accuracy_of, find_index, read_index
from pipeline.cli.common.output import add_json_option, report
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


@dataclass(frozen=True, slots=True)
class Changes:
    """What happened between two indexes. Each row is one artifact, named "model/target" under the key `artifact`."""

    failed: list[dict[str, Any]]
    stale: list[dict[str, Any]]
    changed: list[dict[str, Any]]
    added: list[dict[str, Any]]
    removed: list[dict[str, Any]]
    unchanged: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier index")
    parser.add_argument("new", metavar="NEW", nargs="?", default=INDEX, help=f"the later index (default: {INDEX})")
    parser.add_argument("--missing-ok", action="store_true", help="if there is no OLD yet, call every artifact added")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    old = find_index(arguments.old) if arguments.missing_ok else read_index(arguments.old)
    if old is None:
        warn(f"there is no index at {shown(arguments.old)}, so every artifact counts as added")
    changes = compare_indexes(old or Index(), read_index(arguments.new))
    report(arguments, asdict(changes), markdown(changes).splitlines())
    return 0


def compare_indexes(old: Index, new: Index) -> Changes:
    """A target that failed is not listed as removed: a build in a fresh checkout has no older artifact to keep."""
    both = [name for name in new.artifacts if name in old.artifacts]
    changed = list(filter(None, (_change(name, old.artifacts[name], new.artifacts[name]) for name in both)))
    stale = [{"artifact": name, "reason": e["stale_reason"]} for name, e in new.artifacts.items() if e["stale"]]
    return Changes(
        failed=[{"artifact": name, "task": row["task"], "reason": row["reason"]} for name, row in new.failures.items()],
        stale=stale,
        changed=changed,
        added=[_brief(name, entry) for name, entry in new.artifacts.items() if name not in old.artifacts],
        removed=[
            _brief(name, entry)
            for name, entry in old.artifacts.items()
            if name not in new.artifacts and name not in new.failures
        ],
        unchanged=len(set(both) - {row["artifact"] for row in changed + stale}),
    )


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


def _brief(name: str, entry: Entry) -> dict[str, Any]:
    row = {"artifact": name, "backend": entry["backend"], "bytes": entry["bytes"]}
    return row | ({"accuracy": accuracy} if (accuracy := accuracy_of(entry)) else {})


def _brief_item(row: dict[str, Any]) -> str:
    accuracy = [accuracy_text(row["accuracy"])] if "accuracy" in row else []
    return _item(row, ", ".join([row["backend"], size_text(row["bytes"]), *accuracy]))


def _change(name: str, old: Entry, new: Entry) -> dict[str, Any] | None:
    files, differences = differing_files(old, new), effects(old, new)
    if not files and not differences:
        return None
    return {
        "artifact": name,
        "files": files,
        "why": causes(old, new) if files else ["the files are the same, and their checks came out otherwise"],
        "differences": list(map(str, differences)),
        "operators": operator_counts(old, new),
        "bytes": [old["bytes"], new["bytes"]],
    } | ({"accuracy": accuracy} if any(accuracy := [accuracy_of(old), accuracy_of(new)]) else {})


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
