"""Comparing the files of a chain from the source to the artifact, and naming the step at fault.

While all is well, only the plan's checkpoints are run. After a mismatch or a refusal, so are the files in between.
"""

import math
import os
from collections import deque
from dataclasses import dataclass, field

from pipeline.checks.chain import Chain
from pipeline.checks.guess import complete_feed
from pipeline.checks.locate import LayerComparison, compare_layers
from pipeline.checks.model_file import Values, only
from pipeline.checks.nms import check_tail
from pipeline.checks.plan import CheckPlan, Transition, coarsest, trace
from pipeline.checks.samples import SampleSet
from pipeline.checks.tolerance import EXACT, FP16, Difference, Tolerance, UserTolerance, measure, worst
from pipeline.checks.weights import drifted_weight
from pipeline.data.npz import save_feed
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

_FIX = (
    'correct the step; if the change is meant, declare it with changes = "..." or allow it with rtol and atol in verify'
)
_INTERFACE_FIX = "correct the step; if the change is meant, make it with set_outputs"


@dataclass(frozen=True)
class Checkpoint:
    """A file of the chain that has been run."""

    index: int
    samples: list[Values]
    diffs: dict[str, list[Difference]] = field(default_factory=dict)
    """For each compared tensor, its distance from the point before in each sample."""
    guessed_inputs: bool = False


class ChainComparison:
    """Runs the files of a plan in order, and compares each with the last one that passed."""

    def __init__(self, chain: Chain, plan: CheckPlan, feeds: SampleSet, source: list[Values]) -> None:
        self._chain, self._plan, self._feeds = chain, plan, feeds
        verify = chain.verify
        self.override = None if verify.rtol is None and verify.atol is None else UserTolerance(verify.rtol, verify.atol)
        self.point = Checkpoint(0, source)
        """The last file that was accepted."""
        self.expected = source
        """The source's values, under the names that they have at that point."""
        self.totals = {name: Difference() for name in plan.compared[0] if name not in plan.source.random}
        """The errors and tolerances up to that point, added up, of the tensors that were compared all the way."""
        self.reasons: list[str] = []
        """Why the artifact is unverified."""
        self.notes: list[str] = []
        self.moved = False
        """Whether any value differs at all."""
        self.unstable = False
        """Whether a difference was put down to rounding or to the runtime, and not to a step."""

    def run(self) -> None:
        """Raises at the first fault."""
        planned = self._plan.checkpoints(split_by_tolerance=not self.override)
        pending, tried, passed = deque(planned), 0, 0
        refusals: list[tuple[int, Refused, bool]] = []
        while pending:
            stop = pending.popleft()
            feeds, expected = self._feeds_for(stop)
            guessed_inputs = any(name not in values for values in expected for name in self._plan.files[stop].inputs)
            outcome = self._attempt(stop, feeds, expected, guessed_inputs)
            faults = isinstance(outcome, Checkpoint) and [
                name for name, diffs in outcome.diffs.items() if worst(diffs).fault
            ]
            if stop > tried + 1 and (faults or not isinstance(outcome, Checkpoint)):
                pending.extendleft(range(stop, tried, -1))
                continue
            tried = stop
            if isinstance(outcome, ChildDied):
                raise self._failure(stop - 1, stop, f"left a model on which onnxruntime {outcome}")
            if isinstance(outcome, Refused):
                refusals.append((stop, outcome, guessed_inputs))
                continue
            if faults:
                self._explain(outcome, faults, passed)
            refusals, passed = [], stop
            if not self.override or stop in planned:  # the user's tolerance is for all steps together
                self._accept(outcome)
        if refusals:
            self._refused(refusals)

    def _feeds_for(self, stop: int) -> tuple[list[Values], list[Values]]:
        plan = self._plan
        expected = [plan.carry(values, self.point.index, stop) for values in self.point.samples]
        return [complete_feed(plan.files[stop], plan.shapes[stop], v, self._chain.seed) for v in expected], expected

    def _attempt(
        self, stop: int, feeds: list[Values], expected: list[Values], guessed_inputs: bool
    ) -> Checkpoint | Refused | ChildDied:
        try:
            samples = self._plan.files[stop].run(feeds, self._plan.fetched[stop])
        except (Refused, ChildDied) as failure:
            return failure
        transitions, tolerance = self._span(stop)
        diffs = {
            name: [measure(want[name], got[name], tolerance) for want, got in zip(expected, samples, strict=True)]
            for name in self._plan.compared[stop]
            if not guessed_inputs
            and name in expected[0]
            and trace(transitions, name) not in transitions[0].before.random
        }
        return Checkpoint(stop, samples, diffs, guessed_inputs)

    def _span(self, stop: int) -> tuple[list[Transition], Tolerance]:
        transitions = self._plan.transitions[self.point.index : stop]
        return transitions, self.override or coarsest(transitions)

    def _accept(self, point: Checkpoint) -> None:
        start, plan = self.point.index, self._plan
        transitions, _ = self._span(point.index)
        for index, transition in enumerate(transitions, start + 1):
            lossy = (
                transition.stage.changes in ("rounding", "precision") and not self.override and not point.guessed_inputs
            )
            if fault := transition.undeclared_retyping() or (
                lossy and drifted_weight(transition, plan.compared[index])
            ):
                raise self._failure(index - 1, index, f"changed the results: {fault}")
            if fault := transition.undeclared_selection():
                raise self._failure(index - 1, index, fault, fix=_INTERFACE_FIX)
            self._remark(transition, index, point)
        diffs = {name: worst(each) for name, each in point.diffs.items()}
        self.moved |= any(diff.error for diff in diffs.values())
        earlier = {name: self.totals.get(trace(transitions, name) or "") for name in diffs}
        self.totals = {
            name: Difference(total.error + diffs[name].error, total.allowed + diffs[name].allowed)
            for name, total in earlier.items()
            if total
        }
        self.expected = [only(plan.carry(values, start, point.index), self._carried(point)) for values in self.expected]
        self.point = point
        if transitions[-1].nms and not transitions[-1].after.foreign_nodes:
            self._check_tail(transitions[-1])

    def _carried(self, point: Checkpoint) -> dict[str, object]:
        return dict.fromkeys([*self.totals, *self._plan.files[point.index].inputs])

    def _remark(self, transition: Transition, index: int, point: Checkpoint) -> None:
        label, untraced = transition.stage.label, self._plan.untraced[index]
        if transition.stage.changes == "results":
            self.reasons.append(f"{label} declares that it changes the results; only the other steps were checked")
        elif transition.nms:
            if index != point.index:
                self.reasons.append(f"onnxruntime cannot run the model of {label}, so its tail was not checked")
        elif untraced:
            self.reasons.append(
                f"{label} brought in {some_quoted(untraced)}, which the source has nothing to compare with"
            )
        elif point.guessed_inputs and transition is self._plan.transitions[self.point.index]:
            self.reasons.append("a step added or changed an input in a way that cannot be followed from the source's")
        elif not transition.chooses_outputs and (dropped := transition.dropped_outputs()):
            self.notes.append(f"{label} removed the output {some_quoted(dropped)}")

    def _check_tail(self, transition: Transition) -> None:
        index = self.point.index
        try:
            results = list(check_tail(transition, self.point.samples, self._chain.seed))
        except (Refused, ChildDied) as failure:
            words = failure.details if isinstance(failure, Refused) else [f"onnxruntime {failure}"]
            raise self._failure(index - 1, index, "wrote a tail that fails on other scores", details=words) from None
        sound = [result for result in results if not any(diff.fault for diff in result.diffs.values())]
        for result in results:
            for name, diff in result.diffs.items():
                if diff.fault and not result.close_call:
                    what = f'wrote a tail that disagrees with the NumPy reference: "{name}" {diff.fault}'
                    raise self._failure(index - 1, index, what, result.sample)
        if not sound:
            self.reasons.append("overlaps lie within rounding of iou_threshold, so the NMS tail could not be judged")
            return
        self.totals |= {name: worst([result.diffs[name] for result in sound]) for name in sound[0].diffs}
        self.moved |= any(diff.error for result in sound for diff in result.diffs.values())
        self.notes.append("the NMS tail agrees with a NumPy reference, on the trunk's results and on invented scores")

    def _explain(self, point: Checkpoint, faults: list[str], passed: int) -> None:
        """Raise for a mismatch, unless it is shown not to be the step's fault."""
        transitions, tolerance = self._span(point.index)
        name = max(faults, key=lambda name: worst(point.diffs[name]).lost_number)
        sample = max(range(len(point.samples)), key=lambda each: _severity(point.diffs[name][each]))
        diff, start = point.diffs[name][sample], self.point.samples[sample]
        feeds = only(start, transitions[0].before.inputs), only(point.samples[sample], transitions[-1].after.inputs)
        origins = [origin for each in faults if (origin := trace(transitions, each))]
        try:
            again = transitions[0].before.run([feeds[0]], self._plan.fetched[self.point.index])[0]
            if all(measure(start[origin], again[origin], EXACT).fault for origin in origins):
                self.reasons.append(f'onnxruntime gives "{name}" other values on each run of the same model')
                self.unstable = True
                return
            layered = compare_layers(transitions, feeds, faults, tolerance, lost=diff.lost_number)
        except (Refused, ChildDied):
            layered = LayerComparison(None, frozenset())
        calibrated = any(transition.stage.facts.get("calibrated") for transition in transitions)
        if layered.first and calibrated and not (diff.lost_number or self.override or self._chain.verify.inputs):
            self.unstable = True
            self.reasons.append(
                f'after {_labels(transitions)}, "{name}" {diff.fault}. Made-up inputs may leave the calibrated ranges; '
                "give real ones as inputs in verify"
            )
            return
        if first := layered.first or layered.first_lost:
            what = f'changed the results: the first tensor that differs, "{first.tensor}", {first.diff.fault}'
            details = [f"{first.node} writes it"]
            if (lost := layered.first_lost) and lost.tensor != first.tensor:
                details.append(f'the first NaN or infinity is in "{lost.tensor}", which {lost.node} writes')
            if name != first.tensor:
                details.append(f'in the end "{name}" {diff.fault}')
            raise self._failure(passed, point.index, what, sample, details)
        layers_agree = name in layered.covered and not diff.lost_number and not self.override
        if layers_agree and tolerance != EXACT:
            self.unstable = True
            self.reasons.append(
                f'after {_labels(transitions)}, "{name}" {diff.fault}. Each layer alone is within that tolerance, '
                "so rounding adds up or flips a discrete decision; judge this model by its accuracy on real data"
            )
        elif layers_agree and transitions[0].before.arithmetic == FP16 and self._passes_as_fp16(point):
            self.notes.append(
                "onnxruntime skips some FP16 roundings, depending on the outputs; every layer is identical"
            )
        else:
            raise self._failure(passed, point.index, f'changed the results: "{name}" {diff.fault}', sample)

    def _passes_as_fp16(self, point: Checkpoint) -> bool:
        """Measure `point` against FP16's tolerance instead, and say whether it passes."""
        expected = self._feeds_for(point.index)[1]
        for name, diffs in point.diffs.items():
            diffs[:] = [measure(want[name], got[name], FP16) for want, got in zip(expected, point.samples, strict=True)]
        return not any(worst(diffs).fault for diffs in point.diffs.values())

    def _refused(self, refusals: list[tuple[int, Refused, bool]]) -> None:
        """The artifact did not run, nor did any file since the first of `refusals`."""
        excusable = [error.lacks_operator or (guessed_inputs and error.loaded) for _, error, guessed_inputs in refusals]
        index, error, _ = refusals[excusable.index(excusable[-1])]
        verb = "run" if error.loaded else "load"
        if not excusable[-1]:
            what = f"left a model that onnxruntime cannot {verb}"
            raise self._failure(
                index - 1, index, what, error.sample, error.details, "correct the step or its parameters"
            )
        label = self._plan.transitions[index - 1].stage.label
        self.reasons.append(f"onnxruntime cannot {verb} the model from {label} on: {error.details[0]}")

    def _failure(
        self, start: int, stop: int, what: str, sample: int = 0, details: list[str] | None = None, fix: str = _FIX
    ) -> BuildError:
        evidence = self._chain.evidence
        save_feed(self._feeds.samples[sample], evidence)
        fed = [f"fed {self._feeds.description}", f"the failing input is saved as {os.path.relpath(evidence)}"]
        return BuildError(
            f"{_labels(self._plan.transitions[start:stop])} {what}", details=[*(details or ()), *fed], fix=fix
        )


def _severity(diff: Difference) -> tuple[bool, bool, float]:
    return diff.lost_number, bool(diff.fault), diff.error if math.isfinite(diff.error) else 0


def _labels(transitions: list[Transition]) -> str:
    return " or ".join(transition.stage.label for transition in transitions)
