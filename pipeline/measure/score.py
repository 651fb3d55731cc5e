"""What the accuracy gate measured, and whether that passes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.stream import Batch
from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy
from pipeline.util.text import counted, score_text

_ROUNDING = 1e-12  # 597/600 - 591/600 is a drop of 0.01, whatever floats make of it


@dataclass(frozen=True)
class Score:
    accuracy: Accuracy
    data: str
    """The data set's name."""
    samples: int
    labelled: bool
    source: float | None
    """None if the source cannot be run on the artifact's samples, which a bound on the labelled score does not need."""
    artifact: float
    runtime: str
    worst: list[str]
    """For a miss, a line for each of the worst samples."""
    notes: list[str]
    warning: str = ""
    """Why passing settles nothing, if it does not."""
    overflow: Batch | None = None
    """The first feed for which real FP16 gives NaN or infinity in place of a number. No score makes up for that."""
    useless: float | None = None
    """A score that is no better than this is hardly better than guessing."""

    @property
    def bounds(self) -> dict[str, float]:
        """The worst score that each of the table's keys allows."""
        accuracy = self.accuracy
        bounds = {key: bound for key, bound in (("min", accuracy.min), ("max", accuracy.max)) if bound is not None}
        if self.source is not None and (drop := accuracy.allowed_drop(self.source)) is not None:
            bounds["max_drop"] = self.source - self._sign * drop
        return bounds

    @property
    def limits(self) -> dict[str, float | None]:
        """The table's keys that apply, in the metric's own units."""
        accuracy = self.accuracy
        given = {"min": accuracy.min, "max": accuracy.max, "max_drop": accuracy.allowed_drop(self.source or 0)}
        return {key: given[key] for key in self.bounds}

    @property
    def quality(self) -> float:
        """The artifact's score, signed so that higher is better."""
        return self._sign * self.artifact

    @property
    def margins(self) -> dict[str, float]:
        """How far the artifact is inside each bound. Negative for a miss."""
        signs = {"min": 1, "max": -1, "max_drop": self._sign}
        return {key: signs[key] * (self.artifact - bound) for key, bound in self.bounds.items()}

    @property
    def guesser(self) -> str:
        """Who scores as chance does, so that the gate could stop nothing: "the source", "the artifact", or nobody."""
        if self.useless is None or not self.bounds:
            return ""
        artifact, source = (
            score is not None and self._sign * (score - self.useless) <= 0 for score in (self.artifact, self.source)
        )
        if source and (artifact or list(self.bounds) == ["max_drop"]):
            return "the source"
        return "the artifact" if artifact else ""

    @property
    def is_within_bounds(self) -> bool:
        return all(margin >= -_ROUNDING for margin in self.margins.values())

    @property
    def passed(self) -> bool:
        return self.is_within_bounds and not self.overflow and not self.guesser

    @property
    def settles(self) -> bool:
        """Whether it vouches for the steps that change precision."""
        return self.passed and bool(self.bounds) and not self.warning

    @property
    def record(self) -> dict[str, Any]:
        """The entry in checks.json."""
        return {
            "metric": os.path.basename(self.accuracy.metric),
            "samples": self.samples,
            "source": self.source,
            "artifact": self.artifact,
            "passed": self.passed,
            "runtime": self.runtime,
            "inputs": self.data,
            "labelled": self.labelled,
            **({"lower_is_better": True} if self.accuracy.lower_is_better else {}),
            **self.limits,
            "notes": self.notes,
            "warnings": [self.warning] if self.warning else [],
        }

    @property
    def _sign(self) -> int:
        return -1 if self.accuracy.lower_is_better else 1


def lowest_of(scores: Sequence[Score]) -> Score:
    """The worst of one artifact's scores in several runtimes, with a note of each other."""
    lowest = min(scores, key=lambda score: score.quality)
    others = [f"it scores {score_text(each.artifact)} in {each.runtime}" for each in scores if each is not lowest]
    return replace(lowest, notes=lowest.notes + others)


def require_passed(score: Score) -> None:
    if score.passed:
        return
    if score.overflow:
        raise BuildError(
            f"in real FP16 the artifact gives NaN or infinity for {score.overflow.names[0]} of {score.data}",
            details=["FP16 holds no number beyond 65504; onnxruntime's CPU hides that, and a GPU does not"],
            fix="leave the nodes whose values are too large in FP32, which `zoomake tune` finds",
        )
    accuracy, theirs = score.accuracy, "" if score.source is None else f" and the source {score_text(score.source)}"
    figures = f"in {accuracy.metric} the artifact scores {score_text(score.artifact)}{theirs}"
    see_to_the_data = "see to the samples' preprocessing and labels"
    if score.is_within_bounds:
        what = f"the accuracy gate proves nothing, since {score.guesser} is near chance: {figures}"
        fix = see_to_the_data if score.guesser == "the source" else "set a bound that a useless model would miss"
    else:
        key = min(score.margins, key=score.margins.__getitem__)
        what = f"the accuracy is too low: {figures}, and {key} is {score.limits[key]:g}"
        if key == "max_drop" and accuracy.is_drop_relative:
            what += f", which is {100 * (accuracy.max_drop or 0):g}% of the source's score"
        fix = "calibrate on samples like these, or keep the layers that suffer in FP32, which `zoomake tune` finds"
        if score.source is not None and not replace(score, artifact=score.source).is_within_bounds:
            fix = f"the source misses that bound itself: {see_to_the_data}, or loosen the bound"
    details = [f"measured on {counted(score.samples, 'sample')} of {score.data}, in {score.runtime}", *score.notes]
    details += ["the worst samples:", *(f"  {line}" for line in score.worst)] if score.worst else []
    error = BuildError(what, details=details, fix=fix)
    error.facts["accuracy"] = score.record
    raise error
