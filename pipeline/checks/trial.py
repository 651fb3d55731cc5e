"""Inputs and expected results, for a backend to compare its own runtime with the source."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks.tolerance import FP16, OTHER_RUNTIME, Gap, Grade, Override, Tolerance, is_float, measure, worst
from pipeline.errors import BuildError
from pipeline.onnx_io.weights import Array


@dataclass(frozen=True)
class Leeway:
    """What the artifact's graph says about comparing it across runtimes."""

    grade: Grade
    """That of its narrowest arithmetic."""
    steps: Grade
    """That of the steps which lead to it from the source."""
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
    leeway: Callable[[], Leeway]
    """Called on demand, since it walks the graph."""
    override: Override | None

    def compare(self, outputs: list[dict[str, Array]], runtime: str, *, precision: bool = False) -> dict[str, Any]:
        """Judge what `runtime` computed from `feeds`. `precision` says that it computes or stores in FP16.

        Returns the largest error, a row for each output, and the outputs that cannot be judged. Raises on a mismatch.
        """
        leeway = self.leeway()
        grade = max(leeway.grade, FP16 if precision else OTHER_RUNTIME)
        gaps = {name: self._gap(name, outputs, runtime, grade, leeway.steps) for name in self.own[0]}
        faulty = [name for name, gap in gaps.items() if gap.fault]
        excused = set(leeway.unstable)
        if leeway.discrete.intersection(faulty) and (grade >= FP16 or self._only_reordered(outputs, leeway, grade)):
            excused |= leeway.discrete
        for name in faulty:
            if name not in excused or gaps[name].lost_number:
                raise BuildError(
                    f'{runtime} computes other results than onnxruntime: "{name}" {gaps[name].fault}',
                    fix="rewrite the operator that it gets wrong, or accept the error with rtol and atol in verify",
                )
        rows = [row(name, gap) for name, gap in gaps.items() if name not in faulty]
        return {
            "max_abs_error": max((entry["max_abs_error"] for entry in rows), default=0.0),
            "outputs": rows,
            "not_compared": faulty,
        }

    def _gap(self, name: str, outputs: list[dict[str, Array]], runtime: str, grade: Grade, steps: Grade) -> Gap:
        """The distance from the source. What the steps were allowed, as in widening from FP16, the runtime is not."""
        gaps = []
        for expected, own, results in zip(self.expected, self.own, outputs, strict=True):
            if name not in results:
                raise BuildError(f'{runtime} gives no output "{name}"', fix="choose other outputs for this target")
            actual, source = _shaped_like(results[name], own[name]), expected.get(name, own[name])
            attempts: list[tuple[Any, Tolerance]] = [(own[name], grade), (source, grade)]
            attempts += [(source, self.override)] if self.override else []
            measured = [measure(reference, actual, tolerance) for reference, tolerance in attempts]
            if passed := [gap for gap in measured if not gap.fault]:
                whole = measure(source, actual, steps) if steps > grade else measured[1]
                gaps.append(passed[-1] if whole.fault else whole)
            else:
                gaps.append(measured[0])
        return worst(gaps)

    def _only_reordered(self, outputs: list[dict[str, Array]], leeway: Leeway, grade: Grade) -> bool:
        """Whether some output, such as a detector's scores, holds the same numbers: runtimes break ties differently."""

        def same_numbers(own: Any, actual: Any) -> bool:
            if not isinstance(own, np.ndarray) or not is_float(own.dtype) or not np.any(own % 1):
                return False
            return not measure(np.sort(own, axis=None), np.sort(actual, axis=None), grade).fault

        pairs = list(zip(self.own, outputs, strict=True))
        return any(all(same_numbers(own[name], got[name]) for own, got in pairs) for name in leeway.discrete)


def row(name: str, gap: Gap) -> dict[str, Any]:
    """An output's entry in checks.json."""
    assert math.isfinite(gap.error)
    return {"name": name, "max_abs_error": float(f"{gap.error:.4g}"), "tolerance": float(f"{gap.allowed:.4g}")}


def _shaped_like(actual: Any, own: Any) -> Any:
    """Some runtimes add or drop axes of length 1."""
    if not isinstance(own, np.ndarray):
        return actual
    array = np.asarray(actual)
    return array.reshape(own.shape) if array.squeeze().shape == own.squeeze().shape else array
