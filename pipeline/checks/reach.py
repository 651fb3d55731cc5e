"""Evidence from the place where two graphs differ, which the samples may never have reached.

The edited nodes are cut out of both files, from the inputs or the linear layers before them to the first tensors behind
them on which the files agree. A linear layer can give any value if the inputs can, whereas a Relu or a Softmax cannot.
Both pieces then run on probes, and with each branch forced. Built-in steps are spared this: their rules are tested on
such values.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from pipeline.checks import guess, probes
from pipeline.checks.baseline import Baseline
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.edits import Route, force_branches, literals
from pipeline.checks.excerpt import Excerpt, excerpts
from pipeline.checks.input_settings import settings_after
from pipeline.checks.lengths import longer_feeds
from pipeline.checks.model_file import Values, only
from pipeline.checks.operands import operand_values
from pipeline.checks.plan import Settings
from pipeline.checks.probes import UNBOUNDED, Bounds, Probe
from pipeline.checks.shapes import shapes_of
from pipeline.checks.subject import Subject
from pipeline.checks.tolerance import (
    INT8,
    INT8_LAYER,
    ROUNDING,
    RelativeTolerance,
    Tolerance,
    arrays_in,
    is_float,
    measure,
)
from pipeline.graph import dataflow
from pipeline.graph.op_groups import INDEXING, MEASURING
from pipeline.manifest.model import Verify
from pipeline.onnx_io import walk
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied

_PROBED_ROUNDING = RelativeTolerance(0.01, 0.01, 0, "rounding")
_NUDGE = 1e-5
_MOST_ROUTES = 16
_FEWEST_PROBES, _MOST_PROBES = 12, 4096
_MOST_VALUES = 1 << 26
"""What one kind of probes may feed and fetch in all."""

_VALUES_A_CALL = 1 << 22

_TESTS_FOR_MISSING = {"IsNaN", "IsInf", "Imputer"}
_READS_COUNTS = INDEXING | {
    *("Loop", "If", "Scan", "Range", "ConstantOfShape", "Expand", "Tile", "OneHot", "Pad", "Resize", "Upsample"),
    *("Reshape", "Slice", "Split", "TopK"),
    *("RNN", "GRU", "LSTM", "ReverseSequence", "DFT", "STFT", "HannWindow", "HammingWindow", "BlackmanWindow"),
}
"""What may take an integer as a size, an index or a number of iterations."""

Run = Callable[[Sequence[Values]], list[Values | str]]


def edited_places(subject: Subject) -> Cases[None]:
    ends = subject.ends
    for section in subject.sections:
        if section.has_reference or not isinstance(section.baseline, Baseline):
            continue
        wanted = [step for step in section.plan.transitions if not (step.stage.is_built_in or step.calibrates)]
        for excerpt in excerpts(section.plan, section.baseline, wanted, subject.settings):
            earlier = ends.transitions[: ends.transitions.index(excerpt.step)]
            yield from _Probing(excerpt, settings_after(subject.verify, ends.source, earlier), subject.settings).run()


class _Probing:
    def __init__(self, excerpt: Excerpt, verify: Verify, settings: Settings) -> None:
        self._excerpt, self._step, self._verify, self._settings = excerpt, excerpt.step, verify, settings
        self._rng = np.random.default_rng(settings.seed)
        self._origins = {name: self._step.origin(name) or "" for name in (*excerpt.starts, *excerpt.ends)}
        self._is_exact = self._step.stage.changes == "nothing" and not settings.override
        self._may_scale = self._step.stage.changes != "precision" and not (settings.override or verify.inputs)
        """Narrow types and the user's own tolerance hold only for values of the usual size."""
        tensors = [excerpt.samples[1][name] for name in (*excerpt.starts, *excerpt.ends)]
        self._size = max(sum(array.size for array in arrays_in(tensors)), 1)
        """The values that one probe feeds and fetches."""
        inner = [name for name in excerpt.starts if name not in self._step.after.inputs]
        self._inner_starts = inner if self._is_open() else []

    def run(self) -> Iterator[Case]:
        routes = [(), *itertools.islice(self._excerpt.edit.routes, _MOST_ROUTES)]
        longer = longer_feeds(self._excerpt, _MOST_VALUES // self._size)
        return filter(None, itertools.chain(map(self._try, routes), itertools.starmap(self._try_longer, longer)))

    def _try_longer(self, text: str, feed: Values) -> Case | None:
        before, after, ends = self._step.before, self._step.after, self._excerpt.ends
        former = only(self._excerpt.samples[0], before.inputs)
        former |= {
            origin: np.asarray(feed[name], former[origin].dtype)
            for name, origin in self._origins.items()
            if name in feed and origin in former
        }
        with suppress(Refused, ChildDied):
            results = before.run([former], [self._origins[name] for name in ends])[0]
            try:
                actual: Values | str = after.run([feed], ends)[0]
            except Refused as refusal:
                actual = str(refusal)
            expected = {name: results[self._origins[name]] for name in ends}
            if fault := self._fault(expected, actual, {}, lambda _: []):
                # The step owes nothing at a size that later nodes refuse, as past a table of positions.
                before.run([former], list(before.outputs))
                fix = 'correct the step, or declare changes = "results"; or fix the size first, with set_input_shapes'
                return replace(self._case(fault, text, ()), finding=Finding.FAULT, narrows=False, fix=fix)
        return None

    def _try(self, route: Route) -> Case | None:
        """No generator: one that is never resumed would close its sessions in the middle of another's call."""
        compared = 0
        with suppress(Refused, ChildDied), ExitStack() as sessions:
            before, after = (self._open(side, route, sessions) for side in (0, 1))
            for batch in self._batches():
                texts, feeds = zip(*batch, strict=True)
                for text, feed, expected, actual in zip(texts, feeds, before(feeds), after(feeds), strict=True):
                    if isinstance(expected, str):
                        continue
                    compared += 1
                    if fault := self._fault(expected, actual, feed, before):
                        return self._case(fault, text, route)
        if compared or not self._depends_on_values(route):
            return None
        text = f"{self._step.stage.label} edited {_describe(route)}, which runs on none of the inputs"
        return Case(Finding.GAP, text, fix="give verify inputs, shapes or values that suit that branch")

    def _open(self, side: int, route: Route, sessions: ExitStack) -> Run:
        """Runs the excerpt of the file before (0) or after (1) the step. Both go by the later file's names."""
        excerpt, file = self._excerpt, (self._step.before, self._step.after)[side]
        own = {name: name if side else origin for name, origin in self._origins.items()}
        usual = excerpt.samples[side]
        pins = {own[name]: usual[own[name]] for name in self._inner_starts}
        forcing = partial(force_branches, conditions={new if side else old: taken for old, new, taken in route})
        run = sessions.enter_context(file.pinned(pins, [own[name] for name in excerpt.ends], forcing))

        def run_probes(feeds: Sequence[Values]) -> list[Values | str]:
            probed = [{own[name]: np.asarray(feed[name], usual[own[name]].dtype) for name in feed} for feed in feeds]
            results = run([usual | each for each in probed])
            return [
                each if isinstance(each, str) else {end: each[own[end]] for end in excerpt.ends} for each in results
            ]

        return run_probes

    def _batches(self) -> Iterator[list[Probe]]:
        pending = self._probes()
        while batch := list(itertools.islice(pending, min(_VALUES_A_CALL // self._size + 1, _MOST_PROBES))):
            yield batch

    def _is_open(self) -> bool:
        """Whether nothing says how large the inner tensors can get."""
        verify, sample = self._verify, self._excerpt.samples[0]
        floats = [name for name in self._step.before.inputs if _is_float_array(sample[name])]
        is_settled = verify.ranges and all(name in verify.ranges or name in verify.values for name in floats)
        return self._may_scale and not is_settled

    def _probes(self) -> Iterator[Probe]:
        excerpt, sample = self._excerpt, self._excerpt.samples[1]
        inner = self._inner_starts
        old_ends, old_inner = ([self._origins[name] for name in names] for names in (excerpt.ends, inner))
        old_nodes = dataflow.upstream(self._step.before.model.graph, old_ends, old_inner)
        new_nodes = dataflow.upstream(self._step.after.model.graph, excerpt.ends, inner)
        old, new = literals(self._step.before, old_nodes), literals(self._step.after, new_nodes)
        shared = set(old) & set(new)
        constants = sorted(dict.fromkeys([*old, *new]), key=shared.__contains__)
        read = {name for node in new_nodes for name in dataflow.reads(node)}
        read_before = {name for node in old_nodes for name in dataflow.reads(node)}

        bounds: dict[str, Bounds] = dict.fromkeys(inner, UNBOUNDED)
        kinds: list[Iterator[Probe]] = [iter([("the usual values", {})])]
        for name in excerpt.starts:
            origin, like = self._origins[name], sample[name]
            if name in inner or not (name in read or origin in read_before) or not (found := self._bounds(origin)):
                continue
            if is_float(like.dtype):
                bounds |= {name: found} if self._may_scale else {}
                if self._may_scale and found == UNBOUNDED and _is_tested_for_missing(origin, old_nodes):
                    kinds.append(probes.missing_values(name, like))
                continue
            if not self._verify.inputs:
                kinds.append(probes.discrete_probes(name, like, found, constants, self._rng))
            if self._may_scale and found == UNBOUNDED and like.dtype.kind in "iu" and self._is_a_number(origin):
                kinds.append(probes.far_integers(name, like))
            if found != UNBOUNDED and like.dtype.kind in "iu" and found[1] - found[0] < _MOST_VALUES:
                kinds.append(probes.sweep(name, like, np.arange(int(found[0]), int(found[1]) + 1), self._rng))
        numbers = [each for each in constants if not isinstance(each, str)]
        kinds.append(probes.float_probes({name: sample[name] for name in bounds}, bounds, numbers, self._rng))
        most = min(max(_MOST_VALUES // self._size, _FEWEST_PROBES), _MOST_PROBES)
        return itertools.chain.from_iterable(itertools.islice(kind, most) for kind in kinds)

    def _is_a_number(self, name: str) -> bool:
        """Whether nothing in the earlier file may count or index with the input's values."""
        reached = {name}
        for node in self._step.before.model.graph.node:
            if node.op_type in MEASURING or reached.isdisjoint(dataflow.reads(node)):
                continue
            if node.domain not in ("", "ai.onnx", "ai.onnx.ml"):
                return False
            is_data = node.op_type.startswith(("Reshape", "Slice", "Gather")) and reached.isdisjoint(node.input[1:])
            if node.op_type in _READS_COUNTS and not is_data:
                return False
            reached.update(filter(None, node.output))
        return True

    def _bounds(self, name: str) -> Bounds | None:
        """The values that an input may take. None if it keeps its own, as a mask or a size must."""
        file, sample = self._step.before, self._excerpt.samples[0]
        if name not in file.inputs or name in self._verify.values:
            return None
        if given := self._verify.ranges.get(name):
            return given[0], given[1]
        dtype, sizes = sample[name].dtype, shapes_of(only(sample, file.inputs))
        if dtype.kind in "Ob":
            return UNBOUNDED
        spread = guess.value_range(file, name, dtype, sizes, guess.GUESSES[1])
        if spread == "mask":
            return None if is_float(dtype) else (0, 1)
        if operand_values(file, name, sizes):
            return None
        if not is_float(dtype) and isinstance(spread, tuple) and spread[0] <= 0 and spread[1] > 1:
            return spread  # the rows of a table
        return UNBOUNDED

    def _fault(self, expected: Values, actual: Values | str, values: Values, before: Run) -> str:
        if isinstance(actual, str):
            return f"onnxruntime cannot run it ({actual})"
        name, fault = self._first_fault(expected, actual)
        if fault and not self._is_exact:
            # Where the earlier file itself jumps at a change in the last bits, rounding explains any difference.
            nudged = [{key: self._nudged(value, direction) for key, value in values.items()} for direction in (1, -1)]
            for again in before(nudged):
                if not isinstance(again, str) and self._first_fault({name: expected[name]}, again)[1]:
                    return ""
        return f'"{name}", which {walk.label(self._step.after.producers[name])} writes, {fault}' if fault else ""

    def _nudged(self, value: Any, direction: int) -> Any:
        if not is_float(value.dtype):
            return value
        return np.asarray(value * (1 + direction * _NUDGE * self._rng.random(value.shape)), value.dtype)

    def _first_fault(self, expected: Values, actual: Values) -> tuple[str, str]:
        for name, want in expected.items():
            got = actual[name]
            if _is_float_array(want) and np.shape(got) == want.shape:
                is_number = np.isfinite(want)  # the step owes nothing where the earlier file gives no number
                want, got = np.where(is_number, want, 0), np.where(is_number, got, 0)
            if fault := measure(np.asarray(want) if np.isscalar(want) else want, got, self._tolerance(name)).fault:
                return name, fault
        return "", ""

    def _tolerance(self, name: str) -> Tolerance:
        own, usual = self._step.tolerance, self._excerpt.samples[1][name]
        if self._settings.override:
            return self._settings.override
        limits = ROUNDING if self._is_exact else INT8_LAYER if own == INT8 else max(own, _PROBED_ROUNDING)
        size = float(np.abs(usual[np.isfinite(usual)]).max(initial=0)) if _is_float_array(usual) else 0
        return replace(limits, floor=max(limits.floor, limits.mean * size))

    def _depends_on_values(self, route: Route) -> bool:
        """A branch that sizes select may be unable to run at other sizes."""
        node: onnx.NodeProto | None = self._step.before.producers.get(route[0][0]) if len(route) == 1 else None
        return bool(node and node.input[0] in self._step.before.varying and self._excerpt.edit.routes[route])

    def _case(self, fault: str, probe: str, route: Route) -> Case:
        stage = self._step.stage
        place = f"in {_describe(route)}" if route else "where the samples did not reach"
        fix = 'correct the step, or declare changes = "results"'
        if not route:
            fix += "; if such values cannot occur, give the inputs' ranges, values or real inputs in verify"
        narrows = stage.changes == "precision"
        return Case(
            Finding.DIFFERENCE if narrows else Finding.FAULT,
            f"{stage.label} changed the results {place}: {fault}",
            details=[f"the nodes that it edited were run on {probe}"],
            fix=fix,
            narrows=narrows,
        )


def _is_tested_for_missing(name: str, nodes: Sequence[onnx.NodeProto]) -> bool:
    """A test behind a Softmax is no sign of that: it is for rows that are all masked."""
    reached = {name}
    for node in nodes:
        if not reached.isdisjoint(node.input) and node.op_type != "Softmax":
            if node.op_type in _TESTS_FOR_MISSING or (node.op_type == "Equal" and node.input[0] == node.input[1]):
                return True
            reached.update(filter(None, node.output))
    return False


def _describe(route: Route) -> str:
    _, output, condition = route[-1]
    return f'the {"then" if condition else "else"} branch of the If that writes "{output}"'


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)
