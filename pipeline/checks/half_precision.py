"""Making onnxruntime's CPU compute FP16 and BF16 as a GPU does.

Left to itself it keeps FP32 between nodes, so nothing overflows, and it has few kernels for BF16. So the check runs a
copy in which every such tensor is FP32, and is rounded to its own type right after the node that writes it.
"""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.checks.instrument import Types, rewrite_graphs
from pipeline.graph import declared, operators
from pipeline.graph.builder import Builder
from pipeline.graph.elements import HALVES, element_types, numpy_type
from pipeline.graph.op_groups import REORDERING
from pipeline.onnx_io import walk

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision", "precision")
_COPYING = REORDERING | {"Expand", "Slice", "Split", "Concat"}
_HALF_DTYPES = [numpy_type(each) for each in HALVES]


def has_halves(model: onnx.ModelProto) -> bool:
    attributes = (attribute for node in walk.nodes(model) for attribute in node.attribute)
    types = element_types(model) | {each.i for each in attributes if each.name in _TYPE_ATTRIBUTES}
    types |= {declared.innermost(value.type).tensor_type.elem_type for value in model.graph.input}
    return not types.isdisjoint(HALVES)


def emulate_halves(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, np.dtype[Any]]]:
    """The copy to run, and the true type of each tensor of the main graph that it holds as FP32."""
    is_call = operators.function_calls(model)
    true_types: dict[str, np.dtype[Any]] = {}

    def rewrite(graph: onnx.GraphProto, types: Types, builder: Builder) -> None:
        held = {each.name: declared.innermost(each.type).tensor_type.elem_type for each in walk.declarations(graph)}
        true_types.clear()  # the main graph comes last
        true_types.update({name: numpy_type(each) for name, each in (*types.items(), *held.items()) if each in HALVES})
        _widen_declarations(graph, builder)
        for node in graph.node:
            if node.op_type in ("Constant", "BitCast") or is_call(node):
                _keep_narrow(node, types, builder)
            else:
                _round_results(node, types, builder)

    return rewrite_graphs(model, rewrite), true_types


def widened(value: Any) -> Any:
    """A value of any ONNX type, with FP32 in place of FP16 and BF16."""
    if isinstance(value, list):
        return list(map(widened, value))
    return value.astype(np.float32) if isinstance(value, np.ndarray) and value.dtype in _HALF_DTYPES else value


def narrowed(value: Any, dtype: np.dtype[Any] | None) -> Any:
    if isinstance(value, list):
        return [narrowed(item, dtype) for item in value]
    with np.errstate(all="ignore"):
        return value.astype(dtype) if dtype is not None and isinstance(value, np.ndarray) else value


def _widen_declarations(graph: onnx.GraphProto, builder: Builder) -> None:
    """Weights stay on disk as they are, and are widened by a Cast."""
    inputs = {value.name: value for value in graph.input}
    stored = set()
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        if tensor.data_type in HALVES:
            name, tensor.name = tensor.name, builder.names.take("check")
            builder.add("Cast", tensor.name, output=name, to=TensorProto.FLOAT)
            stored.add(tensor.name)
            if name in inputs:
                inputs[name].name = tensor.name
    for value in (*graph.input, *graph.output):
        if value.name not in stored:
            _widen_type(value.type)


def _widen_type(given: onnx.TypeProto) -> None:
    inner = declared.innermost(given)
    if inner.tensor_type.elem_type in HALVES:
        inner.tensor_type.elem_type = TensorProto.FLOAT


def _keep_narrow(node: onnx.NodeProto, types: Types, builder: Builder) -> None:
    """Let a node that must see the true types have them, between Casts."""
    node.input[:] = [
        builder.add("Cast", name, to=types[name]) if types.get(name) in HALVES else name for name in node.input
    ]
    for name, written in _redirect_halves(node, types, builder).items():
        builder.add("Cast", written, output=name, to=TensorProto.FLOAT)


def _round_results(node: onnx.NodeProto, types: Types, builder: Builder) -> None:
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALVES:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("tp"):
            _widen_type(attribute.tp)
        elif node.op_type == "ConstantOfShape" and attribute.t.data_type in HALVES:
            attribute.t.CopyFrom(numpy_helper.from_array(widened(numpy_helper.to_array(attribute.t))))
    if node.op_type in _COPYING:
        builder.nodes.append(node)
        return
    for name, written in _redirect_halves(node, types, builder).items():
        builder.add("Cast", builder.add("Cast", written, to=types[name]), output=name, to=TensorProto.FLOAT)


def _redirect_halves(node: onnx.NodeProto, types: Types, builder: Builder) -> dict[str, str]:
    """Add the node, with new names for its FP16 and BF16 outputs. Returns the new name by the old."""
    moved = {name: builder.names.take("check") for name in node.output if types.get(name) in HALVES}
    node.output[:] = [moved.get(name, name) for name in node.output]
    builder.nodes.append(node)
    return moved
