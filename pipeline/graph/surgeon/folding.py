"""`Graph.fold_constants`: the constant folder's results, written into the objects that a step holds.

graphsurgeon's own ignores Shape's start and end, drops Casts that round, widens `value_float`, freezes random numbers
and overridable weights, expands ConstantOfShape, and gives up on a whole graph over one node that it cannot run.
"""

from collections.abc import Callable, Iterator

import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError, unknown
from pipeline.graph.folding import propagate
from pipeline.graph.folding.evaluator import Evaluator
from pipeline.graph.folding.propagation import Options
from pipeline.graph.folding.values import BodyState, NodeState
from pipeline.graph.op_groups import MEASURING
from pipeline.graph.surgeon.exporting import export_model
from pipeline.graph.surgeon.lookup import constant_value, is_op
from pipeline.graph.surgeon.origins import is_overridable
from pipeline.graph.surgeon.traversal import chosen_graphs, graphs_in
from pipeline.graph.surgeon.values import lazy_values
from pipeline.onnx_io import walk

_IR_VERSION = 10  # for a graph that states none
_EXCLUDED = "excluded"
_PARTITIONINGS = ("basic", "recursive")


def fold_constants(
    root: gs.Graph,
    fold_shapes: bool = True,
    recurse_subgraphs: bool = True,
    partitioning: str | None = None,
    error_ok: bool = True,
    flatten_subgraphs: bool = True,
    size_threshold: int | None = None,
    should_exclude_node: Callable[[gs.Node], bool] | None = None,
    recurse_functions: bool = True,
) -> gs.Graph:
    """As in graphsurgeon, a folded node's outputs become constants, and the node stays until `cleanup`.

    Whatever `partitioning` says, a node that cannot be computed holds back only its own readers.
    """
    if partitioning not in (None, *_PARTITIONINGS):
        raise unknown("partitioning", str(partitioning), _PARTITIONINGS)
    graphs = chosen_graphs(root, recurse_subgraphs, recurse_functions)

    def may_fold(node: gs.Node) -> bool:
        if not fold_shapes and is_op(node, *MEASURING) and not isinstance(node.inputs[0], gs.Constant):
            return False
        if not flatten_subgraphs and is_op(node, "If"):
            return False
        return not (should_exclude_node and should_exclude_node(node))

    nodes = {str(id(node)): node for graph in graphs for node in graph.nodes if node.outputs and may_fold(node)}
    options = Options(size_threshold, exclude=lambda node: node.doc_string == _EXCLUDED, fold_unread=True)
    for found in propagate(_export(root, nodes), options):
        if not error_ok and (failed := found.invalid + found.evaluator.failed):
            raise BuildError(
                f"onnxruntime cannot compute {walk.label(failed[0])}",
                fix="leave error_ok on, or exclude the node with should_exclude_node",
            )
        for state in _folded(found.result):
            if (node := nodes.pop(state.node.doc_string, None)) is not None:
                _make_constant(node, state, found.evaluator)
    for graph in reversed(graphs) if flatten_subgraphs else ():
        _inline_decided_branches(graph)
    return root


def _export(root: gs.Graph, foldable: dict[str, gs.Node]) -> onnx.ModelProto:
    """`root` as a model, in which each node's doc string is its key in `foldable`, or else `_EXCLUDED`.

    The folder copies and renames the nodes of an If's branch, so only a mark in the node leads back to its object.
    """
    main = gs.Graph(opset=root.opset, functions=[root]) if isinstance(root, gs.Function) else root
    roots = list({id(each): each for each in (main, *main.functions)}.values())
    nodes = [node for each in roots for graph in graphs_in(each) for node in graph.nodes]
    names = [(item, item.name) for node in nodes for item in (node, *node.inputs, *node.outputs)]
    model, _ = export_model(main, onnx.ModelProto(ir_version=main.ir_version or _IR_VERSION))
    for graph, body in zip(roots, walk.roots(model), strict=True):
        _mark(graph, body, foldable)
    # A subgraph that is folded by itself may read an overridable weight of the graph around it.
    overridable = {tensor.name for node in nodes for tensor in node.inputs if is_overridable(tensor)}
    unlisted = overridable.intersection(walk.weight_names(model.graph)).difference(walk.input_names(model.graph))
    model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in sorted(unlisted))
    for item, name in names:  # exporting renames namesakes, one of which the step may be about to remove
        item.name = name
    return model


def _mark(graph: gs.Graph, body: walk.Body, foldable: dict[str, gs.Node]) -> None:
    writers = {tensor.name: node for node in graph.nodes for tensor in node.outputs if tensor.name}
    inputs = set(walk.input_names(body))
    for proto in body.node:
        node = writers.get(next(filter(None, proto.output), ""))
        proto.doc_string = str(id(node)) if str(id(node)) in foldable else _EXCLUDED
        if not inputs.isdisjoint(proto.output):  # the step has cut the graph here, and not yet cleaned up
            proto.output[:] = [f"{name}\x01cut" if name in inputs else name for name in proto.output]
            proto.doc_string = _EXCLUDED
        if node is None:
            continue
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                _mark(node.attrs[attribute.name], attribute.g, foldable)
            elif attribute.graphs:
                for inner, inner_body in zip(node.attrs[attribute.name], attribute.graphs, strict=True):
                    _mark(inner, inner_body, foldable)


def _folded(body: BodyState) -> Iterator[NodeState]:
    for state in body.nodes:
        if state.written and all(value.tensor is not None for value in state.written):
            yield state
        for inner in state.subgraphs:
            if not inner.invalid:
                yield from _folded(inner)


def _make_constant(node: gs.Node, state: NodeState, evaluator: Evaluator) -> None:
    outputs = [tensor for tensor in node.outputs if tensor.name]
    node.outputs.clear()
    for tensor, value in zip(outputs, state.written, strict=True):
        stored = onnx.TensorProto()
        evaluator.copy_into(stored, value, load=True)
        tensor.to_constant(lazy_values(stored))


def _inline_decided_branches(graph: gs.Graph) -> None:
    """Replace each If whose condition is constant with the branch that it takes."""
    nodes = []
    for node in graph.nodes:
        condition = constant_value(node.inputs[0]) if is_op(node, "If") and node.outputs else None
        branch = None if condition is None else node.attrs["then_branch" if condition.item() else "else_branch"]
        if not isinstance(branch, gs.Graph) or not all(map(_is_tensor, branch.outputs)):
            nodes.append(node)
            continue
        results = list(node.outputs)
        node.inputs.clear()
        node.outputs.clear()
        nodes += branch.nodes
        for value, result in zip(branch.outputs, results, strict=True):
            nodes.append(gs.Node("Identity", inputs=[value], outputs=[result]))
    graph.nodes = nodes


def _is_tensor(value: gs.Tensor) -> bool:
    """An If gives sequences and optionals in earlier opsets than an Identity takes them."""
    return vars(value).get("type") in (None, "tensor_type")
