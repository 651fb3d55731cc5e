import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError
from pipeline.graph import boundary, dataflow, liveness, names, selection, value_info
from pipeline.graph.fields import keep_only, replace_all
from pipeline.graph.initializers import drop_weights
from pipeline.graph.interface import fed_inputs
from pipeline.util.text import quoted


@step(weights=False, cleanup=False)
def extract(model: onnx.ModelProto, *, inputs: tuple[str, ...] = (), outputs: tuple[str, ...] = ()) -> Report:
    """Cut out the part of the graph that computes `outputs` from `inputs`.

    Both list tensors as `set_outputs` does: by name, as `node:NAME` or by a glob. Without `outputs` the model keeps its
    own, and without `inputs` those of its own that the part reads. Tensors keep their names. An initializer among
    `inputs` becomes an input that callers feed. It is an error if the part needs an input of the model that is not in
    `inputs`.
    """
    graph = model.graph
    own_inputs = [value.name for value in fed_inputs(graph)]
    sources = selection.select(graph, inputs) if inputs else own_inputs
    results = selection.select(graph, outputs) if outputs else [value.name for value in graph.output]
    nodes = dataflow.upstream(graph, results, stop=sources)
    needed = {*results, *(name for node in nodes for name in dataflow.reads(node))}
    given = set(sources)
    if missing := [name for name in own_inputs if name in needed and name not in given]:
        raise _incomplete_cut(missing, nodes, results)

    report = Report(changed=[f"kept {len(nodes)} of {len(graph.node)} nodes"], effects=Effects(selects_outputs=True))
    if not inputs:
        sources = [name for name in sources if name in needed]
    elif unread := [name for name in sources if name not in needed]:
        report.warnings.append(f"no output depends on {quoted(unread)}, which callers must feed all the same")
    values = boundary.describe_tensors(model, sources + results, report)
    boundary.replace_outputs(graph, values[len(sources) :])
    _replace_inputs(graph, values[: len(sources)], set(own_inputs))
    _drop_producers(graph, set(sources))
    liveness.remove_dead(model)
    keep_only(graph.quantization_annotation, lambda annotation: annotation.tensor_name in needed)
    return report


def _incomplete_cut(missing: list[str], nodes: list[onnx.NodeProto], results: list[str]) -> BuildError:
    origins = {name: [name] for name in missing}
    for node in nodes:
        if reached := next((origins[name] for name in dataflow.reads(node) if name in origins), None):
            origins.update({name: [*reached[:3], name] for name in node.output if name})
    path = next(origins[name] for name in results if name in origins)
    return BuildError(
        f"the cut still needs {quoted(missing)}, which inputs does not list",
        details=[f'"{path[-1]}" depends on it' + (f", by way of {quoted(path[1:-1])}" if path[1:-1] else "")],
        fix="add that input to inputs, or a tensor on its way to the outputs",
    )


def _replace_inputs(graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto], former: set[str]) -> None:
    fed = {value.name for value in inputs}
    overridable = [value for value in graph.input if value.name not in former and value.name not in fed]
    replace_all(graph.input, inputs + overridable)
    drop_weights(graph, fed)
    value_info.drop_records(graph, fed)


def _drop_producers(graph: onnx.GraphProto, fed: set[str]) -> None:
    """Take these tensors from the nodes that wrote them. Such a node stays if another of its outputs is needed."""
    fresh = names.FreshNames(graph)
    for node in graph.node:
        if not fed.isdisjoint(node.output):
            node.output[:] = [fresh.take(f"{name}_unused") if name in fed else name for name in node.output]
