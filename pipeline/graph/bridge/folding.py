"""What makes graphsurgeon's `fold_constants` safe.

Left alone it ignores Shape's start and end, drops Casts that round, widens `value_float`, freezes random numbers and
overridable weights, and gives up on a whole graph over one operator that onnxruntime does not know.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.bridge.lookup import constant_value, is_op, is_standard, literal, writer
from pipeline.graph.bridge.ordering import graphs_in, reads, sorted_nodes, subgraphs_of
from pipeline.graph.bridge.origins import is_overridable
from pipeline.graph.bridge.values import is_sparse
from pipeline.graph.weights import Array

_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def fold(graph: gs.Graph, shapes: bool, excluded: Callable[[gs.Node], bool] | None, options: Mapping[str, Any]) -> None:
    """Fold one graph, without those inside it. `options` are passed to graphsurgeon."""
    graph.nodes = sorted_nodes(graph.nodes)
    _spell_out_literals(graph)
    if shapes:
        _fold_static_shapes(graph)
    gs.Graph.fold_constants(
        graph,
        fold_shapes=False,
        flatten_subgraphs=False,
        recurse_subgraphs=False,
        recurse_functions=False,
        should_exclude_node=lambda node: _must_stay(node) or bool(excluded and excluded(node)),
        **options,
    )


def _must_stay(node: gs.Node) -> bool:
    """Whether the node may not be computed ahead of time, even if all that it reads is a `gs.Constant`."""
    inner = [other for subgraph in subgraphs_of(node) for graph in graphs_in(subgraph) for other in graph.nodes]
    return any(map(is_overridable, reads(node))) or any(
        other.op in _RANDOM
        or not is_standard(other)
        or not onnx.defs.has(other.op)
        or other.op.startswith(("Sequence", "Optional", "SplitToSequence"))  # a constant must be a tensor
        or any(isinstance(value, gs.Node.AttributeRef) for value in other.attrs.values())
        for other in (node, *inner)
    )


def _spell_out_literals(graph: gs.Graph) -> None:
    """Give each Constant node its value as a tensor, which has a type."""
    for node in graph.nodes:
        if is_op(node, "Constant") and (value := literal(node)) is not None and not is_sparse(value):
            node.attrs = {"value": value}


def _fold_static_shapes(graph: gs.Graph) -> None:
    """Make constants of the sizes that are declared: a Shape's result, or what a Gather or Slice takes of it."""
    sizes = [(node.outputs[0], _sizes(node)) for node in graph.nodes if node.outputs]
    for tensor, values in sizes:
        if values is not None and all(isinstance(size, int | np.integer) and size >= 0 for size in values.flat):
            tensor.inputs.clear()
            tensor.to_constant(values.astype(np.int64))


def inline_decided_branches(graph: gs.Graph) -> None:
    """Replace each If whose condition is constant with the branch that it takes."""
    nodes = []
    for node in graph.nodes:
        condition = constant_value(node.inputs[0]) if is_op(node, "If") and node.outputs else None
        branch = None if condition is None else node.attrs["then_branch" if condition.item() else "else_branch"]
        if not isinstance(branch, gs.Graph):
            nodes.append(node)
            continue
        results = list(node.outputs)
        node.inputs.clear()
        node.outputs.clear()
        nodes += branch.nodes
        for value, result in zip(branch.outputs, results, strict=True):
            nodes.append(gs.Node("Identity", inputs=[value], outputs=[result]))
    graph.nodes = nodes


def _sizes(node: gs.Node) -> Array | None:
    """The declared sizes, names and gaps that the node's result holds."""
    if is_op(node, "Shape"):
        shape, start, end = node.inputs[0].shape, node.attrs.get("start"), node.attrs.get("end")
        if shape is None or _must_stay(node):
            return None
        return np.array(shape, object)[start:end]
    if not is_op(node, "Gather", "Slice") or not is_op(writer(node.inputs[0]), "Shape") or len(node.inputs) < 2:
        return None
    sizes = _sizes(writer(node.inputs[0]))
    arguments = [constant_value(tensor) for tensor in node.inputs[1:]]
    known = [argument for argument in arguments if argument is not None]
    if sizes is None or len(known) < len(arguments):
        return None
    if node.op == "Gather":
        return (
            np.array(sizes[known[0]], object) if np.all((-len(sizes) <= known[0]) & (known[0] < len(sizes))) else None
        )
    if any(argument.size != 1 for argument in known) or (len(known) > 3 and known[3].item() != 1):
        return None
    return sizes[known[0].item() : known[1].item()]
