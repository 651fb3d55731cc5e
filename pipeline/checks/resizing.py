"""Running a model at the sizes that steps freed or changed, and finding the node that still holds the old size.

Exporters write the sizes that they traced with into Reshape and its kin. Such a model then crashes at another size, or
worse, runs and mixes the samples of a batch.
"""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from pipeline.checks.agreement import fitted
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.changed_axes import ChangedAxis, changed_axes
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.feed_sizes import Shapes, count_values, describe_sizes, in_words, is_costly, with_sums
from pipeline.checks.model_file import ModelFile, Values, fingerprint, only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.shapes import shapes_of
from pipeline.checks.tolerance import (
    FP16,
    ROUNDING,
    Difference,
    RelativeTolerance,
    UserTolerance,
    first_fault,
    measure,
    worst,
)
from pipeline.checks.traced_sizes import node_with_old_size
from pipeline.checks.transition import coarsest
from pipeline.graph import dataflow
from pipeline.graph.axes import is_batch_axis
from pipeline.graph.op_groups import GATHERING
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied

_MOST_VALUES = 1 << 28
_STRIDE = 64
_MUCH_FURTHER = 4
_NEEDS_ROOM = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool", "Pad", "Reshape", "STFT")
_DIFFERENT_SAMPLES = 3
_SIZING = ("Reshape", "Resize", "Upsample", "Expand")
_BATCH_FIX = (
    "change the batch with set_batch, which rewrites such sizes, or export the model with that axis dynamic; "
    'if the axis is no batch, give it a name such as "length"'
)
_SIZE_FIX = "keep the model's own size, or export it with that axis dynamic"


class SizeCheck:
    """Tries the last file of a plan at other sizes. `ends` leads from the chain's source to that file."""

    def __init__(self, plan: CheckPlan, ends: ChainEnds, override: UserTolerance | None) -> None:
        self._plan, self._ends, self._override = plan, ends, override
        self._file = plan.artifact
        self._names = [name for name in plan.ends if name not in self._file.uncomputable]
        if added := [index for index, step in enumerate(plan.transitions, 1) if step.plugin_inputs]:
            # The source has the trunk that feeds a plug-in, but not the nodes in between.
            unknown_to_source = self._file.uncomputable | {name for index in added for name in plan.untraced[index]}
            self._names = [name for name in plan.compared[-1] if name not in unknown_to_source]
        self.axes = changed_axes(plan)
        self.tried: list[str] = []
        """The sizes that were run, in words."""
        self.runs: list[Values] = []
        """The feed of each, with the results."""
        self._usual: Sequence[Values] = ()
        """The feeds on which the model was compared in full."""

    def try_freed_axes(self, feeds: Sequence[Values]) -> Iterator[Case]:
        """Run each freed axis at a larger size and at a smaller. `feeds` have the source's sizes."""
        self._learn_old_sizes(feeds[0])
        batch = {axis: axis.old or 1 for axis in self.axes if axis.is_free and axis.is_batch}
        others = {axis: axis.old or 1 for axis in self.axes if axis.is_free and not axis.is_batch}
        if batch:
            larger = [{axis: old * times for axis, old in batch.items()} for times in (_DIFFERENT_SAMPLES, 2)]
            yield from self.try_shapes(feeds, self._first_cheap(feeds[0], larger))
            if max(batch.values()) > 1:
                yield from self.try_shapes(feeds, self._with_sizes(feeds[0], dict.fromkeys(batch, 1)))
        if others:
            yield from self._try_lengths(feeds, others)

    def _try_lengths(self, feeds: Sequence[Values], old: Mapping[ChangedAxis, int]) -> Iterator[Case]:
        """A crash is a fault, unless it is at a limit that any export of the model has, and the other side runs."""
        first = feeds[0]
        doubled = {axis: size * 2 for axis, size in old.items()}
        next_up = {axis: size + _stride(size) for axis, size in old.items()}
        larger = self._first_cheap(first, [doubled, next_up])
        smaller = self._with_sizes(first, {axis: _smaller(size) for axis, size in old.items()})
        if count_values(larger) > _MOST_VALUES:
            yield _too_large(larger)
            return
        can_shrink = max(old.values()) > 1
        grows, shrinks = (self._runs(self.resized(feeds, each)) for each in (larger, smaller))
        limit = None
        if can_shrink and grows != shrinks:
            limit = self._own_limit(self.resized(feeds, smaller if grows else larger), is_larger=not grows)
        if limit:
            yield Case(Finding.NOTE, f"{walk.label(limit)} does not allow {in_words(smaller if grows else larger)}")
        if grows or not limit:
            yield from self.try_shapes(feeds, larger)
        if can_shrink and (shrinks or not limit):
            yield from self.try_shapes(feeds, smaller)
        # The axes of one input may be tied to each other, as in a model that takes only squares.
        for name in dict.fromkeys(axis.input for axis in old):
            symbols = dict.fromkeys(self._symbol(axis) for axis in old if axis.input == name)
            for symbol in symbols if len(symbols) > 1 else ():
                sizes = larger if grows else smaller
                alone = {axis: sizes[axis.input][axis.index] for axis in old if self._symbol(axis) == symbol}
                yield from self.try_shapes(feeds, self._with_sizes(first, alone))

    def _own_limit(self, feed: Values, *, is_larger: bool) -> onnx.NodeProto | None:
        """The failing node, if the input outgrew a table of positions, or is too small for a window or a stride."""
        node, file = self._first_failing(feed), self._file
        if node is None:
            return None
        if not is_larger:
            joins = len(file.varying.intersection(node.input)) > 1
            return node if joins or node.op_type in _NEEDS_ROOM else None
        graph = file.model.graph
        readers = [each for each in graph.node if not file.inputs.keys().isdisjoint(dataflow.reads(each))]
        follows_inputs = dataflow.downstream(graph, readers) | file.inputs.keys()
        sizing = dataflow.upstream(graph, set(node.input) - file.varying, stop=file.varying)
        lookups = (each for each in (node, *sizing) if each.op_type in {*GATHERING, "Slice"})
        cuts_table = any(each.input[0] not in follows_inputs and each.output[0] in follows_inputs for each in lookups)
        return node if cuts_table else None

    def _symbol(self, axis: ChangedAxis) -> object:
        """Equal for axes that have one size."""
        return (self._file.input_shapes[axis.input] or [])[axis.index] or (axis.index, axis.old)

    def _first_cheap(self, feed: Values, choices: Sequence[Mapping[ChangedAxis, int]]) -> Shapes:
        shapes = [self._with_sizes(feed, each) for each in choices]
        return next((each for each in shapes if not is_costly(each)), shapes[-1])

    def _with_sizes(self, feed: Values, sizes: Mapping[ChangedAxis, int]) -> Shapes:
        shapes = shapes_of(feed)
        for axis, size in sizes.items():
            shapes[axis.input][axis.index] = size
        return with_sums(self._file, shapes)

    def try_shapes(self, feeds: Sequence[Values], shapes: Shapes) -> Iterator[Case]:
        """Run the values of `feeds` in these shapes."""
        self._learn_old_sizes(feeds[0])
        self._usual = feeds
        if count_values(shapes) > _MOST_VALUES:
            yield _too_large(shapes)
        elif in_words(shapes) not in self.tried:
            yield from self.try_feed(self.resized(feeds, shapes))

    def try_where_source_runs(
        self, feeds: Sequence[Values], tries: Sequence[Values], *, is_proved: bool
    ) -> Iterator[Case]:
        """Run those of `tries` that the source takes. Each model is loaded once."""
        self._usual, expected = feeds, {}
        for index, feed in enumerate(tries):
            with suppress(Refused, ChildDied, NotComparable):
                expected[index] = self._ends.run_source(feed, self._names)
        ran = {describe_sizes(tries[index]) for index in expected}
        for text in dict.fromkeys(map(describe_sizes, tries)):
            if text not in ran:
                yield Case(Finding.NOTE, f"the source does not run at {text}")
        for index, wanted in expected.items():
            actual = yield from self._run(tries[index], wanted if is_proved else None)
            if actual:
                yield from self._compare_with_source(tries[index], actual, wanted)

    def try_second_size(self, feeds: Sequence[Values], *, is_proved: bool) -> Iterator[Case]:
        """Run the free axes that had one size throughout at another, since a converter may bake the one in."""
        seen, first = [shapes_of(only(each, self._file.inputs)) for each in (*feeds, *self.runs)], shapes_of(feeds[0])
        for resize in (lambda size: size + _stride(size), _smaller):
            shapes = shapes_of(feeds[0])
            for name, shape in shapes.items():
                stated = self._file.input_shapes[name] or []
                for at, axis in enumerate(stated):
                    if not isinstance(axis, int) and all(each[name][at] == shape[at] for each in seen):
                        shape[at] = 1 + (shape[at] == 1) if is_batch_axis(stated, at) else resize(shape[at])
            if shapes == first or is_costly(shapes):
                continue
            feed = self.resized(feeds, with_sums(self._file, shapes))
            with suppress(Refused, ChildDied, NotComparable):
                expected = self._ends.run_source(feed, self._names)
                yield from self._run(feed, expected if is_proved else None)
                return

    def _run(self, feed: Values, proved: Values | None = None) -> Cases[Values | None]:
        """`proved` are the results, where a proof spares the run."""
        if describe_sizes(feed) not in self.tried:
            self.tried.append(describe_sizes(feed))
        try:
            self.runs += [feed | proved] if proved else self._file.run([feed], self._names, keep=True)
        except (Refused, ChildDied) as failure:
            yield self.refusal(feed, failure)
            return None
        return self.runs[-1]

    def try_feed(self, feed: Values) -> Cases[tuple[Values, dict[str, Difference]]]:
        """The model's results, and their errors where those could be measured."""
        actual = yield from self._run(feed)
        if actual is None:
            return feed, {}
        yield from self.check_old_sizes(feed)
        diffs: dict[str, Difference] = {}
        try:
            if self._batch_axes(feed):
                diffs = yield from self._compare_with_singles(feed, actual)
            if not self._batch_axes(feed) or any(
                self._differs(axis, feed) for axis in self.axes if axis.is_free and not axis.is_batch
            ):
                diffs = yield from self._compare_with_source(feed, actual, self._ends.run_source(feed, self._names))
        except (Refused, ChildDied, NotComparable):
            text = f"the artifact runs at {describe_sizes(feed)}, but the source does not, so nothing was compared"
            yield Case(Finding.GAP, text, fix="give the step that changes the size a reference")
        return actual, diffs

    def source_allows(self, feed: Values) -> bool:
        """Whether the source itself, run at the batch of `feed`, gives its single results stacked."""
        if not self._batch_axes(feed):
            return True
        try:
            whole = self._ends.run_source(feed, self._names)
            singles = [self._ends.run_source(single, self._names) for single in self._singles(feed)]
        except NotComparable:
            return True
        except (Refused, ChildDied):
            return False
        tolerance = max(self._plan.source.arithmetic, ROUNDING)
        return not any(
            diff.fault for diff in self._stacking_errors(feed, singles, whole, self._names, tolerance).values()
        )

    def check_old_sizes(self, feed: Values) -> Iterator[Case]:
        """Look for an old size in the nodes. A batch has a better oracle, in the single results."""
        old = {axis: axis.old for axis in self.axes if axis.old and not axis.is_batch and self._differs(axis, feed)}
        if not old:
            return
        file, names = self._file, self._names
        feeds: list[Values | None] = [self.resized([feed], self._with_sizes(feed, old)), feed]
        if not all(axis.is_free for axis in old):  # a later step may rightly have folded the new size in
            file, names = self._plan.source, self._plan.compared[0]
            for step in reversed(self._plan.transitions):
                feeds = [each and step.feed_before(each) for each in feeds]
        before, after = feeds
        if not (before and after and before.keys() == file.inputs.keys()):
            return
        if node := node_with_old_size(file, names, before, after):
            case = self._fault(feed, "it runs, but does not treat that axis as it did", node)
            if node.op_type != "Reshape":  # a model may be meant to crop, pick or pool at that very size
                case = replace(case, finding=Finding.GAP)
            yield case

    def refusal(self, feed: Values, failure: Refused | ChildDied) -> Case:
        """The case of a model that does not run on `feed`."""
        if isinstance(failure, ChildDied):
            return self._fault(feed, f"onnxruntime {failure}", None)
        failing = self._first_failing(feed)
        return self._fault(feed, "it does not run", self._node_with_old_size(feed, failing) or failing, failure.details)

    def _compare_with_singles(self, feed: Values, actual: Values) -> Cases[dict[str, Difference]]:
        """The model's own single results have been compared with the source's already, if it takes a single sample."""
        singles = self._singles(feed)
        own = all(axis.is_free for axis in self._batch_axes(feed))
        run = self._ends.run_artifact if own else self._ends.run_source
        results = {
            key: run(single, self._names) for key, single in {fingerprint(each): each for each in singles}.items()
        }
        tolerance = max(ROUNDING, self._file.arithmetic, ROUNDING if own else coarsest(self._ends.transitions))
        diffs = self._stacking_errors(
            feed, [results[fingerprint(each)] for each in singles], actual, self._names, tolerance
        )
        yield Case(Finding.COMPARED, differences=diffs)
        if not own and any(step.quantizes for step in self._plan.transitions):
            text = "the quantized model was compared with the source on one batch only"
            fix = 'add accuracy = { inputs = "real.npz", metric = "cosine", min = 0.99 }'
            yield Case(Finding.GAP, text, fix=fix, narrows=True)
        name, diff = next(((name, diff) for name, diff in diffs.items() if diff.fault), ("", None))
        if not diff:
            yield from self._check_first_axes(feed, actual, next(iter(results.values())))
            return diffs
        effect, node = f'against the single results stacked, "{name}" {diff.fault}', self._node_with_old_size(feed)
        coarse = tolerance >= FP16 and math.isfinite(diff.error)
        if not node and (coarse or self._file.random_outputs or self._batch_axes(feed)[0].old != 1):
            text = f"at {describe_sizes(feed)}, {effect}; no node was found to hold the old size"
            if self._file.random_outputs:  # a batch gets other draws than its single samples
                yield Case(Finding.GAP, text, fix="change the batch with set_batch", feed=feed)
            else:
                case = Case(Finding.DIFFERENCE, text, feed=feed)
                yield beyond_gate(case) if own else case
        else:
            yield self._fault(feed, effect, node or self._first_mixing(feed, tolerance))
        return diffs

    def _check_first_axes(self, feed: Values, actual: Values, single: Values) -> Iterator[Case]:
        """A Reshape to [1, -1] lays the samples side by side, which looks like stacking if each has one value."""
        if any(axis.index for axis in self._batch_axes(feed)):
            return
        for name in self._names:
            old, new = (getattr(values[name], "shape", ()) for values in (single, actual))
            if old != new and old[:1] == new[:1] == (1,) and (node := self._node_with_old_size(feed)):
                yield self._fault(feed, f'"{name}" has shape {list(new)}', node)

    def _compare_with_source(self, feed: Values, actual: Values, expected: Values) -> Cases[dict[str, Difference]]:
        """The source was not made for a size that it fixes, so a mismatch there does not tell which model is wrong."""
        steps, diffs = self._ends.transitions, self._errors(expected, actual)
        yield Case(Finding.COMPARED, differences=diffs)
        fault = first_fault(diffs)
        if not fault:
            return diffs
        text = f"at {describe_sizes(feed)}, {fault}"
        if not (self.axes or coarsest(steps) >= FP16 or self._file.decisions or self._file.random_outputs):
            yield self._fault(feed, fault, None)
        elif self._usual and not self._differs_as_usual(diffs):
            yield beyond_gate(Case(Finding.DIFFERENCE, text, feed=feed))
        else:
            narrows = bool(self._usual or not self.axes) and any(step.stage.changes == "precision" for step in steps)
            yield Case(Finding.DIFFERENCE, text, narrows=narrows, feed=feed)
        return diffs

    def _errors(self, expected: Values, actual: Values) -> dict[str, Difference]:
        tolerance = self._override or max(ROUNDING, coarsest(self._ends.transitions))
        return {
            name: measure(expected[name], actual[name], fitted(tolerance, [expected[name]], self._file, name))
            for name in self._names
        }

    def _differs_as_usual(self, diffs: Mapping[str, Difference]) -> bool:
        """Whether the results are about as far off at the usual sizes, so that the size is not the cause."""
        expected = [self._ends.run_source(feed, self._names) for feed in self._usual]
        usual = list(map(self._errors, expected, self._file.run(self._usual, self._names)))
        return all(
            any(diff.error <= _MUCH_FURTHER * each[name].error for each in usual)
            for name, diff in diffs.items()
            if diff.fault
        )

    def _stacking_errors(
        self, feed: Values, singles: list[Values], actual: Values, names: Sequence[str], tolerance: RelativeTolerance
    ) -> dict[str, Difference]:
        axis = self._batch_axes(feed)[0]
        batch = feed[axis.input].shape[axis.index]
        return {
            name: measure(
                _stacked([each[name] for each in singles], actual[name], axis.old or 1, batch),
                actual[name],
                self._override or tolerance,
            )
            for name in names
            if name in self._file.varying
        }

    def _learn_old_sizes(self, feed: Values) -> None:
        self.axes = [replace(axis, old=axis.old or feed[axis.input].shape[axis.index]) for axis in self.axes]

    def _differs(self, axis: ChangedAxis, feed: Values) -> bool:
        return axis.old is not None and feed[axis.input].shape[axis.index] != axis.old

    def _batch_axes(self, feed: Values) -> list[ChangedAxis]:
        return [axis for axis in self.axes if axis.is_batch and self._differs(axis, feed)]

    def _singles(self, feed: Values) -> list[Values]:
        """The feed in pieces of the old batch size. The last piece is filled up with repeats."""
        axes = self._batch_axes(feed)
        size, pieces = axes[0].old or 1, []
        for start in range(0, feed[axes[0].input].shape[axes[0].index], size):
            pieces.append(dict(feed))
            for axis in axes:
                pieces[-1][axis.input] = feed[axis.input].take(range(start, start + size), axis.index, mode="wrap")
        return pieces

    def resized(self, feeds: Sequence[Values], shapes: Shapes) -> Values:
        """The first feed in other shapes. A larger batch gets different samples, and so do floats on other axes."""
        feed = dict(feeds[0])
        batch_axes = {axis.input: axis.index for axis in self.axes if axis.is_batch}
        for name, shape in shapes.items():
            value, batch_axis = feed[name], batch_axes.get(name, 0)
            if value.ndim and shape[batch_axis] > value.shape[batch_axis]:
                alike = [each[name] for each in feeds if each[name].shape == value.shape]
                alike += [np.roll(value, turn * (value.size // _DIFFERENT_SAMPLES + 1)) for turn in (1, 2)]
                value = np.concatenate(alike[:_DIFFERENT_SAMPLES], batch_axis)
            for index, size in enumerate(shape):
                if size > value.shape[index] and value.dtype.kind == "f":
                    value = np.concatenate([value, np.roll(value, value.size // _DIFFERENT_SAMPLES + 1)], index)
                value = value.take(range(size), index, mode="wrap") if value.size else np.zeros(shape, value.dtype)
            feed[name] = value
        return feed

    def _runs(self, feed: Values, names: Sequence[str] | None = None) -> bool:
        try:
            self._file.run_pinned(feed, {}, names or self._names)
        except (Refused, ChildDied):
            return False
        return True

    def _nodes(self) -> list[onnx.NodeProto]:
        return dataflow.upstream(self._file.model.graph, self._names)

    def _first_failing(self, feed: Values) -> onnx.NodeProto | None:
        nodes = self._nodes()

        def fails_by(index: int) -> bool:
            read = {name for node in nodes[: index + 1] for name in dataflow.reads(node)}
            return not self._runs(
                feed, [name for node in nodes[: index + 1] for name in node.output if name and name not in read]
            )

        index = bisect.bisect_left(range(len(nodes)), True, key=fails_by)
        return nodes[index] if index < len(nodes) else None

    def _node_with_old_size(self, feed: Values, failing: onnx.NodeProto | None = None) -> onnx.NodeProto | None:
        """The first node, before the `failing` one, whose result keeps an axis's old size or moves the new one."""
        nodes = self._nodes()
        nodes = [node for node in nodes[: nodes.index(failing) if failing else None] if node.op_type in _SIZING]
        names = list(dict.fromkeys(name for node in nodes for name in (node.input[0], node.output[0])))
        as_before = self.resized([feed], self._with_sizes(feed, {axis: axis.old for axis in self.axes if axis.old}))
        with suppress(Refused, ChildDied):
            old, new = (self._file.run_pinned(each, {}, names) for each in (as_before, feed)) if names else ({}, {})
            for node in nodes:
                shapes = [values[name].shape for name in (node.input[0], node.output[0]) for values in (old, new)]
                for index, (was, given, wrote, writes) in enumerate(zip(*shapes, strict=False)):
                    keeps_old_size = given != was and writes == wrote == was
                    if keeps_old_size or (
                        index == 0 and given == was == wrote == 1 != writes and node.op_type == "Reshape"
                    ):
                        return node
        return None

    def _first_mixing(self, feed: Values, tolerance: RelativeTolerance) -> onnx.NodeProto | None:
        names = [name for node in self._nodes() for name in node.output if name in self._file.varying]
        with suppress(Refused, ChildDied):
            whole, *singles = (self._file.run_pinned(each, {}, names) for each in (feed, *self._singles(feed)))
            diffs = self._stacking_errors(feed, singles, whole, names, tolerance)
            return next((self._file.producers[name] for name in names if diffs[name].fault), None)
        return None

    def _fault(self, feed: Values, effect: str, node: onnx.NodeProto | None, words: Sequence[str] = ()) -> Case:
        resized = [axis for axis in self.axes if self._differs(axis, feed)]
        steps = " and ".join(dict.fromkeys(axis.step for axis in resized))
        cause = (
            f"{steps} changed a size that the model depends on"
            if steps
            else "the artifact fails at a size that it declares"
        )
        place = f"; {walk.label(node)} {'holds the old size' if steps else 'allows no such size'}" if node else ""
        fix = _BATCH_FIX if any(axis.is_batch for axis in resized) else _SIZE_FIX
        fix = fix if steps else "give the steps, verify and the backend's options sizes that the model takes"
        details = [f"at {describe_sizes(feed)}, {effect}", *words]
        return Case(Finding.FAULT, f"{cause}{place}", details=details, fix=fix, feed=feed, fed=describe_sizes(feed))


def _stride(size: int) -> int:
    """Many models need a multiple of some power of two, which the traced size then is."""
    return math.gcd(size, _STRIDE)


def _smaller(size: int) -> int:
    """About half, and a multiple of the same stride if there is such a size."""
    stride = _stride(size)
    return -(-size // 2 // stride) * stride if size > stride else max(size // 2, 1)


def _too_large(shapes: Shapes) -> Case:
    text = f"{in_words(shapes)} was not tried: that is more than {_MOST_VALUES:,} values"
    return Case(Finding.GAP, text, fix="declare and name only smaller sizes")


def comes_with_size(file: ModelFile, samples: Sequence[Values], diffs: Mapping[str, Sequence[Difference]]) -> bool:
    """Whether a tensor is far off at one size and right at another. After a decision that may be chance."""
    sizes = [describe_sizes(only(values, file.inputs)) for values in samples]
    for name in diffs.keys() - dataflow.downstream(file.model.graph, file.decisions):
        pairs = list(zip(sizes, diffs[name], strict=True))
        errors = [worst([diff for at, diff in pairs if at == size]) for size in set(sizes)]
        least = min((diff.error for diff in errors if not diff.fault), default=math.inf)
        if any(diff.fault and diff.error > _MUCH_FURTHER * least for diff in errors):
            return True
    return False


def beyond_gate(case: Case) -> Case:
    """A difference that comes with a size. An accuracy gate runs the sizes of its own data, and so cannot accept it."""
    fix = "correct the steps, or fix that axis with set_input_shapes; rtol and atol in verify can accept the difference"
    details = [*case.details, "it is within the bounds at another size"]
    return replace(case, finding=Finding.FAULT, details=details, fix=fix)


def _stacked(parts: list[Any], actual: Any, old: int, batch: int) -> Any:
    """The single results in one, along the batch axis that fits `actual`, if one does."""
    if isinstance(parts[0], list):
        if len(actual) == len(parts[0]) and all(isinstance(item, np.ndarray) for item in actual):
            return [_stacked(list(items), whole, old, batch) for *items, whole in zip(*parts, actual, strict=False)]
        return [item for part in parts for item in part][: len(actual)]
    if not isinstance(parts[0], np.ndarray):
        return parts[0]
    choices: list[Array] = []
    for axis in [axis for axis, size in enumerate(parts[0].shape) if size == old]:
        with suppress(ValueError):
            choices.append(np.concatenate(parts, axis).take(range(batch), axis))
    for join in (np.concatenate, np.stack):  # rows of several samples in one axis, or a squeezed batch
        with suppress(ValueError):
            choices.append(join(parts))
    return next((each for each in choices if each.shape == np.shape(actual)), choices[0] if choices else parts[0])
