"""Converting a model to another opset."""

import onnx

from pipeline.api import Report, step
from pipeline.graph.ir_version import set_ir_version
from pipeline.graph.opsets import convert_opset
from pipeline.onnx_io import walk


@step(changes="rounding", weights=False)
def set_opset(model: onnx.ModelProto, *, version: int, ir_version: int | None = None) -> Report:
    """Convert the model to this version of ONNX's standard operators, up or down, in subgraphs and functions too.

    Only nodes whose operator differs between the two versions are rewritten; names, weights and metadata stay. The IR
    version rises if the opset needs it. The results move only where a runtime has another kernel for the new version.

    The step fails, and names the node, if one has no equal in that opset: its operator is newer, it uses an attribute
    or a type that the opset lacks, or an input that would have to become an attribute is not a constant.

    `ir_version` also sets the IR version, for a runtime that refuses a newer one. The step fails if the opset, an
    element type or another feature of the model needs a later one.
    """
    before, ir_before = walk.opset(model), model.ir_version
    rewritten, warnings = convert_opset(model, version)
    report = Report(warnings=warnings)
    if walk.opset(model) != before:
        report.changed.append(f"converted opset {before} to {version}, which rewrote {rewritten} nodes")
    if ir_version is not None:
        set_ir_version(model, ir_version)
        if ir_version != ir_before:
            report.changed.append(f"changed the IR version from {ir_before} to {ir_version}")
    return report
