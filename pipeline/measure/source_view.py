"""The source behind a step that changes what an image input takes. It gets the data set's own numbers.

Seen through that step's reference it would share the step's mistakes, and no drop would show.
"""

from dataclasses import dataclass, replace

import numpy as np

from pipeline.checks.ends import ChainEnds
from pipeline.checks.model_file import Values
from pipeline.checks.transition import Transition
from pipeline.data.images import ImageStream
from pipeline.data.pixels import View
from pipeline.data.stream import Batch


class OwnNumbers:
    def __init__(self, ends: ChainEnds, stream: ImageStream, first: int) -> None:
        """`first` is the position of the first step with a reference."""
        self._head = replace(ends, transitions=ends.transitions[:first])
        self._later, self._stream = ends.transitions[first:], stream
        inputs = self._head.artifact.inputs.values()
        self._input = max(inputs, key=lambda value: len(value.type.tensor_type.shape.dim) in (3, 4)).name

    @classmethod
    def of(cls, ends: ChainEnds, stream: ImageStream) -> "OwnNumbers | None":
        """None where every step passes the pixels on as they are."""
        referenced = [at for at, step in enumerate(ends.transitions) if step.reference]
        if referenced and (stream.feeds_frames or any(_may_change_pixels(ends.transitions[at]) for at in referenced)):
            return cls(ends, stream, referenced[0])
        return None

    def run(self, batch: Batch, row: int, names: list[str]) -> tuple[Values, list[View]]:
        """The outputs for a batch in which every row is this sample, and where its photo lies in the model's input."""
        head, name, stream = self._head, self._input, self._stream
        feed: Values = dict(batch.feed)
        if batch.rows > 1:
            feed[stream.input] = np.repeat(feed[stream.input][row : row + 1], batch.rows, 0)
        views: list[View] = []

        @dataclass(frozen=True)
        class Tail(ChainEnds):
            def run_first(self, feed: Values, names: list[str]) -> Values:
                own, views[:] = stream.for_source(batch.positions[row], head.artifact.inputs[name], feed[name].shape)
                return head.run_source(feed | {name: own}, names)

        return Tail(head.artifact, self._later).run_source(feed, names), views


def _may_change_pixels(step: Transition) -> bool:
    is_users = bool(getattr(step.reference, "plugin", "")) or step.stage.effects.same_as == "preprocess"
    return is_users or not all(map(step.takes_the_same, step.after.inputs))
