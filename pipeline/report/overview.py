"""The index arranged for the page: each model with its variants, and each variant's state."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote

from pipeline.artifact.checks import Accuracy, Checks
from pipeline.artifact.description import parts_of
from pipeline.artifact.index import Entry, Failure
from pipeline.measure.timing import Timing

STATES = {
    "failed": "failed",
    "missed": "missed accuracy",
    "stale": "stale",
    "unverified": "unverified",
    "partly": "partly verified",
    "unchecked": "not checked",
    "unbuilt": "not built",
    "verified": "verified",
}
"""What each is called on the page, the most urgent first."""
URGENT = ("failed", "missed", "stale", "unverified")

_DIGITS = re.compile(r"([0-9]{1,18})")


@dataclass
class Variant:
    """One target of a model: its artifact, its failure, both, or neither."""

    model: str
    target: str
    backend: str
    artifact: Entry | None = None
    checks: Checks = field(default_factory=Checks)
    failure: Failure | None = None
    timing: Timing | None = None
    """The artifact's, if it has a latency on this machine and the last build did not fail."""

    @property
    def name(self) -> str:
        return f"{self.model}/{self.target}"

    @property
    def link(self) -> str:
        return f"#{quote(self.name, errors='replace')}"

    @cached_property
    def state(self) -> str:
        if self.failure:
            return "missed" if "accuracy" in self.failure["error"] else "failed"
        if not self.artifact:
            return "unbuilt"
        return "stale" if self.artifact["stale"] else state_of(self.checks)

    @property
    def size(self) -> int | None:
        """Of what the last build made, which after a failure is not the artifact in dist/."""
        if self.failure:
            return self.failure["error"].get("bytes")
        return self.artifact["bytes"] if self.artifact else None

    @property
    def accuracy(self) -> Accuracy:
        """Likewise."""
        return self.failure["error"].get("accuracy", Checks().accuracy) if self.failure else self.checks.accuracy

    @cached_property
    def parts(self) -> list[tuple[str, Entry, Checks]]:
        """Each part of the artifact, with its name and checks. A single model is one part with an empty name."""
        parts = parts_of(self.artifact) if self.artifact else {}
        return [(name, own, self.checks.parts.get(name, self.checks)) for name, own in parts.items()]


@dataclass
class Model:
    name: str
    variants: list[Variant]

    @cached_property
    def is_urgent(self) -> bool:
        return any(variant.state in URGENT for variant in self.variants)


def state_of(checks: Checks) -> str:
    if checks.verified_by:
        return "verified"
    verdicts = {each.equivalence.get("verdict") for each in (checks, *checks.parts.values())}
    if not verdicts <= {"identical", "close", "skipped"}:
        return "unverified"
    return "unchecked" if "skipped" in verdicts else "partly"


def count_states(variants: Iterable[Variant]) -> dict[str, int]:
    counts = Counter(variant.state for variant in variants)
    return {state: counts[state] for state in STATES if counts[state]}


def arrange(
    artifacts: Sequence[Entry],
    checks: Mapping[str, Checks],
    failures: Sequence[Failure],
    unbuilt: Iterable[tuple[str, str, str]] = (),
    timings: Mapping[str, Timing | None] | None = None,
) -> list[Model]:
    """`checks` and `timings` go by the artifact's path. The models that need attention come first."""
    variants = {(model, target): Variant(model, target, backend) for model, target, backend in unbuilt}
    for entry in artifacts:
        name = entry["model"], entry["target"]
        variants[name] = Variant(*name, entry["backend"], entry, checks[entry["path"]])
        if (timing := (timings or {}).get(entry["path"])) and timing.latency_ms:
            variants[name].timing = timing
    for failure in failures:
        name = failure["model"], failure["target"]
        variants.setdefault(name, Variant(*name, failure["backend"])).failure = failure
        variants[name].timing = None
    by_model = defaultdict(list)
    for name in sorted(variants, key=lambda name: (*map(_in_counting_order, name), name)):
        by_model[name[0]].append(variants[name])
    return sorted((Model(*each) for each in by_model.items()), key=lambda model: not model.is_urgent)


def _in_counting_order(name: str) -> list[str | int]:
    """A key by which "ort-4" comes before "ort-16"."""
    return [int(piece) if at % 2 else piece.casefold() for at, piece in enumerate(_DIGITS.split(name))]
