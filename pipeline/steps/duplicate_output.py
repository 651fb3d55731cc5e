import onnx

from pipeline.api import Report, step
from pipeline.errors import BuildError, require_known
from pipeline.graph import boundary, dataflow
from pipeline.graph.builder import Builder
from pipeline.graph.names import FreshNames


@step(weights=False, cleanup=False)
def duplicate_output(model: onnx.ModelProto, *, output: str, name: str | None = None) -> Report:
    """Add a second output that holds the same values, through an Identity.

    `output` is one of the model's outputs, or any other tensor of its main graph. The copy comes last, and is called
    `name`, which is `output` followed by `_identity` unless given. A name that is taken is an error.
    """
    graph = model.graph
    name = f"{output}_identity" if name is None else name
    require_known("tensor", [output], dataflow.defined(graph))
    builder = Builder(FreshNames(graph), name)
    if not name or builder.names.is_tensor(name):
        raise BuildError(f'the copy of "{output}" cannot be called "{name}"', fix="set name to one that no tensor has")

    report = Report(changed=[f'"{name}" is a copy of "{output}"'])
    copy = onnx.ValueInfoProto(name=name, type=boundary.describe_tensors(model, [output], report)[0].type)
    builder.add("Identity", output, output=name)
    builder.insert(model, len(graph.node))
    boundary.replace_outputs(graph, [*graph.output, copy])
    return report
