"""One tensor's declared type: reading it, comparing it with another, and editing it."""

from collections.abc import Container, Iterable, Sequence
from copy import deepcopy

import onnx

from pipeline.errors import BuildError
from pipeline.graph.interface import Dimension, shape_of

Axis = onnx.TensorShapeProto.Dimension

LARGEST_SIZE = 2**63 - 1
LARGEST_RANK = 64


def innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    """The type of what a sequence or an optional holds. Any other type is its own."""
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, kind).elem_type
    return declared


def axes(declared: onnx.TypeProto) -> list[Axis]:
    """The axes of a tensor, or of the tensors in a sequence or an optional."""
    return innermost(declared).tensor_type.shape.dim[:]


def is_fixed(axis: Axis) -> bool:
    return axis.HasField("dim_value") and axis.dim_value >= 0  # some exporters write -1 for a free axis


def has_rank(declared: onnx.TypeProto) -> bool:
    """Whether the type has an element type and a rank, as a model's inputs and outputs must."""
    if declared.HasField("tensor_type"):
        tensor = declared.tensor_type
        return bool(tensor.elem_type) and tensor.HasField("shape")
    return declared.WhichOneof("value") is not None


def is_static(declared: onnx.TypeProto) -> bool:
    return has_rank(declared) and all(map(is_fixed, axes(declared)))


def is_complete(declared: onnx.TypeProto) -> bool:
    """Whether every axis has a size or a name."""
    return has_rank(declared) and all(axis.dim_param or is_fixed(axis) for axis in axes(declared))


def shape(declared: onnx.TypeProto) -> list[Dimension] | None:
    return shape_of(onnx.ValueInfoProto(type=declared))


def contradicts(inferred: onnx.TypeProto, claimed: onnx.TypeProto) -> bool:
    """Whether `claimed` has another rank, or a size where `inferred` has another size or a free axis of an input."""
    if not has_rank(inferred) or not has_rank(claimed):
        return False
    ours, theirs = axes(inferred), axes(claimed)
    return len(ours) != len(theirs) or any(
        is_fixed(claim) and (axis.dim_param or (is_fixed(axis) and axis.dim_value != claim.dim_value))
        for axis, claim in zip(ours, theirs, strict=True)
    )


def could_equal(first: Sequence[Dimension] | None, second: Sequence[Dimension] | None) -> bool:
    """Whether one tensor could have both shapes. None stands for an unknown rank."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        one == other
        for one, other in zip(first, second, strict=True)
        if isinstance(one, int) and isinstance(other, int)
    )


def fixed_sizes(shape: Iterable[Dimension]) -> list[Dimension]:
    """The shape without its symbolic names."""
    return [size if isinstance(size, int) else None for size in shape]


def merged(known: onnx.TypeProto, other: onnx.TypeProto) -> onnx.TypeProto:
    """`known`, with its gaps filled from `other` unless the two disagree."""
    if not has_rank(known):
        return other if has_rank(other) or not known.tensor_type.elem_type else known
    if not has_rank(other) or contradicts(known, other):
        return known
    result = deepcopy(known)
    for axis, offer in zip(axes(result), axes(other), strict=True):
        if not axis.dim_param and not is_fixed(axis) and (offer.dim_param or is_fixed(offer)):
            set_axis(axis, offer.dim_param or offer.dim_value)
    return result


def common(first: onnx.TypeProto, second: onnx.TypeProto) -> onnx.TypeProto:
    """The most specific type that covers both."""
    if first == second:
        return first
    ours, theirs = shape(first), shape(second)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return onnx.TypeProto()
    shared = [size if size == other else None for size, other in zip(ours, theirs, strict=True)]
    return onnx.helper.make_tensor_type_proto(first.tensor_type.elem_type, shared)


def forget_symbols(declared: onnx.TypeProto, meaningful: Container[str]) -> None:
    """Clear the names that ONNX's inference makes up for the axes that it does not know."""
    for axis in axes(declared):
        if not is_fixed(axis) and axis.dim_param not in meaningful:
            axis.ClearField("value")


def forget_sizes(declared: onnx.TypeProto) -> None:
    """Clear every size. The element type and the rank stay."""
    for axis in axes(declared):
        axis.ClearField("value")


def set_axis(axis: Axis, size: Dimension) -> None:
    if size is None:
        axis.ClearField("value")
    elif isinstance(size, str):
        axis.dim_param = size
    else:
        axis.dim_value = size


def set_shape(declared: onnx.TypeProto, shape: Sequence[Dimension]) -> None:
    """Give a tensor type this shape. Where the rank stays, so do the axes' denotations."""
    target = declared.tensor_type.shape
    target.SetInParent()
    if len(target.dim) != len(shape):
        del target.dim[:]
        target.dim.extend(Axis() for _ in shape)
    for axis, size in zip(target.dim, shape, strict=True):
        set_axis(axis, size)


def parse_shape(written: Sequence[int | str], what: str) -> list[Dimension]:
    """A shape as a manifest writes it, with -1 for an unnamed free axis."""
    for axis in written:
        if not (-1 <= axis <= LARGEST_SIZE if isinstance(axis, int) else axis and not axis.lstrip("-").isdigit()):
            raise BuildError(
                f"{what} has the axis {axis!r}",
                fix="give a size without quotes, a symbolic name, or -1 for a free axis",
            )
    return [None if axis == -1 else axis for axis in written]


def forget_shape(declared: onnx.TypeProto) -> None:
    """Clear the shape, rank included. The element type stays."""
    inner = innermost(declared)
    if inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")


def without_shape(given: onnx.TypeProto) -> onnx.TypeProto:
    bare = deepcopy(given)
    forget_shape(bare)
    return bare
