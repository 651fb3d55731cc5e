"""A model's inputs, outputs and operators, as plain data."""

from collections import Counter
from typing import Any

import onnx

from pipeline.graph.elements import element_name
from pipeline.onnx_io import walk

Dimension = int | str | None
"""A size, a symbolic name, or an unnamed dynamic axis."""


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must supply: those without an initializer."""
    weights = set(walk.weight_names(graph))
    return [value for value in graph.input if value.name not in weights]


def shape_of(value: onnx.ValueInfoProto) -> list[Dimension] | None:
    """The declared shape, or None if the rank is unknown or the value is no tensor."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
        for axis in tensor.shape.dim
    ]


def type_name(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return element_name(declared.tensor_type.elem_type)
        case "sparse_tensor_type":
            return f"sparse({element_name(declared.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"sequence({type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(declared.map_type.key_type)}, {type_name(declared.map_type.value_type)})"
    return "undefined"


def describe_value(value: onnx.ValueInfoProto) -> dict[str, Any]:
    return {"name": value.name, "type": type_name(value.type), "shape": shape_of(value)}


def count_operators(model: onnx.ModelProto) -> dict[str, int]:
    return dict(sorted(Counter(map(walk.operator_name, walk.nodes(model))).items()))


def describe(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "inputs": [describe_value(value) for value in fed_inputs(model.graph)],
        "outputs": [describe_value(value) for value in model.graph.output],
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        "operators": count_operators(model),
    }
