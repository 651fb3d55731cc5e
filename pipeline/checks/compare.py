"""Comparing the files of a chain from the source to the artifact, and naming the step at fault.

While all is well, only the plan's checkpoints are run. After a mismatch or a refusal, so are the files in between.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.checks import agreement
from pipeline.checks.findings import MISMATCH_FIX, Findings
from pipeline.checks.guess import complete_feed
from pipeline.checks.locate import LayerComparison, compare_layers, overflowing_nodes
from pipeline.checks.model_file import Values, only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import Baseline
from pipeline.checks.tolerance import EXACT, FP16, INT8, Difference, Tolerance, measure, worst
from pipeline.checks.transition import Transition, coarsest, labels, trace
from pipeline.checks.weights import drifted_weight
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_value

_INTERFACE_FIX = "correct the step; if the change is meant, make it with set_outputs, or give the step a reference"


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

    def __init__(
        self, plan: CheckPlan, baseline: Baseline, findings: Findings, earlier: Mapping[str, Difference]
    ) -> None:
        """`earlier` has the errors that the first file's tensors have already."""
        self._plan, self._feeds, self._findings = plan, baseline.feeds, findings
        self._override = findings.override
        self.point = Checkpoint(0, baseline.samples)
        """The last file that was accepted."""
        self.expected = baseline.samples
        """The first file's values, under the names that they have at that point."""
        self.totals = {name: earlier.get(name, Difference()) for name in plan.compared[0]}
        """The errors and tolerances up to that point, added up, of the tensors that were compared all the way."""

    @property
    def finished(self) -> bool:
        return self.point.index == len(self._plan.transitions)

    def run(self) -> None:
        """Raises at the first fault."""
        planned = self._plan.checkpoints(split_by_tolerance=not self._override)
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
            if not self._override or stop in planned:  # the user's tolerance is for all steps together
                self._accept(outcome)
        if refusals:
            self._refused(refusals)

    def _feeds_for(self, stop: int) -> tuple[list[Values], list[Values]]:
        plan = self._plan
        expected = [plan.carry(values, self.point.index, stop) for values in self.point.samples]
        return [complete_feed(plan.files[stop], plan.shapes[stop], v, self._findings.seed) for v in expected], expected

    def _attempt(
        self, stop: int, feeds: list[Values], expected: list[Values], guessed_inputs: bool
    ) -> Checkpoint | Refused | ChildDied:
        file = self._plan.files[stop]
        try:
            if self._findings.is_proved and expected[0].keys() >= {*file.inputs, *self._plan.fetched[stop]}:
                samples = expected
            else:
                file.require_loadable()
                samples = file.run(feeds, self._plan.fetched[stop])
        except (Refused, ChildDied) as failure:
            return failure
        transitions, tolerance = self._span(stop)
        diffs = {}
        for name in self._plan.compared[stop]:
            if not guessed_inputs and name in expected[0]:
                wanted = [values[name] for values in expected]
                own = agreement.fitted(tolerance, wanted, transitions[0].before, trace(transitions, name) or "")
                diffs[name] = [measure(want, got[name], own) for want, got in zip(wanted, samples, strict=True)]
        return Checkpoint(stop, samples, diffs, guessed_inputs)

    def _span(self, stop: int) -> tuple[list[Transition], Tolerance]:
        transitions = self._plan.transitions[self.point.index : stop]
        return transitions, self._override or coarsest(transitions)

    def _accept(self, point: Checkpoint) -> None:
        start, plan = self.point.index, self._plan
        transitions, _ = self._span(point.index)
        for index, transition in enumerate(transitions, start + 1):
            keeps_weights = not (transition.stage.changes == "results" or self._override or point.guessed_inputs)
            if fault := transition.undeclared_retyping() or (
                keeps_weights and drifted_weight(transition, plan.compared[index])
            ):
                raise self._failure(index - 1, index, f"changed the results: {fault}")
            if fault := transition.undeclared_selection():
                raise self._failure(index - 1, index, fault, fix=_INTERFACE_FIX)
            self._remark(transition, index, point)
        self._judge_decisions(transitions, point)
        diffs = {name: worst(each) for name, each in point.diffs.items()}
        self._findings.moved |= any(diff.error for diff in diffs.values())
        earlier = {name: self.totals.get(trace(transitions, name) or "") for name in diffs}
        self.totals = {
            name: Difference(total.error + diffs[name].error, total.allowed + diffs[name].allowed)
            for name, total in earlier.items()
            if total
        }
        self.expected = [only(plan.carry(values, start, point.index), self._carried(point)) for values in self.expected]
        self.point = point

    def _judge_decisions(self, transitions: list[Transition], point: Checkpoint) -> None:
        """INT8's tolerance is far too wide to show that a user would see the same results."""
        if point.diffs and coarsest(transitions) == INT8:
            expected = [only(values, point.diffs) for values in self._feeds_for(point.index)[1]]
            agreement.judge_steps(transitions, self._feeds, expected, point.samples, self._findings)

    def _carried(self, point: Checkpoint) -> dict[str, object]:
        return dict.fromkeys([*self.totals, *self._plan.files[point.index].inputs])

    def _remark(self, transition: Transition, index: int, point: Checkpoint) -> None:
        label, untraced, findings = transition.stage.label, self._plan.untraced[index], self._findings
        if transition.is_opaque:
            findings.doubt(
                f"{label} declares that it changes the results, and has no reference; only the other steps were checked"
            )
        elif transition.plugin_inputs:
            if index != point.index:
                findings.doubt(f"onnxruntime cannot run the model of {label}, so its plug-in's inputs were not checked")
        elif untraced:
            findings.doubt(f"{label} brought in {some_quoted(untraced)}, which the source has nothing to compare with")
        elif point.guessed_inputs and transition is self._plan.transitions[self.point.index]:
            findings.doubt("a step added or changed an input in a way that cannot be followed from the source's")
        elif note := transition.removal_note():
            findings.notes.append(note)

    def _explain(self, point: Checkpoint, faults: list[str], passed: int) -> None:
        """Raise for a mismatch, unless it is shown not to be the step's fault."""
        (transitions, tolerance), findings = self._span(point.index), self._findings
        name = max(faults, key=lambda name: worst(point.diffs[name]).lost_number)
        sample = max(range(len(point.samples)), key=lambda each: _severity(point.diffs[name][each]))
        diff, start = point.diffs[name][sample], self.point.samples[sample]
        feeds = only(start, transitions[0].before.inputs), only(point.samples[sample], transitions[-1].after.inputs)
        origins = [origin for each in faults if (origin := trace(transitions, each))]
        try:
            again = transitions[0].before.run([feeds[0]], self._plan.fetched[self.point.index])[0]
            if all(measure(start[origin], again[origin], EXACT).fault for origin in origins):
                findings.doubt(f'onnxruntime gives "{name}" other values on each run of the same model')
                findings.unstable = True
                return
            if self._only_spares_roundings(point, faults):
                return
            layered = compare_layers(transitions, feeds, faults, tolerance, lost=diff.lost_number)
        except (Refused, ChildDied):
            layered = LayerComparison(None, frozenset())
        effect = f'after {labels(transitions)}, "{name}" {diff.fault}'
        calibrated = any(transition.calibrates for transition in transitions)
        if (
            calibrated
            and (not self._feeds.origin or findings.has_accuracy_gate)
            and not (diff.lost_number or self._override)
        ):
            findings.doubt(f"{effect}. Values may have left the calibrated ranges", precision=True, past_bounds=True)
            findings.unstable = True
            return
        narrows = all(transition.stage.changes == "precision" for transition in transitions)
        if narrows and findings.has_accuracy_gate and not (diff.lost_number or layered.first_lost or self._override):
            findings.doubt(effect, precision=True, past_bounds=True)
            findings.unstable = True
            return
        if first := layered.first or layered.first_lost:
            what = f'changed the results: the first tensor that differs, "{first.tensor}", {first.diff.fault}'
            details = [f"{first.node} writes it"]
            if (lost := layered.first_lost) and lost.tensor != first.tensor:
                details.append(f'the first NaN or infinity is in "{lost.tensor}", which {lost.node} writes')
            if name != first.tensor:
                details.append(f'in the end "{name}" {diff.fault}')
            fix = MISMATCH_FIX
            if nodes := overflowing_nodes(transitions, self.point.samples, faults, first.tensor):
                details.insert(1, "FP16 holds no number beyond 65504; onnxruntime's CPU hides that, and a GPU does not")
                fix = (
                    f"leave the nodes whose values are too large in FP32: add {toml_value({'keep_nodes': nodes})[2:-2]}"
                )
            raise self._failure(passed, point.index, what, sample, details, fix)
        if name not in layered.covered or diff.lost_number or self._override or tolerance == EXACT:
            raise self._failure(passed, point.index, f'changed the results: "{name}" {diff.fault}', sample)
        findings.unstable = True
        findings.doubt(
            f"{effect}. Each layer alone is within that tolerance, so rounding adds up or flips a discrete decision",
            precision=any(transition.stage.changes == "precision" for transition in transitions),
            past_bounds=True,
        )

    def _only_spares_roundings(self, point: Checkpoint, faults: list[str]) -> bool:
        """Whether steps that widened a model give what it computes when nothing is rounded, and nothing overflows."""
        transitions, tolerance = self._span(point.index)
        before, after = transitions[0].before, transitions[-1].after
        origins = {name: trace(transitions, name) or "" for name in faults}
        if (
            tolerance != FP16
            or not before.has_halves
            or after.has_halves
            or set(origins.values()) - set(before.outputs)
        ):
            return False
        unrounded = before.run_unrounded([only(values, before.inputs) for values in self.point.samples])
        diffs = {
            name: [measure(want[origin], got[name], FP16) for want, got in zip(unrounded, point.samples, strict=True)]
            for name, origin in origins.items()
        }
        if any(worst(each).fault for each in diffs.values()):
            return False
        point.diffs.update(diffs)
        self._findings.moved = True
        self._findings.notes.append(
            f"{some_quoted(faults)} agrees only with the source computed without FP16 roundings"
        )
        return True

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
        self._findings.doubt(f"onnxruntime cannot {verb} the model from {label} on: {error.details[0]}")

    def _failure(
        self,
        start: int,
        stop: int,
        what: str,
        sample: int = 0,
        details: list[str] | None = None,
        fix: str = MISMATCH_FIX,
    ) -> BuildError:
        what = f"{labels(self._plan.transitions[start:stop])} {what}"
        return self._findings.failure(what, self._feeds.samples[sample], self._feeds.description, details or (), fix)


def _severity(diff: Difference) -> tuple[bool, bool, float]:
    return diff.lost_number, bool(diff.fault), diff.error if math.isfinite(diff.error) else 0
