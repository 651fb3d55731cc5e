"""The types of one node's results, for constant propagation.

A size found here can become a constant, so it must be certain. `inference.infer_types` only writes declarations, and
may therefore rely on symbolic names and on what the model declares.
"""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.graph import declared, inference, operators, shape_arithmetic
from pipeline.graph.folding.opset import Opset
from pipeline.graph.folding.values import INTEGERS, NodeState, Value
from pipeline.onnx_io import tensor_refs, walk

_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_POOLS_CORRECTED_IN = 22


def infer(opset: Opset, state: NodeState) -> dict[str, onnx.TypeProto]:
    """The types of the node's outputs, where they can be inferred. Raises if the inputs cannot be right."""
    node, schema = state.node, opset.schema(state.node)
    types = {value.name: value.type for value in state.read}
    if not all(found.WhichOneof("value") for found in types.values()):
        return {}
    if any(attribute.ref_attr_name for attribute in node.attribute):
        return {}
    data = {
        value.name: value.tensor
        for value in state.read
        if value.tensor is not None and may_give_size(node, value) and _is_in_memory(value)
    }
    if schema and schema.has_type_and_shape_inference_function:
        if node.op_type in _POOLS and walk.int_attribute(node, "ceil_mode"):
            # Earlier schemas count a last window that starts in the padding, and runtimes do not.
            schema = operators.schema(node.op_type, "", max(opset.version, _POOLS_CORRECTED_IN)) or schema
        found = inference.infer_node(schema, node, types, data, opset.imports)
    elif schema or operators.called_id(node) in opset.functions:
        found = _infer_through_body(opset, node, types, data)
    else:
        return {}
    if walk.is_standard(node) and node.output[0] in found:
        _correct(state, found[node.output[0]])
    return found


def _infer_through_body(
    opset: Opset, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], data: dict[str, TensorProto]
) -> dict[str, onnx.TypeProto]:
    model = opset.empty_model([node])
    for body in walk.bodies(model):
        for value in walk.declarations(body):
            declared.forget_shape(value.type)
    model.graph.node.append(node)
    model.graph.input.extend(onnx.ValueInfoProto(name=name, type=found) for name, found in types.items())
    for name, tensor in data.items():
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = name
    return inference.infer_body(model)


def may_give_size(node: onnx.NodeProto, value: Value) -> bool:
    """Whether the shape of the node's result may depend on this input's values."""
    return value.element in INTEGERS or node.op_type in _SIZED_BY_FLOATS


def _is_in_memory(value: Value) -> bool:
    return value.tensor is not None and not value.spilled and not tensor_refs.is_lazy(value.tensor)


def _correct(state: NodeState, result: onnx.TypeProto) -> None:
    """Add the sizes that a partly known target shape fixes, and drop those that depend on how a runtime rounds."""
    kind = state.node.op_type
    if kind in ("Resize", "Upsample"):
        _forget_rounded_sizes(state, result)
    elif kind in ("Reshape", "Expand", "ConstantOfShape"):
        target = state.read[-1].sizes if len(state.read) == (1 if kind == "ConstantOfShape" else 2) else None
        if target is None or target.ndim != 1 or not shape_arithmetic.is_partial(target):
            return
        if kind != "Expand" and not declared.has_rank(result):
            declared.set_shape(result, [None] * len(target))
        sizes = shape_arithmetic.target_sizes(kind, target)
        for axis, size in zip(reversed(declared.axes(result)), reversed(sizes), strict=False):
            if isinstance(size, int):
                axis.dim_value = size


def _forget_rounded_sizes(state: NodeState, result: onnx.TypeProto) -> None:
    """10 * 0.7 is 7 in single precision and just under it in double, so the size depends on who computes it."""
    scales = [scale for attribute in state.node.attribute if attribute.name == "scales" for scale in attribute.floats]
    for value in state.read[1:][-1:]:
        if value.element == TensorProto.FLOAT and value.tensor is not None and _is_in_memory(value):
            scales = numpy_helper.to_array(value.tensor).ravel().tolist()
    sizes = [axis.dim_value for axis in declared.axes(state.read[0].type)]
    cropped = any(attribute.s == b"tf_crop_and_resize" for attribute in state.node.attribute)
    if any(cropped or int(size * scale) != int(np.float32(size * scale)) for size in sizes for scale in scales):
        declared.forget_sizes(result)
