"""Rules for Casts, and for integer types in which a backend cannot compute."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.graph.elements import numpy_type
from pipeline.graph.op_groups import COMPARING, MOVING
from pipeline.graph.surgeon.lookup import is_op, writer
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering

SMALL_INTEGERS = tuple(map(np.dtype, (np.uint8, np.int8, np.uint16, np.int16)))
_WIDE = ("int32", "int64")
_SELECTING = MOVING | COMPARING | {"Concat", "Pad", "DepthToSpace", "SpaceToDepth", "Where", "Trilu"}
_SELECTING |= {"Max", "Min", "Clip", "Relu", "Sign", "MaxPool", "ReduceMax", "ReduceMin", "TopK", "ArgMax", "ArgMin"}
"""These only move, choose or compare values, so they do the same in any type that holds them."""
_WRAPPING = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")


@lowering("CastLike")
def cast_like(edit: Rewriter, node: gs.Node) -> Value:
    """CastLike(x, y) = Cast(x) to the type of y."""
    return edit.Cast(node.inputs[0], to=edit.type_of(node.inputs[1]), **node.attrs)


@lowering("Cast", keeps_operator=True)
def needless_cast(edit: Rewriter, node: gs.Node) -> Value:
    """A Cast to the type that it reads is its input, and Cast(Cast(x)) = Cast(x) where the inner one loses nothing."""
    x, wanted, source = node.inputs[0], _target(node), writer(node.inputs[0])
    if edit.type_of(x) == wanted:
        return x
    if is_op(source, "Cast"):
        first, middle = edit.type_of(source.inputs[0]), edit.type_of(x)
        # NumPy calls it safe to put int64 into float64.
        is_exact = np.can_cast(first, middle) and not (first.itemsize == 8 and first.kind != middle.kind)
        keeps_low_bits = (middle.name, wanted.name) == ("int64", "int32")
        if (
            is_exact
            or keeps_low_bits
            or (id(source) in edit.narrowings and (wanted.kind == "f" or wanted.name in _WIDE))
        ):
            return edit.cast(source.inputs[0], wanted)
    raise NotApplicable


@lowering("Cast", keeps_operator=True)
def cast_to_bool(edit: Rewriter, node: gs.Node) -> Value:
    """bool(x) = not x == 0."""
    x = node.inputs[0]
    if _target(node) != np.bool_:
        raise NotApplicable
    return edit.Not(edit.Equal(edit.widen(x) if edit.type_of(x) in SMALL_INTEGERS else x, 0))


@lowering("Cast", keeps_operator=True)
def cast_to_small_integer(edit: Rewriter, node: gs.Node) -> Value:
    """The low 8 or 16 bits of x, kept in float32 for the readers."""
    x, wanted = node.inputs[0], _target(node)
    if wanted not in SMALL_INTEGERS or not x.name or not node.outputs[0].outputs:
        raise NotApplicable
    if edit.type_of(x) == np.bool_:
        return edit.narrow(edit.widen(x), wanted)
    return _wrapped(edit, x if edit.type_of(x) == np.int64 else _as_int32(edit, x), wanted)


@lowering("Cast", keeps_operator=True)
def cast_from_bool(edit: Rewriter, node: gs.Node) -> Value:
    """Cast(b) = Where(b, 1, 0)."""
    if edit.type_of(node.inputs[0]) != np.bool_ or _target(node) not in (np.int32, np.int64, np.float32):
        raise NotApplicable
    return edit.Where(node.inputs[0], np.ones((), _target(node)), np.zeros((), _target(node)))


@lowering("Gather", "GatherElements", "ScatterElements", keeps_operator=True)
def int32_indices(edit: Rewriter, node: gs.Node) -> Value:
    """Indices that are cast to int64 can be cast to int32 instead, on an axis that int32 can count."""
    data, indices, *updates = node.inputs
    source = writer(indices)
    if not is_op(source, "Cast") or edit.type_of(indices) != np.int64:
        raise NotApplicable
    if edit.size(data, edit.argument(node, "axis")) > np.iinfo(np.int32).max:
        raise NotApplicable
    return edit.add(node.op, data, edit.cast(source.inputs[0], np.int32), *updates, **node.attrs)


@lowering(*sorted(_SELECTING), "Resize", keeps_operator=True)
def select_in_float32(edit: Rewriter, node: gs.Node) -> list[Value]:
    """f(x) = Cast(f(float32(x))) for 8 and 16-bit integers, where f only moves, chooses or compares values.

    A reader that casts to float32 then needs no Cast, so an image's Cast ends up at the model's input.
    """
    small = [edit.dtype(tensor) in SMALL_INTEGERS if tensor.name else False for tensor in node.inputs]
    if not any(small) or (node.op == "Resize" and edit.argument(node, "mode") != "nearest"):
        raise NotApplicable
    inputs = [edit.widen(tensor) if is_small else tensor for tensor, is_small in zip(node.inputs, small, strict=True)]
    results = edit.add_with_outputs(len(node.outputs), node.op, *inputs, **node.attrs)
    types = [edit.dtype(output) if output.name else None for output in node.outputs]
    return [
        edit.narrow(result, dtype) if dtype in SMALL_INTEGERS else result
        for result, dtype in zip(results, types, strict=True)
    ]


@lowering(*_WRAPPING, keeps_operator=True)
def compute_in_int32(edit: Rewriter, node: gs.Node) -> Value:
    """f(x) = the low bits of f(int32(x)), for 8 and 16-bit integers."""
    if (dtype := edit.dtype(node.inputs[0])) not in SMALL_INTEGERS:
        raise NotApplicable
    return _wrapped(edit, edit.add(node.op, *(_as_int32(edit, x) for x in node.inputs), **node.attrs), dtype)


@lowering("Cast", *sorted(_SELECTING), *_WRAPPING, keeps_operator=True)
def uint32_in_int64(edit: Rewriter, node: gs.Node) -> list[Value]:
    """f(x) = the low 32 bits of f(int64(x)), for uint32."""
    types = [edit.dtype(each) if each.name else None for each in node.outputs]
    reads = [bool(each.name) and edit.dtype(each) == np.uint32 for each in node.inputs]
    if node.op == "Cast" and types == [np.uint32] and node.outputs[0].outputs and not reads[0]:
        results = [edit.cast(node.inputs[0], np.int64)]
    elif node.op != "Cast" and any(reads):
        inputs = [as_int64(edit, x) if is_read else x for x, is_read in zip(node.inputs, reads, strict=True)]
        results = edit.add_with_outputs(len(types), node.op, *inputs, **node.attrs)
    else:
        raise NotApplicable
    return [
        edit.narrow(result if node.op in _SELECTING else edit.Mod(result, 1 << 32), dtype)
        if dtype == np.uint32
        else result
        for result, dtype in zip(results, types, strict=True)
    ]


def as_int64(edit: Rewriter, x: gs.Tensor) -> Value:
    return edit.cast(edit.widen(x) if id(writer(x)) in edit.narrowings else x, np.int64)


def _target(node: gs.Node) -> np.dtype[Any]:
    to = node.attrs["to"]
    dtype = numpy_type(to) if isinstance(to, int) else None if isinstance(to, str) else np.dtype(to)
    if not isinstance(dtype, np.dtype):
        raise NotApplicable
    return dtype


def _as_int32(edit: Rewriter, x: Value) -> Value:
    return edit.cast(edit.widen(x) if edit.type_of(x) in SMALL_INTEGERS else x, np.int32)


def _wrapped(edit: Rewriter, integers: Value, dtype: np.dtype[Any]) -> Value:
    lowest, count = int(np.iinfo(dtype).min), 1 << (8 * dtype.itemsize)
    low_bits = edit.cast(edit.Mod(edit.Sub(integers, lowest) if lowest else integers, count), np.float32)
    return edit.narrow(edit.Add(low_bits, lowest) if lowest else low_bits, dtype)
