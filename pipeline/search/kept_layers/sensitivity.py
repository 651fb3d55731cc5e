"""How far narrowing some layers moves a model's outputs."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.tolerance import arrays_in
from pipeline.data.decoder import LOGITS
from pipeline.manifest.formats import DECODING_METRICS
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import RealHalves, default_session
from pipeline.measure.metric import Outputs
from pipeline.work.target import TargetSpec

_FEEDS_AT_ONCE = 32


@dataclass(frozen=True)
class Probes:
    """The feeds that narrowing moves most, as a rare overflow shows in no others; and their results without it."""

    feeds: list[Values]
    expected: list[Outputs]
    accuracy: Accuracy

    @classmethod
    def find(
        cls, full: TargetSpec, narrow: TargetSpec, feeds: Iterator[Values], count: int, accuracy: Accuracy
    ) -> "Probes":
        worst: list[tuple[float, int, Values, Outputs]] = []
        order = itertools.count()
        while chunk := list(itertools.islice(feeds, _FEEDS_AT_ONCE)):
            for feed, right, found in zip(chunk, _run(full, chunk), _run(narrow, chunk), strict=True):
                worst.append((_error(right, found, accuracy), next(order), feed, right))
            worst = heapq.nlargest(count, worst, key=lambda entry: entry[:2])
        return cls([entry[2] for entry in worst], [entry[3] for entry in worst], accuracy)

    def error_of(self, target: TargetSpec) -> float:
        """The relative squared error of the outputs, which unlike a share of right answers shows every small change."""
        pairs = zip(self.expected, _run(target, self.feeds), strict=True)
        return float(np.mean([_error(right, found, self.accuracy) for right, found in pairs]))


def _error(expected: Outputs, actual: Outputs, accuracy: Accuracy) -> float:
    if accuracy.metric in DECODING_METRICS and LOGITS in expected:  # a shift of all of a token's logits does no harm
        right, found = (each[LOGITS] - each[LOGITS].mean(-1, np.float32, keepdims=True) for each in (expected, actual))
        return _squared_error([right], [found])
    names = [accuracy.output] if accuracy.output in expected else expected
    return sum(_squared_error(arrays_in(expected[name]), arrays_in(actual[name])) for name in names)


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
