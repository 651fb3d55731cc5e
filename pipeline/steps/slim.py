"""Simplifying a model with onnxslim."""

from collections.abc import Container

import onnx

from pipeline import runtimes
from pipeline.api import Report, step
from pipeline.errors import BuildError, missing_extra
from pipeline.graph import names, operators
from pipeline.graph.external_tool import ToolEdit
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version, withhold_defaults
from pipeline.graph.op_groups import RANDOM
from pipeline.graph.opsets import convert_opset, correct_ranks
from pipeline.onnx_io import tensor_refs, walk
from pipeline.runtimes import simplifier

_LARGEST_FOLDED_BYTES = 1 << 20
_OLDEST_OPSET = 7  # onnxslim infers no shapes below it, and then crashes


@step(changes="rounding", weights=False, cleanup=False)
def slim(model: onnx.ModelProto) -> Report:
    """Simplify the graph with onnxslim, which needs the `slim` extra.

    onnxslim folds constants, drops nodes that do nothing, merges repeated ones, and fuses patterns such as Conv and
    BatchNormalization. Inner tensors may vanish or change names, so put the steps that name them first. It does most on
    fixed shapes, so put `set_input_shapes` first too. A model of an opset below 7 is converted to 7 first.

    The inputs, outputs, metadata and functions stay as they are, and so do random operators. No folded tensor is larger
    than 1 MiB or the largest weight. An initializer that is also an input can be overridden, and is left alone; to
    simplify with those too, put `fold_constants` with `freeze_inputs = true` first.
    """
    try:
        import onnxslim  # noqa: F401 (the import only shows that it is installed)
    except ImportError:
        raise missing_extra("the step slim", "slim") from None
    if not walk.opset(model):
        return Report(declined=["the model: it has no standard operators"])
    report = Report()
    if (opset := walk.opset(model)) < _OLDEST_OPSET:
        try:
            report.warnings += convert_opset(model, _OLDEST_OPSET)[1]
        except BuildError as error:
            fix = "use fold_constants in place of slim, or export the model again at a newer opset"
            raise BuildError(
                f"slim needs opset {_OLDEST_OPSET}", details=[error.what, *error.details], fix=fix
            ) from None
        report.changed.append(f"raised the opset from {opset} to {_OLDEST_OPSET}, which onnxslim needs")
    raise_ir_version(model, OVERRIDABLE_FROM_IR)
    before = sum(1 for _ in walk.nodes(model))
    edit = ToolEdit(model)
    correct_ranks(edit.copy)  # onnxslim crashes on an output that is declared with a false rank
    overridable = len(withhold_defaults(edit.copy))
    _hide_misread_nodes(edit)
    limit = max([_LARGEST_FOLDED_BYTES, *map(tensor_refs.byte_size, walk.tensors(model))])
    edit.rewrite(
        "onnxslim", lambda given, written, external: runtimes.call(simplifier.slim, given, written, external, limit)
    )

    if (after := sum(1 for _ in walk.nodes(model))) != before:
        report.changed.append(f"went from {before} to {after} nodes")
    if overridable:
        report.warnings.append(
            f"{overridable} weights are also inputs, so slim left them alone; "
            "put fold_constants with freeze_inputs = true first"
        )
    return report


def _hide_misread_nodes(edit: ToolEdit) -> None:
    functions = operators.functions_by_id(edit.copy)
    del edit.copy.functions[:]
    if misread := [node for node in walk.nodes(edit.copy) if _is_misread(node, functions)]:
        # A node that reads an input is never folded. One unknown operator among the constants would stop all folding.
        anchor = names.FreshNames(edit.copy.graph).take("anchor")
        edit.copy.graph.input.append(onnx.helper.make_tensor_value_info(anchor, onnx.TensorProto.FLOAT, []))
        for node in misread:
            edit.hide(node, anchor)


def _is_misread(node: onnx.NodeProto, functions: Container[operators.FunctionId]) -> bool:
    """Whether onnxslim would freeze, merge or drop the node, or lose a part of it."""
    if next(walk.subgraphs(node), None):
        return False
    if not walk.is_standard(node):
        return operators.called_id(node) in functions
    if node.op_type == "Dropout":
        return any(node.input[2:]) or any(node.output[1:])
    return node.op_type in RANDOM or any(attribute.name == "sparse_value" for attribute in node.attribute)
