"""Finding patterns in a `gs.Graph`. A helper that finds no match raises `Declined` with the reason."""

from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from pipeline.api import Report
from pipeline.errors import Declined, DeclinedNode, require_known
from pipeline.graph.surgeon.lookup import handle, is_op, is_standard, label, writer
from pipeline.graph.surgeon.traversal import all_graphs


def producer(node: gs.Node, op: str) -> gs.Node:
    """The node that writes the first input of `node`, which must be an `op`."""
    source = writer(node.inputs[0]) if node.inputs else None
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
    report = Report()
    for owner, node in found:
        name = label(node)
        try:
            rewrite(owner, node)
        except Declined as reason:
            if only:
                raise Declined(DeclinedNode(name, str(reason))) from None
            report.declined.append(DeclinedNode(name, str(reason)))
        else:
            report.changed.append(f"rewrote {name}")
    return report
