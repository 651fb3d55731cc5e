"""Finding the squares and their mean in a spelled-out LayerNorm, RMSNorm or L2 norm.

FP16 overflows at the square of 256, which a transformer's activations pass with ease. The root is small again.
"""

from pipeline.graph.index import GraphIndex, Node
from pipeline.graph.op_groups import CASTS, RESHAPING

_SUMMING = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Abs", "Reciprocal"}
_PASSING = RESHAPING | CASTS | _ARITHMETIC | _SUMMING | {"Expand"}
_LONGEST_PATH = 10


def squaring_nodes(index: GraphIndex) -> set[Node]:
    """The nodes from a square to the root of its sum or mean, both ends included."""
    found: set[Node] = set()
    for scope in (index.main, *index.called_functions):
        for root in scope.all_nodes():
            if root.standard_op in ("Sqrt", "Pow"):
                path = _from_squares(root.inputs[0].producer, _LONGEST_PATH)
                if any(node.standard_op in _SUMMING for node in path):
                    found |= {root, *path}
    return found


def _from_squares(node: Node | None, depth: int) -> set[Node]:
    """The nodes by which a square reaches the result of `node`."""
    if node is None or not depth:
        return set()
    operator = node.standard_op
    if operator in ("Pow", "ReduceSumSquare") or (operator == "Mul" and node.inputs[0] is node.inputs[1]):
        return {node}
    before = (
        {each for tensor in node.inputs for each in _from_squares(tensor.producer, depth - 1)}
        if operator in _PASSING
        else set()
    )
    return before and {node, *before}
