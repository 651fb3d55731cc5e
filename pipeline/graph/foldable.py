"""What the two constant folders share: the step, which edits a model, and the one for a `gs.Graph`."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from pipeline.graph.operators import RANDOM

Node = TypeVar("Node")

NEVER_FOLDED = RANDOM | {"QuantizeLinear", "DequantizeLinear"}
"""A runtime reads the quantization from the last two."""
GROWTH_BYTES = 1 << 20
"""The size that a result may have, however small its inputs are."""
BATCH_NODES = 500
BATCH_IR_VERSION = 10  # the first with every feature of functions


def compute_by_halves(
    batch: Sequence[Node], ready: Callable[[Sequence[Node]], list[Node]], compute: Callable[[list[Node]], bool]
) -> None:
    """Compute the nodes that are `ready`. A failure is narrowed down to one node, and costs the others nothing."""
    nodes = ready(batch)
    if nodes and not compute(nodes) and len(nodes) > 1:
        compute_by_halves(nodes[: len(nodes) // 2], ready, compute)
        compute_by_halves(nodes[len(nodes) // 2 :], ready, compute)
