"""Inputs and expected results, for a backend to compare its own runtime with the source."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pipeline.checks.tolerance import (
    FP16,
    OTHER_RUNTIME,
    Difference,
    RelativeTolerance,
    Tolerance,
    UserTolerance,
    is_float,
    measure,
    worst,
)
from pipeline.errors import BuildError
from pipeline.onnx_io.weights import Array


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
class Sensitivity:
    """What the artifact's graph says about comparing it across runtimes."""

    limits: RelativeTolerance
    """The tolerance of its narrowest number type."""
    steps: RelativeTolerance
    """The tolerance of the steps that lead to it from the source."""
    discrete: frozenset[str]
    """The outputs that follow a decision, such as a threshold or a sort."""
    unstable: frozenset[str]
    """The outputs that are random, or known to move far under rounding."""


@dataclass(frozen=True)
class Trial:
    feeds: list[dict[str, Array]]
    """In the artifact's input names, types and shapes."""
    expected: list[dict[str, Any]]
    """The source's results, for those of the artifact's outputs that have a counterpart there."""
    own: list[dict[str, Any]]
    """The artifact's results in onnxruntime."""
    sensitivity: Callable[[], Sensitivity]
    """Called on demand, since it walks the graph."""
    override: UserTolerance | None

    def compare(self, outputs: list[dict[str, Array]], runtime: str, *, precision: bool = False) -> dict[str, Any]:
        """Judge what `runtime` computed from `feeds`. `precision` says that it computes or stores in FP16.

        Returns the largest error, a row for each output, and the outputs that cannot be judged. Raises on a mismatch.
        """
        sensitivity = self.sensitivity()
        limits = max(sensitivity.limits, FP16 if precision else OTHER_RUNTIME)
        diffs = {name: self._difference(name, outputs, runtime, limits, sensitivity.steps) for name in self.own[0]}
        faulty = [name for name, diff in diffs.items() if diff.fault]
        excused = set(sensitivity.unstable)
        if sensitivity.discrete.intersection(faulty) and (
            limits >= FP16 or self._only_reordered(outputs, sensitivity, limits)
        ):
            excused |= sensitivity.discrete
        for name in faulty:
            if name not in excused or diffs[name].lost_number:
                raise BuildError(
                    f'{runtime} computes other results than onnxruntime: "{name}" {diffs[name].fault}',
                    fix="rewrite the operator that it gets wrong, or accept the error with rtol and atol in verify",
                )
        rows = [asdict(OutputError.of(name, diff)) for name, diff in diffs.items() if name not in faulty]
        return {
            "max_abs_error": max((entry["max_abs_error"] for entry in rows), default=0.0),
            "outputs": rows,
            "not_compared": faulty,
        }

    def _difference(
        self,
        name: str,
        outputs: list[dict[str, Array]],
        runtime: str,
        limits: RelativeTolerance,
        steps: RelativeTolerance,
    ) -> Difference:
        """The distance from the source. The runtime gets only its own tolerance, not that of the steps too."""
        diffs = []
        for expected, own, results in zip(self.expected, self.own, outputs, strict=True):
            if name not in results:
                raise BuildError(f'{runtime} gives no output "{name}"', fix="choose other outputs for this target")
            actual, source = _shaped_like(results[name], own[name]), expected.get(name, own[name])
            attempts: list[tuple[Any, Tolerance]] = [(own[name], limits), (source, limits)]
            attempts += [(source, self.override)] if self.override else []
            measured = [measure(reference, actual, tolerance) for reference, tolerance in attempts]
            if passed := [diff for diff in measured if not diff.fault]:
                whole = measure(source, actual, steps) if steps > limits else measured[1]
                diffs.append(passed[-1] if whole.fault else whole)
            else:
                diffs.append(measured[0])
        return worst(diffs)

    def _only_reordered(
        self, outputs: list[dict[str, Array]], sensitivity: Sensitivity, limits: RelativeTolerance
    ) -> bool:
        """Whether some output, such as a detector's scores, holds the same numbers: runtimes break ties differently."""

        def same_numbers(own: Any, actual: Any) -> bool:
            if not isinstance(own, np.ndarray) or not is_float(own.dtype) or not np.any(own % 1):
                return False
            return not measure(np.sort(own, axis=None), np.sort(actual, axis=None), limits).fault

        pairs = list(zip(self.own, outputs, strict=True))
        return any(all(same_numbers(own[name], got[name]) for own, got in pairs) for name in sensitivity.discrete)


def _shaped_like(actual: Any, own: Any) -> Any:
    """Some runtimes add or drop axes of length 1."""
    if not isinstance(own, np.ndarray):
        return actual
    array = np.asarray(actual)
    return array.reshape(own.shape) if array.squeeze().shape == own.squeeze().shape else array
