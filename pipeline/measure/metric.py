"""What the gate's metrics have in common. Each is shown one sample at a time, and keeps as little of it as it can."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.errors import BuildError
from pipeline.measure.class_axis import ClassAxis
from pipeline.onnx_io.weights import Array

Outputs = Mapping[str, Any]

_WORST_SHOWN = 5
_NEAR_CHANCE = 0.1  # of the way from guessing to a perfect score


class Metric(ABC):
    uses_labels = False

    def __init__(self, outputs: list[str]) -> None:
        self.outputs = outputs
        """The outputs that it reads."""
        self.notes: list[str] = []
        self.chance = 0.0
        """What guessing would score."""
        self.doubt = ""
        """Why a pass on these samples says too little, if it does."""
        self.class_axis = ClassAxis(outputs[0])
        self._worst: list[tuple[float, int, str]] = []
        self._blamed = 0

    @property
    def useless(self) -> float | None:
        """The best score that is hardly better than guessing, if that is known."""
        return near_chance(self.chance)

    @abstractmethod
    def add(self, name: str, result: Outputs, source: Outputs, label: Any) -> None: ...

    @abstractmethod
    def scores(self) -> tuple[float, float]:
        """The source's and the artifact's."""

    def worst(self) -> list[str]:
        """A line for each of the samples on which the artifact did worst."""
        return [line for _, _, line in sorted(self._worst, reverse=True)]

    def _blame(self, loss: float, line: str) -> None:
        self._blamed += 1
        keep = heapq.heappush if len(self._worst) < _WORST_SHOWN else heapq.heappushpop
        keep(self._worst, (loss, -self._blamed, line))


def near_chance(chance: float) -> float:
    return chance + _NEAR_CHANCE * (1 - chance)


def tensor(outputs: Outputs, name: str) -> Array:
    value = outputs[name]
    if not isinstance(value, np.ndarray | np.generic):
        raise BuildError(f'the output "{name}" is no tensor', fix="score another output, or use a metric of your own")
    return np.asarray(value)


def numbers(outputs: Outputs, name: str) -> Array:
    if (value := tensor(outputs, name)).dtype.kind in "OUSc":
        raise BuildError(f'the output "{name}" holds no real numbers', fix="score another output, or use top1")
    return value.astype(np.float64)
