"""An artifact's checks.json as the reports read it, and what it amounts to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from pipeline.artifact.records import ACCURACY_RECORD, CHECKS_FILE
from pipeline.store.files import read_json
from pipeline.store.json_spec import ANY_TEXT, is_valid

Record = Mapping[str, Any]

METHODS = ("proof", "run", "accuracy")
"""How an artifact can be verified, from the one that leaves the least room for a difference."""

_LINES = [str]
_NUMBER = (float, int, NoneType)
_CHECK = {"verdict": str, "reason": str, "notes": _LINES, "warnings": _LINES, "not_run": _LINES}
_CHECK |= {"outputs": [{"name": str}], "allowed": [{"message": str}]}
_ACCURACY = ACCURACY_RECORD | {"min": _NUMBER, "max_drop": _NUMBER, "notes": _LINES, "warnings": _LINES}


@dataclass(frozen=True, slots=True)
class Checks:
    """A record that is missing or spoilt is empty."""

    equivalence: Record = field(default_factory=dict)
    backend: Record = field(default_factory=dict)
    accuracy: Record = field(default_factory=dict)
    parts: Mapping[str, "Checks"] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: str) -> "Checks":
        return cls.of(read_json(Path(folder, CHECKS_FILE)))

    @classmethod
    def of(cls, document: Record) -> "Checks":
        parts = document.get("parts")
        return cls(
            _valid(document.get("equivalence"), _CHECK, ["verdict"]),
            _valid(document.get("backend"), _CHECK, ["verdict"]),
            _valid(document.get("accuracy"), _ACCURACY, list(ACCURACY_RECORD)),
            {name: cls.of(own) for name, own in parts.items()} if parts and is_valid(parts, {ANY_TEXT: dict}) else {},
        )

    @property
    def method(self) -> str:
        """Whether the equivalence was shown by "proof" or by a "run". A record of 0.1.0 does not say."""
        method = self.equivalence.get("method")
        return method if method in METHODS else ""

    @property
    def not_run(self) -> list[str]:
        """The nodes at which the comparison ended."""
        return [node for each in (self, *self.parts.values()) for node in each.equivalence.get("not_run", ())]

    @property
    def verified_by(self) -> str:
        """One of `METHODS`, or nothing unless the whole artifact was verified."""
        if self.parts:
            methods = [part.verified_by for part in self.parts.values()]
            return max(methods, key=METHODS.index) if all(methods) else ""
        verdict, accuracy = self.equivalence.get("verdict"), self.accuracy
        # A score without a bound passes anything, and the warning is that of a source which scores as chance does.
        is_gated = accuracy.get("passed") and least_score(accuracy) is not None and not accuracy.get("warnings")
        if is_gated and verdict in ("close", "skipped"):
            return "accuracy"
        return (self.method or "run") if verdict in ("identical", "close") and not self.not_run else ""

    @property
    def summary(self) -> dict[str, Any]:
        """What the index says of them."""
        verdicts = {"equivalence": self.equivalence.get("verdict"), "backend": self.backend.get("verdict")}
        optional = {"method": self.method, "verified_by": self.verified_by, "accuracy": self.accuracy}
        return {"verdicts": verdicts} | {key: value for key, value in optional.items() if value}


def least_score(accuracy: Record) -> float | None:
    """The lowest score that passes the gate, if there is one."""
    source, drop = accuracy.get("source"), accuracy.get("max_drop")
    bounds = (accuracy.get("min"), None if source is None or drop is None else source - drop)
    return max((bound for bound in bounds if bound is not None), default=None)


def _valid(record: Any, spec: Mapping[str, Any], required: list[str]) -> Record:
    if not isinstance(record, dict):
        return {}
    return record if is_valid(record, {key: spec[key] for key in spec if key in record or key in required}) else {}
