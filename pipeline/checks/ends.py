"""The two ends of a chain as plain functions, which take the artifact's inputs and give its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.checks.chain import Chain
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.reference import evaluate
from pipeline.checks.transition import Transition, transitions_of
from pipeline.errors import BuildError
from pipeline.util.text import some_quoted


class NotComparable(BuildError):
    """A step changed the interface, and says nowhere how the new one follows from the old."""


@dataclass(frozen=True)
class ChainEnds:
    """Both functions take one feed, keep their model loaded, and raise `Refused` or `ChildDied`.

    Only one model is loaded at a time, so run many feeds through one function before turning to the other.
    """

    source: ModelFile
    transitions: list[Transition]

    @classmethod
    def of(cls, chain: Chain, artifact: Path | None = None) -> "ChainEnds":
        """Without `artifact`, the last step's file stands for it."""
        return cls(*transitions_of(chain, artifact))

    @property
    def artifact(self) -> ModelFile:
        return self.transitions[-1].after if self.transitions else self.source

    def run_artifact(self, feed: Values, names: Sequence[str] | None = None) -> Values:
        """The artifact's outputs in onnxruntime, with FP16 and BF16 really rounded and with fixed random draws."""
        names = names or self.artifact.ends
        return only(self.artifact.run([feed], names, keep=True)[0], names)

    def run_source(self, feed: Values, names: Sequence[str] | None = None) -> Values:
        """What the source, seen through the steps and their references, gives for a feed of the artifact."""
        return self._run(len(self.transitions), feed, list(names or self.artifact.ends))

    def _run(self, steps: int, feed: Values, names: list[str]) -> Values:
        if not steps:
            return self.run_first(feed, names)
        transition = self.transitions[steps - 1]
        after = transition.after
        if transition.reference and not (after.inputs.keys() | after.outputs.keys()).isdisjoint([*feed, *names]):
            return _through_reference(transition, lambda fed, wanted: self._run(steps - 1, fed, wanted), feed, names)
        origins, fed = _origins(transition, names), transition.feed_before(feed)
        if fed is None:
            raise _not_comparable(transition, list(feed))
        results = self._run(steps - 1, fed, list(origins.values()))
        return {name: results[origin] for name, origin in origins.items()}

    def run_first(self, feed: Values, names: list[str]) -> Values:
        """One run of the source itself, under its own names."""
        if feed.keys() == self.source.inputs.keys():
            return only(self.source.run([feed], names)[0], names)
        pins = {name: value for name, value in feed.items() if name not in self.source.inputs}
        computed = [name for name in names if name not in feed]
        results = self.source.run_pinned(only(feed, self.source.inputs), pins, computed) if computed else {}
        return only(feed | results, names)


def _through_reference(
    transition: Transition, run: Callable[[Values, list[str]], Values], feed: Values, names: list[str]
) -> Values:
    """A reference gives only outputs. An inner tensor is taken from its runs, stacked if they are many."""
    if feed.keys() != transition.after.inputs.keys():
        raise _not_comparable(transition, list(feed))
    inner = _origins(transition, [name for name in names if name not in transition.after.outputs and name not in feed])
    runs: list[Values] = []

    def run_for_more(fed: Values, wanted: list[str]) -> Values:
        runs.append(run(fed, list(dict.fromkeys([*wanted, *inner.values()]))))
        return runs[-1]

    results = feed | evaluate(transition, run_for_more, feed).outputs
    for name, origin in inner.items():
        if not runs:
            raise _not_comparable(transition, [name])
        stacks = len(runs) > 1 and origin in transition.before.varying and np.ndim(runs[0][origin])
        results[name] = np.concatenate([each[origin] for each in runs]) if stacks else runs[0][origin]
    return only(results, names)


def _origins(transition: Transition, names: list[str]) -> dict[str, str]:
    origins = {name: origin for name in names if (origin := transition.origin(name))}
    if lost := [name for name in names if name not in origins]:
        raise _not_comparable(transition, lost)
    return origins


def _not_comparable(transition: Transition, names: list[str]) -> NotComparable:
    return NotComparable(
        f"{some_quoted(names)} cannot be followed back through {transition.stage.label} to the source",
        fix="give that step a reference",
    )
