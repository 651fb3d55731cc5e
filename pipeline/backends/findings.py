"""What a backend's rules found in a model, as an error message and as a record for checks.json."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.errors import BrokenRules, BuildError
from pipeline.manifest.model import StepEntry
from pipeline.util.text import shortened
from pipeline.util.toml_text import toml_value

_NODES_RECORDED = 20


@dataclass(frozen=True, slots=True)
class Violation:
    """A rule that the model breaks."""

    rule: str
    message: str
    cure: str
    nodes: tuple[str, ...] = ()
    """Their labels, as messages print them."""
    steps: list[StepEntry] = field(default_factory=list)
    """The cure as data. Empty if no step cures it."""
    operator: str = ""
    """The operator of all the nodes, if naming it in `allow` accepts them."""

    @property
    def allow_name(self) -> str:
        """The narrowest entry of `allow` that accepts this."""
        return self.operator or self.rule

    @property
    def summary(self) -> str:
        return f"{self.message}: {shortened(self.nodes)}" if self.nodes else self.message

    def record(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "message": self.message,
            "nodes": list(self.nodes[:_NODES_RECORDED]),
            "node_count": len(self.nodes),
            "cure": self.cure,
            "steps": self.steps,
            "allow": self.allow_name,
        }


@dataclass(slots=True)
class Review:
    backend: str
    broken: list[Violation] = field(default_factory=list)
    allowed: list[Violation] = field(default_factory=list)
    """Broken, and accepted by the target's `allow`."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advised: list[StepEntry] = field(default_factory=list)
    """Steps that answer a warning and lose nothing, so that they can be added unasked."""
    unlikely: list[str] = field(default_factory=list)
    """Nodes that break no rule, and that the runtime at hand is known to fail on. `lower` rewrites these too."""
    guessed_options: Callable[[Mapping[str, list[int]]], list[dict[str, Any]]] | None = None
    """Guesses the options that the target lacks, the best first. It may be told shapes that the inputs can have."""

    def accepting(self, names: set[str]) -> "Review":
        """The review with the violations of these rules and operators moved to `allowed`."""
        allowed = [each for each in self.broken if names & {each.rule, each.operator}]
        return replace(self, allowed=allowed, broken=[each for each in self.broken if each not in allowed])

    @property
    def steps(self) -> list[StepEntry]:
        """The steps that cure the broken rules, each once, in the order in which to run them."""
        by_name: dict[str, StepEntry] = {}
        for entry in (entry for broken in self.broken for entry in broken.steps):
            if isinstance(entry, str):
                by_name.setdefault(entry, entry)
            else:
                by_name[entry["use"]] = entry  # with parameters, a step does all that it does without
        return list(by_name.values())

    def error(self, tried: Sequence[StepEntry] | None = None) -> BuildError | None:
        """`tried` takes the place of the steps that the rules propose."""
        steps = self.steps if tried is None else tried
        if not self.broken:
            return None
        count = f"{len(self.broken)} rules" if len(self.broken) > 1 else "a rule"
        details = [f"[{broken.rule}] {broken.summary}\n  cure: {broken.cure}" for broken in self.broken]
        names = toml_value(list(dict.fromkeys(broken.allow_name for broken in self.broken)))
        cure = f"add {', '.join(map(toml_value, steps))} to the target's steps" if steps else ""
        if not all(broken.steps for broken in self.broken):
            cure = f"{cure} and see to the rest as told above" if cure else "do as told above"
        error = BrokenRules(
            f"the model breaks {count} of the {self.backend} backend",
            details=details,
            fix=f"{cure}; or, to ship it as it is, set allow = {names}",
        )
        error.facts["causes"] = list(dict.fromkeys(broken.message for broken in self.broken))
        return error

    def record(self) -> dict[str, Any]:
        return {"warnings": self.warnings, "notes": self.notes, "allowed": [each.record() for each in self.allowed]}
