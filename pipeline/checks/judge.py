"""Walking a chain from the source to the artifact, and naming the step at fault.

Only the checkpoints are run while all is well. After a mismatch or a refusal, so are the files in between.
"""

import math
import os
from collections import deque
from dataclasses import dataclass, field

from pipeline.checks import layers
from pipeline.checks.chain import Chain
from pipeline.checks.drift import drifted_weight
from pipeline.checks.feeds import Feeds
from pipeline.checks.guess import improvise
from pipeline.checks.link import Link, coarsest, trace
from pipeline.checks.nms_tail import check_tail
from pipeline.checks.route import Route
from pipeline.checks.snapshot import Values, only
from pipeline.checks.tolerance import EXACT, FP16, Gap, Override, Tolerance, measure, worst
from pipeline.errors import BuildError
from pipeline.graph.npz_inputs import save_feed
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

_FIX = (
    'correct the step; if the change is meant, declare it with changes = "..." or allow it with rtol and atol in verify'
)
_INTERFACE_FIX = "correct the step; if the change is meant, make it with set_outputs"


@dataclass(frozen=True)
class Point:
    """A file of the chain that has been run."""

    index: int
    samples: list[Values]
    gaps: dict[str, list[Gap]] = field(default_factory=dict)
    """For each compared tensor, its distance from the point before in each sample."""
    improvised: bool = False


class Judge:
    def __init__(self, chain: Chain, route: Route, feeds: Feeds, source: list[Values]) -> None:
        self._chain, self._route, self._feeds = chain, route, feeds
        verify = chain.verify
        self.override = None if verify.rtol is None and verify.atol is None else Override(verify.rtol, verify.atol)
        self.point = Point(0, source)
        """The last file that was accepted."""
        self.expected = source
        """The source's values, under the names that they have at that point."""
        self.totals = {name: Gap() for name in route.compared[0] if name not in route.source.random}
        """The errors and tolerances up to that point, added up, of the tensors that were compared all the way."""
        self.reasons: list[str] = []
        """Why the artifact is unverified."""
        self.notes: list[str] = []
        self.moved = False
        self.unstable = False

    def walk(self) -> None:
        """Raises at the first fault."""
        planned = self._route.checkpoints(split_by_grade=not self.override)
        pending, tried, passed = deque(planned), 0, 0
        refusals: list[tuple[int, Refused, bool]] = []
        while pending:
            stop = pending.popleft()
            feeds, expected = self._feeds_for(stop)
            improvised = any(name not in values for values in expected for name in self._route.snapshots[stop].inputs)
            outcome = self._attempt(stop, feeds, expected, improvised)
            faults = isinstance(outcome, Point) and [name for name, gaps in outcome.gaps.items() if worst(gaps).fault]
            if stop > tried + 1 and (faults or not isinstance(outcome, Point)):
                pending.extendleft(range(stop, tried, -1))
                continue
            tried = stop
            if isinstance(outcome, ChildDied):
                raise self._failure(stop - 1, stop, f"left a model on which onnxruntime {outcome}")
            if isinstance(outcome, Refused):
                refusals.append((stop, outcome, improvised))
                continue
            if faults:
                self._explain(outcome, faults, passed)
            refusals, passed = [], stop
            if not self.override or stop in planned:  # the user's tolerance is for all steps together
                self._accept(outcome)
        if refusals:
            self._refused(refusals)

    def _feeds_for(self, stop: int) -> tuple[list[Values], list[Values]]:
        route = self._route
        expected = [route.carry(values, self.point.index, stop) for values in self.point.samples]
        return [improvise(route.snapshots[stop], route.shapes[stop], v, self._chain.seed) for v in expected], expected

    def _attempt(
        self, stop: int, feeds: list[Values], expected: list[Values], improvised: bool
    ) -> Point | Refused | ChildDied:
        try:
            samples = self._route.snapshots[stop].run(feeds, self._route.fetched[stop])
        except (Refused, ChildDied) as failure:
            return failure
        links, tolerance = self._span(stop)
        gaps = {
            name: [measure(want[name], got[name], tolerance) for want, got in zip(expected, samples, strict=True)]
            for name in self._route.compared[stop]
            if not improvised and name in expected[0] and trace(links, name) not in links[0].before.random
        }
        return Point(stop, samples, gaps, improvised)

    def _span(self, stop: int) -> tuple[list[Link], Tolerance]:
        links = self._route.links[self.point.index : stop]
        return links, self.override or coarsest(links)

    def _accept(self, point: Point) -> None:
        start, route = self.point.index, self._route
        links, _ = self._span(point.index)
        for index, link in enumerate(links, start + 1):
            lossy = link.stage.changes in ("rounding", "precision") and not self.override and not point.improvised
            if fault := link.undeclared_retyping() or (lossy and drifted_weight(link, route.compared[index])):
                raise self._failure(index - 1, index, f"changed the results: {fault}")
            if fault := link.undeclared_selection():
                raise self._failure(index - 1, index, fault, fix=_INTERFACE_FIX)
            self._remark(link, index, point)
        gaps = {name: worst(each) for name, each in point.gaps.items()}
        self.moved |= any(gap.error for gap in gaps.values())
        earlier = {name: self.totals.get(trace(links, name) or "") for name in gaps}
        self.totals = {
            name: Gap(total.error + gaps[name].error, total.allowed + gaps[name].allowed)
            for name, total in earlier.items()
            if total
        }
        self.expected = [
            only(route.carry(values, start, point.index), self._carried(point)) for values in self.expected
        ]
        self.point = point
        if links[-1].nms and not links[-1].after.foreign_nodes:
            self._check_tail(links[-1])

    def _carried(self, point: Point) -> dict[str, object]:
        return dict.fromkeys([*self.totals, *self._route.snapshots[point.index].inputs])

    def _remark(self, link: Link, index: int, point: Point) -> None:
        label, untraced = link.stage.label, self._route.untraced[index]
        if link.stage.changes == "results":
            self.reasons.append(f"{label} declares that it changes the results; only the other steps were checked")
        elif link.nms:
            if index != point.index:
                self.reasons.append(f"onnxruntime cannot run the model of {label}, so its tail was not checked")
        elif untraced:
            self.reasons.append(
                f"{label} brought in {some_quoted(untraced)}, which the source has nothing to compare with"
            )
        elif point.improvised and link is self._route.links[self.point.index]:
            self.reasons.append("a step added or changed an input in a way that cannot be followed from the source's")
        elif not link.chooses_outputs and (dropped := link.dropped_outputs()):
            self.notes.append(f"{label} removed the output {some_quoted(dropped)}")

    def _check_tail(self, link: Link) -> None:
        index = self.point.index
        try:
            results = list(check_tail(link, self.point.samples, self._chain.seed))
        except (Refused, ChildDied) as failure:
            words = failure.details if isinstance(failure, Refused) else [f"onnxruntime {failure}"]
            raise self._failure(index - 1, index, "wrote a tail that fails on other scores", details=words) from None
        sound = [result for result in results if not any(gap.fault for gap in result.gaps.values())]
        for result in results:
            for name, gap in result.gaps.items():
                if gap.fault and not result.close_call:
                    what = f'wrote a tail that disagrees with the NumPy reference: "{name}" {gap.fault}'
                    raise self._failure(index - 1, index, what, result.sample)
        if not sound:
            self.reasons.append("overlaps lie within rounding of iou_threshold, so the NMS tail could not be judged")
            return
        self.totals |= {name: worst([result.gaps[name] for result in sound]) for name in sound[0].gaps}
        self.moved |= any(gap.error for result in sound for gap in result.gaps.values())
        self.notes.append("the NMS tail agrees with a NumPy reference, on the trunk's results and on invented scores")

    def _explain(self, point: Point, faults: list[str], passed: int) -> None:
        """Raise for a mismatch, unless it is shown not to be the step's fault."""
        links, tolerance = self._span(point.index)
        name = max(faults, key=lambda name: worst(point.gaps[name]).lost_number)
        sample = max(range(len(point.samples)), key=lambda each: _severity(point.gaps[name][each]))
        gap, start = point.gaps[name][sample], self.point.samples[sample]
        feeds = only(start, links[0].before.inputs), only(point.samples[sample], links[-1].after.inputs)
        origins = [origin for each in faults if (origin := trace(links, each))]
        try:
            again = links[0].before.run([feeds[0]], self._route.fetched[self.point.index])[0]
            if all(measure(start[origin], again[origin], EXACT).fault for origin in origins):
                self.reasons.append(f'onnxruntime gives "{name}" other values on each run of the same model')
                self.unstable = True
                return
            survey = layers.survey(links, feeds, faults, tolerance, lost=gap.lost_number)
        except (Refused, ChildDied):
            survey = layers.Survey(None, frozenset())
        calibrated = any(link.stage.facts.get("calibrated") for link in links)
        if survey.first and calibrated and not (gap.lost_number or self.override or self._chain.verify.inputs):
            self.unstable = True
            self.reasons.append(
                f'after {_labels(links)}, "{name}" {gap.fault}. Made-up inputs may leave the calibrated ranges; '
                "give real ones as inputs in verify"
            )
            return
        if first := survey.first or survey.first_lost:
            what = f'changed the results: the first tensor that differs, "{first.tensor}", {first.gap.fault}'
            details = [f"{first.node} writes it"]
            if (lost := survey.first_lost) and lost.tensor != first.tensor:
                details.append(f'the first NaN or infinity is in "{lost.tensor}", which {lost.node} writes')
            if name != first.tensor:
                details.append(f'in the end "{name}" {gap.fault}')
            raise self._failure(passed, point.index, what, sample, details)
        layers_agree = name in survey.covered and not gap.lost_number and not self.override
        if layers_agree and tolerance != EXACT:
            self.unstable = True
            self.reasons.append(
                f'after {_labels(links)}, "{name}" {gap.fault}. Each layer alone is within that tolerance, so rounding '
                "adds up or flips a discrete decision; judge this model by its accuracy on real data"
            )
        elif layers_agree and links[0].before.arithmetic == FP16 and self._regrade(point):
            self.notes.append(
                "onnxruntime skips some FP16 roundings, depending on the outputs; every layer is identical"
            )
        else:
            raise self._failure(passed, point.index, f'changed the results: "{name}" {gap.fault}', sample)

    def _regrade(self, point: Point) -> bool:
        """Judge `point` by FP16's tolerance instead, and say whether it passes."""
        expected = self._feeds_for(point.index)[1]
        for name, gaps in point.gaps.items():
            gaps[:] = [measure(want[name], got[name], FP16) for want, got in zip(expected, point.samples, strict=True)]
        return not any(worst(gaps).fault for gaps in point.gaps.values())

    def _refused(self, refusals: list[tuple[int, Refused, bool]]) -> None:
        """The artifact did not run, nor did any file since the first of `refusals`."""
        excusable = [error.lacks_operator or (improvised and error.loaded) for _, error, improvised in refusals]
        index, error, _ = refusals[excusable.index(excusable[-1])]
        verb = "run" if error.loaded else "load"
        if not excusable[-1]:
            what = f"left a model that onnxruntime cannot {verb}"
            raise self._failure(
                index - 1, index, what, error.sample, error.details, "correct the step or its parameters"
            )
        label = self._route.links[index - 1].stage.label
        self.reasons.append(f"onnxruntime cannot {verb} the model from {label} on: {error.details[0]}")

    def _failure(
        self, start: int, stop: int, what: str, sample: int = 0, details: list[str] | None = None, fix: str = _FIX
    ) -> BuildError:
        evidence = self._chain.evidence
        save_feed(self._feeds.samples[sample], evidence)
        fed = [f"fed {self._feeds.description}", f"the failing input is saved as {os.path.relpath(evidence)}"]
        return BuildError(f"{_labels(self._route.links[start:stop])} {what}", details=[*(details or ()), *fed], fix=fix)


def _severity(gap: Gap) -> tuple[bool, bool, float]:
    return gap.lost_number, bool(gap.fault), gap.error if math.isfinite(gap.error) else 0


def _labels(links: list[Link]) -> str:
    return " or ".join(link.stage.label for link in links)
