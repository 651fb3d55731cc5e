"""What the source is fed (the user's inputs, an archive's test data, or guesses), and how much its results show."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import onnx

from pipeline.checks import guess as guessing
from pipeline.checks.guess import GUESSES, Guess
from pipeline.checks.input_settings import InputSettings
from pipeline.checks.model_file import ModelFile, Values, fingerprint
from pipeline.checks.plan import CheckPlan
from pipeline.checks.shapes import shapes_of
from pipeline.checks.tolerance import arrays_in, is_float
from pipeline.data.npz import ShapeMismatch
from pipeline.data.stream import SampleStream
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.manifest.data_kinds import DataSet
from pipeline.manifest.model import Verify
from pipeline.onnx_io.weights import Array
from pipeline.util.text import abridged, counted
from pipeline.util.toml_text import toml_value

ENOUGH_DECISIONS = 16
MOST_SAMPLES = 32
MOST_VALUES = 1 << 29
_MOST_GUESSED_VALUES = 1 << 24
_ENOUGH_VALUES = 96
_MOST_DRAWS = 8
_MOST_PASSED = 4
_MOST_LISTED = 8  # a decoder has sixty inputs
_TOKENS_A_TEXT = 16
_REAL_BATCH = 4  # where the batch is free: a step can be right for one sample and wrong for several


@dataclass(frozen=True)
class SampleSet:
    samples: list[Values]
    description: str
    notes: list[str] = field(default_factory=list)
    guess: Guess | None = None
    """What they were drawn from, unless they are real inputs."""
    origin: str = ""
    """Where they come from, if they are real inputs."""

    def followed_by(self, resized: "SampleSet") -> "SampleSet":
        shapes = [f'"{name}" {shape}' for name, shape in shapes_of(resized.samples[0]).items()]
        sizes = ", ".join(abridged(shapes, _MOST_LISTED))
        description = f"{self.description}; and {len(resized.samples)} more with {sizes}"
        return replace(self, samples=self.samples + resized.samples, description=description)


class Sampler:
    """Chooses what the source is fed."""

    def __init__(
        self, plan: CheckPlan, verify: Verify, seed: int, real: SampleSet | None = None, passed: Sequence[Values] = ()
    ) -> None:
        """Raises if `verify` does not fit the source. `passed` are guesses that a later step's reference fed it."""
        self._plan = plan
        self._verify = verify
        self._seed = seed
        self._real = real
        self._passed = passed
        self._inputs = plan.source.inputs
        self._settings = InputSettings(verify, plan)
        self._notes = [*self._settings.notes, *(real.notes if real else ())]

    def candidates(self) -> Iterator[SampleSet]:
        """Ever less likely inputs, for the caller to try until the source runs on one."""
        if self._real and (feeds := self.usable(self._real)):
            yield feeds
            if self._verify.inputs:
                return
        yield from self.guesses()

    def guesses(self) -> Iterator[SampleSet]:
        tried = set()
        short = [replace(GUESSES[0], length=_TOKENS_A_TEXT)] if self._quantizes and self._scores_tokens() else []
        for guess in (*short, *GUESSES):
            feeds = self._guessed(guess)
            if feeds and feeds.description not in tried:
                tried.add(feeds.description)
                yield feeds

    def other_sizes(self, first: SampleSet) -> Iterator[SampleSet]:
        """Inputs like `first` but for the sizes of their free axes, for the caller to try until one runs."""
        if first.guess is None:
            return
        tried = [self._sizes(first.guess)]
        for guess in first.guess.resized():
            if (sizes := self._sizes(guess)) not in tried and (feeds := self._guessed(guess)):
                tried.append(sizes)
                yield feeds

    def passed_on(self, own: SampleSet) -> SampleSet | None:
        """The feeds that a later step's reference made, as far as they fit and `own` lacks them."""
        known = set(map(fingerprint, own.samples))
        new = [each for each in self._passed if own.guess and self._fits(each) and fingerprint(each) not in known]
        snapped = [{name: self._snap(name, value) for name, value in each.items()} for each in new[:_MOST_PASSED]]
        return SampleSet(snapped, "") if new else None

    def as_pixels(self, first: SampleSet) -> SampleSet | None:
        """Inputs like `first`, but from 0 to 255."""
        return self._guessed(replace(first.guess, values="pixels")) if first.guess else None

    def advice(self) -> str:
        advice = _verify_advice(self._inputs, self._sizes(GUESSES[1]))
        return f"see that the steps fix sizes that the model takes; {advice}" if self._plan.fixes_sizes else advice

    def _fits(self, feed: Values) -> bool:
        return all(could_equal(shape, self._plan.shapes[0][name]) for name, shape in shapes_of(feed).items())

    def _sizes(self, guess: Guess) -> dict[str, list[int]]:
        """A batch that the user or a step gives one input is that of the others too."""
        shapes = self._settings.shapes
        own = {name: shape or [1] for name, shape in self._plan.source.input_shapes.items()}
        firsts = [
            shape[0] for name, shape in shapes.items() if shape and len(shape) > 1 and not isinstance(own[name][0], int)
        ]
        batch = next((size for size in firsts if isinstance(size, int)), None) if guess.inner_batch else None
        return guessing.choose_sizes(shapes, self._settings.dims, replace(guess, batch=batch or guess.batch))

    def open_data_set(self) -> SampleStream:
        """The samples of `verify.inputs`, regrouped to the batch that the steps fix."""
        from pipeline.data.samples import read_samples  # most checks guess, and need no reader of images or sound

        source, inputs, sizes = self._verify.inputs, list(self._inputs.values()), self._sizes(GUESSES[1])
        fixed = {name: self._fill(name, sizes[name]) for name in self._settings.fixed}
        shapes = self._settings.shapes if isinstance(source, DataSet) else self._plan.shapes[0]
        if isinstance(source, DataSet):  # the first samples of a sorted set would all be of one class
            source = replace(source, limit=min(source.limit or MOST_SAMPLES, MOST_SAMPLES))
        try:
            return read_samples(source, inputs, shapes=shapes, fixed=fixed, batch=_REAL_BATCH)
        except ShapeMismatch:  # an error only if the source does not take them either
            return read_samples(source, inputs, fixed=fixed)

    def read_data_set(self) -> SampleSet:
        """The first of those."""
        stream = self.open_data_set()
        feeds: list[Values] = []
        used = 0
        for batch in stream.batches():
            feeds.append(dict(batch.feed))
            used += len(batch.names)
            if used >= MOST_SAMPLES:
                break
        note = f"the first {used} of the {stream.count} samples in {stream.name} were used"
        notes = [note] if used < stream.count else []
        return SampleSet(feeds, f"{counted(used, 'sample')} from {stream.name}", notes, origin=stream.name)

    def usable(self, real: SampleSet) -> SampleSet | None:
        """The first of the real samples that have the sizes which the steps fix."""
        usable, origin = list(filter(self._fits, real.samples)), real.origin
        if lacking := len(real.samples) - len(usable):
            self._notes.append(f"{lacking} of the samples in {origin} lack the sizes that a step fixed")
        if len(usable) > MOST_SAMPLES:
            self._notes.append(f"the first {MOST_SAMPLES} of the {len(usable)} samples in {origin} were used")
        chosen = [
            {
                name: self._snap(name, self._fill(name, value.shape) if name in self._settings.fixed else value)
                for name, value in each.items()
            }
            for each in usable[:MOST_SAMPLES]
        ]
        whole = len(chosen) == len(real.samples) and real.description
        description = whole or f"{counted(len(chosen), 'sample')} from {origin}"
        return SampleSet(chosen, description, self._notes, origin=origin) if chosen else None

    def _guessed(self, guess: Guess) -> SampleSet | None:
        sizes = self._sizes(guess)
        total = sum(map(math.prod, sizes.values()))
        least = sum(map(math.prod, self._sizes(GUESSES[-1]).values()))
        if total > max(_MOST_GUESSED_VALUES, min(least * GUESSES[0].batch, MOST_VALUES)):
            return None
        # A few values could all miss a fault, and a flag must be seen both ways.
        flags = [n for n, v in self._inputs.items() if type_name(v.type) == "bool" and math.prod(sizes[n]) == 1]
        count = max(min(-(-_ENOUGH_VALUES // (total or _ENOUGH_VALUES)), _MOST_DRAWS), 2 if flags else 1)
        count = count if guess.values == "usual" else 1
        if self._quantizes and not self._scores_tokens():
            count = max(count, ENOUGH_DECISIONS // 2)  # the other size gives as many again
            count *= 1 + all(isinstance(size, int) for shape in self._settings.shapes.values() for size in shape or ())
        samples: list[Values] = [{} for _ in range(count)]
        parts = []
        for name, value in self._inputs.items():
            dtype, spread = self._distribution(name, sizes, guess)
            for index, sample in enumerate(samples):
                rng = guessing.generator(self._seed, name, index)
                if dtype is None:
                    sample[name] = guessing.draw_container(rng, value.type, guess)
                elif name in self._settings.fixed:
                    sample[name] = self._snap(name, self._fill(name, sizes[name]))
                else:
                    turn = (index % 2, index % 2) if name in flags and spread == (0, 1) else spread
                    drawn = guessing.draw(rng, dtype, sizes[name], turn)
                    sample[name] = self._snap(name, drawn)
            shape = "" if dtype is None else f" {sizes[name]}"
            parts.append(f'"{name}" {type_name(value.type)}{shape}{_spread_text(spread)}')
        listed = "; ".join(abridged(parts, _MOST_LISTED)) or "no inputs"
        text = f"{counted(len(samples), 'sample')} drawn with seed {self._seed}: {listed}"
        return SampleSet(samples, text, self._notes, guess)

    @property
    def _quantizes(self) -> bool:
        return any(step.quantizes and not step.calibrates for step in self._plan.transitions)

    def _scores_tokens(self) -> bool:
        """A language model makes a decision for each token, and its logits are large, so a few short texts do."""
        shapes = (shape_of(value) or [] for name, value in self._plan.source.outputs.items() if "logits" in name)
        return any(len(shape) == 3 and not isinstance(shape[1], int) for shape in shapes)

    def _distribution(self, name: str, sizes: dict[str, list[int]], guess: Guess) -> tuple[np.dtype[Any] | None, Any]:
        if dtype_of(self._inputs[name]) is None:
            return None, None
        types = self._plan.input_types(name)
        # Every file of the chain must be able to take the values, so the narrowest type decides.
        dtype = min(types, key=lambda dtype: (is_float(dtype), dtype.itemsize))
        if name in self._settings.fixed or dtype.kind == "O":
            return dtype, "as set in verify" if name in self._settings.fixed else None
        spread = self._verify.ranges.get(name)
        return dtype, tuple(spread) if spread else guessing.value_range(self._plan.source, name, dtype, sizes, guess)

    def _snap(self, name: str, value: Array) -> Array:
        """Round to values that survive every retyping of the input."""
        types = self._plan.input_types(name) if isinstance(value, np.ndarray) else []
        with np.errstate(all="ignore"):
            for dtype in (*types[1:], *types[:1]):
                if (dtype.kind == "O") == (value.dtype.kind == "O"):
                    value = value.astype(dtype, copy=False)
        return value

    def _fill(self, name: str, sizes: Any) -> Array:
        value = self._settings.fixed[name]
        return value if value.ndim else np.full(sizes, value, value.dtype)


def _spread_text(spread: Any) -> str:
    if isinstance(spread, list):
        return f", the values {', '.join(f'{value:g}' for value in spread)}"
    if isinstance(spread, tuple):
        return f", all {spread[0]:g}" if spread[0] == spread[1] else f", from {spread[0]:g} to {spread[1]:g}"
    return {None: "", "normal": ", standard normal", "mask": ", ones with padding"}.get(spread, f", {spread}")


def _verify_advice(inputs: Mapping[str, onnx.ValueInfoProto], sizes: Mapping[str, list[int]]) -> str:
    """The line that would let the user say what the guesses missed."""
    tables: dict[str, dict[str, object]] = {"shapes": {}, "ranges": {}, "values": {}}
    for name, value in islice(inputs.items(), _MOST_LISTED):
        dtype = dtype_of(value)
        if dtype is None or dtype.kind == "O":
            continue
        if shape_of(value) != sizes[name]:
            tables["shapes"][name] = sizes[name]
        if math.prod(sizes[name]) == 1 and not is_float(dtype):
            tables["values"][name] = True if dtype.kind == "b" else 1
        else:
            tables["ranges"][name] = [0, 1]
    verify = {key: entries for key, entries in tables.items() if entries}
    real = 'verify = { inputs = "inputs.npz" }'
    return f"add verify = {toml_value(verify)} with the right numbers, or {real}" if verify else f"add {real}"


class Coverage(IntEnum):
    """How much an agreement on some results would prove: nothing if they are empty or NaN, little if all alike."""

    NONE = 0
    UNIFORM = 1
    PARTIAL = 2
    FULL = 3


def coverage(samples: list[Values], names: Iterable[str]) -> Coverage:
    arrays = [[array for values in samples for array in arrays_in(values[name])] for name in names]
    floats = [each for each in arrays if any(is_float(array.dtype) for array in each)]
    if not any(map(_holds_numbers, floats or arrays)):
        return Coverage.NONE
    complete = all(map(_holds_numbers, arrays)) and not any(np.isnan(a).any() for each in floats for a in each)
    if all(map(is_uniform, floats or arrays)):
        return Coverage.UNIFORM
    return Coverage.FULL if complete and not any(map(_is_all_zeros, floats)) else Coverage.PARTIAL


def can_vary(file: ModelFile, name: str) -> bool:
    """Whether the inputs decide the tensor's values, and not just its shape."""
    return name in file.varying and not (name in file.producers and file.producers[name].op_type == "ConstantOfShape")


def is_blank(file: ModelFile, samples: list[Values], names: Iterable[str]) -> bool:
    """Whether results that depend on the inputs show nothing of them, like the padding of a detector with no find."""
    arrays = [arrays_in([values[name] for values in samples]) for name in names if can_vary(file, name)]
    return any(is_float(array.dtype) for each in arrays for array in each) and all(map(is_uniform, arrays))


def all_zeros(file: ModelFile, samples: list[Values], names: Iterable[str]) -> list[str]:
    """The tensors of several floats that depend on the inputs, and that are zero throughout."""
    varying = (name for name in names if can_vary(file, name))
    return [name for name in varying if _is_all_zeros(arrays_in([values[name] for values in samples]))]


def _is_all_zeros(arrays: list[Array]) -> bool:
    return any(array.size > 1 for array in arrays) and all(is_float(each.dtype) and not each.any() for each in arrays)


def is_uniform(arrays: list[Array]) -> bool:
    """Whether they hold one value throughout. A lone value counts only if it is zero."""
    filled = [array for array in arrays if array.size]
    if sum(array.size for array in filled) <= 1:
        return not any(array.any() for array in filled)
    return all((array == filled[0].flat[0]).all() for array in filled)


def _holds_numbers(arrays: list[Array]) -> bool:
    return any(np.isfinite(array).any() if is_float(array.dtype) else array.size for array in arrays)
