"""Bringing half-precision and double-precision models to FP32."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import Declined
from pipeline.graph import operators
from pipeline.graph.declared import innermost
from pipeline.graph.elements import HALVES
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import auxiliary_tensors
from pipeline.onnx_io.weights import Array, read_array, write_array
from pipeline.util.progress import tracked
from pipeline.util.text import counted, quoted

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type"}
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.preview", "com.microsoft")
_TYPE, _NUMBER = "type", "number"


@step(changes="precision", weights=False, must_match=True, cleanup=False)
def to_fp32(model: onnx.ModelProto, *, doubles: bool = False) -> Report:
    """Widen FLOAT16 and BFLOAT16 to FLOAT everywhere, inputs and outputs too.

    Weights, constants, declared types and attributes that name a type all change, in subgraphs and functions as well.
    Nothing else does: every weight keeps its exact value, and the graph stays node for node. The results move only
    because nothing rounds to half precision any more. It declines a model with a BitCast to or from a half type.

    `doubles` also narrows DOUBLE, which rounds its weights. One beyond FLOAT's range becomes the largest FLOAT.
    """
    report = Report()
    _convert(model, HALVES, "widened", report)
    if doubles:
        _convert(model, (TensorProto.DOUBLE,), "narrowed", report)
    return report


def _convert(model: onnx.ModelProto, old: Collection[int], verb: str, report: Report) -> None:
    """Put FLOAT in place of the `old` types, which have one width."""
    _refuse_bit_casts(model, old)
    bodies = [*walk.bodies(model), *_default_graphs(model)]
    naming = _type_attributes(model, bodies, old, report)

    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    attributes = [attribute for body in bodies for node in body.node for attribute in node.attribute] + defaults
    types = [value.type for body in bodies for value in walk.declarations(body)]
    types += [declared for attribute in attributes for declared in (attribute.tp, *attribute.type_protos)]
    tensors = [tensor for tensor in walk.tensors(model) if tensor.data_type in old]
    auxiliary = [tensor for tensor in auxiliary_tensors(model, training=False) if tensor.data_type in old]
    for tensor in tracked(tensors, "to_fp32", tensor_refs.byte_size):
        write_array(tensor, _as_float(tensor, report))
    for tensor in auxiliary:
        tensor_refs.embed(tensor, _as_float(tensor, report).astype("<f4").tobytes())
        tensor.data_type = TensorProto.FLOAT
    counts = {
        "tensor": len(tensors) + len(auxiliary),
        "declared type": sum(_convert_type(declared, old) for declared in types),
        "type attribute": sum(_convert_attribute(attribute, old) for attribute in naming),
    }
    report.changed += [f"{verb} {counted(count, what)}" for what, count in counts.items() if count]


def _refuse_bit_casts(model: onnx.ModelProto, old: Collection[int]) -> None:
    bits, integers = 16, (TensorProto.INT16, TensorProto.UINT16)
    if TensorProto.DOUBLE in old:
        bits, integers = 64, (TensorProto.INT64, TensorProto.UINT64)
    for node in walk.nodes(model):
        if (
            node.op_type == "BitCast"
            and walk.is_standard(node)
            and any(a.i in (*old, *integers) for a in node.attribute)
        ):
            raise Declined(f"{walk.label(node)} reinterprets {bits} bits, and FLOAT has 32")


def _default_graphs(model: onnx.ModelProto) -> Iterator[walk.Body]:
    for function in model.functions:
        for attribute in function.attribute_proto:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk.nested(graph)


def _type_attributes(
    model: onnx.ModelProto, bodies: list[walk.Body], old: Collection[int], report: Report
) -> list[onnx.AttributeProto]:
    """The attributes whose value names an element type, directly or by way of a function's parameter."""
    roles = _parameter_roles(model)
    found = []
    for node in (node for body in bodies for node in body.node):
        for attribute in node.attribute:
            if _TYPE in _roles(node, attribute, roles):
                found.append((attribute, _roles(node, attribute, roles), walk.label(node)))
            elif attribute.i in old and attribute.name in _TYPE_ATTRIBUTES and operators.called_id(node) not in roles:
                report.warnings.append(f'{walk.label(node)} is a vendor\'s operator, so its "{attribute.name}" stays')
    for key, function in operators.functions_by_id(model).items():
        for default in function.attribute_proto:
            if _TYPE in roles[key][default.name]:
                found.append((default, roles[key][default.name], f'function "{function.name}"'))
    for attribute, uses, owner in found:
        if _NUMBER in uses and attribute.i in old:
            raise Declined(f'"{attribute.name}" of {owner} serves both as a type and as a number')
    return [attribute for attribute, _, _ in found]


_Roles = dict[operators.FunctionId, dict[str, set[str]]]


def _parameter_roles(model: onnx.ModelProto) -> _Roles:
    functions = operators.functions_by_id(model)
    roles: _Roles = {}

    def visit(key: operators.FunctionId) -> None:
        if key in functions and key not in roles:
            roles[key] = defaultdict(set)
            for node in walk.nodes_in(functions[key]):
                visit(operators.called_id(node))
                for attribute in node.attribute:
                    if attribute.ref_attr_name:
                        roles[key][attribute.ref_attr_name] |= _roles(node, attribute, roles)

    for key in functions:
        visit(key)
    return roles


def _roles(node: onnx.NodeProto, attribute: onnx.AttributeProto, roles: _Roles) -> set[str]:
    if roles and (key := operators.called_id(node)) in roles:
        return roles[key][attribute.name]
    return {_TYPE if attribute.name in _TYPE_ATTRIBUTES and node.domain in _KNOWN_DOMAINS else _NUMBER}


def _as_float(tensor: TensorProto, report: Report) -> Array:
    values, largest = read_array(tensor), np.finfo(np.float32).max
    beyond = tensor.data_type == TensorProto.DOUBLE and np.isfinite(values) & (np.abs(values) > largest)
    if np.any(beyond):
        report.warnings.append(f"{quoted([tensor.name]) if tensor.name else 'a constant'} was clamped to FLOAT's range")
        values = np.where(beyond, np.copysign(largest, values), values)
    return values.astype(np.float32)


def _convert_type(declared: onnx.TypeProto, old: Collection[int]) -> bool:
    declared = innermost(declared)
    kind = declared.WhichOneof("value")
    if kind == "map_type":
        return _convert_type(declared.map_type.value_type, old)
    if kind in ("tensor_type", "sparse_tensor_type") and getattr(declared, kind).elem_type in old:
        getattr(declared, kind).elem_type = TensorProto.FLOAT
        return True
    return False


def _convert_attribute(attribute: onnx.AttributeProto, old: Collection[int]) -> bool:
    if attribute.i in old:
        attribute.i = TensorProto.FLOAT
    elif attribute.s in [TensorProto.DataType.Name(each).encode() for each in old]:  # a Cast before opset 6
        attribute.s = b"FLOAT"
    else:
        return False
    return True
