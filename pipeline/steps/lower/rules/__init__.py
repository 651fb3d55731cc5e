"""The table of rules. An operator's rules are tried in this order, and each one's docstring is its identity."""

from pipeline.graph.surgeon.lowering import rules_in
from pipeline.steps.lower.rules import (
    blocked_weights,
    casts,
    control_flow,
    elementwise,
    fed_axes,
    function_bodies,
    fused,
    high_ranks,
    indexing,
    machine_learning,
    matrices,
    normalization,
    quantized,
    recurrent,
    reductions,
    sequences,
    spatial,
)

_FAMILIES = (
    high_ranks,
    fused,
    blocked_weights,
    quantized,
    casts,
    elementwise,
    fed_axes,
    reductions,
    normalization,
    matrices,
    indexing,
    spatial,
    sequences,
    control_flow,
    recurrent,
    machine_learning,
    function_bodies,
)

RULES = [rule for family in _FAMILIES for rule in rules_in(vars(family))]
