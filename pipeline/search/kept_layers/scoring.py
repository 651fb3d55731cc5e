"""Proposing a target with other `keep_nodes`, and measuring the result."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.tolerance import arrays_in
from pipeline.manifest.model import StepUse
from pipeline.measure.accuracy import RealHalves, default_session
from pipeline.measure.metric import Outputs
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import weights_in
from pipeline.plugins.steps import find_step
from pipeline.search.kept_layers.layers import narrowed_layers
from pipeline.search.kept_layers.search import Candidate, Layer
from pipeline.steps.quantize.calibration import Measurements, reusing
from pipeline.work.accuracy import benchmark_of
from pipeline.work.target import TargetSpec
from pipeline.work.variant import Evaluation, Level, Variant, build, evaluate, last_model

_MOST_FEEDS_SCREENED = 256
_FEEDS_AT_ONCE = 32
KEY = "keep_nodes"


class VariantScorer:
    def __init__(
        self,
        target: TargetSpec,
        steps: Sequence[StepUse],
        fixed: Sequence[str],
        probes: int,
        on_score: Callable[[Candidate, int], None],
    ) -> None:
        """`target` stands in a workspace and ends before `steps`, of which the first is the one that narrows.

        Every `keep_nodes` starts with `fixed`. Sensitivity is measured on `probes` feeds. `on_score` is told of each
        candidate, and of the number of layers.
        """
        assert target.workspace and target.accuracy
        self._target, self._workspace, self._output = target, target.workspace, target.accuracy.output
        self._steps, self._fixed, self._probe_count, self._on_score = steps, fixed, probes, on_score
        self._measurements = Measurements()
        with weights_in(self._workspace.folder):
            model = read_skeleton(Path(target.artifact.skeleton))
            self.layers = narrowed_layers(model, steps[0].use, steps[0].parameters, fixed)

    def names(self, kept: Sequence[Layer]) -> list[str]:
        chosen = set(kept)
        return [*self._fixed, *(layer.name for layer in self.layers if layer in chosen)]

    def score(self, kept: Sequence[Layer]) -> Candidate:
        """By the rules and the accuracy gate. The slow equivalence check is left to `confirm`."""
        with self._variant(kept) as (variant, narrows):
            evaluation = evaluate(replace(self._target, verify=False), variant, through=Level.VERDICT)
        if not (score := evaluation.score):
            assert evaluation.error
            raise evaluation.error
        candidate = Candidate(tuple(kept), score.artifact, score.passed, evaluation.size, narrows, bool(score.overflow))
        candidate = replace(candidate, lower_is_better=score.accuracy.lower_is_better)
        self._on_score(candidate, len(self.layers))
        return candidate

    def confirm(self, kept: Sequence[Layer]) -> Evaluation:
        """All that a build would check."""
        with self._variant(kept) as (variant, _):
            return evaluate(self._target, variant, through=Level.VERDICT)

    def sensitivity(self, narrowed: Sequence[Layer]) -> float:
        """The relative squared error of the outputs, which unlike a share of right answers shows every small change."""
        feeds, expected = self._probes
        chosen = set(narrowed)
        with self._variant([layer for layer in self.layers if layer not in chosen]) as (variant, narrows):
            if not narrows:
                return 0
            results = _run(build(self._target, variant), feeds)
        return float(np.mean(list(map(self._error, expected, results))))

    @cached_property
    def _probes(self) -> tuple[list[Values], list[Outputs]]:
        """The feeds that narrowing moves most, as a rare overflow shows in no others; and their results without it."""
        worst: list[tuple[float, int, Values, Outputs]] = []
        with self._variant(self.layers) as (all_kept, _), self._variant([]) as (none_kept, _):
            full, narrow = build(self._target, all_kept), build(self._target, none_kept)
            feeds, order = benchmark_of(narrow).feeds(_MOST_FEEDS_SCREENED), itertools.count()
            while chunk := list(itertools.islice(feeds, _FEEDS_AT_ONCE)):
                for feed, right, found in zip(chunk, _run(full, chunk), _run(narrow, chunk), strict=True):
                    worst.append((self._error(right, found), next(order), feed, right))
                worst = heapq.nlargest(self._probe_count, worst, key=lambda entry: entry[:2])
        return [entry[2] for entry in worst], [entry[3] for entry in worst]

    def _error(self, expected: Outputs, actual: Outputs) -> float:
        names = [self._output] if self._output else expected
        return sum(_squared_error(arrays_in(expected[name]), arrays_in(actual[name])) for name in names)

    @contextlib.contextmanager
    def _variant(self, kept: Sequence[Layer]) -> Iterator[tuple[Variant, bool]]:
        """The variant that keeps these layers, and whether the step has anything left to do. Its files then go."""
        first, *later = self._steps
        tuned = replace(first, parameters={**first.parameters, KEY: self.names(kept), "optional": True})
        with self._workspace.discarding():
            with reusing(self._measurements):
                narrows = bool(last_model(build(self._target, Variant((tuned,)))).result["changed"])
            if not narrows:  # a later step may be there only for what the tuned one writes
                later = list(map(self._optional, later))
            yield Variant((tuned, *later)), narrows

    def _optional(self, step: StepUse) -> StepUse:
        if step.use == "command" or not find_step(step.use, self._target.plugin_steps.get(step.use, "")).must_match:
            return step
        return replace(step, parameters={**step.parameters, "optional": True})


def _run(target: TargetSpec, feeds: list[Values]) -> Sequence[Outputs]:
    path = Path(target.artifact.skeleton)
    file = ModelFile(path, f"{path.name}.copy")
    if file.has_halves and not file.foreign_nodes:
        return RealHalves(file).run_all(feeds)
    with default_session(path) as session:
        return session.run_all(feeds)


def _squared_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """Relative to the expected values. Results of another shape count as wholly wrong."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return 1
    error = size = 0.0
    for right, found in zip(expected, actual, strict=True):
        if right.dtype.kind in "OUSbiu":  # classes and indices are right or wrong
            error, size = error + np.count_nonzero(right != found), size + right.size
        else:
            right = right.astype(np.float64)
            counted = np.abs(right) < 1e30  # a mask's "infinity" has no error to speak of
            error += float(np.square(found.astype(np.float64)[counted] - right[counted]).sum())
            size += float(np.square(right[counted]).sum())
    return math.inf if math.isnan(error) else error / size if size else float(error > 0)
