"""Finding patterns in a `gs.Graph`. A helper that finds no match raises `Declined` with the reason."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import onnx
import onnx_graphsurgeon as gs

from pipeline.declare import Report
from pipeline.errors import Declined, require_known
from pipeline.graph.bridge.lookup import handle, is_op, is_standard, label, literal, writer
from pipeline.graph.bridge.ordering import graphs_in
from pipeline.graph.bridge.values import onnx_type, type_string
from pipeline.graph.operators import schema
from pipeline.wording import abridged

_NUMBERS = {type_string(number): number for number in onnx.TensorProto.DataType.values()}


def all_graphs(graph: gs.Graph) -> Iterator[gs.Graph]:
    """The main graph, the functions, and every graph inside those."""
    for root in (graph, *graph.functions):
        yield from graphs_in(root)


def producer(node: gs.Node, op: str, index: int = 0) -> gs.Node:
    """The node that writes input `index` of `node`, which must be an `op`."""
    source = writer(node.inputs[index]) if index < len(node.inputs) else None
    if not is_op(source, op):
        found = "no node" if source is None else label(source) + ("" if is_standard(source) else f" of {source.domain}")
        raise Declined(f"the input of {label(node)} comes from {found}, not from {op}")
    return source


def rewrite_each(
    graph: gs.Graph, op: str, rewrite: Callable[[gs.Graph, gs.Node], None], only: Sequence[str] = ()
) -> Report:
    """Call `rewrite` with each `op` node and the graph or function that holds it, and record what came of it.

    `only` names the nodes (an unnamed one goes by its output), and each of those must be rewritten.
    """
    found = [(owner, node) for owner in all_graphs(graph) for node in owner.nodes if is_op(node, op)]
    if only:
        known, wanted = dict.fromkeys(handle(node) for _, node in found), set(only)
        require_known(f"{op} node", only, known)
        found = [(owner, node) for owner, node in found if handle(node) in wanted]
    changed, declined = [], []
    for owner, node in found:
        name = label(node)
        try:
            rewrite(owner, node)
        except Declined as reason:
            if only:
                raise Declined(f"{name}: {reason}") from None
            declined.append(f"{name}: {reason}")
        else:
            changed.append(f"rewrote {name}")
    return Report(changed=abridged(changed), declined=abridged(declined))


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


def bypass(nodes: Iterable[gs.Node]) -> dict[int, gs.Tensor]:
    """Remove nodes that only pass their first input on. None may write an output of its graph.

    Returns what is read in place of each output, by the output's identity. Unlike assigning to `Node.inputs`,
    this takes no longer for tensors with many readers.
    """
    nodes = list(nodes)
    replacements = {id(node.outputs[0]): node.inputs[0] for node in nodes}
    for key in replacements:
        trail = [key]
        while id(replacements[trail[-1]]) in replacements:
            trail.append(id(replacements[trail[-1]]))
        replacements.update(dict.fromkeys(trail, replacements[trail[-1]]))
    readers = {id(reader): reader for node in nodes for reader in node.outputs[0].outputs}
    for reader in readers.values():
        for index, tensor in enumerate(reader.inputs):
            if id(tensor) in replacements:
                list.__setitem__(reader.inputs, index, replacements[id(tensor)])
                list.append(replacements[id(tensor)].outputs, reader)
    for node in nodes:
        list.clear(node.outputs[0].outputs)
        node.outputs.clear()
    return replacements


@cache
def _type_rule(op: str, opset: int, position: int) -> tuple[int, frozenset[int], int]:
    """An output's fixed type or 0, the inputs of its type, and the input from which all are of its type or -1."""
    if (known := schema(op, "", opset)) is None:
        return 0, frozenset(), -1
    output = known.outputs[min(position, len(known.outputs) - 1)]
    if len(output.types) == 1:
        return _NUMBERS.get(next(iter(output.types)), 0), frozenset(), -1
    if not output.is_homogeneous:
        return 0, frozenset(), -1
    alike = frozenset(index for index, formal in enumerate(known.inputs) if formal.type_str == output.type_str)
    last = len(known.inputs) - 1
    return 0, alike, last if last in alike else -1
