"""Rules that move the nodes of a subgraph into the graph around it."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.op_groups import COMPARING, MEASURING
from pipeline.graph.surgeon.lookup import is_op
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering
from pipeline.graph.surgeon.origins import origin_of
from pipeline.graph.surgeon.traversal import sorted_nodes, subgraphs_of

_MOST_NODES = 20_000
_TAKES_ANY_INTEGER = COMPARING | {"Add", "Sub", "Mul", "Min", "Max", "Clip", "Where", "Concat", "CastLike", "MatMul"}
"""Other operators can fail on the values of a later input of integers, such as an index, a size or a divisor."""


@lowering("If")
def both_branches(edit: Rewriter, node: gs.Node) -> list[Value]:
    """Where(condition, then, else). Both branches run, so they must give the same shapes and be unable to fail."""
    branches = node.attrs["then_branch"], node.attrs["else_branch"]
    if (known := edit.constant(node.inputs[0])) is not None:
        return _copy(edit, branches[0 if known.item() else 1], [])
    condition, results, count = edit.reshape(node.inputs[0], []), [], len(edit.scope.nodes)
    copies = [_copy(edit, branch, []) for branch in branches]
    for inner in edit.scope.nodes[count:]:
        if inner.outputs and _may_fail(edit, inner):
            raise Declined(f"its {inner.op} could fail where its branch is not taken")
    for then, otherwise in zip(*copies, strict=True):
        if edit.sizes(then) != edit.sizes(otherwise):
            raise Declined("its branches give different shapes")
        if edit.type_of(then) == np.bool_:
            results.append(edit.Or(edit.And(condition, then), edit.And(edit.Not(condition), otherwise)))
        else:
            results.append(edit.Where(condition, then, otherwise))
    return results


def _may_fail(edit: Rewriter, node: gs.Node) -> bool:
    """A branch may guard against a value, or against a size, as of a tensor that is empty."""
    if is_op(node, *MEASURING):
        return False
    tensors = [each for each in node.inputs if each.name and edit.constant(each) is None]
    shapes = [edit.shape(each) for each in tensors]
    if any(shape is None or not all(isinstance(size, int) and size for size in shape) for shape in shapes):
        return True
    operands = [each for each in node.inputs[1:] if each.name and edit.constant(each) is None]
    has_integers = any(edit.type_of(each).kind in "iu" for each in operands)
    unsized = any(
        not all(isinstance(size, int) for size in edit.shape(each) or ()) for each in node.outputs if each.name
    )
    return unsized or (has_integers and not is_op(node, *_TAKES_ANY_INTEGER))


@lowering("Loop")
def unroll_loop(edit: Rewriter, node: gs.Node) -> list[Value]:
    """A copy of the body for each trip, where their number is fixed and the condition stays true."""
    body, trips, state = node.attrs["body"], edit.fixed(node, "M"), list(node.inputs[2:])
    if trips is None or not edit.fixed(node, "cond", True):
        raise Declined("its number of trips is not fixed")
    _require_short(body, trips.item())
    scanned = []
    for trip in range(trips.item()):
        condition, *results = _copy(edit, body, [np.array(trip, np.int64), np.array(True), *state])
        if not edit.constant(condition):
            raise Declined("it may end early")
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append(rest)
    return [*state, *(edit.stack(column, 0) for column in zip(*scanned, strict=True))]


@lowering("Scan")
def unroll_scan(edit: Rewriter, node: gs.Node) -> list[Value]:
    """A copy of the body for each position on the scanned axis, whose size must be fixed."""
    if edit.opset < 9:
        raise Declined("it is of opset 8, which has a batch axis")
    body, count = node.attrs["body"], node.attrs["num_scan_inputs"]
    state, sequences = node.inputs[:-count], node.inputs[-count:]
    axes, backwards = (node.attrs.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    length = edit.size(sequences[0], axes[0])
    _require_short(body, length)
    scanned = []
    for trip in range(length):
        slices = [
            edit.Gather(x, length - 1 - trip if backward else trip, axis=axis)
            for x, axis, backward in zip(sequences, axes, backwards, strict=True)
        ]
        results = _copy(edit, body, [*state, *slices])
        state, rest = results[: len(state)], results[len(state) :]
        scanned.append(rest)
    columns = list(zip(*scanned, strict=True))
    axes, backwards = (node.attrs.get(f"scan_output_{name}", [0] * len(columns)) for name in ("axes", "directions"))
    stacks = zip(columns, axes, backwards, strict=True)
    return [*state, *(edit.stack(column[::-1] if backward else column, axis) for column, axis, backward in stacks)]


def _require_short(body: gs.Graph, trips: int) -> None:
    if not 0 < trips * max(len(body.nodes), 1) <= _MOST_NODES:
        raise Declined(f"its {trips} trips do not come to between 1 and {_MOST_NODES} nodes")


def _copy(edit: Rewriter, body: gs.Graph, inputs: Sequence[Value]) -> list[Value]:
    """Repeat the body's nodes on these inputs, and give its outputs."""
    copies = {id(formal): given for formal, given in zip(body.inputs, inputs, strict=True)}

    def copy_of(tensor: gs.Tensor) -> gs.Tensor:
        value = copies.get(id(tensor), tensor)
        if isinstance(value, gs.Constant) and origin_of(value) and value.origin.home is origin_of(body):
            return edit.shared(value, lambda: [gs.Constant(edit.fresh_name(value.name), edit.constant(value))])[0]
        return value if isinstance(value, gs.Tensor) else gs.Constant(edit.fresh_name(tensor.name), value)

    for node in sorted_nodes([node for node in body.nodes if node.outputs]):
        if subgraphs_of(node):
            raise Declined(f"it holds another {node.op}")
        outputs = edit.repeat(node, [copy_of(each) if each.name else gs.Variable.empty() for each in node.inputs])
        copies |= dict(zip(map(id, node.outputs), outputs, strict=True))
    return [copy_of(output) for output in body.outputs]
