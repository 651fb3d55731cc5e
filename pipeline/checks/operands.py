"""Sensible values for an input that an operator reads as a size, an exponent, a divisor or the like.

Noise in such a place makes a model crash, or gives results on which runtimes rightly differ.
"""

import math
from collections.abc import Iterator, Mapping

import onnx

from pipeline.checks.model_file import ModelFile
from pipeline.graph import declared
from pipeline.graph.inference import infer_types
from pipeline.graph.interface import shape_of
from pipeline.graph.op_groups import CASTS, RESHAPING
from pipeline.onnx_io import walk

Spread = tuple[float, float] | list[float]
"""The lowest and the highest value, or the very values, which repeat until the input is full."""

_SAME_VALUES = RESHAPING | CASTS
_POSITIVE = 0.5, 2.0
_BY_OPERAND: dict[tuple[str, int], Spread] = {
    ("Pow", 1): [2, 1, 3],  # whole, since a negative base has no other power
    ("Div", 1): _POSITIVE,
    ("Mod", 1): _POSITIVE,
    ("BatchNormalization", 4): _POSITIVE,
    ("QuantizeLinear", 1): (0.01, 0.1),
    ("DequantizeLinear", 1): (0.01, 0.1),
    ("Dropout", 1): (0.1, 0.5),
    ("Bernoulli", 0): (0, 1),
    ("BitShift", 1): [1, 2, 3],
    ("Range", 0): [1],
    ("Range", 1): [9],
    ("Range", 2): [2],
    ("Slice", 1): [0],
    ("Slice", 2): [2],
    ("Slice", 4): [1],
    ("Pad", 1): [0, 1],
    ("OneHot", 1): [10],
    ("Loop", 0): [3],
    ("Tile", 1): [2],
}
_AXES = {("Slice", 3), ("Pad", 3), ("Squeeze", 1), ("Unsqueeze", 1)}
_SHAPES = {("Resize", 3), ("Reshape", 1), ("Expand", 1), ("ConstantOfShape", 0)}
_SCALES = {("Resize", 2), ("Upsample", 1)}
_UNKNOWN_SIZE = 4


def operand_values(file: ModelFile, name: str, sizes: Mapping[str, list[int]]) -> Spread | None:
    """Values for the input `name`, by the first operator that gives it a role. `sizes` has each input's shape."""
    count = math.prod(sizes[name])
    for node, position in _readers(file, name):
        role = node.op_type, position
        if role in _BY_OPERAND:
            return _BY_OPERAND[role]
        if not 0 < count <= declared.LARGEST_RANK:
            continue
        if role in _AXES or (node.op_type.startswith("Reduce") and position == 1):
            return list(map(float, range(count)))
        if role in _SHAPES:
            return list(map(float, _target_shape(file, node, count, sizes)))
        if role in _SCALES or (role == ("Resize", 1) and len(node.input) == 2):
            data, result = _data_shape(file, node, count, sizes), _target_shape(file, node, count, sizes)
            return [new / (old or 1) for old, new in zip(data, result, strict=True)]
    return None


def _readers(file: ModelFile, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Each node that reads the input's values, in subgraphs and functions too, with the position at which it does."""
    carriers = {name}
    for node in walk.nodes_in(file.inlined.graph):
        if carriers.isdisjoint(node.input[:]) or not walk.is_standard(node):
            continue
        for position in (position for position, read in enumerate(node.input) if read in carriers):
            if position == 0 and node.op_type in _SAME_VALUES:
                carriers.add(node.output[0])
            else:
                yield node, position


def _target_shape(file: ModelFile, node: onnx.NodeProto, rank: int, sizes: Mapping[str, list[int]]) -> list[int]:
    """A shape that the node can give: the declared one, where its result is an output of the model."""
    if node.op_type in ("Resize", "Upsample"):
        data = _data_shape(file, node, rank, sizes)
        usual = [size * 2 if axis >= min(2, rank - 2) else size for axis, size in enumerate(data)]
    else:
        usual = {"Reshape": [*[1] * (rank - 1), -1], "Expand": [1] * rank}.get(node.op_type, [_UNKNOWN_SIZE] * rank)
    stated = shape_of(file.outputs[node.output[0]]) if node.output[0] in file.outputs else None
    if stated is None or len(stated) != rank:
        return usual
    return [size if isinstance(size, int) else guess for size, guess in zip(stated, usual, strict=True)]


def _data_shape(file: ModelFile, node: onnx.NodeProto, rank: int, sizes: Mapping[str, list[int]]) -> list[int]:
    """The last `rank` sizes of what the node resizes."""
    name = node.input[0]
    if name in sizes:
        return [*[1] * rank, *sizes[name]][-rank:]
    inferred = declared.shape(infer_types(file.model, [name])[name]) if file.has(name) else None
    batch = next((shape[0] for shape in sizes.values() if len(shape) > 1), 1)
    known = [
        size if isinstance(size, int) else _UNKNOWN_SIZE if axis else batch for axis, size in enumerate(inferred or ())
    ]
    return [*[_UNKNOWN_SIZE] * rank, *known][-rank:]
