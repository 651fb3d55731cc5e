"""The last resort: the body that ONNX gives for an operator, in the model's opset."""

from collections.abc import Mapping
from typing import Any

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph import folding, liveness
from pipeline.graph.elements import numpy_type
from pipeline.graph.fields import replace_all
from pipeline.graph.inference import INFERENCE_ERRORS, infer_shapes
from pipeline.graph.op_groups import CASTS
from pipeline.graph.operators import attribute_defaults, schema
from pipeline.graph.surgeon.exporting import export_alone
from pipeline.graph.surgeon.importing import import_model
from pipeline.graph.surgeon.lookup import is_op, is_standard
from pipeline.graph.surgeon.lowering import ANY_OPERATOR, NotApplicable, Rewriter, Value, lowering
from pipeline.graph.surgeon.traversal import subgraphs_of
from pipeline.graph.value_info import recorded_types

_DOMAIN = "lowering"
_LARGEST_OPERAND = 1024
"""A body may read shapes, axes and the like. A constant with more elements is none of those."""
_LARGEST_FOLDED_BYTES = 1 << 26
_UNUSED_BODIES = {
    "Bernoulli": "it gives 1 with the probability 1 - p",
    "CastLike": "it is a Cast with attributes, which its own rule writes",
    "LayerNormalization": "its variance, the mean square less the squared mean, cancels",
    "MeanVarianceNormalization": "its variance cancels likewise",
    "ReduceLogSumExp": "it overflows",
    "Softplus": "it overflows",
}


@lowering(ANY_OPERATOR)
def function_body(edit: Rewriter, node: gs.Node) -> list[Value]:
    """The body that ONNX defines for the operator, with its arithmetic on constants and fixed shapes folded."""
    known: Any = schema(node.op, "", edit.opset) if is_standard(node) and node.op not in _UNUSED_BODIES else None
    if known is None or not (known.has_function or known.has_context_dependent_function) or subgraphs_of(node):
        raise NotApplicable
    model = _alone(edit, node)
    try:
        body = _inlined(model, known, edit.opset)
    except INFERENCE_ERRORS:
        raise Declined("ONNX has no body for this use of it") from None
    folding.fold(body, _LARGEST_FOLDED_BYTES, liveness.live_names(body))
    graph = import_model(infer_shapes(body))
    results = _written_graph(edit, graph, {f"input_{index}": tensor for index, tensor in enumerate(node.inputs)})
    outputs = dict(zip((tensor.name for tensor in graph.outputs), results, strict=True))
    return [outputs.get(f"output_{index}") for index in range(len(node.outputs))]


def _alone(edit: Rewriter, node: gs.Node) -> onnx.ModelProto:
    """A model of the node alone, whose tensors are numbered."""
    inputs = []
    for index, tensor in enumerate(node.inputs):
        if not tensor.name:
            inputs.append(gs.Variable.empty())
        elif (values := edit.constant(tensor)) is not None and values.size <= _LARGEST_OPERAND:
            inputs.append(gs.Constant(f"input_{index}", values))
        else:
            inputs.append(gs.Variable(f"input_{index}", edit.type_of(tensor), edit.shape(tensor)))
    outputs = [gs.Variable(f"output_{index}" if tensor.name else "") for index, tensor in enumerate(node.outputs)]
    fed = [tensor for tensor in inputs if tensor.name and isinstance(tensor, gs.Variable)]
    alone = gs.Node(node.op, "", dict(node.attrs), inputs, outputs)
    return export_alone(gs.Graph([alone], fed, [each for each in outputs if each.name], opset=edit.opset))[0]


def _inlined(model: onnx.ModelProto, known: Any, opset: int) -> onnx.ModelProto:
    """The body may be of a later opset than the node, since its nodes are written again for the model's."""
    [call] = model.graph.node
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(default for name, default in attribute_defaults(known).items() if name not in given)
    versions = known.context_dependent_function_opset_versions or known.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if known.has_context_dependent_function:
        types = recorded_types(model.graph)
        input_types = [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.input]
        text = known.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), input_types)
    else:
        text = known.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise ValueError
    function.domain = call.domain = _DOMAIN
    function.name = call.op_type
    replace_all(model.opset_import, [*function.opset_import, onnx.helper.make_opsetid(_DOMAIN, 1)])
    model.functions.append(function)
    return onnx.inliner.inline_local_functions(model)


def _written_graph(edit: Rewriter, graph: gs.Graph, given: Mapping[str, Value]) -> list[Value]:
    """Add the nodes of the body, or of a subgraph of it. `given` has what stands for the tensors from outside."""
    values = dict(given)

    def value_of(tensor: gs.Tensor) -> Value:
        return values[tensor.name] if tensor.name in values else edit.constant(tensor)

    for inner in graph.nodes:
        if not is_op(inner, "Constant"):
            results = _written(edit, inner, [value_of(tensor) for tensor in inner.inputs], values)
            values |= {
                tensor.name: result for tensor, result in zip(inner.outputs, results, strict=True) if tensor.name
            }
    return [value_of(tensor) for tensor in graph.outputs]


def _written(edit: Rewriter, node: gs.Node, inputs: list[Value], values: Mapping[str, Value]) -> list[Value]:
    """A node of the body, added to the model."""
    if node.op == "Scan":
        return _written_scan(edit, node, inputs, values)
    if subgraphs_of(node):
        raise Declined(f"its body has a {node.op} that does not fold")
    if node.op == "Identity":
        return inputs
    if node.op in CASTS:
        return [edit.cast(inputs[0], edit.type_of(inputs[1]) if inputs[1:] else numpy_type(node.attrs["to"]))]
    return list(edit.add_with_outputs(len(node.outputs), node.op, *inputs, **node.attrs))


def _written_scan(edit: Rewriter, node: gs.Node, inputs: list[Value], values: Mapping[str, Value]) -> list[Value]:
    old = node.attrs["body"]
    fed = {each.name: gs.Variable(edit.fresh_name(each.name), each.dtype, each.shape) for each in old.inputs}
    new = gs.Graph(inputs=list(fed.values()), name=edit.fresh_name("body"), opset=edit.opset)
    with edit.inside(new):
        new.outputs = [edit.Identity(each) for each in _written_graph(edit, old, {**values, **fed})]
    results = edit.add_with_outputs(len(node.outputs), "Scan", *inputs, **{**node.attrs, "body": new})
    for written, original in zip([*new.outputs, *results], [*old.outputs, *node.outputs], strict=True):
        written.dtype, written.shape = original.dtype, original.shape
    return list(results)
