"""`Graph.fold_constants`, without the folds that change results.

graphsurgeon's own ignores Shape's start and end, drops Casts that round, widens `value_float`, freezes random numbers
and overridable weights, expands ConstantOfShape, and gives up on a whole graph over one node that it cannot run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError
from pipeline.graph.foldable import BATCH_NODES, GROWTH_BYTES, NEVER_FOLDED, compute_by_halves
from pipeline.graph.surgeon.evaluation import evaluate
from pipeline.graph.surgeon.lookup import constant_value, is_op, is_standard, label, literal, writer
from pipeline.graph.surgeon.origins import is_overridable, origin_of
from pipeline.graph.surgeon.traversal import graphs_in, reads, sorted_nodes, subgraphs_of
from pipeline.graph.surgeon.values import is_sparse
from pipeline.onnx_io.weights import Array

_NEVER_FOLDED = NEVER_FOLDED | {"Dropout", "DynamicQuantizeLinear"}
_EXPANDING = ("ConstantOfShape", "Expand", "Range", "Tile")


@dataclass(frozen=True)
class Folder:
    opset: int
    error_ok: bool
    size_threshold: int | None
    excluded: Callable[[gs.Node], bool] | None

    def fold_values(self, graph: gs.Graph) -> None:
        """Fold one graph, without those inside it. As in graphsurgeon, the folded nodes stay until `cleanup`."""
        batch: list[gs.Node] = []
        pending: set[int] = set()
        for node in sorted_nodes(graph.nodes):
            if not node.outputs:
                continue
            if is_op(node, "Constant"):
                if (value := literal(node)) is not None and not is_sparse(value):
                    _settle(node, [value._values])
            elif _is_ready(node, pending) and self._may_fold(node):
                batch.append(node)
                pending.update(map(id, node.outputs))
            if len(batch) == BATCH_NODES:
                compute_by_halves(batch, _ready_among, self._compute)
                batch, pending = [], set()
        compute_by_halves(batch, _ready_among, self._compute)

    def fold_shapes(self, graph: gs.Graph, static: bool) -> None:
        """Make constants of the declared sizes: a Shape's result, or what a Gather or Slice takes of it.

        Exporters leave the sizes that they traced with, so a wholly fixed inner shape counts only in a `static` model.
        """
        found = [(node, _sizes(node, static)) for node in graph.nodes if node.outputs]
        for node, sizes in found:
            if sizes is not None and all(map(_is_fixed, sizes.flat)) and self._may_fold(node):
                _settle(node, [sizes.astype(np.int64)])

    def _compute(self, nodes: list[gs.Node]) -> bool:
        try:
            results = evaluate(nodes, self.opset)
        except Exception as error:  # onnxruntime's errors share no narrower base
            if self.error_ok or len(nodes) > 1:
                return False
            raise BuildError(
                f"onnxruntime cannot compute {label(nodes[0])}",
                details=[str(error)],
                fix="leave error_ok on, or exclude the node with should_exclude_node",
            ) from None
        for node in nodes:
            values = [results.get(id(tensor)) for tensor in node.outputs if tensor.name]
            if all(value is not None and self._fits(node, value) for value in values):
                _settle(node, values)
        return True

    def _fits(self, node: gs.Node, value: Array) -> bool:
        if self.size_threshold is not None:
            return value.nbytes <= self.size_threshold
        return value.nbytes <= GROWTH_BYTES or (node.op not in _EXPANDING and _is_ready(node, set()))

    def _may_fold(self, node: gs.Node) -> bool:
        inner = [other for subgraph in subgraphs_of(node) for graph in graphs_in(subgraph) for other in graph.nodes]
        return not (self.excluded and self.excluded(node)) and not any(
            other.op in _NEVER_FOLDED
            or not is_standard(other)
            or not onnx.defs.has(other.op)
            or any(isinstance(value, gs.Node.AttributeRef) for value in other.attrs.values())
            for other in (node, *inner)
        )


def is_static(graph: gs.Graph) -> bool:
    """Whether the graph's inputs have fixed shapes, and had these same ones when the inner shapes were recorded."""
    return all(
        tensor.shape is not None
        and all(map(_is_fixed, tensor.shape))
        and ((origin := origin_of(tensor)) is None or origin.shape == tuple(tensor.shape))
        for tensor in graph.inputs
    )


def inline_decided_branches(graph: gs.Graph) -> None:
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


def _ready_among(batch: Sequence[gs.Node]) -> list[gs.Node]:
    nodes = []
    pending: set[int] = set()
    for node in batch:
        if _is_ready(node, pending):
            nodes.append(node)
            pending.update(map(id, node.outputs))
    return nodes


def _is_ready(node: gs.Node, pending: set[int]) -> bool:
    """Whether all that the node reads is constant, or will be once the `pending` tensors are computed."""
    return all(
        id(tensor) in pending or not tensor.name or (isinstance(tensor, gs.Constant) and not is_overridable(tensor))
        for tensor in reads(node)
    )


def _settle(node: gs.Node, values: Sequence[object]) -> None:
    outputs = [tensor for tensor in node.outputs if tensor.name]
    node.outputs.clear()
    for tensor, value in zip(outputs, values, strict=True):
        tensor.to_constant(value)


def _is_fixed(size: object) -> bool:
    return isinstance(size, int | np.integer) and bool(size >= 0)


def _sizes(node: gs.Node, static: bool) -> Array | None:
    """The declared sizes, names and gaps that the node's result holds."""
    if is_op(node, "Shape"):
        tensor, ends = node.inputs[0], (node.attrs.get("start"), node.attrs.get("end"))
        if tensor.shape is None or is_overridable(tensor) or not all(isinstance(end, int | None) for end in ends):
            return None
        traced = tensor.inputs and not static and all(map(_is_fixed, tensor.shape))
        return None if traced else np.array(tensor.shape, object)[slice(*ends)]
    if not is_op(node, "Gather", "Slice") or not is_op(writer(node.inputs[0]), "Shape") or len(node.inputs) < 2:
        return None
    sizes = _sizes(writer(node.inputs[0]), static)
    arguments = [constant_value(tensor) for tensor in node.inputs[1:]]
    known = [argument for argument in arguments if argument is not None]
    if sizes is None or len(known) < len(arguments):
        return None
    if node.op == "Gather":
        within = np.all((-len(sizes) <= known[0]) & (known[0] < len(sizes)))
        return np.array(sizes[known[0]], object) if within else None
    if any(argument.size != 1 for argument in known) or (len(known) > 3 and known[3].item() != 1):
        return None
    return sizes[known[0].item() : known[1].item()]
