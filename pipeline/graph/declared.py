"""The types that a graph declares for its tensors, and how far their sizes can be believed."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

from pipeline.errors import BuildError
from pipeline.graph import walk
from pipeline.graph.interface import Dimension, fed_inputs

Axis = onnx.TensorShapeProto.Dimension

LARGEST_SIZE = 2**63 - 1


def axes(declared: onnx.TypeProto) -> list[Axis]:
    """The axes of a tensor, or of the tensors in a sequence or an optional."""
    match declared.WhichOneof("value"):
        case "tensor_type":
            return declared.tensor_type.shape.dim[:]
        case "sequence_type":
            return axes(declared.sequence_type.elem_type)
        case "optional_type":
            return axes(declared.optional_type.elem_type)
    return []


def is_fixed(axis: Axis) -> bool:
    return axis.HasField("dim_value") and axis.dim_value >= 0  # some exporters write -1 for a free axis


def has_rank(declared: onnx.TypeProto) -> bool:
    """Whether the type says enough for an input or output of a model."""
    if declared.HasField("tensor_type"):
        return bool(declared.tensor_type.elem_type) and declared.tensor_type.HasField("shape")
    return declared.WhichOneof("value") is not None


def is_static(declared: onnx.TypeProto) -> bool:
    return has_rank(declared) and all(map(is_fixed, axes(declared)))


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


def shape_text(shape: Iterable[Dimension]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def given_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """The types of the inputs and the initializers."""
    make = onnx.helper.make_tensor_type_proto
    types = {tensor.name: make(tensor.data_type, tensor.dims[:]) for tensor in graph.initializer}
    types.update({t.values.name: make(t.values.data_type, t.dims[:]) for t in graph.sparse_initializer})
    return types | {value.name: value.type for value in graph.input}


def hints(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """What `value_info` and the outputs say, less the sizes that look like leftovers of a trace at one input size."""
    dynamic = not all(is_static(value.type) for value in fed_inputs(graph))
    found: dict[str, onnx.TypeProto] = {}
    for value in graph.value_info:
        earlier = found.get(value.name)
        if earlier is not None and has_rank(earlier) and (earlier == value.type or not has_rank(value.type)):
            continue
        hint = found[value.name] = onnx.TypeProto()
        hint.CopyFrom(value.type)
        if (dynamic and is_static(hint)) or (earlier is not None and has_rank(earlier)):
            forget_sizes(hint)
    return found | {value.name: value.type for value in graph.output if has_rank(value.type)}


def opaque_outputs(model: onnx.ModelProto, graph: onnx.GraphProto) -> set[str]:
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
