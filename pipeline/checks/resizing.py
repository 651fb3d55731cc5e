"""Running a model at the sizes that steps freed or changed, and finding the node that still holds the old size.

Exporters write the sizes that they traced with into Reshape and its kin. Such a model then crashes at another size, or
worse, runs and mixes the samples of a batch.
"""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.model_file import ModelFile, Values, fingerprint
from pipeline.checks.plan import CheckPlan
from pipeline.checks.tolerance import FP16, ROUNDING, Difference, RelativeTolerance, UserTolerance, first_fault, measure
from pipeline.checks.transition import Transition, coarsest, trace
from pipeline.errors import BuildError, unknown
from pipeline.graph import dataflow
from pipeline.graph.axes import is_batch_axis
from pipeline.graph.declared import could_equal
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import shape_text

Sizes = Mapping[str, int | Sequence[int]]
"""Sizes to try, as a user names them: the shape of an input, or the size of a named axis."""
Shapes = Mapping[str, Sequence[int]]

_MOST_VALUES = 1 << 26
_DIFFERENT_SAMPLES = 3
_SIZING = ("Reshape", "Resize", "Upsample", "Expand")
_BATCH_FIX = (
    "change the batch with set_batch, which rewrites such sizes, or export the model with that axis dynamic; "
    'if the axis is no batch, give it a name such as "length"'
)
_SIZE_FIX = "keep the model's own size, or export it with that axis dynamic"


@dataclass(frozen=True)
class ChangedAxis:
    """An axis of an input whose size was fixed, and which a step freed or gave another size."""

    input: str
    index: int
    old: int | None
    """None where a step that reshapes the input brought the axis in."""
    step: str
    is_free: bool = False
    is_batch: bool = False


def changed_axes(plan: CheckPlan) -> list[ChangedAxis]:
    """Those of the plan's last file."""
    axes: list[ChangedAxis] = []
    for transition in plan.transitions:
        axes = [axis for name in transition.after.inputs for axis in _follow(transition, name, axes)]
    shapes = {name: shape_of(value) or [] for name, value in plan.artifact.inputs.items()}
    sizes = [shapes[axis.input][axis.index] for axis in axes]
    leading = {
        (axis.old, size)
        for axis, size in zip(axes, sizes, strict=True)
        if is_batch_axis(shapes[axis.input], axis.index)
    }
    return [
        replace(
            axis,
            is_free=not isinstance(size, int),
            is_batch=(axis.old, size) in leading and (axis.index == 0 or size is not None or axis.old == 1),
        )
        for axis, size in zip(axes, sizes, strict=True)
    ]


def _follow(transition: Transition, name: str, earlier: list[ChangedAxis]) -> Iterator[ChangedAxis]:
    origin = transition.before.inputs.get(transition.origin(name) or "")
    old, new = shape_of(origin) if origin else None, shape_of(transition.after.inputs[name])
    if not origin or old is None or new is None or transition.is_opaque:
        return
    inherited = {axis.index: axis for axis in earlier if axis.input == origin.name}
    keeps_axes = transition.keeps_axes(name)
    frees = sum(not isinstance(size, int) for size in new) > sum(not isinstance(size, int) for size in old)
    for index, size in enumerate(new):
        former = index if keeps_axes else old.index(size) if isinstance(size, str) and size in old else None
        former = 0 if former is None and index == 0 and old[:1] == [size] else former
        was = old[index] if keeps_axes else None
        if former in inherited:
            if inherited[former].old != size:
                yield replace(inherited[former], input=name, index=index)
        elif isinstance(was, int) and was != size:
            yield ChangedAxis(name, index, was, transition.stage.label)
        elif former is None and frees and not isinstance(size, int):
            yield ChangedAxis(name, index, None, transition.stage.label)


def named_shapes(sizes: Sizes, file: ModelFile, feed: Values, key: str) -> dict[str, list[int]]:
    """The shape of each of the file's inputs at these `sizes`, and else as in `feed`. `key` names the setting."""
    declared = {name: shape_of(file.inputs[name]) for name, value in feed.items() if isinstance(value, np.ndarray)}
    symbols = [axis for shape in declared.values() for axis in shape or () if isinstance(axis, str)]
    bound: dict[object, int] = {}
    for name, size in sizes.items():
        if name not in (symbols if isinstance(size, int) else declared):
            raise unknown(
                "axis" if isinstance(size, int) else "input",
                name,
                symbols if isinstance(size, int) else declared,
                named_by=key,
            )
        if isinstance(size, int):
            bound[name] = size
        elif len(size) != feed[name].ndim or not could_equal(size, declared[name]):
            raise BuildError(
                f'{key} gives "{name}" the shape {list(size)}, and the artifact takes {shape_text(declared[name])}',
                fix="give the artifact's own rank and fixed sizes",
            )
        else:
            bound |= {
                axis: each for axis, each in zip(declared[name] or (), size, strict=False) if isinstance(axis, str)
            }
    shapes = {
        name: [
            bound.get(axis, size) if isinstance(axis, str) else size
            for axis, size in zip(shape or feed[name].shape, feed[name].shape, strict=True)
        ]
        for name, shape in declared.items()
    }
    return shapes | {name: list(size) for name, size in sizes.items() if not isinstance(size, int)}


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

    def try_freed_axes(self, feeds: Sequence[Values]) -> Iterator[Case]:
        """Run a larger batch, and another size of the other freed axes. `feeds` have the source's sizes."""
        self._learn_old_sizes(feeds[0])
        batch = [axis for axis in self.axes if axis.is_free and axis.is_batch]
        others = [axis for axis in self.axes if axis.is_free and not axis.is_batch]
        if batch:
            larger = {axis: (axis.old or 1) * _DIFFERENT_SAMPLES for axis in batch}
            yield from self.try_shapes(feeds, _with_sizes(feeds[0], larger))
        if not others:
            return
        # A model may need a multiple of some stride, or have a table of positions that allows only shorter inputs.
        choices = [{axis: max(int((axis.old or 1) * factor), 1) for axis in others} for factor in (2, 0.5)]
        choices += [{axis: (axis.old or 1) + more for axis in others} for more in (32, 1)]
        choices += [{axis: (axis.old or 1) * 2} for axis in others if len(others) > 1]
        shapes = [
            _with_sizes(feeds[0], each) for each in choices if any(axis.old != size for axis, size in each.items())
        ]
        running = (each for each in shapes if self._runs(self._resized(feeds, each)))
        yield from self.try_shapes(feeds, next(running, shapes[0]))

    def try_shapes(self, feeds: Sequence[Values], shapes: Shapes) -> Iterator[Case]:
        """Run the values of `feeds` in these shapes."""
        self._learn_old_sizes(feeds[0])
        text = ", ".join(f'"{name}" {list(shape)}' for name, shape in shapes.items())
        if sum(map(math.prod, shapes.values())) > _MOST_VALUES:
            yield Case(Finding.NOTE, f"{text} was not tried: that is more than {_MOST_VALUES:,} values")
        elif text not in self.tried:
            yield from self.try_feed(self._resized(feeds, shapes))

    def try_feed(self, feed: Values) -> Cases[tuple[Values, dict[str, Difference]]]:
        """The model's results, and their errors where those could be measured."""
        self.tried.append(_describe(feed))
        try:
            actual = self._file.run([feed], self._names)[0]
        except (Refused, ChildDied) as failure:
            yield self.refusal(feed, failure)
            return feed, {}
        yield from self.check_leading_axis(feed, actual)
        diffs: dict[str, Difference] = {}
        try:
            if self._batch_axes(feed):
                diffs = yield from self._compare_with_singles(feed, actual)
            if not self._batch_axes(feed) or any(
                self._differs(axis, feed) for axis in self.axes if axis.is_free and not axis.is_batch
            ):
                diffs = yield from self._compare_with_source(feed, actual)
        except (Refused, ChildDied, NotComparable):
            text = f"the artifact runs at {_describe(feed)}, but the source does not, so nothing was compared there"
            yield Case(Finding.GAP, text)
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

    def check_leading_axis(self, feed: Values, actual: Values) -> Iterator[Case]:
        """A Reshape to [-1, C] turns a larger image into several rows, where the source promises one."""
        resized = [axis for axis in self.axes if self._differs(axis, feed)]
        if not resized or any(axis.index == 0 or axis.is_batch or len(feed[axis.input]) != 1 for axis in resized):
            return
        for name in self._names:
            origin = self._plan.source.outputs.get(trace(self._plan.transitions, name) or "")
            shape = (origin and shape_of(origin)) or []
            has_more_rows = len(shape) > 1 and shape[0] == 1 and np.shape(actual[name])[:1] != (1,)
            if has_more_rows and (node := self._node_with_old_size(feed)):
                yield self._fault(feed, f'"{name}" has shape {list(actual[name].shape)} for one sample', node)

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
            yield Case(Finding.GAP, "the quantized model was compared with the source on one batch only", narrows=True)
        name, diff = next(((name, diff) for name, diff in diffs.items() if diff.fault), ("", None))
        if not diff:
            return diffs
        effect, node = f'against the single results stacked, "{name}" {diff.fault}', self._node_with_old_size(feed)
        coarse = tolerance >= FP16 and math.isfinite(diff.error)
        if not node and (coarse or self._file.random_outputs or self._batch_axes(feed)[0].old != 1):
            # A batch gets other random draws than its single samples.
            finding = Finding.GAP if self._file.random_outputs else Finding.DIFFERENCE
            yield Case(finding, f"at {_describe(feed)}, {effect}; no node was found to hold the old size", feed=feed)
        else:
            yield self._fault(feed, effect, node or self._first_mixing(feed, tolerance))
        return diffs

    def _compare_with_source(self, feed: Values, actual: Values) -> Cases[dict[str, Difference]]:
        """The source was not made for a size that it fixes, so a mismatch there does not tell which model is wrong."""
        expected, steps = self._ends.run_source(feed, self._names), self._ends.transitions
        tolerance = max(ROUNDING, coarsest(steps))
        diffs = {name: measure(expected[name], actual[name], self._override or tolerance) for name in self._names}
        yield Case(Finding.COMPARED, differences=diffs)
        fault = first_fault(diffs)
        if fault and not self.axes and tolerance < FP16 and not self._file.decisions and not self._file.random_outputs:
            yield self._fault(feed, fault, None)
        elif fault:
            narrows = not self.axes and any(step.stage.changes == "precision" for step in steps)
            yield Case(Finding.DIFFERENCE, f"at {_describe(feed)}, {fault}", narrows=narrows, feed=feed)
        return diffs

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

    def _resized(self, feeds: Sequence[Values], shapes: Shapes) -> Values:
        """The first feed in other shapes. A larger batch gets different samples, and any other axis repeats itself."""
        feed = dict(feeds[0])
        batch_axes = {axis.input: axis.index for axis in self.axes if axis.is_batch}
        for name, shape in shapes.items():
            value, batch_axis = feed[name], batch_axes.get(name, 0)
            if value.ndim and shape[batch_axis] > value.shape[batch_axis]:
                alike = [each[name] for each in feeds if each[name].shape == value.shape]
                alike += [np.roll(value, turn * (value.size // _DIFFERENT_SAMPLES + 1)) for turn in (1, 2)]
                value = np.concatenate(alike[:_DIFFERENT_SAMPLES], batch_axis)
            for index, size in enumerate(shape):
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
        as_before = self._resized([feed], _with_sizes(feed, {axis: axis.old for axis in self.axes if axis.old}))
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
        details = [f"at {_describe(feed)}, {effect}", *words]
        return Case(Finding.FAULT, f"{cause}{place}", details=details, fix=fix, feed=feed, fed=_describe(feed))


def _with_sizes(feed: Values, sizes: Mapping[ChangedAxis, int]) -> dict[str, list[int]]:
    shapes = {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}
    for axis, size in sizes.items():
        shapes[axis.input][axis.index] = size
    return shapes


def _describe(feed: Values) -> str:
    return ", ".join(f'"{name}" {list(value.shape)}' for name, value in feed.items() if isinstance(value, np.ndarray))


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
