import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError
from pipeline.graph import boundary, liveness, selection


@step(weights=False, cleanup=False)
def set_outputs(model: onnx.ModelProto, *, outputs: tuple[str, ...], keep: bool = False, prune: bool = False) -> Report:
    """Make these tensors the model's outputs, in this order, each with its type and shape.

    An entry of `outputs` is a tensor's name, `node:NAME` for all the outputs of a node, or a glob of either kind, such
    as `node:/head/*`. An exact name wins over a glob, a glob's matches come in the graph's order, and repeats collapse.
    An input or an initializer may be an output too. `keep` appends to the present outputs. The graph stays node for
    node unless `prune` is set, which removes all that no output needs, except the inputs that callers feed.
    """
    graph = model.graph
    before = [value.name for value in graph.output]
    chosen = list(dict.fromkeys((before if keep else []) + selection.select(graph, outputs)))
    if not chosen:
        raise BuildError("set_outputs would leave the model without outputs", fix="name at least one in outputs")

    report = Report()
    if chosen != before:
        boundary.replace_outputs(graph, boundary.describe_tensors(model, chosen, report))
        report.effects = Effects(selects_outputs=True)
        report.changed.append(f"outputs: {len(chosen)}, of which {len(set(chosen) - set(before))} new")
    if prune:
        count = len(graph.node)
        liveness.remove_dead(model)
        if count > len(graph.node):
            report.changed.append(f"nodes removed: {count - len(graph.node)}")
    return report
