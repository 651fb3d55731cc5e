"""What a job depends on, as named parts. The same parts give its key and explain its rebuild."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.store.digest import hash_bytes
from pipeline.util.paths import portable
from pipeline.util.text import change_text

LIBRARY = "library "
_ENCODE = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode
_LONGEST_PART = 64


@dataclass(slots=True)
class Inputs:
    """Everything that a job's result depends on, by name."""

    parts: dict[str, str] = field(default_factory=dict)
    stamps: dict[str, str] = field(default_factory=dict)
    """The user's files as they were when hashed, to notice an edit made while the job runs."""

    def add(self, other: "Inputs") -> None:
        self.parts.update(other.parts)
        self.stamps.update(other.stamps)

    def libraries(self) -> dict[str, str]:
        return {name: version for name, version in self.parts.items() if name.startswith(LIBRARY)}


def add_file_part(parts: dict[str, str], role: str, path: str, sha256: str) -> None:
    name = f"{role} {portable(path)}"
    # Two absolute paths can share a file name.
    parts[name] = sha256 if parts.get(name, sha256) == sha256 else f"{parts[name]} {sha256}"


def part_of(value: object) -> str:
    text = _ENCODE(value)
    return text if len(text) <= _LONGEST_PART else hash_bytes(text.encode())


def key_of(parts: Mapping[str, str]) -> str:
    return hash_bytes(_ENCODE(sorted(parts.items())).encode())


def explain(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Why a job that last ran with the parts `before` is out of date."""
    reasons = []
    for name in {**now, **before}:
        old, new = before.get(name), now.get(name)
        if old != new:
            shown = (old, new) if name.startswith(LIBRARY) else (old and "", new and "")  # the others are hashes
            reasons.append(change_text(name, *shown))
    return "; ".join(reasons[:3]) + (f"; and {len(reasons) - 3} more" if len(reasons) > 3 else "")
