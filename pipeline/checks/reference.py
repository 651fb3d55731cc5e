"""Checking a step against its reference: what it says, in NumPy, that the new model computes from the one before."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.api import NearTie
from pipeline.checks import agreement
from pipeline.checks.baseline import Baseline, extended, find_baseline
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.model_file import Values, only, specs
from pipeline.checks.plan import Settings
from pipeline.checks.samples import Sampler
from pipeline.checks.shapes import shapes_of
from pipeline.checks.tolerance import (
    EXACT,
    INT8,
    ROUNDING,
    Difference,
    Tolerance,
    arrays_in,
    first_fault,
    is_float,
    measure,
    rounding_of,
    worst,
)
from pipeline.checks.transition import Transition
from pipeline.checks.weights import drifted_weight
from pipeline.errors import BuildError, unknown
from pipeline.graph.dataflow import defined
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import quoted, shape_text, some_quoted

RunBefore = Callable[[Values, list[str]], Values]
"""Gives these tensors of the model before the step, for one feed."""

_FIX = "correct the step or its reference"
_MOST_TURNED = 0.005
"""The share of resized pixels that may lie so near the middle of two levels that the last bit decides."""
_FAINT = 0.02
"""Inputs that a reference scales down to below this hardly move a model's outputs."""


@dataclass(frozen=True)
class Call:
    """One run of the model before the step."""

    feed: Values
    results: Values
    rounded: dict[str, Difference]
    """The inputs for which the step's own values were fed, with their distance from the reference's."""


@dataclass(frozen=True)
class Rejection:
    """Values that do not fit their type or their meaning, in the step's model and in its reference alike."""

    what: str
    fix: str
    as_fed: bool = False
    """Whether they come straight from the inputs, so that guessed ones show nothing."""


@dataclass(frozen=True)
class Evaluation:
    """What a reference gave for one feed."""

    outputs: Values
    calls: list[Call]
    near_tie: bool
    rejections: list[Rejection]


class _Before:
    """The `before` that a reference gets. It refuses a wrong call in words that the reference's author can act on."""

    def __init__(self, transition: Transition, run: RunBefore, feed: Values) -> None:
        self._transition, self._feed = transition, feed
        self._file, self._run = transition.before, run
        self._subject = f"the reference of {transition.stage.label}"
        self.inputs, self.outputs = specs(self._file.inputs), specs(self._file.outputs)
        self.metadata = {entry.key: entry.value for entry in self._file.model.metadata_props}
        self.calls: list[Call] = []
        self.rejections: list[Rejection] = []
        self.failure: Refused | ChildDied | None = None

    def __call__(
        self, inputs: Mapping[str, Any], tensors: Sequence[str] | None = None, *, within: Mapping[str, Any] = {}
    ) -> Values:
        feed = self._checked(inputs)
        own = self._own_values(feed, within)
        rounded = {name: measure(feed[name], value, EXACT) for name, value in own.items()}
        feed |= own
        names = self._file.ends if tensors is None else [tensors] if isinstance(tensors, str) else list(tensors)
        for name in names:
            if not self._file.has(name):
                raise unknown("tensor", name, defined(self._file.model.graph), named_by=self._subject)
        try:
            results = self._run(feed, names)
        except (Refused, ChildDied) as failure:
            self.failure = failure
            raise
        self.calls.append(Call(feed, {name: results[name] for name in names}, rounded))
        return deepcopy(self.calls[-1].results)

    def reject(self, what: str, fix: str, *, as_fed: bool = False) -> None:
        self.rejections.append(Rejection(what, fix, as_fed))

    def _own_values(self, feed: Values, within: Mapping[str, Any]) -> Values:
        """The step's values for these inputs, where they are near enough. The model would amplify the difference."""
        try:
            found = _in_place_of(self._transition, self._feed, within) if within else {}
        except (Refused, ChildDied):  # the comparison reports that
            return {}
        near = (name for name, value in found.items() if _is_within(feed[name], value, within[name]))
        return {name: found[name].astype(feed[name].dtype) for name in near}

    def _checked(self, inputs: Mapping[str, Any]) -> Values:
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.inputs):
            given = quoted(map(str, inputs)) if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
            raise BuildError(
                f"{self._subject} feeds {given or 'nothing'} to the model before the step, "
                f"which takes {quoted(self.inputs)}",
                fix="call before() with a dict that has an array for each of those inputs",
            )
        feed = {}
        for name, spec in self.inputs.items():
            feed[name] = inputs[name] if spec.dtype is None else np.asarray(inputs[name])
            if spec.dtype is None:
                continue
            array = feed[name]
            castable = np.can_cast(array.dtype, spec.dtype, "same_kind") or (
                is_float(spec.dtype) and is_float(array.dtype)
            )
            if not could_equal(array.shape, spec.shape) or not (castable or array.dtype.kind + spec.dtype.kind == "iu"):
                raise BuildError(
                    f'{self._subject} feeds "{name}" {array.dtype} {list(array.shape)}, '
                    f"and the model before the step takes {spec.dtype} {shape_text(spec.shape)}",
                    fix=_FIX,
                )
            with np.errstate(all="ignore"):
                feed[name] = array.astype(spec.dtype, order="C")
        return feed


def evaluate(transition: Transition, run: RunBefore, feed: Values) -> Evaluation:
    """What the step's reference says that the model gives for `feed`. Raises `Refused` or `ChildDied` as `run` does."""
    assert transition.reference
    before = _Before(transition, run, feed)
    try:
        with np.errstate(all="ignore"):
            returned = transition.reference.expected(before, deepcopy(feed))
    finally:
        if before.failure:  # whatever the reference made of it
            raise before.failure from None
    outputs = _checked_outputs(transition, returned)
    return Evaluation(outputs, before.calls, isinstance(returned, NearTie), before.rejections)


def _checked_outputs(transition: Transition, returned: object) -> Values:
    after, subject = transition.after, f"the reference of {transition.stage.label}"
    if not isinstance(returned, Mapping):
        raise BuildError(
            f"{subject} returned {'nothing' if returned is None else f'a {type(returned).__name__}'}",
            fix=f"return a dict with an array for each of the outputs {quoted(after.outputs)}",
        )
    if set(returned) != set(after.outputs) and not after.foreign_nodes:
        raise BuildError(
            f"{subject} gives {quoted(map(str, returned)) or 'nothing'}, "
            f"and the step's model gives {quoted(after.outputs)}",
            fix=_FIX,
        )
    outputs = only(returned, after.ends)
    for name, value in outputs.items():
        if name in after.outputs and (dtype := dtype_of(after.outputs[name])) is not None:
            outputs[name] = _as_output(value, dtype, f'{subject} gives "{name}"')
    return outputs


def _as_output(value: Any, dtype: np.dtype[Any], what: str) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind in "OUS" and dtype.kind != "O":
        raise BuildError(f"{what} as a {type(value).__name__}, which is no array of numbers", fix=_FIX)
    with np.errstate(all="ignore"):  # NumPy slips into float64 at the least excuse
        return array.astype(dtype) if array.dtype == np.float64 and is_float(dtype) else array


class ReferenceCheck:
    """Compares one step's model with its reference, on the inputs on which the reference works."""

    def __init__(self, transition: Transition, sampler: Sampler, settings: Settings) -> None:
        """Evaluates the reference, so that the steps before can be checked on what it feeds their model."""
        self._transition, self._seed, self._override = transition, settings.seed, settings.override
        self._label, self._after = transition.stage.label, transition.after
        self._evaluations: dict[int, tuple[Values, Evaluation]] = {}
        self.attempted: list[dict[str, list[int]]] = []
        """The shapes in which the model before the step was fed, whether it ran or not."""
        self.tried_test_tensors = False
        """Whether the new nodes were also compared on the step's own test tensors, and so were their inputs."""
        transition.before.prunable = True
        subject = "the source" if transition.before.sha256 else f"the model before {self._label}"
        self.baseline = self._find_baseline(sampler, subject)
        self.passed_feeds = [call.feed for call in self.calls]
        """What the model before the step was fed. These are real inputs if the reference's were."""
        if isinstance(self.baseline, Baseline):
            self.baseline = self._extended(self.baseline, sampler)

    @property
    def calls(self) -> list[Call]:
        return [call for _, evaluation in self._evaluated() for call in evaluation.calls]

    def compare(self) -> Cases[tuple[list[Values], list[Values], dict[str, Difference]] | None]:
        """Returns the model's results, the reference's, and the errors. None if it cannot tell."""
        if isinstance(self.baseline, Case):
            # With no input to try, a step can still be caught leaving a model that does not load.
            if not self._transition.before.load_failure() and (refusal := self._after.load_failure()):
                yield self._refused(refusal, {})
            yield self.baseline
            return None
        feeds, evaluations = zip(*self._evaluated(), strict=True)
        for feed, evaluation in self._evaluated():
            yield from self._rejected(feed, evaluation)
        expected = [each.outputs for each in evaluations]
        names = [name for name in self._after.ends if name in expected[0]]
        invented = self._test_tensors(evaluations[0])
        pinned = {name: self._successor(name) for tensors in invented for name in tensors}
        cases = []
        try:
            self._after.require_loadable()
            actual = self._after.run(feeds, [*names, *pinned.values()])
            on_feeds = map(self._compare_feed, feeds, evaluations, actual)
            on_trunk = self._compare_trunk(feeds[0], evaluations[0], actual[0], pinned)
            on_invented = (self._compare_invented(feeds[0], evaluations[0], each, pinned) for each in invented)
            for case in filter(None, itertools.chain(on_feeds, on_trunk, on_invented)):
                yield case
                cases.append(case)
        except (Refused, ChildDied) as failure:
            yield self._refused(failure, feeds[failure.sample if isinstance(failure, Refused) else 0])
            return None
        if self._transition.stage.changes == "precision":
            if not self._override and (fault := drifted_weight(self._transition, self._after.ends)):
                yield self._fault(f"changed the results: {fault}", feeds[0])
            if self._transition.tolerance == INT8:
                steps = [self._transition]
                yield from agreement.compare_decisions(steps, self.baseline.feeds, expected, actual, self._override)
        if not cases or names != self._after.ends:
            why = "onnxruntime lacks one of its operators" if cases else "near-ties left no sample to compare"
            finding = Finding.NO_RUNTIME if cases else Finding.GAP
            fix = "" if cases else 'add verify = { inputs = "real.npz" }, with samples whose results are clear'
            yield Case(finding, f"{self._label} could not be judged by its reference: {why}", fix=fix)
            return None
        self.tried_test_tensors = bool(invented)
        also = ", on invented tensors too" if invented else ""
        yield Case(Finding.NOTE, f"{self._label} agrees with its reference{also}")
        return actual, expected, {name: worst([case.differences[name] for case in cases]) for name in names}

    def _rejected(self, feed: Values, evaluation: Evaluation) -> Iterator[Case]:
        assert isinstance(self.baseline, Baseline)
        is_real = bool(self.baseline.feeds.origin)
        unless = "" if is_real else "; or, if no real input is like the guessed one, give ranges or inputs in verify"
        for each in evaluation.rejections:
            if is_real or not each.as_fed:
                yield replace(self._fault(each.what, feed), fix=each.fix + unless)

    def _find_baseline(self, sampler: Sampler, subject: str) -> Baseline | Case:
        try:
            return find_baseline(self._evaluate, self._after.ends, sampler, subject)
        except BuildError:
            if not self._transition.before.foreign_nodes:
                raise
            return Case(Finding.NO_RUNTIME, f"the reference of {self._label} needs an operator that onnxruntime lacks")

    def _extended(self, baseline: Baseline, sampler: Sampler) -> Baseline:
        """The baseline with more inputs, where its own would let a fault through."""
        if baseline.feeds.origin and self._transition.frees_axes:  # real samples often have the old sizes
            tries = (extended(baseline, self._evaluate, feeds) for feeds in sampler.guesses())
            return next((each for each in tries if each is not baseline), baseline)
        return extended(baseline, self._evaluate, sampler.as_pixels(baseline.feeds)) if self._is_faint() else baseline

    def _evaluate(self, feeds: list[Values]) -> list[Values]:
        self._evaluations |= {id(feed): (feed, evaluate(self._transition, self._run_before, feed)) for feed in feeds}
        return [feed | self._evaluations[id(feed)][1].outputs for feed in feeds]

    def _run_before(self, feed: Values, names: list[str]) -> Values:
        self.attempted.append(shapes_of(feed))
        return self._transition.before.run([feed], names, keep=True)[0]

    def _evaluated(self) -> Iterator[tuple[Values, Evaluation]]:
        feeds = self.baseline.feeds.samples if isinstance(self.baseline, Baseline) else []
        return (self._evaluations[id(feed)] for feed in feeds)

    def _is_faint(self) -> bool:
        fed = [array for call in self.calls for array in arrays_in(list(call.feed.values())) if array.dtype.kind == "f"]
        return any(0 < np.abs(array).max(initial=0) < _FAINT for array in fed)

    def _strict(self, actual: Any) -> Tolerance:
        """What the step's own nodes may add, however coarse the rest of the model is."""
        if self._override or self._transition.stage.changes == "nothing":
            return self._override or EXACT
        return max(map(rounding_of, arrays_in(actual)), default=ROUNDING)

    def _diffs(self, expected: Values, actual: Values, tolerance: Tolerance | None = None) -> dict[str, Difference]:
        return {
            name: measure(want, actual[name], tolerance or self._strict(actual[name]))
            for name, want in expected.items()
        }

    def _compare_feed(self, feed: Values, evaluation: Evaluation, actual: Values) -> Case | None:
        """None if a near-tie keeps this feed from telling."""
        diffs = self._diffs(evaluation.outputs, actual)
        fault = first_fault(diffs)
        if not fault:
            rounded = {name: diff for call in evaluation.calls for name, diff in call.rounded.items()}
            return Case(Finding.COMPARED, differences=rounded | diffs)
        if evaluation.near_tie:
            return None
        boundary, boundary_fault = self._boundary(feed, evaluation)
        if boundary and not boundary_fault:
            # The model amplifies the rounding of the step's new first nodes, so let the reference go on from them.
            again = evaluate(self._transition, lambda fed, names: self._run_before(fed | boundary, names), feed)
            retried = self._diffs(again.outputs, actual)
            if not first_fault(retried):
                return Case(
                    Finding.COMPARED, differences=self._diffs(boundary, evaluation.calls[0].feed, EXACT) | retried
                )
        tolerance = max(self._transition.tolerance, self._after.arithmetic)
        same_shapes = all(
            np.shape(want) == np.shape(actual[name])
            for name, want in evaluation.outputs.items()
            if isinstance(want, np.ndarray)
        )
        if not self._override and not boundary_fault and self._transition.stage.changes != "nothing":
            diffs = self._diffs(evaluation.outputs, actual, tolerance)
            if not first_fault(diffs) and (tolerance != INT8 or self._transition.stage.changes == "precision"):
                return Case(Finding.COMPARED, differences=diffs)
        # In a batch, a dynamic quantizer's ranges and a random node's draws depend on the other samples.
        coupled = len(evaluation.calls) > 1 and (self._after.arithmetic == INT8 or self._after.random_outputs)
        if coupled and (same_shapes or self._after.random_outputs):
            beyond_int8 = first_fault(self._diffs(evaluation.outputs, actual, self._override or INT8))
            finding = Finding.DIFFERENCE if beyond_int8 and not self._after.random_outputs else Finding.GAP
            text = f"after {self._label}, {fault}; the samples of a batch affect each other's rounding or draws"
            fix = "" if self._after.random_outputs else "set the batch before quantize"
            return Case(finding, text, fix=fix, differences=diffs, feed=feed)
        return self._fault(f"disagrees with its reference: {fault}", feed, [boundary_fault] if boundary_fault else [])

    def _boundary(self, feed: Values, evaluation: Evaluation) -> tuple[Values, str]:
        """What the step's model computes in place of the old inputs, and how that differs from the reference."""
        if len(evaluation.calls) != 1:
            return {}, ""
        boundary = _in_place_of(self._transition, feed, evaluation.calls[0].feed)
        fed = only(evaluation.calls[0].feed, boundary)
        if self._transition.stage.changes != "nothing":
            rounded = {
                name: boundary[name].astype(fed[name].dtype)
                for name in boundary
                if _rounds_alike(fed[name], boundary[name])
            }
            boundary, fed = boundary | rounded, fed | rounded
        fault = first_fault(self._diffs(fed, boundary))
        return boundary, fault and f"in place of the old input, {fault}"

    def _test_tensors(self, evaluation: Evaluation) -> list[Values]:
        assert self._transition.reference
        if len(evaluation.calls) != 1:
            return []
        read, rng = evaluation.calls[0].results, np.random.default_rng(self._seed)
        invented = list(self._transition.reference.test_tensors(deepcopy(read), rng))
        if not all(isinstance(each, Mapping) and each.keys() <= read.keys() for each in invented):
            raise BuildError(
                f"the test_tensors of {self._label} gave something other than values for {some_quoted(read)}",
                fix="yield dicts that have an array for some of those tensors",
            )
        return [{name: np.asarray(value, read[name].dtype) for name, value in each.items()} for each in invented]

    def _successor(self, name: str) -> str:
        if (successor := self._transition.successor(name)) is None:
            raise BuildError(
                f'the test_tensors of {self._label} give "{name}", which the step\'s model no longer has',
                fix="keep that tensor's name, or list its new name in the Report's renamed",
            )
        return successor

    def _compare_trunk(
        self, feed: Values, evaluation: Evaluation, actual: Values, pinned: Mapping[str, str]
    ) -> Iterator[Case]:
        """The new nodes may hide a fault in what they read, as an NMS does that finds nothing."""
        expected = {new: evaluation.calls[0].results[old] for old, new in pinned.items()}
        if fault := first_fault(self._diffs(expected, actual)):
            yield self._fault(f"changed the results: {fault}", feed)

    def _compare_invented(
        self, feed: Values, first: Evaluation, tensors: Values, pinned: Mapping[str, str]
    ) -> Case | None:
        evaluation = evaluate(self._transition, lambda *_: first.calls[0].results | tensors, feed)
        pins = {pinned[name]: value for name, value in tensors.items()}
        diffs = self._diffs(evaluation.outputs, self._after.run_pinned(feed, pins, list(evaluation.outputs)))
        fault = first_fault(diffs)
        if fault and not evaluation.near_tie:
            details = [f"with invented values for {some_quoted(tensors)}"]
            return self._fault(f"disagrees with its reference: {fault}", feed, details)
        return None if fault else Case(Finding.COMPARED, differences=diffs)

    def _refused(self, failure: Refused | ChildDied, feed: Values) -> Case:
        if isinstance(failure, ChildDied):
            return self._fault(f"left a model on which onnxruntime {failure}", feed)
        verb = "run" if failure.loaded else "load"
        if not failure.lacks_operator:
            return self._fault(f"left a model that onnxruntime cannot {verb}", feed, failure.details)
        text = f"onnxruntime cannot {verb} the model from {self._label} on: {failure.details[0]}"
        return Case(Finding.NO_RUNTIME, text)

    def _fault(self, what: str, feed: Values, details: Sequence[str] = ()) -> Case:
        fed = self.baseline.feeds.description if isinstance(self.baseline, Baseline) else "nothing"
        return Case(Finding.FAULT, f"{self._label} {what}", details=details, fix=_FIX, feed=feed, fed=fed)


def _in_place_of(transition: Transition, feed: Values, inputs: Collection[str]) -> Values:
    """What the step's model computes from `feed` in place of these inputs of the model before it."""
    after = transition.after
    places: dict[str, str] = {}
    for node in transition.before.model.graph.node:
        successor = after.producers.get(transition.successor(node.output[0]) or "") if node.output else None
        if successor and successor.op_type == node.op_type:
            pairs = zip(node.input, successor.input, strict=False)
            places |= {old: new for old, new in pairs if old in inputs and new in after.producers}
    values = after.run([feed], list(places.values()), keep=True)[0]
    return {old: values[new] for old, new in places.items()}


def _is_within(expected: Any, actual: Any, limit: Any) -> bool:
    if np.shape(expected) != np.shape(actual):
        return False
    return bool((np.abs(expected.astype(np.float64) - actual) <= limit).all())


def _rounds_alike(expected: Any, actual: Any) -> bool:
    """Whether two images of bytes differ only as two roundings of the same values do: rarely, and by one level."""
    if not (isinstance(expected, np.ndarray) and expected.dtype in (np.uint8, np.int8) and actual.dtype.kind in "iu"):
        return False
    if expected.shape != actual.shape or not expected.size:
        return False
    steps = np.abs(expected.astype(np.int64) - actual)
    return bool(steps.max() <= 1 and steps.mean() <= _MOST_TURNED)
