"""Simplifying a model with onnxslim, which works on a copy. Only the nodes and weights are taken from its result."""

import tempfile
from collections.abc import Container
from copy import deepcopy
from pathlib import Path

import onnx

from pipeline import runtimes
from pipeline.api import Report, step
from pipeline.errors import BuildError, missing_extra
from pipeline.graph import dataflow, names, operators, value_info
from pipeline.graph.fields import keep_only
from pipeline.graph.inference import infer_shapes
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version, withhold_defaults
from pipeline.graph.op_groups import RANDOM
from pipeline.graph.opsets import convert_opset, correct_ranks
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import current_store, take_over
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import simplifier
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied

_HIDDEN_DOMAIN = "zoomake.hidden"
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
    copy = infer_shapes(model, ignore="value_info")  # onnxslim would believe shapes left over from a trace
    correct_ranks(copy)  # it crashes on an output that is declared with a false rank
    overridable = len(withhold_defaults(copy))
    hidden = _hide_misread_nodes(copy)
    result = _slimmed(copy, model)
    _reveal(result, hidden)
    _restore_node_metadata(model.graph, result.graph)
    _adopt(result, model)

    if (after := sum(1 for _ in walk.nodes(model))) != before:
        report.changed.append(f"went from {before} to {after} nodes")
    if overridable:
        report.warnings.append(
            f"{overridable} weights are also inputs, so slim left them alone; "
            "put fold_constants with freeze_inputs = true first"
        )
    return report


def _hide_misread_nodes(copy: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Disguise them as unknown operators, which onnxslim leaves alone. Returns them as they were."""
    functions = operators.functions_by_id(copy)
    del copy.functions[:]
    misread = [node for node in walk.nodes(copy) if _is_misread(node, functions)]
    if not misread:
        return []
    # A node that reads an input is never folded. One unknown operator among the constants would stop all folding.
    anchor = names.FreshNames(copy.graph).take("anchor")
    copy.graph.input.append(onnx.helper.make_tensor_value_info(anchor, onnx.TensorProto.FLOAT, []))
    copy.opset_import.add(domain=_HIDDEN_DOMAIN, version=1)
    originals = deepcopy(misread)
    for number, node in enumerate(misread):
        disguise = onnx.helper.make_node(f"Node{number}", [*node.input, anchor], node.output, domain=_HIDDEN_DOMAIN)
        disguise.name = node.name
        node.CopyFrom(disguise)
    return originals


def _is_misread(node: onnx.NodeProto, functions: Container[operators.FunctionId]) -> bool:
    """Whether onnxslim would freeze, merge or drop the node, or lose a part of it."""
    if next(walk.subgraphs(node), None):
        return False
    if not walk.is_standard(node):
        return operators.called_id(node) in functions
    if node.op_type == "Dropout":
        return any(node.input[2:]) or any(node.output[1:])
    return node.op_type in RANDOM or any(attribute.name == "sparse_value" for attribute in node.attribute)


def _slimmed(copy: onnx.ModelProto, model: onnx.ModelProto) -> onnx.ModelProto:
    result = deepcopy(model)  # so that the weights that come back unchanged are not stored again
    limit = max([_LARGEST_FOLDED_BYTES, *map(tensor_refs.byte_size, walk.tensors(model))])
    store = current_store()
    with tempfile.TemporaryDirectory(prefix=TRIAL_PREFIX, suffix=".part", dir=store.folder) as name:
        given, written = Path(name, "given.onnx").absolute(), Path(name, "written.onnx").absolute()
        external = len(write_model(copy, store.folder, given)) > 1
        try:
            runtimes.call(simplifier.slim, given, written, external, limit)
        except ChildDied as ending:
            raise BuildError(
                f"onnxslim {ending}", fix="remove the step; or, if it needs more time, raise ZOOMAKE_TIMEOUT"
            ) from None
        take_over(result, written, "the result of onnxslim")
    return result


def _reveal(result: onnx.ModelProto, hidden: list[onnx.NodeProto]) -> None:
    for node in walk.nodes(result):
        if node.domain == _HIDDEN_DOMAIN:
            original = hidden[int(node.op_type.removeprefix("Node"))]
            inputs, outputs = node.input[: len(original.input)], node.output[:]
            node.CopyFrom(original)
            node.input[:], node.output[:] = inputs, outputs


def _restore_node_metadata(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    noted = (node for node in walk.nodes_in(before) if node.doc_string or node.metadata_props)
    originals = {(node.op_type, *node.output): node for node in noted}
    for node in walk.nodes_in(after) if originals else ():
        if original := originals.get((node.op_type, *node.output)):
            del node.metadata_props[:]
            node.MergeFrom(onnx.NodeProto(metadata_props=original.metadata_props))
            if original.doc_string:
                node.doc_string = original.doc_string


def _adopt(result: onnx.ModelProto, model: onnx.ModelProto) -> None:
    """Give `model` the nodes and weights of `result`. Its inputs, outputs and metadata stay."""
    graph = model.graph
    inputs = {value.name for value in graph.input}
    keep_only(graph.initializer, lambda tensor: tensor.name in inputs)
    graph.initializer.extend(tensor for tensor in result.graph.initializer if tensor.name not in inputs)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(result.graph.node)
    graph.value_info.extend(result.graph.value_info)
    for body in walk.nested(graph):
        dataflow.sort_nodes(body)
        value_info.drop_inferable(model, body)
    lacking = {node.domain for node in walk.nodes(model)} - {entry.domain for entry in model.opset_import}
    added = [entry for entry in result.opset_import if entry.domain in lacking]
    model.opset_import.extend(sorted(added, key=lambda entry: entry.domain))
