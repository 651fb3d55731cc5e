"""Samples that are read as they are needed, so that memory does not grow with their number."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import onnx

from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import DataSet
from pipeline.onnx_io.weights import Array
from pipeline.util import progress
from pipeline.util.text import some_quoted

Feed = dict[str, Array]
"""A value for each input of a model."""
Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class Inputs:
    """Those of the model that a stream feeds."""

    declared: Mapping[str, onnx.ValueInfoProto]
    shapes: Mapping[str, Shape | None]
    fixed: Mapping[str, Array]
    """Values that the data set need not hold."""
    batch: int
    """The most samples in a feed, where the batch is free."""

    @property
    def unfed(self) -> list[str]:
        return [name for name in self.declared if name not in self.fixed]

    def the_one_fed(self, data: DataSet, besides: str = "") -> str:
        unfed = [name for name in self.unfed if name != besides]
        if len(unfed) != 1:
            raise BuildError(
                f"{data} feeds one input, and the model needs {some_quoted(unfed) or 'none'}",
                fix="give the other inputs a value with bind_inputs or verify.values, or use an .npz of samples",
            )
        return unfed[0]


@dataclass(frozen=True)
class Batch:
    """What one run of the model is fed."""

    feed: Feed
    names: list[str]
    """What messages call each sample in it."""
    labels: Array | None
    """One for each name."""
    rows: int
    """The length of the batch axis, or 0 if the whole feed is one sample. Rows past the names only fill the batch."""
    positions: Sequence[int] = ()
    """Those of its samples in the stream."""


class SampleStream(ABC):
    """Iterating gives a feed for each run of the model, and may be repeated. It can be sent to a child process."""

    name: str
    """What messages call the data set."""
    count: int
    """The number of samples, of which a feed may hold several."""
    labels: Array | None
    """One for each sample."""
    labels_problem: BuildError | None = None
    """What is wrong with labels that are there and cannot be used. It matters only to those who need them."""

    class_folders: int = 0
    """How many there are, if the labels are their sorted positions. That is right only if no class is missing."""
    _subset: Sequence[int] | None = None

    def __init__(self, name: str, count: int, labels: Array | None, per_feed: int) -> None:
        self.name, self.count, self.labels = name, count, labels
        self.per_feed = per_feed

    def __len__(self) -> int:
        return len(self._groups())

    def only(self, feeds: Sequence[int]) -> Self:
        """The feeds at these positions. The others are not read."""
        chosen, present = copy.copy(self), self._feed_numbers()
        chosen._subset = [present[at] for at in sorted(set(feeds)) if at < len(present)]
        return chosen

    def __iter__(self) -> Iterator[Feed]:
        return (batch.feed for batch in self.batches())

    def batches(self, activity: str = "reading") -> Iterator[Batch]:
        """Each feed with its samples' names and labels. `activity` is shown on the progress bar."""
        with progress.counter(f"{activity} {self.name}", sum(map(len, self._groups())), "samples") as advance:
            for batch in self.read():
                yield batch
                advance(len(batch.names))

    @abstractmethod
    def read(self) -> Iterator[Batch]: ...

    def _feed_numbers(self) -> Sequence[int]:
        return range(-(-self.count // self.per_feed)) if self._subset is None else self._subset

    def _groups(self) -> list[range]:
        """The samples of each feed."""
        size = self.per_feed
        return [range(number * size, min((number + 1) * size, self.count)) for number in self._feed_numbers()]

    def _labels_of(self, group: range) -> Array | None:
        return None if self.labels is None else self.labels[group.start : group.stop]
