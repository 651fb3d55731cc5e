"""What a node means: the schema or the local function behind it, and which of its inputs are constants."""

from functools import cache

import onnx
from onnx import helper
from onnx.defs import OpSchema

from pipeline.graph import walk
from pipeline.graph.interface import fed_inputs

FunctionId = tuple[str, str, str]

OVERRIDABLE_FROM_IR = 4
"""From this IR version on, a caller can override an initializer that is also an input."""
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_PLAIN_VALUES = {"float": onnx.TensorProto.FLOAT, "int": onnx.TensorProto.INT64, "string": onnx.TensorProto.STRING}


def functions_by_id(model: onnx.ModelProto) -> dict[FunctionId, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def called_id(node: onnx.NodeProto) -> FunctionId:
    """The key of the local function that the node calls, if it calls one."""
    return node.domain, node.op_type, node.overload


def versions(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The opset version by domain, with the standard one under both of its names."""
    return {entry.domain: entry.version for entry in owner.opset_import} | dict.fromkeys(
        ("", "ai.onnx"), walk.opset(owner)
    )


@cache
def schema(op_type: str, domain: str, version: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, "" if domain == "ai.onnx" else domain)
    except onnx.defs.SchemaError:
        return None


def constant_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto | None:
    """What a Constant with this attribute gives. None if that is sparse, or left to a function's caller."""
    if attribute.ref_attr_name:
        return None
    if attribute.name == "value":
        return attribute.t
    data_type = _PLAIN_VALUES.get(attribute.name.removeprefix("value_").removesuffix("s"))
    if data_type is None:
        return None
    value = helper.get_attribute_value(attribute)
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    tensor = onnx.TensorProto(dims=dims, data_type=data_type)
    getattr(tensor, helper.tensor_dtype_to_field(data_type)).extend(values)
    return tensor


def constants(body: walk.Body, ir_version: int) -> dict[str, onnx.TensorProto | None]:
    """Every tensor that the body defines, with its value if that is fixed."""
    found: dict[str, onnx.TensorProto | None] = dict.fromkeys(name for node in body.node for name in node.output[:])
    given = dict.fromkeys(value if isinstance(value, str) else value.name for value in body.input)
    weights = {tensor.name: tensor for tensor in body.initializer} if isinstance(body, onnx.GraphProto) else {}
    found |= weights | given if ir_version >= OVERRIDABLE_FROM_IR else given | weights
    for node in body.node:
        if node.op_type == "Constant" and walk.is_standard(node) and node.attribute:
            found[node.output[0]] = constant_tensor(node.attribute[0])
    return found


def raise_ir_version(model: onnx.ModelProto, version: int) -> None:
    """Make the IR version at least `version`. Weights that were constants stay so, by leaving the lists of inputs."""
    if model.ir_version < OVERRIDABLE_FROM_IR <= version:
        for graph in walk.nested(model.graph):
            assert isinstance(graph, onnx.GraphProto)
            fed = fed_inputs(graph)
            del graph.input[:]
            graph.input.extend(fed)
    model.ir_version = max(model.ir_version, version)


def graph_view(body: walk.Body) -> onnx.GraphProto:
    """The body itself if it is a graph, and else a copy of the function's names and nodes in a graph."""
    if isinstance(body, onnx.GraphProto):
        return body
    inputs = [onnx.ValueInfoProto(name=name) for name in body.input]
    outputs = [onnx.ValueInfoProto(name=name) for name in body.output]
    return onnx.GraphProto(node=body.node, input=inputs, output=outputs, value_info=body.value_info)
