"""Rewriting operators that a backend lacks in terms of those that it has."""

from collections.abc import Sequence

import onnx
import onnx_graphsurgeon as gs

from pipeline.api import Report, step
from pipeline.errors import BuildError, Declined, require_known
from pipeline.graph.quantization.precision import BackendName
from pipeline.graph.surgeon.lookup import operator_of
from pipeline.graph.surgeon.lowering import LoweringSettings, current_settings
from pipeline.graph.surgeon.traversal import all_graphs
from pipeline.steps.lower.driver import Lowering
from pipeline.steps.lower.rules import RULES
from pipeline.util.text import shortened


@step(changes="rounding")
def lower(graph: gs.Graph, *, backend: BackendName = None, ops: Sequence[str] = ()) -> Report:
    """Rewrite the nodes that the backend's rules refuse, or else the operators in `ops`, as nodes that it takes.

    Each node gets the first rule whose result the backend takes; a node with no such rule stays, and the report says
    why. Local functions are inlined, what a refused node computes from constants and fixed shapes is folded, and the
    opset rises if a rule needs that. Many rules need fixed shapes, so put `set_input_shapes` first.

    With `ops` the step fails if the model has such nodes and none can be rewritten. Plug-ins can add rules.
    """
    settings = current_settings()
    if not backend and not ops:
        raise BuildError(
            "lower does not know what to rewrite, since it has no backend",
            fix='give it backend = "NAME" or ops = ["Operator"]',
        )
    if backend and settings is None:
        raise BuildError("lower cannot reach a backend when it is called directly", fix="run it with pipeline.apply")
    settings = settings or LoweringSettings()
    lowering = Lowering(graph, [*settings.rules, *RULES], settings, _operators(graph, ops))
    report = lowering.run()
    if ops and report.declined and not lowering.rewritten:
        raise Declined(shortened(report.declined))
    return report


def _operators(graph: gs.Graph, names: Sequence[str]) -> set[str]:
    """The operators as rules name them. A user may leave out the domain."""
    used = [node for owner in all_graphs(graph) for node in owner.nodes]
    known = {name for rule in RULES for name in rule.operators} | {each.name for each in onnx.defs.get_all_schemas()}
    require_known("operator", names, sorted({*known, *map(operator_of, used), *(node.op for node in used)}))
    return {*names, *(operator_of(node) for node in used if node.op in names)}
