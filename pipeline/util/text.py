"""How messages and reports write lists, counts, shapes, nodes and changes."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any


def quoted(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f'"{name}"' for name in names)


def abridged(lines: Sequence[str], most: int = 20) -> list[str]:
    """The first lines, and then one that counts the rest."""
    return [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else list(lines)


def shortened(names: Sequence[str], most: int = 4) -> str:
    """The first names on one line, such as "a, b and 3 more"."""
    shown = abridged(names, most)
    return " ".join([", ".join(shown[:most]), *shown[most:]])


def some_quoted(names: Iterable[str]) -> str:
    return shortened([quoted([name]) for name in names], 5)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def tally(kinds: Iterable[str]) -> str:
    """Counts by kind, such as "3 Conv, 1 Relu"."""
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())


def score_text(score: float) -> str:
    """With four decimals, or with more where the distance from a perfect score would not show."""
    gap = 1 - score
    return f"{score:.{min(1 - math.floor(math.log10(gap)), 9) if 1e-9 < gap < 1e-3 else 4}f}"


def accuracy_text(record: Mapping[str, Any]) -> str:
    """The record `accuracy` of checks.json in a few words, such as: top1 0.9933 (source 0.9950)."""
    source = record["source"]
    is_agreement = source is None or (source in (0, 1) and not record.get("labelled"))
    return f"{record['metric']} {score_text(record['artifact'])}" + (
        "" if is_agreement else f" (source {score_text(source)})"
    )


def shape_text(shape: Iterable[object] | None) -> str:
    """A shape such as "[batch, 3, ?]". Empty for an unknown rank."""
    return "" if shape is None else f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def readable(value: object) -> str:
    """A value as text. Protobuf gives bytes for a string that is not UTF-8, and those are escaped."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def node_handle(name: str, outputs: Iterable[str]) -> str:
    """What a user calls a node: its name, or else its first output."""
    return name or next(filter(None, outputs), "")


def node_label(operator: str, name: str, outputs: Iterable[str]) -> str:
    """How messages name a node."""
    handle = node_handle(name, outputs)
    return f'{operator} "{name}"' if handle == name else f'{operator} writing "{handle}"'


def change_text(subject: str, old: str | None, new: str | None) -> str:
    """A sentence on how `subject` changed. None means that it is absent, and an empty value is left unsaid."""
    if old is None or new is None:
        value = old or new
        return f"{subject} was {'added' if old is None else 'removed'}" + (f": {value}" if value else "")
    return f"{subject} changed" + (f" from {old} to {new}" if old or new else "")


def changed_order(old: Collection[str], new: Collection[str]) -> tuple[str, str] | None:
    """The old and the new order of the names that both have, or None if the order is the same."""
    before, after = [name for name in old if name in new], [name for name in new if name in old]
    return None if before == after else (", ".join(before), ", ".join(after))
