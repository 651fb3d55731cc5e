"""The element types of a `gs.Graph`'s tensors, from the operators' schemas where nothing is declared."""

from functools import cache

import onnx_graphsurgeon as gs

from pipeline.graph.elements import onnx_type, type_from_string
from pipeline.graph.operators import schema
from pipeline.graph.surgeon.lookup import is_standard, literal, writer


def stated_type(tensor: gs.Tensor, opset: int) -> int | list[gs.Tensor]:
    """The ONNX element type that is declared or that the tensor's node fixes; else the tensors of the same type."""
    if tensor.dtype is not None:
        return onnx_type(tensor.dtype)
    node = writer(tensor)
    if node is None or not is_standard(node):
        return []
    if node.op in ("Constant", "ConstantOfShape") and (value := literal(node)) is not None:
        return onnx_type(value.dtype)
    if isinstance(chosen := node.attrs.get("to" if node.op == "Cast" else "dtype"), int):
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
