"""The types that a graph declares for its tensors, and how far their sizes can be believed."""

from collections.abc import Container, Iterator, Sequence

import onnx

from pipeline.errors import BuildError
from pipeline.graph import walk
from pipeline.graph.interface import Dimension, fed_inputs, shape_of
from pipeline.graph.liveness import keep_only

Axis = onnx.TensorShapeProto.Dimension

LARGEST_SIZE = 2**63 - 1
LARGEST_RANK = 64
INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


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
    """Whether the type says enough for an input or output of a model."""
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
    sizes = [(a, b) for a, b in zip(first, second, strict=False) if isinstance(a, int) and isinstance(b, int)]
    return len(first) == len(second) and all(a == b for a, b in sizes)


def merged(known: onnx.TypeProto, other: onnx.TypeProto) -> onnx.TypeProto:
    """`known`, with its gaps filled from `other` unless the two disagree."""
    if not has_rank(known):
        return other if has_rank(other) or not known.tensor_type.elem_type else known
    if not has_rank(other) or contradicts(known, other):
        return known
    result = onnx.TypeProto()
    result.CopyFrom(known)
    for axis, offer in zip(axes(result), axes(other), strict=True):
        if not axis.dim_param and not is_fixed(axis) and (offer.dim_param or is_fixed(offer)):
            set_axis(axis, offer.dim_param or offer.dim_value)
    return result


def common(first: onnx.TypeProto, second: onnx.TypeProto) -> onnx.TypeProto:
    """What holds of a value that has either type."""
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
    """Keep the element type and the rank alone."""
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


def recorded_types(graph: onnx.GraphProto, only: Container[str] | None = None) -> dict[str, onnx.TypeProto]:
    """The type that the graph records for each of its tensors, or for `only` these."""
    make = onnx.helper.make_tensor_type_proto
    types = {v.name: v.type for v in (*graph.value_info, *graph.output) if only is None or v.name in only}
    types.update({t.name: make(t.data_type, t.dims[:]) for t in graph.initializer if only is None or t.name in only})
    types.update({t.values.name: make(t.values.data_type, t.dims[:]) for t in graph.sparse_initializer})
    return types | {value.name: value.type for value in graph.input}


def hints(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Copies of what `value_info` and the outputs say, less the sizes that look like leftovers of a trace."""
    dynamic = not all(is_static(value.type) for value in fed_inputs(graph))
    found: dict[str, onnx.TypeProto] = {}
    for value in graph.value_info:
        earlier = found.get(value.name, onnx.TypeProto())
        if has_rank(earlier) and not has_rank(value.type):
            continue
        hint = found[value.name] = _plain_copy(value.type)
        if (dynamic and is_static(hint)) or (has_rank(earlier) and earlier != hint):
            forget_sizes(hint)
    return found | {value.name: _plain_copy(value.type) for value in graph.output if has_rank(value.type)}


def _plain_copy(declared: onnx.TypeProto) -> onnx.TypeProto:
    copy = onnx.TypeProto()
    copy.CopyFrom(declared)
    for axis in axes(copy):
        if axis.dim_value < 0:
            axis.ClearField("value")
    return copy


def drop_inferable(model: onnx.ModelProto, body: walk.Body) -> None:
    """Remove the entries of `value_info` that inference can make again."""
    if body.value_info:
        if opaque := opaque_outputs(model, body):
            keep_only(body.value_info, lambda value: value.name in opaque)
        else:
            del body.value_info[:]


def opaque_outputs(model: onnx.ModelProto, graph: walk.Body) -> set[str]:
    """The tensors whose types are known only by declaration, because ONNX does not know their operator."""
    functions = {(function.domain, function.name) for function in model.functions}
    kinds = {(node.domain, node.op_type) for node in graph.node}
    opaque = {kind for kind in kinds - functions if not _is_inferred(*kind)}
    if not opaque:
        return set()
    return {name for node in graph.node if (node.domain, node.op_type) in opaque for name in node.output}


def _is_inferred(domain: str, op_type: str) -> bool:
    return onnx.defs.has(op_type, "" if domain == "ai.onnx" else domain)


def subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Every graph inside `graph`, at any depth."""
    return (body for body in walk.nested(graph) if body is not graph and isinstance(body, onnx.GraphProto))
