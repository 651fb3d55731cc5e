"""Comparing the files of a chain from the source to the artifact, and naming the step at fault.

While all is well, only the plan's checkpoints are run. After a mismatch or a refusal, so are the files in between.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipeline.checks import agreement
from pipeline.checks.baseline import Baseline
from pipeline.checks.cases import Case, Finding
from pipeline.checks.guess import complete_feed
from pipeline.checks.locate import LayerComparison, compare_layers, overflowing_nodes
from pipeline.checks.model_file import Values, only
from pipeline.checks.plan import CheckPlan, Settings
from pipeline.checks.resizing import beyond_gate, comes_with_size
from pipeline.checks.tolerance import EXACT, FP16, INT8, Difference, Tolerance, measure, worst
from pipeline.checks.transition import INTERFACE_FIX, Transition, coarsest, labels, trace
from pipeline.checks.weights import drifted_weight
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_value

_MISMATCH_FIX = (
    'correct the step; if the change is meant, declare it with changes = "..." or a reference, '
    "or allow it with rtol and atol in verify"
)
_REFERENCE_FIX = 'give the step a reference, or declare changes = "results"'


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
        self, plan: CheckPlan, baseline: Baseline, settings: Settings, earlier: Mapping[str, Difference]
    ) -> None:
        """`earlier` has the errors that the first file's tensors have already."""
        self._plan, self._feeds, self._settings = plan, baseline.feeds, settings
        self._override = settings.override
        self.point = Checkpoint(0, baseline.samples)
        """The last file that was accepted."""
        self.expected = baseline.samples
        """The first file's values, under the names that they have at that point."""
        self.totals = {name: earlier.get(name, Difference()) for name in plan.compared[0]}
        """The errors and tolerances up to that point, added up, of the tensors that were compared all the way."""

    @property
    def finished(self) -> bool:
        return self.point.index == len(self._plan.transitions)

    def run(self) -> Iterator[Case]:
        planned = self._plan.checkpoints(split_by_tolerance=not self._override)
        pending, tried, passed = deque(planned), 0, 0
        refusals: list[tuple[int, Refused, bool]] = []
        while pending:
            stop = pending.popleft()
            feeds, expected = self._feeds_for(stop)
            guessed_inputs = any(name not in values for values in expected for name in self._plan.files[stop].inputs)
            outcome = self._attempt(stop, feeds, expected, guessed_inputs)
            diffs = outcome.diffs if isinstance(outcome, Checkpoint) else {}
            faults = [name for name in diffs if worst(diffs[name]).fault]
            if stop > tried + 1 and (faults or not isinstance(outcome, Checkpoint)):
                pending.extendleft(range(stop, tried, -1))
                continue
            tried = stop
            if isinstance(outcome, ChildDied):
                yield self._fault(stop - 1, stop, f"left a model on which onnxruntime {outcome}")
                return
            if isinstance(outcome, Refused):
                refusals.append((stop, outcome, guessed_inputs))
                continue
            if faults:
                case, guessed = self._diagnose(outcome, faults, passed), not self._feeds.origin
                by_size = guessed and comes_with_size(self._plan.files[stop], outcome.samples, diffs)
                yield beyond_gate(case) if by_size and case.finding == Finding.DRIFT else case
            refusals, passed = [], stop
            if not self._override or stop in planned:  # the user's tolerance is for all steps together
                yield from self._accept(outcome)
        if refusals:
            yield self._refused(refusals)

    def _feeds_for(self, stop: int) -> tuple[list[Values], list[Values]]:
        plan = self._plan
        expected = [plan.carry(values, self.point.index, stop) for values in self.point.samples]
        return [complete_feed(plan.files[stop], plan.shapes[stop], v, self._settings.seed) for v in expected], expected

    def _attempt(
        self, stop: int, feeds: list[Values], expected: list[Values], guessed_inputs: bool
    ) -> Checkpoint | Refused | ChildDied:
        file = self._plan.files[stop]
        try:
            if self._settings.is_proved and expected[0].keys() >= {*file.inputs, *self._plan.fetched[stop]}:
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

    def _accept(self, point: Checkpoint) -> Iterator[Case]:
        start, plan = self.point.index, self._plan
        transitions, _ = self._span(point.index)
        for index, transition in enumerate(transitions, start + 1):
            keeps_weights = not (transition.stage.changes == "results" or self._override or point.guessed_inputs)
            if fault := transition.undeclared_retyping() or (
                keeps_weights and drifted_weight(transition, plan.compared[index])
            ):
                yield self._fault(index - 1, index, f"changed the results: {fault}")
            if fault := transition.undeclared_selection():
                yield self._fault(index - 1, index, fault, fix=INTERFACE_FIX)
            yield from self._unfollowed(transition, index, point)
        if point.diffs and coarsest(transitions) == INT8:
            expected = [only(values, point.diffs) for values in self._feeds_for(point.index)[1]]
            yield from agreement.compare_decisions(transitions, self._feeds, expected, point.samples, self._override)
        diffs = {name: worst(each) for name, each in point.diffs.items()}
        yield Case(Finding.COMPARED, differences=diffs)
        earlier = {name: self.totals.get(trace(transitions, name) or "") for name in diffs}
        self.totals = {
            name: Difference(total.error + diffs[name].error, total.allowed + diffs[name].allowed)
            for name, total in earlier.items()
            if total
        }
        carried = {*self.totals, *plan.files[point.index].inputs}
        self.expected = [only(plan.carry(values, start, point.index), carried) for values in self.expected]
        self.point = point

    def _unfollowed(self, transition: Transition, index: int, point: Checkpoint) -> Iterator[Case]:
        """What could not be followed through a step."""
        label, untraced = transition.stage.label, self._plan.untraced[index]
        if transition.is_opaque:
            text = f"{label} declares that it changes the results, and has no reference"
            yield Case(Finding.DECLARED, f"{text}; only the other steps were checked")
        elif transition.plugin_inputs:
            if index != point.index:
                text = f"onnxruntime cannot run the model of {label}, so its plug-in's inputs were not checked"
                yield Case(Finding.GAP, text, fix="put the step last")
        elif untraced:
            text = f"{label} brought in {some_quoted(untraced)}, which the source has nothing to compare with"
            yield Case(Finding.GAP, text, fix=_REFERENCE_FIX)
        elif point.guessed_inputs and transition is self._plan.transitions[self.point.index]:
            text = "a step added or changed an input in a way that cannot be followed from the source's"
            yield Case(Finding.GAP, text, fix=_REFERENCE_FIX)

    def _diagnose(self, point: Checkpoint, faults: list[str], passed: int) -> Case:
        """The cause of a mismatch in the tensors `faults`, which arose after the file `passed`."""
        transitions, tolerance = self._span(point.index)
        name = max(faults, key=lambda name: worst(point.diffs[name]).lost_number)
        sample = max(range(len(point.samples)), key=lambda each: _severity(point.diffs[name][each]))
        diff, start = point.diffs[name][sample], self.point.samples[sample]
        feeds = only(start, transitions[0].before.inputs), only(point.samples[sample], transitions[-1].after.inputs)
        origins = [origin for each in faults if (origin := trace(transitions, each))]
        try:
            again = transitions[0].before.run([feeds[0]], self._plan.fetched[self.point.index])[0]
            if all(measure(start[origin], again[origin], EXACT).fault for origin in origins):
                text = f'onnxruntime gives "{name}" other values on each run of the same model'
                return Case(Finding.UNREPEATABLE, text, fix="set rtol and atol in verify to how far they may vary")
            if self._only_spares_roundings(point, faults):
                text = f"{some_quoted(faults)} agrees only with the source computed without FP16 roundings"
                return Case(Finding.COMPARED, text, differences={name: diff})
            layered = compare_layers(transitions, feeds, faults, tolerance, lost=diff.lost_number)
        except (Refused, ChildDied):
            layered = LayerComparison(None, frozenset())

        case = self._fault(passed, point.index, f'changed the results: "{name}" {diff.fault}', sample)
        effect = f'after {labels(transitions)}, "{name}" {diff.fault}'
        may_be_rounding = not (diff.lost_number or self._override or tolerance == EXACT)
        calibrated = any(transition.calibrates for transition in transitions)
        narrowing = [transition.stage.changes == "precision" for transition in transitions]
        drift = replace(case, finding=Finding.DRIFT, fix="", narrows=any(narrowing))
        if may_be_rounding and calibrated and not self._feeds.origin:
            return replace(drift, text=f"{effect}. Values may have left the calibrated ranges")
        if first := layered.first or layered.first_lost:
            what = f'changed the results: the first tensor that differs, "{first.tensor}", {first.diff.fault}'
            details, fix = [f"{first.node} writes it"], _MISMATCH_FIX
            if nodes := overflowing_nodes(transitions, self.point.samples, faults, first.tensor):
                details.append("FP16 holds no number beyond 65504; onnxruntime's CPU hides that, and a GPU does not")
                setting = toml_value({"keep_nodes": nodes})[2:-2]
                fix = f"leave the nodes whose values are too large in FP32: add {setting}"
            if (lost := layered.first_lost) and lost.tensor != first.tensor:
                details.append(f'the first NaN or infinity is in "{lost.tensor}", which {lost.node} writes')
            if name != first.tensor:
                details.append(f'in the end "{name}" {diff.fault}')
            case = self._fault(passed, point.index, what, sample, details, fix)
        elif may_be_rounding and name in layered.covered:
            cause = "Each layer alone is within that tolerance, so rounding adds up or flips a discrete decision"
            return replace(drift, text=f"{effect}. {cause}")
        if may_be_rounding and (calibrated or all(narrowing)):
            return replace(case, finding=Finding.DRIFT, narrows=True)
        return case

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
        return True

    def _refused(self, refusals: list[tuple[int, Refused, bool]]) -> Case:
        """The artifact did not run, nor did any file since the first of `refusals`."""
        excusable = [error.lacks_operator or (guessed_inputs and error.loaded) for _, error, guessed_inputs in refusals]
        index, error, _ = refusals[excusable.index(excusable[-1])]
        verb = "run" if error.loaded else "load"
        if not excusable[-1]:
            what = f"left a model that onnxruntime cannot {verb}"
            return self._fault(
                index - 1, index, what, error.sample, error.details, "correct the step or its parameters"
            )
        label = self._plan.transitions[index - 1].stage.label
        text = f"onnxruntime cannot {verb} the model from {label} on: {error.details[0]}"
        if self._plan.transitions[index - 1].is_opaque:
            return Case(Finding.DECLARED, text)
        fix = "have the step write operators and types that onnxruntime has" if error.lacks_operator else _REFERENCE_FIX
        return Case(Finding.GAP, text, fix=fix)

    def _fault(
        self, start: int, stop: int, what: str, sample: int = 0, details: Sequence[str] = (), fix: str = _MISMATCH_FIX
    ) -> Case:
        text, feeds = f"{labels(self._plan.transitions[start:stop])} {what}", self._feeds
        return Case(Finding.FAULT, text, details=details, fix=fix, feed=feeds.samples[sample], fed=feeds.description)


def _severity(diff: Difference) -> tuple[bool, bool, float]:
    return diff.lost_number, bool(diff.fault), diff.error if math.isfinite(diff.error) else 0
