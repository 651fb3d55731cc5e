"""Widening half-precision models."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import Declined
from pipeline.graph import operators
from pipeline.graph.elements import HALVES
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import auxiliary_tensors
from pipeline.onnx_io.weights import read_array, write_array
from pipeline.util.progress import tracked
from pipeline.util.text import counted

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type"}
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.preview", "com.microsoft")
_TYPE, _NUMBER = "type", "number"


@step(changes="precision", weights=False, must_match=True, cleanup=False)
def to_fp32(model: onnx.ModelProto) -> Report:
    """Widen FLOAT16 and BFLOAT16 to FLOAT everywhere, inputs and outputs too.

    Weights, constants, declared types and attributes that name a type all change, in subgraphs and functions as well.
    Nothing else does: every weight keeps its exact value, and the graph stays node for node. The results move only
    because nothing rounds to half precision any more. It declines a model with a BitCast to or from a half type.
    """
    _refuse_bit_casts(model)
    report = Report()
    holders = [*walk.bodies(model), *_default_graphs(model)]
    naming = _type_attributes(model, holders, report)

    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    attributes = [attribute for body in holders for node in body.node for attribute in node.attribute] + defaults
    types = [value.type for body in holders for value in walk.declarations(body)]
    types += [declared for attribute in attributes for declared in (attribute.tp, *attribute.type_protos)]
    counts = {
        "tensor": sum(map(_widen_tensor, tracked(list(walk.tensors(model)), "to_fp32", tensor_refs.byte_size)))
        + sum(map(_widen_in_place, auxiliary_tensors(model, training=False))),
        "declared type": sum(map(_widen_type, types)),
        "type attribute": sum(map(_widen_attribute, naming)),
    }
    report.changed = [f"widened {counted(count, what)}" for what, count in counts.items() if count]
    return report


def _refuse_bit_casts(model: onnx.ModelProto) -> None:
    sixteen_bits = (*HALVES, TensorProto.INT16, TensorProto.UINT16)
    for node in walk.nodes(model):
        if node.op_type == "BitCast" and walk.is_standard(node) and any(a.i in sixteen_bits for a in node.attribute):
            raise Declined(f"{walk.label(node)} reinterprets 16 bits, and FLOAT has 32")


def _default_graphs(model: onnx.ModelProto) -> Iterator[walk.Body]:
    for function in model.functions:
        for attribute in function.attribute_proto:
            for graph in (attribute.g, *attribute.graphs):
                yield from walk.nested(graph)


def _type_attributes(model: onnx.ModelProto, holders: list[walk.Body], report: Report) -> list[onnx.AttributeProto]:
    """The attributes whose value names an element type, directly or by way of a function's parameter."""
    roles = _parameter_roles(model)
    found = []
    for node in (node for body in holders for node in body.node):
        for attribute in node.attribute:
            if _TYPE in _roles(node, attribute, roles):
                found.append((attribute, _roles(node, attribute, roles), walk.label(node)))
            elif (
                attribute.i in HALVES and attribute.name in _TYPE_ATTRIBUTES and operators.called_id(node) not in roles
            ):
                report.warnings.append(f'{walk.label(node)} is a vendor\'s operator, so its "{attribute.name}" stays')
    for key, function in operators.functions_by_id(model).items():
        for default in function.attribute_proto:
            if _TYPE in roles[key][default.name]:
                found.append((default, roles[key][default.name], f'function "{function.name}"'))
    for attribute, uses, owner in found:
        if _NUMBER in uses and attribute.i in HALVES:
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


def _widen_tensor(tensor: TensorProto) -> bool:
    if tensor.data_type not in HALVES:
        return False
    write_array(tensor, read_array(tensor).astype(np.float32))
    return True


def _widen_in_place(tensor: TensorProto) -> bool:
    if tensor.data_type not in HALVES:
        return False
    tensor_refs.embed(tensor, read_array(tensor).astype("<f4").tobytes())
    tensor.data_type = TensorProto.FLOAT
    return True


def _widen_type(declared: onnx.TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    if kind == "map_type":
        return _widen_type(declared.map_type.value_type)
    if kind in ("sequence_type", "optional_type"):
        return _widen_type(getattr(declared, kind).elem_type)
    if kind in ("tensor_type", "sparse_tensor_type") and getattr(declared, kind).elem_type in HALVES:
        getattr(declared, kind).elem_type = TensorProto.FLOAT
        return True
    return False


def _widen_attribute(attribute: onnx.AttributeProto) -> bool:
    if attribute.i in HALVES:
        attribute.i = TensorProto.FLOAT
    elif attribute.s == b"FLOAT16":  # before opset 6, Cast spells its type out
        attribute.s = b"FLOAT"
    else:
        return False
    return True
