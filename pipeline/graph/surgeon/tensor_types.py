"""The element types and shapes of a `gs.Graph`'s tensors, which most models do not declare."""

import math
from functools import cache, cached_property
from typing import Any, NamedTuple

import onnx
import onnx_graphsurgeon as gs

from pipeline.graph import declared
from pipeline.graph.elements import numpy_type, onnx_type, type_from_string
from pipeline.graph.inference import infer_types
from pipeline.graph.operators import schema
from pipeline.graph.surgeon.exporting import export_alone
from pipeline.graph.surgeon.lookup import constant_value, is_standard, literal, writer
from pipeline.graph.surgeon.origins import origin_of
from pipeline.graph.surgeon.traversal import subgraphs_of

_LARGEST_SHAPE_OPERAND = 1024
"""Inference reads the values of shapes, axes and the like. A constant with more elements is none of those."""


def stated_type(tensor: gs.Tensor, opset: int) -> int | list[gs.Tensor]:
    """The ONNX element type that is declared or that the tensor's node fixes; else the tensors of the same type."""
    if tensor.dtype is not None:
        return onnx_type(tensor.dtype)
    node = writer(tensor)
    if node is None or not is_standard(node):
        return []
    if node.op in ("Constant", "ConstantOfShape") and (value := literal(node)) is not None:
        return onnx_type(value.dtype)
    chosen = node.attrs.get("to" if node.op == "Cast" else "dtype")
    if isinstance(chosen, int):
        return chosen
    position = next(index for index, output in enumerate(node.outputs) if output is tensor)
    fixed, alike, rest_alike = _type_rule(node.op, opset, position)
    return fixed or [t for i, t in enumerate(node.inputs) if t.name and (i in alike or 0 <= rest_alike <= i)]


class ElementTypes:
    """Finds the element types of tensors that have no `value_info`, by following them upstream."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[gs.Tensor, int]] = {}

    def of(self, tensor: gs.Tensor, opset: int) -> int:
        """The ONNX element type, or 0 if it cannot be told."""
        trail = []
        while id(tensor) not in self._found:
            stated = stated_type(tensor, opset)
            self._found[id(tensor)] = tensor, stated if isinstance(stated, int) else 0
            trail.append(tensor)
            if isinstance(stated, list) and stated:
                tensor = next((alike for alike in stated if alike.dtype is not None), stated[0])
        found = self._found[id(tensor)][1]
        self._found.update((id(passed), (passed, found)) for passed in trail)
        return found


@cache
def _type_rule(op: str, opset: int, position: int) -> tuple[int, frozenset[int], int]:
    """An output's fixed type or 0, the inputs of its type, and the input from which all are of its type or -1."""
    if (known := schema(op, "", opset)) is None:
        return 0, frozenset(), -1
    output = known.outputs[min(position, len(known.outputs) - 1)]
    if len(output.types) == 1:
        return type_from_string(next(iter(output.types))), frozenset(), -1
    if not output.is_homogeneous:
        return 0, frozenset(), -1
    alike = frozenset(index for index, formal in enumerate(known.inputs) if formal.type_str == output.type_str)
    last = len(known.inputs) - 1
    return 0, alike, last if last in alike else -1


class TensorType(NamedTuple):
    dtype: Any
    shape: list[int | str | None] | None


class InferredTypes:
    """Shape inference on demand: once for the whole main graph, and node by node for any other tensor."""

    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph

    @cached_property
    def _found(self) -> dict[int, tuple[gs.Tensor, TensorType]]:
        """Each entry holds its tensor, so that the `id` cannot be reused."""
        model, _ = export_alone(self._graph)
        tensors = [tensor for node in self._graph.nodes for tensor in node.outputs if origin_of(tensor)]
        types = infer_types(model, [tensor.name for tensor in tensors])
        return {id(tensor): (tensor, _unpacked(types[tensor.name], tensor)) for tensor in tensors}

    def of(self, tensor: gs.Tensor, opset: int) -> TensorType:
        pending = [tensor]
        while pending and writer(tensor) is not None:
            current = pending.pop()
            if (node := writer(current)) is None or id(current) in self._found:
                continue
            if unknown := [t for t in node.inputs if writer(t) is not None and id(t) not in self._found]:
                pending += [current, *unknown]
            else:
                self._infer_node(node, opset)
        return self._known(tensor)

    def _known(self, tensor: gs.Tensor) -> TensorType:
        if writer(tensor) is not None:
            return self._found[id(tensor)][1]
        return TensorType(tensor.dtype, None if tensor.shape is None else [*map(_size, tensor.shape)])

    def _infer_node(self, node: gs.Node, opset: int) -> None:
        outputs = [gs.Variable(f"output_{index}") for index in range(len(node.outputs))]
        types = {}
        if is_standard(node) and not subgraphs_of(node):
            inputs = [self._stand_in(f"input_{index}", tensor) for index, tensor in enumerate(node.inputs)]
            fed = [tensor for tensor in inputs if tensor.name and isinstance(tensor, gs.Variable)]
            attributes = {k: v for k, v in node.attrs.items() if not isinstance(v, gs.Node.AttributeRef)}
            if len(attributes) == len(node.attrs) and all(tensor.dtype is not None for tensor in fed):
                alone = gs.Graph([gs.Node(node.op, "", attributes, inputs, outputs)], fed, outputs, opset=opset)
                types = infer_types(export_alone(alone)[0], [tensor.name for tensor in outputs])
        for tensor, output in zip(node.outputs, outputs, strict=True):
            self._found[id(tensor)] = tensor, _unpacked(types.get(output.name, onnx.TypeProto()), tensor)

    def _stand_in(self, name: str, tensor: gs.Tensor) -> gs.Tensor:
        if not tensor.name:
            return gs.Variable.empty()
        dtype, shape = self._known(tensor)
        sizes = [size for size in shape or () if isinstance(size, int)]
        small = sizes == shape and math.prod(sizes) <= _LARGEST_SHAPE_OPERAND
        if small and (values := constant_value(tensor)) is not None:
            return gs.Constant(name, values)
        return gs.Variable(name, dtype, shape)


def _unpacked(inferred: onnx.TypeProto, tensor: gs.Tensor) -> TensorType:
    """Where inference finds nothing, the declared type and rank count. Declared sizes may be left over from a trace."""
    dtype, shape = numpy_type(inferred.tensor_type.elem_type), declared.shape(inferred)
    if shape is None and tensor.shape is not None:
        shape = [None] * len(tensor.shape)
    return TensorType(tensor.dtype if dtype is None else dtype, shape)


def _size(size: int | str | None) -> int | str | None:
    """Some exporters write -1 for a free axis."""
    return None if isinstance(size, int) and size < 0 else size
