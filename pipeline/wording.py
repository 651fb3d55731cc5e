"""How messages and reports write lists, counts, shapes and nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence


def quoted(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f'"{name}"' for name in names)


def abridged(lines: Sequence[str], most: int = 20) -> list[str]:
    """The first lines, and then one that counts the rest."""
    return [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else list(lines)


def shortened(names: Sequence[str], most: int = 4) -> str:
    """The same on one line."""
    shown = abridged(names, most)
    return " ".join([", ".join(shown[:most]), *shown[most:]])


def some_quoted(names: Iterable[str], most: int = 5) -> str:
    return shortened([quoted([name]) for name in names], most)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tally(kinds: Iterable[str]) -> str:
    """Such as "3 Conv, 1 Relu"."""
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())


def shape_text(shape: Iterable[object] | None) -> str:
    """Such as "[batch, 3, ?]". Empty for an unknown rank."""
    return "" if shape is None else f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def readable(value: object) -> str:
    """Protobuf hands over text that is not UTF-8 as bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def node_label(operator: str, name: str, outputs: Sequence[str]) -> str:
    """How messages name a node: by its name, or else by what it writes."""
    return f'{operator} "{name}"' if name or not outputs else f'{operator} writing "{outputs[0]}"'
