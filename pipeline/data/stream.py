"""Samples that are read as they are needed, so that memory does not grow with their number."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.onnx_io.weights import Array
from pipeline.util import progress

Feed = dict[str, Array]
"""A value for each input of a model."""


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


class SampleStream(ABC):
    """Iterating gives a feed for each run of the model, and may be repeated. It can be sent to a child process."""

    name: str
    """What messages call the data set."""
    count: int
    """The number of samples, of which a feed may hold several."""
    labels: Array | None
    """One for each sample."""
    labels_problem: str = ""
    """What is wrong with labels that are there and cannot be used. It matters only to those who need them."""

    def __init__(self, name: str, count: int, labels: Array | None, per_feed: int) -> None:
        self.name, self.count, self.labels = name, count, labels
        self._per_feed = per_feed

    def __len__(self) -> int:
        return -(-self.count // self._per_feed)

    def __iter__(self) -> Iterator[Feed]:
        return (batch.feed for batch in self.batches())

    def batches(self, activity: str = "reading") -> Iterator[Batch]:
        """Each feed with its samples' names and labels. `activity` is shown on the progress bar."""
        with progress.counter(f"{activity} {self.name}", self.count, "samples") as advance:
            for batch in self._read():
                yield batch
                advance(len(batch.names))

    @abstractmethod
    def _read(self) -> Iterator[Batch]: ...

    def _groups(self) -> Iterator[range]:
        """The samples of each feed."""
        return (range(start, min(start + self._per_feed, self.count)) for start in range(0, self.count, self._per_feed))

    def _labels_of(self, group: range) -> Array | None:
        return None if self.labels is None else self.labels[group.start : group.stop]
