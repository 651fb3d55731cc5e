"""What the source is fed: the user's inputs, an archive's test data, or guesses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from pipeline.checks import guess as guessing
from pipeline.checks.advice import verify_advice
from pipeline.checks.chain import Chain
from pipeline.checks.guess import GUESSES, Guess
from pipeline.checks.request import Request
from pipeline.checks.route import Route
from pipeline.checks.snapshot import Values
from pipeline.checks.tolerance import is_float
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import type_name
from pipeline.graph.npz_inputs import read_samples
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted

MOST_SAMPLES = 32
MOST_VALUES = 1 << 29
_MOST_GUESSED_VALUES = 1 << 24
_ENOUGH_VALUES = 96
_MOST_DRAWS = 8


@dataclass(frozen=True)
class Feeds:
    samples: list[Values]
    description: str
    notes: list[str] = field(default_factory=list)
    guess: Guess | None = None
    """What they were drawn from, unless they are real inputs."""

    def noting(self, notes: list[str]) -> "Feeds":
        return replace(self, notes=self.notes + notes)

    def followed_by(self, resized: "Feeds") -> "Feeds":
        arrays = [(name, value) for name, value in resized.samples[0].items() if isinstance(value, np.ndarray)]
        sizes = ", ".join(f'"{name}" {list(value.shape)}' for name, value in arrays)
        description = f"{self.description}; and {len(resized.samples)} more with {sizes}"
        return replace(self, samples=self.samples + resized.samples, description=description)


class Feeder:
    def __init__(self, chain: Chain, route: Route) -> None:
        """Raises if `verify` does not fit the source."""
        self._chain = chain
        self._route = route
        self._verify = chain.verify
        self._inputs = route.source.inputs
        self._request = Request(chain.verify, route)
        self._notes = list(self._request.notes)

    def candidates(self) -> Iterator[Feeds]:
        """Ever less likely inputs, for the caller to try until the source runs on one."""
        verify = self._verify
        if verify.inputs:
            path = Path(verify.inputs)
            if feeds := self._given(read_samples(path, list(self._inputs.values())), path.name):
                yield feeds
                return
        elif not (verify.shapes or verify.dims or verify.ranges or verify.values):
            samples = [sample for files in self._chain.samples if (sample := self._read_test_set(files))]
            if feeds := self._given(samples, "the archive's test data"):
                yield feeds
        tried = set()
        for guess in GUESSES:
            feeds = self._guessed(guess)
            if feeds and feeds.description not in tried:
                tried.add(feeds.description)
                yield feeds

    def other_sizes(self, first: Feeds) -> Iterator[Feeds]:
        """Inputs like `first` but for the sizes of their free axes, for the caller to try until one runs."""
        if first.guess is None:
            return
        tried = [self._sizes(first.guess)]
        for guess in first.guess.resized():
            if (sizes := self._sizes(guess)) not in tried and (feeds := self._guessed(guess)):
                tried.append(sizes)
                yield feeds

    def advice(self) -> str:
        advice = verify_advice(self._inputs, self._sizes(GUESSES[1]))
        fixes_sizes = any(link.stage.use == "set_input_shapes" for link in self._route.links)
        return f"see that set_input_shapes gives sizes that the model takes; {advice}" if fixes_sizes else advice

    def _sizes(self, guess: Guess) -> dict[str, list[int]]:
        return guessing.choose_sizes(self._request.shapes, self._request.dims, guess)

    def _given(self, samples: list[Values], origin: str) -> Feeds | None:
        shapes = self._route.shapes[0]
        usable = [each for each in samples if all(could_equal(each[name].shape, shapes[name]) for name in each)]
        if len(usable) < len(samples):
            self._notes.append(
                f"{len(samples) - len(usable)} of the samples in {origin} lack the sizes that a step fixed"
            )
        if len(usable) > MOST_SAMPLES:
            self._notes.append(f"the first {MOST_SAMPLES} of the {len(usable)} samples in {origin} were used")
        chosen = [
            {
                name: self._snap(name, self._fill(name, value.shape) if name in self._request.fixed else value)
                for name, value in each.items()
            }
            for each in usable[:MOST_SAMPLES]
        ]
        return Feeds(chosen, f"{counted(len(chosen), 'sample')} from {origin}", self._notes) if chosen else None

    def _read_test_set(self, files: tuple[Path, ...]) -> Values | None:
        try:
            tensors = [onnx.TensorProto.FromString(file.read_bytes()) for file in files]
            if any(tensor.external_data for tensor in tensors):
                return None
            named = {tensor.name for tensor in tensors} == set(self._inputs)
            order = [tensor.name for tensor in tensors] if named else self._inputs
            return dict(zip(order, map(numpy_helper.to_array, tensors), strict=True))
        except (DecodeError, ValueError, TypeError, KeyError):
            self._notes.append("a test set of the archive does not hold one tensor for each input")
            return None

    def _guessed(self, guess: Guess) -> Feeds | None:
        sizes = self._sizes(guess)
        total = sum(map(math.prod, sizes.values()))
        least = sum(map(math.prod, self._sizes(GUESSES[-1]).values()))
        if total > max(_MOST_GUESSED_VALUES, min(least * GUESSES[0].batch, MOST_VALUES)):
            return None
        # A few values could all miss a fault, and a flag must be seen both ways.
        flags = [n for n, v in self._inputs.items() if type_name(v.type) == "bool" and math.prod(sizes[n]) == 1]
        count = max(min(-(-_ENOUGH_VALUES // (total or _ENOUGH_VALUES)), _MOST_DRAWS), 2 if flags else 1)
        samples: list[Values] = [{} for _ in range(count if guess.values == "usual" else 1)]
        parts = []
        for name, value in self._inputs.items():
            dtype, spread = self._distribution(name, sizes, guess)
            for index, sample in enumerate(samples):
                rng = guessing.generator(self._chain.seed, name, index)
                if dtype is None:
                    sample[name] = guessing.draw_container(rng, value.type, guess)
                elif name in self._request.fixed:
                    sample[name] = self._snap(name, self._fill(name, sizes[name]))
                else:
                    turn = (index % 2, index % 2) if name in flags and spread == (0, 1) else spread
                    drawn = guessing.draw(rng, dtype, sizes[name], turn)
                    sample[name] = self._snap(name, drawn)
            shape = "" if dtype is None else f" {sizes[name]}"
            parts.append(f'"{name}" {type_name(value.type)}{shape}{_spread_text(spread)}')
        text = (
            f"{counted(len(samples), 'sample')} drawn with seed {self._chain.seed}: {'; '.join(parts) or 'no inputs'}"
        )
        return Feeds(samples, text, self._notes, guess)

    def _distribution(self, name: str, sizes: dict[str, list[int]], guess: Guess) -> tuple[np.dtype[Any] | None, Any]:
        if dtype_of(self._inputs[name]) is None:
            return None, None
        types = self._route.input_types(name)
        # Every file of the chain must be able to take the values, so the narrowest type decides.
        dtype = min(types, key=lambda dtype: (is_float(dtype), dtype.itemsize))
        if name in self._request.fixed or dtype.kind == "O":
            return dtype, "as set in verify" if name in self._request.fixed else None
        spread = self._verify.ranges.get(name)
        return dtype, tuple(spread) if spread else guessing.value_range(self._route.source, name, dtype, sizes, guess)

    def _snap(self, name: str, value: Array) -> Array:
        """Round to values that survive every retyping of the input."""
        types = self._route.input_types(name)
        with np.errstate(all="ignore"):
            for dtype in (*types[1:], *types[:1]):
                if (dtype.kind == "O") == (value.dtype.kind == "O"):
                    value = value.astype(dtype, copy=False)
        return value

    def _fill(self, name: str, sizes: Any) -> Array:
        value = self._request.fixed[name]
        return value if value.ndim else np.full(sizes, value, value.dtype)


def _spread_text(spread: Any) -> str:
    if isinstance(spread, tuple):
        return f", all {spread[0]:g}" if spread[0] == spread[1] else f", from {spread[0]:g} to {spread[1]:g}"
    return {None: "", "normal": ", standard normal", "mask": ", ones with padding"}.get(spread, f", {spread}")
