"""Mending what exporters get wrong."""

from collections.abc import Iterator
from copy import deepcopy

import onnx

from pipeline.api import Report, step
from pipeline.graph import dataflow, declared, inference, operators, value_info
from pipeline.graph.fields import keep_only, replace_all
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import walk
from pipeline.util.text import counted, shortened, some_quoted


@step(weights=False, cleanup=False)
def repair(model: onnx.ModelProto) -> Report:
    """Mend what exporters get wrong, with no change to the results, in subgraphs and functions too.

    It sorts the nodes, makes their names unique, drops empty inputs from the end of a node's list, and corrects the
    declared types and shapes that contradict what the nodes compute. It drops `spatial = 0` from a BatchNormalization
    whose parameters are per channel. It also names an unnamed graph, merges repeated opset imports, and lists the
    initializers as inputs where the IR version demands that. The report lists each mend; a sound model stays as it is.
    """
    mends = (_header, _order, _node_names, _empty_inputs, _negative_sizes, _spatial, _declarations)
    return Report(changed=[line for mend in mends for line in mend(model)])


def _header(model: onnx.ModelProto) -> Iterator[str]:
    imports = list({(walk.plain_domain(entry.domain), entry.version): entry for entry in model.opset_import}.values())
    if len(imports) < len(model.opset_import):
        replace_all(model.opset_import, imports)
        yield "merged the repeated opset imports"
    if unnamed := [graph for graph in walk.graphs(model.graph) if not graph.name]:
        for graph in unnamed:
            graph.name = "graph"
        yield f"named {counted(len(unnamed), 'graph')}"
    listed = set(walk.input_names(model.graph))
    unlisted = [tensor for tensor in model.graph.initializer if tensor.name not in listed]
    if unlisted and model.ir_version < OVERRIDABLE_FROM_IR:
        model.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in unlisted)
        yield f"listed {counted(len(unlisted), 'initializer')} as inputs, as IR version {model.ir_version} demands"


def _order(model: onnx.ModelProto) -> Iterator[str]:
    for body in reversed(list(walk.bodies(model))):  # inner ones first, since moving a node copies its subgraphs
        if dataflow.sort_nodes(body):
            yield f'sorted the nodes of "{body.name}"'


def _node_names(model: onnx.ModelProto) -> Iterator[str]:
    for body in walk.bodies(model):
        seen, repeats = set(), []
        for node in body.node:
            if node.name and node.name in seen:
                repeats.append(node)
            seen.add(node.name)
        if repeats:
            names = FreshNames(walk.graph_view(body))
            for node in repeats:
                node.name = names.take(node.name)
            yield f"renamed the nodes that repeated a name, to {some_quoted(node.name for node in repeats)}"


def _empty_inputs(model: onnx.ModelProto) -> Iterator[str]:
    trimmed = []
    for node in walk.nodes(model):
        if node.input and not node.input[-1] and walk.is_standard(node):
            known = operators.schema(node.op_type, "", walk.opset(model))
            count = len(node.input)
            while known and len(node.input) > known.min_input and not node.input[-1]:
                del node.input[-1]
            if len(node.input) < count:
                trimmed.append(walk.label(node))
    if trimmed:
        yield f"dropped the trailing empty inputs of {shortened(trimmed)}"


def _negative_sizes(model: onnx.ModelProto) -> Iterator[str]:
    freed = []
    for value in (value for body in walk.bodies(model) for value in walk.declarations(body)):
        for axis in declared.axes(value.type):
            if axis.dim_value < 0:
                declared.set_axis(axis, None)
                freed.append(value.name)
    if freed:
        yield f"declared the negative sizes of {some_quoted(dict.fromkeys(freed))} as free axes"


def _spatial(model: onnx.ModelProto) -> Iterator[str]:
    """`spatial = 0` means a parameter for each position. Old MXNet exports say it of parameters for each channel."""

    def says_so(node: onnx.NodeProto) -> bool:
        is_normalization = node.op_type == "BatchNormalization" and walk.is_standard(node)
        return is_normalization and any(each.name == "spatial" and not each.i for each in node.attribute)

    if not any(map(says_so, walk.nodes(model))):
        return
    typed = inference.infer_shapes(model, ignore="value_info")
    types = {name: each for g in walk.graphs(typed.graph) for name, each in value_info.recorded_types(g).items()}
    mended = []
    for node in filter(says_so, walk.nodes_in(model.graph)):
        if all(name in types and len(declared.shape(types[name]) or ()) == 1 for name in node.input[1:]):
            keep_only(node.attribute, lambda each: each.name != "spatial")
            mended.append(walk.label(node))
    if mended:
        yield f"dropped spatial = 0 from {shortened(mended)}, whose parameters are per channel"


def _declarations(model: onnx.ModelProto) -> Iterator[str]:
    corrected = []
    inferred = _inferred_afresh(model)
    symbols = {axis.dim_param for value in model.graph.input for axis in declared.axes(value.type)}
    for graph, typed in zip(walk.graphs(model.graph), walk.graphs(inferred.graph), strict=True):
        types = value_info.recorded_types(typed)
        for value in (*graph.value_info, *graph.output):
            if (found := types.get(value.name)) is not None and found.tensor_type.elem_type:
                declared.forget_symbols(found, symbols)
                is_model_output = graph is model.graph and any(value is output for output in graph.output)
                corrected += [value.name] * _correct(value.type, found, complete=is_model_output)
    if corrected:
        yield f"corrected the declared type or shape of {some_quoted(dict.fromkeys(corrected))}"


def _inferred_afresh(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose inner tensors and outputs have only the types that follow from its inputs and nodes."""
    bare = deepcopy(model)
    for graph in walk.graphs(bare.graph):
        opaque = value_info.opaque_outputs(bare, graph)
        value_info.drop_inferable(bare, graph)
        for value in graph.output:
            if value.name not in opaque and value.type.HasField("tensor_type"):
                value.ClearField("type")
    return inference.infer_shapes(bare, ignore="sizes", data_prop=True)


def _correct(claimed: onnx.TypeProto, found: onnx.TypeProto, *, complete: bool) -> bool:
    """Make `claimed` agree with `found`. With `complete`, a missing type or rank is filled in too."""
    before = deepcopy(claimed)
    if claimed.WhichOneof("value") not in ("tensor_type", None):
        return False
    if complete or claimed.tensor_type.elem_type:
        claimed.tensor_type.elem_type = found.tensor_type.elem_type
    lacks_rank = complete and declared.has_rank(found) and not declared.has_rank(claimed)
    if lacks_rank or declared.contradicts(found, claimed):
        declared.set_shape(claimed, declared.shape(found) or [])
    return bool(claimed != before)
