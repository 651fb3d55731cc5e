"""`checks.json`: what an artifact's checks found, and what that amounts to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, Required, TypedDict, cast, is_typeddict

from pipeline.store.files import json_bytes, read_json
from pipeline.store.json_spec import is_valid

CHECKS_FILE = "checks.json"
FORMAT = 1
METHODS = ("proof", "run", "accuracy")
"""How an artifact can be verified, from the one that leaves the least room for a difference."""

_WEAKEST_FIRST = {
    "equivalence": ("skipped", "unverified", "close", "identical"),
    "backend": ("rules-only", "parsed", "built", "ran"),
}


class Remarks(TypedDict, total=False):
    notes: list[str]
    warnings: list[str]
    part: str
    """Where there are several, the one whose record this repeats."""


class ComparedOutput(TypedDict, total=False):
    name: Required[str]
    max_abs_error: float
    tolerance: float


class Comparison(Remarks, total=False):
    verdict: Required[str]
    reason: str
    outputs: list[ComparedOutput]


class EquivalenceCheck(Comparison, total=False):
    method: str
    inputs: str
    not_run: list[str]


class AllowedViolation(TypedDict):
    message: str


class BackendCheck(Comparison, total=False):
    runtime: str
    allowed: list[AllowedViolation]


class Accuracy(Remarks):
    metric: str
    samples: int
    source: float | None
    artifact: float
    passed: bool
    runtime: str
    inputs: NotRequired[str]
    labelled: NotRequired[bool]
    min: NotRequired[float | None]
    max: NotRequired[float | None]
    max_drop: NotRequired[float | None]
    lower_is_better: NotRequired[bool]


class Summary(TypedDict):
    """What the index says of an artifact's checks."""

    verdicts: dict[str, str | None]
    method: NotRequired[str]
    verified_by: NotRequired[str]
    accuracy: NotRequired[Accuracy]


def _missing() -> Any:
    return {}


@dataclass(frozen=True, slots=True)
class Checks:
    """A record that is missing or spoilt is empty. A record may have more keys than its class names."""

    equivalence: EquivalenceCheck = field(default_factory=_missing)
    backend: BackendCheck = field(default_factory=_missing)
    accuracy: Accuracy = field(default_factory=_missing)
    parts: Mapping[str, "Checks"] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: str | Path) -> "Checks":
        return cls.of(read_json(Path(folder, CHECKS_FILE)))

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> "Checks":
        records = {name: document[name] for name, kind in _RECORDS.items() if is_valid(document.get(name), kind)}
        parts = document["parts"] if is_valid(document.get("parts"), dict[str, dict[str, Any]]) else {}
        return cls(**records, parts={name: cls.of(own) for name, own in parts.items()})

    @classmethod
    def combined(cls, results: Mapping[str, Mapping[str, Any]], gate: Mapping[str, Any] | None = None) -> "Checks":
        """From each part's records: those of a single model, or else the weakest part's verdicts above them all.

        `gate` is the record of a gate across all parts.
        """
        parts = {part: cls(**{name: own[name] for name in _RECORDS if name in own}) for part, own in results.items()}
        if "" in parts:
            return parts[""]
        weakest: dict[str, Any] = {}
        for check, order in _WEAKEST_FIRST.items():
            part = min(results, key=lambda name: order.index(results[name][check]["verdict"]))
            record = results[part][check]
            weakest[check] = {"verdict": record["verdict"], "part": part}
            if methods := {each[check].get("method") for each in results.values()} - {None}:
                weakest[check]["method"] = "run" if "run" in methods else "proof"
            if "reason" in record:
                weakest[check]["reason"] = f'part "{part}": {record["reason"]}'
        if gate:
            weakest["accuracy"] = gate
        elif scores := [own["accuracy"] | {"part": part} for part, own in results.items() if "accuracy" in own]:
            weakest["accuracy"] = min(scores, key=_merit)
        return cls(**weakest, parts=parts)

    def to_bytes(self) -> bytes:
        return json_bytes({"format": FORMAT, **self._document()})

    def _document(self) -> dict[str, Any]:
        document = {name: getattr(self, name) for name in _RECORDS}
        document["parts"] = {name: part._document() for name, part in self.parts.items()}
        return {name: record for name, record in document.items() if record}

    @property
    def method(self) -> str:
        """Whether the equivalence was shown by "proof" or by a "run". A record of 0.1.0 does not say."""
        method = self.equivalence.get("method", "")
        return method if method in METHODS else ""

    @property
    def not_run(self) -> list[str]:
        """The nodes at which the comparison ended."""
        return [node for each in (self, *self.parts.values()) for node in each.equivalence.get("not_run", ())]

    @property
    def verified_by(self) -> str:
        """One of `METHODS`, or nothing unless the whole artifact was verified."""
        if self.parts and ("part" in self.accuracy or not self._is_gated):
            methods = [part.verified_by for part in self.parts.values()]
            return max(methods, key=METHODS.index) if all(methods) else ""
        verdict = self.equivalence.get("verdict")
        if self._is_gated and verdict in ("close", "skipped"):
            return "accuracy"
        return (self.method or "run") if verdict in ("identical", "close") and not self.not_run else ""

    @property
    def _is_gated(self) -> bool:
        """A score without a bound passes anything, and a warning says that passing settles nothing."""
        accuracy = self.accuracy
        return bool(accuracy.get("passed")) and passing_score(accuracy) is not None and not accuracy.get("warnings")

    @property
    def summary(self) -> Summary:
        verdicts = {"equivalence": self.equivalence.get("verdict"), "backend": self.backend.get("verdict")}
        optional = {"method": self.method, "verified_by": self.verified_by, "accuracy": self.accuracy}
        return cast(Summary, {"verdicts": verdicts} | {key: value for key, value in optional.items() if value})


_RECORDS = {name: kind for name, kind in Checks.__annotations__.items() if is_typeddict(kind)}


def _merit(accuracy: Accuracy) -> float:
    return -accuracy["artifact"] if accuracy.get("lower_is_better") else accuracy["artifact"]


def passing_score(accuracy: Accuracy) -> float | None:
    """The worst score that passes the gate, if there is one."""
    source, drop, is_lower = accuracy.get("source"), accuracy.get("max_drop"), accuracy.get("lower_is_better")
    relative = None if source is None or drop is None else source + drop if is_lower else source - drop
    bounds = [
        bound for bound in (accuracy.get("max") if is_lower else accuracy.get("min"), relative) if bound is not None
    ]
    return min(bounds, default=None) if is_lower else max(bounds, default=None)
