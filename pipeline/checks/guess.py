"""Inventing inputs that an ordinary model runs on."""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.operands import Spread, operand_values
from pipeline.checks.shapes import Shape, fixed_axes, shapes_of, summands, total_of
from pipeline.checks.tolerance import is_float
from pipeline.graph import declared, operators
from pipeline.graph.elements import dtype_of
from pipeline.graph.op_groups import CASTS, MOVING, QDQ
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array

_PAST_LENGTH = 4
_SAMPLE_RATES = 16000, 8000
_SMALLEST_IMAGE = 32
_KEEPS_VALUES = MOVING | CASTS | {"Clip", "Pad", "Compress"}
_JOINS_VALUES = {"Concat", "Where", "Min", "Max"}
_KEEPS_ROWS = CASTS | QDQ | {"Identity", "Mul", "Div"}
_MANY_ROWS = 256
_FACTORS = {"speed", "scale", "scales", "temperature", "rate"}
_STATES = {"state", "states"}
_MOST_FACTORS = 8
_WORDS = np.array(["the", "quick", "Brown", "fox", "a", "b", "1"], object)


@dataclass(frozen=True)
class Guess:
    batch: int
    length: int
    """Of the other free axes."""
    step: int = 0
    """How much longer each further free axis of a tensor is."""
    values: Literal["usual", "positive", "pixels", "ones"] = "usual"
    inner_batch: bool = False
    """Whether an unnamed axis before a fixed last one is the batch, as in a recurrent state."""

    def resized(self) -> list["Guess"]:
        """The same with other sizes, the most different first. Many image models need a multiple of 32."""
        batch, longer = 1 if self.batch > 1 else 3, self.length + 32
        sizes = [(batch, longer + 1), (batch, longer), (batch, self.length), (self.batch, longer)]
        return [replace(self, batch=batch, length=length, step=0) for batch, length in sizes]


# The first has a batch and uneven sides, so that a step which assumes otherwise is caught.
GUESSES = (
    Guess(2, 64, step=32),
    Guess(1, 64),
    Guess(1, 224),
    Guess(1, 64, values="positive"),
    Guess(1, 224, values="pixels"),
    Guess(1, 512, inner_batch=True),
    Guess(1, 16000, inner_batch=True),
    Guess(1, 256, values="positive", inner_batch=True),
    Guess(1, 8, values="ones"),
    Guess(1, 1, values="ones"),
)


def choose_sizes(shapes: Mapping[str, Shape | None], dims: Mapping[str, int], guess: Guess) -> dict[str, list[int]]:
    """A size for every free axis. Axes of one name get the same, and one that is named as a sum gets that sum."""
    stated: dict[str, Shape] = {name: [None, None] if shape is None else shape for name, shape in shapes.items()}
    symbols = [axis for shape in stated.values() for axis in shape if isinstance(axis, str)]
    sums = {axis: terms for axis in symbols if (terms := summands(axis, [*symbols, *dims]))}
    bound = dict(dims)
    for axis in filter(dims.__contains__, sums):
        _share_out(dims[axis], sums[axis], bound)
    chosen: dict[str, list[int]] = {}
    for name in sorted(stated, key=lambda name: -len(shapes[name] or [])):
        shape, chosen[name], length = stated[name], [], guess.length
        for index, each in enumerate(shape):
            size = each if isinstance(each, int) else bound.get(each or "", _usual_size(shape, index, guess))
            if size is None:
                size, length = length, length + guess.step
            if isinstance(each, str) and each != "?" and each not in sums:
                bound[each] = size
            chosen[name].append(size)
    for axis, terms in sums.items():
        usual = {term: _usual_size([term], 0, guess) or guess.length for term in terms}
        bound.setdefault(axis, total_of(terms, usual | bound))
    return {
        name: [bound[str(axis)] if axis in sums else size for axis, size in zip(stated[name], sizes, strict=True)]
        for name, sizes in chosen.items()
    }


def _share_out(total: int, terms: list[str], bound: dict[str, int]) -> None:
    """Give the terms that have no size one, so that they add up to `total`."""
    if unbound := [term for term in terms if not term.isdigit() and term not in bound]:
        rest = total - total_of([term for term in terms if term not in unbound], bound)
        if rest >= 0:
            share = rest // len(unbound)
            bound |= dict.fromkeys(unbound, share) | {unbound[-1]: rest - share * (len(unbound) - 1)}


def _usual_size(shape: Shape, index: int, guess: Guess) -> int | None:
    label = str(shape[index] or "").lower()
    if "batch" in label or (index == 0 and len(shape) > 1):
        return guess.batch
    if "past" in label or "total" in label:
        return _PAST_LENGTH + (guess.length if "total" in label else 0)
    if "chan" in label or (index == 1 and len(shape) == 4 and not isinstance(shape[3], int)):
        return 3
    if guess.inner_batch and (index == 0 or isinstance(shape[-1], int)):
        return guess.batch
    return None


def generator(seed: int, name: str, sample: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode(errors="replace")), sample])


def value_range(
    file: ModelFile, name: str, dtype: np.dtype[Any], sizes: Mapping[str, list[int]], guess: Guess
) -> Spread | Literal["normal", "mask"]:
    """Where an input's values should lie, going by its type, its name and what reads it."""
    words = set(re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    if dtype.kind in "iub" and guess.values == "ones":
        return 1, 1
    if "mask" in words and sizes[name]:
        return "mask"
    if dtype.kind != "b" and guess.values != "ones" and (values := operand_values(file, name, sizes)):
        return (1, 9) if isinstance(values, tuple) and not is_float(dtype) else values
    if "sr" in words or ("rate" in words and (not is_float(dtype) or words & {"sample", "sampling"})):
        rate = _SAMPLE_RATES[guess.values != "usual"] if dtype.itemsize > 1 else 1
        return rate, rate
    if is_float(dtype):
        if words & _STATES and "hidden" not in words:
            return -0.1, 0.1  # a state starts at 0, and zeros alone would hide the recurrent weights
        if words & _FACTORS and math.prod(sizes[name]) <= _MOST_FACTORS:
            return 0.5, 1.5
        if guess.values == "pixels":
            return 0, 255
        return (0, 1) if _is_image(sizes[name]) or guess.values != "usual" else "normal"
    if dtype.kind not in "iu":
        return 0, 1
    limits = np.iinfo(dtype)
    if rows := _table_rows(file, name):
        return 0, min(rows - 1, limits.max)
    if dtype.itemsize == 1:
        return limits.min, limits.max
    if words & {"len", "lens", "length", "lengths", "size", "sizes", "shape"}:
        return guess.length, guess.length
    if math.prod(sizes[name]) == 1:  # often a count, as TopK's is, and some runtimes refuse a count of 0
        return int(guess.values == "usual" or not sizes[name]), 1
    return (0, 9) if guess.step else (0, 1)


def _is_image(sizes: list[int]) -> bool:
    if len(sizes) < 3 or sorted(sizes)[-2] < _SMALLEST_IMAGE:
        return False
    return 3 in sizes if len(sizes) == 3 else 3 in sizes[1:] or 1 in sizes[1:]


def _table_rows(file: ModelFile, name: str) -> int:
    """The number of entries of the smallest table that the input indexes, in subgraphs and functions too, or 0."""
    tables: dict[str, Shape] = {other: shape or [] for other, shape in file.input_shapes.items()}
    carriers, rows = {name}, list[int | str | None]()

    def visit(body: onnx.GraphProto) -> None:
        tables.update({stored: list(tensor.dims) for stored, tensor in operators.stored_tensors(body).items()})
        for node in body.node:
            first, second = [*node.input[:2], "", ""][:2]  # another domain's operator may have fewer inputs
            if node.op_type.startswith("Gather") and second in carriers and (table := tables.get(first)):
                rows.append(table[walk.int_attribute(node, "axis") % len(table)])
            elif (node.op_type in _KEEPS_VALUES and first in carriers) or (
                node.op_type in _JOINS_VALUES and not carriers.isdisjoint(node.input)
            ):
                carriers.update(node.output)
            elif node.op_type in _KEEPS_ROWS and first in tables and first not in carriers:
                tables[node.output[0]] = tables[first]
            elif node.op_type == "Transpose" and len(tables.get(first, ())) == 2:
                tables[node.output[0]] = tables[first][::-1]
            for inner in walk.subgraphs(node):
                # A body's inputs and outputs line up with its node's from the end.
                given = zip(reversed(node.input), reversed(inner.input), strict=False)
                carriers.update(value.name for outer, value in given if outer in carriers)
                visit(inner)
                results = zip(reversed(node.output), reversed(inner.output), strict=False)
                carriers.update(outer for outer, value in results if value.name in carriers)

    visit(file.inlined.graph)
    return min((count for count in rows if isinstance(count, int)), default=0)


def draw(rng: np.random.Generator, dtype: np.dtype[Any], sizes: list[int], spread: Any) -> Array:
    """An array with values as `value_range` describes them."""
    if dtype.kind == "O":
        return np.asarray(rng.choice(_WORDS, sizes), object)
    if spread == "normal":
        return np.asarray(rng.standard_normal(sizes, np.float64 if dtype.itemsize > 4 else np.float32), dtype)
    if spread == "mask":
        mask = np.ones(sizes, dtype)
        if mask.size:
            last_row = mask.reshape(-1, sizes[-1])[-1]
            last_row[len(last_row) - len(last_row) // 4 :] = 0  # padding
        return mask
    if isinstance(spread, list):
        return np.resize(np.array(spread), sizes).astype(dtype)
    low, high = spread
    if is_float(dtype):
        return np.asarray(rng.uniform(low, high, sizes), dtype)
    drawn = np.asarray(rng.integers(math.ceil(low), math.floor(high), sizes, endpoint=True))
    if high - low > _MANY_ROWS and drawn.size > 2:  # a draw would miss the ends of a table, where special tokens lie
        drawn.flat[1:3] = math.floor(high), math.ceil(low)
    return drawn.astype(dtype)


def draw_container(rng: np.random.Generator, kind: onnx.TypeProto, guess: Guess) -> Any:
    """A sequence, a map or an optional."""
    match kind.WhichOneof("value"):
        case "sequence_type":
            return [draw_container(rng, kind.sequence_type.elem_type, guess) for _ in range(2)]
        case "optional_type":
            return draw_container(rng, kind.optional_type.elem_type, guess)
        case "map_type":
            keys: Iterable[Any] = _WORDS if kind.map_type.key_type == onnx.TensorProto.STRING else range(8)
            return {key: draw_container(rng, kind.map_type.value_type, guess).item(0) for key in keys}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type or onnx.TensorProto.FLOAT)
    sizes = choose_sizes({"": declared.shape(kind)}, {}, guess)[""]
    return draw(rng, dtype, sizes, "normal" if is_float(dtype) else (0, 1))


def complete_feed(file: ModelFile, shapes: dict[str, Shape | None], known: Values, seed: int) -> Values:
    """The `known` values, with guesses for each input that cannot be derived from the source's."""
    guess = GUESSES[1]
    fed = shapes_of(known)
    dims = dict(axis for name in shapes for axis in fixed_axes(shapes[name], fed.get(name)))
    sizes = choose_sizes(shapes, dims, guess)
    feed = {}
    for name, value in file.inputs.items():
        rng, dtype = generator(seed, name, 0), dtype_of(value)
        if name in known:
            feed[name] = known[name]
        elif dtype is None:
            feed[name] = draw_container(rng, value.type, guess)
        else:
            spread = value_range(file, name, dtype, sizes, guess)
            feed[name] = draw(rng, dtype, sizes[name], spread)
    return feed
