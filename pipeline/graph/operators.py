"""What a node means: the schema or the local function behind it, and which of its inputs are constants."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

import onnx
from onnx import helper
from onnx.defs import OpSchema

from pipeline.graph.initializers import settable_inputs
from pipeline.onnx_io import walk

FunctionId = tuple[str, str, str]

LITERAL_TYPES = {
    f"value_{kind}{plural}": onnx.TensorProto.DataType.Value(name)
    for kind, name in (("float", "FLOAT"), ("int", "INT64"), ("string", "STRING"))
    for plural in ("", "s")
}
"""The element type that a Constant gives, by the attribute that holds its plain values."""


def function_id(function: onnx.FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


def functions_by_id(model: onnx.ModelProto) -> dict[FunctionId, onnx.FunctionProto]:
    return {function_id(function): function for function in model.functions}


def called_id(node: onnx.NodeProto) -> FunctionId:
    """The key of the local function that the node calls, if it calls one."""
    return node.domain, node.op_type, node.overload


def function_calls(model: onnx.ModelProto) -> Callable[[onnx.NodeProto], bool]:
    """A test for the nodes that call one of the model's functions."""
    functions = functions_by_id(model)
    return lambda node: bool(functions) and called_id(node) in functions


def called_functions(
    functions: Mapping[FunctionId, onnx.FunctionProto], nodes: Iterable[onnx.NodeProto]
) -> dict[FunctionId, onnx.FunctionProto]:
    """The functions that these nodes call, directly or through others."""
    called: dict[FunctionId, onnx.FunctionProto] = {}
    pending = list(nodes) if functions else []
    while pending:
        key = called_id(pending.pop())
        if key in functions and key not in called:
            called[key] = functions[key]
            pending += walk.nodes_in(functions[key])
    return called


def holding(model: onnx.ModelProto, test: Callable[[onnx.NodeProto], bool]) -> Callable[[onnx.NodeProto], bool]:
    """A test for the nodes that pass `test`, or hold one that does in a subgraph or a function."""
    functions = functions_by_id(model)
    verdicts: dict[FunctionId, bool] = {}

    def holds(node: onnx.NodeProto) -> bool:
        if functions and (key := called_id(node)) in functions:
            if key not in verdicts:
                verdicts[key] = False
                verdicts[key] = any(map(holds, functions[key].node))
            return verdicts[key]
        return test(node) or any(holds(inner) for subgraph in walk.subgraphs(node) for inner in subgraph.node)

    return holds


def versions(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The opset version by domain, with the standard one under both of its names."""
    return {entry.domain: entry.version for entry in owner.opset_import} | dict.fromkeys(
        walk.STANDARD_DOMAINS, walk.opset(owner)
    )


@cache
def schema(op_type: str, domain: str, version: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, walk.plain_domain(domain))
    except onnx.defs.SchemaError:
        return None


@cache
def attribute_defaults(known: OpSchema) -> dict[str, onnx.AttributeProto]:
    return {
        name: attribute.default_value for name, attribute in known.attributes.items() if attribute.default_value.type
    }


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """The terms of an Einsum's operands, and that of its result, spelled out where the equation leaves it implicit."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    return given.split(","), result


def constant_tensor(attribute: onnx.AttributeProto) -> onnx.TensorProto | None:
    """What a Constant with this attribute gives. None if that is sparse, or left to a function's caller."""
    if attribute.ref_attr_name:
        return None
    if attribute.name == "value":
        return attribute.t
    data_type = LITERAL_TYPES.get(attribute.name)
    if data_type is None:
        return None
    value = helper.get_attribute_value(attribute)
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    tensor = onnx.TensorProto(dims=dims, data_type=data_type)
    getattr(tensor, helper.tensor_dtype_to_field(data_type)).extend(values)
    return tensor


def constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """The tensor that a Constant node gives. None for any other node, and where `constant_tensor` gives None."""
    is_constant = node.op_type == "Constant" and walk.is_standard(node) and node.attribute and node.output
    return constant_tensor(node.attribute[0]) if is_constant else None


def constants(body: walk.Body, ir_version: int) -> dict[str, onnx.TensorProto | None]:
    """Every tensor that the body defines, with its value if that is fixed."""
    written: dict[str, onnx.TensorProto | None] = dict.fromkeys(name for node in body.node for name in node.output[:])
    return written | stored_tensors(body) | dict.fromkeys(sorted(settable_inputs(body, ir_version)))


def stored_tensors(body: walk.Body) -> dict[str, onnx.TensorProto]:
    """The body's dense initializers, overridable or not, and the values of its Constant nodes."""
    found = {tensor.name: tensor for tensor in body.initializer} if isinstance(body, onnx.GraphProto) else {}
    for node in body.node:
        if (tensor := constant_of(node)) is not None:
            found[node.output[0]] = tensor
    return found
