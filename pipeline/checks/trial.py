"""Comparing a backend's own runtime with onnxruntime and the source."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.checks.agreement import LANGUAGE_MODEL, agreement_of, by_sample, fitted
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.edits import force_branches
from pipeline.checks.figures import is_drowned
from pipeline.checks.judge import judge
from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.near_ties import Rerun, TieCheck, check_ties
from pipeline.checks.samples import Coverage, can_vary, coverage, is_blank, is_uniform
from pipeline.checks.tolerance import (
    EXACT,
    FP16,
    INT8,
    OTHER_RUNTIME,
    Difference,
    RelativeTolerance,
    Tolerance,
    UserTolerance,
    arrays_in,
    first_fault,
    has_quantized_weights,
    is_float,
    measure,
    measure_all,
    shaped_like,
    worst,
)
from pipeline.errors import BuildError
from pipeline.graph import dataflow
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

_INPUTS_FIX = 'add verify = { inputs = "real.npz" }'
_ENOUGH_CHOICES = 256
"""Integer outputs with fewer values than this can all agree in spite of a wrong layer."""


@dataclass(frozen=True)
class OutputError:
    """An output's entry in checks.json."""

    name: str
    max_abs_error: float
    tolerance: float

    @classmethod
    def of(cls, name: str, diff: Difference) -> "OutputError":
        assert math.isfinite(diff.error)
        return cls(name, float(f"{diff.error:.4g}"), float(f"{diff.allowed:.4g}"))


@dataclass(frozen=True)
class RuntimeComparison:
    agrees: bool
    outputs: list[OutputError]
    """The outputs that hold numbers, and agree."""
    not_compared: dict[str, str]
    """The outputs that are shown to be neither right nor wrong, each with the reason. It reads on from the name."""
    notes: list[str]
    objections: list[Case]
    """What keeps the artifact from shipping, unless a gate or `allow` accepts it."""


@dataclass(frozen=True)
class Trial:
    """The inputs on which the artifact passed the equivalence check, and what a runtime must give for them."""

    artifact: ModelFile
    feeds: list[Values]
    """In the artifact's input names, types and shapes."""
    expected: list[Values]
    """The source's results, for those of the artifact's outputs that have a counterpart there."""
    own: list[Values]
    """The artifact's results in onnxruntime."""
    steps: RelativeTolerance = EXACT
    """The tolerance of the steps that lead to it from the source."""
    unstable: bool = False
    """Whether its results are known to move far under rounding."""
    override: UserTolerance | None = None
    rerun: Rerun | None = None
    is_converted_to_int8: bool = False
    """Whether the backend's converter quantizes what `artifact` holds in floats."""
    is_gated: bool = False
    """Whether an accuracy gate will score what the runtime computes."""

    def compare(self, outputs: Sequence[Values], runtime: str, *, precision: bool = False) -> RuntimeComparison:
        """The judge's verdict on `cases`. Raises on a fault. What a gate may yet accept is left for later."""
        cases = list(self.cases(outputs, runtime, precision=precision))
        objections = [replace(case, text=f'"{case.output}" {case.text}') for case in cases if case.narrows]
        verdict = judge([case for case in cases if not case.narrows], allow_unverified=True)
        if failure := verdict.failure:
            raise WrongResults(failure.text, details=failure.details, fix=failure.fix)
        reasons = {case.output: case.text for case in cases if case.output}
        rows = [
            OutputError.of(name, diff)
            for case in cases
            for name, diff in case.differences.items()
            if name not in reasons
        ]
        agrees = verdict.name != "unverified" and not objections
        return RuntimeComparison(agrees, rows, reasons, list(verdict.notes), objections)

    def cases(self, outputs: Sequence[Values], runtime: str, *, precision: bool = False) -> Iterator[Case]:
        """Compare what `runtime` computed from `feeds`. `precision` says that it computes or stores in FP16."""
        if missing := [name for name in self.own[0] if any(name not in results for results in outputs)]:
            fix = "choose other outputs for this target; or, in a backend of your own, have run return each by its name"
            yield Case(Finding.FAULT, f'{runtime} gives no output "{missing[0]}"', fix=fix)
            return
        if self.artifact.random_outputs:
            try:
                outputs = self._with_same_draws()
            except BuildError as error:
                reason = f"may be random, and {runtime} does not run a copy with fixed draws ({error.what})"
                yield from (Case(Finding.GAP, reason, output=name) for name in self.own[0])
                return
            yield Case(Finding.NOTE, f"{runtime} ran the model, and was compared on a copy with fixed random draws")
        for name, own in self.own[0].items():
            if isinstance(own, np.ndarray) and np.shape(outputs[0][name]) != own.shape:
                shape = list(np.shape(outputs[0][name]))
                yield Case(Finding.NOTE, f'{runtime} gives "{name}" the shape {shape}, and ONNX {list(own.shape)}')
        outputs = [
            {name: shaped_like(results[name], own[name]) for name in own}
            for own, results in zip(self.own, outputs, strict=True)
        ]
        floats = max(self.artifact.float_arithmetic, FP16 if precision else OTHER_RUNTIME)
        # A runtime may fuse quantized weights into their MatMul, and then computes that in INT8.
        is_int8 = self.is_converted_to_int8 or has_quantized_weights(self.artifact.model)
        limits = INT8 if is_int8 else max(self.artifact.arithmetic, floats)
        diffs = {name: self._difference(name, outputs, limits) for name in self.own[0]}
        if faulty := {name: diff for name, diff in diffs.items() if diff.fault}:
            diffs |= yield from self._diagnose(faulty, outputs, runtime, (floats, limits))
        else:
            yield from self._look_behind_decisions(outputs, runtime, limits)
            yield from self._other_branches(runtime, limits)
        for name, diff in diffs.items():
            has_moved = limits == INT8 and name not in faulty and measure_all(self.own, outputs, name, floats).fault
            if has_moved and (figures := self.damage(name, outputs)):
                text = f"is past INT8's limits in {runtime}, which only a passing gate accepts: {figures}"
                yield Case(Finding.DIFFERENCE, text, output=name, narrows=True)
            elif name not in faulty and self._is_faint(name, outputs):
                text = f"varies so little on these inputs that the tolerance would accept anything of {runtime}"
                yield Case(Finding.GAP, text, fix=_INPUTS_FIX, output=name, narrows=True)
            elif not diff.fault and coverage(self.own, [name]) != Coverage.NONE:
                yield Case(Finding.COMPARED, differences={name: diff})

    def _look_behind_decisions(
        self, outputs: Sequence[Values], runtime: str, limits: RelativeTolerance
    ) -> Iterator[Case]:
        """A few class numbers, or padding, can agree though the layers before them are wrong."""
        file = self.artifact
        names = [name for name in self.own[0] if can_vary(file, name)]
        if not names or coverage(self.own, names) == Coverage.NONE:
            return
        blank = is_blank(file, self.own, names)
        if (blank or self._are_few_choices(names)) and self._decides_on_computed_values(names):
            ties = TieCheck({})
            if self.rerun:
                ties = check_ties(file, self.feeds, outputs, names, self.rerun, (limits, limits))
            if ties.wrong:
                yield _mismatch(runtime, ties.wrong, ["the outputs agree on these inputs, but show too little"])
            elif ties.diffs:
                yield Case(Finding.NOTE, f"what goes into each decision agrees in {runtime} too")
            else:
                reason = f"holds too little to judge {runtime} by, and what goes into it could not be compared"
                yield from (Case(Finding.GAP, reason, output=name) for name in names)
        if blank:
            reason = (
                f"holds one value throughout on these inputs, which proves nothing of {runtime}; "
                "give real ones as inputs in verify"
            )
            yield from (Case(Finding.GAP, reason, output=name) for name in names)

    def _other_branches(self, runtime: str, limits: RelativeTolerance) -> list[Case]:
        """Where the inputs' values chose the same branch in every sample, a copy is made to take the other."""
        file, names = self.artifact, list(self.own[0])
        forks = [node for node in file.model.graph.node if node.op_type == "If" and node.input[0] in file.varying]
        if not forks or not self.rerun or limits == INT8 or self.unstable:
            return []
        try:
            seen = file.run(self.feeds, [node.input[0] for node in forks])
            taken = {node.output[0]: {bool(each[node.input[0]]) for each in seen} for node in forks}
            conditions = {name: not sides.pop() for name, sides in taken.items() if len(sides) == 1}
            if not conditions:
                return []
            with file.pinned({}, names, partial(force_branches, conditions=conditions)) as run:
                expected = [each for each in run(self.feeds) if not isinstance(each, str)]
            if len(expected) < len(self.feeds):
                raise Refused("onnxruntime does not run it on these inputs")
            copy = file.with_fixed_draws()
            force_branches(copy, conditions)
            actual = self.rerun(copy)
        except (BuildError, ChildDied):
            return [Case(Finding.NOTE, f"the other branch of an If could not be tried in {runtime} on these inputs")]
        for want, got in zip(expected, actual, strict=True):
            for name in names:
                if fault := measure(want[name], shaped_like(got[name], want[name]), self.override or limits).fault:
                    return [_mismatch(runtime, f'"{name}" {fault}', ["that is in a branch which no sample took"])]
        return []

    def _are_few_choices(self, names: Sequence[str]) -> bool:
        arrays = [arrays_in([own[name] for own in self.own]) for name in names]
        if any(is_float(array.dtype) for each in arrays for array in each):
            return False
        return all(is_uniform(each) or sum(array.size for array in each) < _ENOUGH_CHOICES for each in arrays)

    def _decides_on_computed_values(self, names: Sequence[str]) -> bool:
        file = self.artifact
        upstream = {name for node in dataflow.upstream(file.model.graph, names) for name in node.output}
        read = {name for node in file.decisions if upstream.intersection(node.output) for name in dataflow.reads(node)}
        return bool(read & upstream & file.varying)

    def _with_same_draws(self) -> list[Values]:
        if not self.rerun:
            raise BuildError("it cannot be given another model")
        return self.rerun(self.artifact.with_fixed_draws())

    def _difference(self, name: str, outputs: Sequence[Values], limits: RelativeTolerance) -> Difference:
        """The distance from the source. The runtime gets only its own tolerance, not that of the steps too."""
        diffs = []
        tolerance = self._fitted(limits, name)
        for index, (expected, own, results) in enumerate(zip(self.expected, self.own, outputs, strict=True)):
            actual, source = results[name], expected.get(name, own[name])
            attempts: list[tuple[Any, Tolerance]] = [(own[name], tolerance), (source, tolerance)]
            attempts += [(source, self.override)] if self.override else []
            measured = [measure(reference, actual, each) for reference, each in attempts]
            if passed := [diff for diff in measured if not diff.fault]:
                whole = measure(source, actual, self.steps) if self.steps > limits else measured[1]
                diffs.append(passed[-1] if whole.fault else whole)
            else:
                unrounded = measure(self._unrounded[index][name], actual, tolerance) if self._unrounded else measured[0]
                diffs.append(measured[0] if unrounded.fault else unrounded)
        return worst(diffs)

    def _fitted(self, limits: RelativeTolerance, name: str) -> Tolerance:
        return fitted(limits, [own[name] for own in self.own], self.artifact, name)

    @cached_property
    def _unrounded(self) -> list[Values]:
        """A runtime on a CPU may keep FP32 between FP16 nodes, which is no fault."""
        with suppress(Refused, ChildDied):
            if self.artifact.has_halves:
                return self.artifact.run_unrounded(self.feeds)
        return []

    def _diagnose(
        self,
        faulty: dict[str, Difference],
        outputs: Sequence[Values],
        runtime: str,
        limits: tuple[RelativeTolerance, RelativeTolerance],
    ) -> Cases[dict[str, Difference]]:
        """Returns the errors of the outputs that differ by near-ties alone."""
        decided = dataflow.downstream(self.artifact.model.graph, self.artifact.decisions)
        # Integer kernels round a language model's activations too, and only a gate can tell that from a fault.
        is_for_gate = self.is_gated and all(
            math.isfinite(diff.error) and self._fitted(limits[1], name) == LANGUAGE_MODEL
            for name, diff in faulty.items()
        )
        if (is_for_gate or self.is_converted_to_int8) and not any(diff.lost_number for diff in faulty.values()):
            for name, diff in faulty.items():
                yield Case(Finding.DIFFERENCE, f"{diff.fault} in {runtime}", output=name, narrows=True)
            return {}
        for name, diff in faulty.items():
            if diff.lost_number or not (name in decided or self.unstable):
                yield _mismatch(runtime, f'"{name}" {diff.fault}')
                return {}
        ties = TieCheck({})
        if self.rerun and decided.issuperset(faulty):
            ties = check_ties(self.artifact, self.feeds, outputs, list(faulty), self.rerun, limits)
        if ties.diffs:
            yield Case(
                Finding.NOTE,
                f"{some_quoted(faulty)} differs in {runtime} by near-ties alone: what goes into each decision agrees, "
                "and so do the outputs, given the same decisions",
            )
            return {name: worst(each) for name, each in ties.diffs.items()}
        may_be_rounding = limits[1] >= FP16 or self._only_reordered(outputs, decided, limits[0])
        if not self.unstable and (ties.wrong or not may_be_rounding):
            details = [f"no near-tie explains that: {ties.wrong}"] if ties.wrong else []
            yield _mismatch(runtime, first_fault(faulty), details)
            return {}
        for name, diff in faulty.items():
            text = f"{diff.fault} in {runtime}; rounding may have turned a decision, but that could not be shown"
            yield Case(Finding.RUNTIME_DRIFT, text, output=name)
        return {}

    def damage(self, name: str, outputs: Sequence[Values]) -> str:
        """The figures of an output that would lead a user to other conclusions than the source's does."""
        if self.override:
            return ""
        sources = [own | source for source, own in zip(self.expected, self.own, strict=True)]
        expected, actual = (list(by_sample(name, side, self.feeds)) for side in (sources, outputs))
        figures = agreement_of(self.artifact, name, expected, actual)
        return str(figures) if figures and not figures.holds else ""

    def _is_faint(self, name: str, outputs: Sequence[Values]) -> bool:
        if self.override or not can_vary(self.artifact, name) or is_uniform(arrays_in([own[name] for own in self.own])):
            return False
        return is_drowned([own[name] for own in self.own], [each[name] for each in outputs])

    def _only_reordered(self, outputs: Sequence[Values], decided: set[str], limits: RelativeTolerance) -> bool:
        """Whether some output, such as a detector's scores, holds the same numbers: runtimes break ties differently."""

        def same_numbers(own: Any, actual: Any) -> bool:
            if not isinstance(own, np.ndarray) or not is_float(own.dtype) or not np.any(own % 1):
                return False
            return not measure(np.sort(own, axis=None), np.sort(actual, axis=None), limits).fault

        pairs = list(zip(self.own, outputs, strict=True))
        return any(
            all(same_numbers(own[name], got[name]) for own, got in pairs) for name in decided & self.own[0].keys()
        )


def _mismatch(runtime: str, fault: str, details: Sequence[str] = ()) -> Case:
    return Case(
        Finding.FAULT,
        f"{runtime} computes other results than onnxruntime: {fault}",
        details=details,
        fix="rewrite the operator that it gets wrong, or accept the error with rtol and atol in verify",
    )
