"""Real inputs, which may name the source's inputs or the artifact's, and bringing them to any file of the chain."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from pipeline.checks.chain import Chain
from pipeline.checks.guess import complete_feed
from pipeline.checks.input_settings import settings_after
from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import MOST_SAMPLES, Sampler, SampleSet
from pipeline.checks.tolerance import arrays_in
from pipeline.checks.transition import Transition
from pipeline.errors import BuildError
from pipeline.graph.interface import type_name
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.manifest.model import Verify

_MOST_FURTHER_VALUES = 1 << 21
_MOST_LOST = 0.01
"""Of an input's largest value. Rounding pixels to whole numbers, or floats to BF16, loses less."""


@dataclass(frozen=True)
class RealSamples:
    feeds: SampleSet
    position: int = 0
    """How many steps lie before the file whose inputs they name."""

    sampler: Sampler | None = None
    """The one that read them from `verify.inputs`."""

    def further(self) -> Iterator["RealSamples"]:
        """The later samples, some at a time: all of a small set, and else those with the largest values."""
        if not self.sampler:
            return
        feeds, origin = self.feeds.samples, self.feeds.origin
        most = max(_MOST_FURTHER_VALUES // max(sum(map(np.size, feeds[0].values())), 1), 2) if feeds else 0
        kept: list[tuple[tuple[float, float], Values]] = []
        for batch in islice(self.sampler.open_data_set().batches(), len(feeds), None):
            kept.append((_magnitudes(batch.feed), dict(batch.feed)))
            if len(kept) >= 2 * most:
                kept = _largest(kept, most)
        chosen = [feed for _, feed in _largest(kept, most)]
        for start in range(0, len(chosen), MOST_SAMPLES):
            part = SampleSet(chosen[start : start + MOST_SAMPLES], f"later samples from {origin}", origin=origin)
            yield RealSamples(part, self.position)

    def at(self, position: int, transitions: Sequence[Transition]) -> SampleSet | None:
        """The same samples for the file after `position` steps, if they can be brought there."""
        if position >= self.position:
            samples = feeds_after(self.feeds.samples, transitions[self.position : position])
        else:
            samples = feeds_before(self.feeds.samples, transitions[position : self.position])
        return replace(self.feeds, samples=samples) if samples or not self.feeds.samples else None

    def lost_in_retyping(self, transitions: Sequence[Transition]) -> str:
        """Says which step gave an input a type that cannot hold these samples. Both models get what is left of them."""
        feeds = self.feeds.samples
        for step in transitions[self.position :]:
            pairs = [(feed, moved) for feed in feeds if (moved := step.feed_after(feed)) is not None]
            for name, value in step.after.inputs.items():
                if any(_is_mangled(feed[step.origin(name) or ""], moved[name]) for feed, moved in pairs):
                    return (
                        f'{step.stage.label} made "{name}" {type_name(value.type)}, which cannot hold the values in '
                        f"{self.feeds.origin}"
                    )
            feeds = [moved for _, moved in pairs]
        return ""


def _magnitudes(feed: Mapping[str, Any]) -> tuple[float, float]:
    """The largest value and the sum, either of which may be what overflows."""
    arrays = [np.abs(array.astype(np.float64)) for array in arrays_in(list(feed.values())) if array.dtype.kind in "fiu"]
    return max((float(each.max(initial=0)) for each in arrays), default=0), float(sum(each.sum() for each in arrays))


def _largest(feeds: list[tuple[tuple[float, float], Values]], count: int) -> list[tuple[tuple[float, float], Values]]:
    by_peak = sorted(feeds, key=lambda each: -each[0][0])
    return [*by_peak[: count // 2], *sorted(by_peak[count // 2 :], key=lambda each: -each[0][1])[: count - count // 2]]


def _is_mangled(old: object, new: object) -> bool:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)) or old.dtype == new.dtype:
        return False
    if old.dtype.kind in "OUS" or new.dtype.kind in "OUS":
        return False
    was, now = (array.astype(np.float64).ravel() for array in (old, new))
    finite = np.isfinite(was)
    return not np.allclose(now[finite], was[finite], rtol=0, atol=_MOST_LOST * np.abs(was[finite]).max(initial=0))


def feeds_after(feeds: list[Values], transitions: Sequence[Transition]) -> list[Values]:
    """Those of the feeds that can be followed through the steps, as the last file takes them."""
    for transition in transitions:
        feeds = [moved for feed in feeds if (moved := transition.feed_after(feed)) is not None]
    return feeds


def feeds_before(feeds: list[Values], transitions: Sequence[Transition]) -> list[Values]:
    """The reverse of `feeds_after`. An input that a step removed is guessed."""
    for transition in reversed(transitions):
        if transition.reference or transition.cuts:
            return []
        file = transition.before
        moved = (transition.feed_before(feed) for feed in feeds)
        feeds = [complete_feed(file, file.input_shapes, feed, 0) for feed in moved if feed is not None]
    return feeds


def read_real_samples(chain: Chain, source: ModelFile, transitions: Sequence[Transition]) -> RealSamples | None:
    """The user's inputs, or else an archive's test data, unless `verify` steers the guesses."""
    verify = chain.verify
    if verify.inputs:
        return _read_for_either_end(verify, source, transitions)
    if verify.steers_guesses or not chain.samples:
        return None
    samples = [sample for files in chain.samples if (sample := _read_test_set(files, source))]
    is_whole = len(samples) == len(chain.samples)
    notes = [] if is_whole else ["a test set of the archive does not hold one tensor for each input"]
    return RealSamples(SampleSet(samples, "", notes, origin="the archive's test data"))


def _read_for_either_end(verify: Verify, source: ModelFile, transitions: Sequence[Transition]) -> RealSamples:
    """The samples for the source if they fit it and reach the artifact, and else for the artifact if they fit that."""

    def read_for_artifact() -> RealSamples:
        plan = CheckPlan(transitions[-1].after if transitions else source, [])
        sampler = Sampler(plan, settings_after(verify, source, transitions), 0)
        return RealSamples(sampler.read_data_set(), len(transitions), sampler)

    if isinstance(verify.inputs, ImageFolder) and verify.inputs.frames:  # frames may have the source's type and shape
        if not any(step.cuts or step.is_opaque for step in transitions):
            with suppress(BuildError):
                return read_for_artifact()
        verify = replace(verify, inputs=replace(verify.inputs, frames=None))
    first = CheckPlan(source, list(takewhile(lambda step: not step.reference, transitions)))
    sampler = Sampler(first, settings_after(verify, source, []), 0)
    try:
        found = RealSamples(sampler.read_data_set(), 0, sampler)
    except BuildError as error:
        try:
            return read_for_artifact()
        except BuildError as other:
            if other.what != error.what:
                error.details.append(f"it does not fit the artifact either: {other.what}")
            raise error from None
    if any(step.cuts or step.is_opaque for step in transitions) or found.at(len(transitions), transitions):
        return found
    with suppress(BuildError):
        return read_for_artifact()
    return found


def _read_test_set(files: tuple[Path, ...], source: ModelFile) -> Values | None:
    try:
        tensors = [onnx.TensorProto.FromString(file.read_bytes()) for file in files]
        if any(tensor.external_data for tensor in tensors):
            return None
        named = {tensor.name for tensor in tensors} == set(source.inputs)
        order = [tensor.name for tensor in tensors] if named else source.inputs
        return dict(zip(order, map(numpy_helper.to_array, tensors), strict=True))
    except (DecodeError, ValueError, TypeError, KeyError):
        return None
