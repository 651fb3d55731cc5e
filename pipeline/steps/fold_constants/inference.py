"""The types of one node's results. A size found here can become a constant, so only what is certain is told."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from pipeline.graph import declared, inference, operators, shape_arithmetic
from pipeline.onnx_io import tensor_refs, walk
from pipeline.steps.fold_constants.catalog import Catalog
from pipeline.steps.fold_constants.values import INTEGERS, Value, Visit

_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_POOLS_CORRECTED_IN = 22


def infer(catalog: Catalog, visit: Visit) -> dict[str, onnx.TypeProto]:
    """The types of the node's outputs, where they can be told. Raises if the inputs cannot be right."""
    node, schema = visit.node, catalog.schema(visit.node)
    types = {value.name: value.type for value in visit.read}
    if not all(found.WhichOneof("value") for found in types.values()):
        return {}
    if any(attribute.ref_attr_name for attribute in node.attribute):
        return {}
    data = {
        value.name: value.tensor
        for value in visit.read
        if value.tensor is not None and may_give_size(node, value) and _is_at_hand(value)
    }
    if schema and schema.has_type_and_shape_inference_function:
        if node.op_type in _POOLS and walk.int_attribute(node, "ceil_mode"):
            # Earlier schemas count a last window that starts in the padding, and runtimes do not.
            schema = operators.schema(node.op_type, "", max(catalog.opset, _POOLS_CORRECTED_IN)) or schema
        found = inference.infer_node(schema, node, types, data, catalog.imports)
    elif schema or operators.called_id(node) in catalog.functions:
        found = _infer_through_body(catalog, node, types, data)
    else:
        return {}
    if walk.is_standard(node) and node.output[0] in found:
        _correct(visit, found[node.output[0]])
    return found


def _infer_through_body(
    catalog: Catalog, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], data: dict[str, TensorProto]
) -> dict[str, onnx.TypeProto]:
    model = catalog.empty_model([node])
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


def _is_at_hand(value: Value) -> bool:
    return value.tensor is not None and not value.parked and not tensor_refs.is_lazy(value.tensor)


def _correct(visit: Visit, result: onnx.TypeProto) -> None:
    """Add what a partly known target shape tells, and take back what onnxruntime would round otherwise."""
    kind = visit.node.op_type
    if kind in ("Resize", "Upsample"):
        _doubt_rounded_sizes(visit, result)
    elif kind in ("Reshape", "Expand", "ConstantOfShape"):
        target = visit.read[-1].sizes if len(visit.read) == (1 if kind == "ConstantOfShape" else 2) else None
        if target is None or target.ndim != 1 or not shape_arithmetic.is_partial(target):
            return
        if kind != "Expand" and not declared.has_rank(result):
            declared.set_shape(result, [None] * len(target))
        sizes = shape_arithmetic.target_sizes(kind, target)
        for axis, size in zip(reversed(declared.axes(result)), reversed(sizes), strict=False):
            if isinstance(size, int):
                axis.dim_value = size


def _doubt_rounded_sizes(visit: Visit, result: onnx.TypeProto) -> None:
    """10 * 0.7 is 7 in single precision and just under it in double, so the size depends on who computes it."""
    scales = [scale for attribute in visit.node.attribute if attribute.name == "scales" for scale in attribute.floats]
    for value in visit.read[1:][-1:]:
        if value.element == TensorProto.FLOAT and value.tensor is not None and _is_at_hand(value):
            scales = numpy_helper.to_array(value.tensor).ravel().tolist()
    sizes = [axis.dim_value for axis in declared.axes(visit.read[0].type)]
    cropped = any(attribute.s == b"tf_crop_and_resize" for attribute in visit.node.attribute)
    if any(cropped or int(size * scale) != int(np.float32(size * scale)) for size in sizes for scale in scales):
        declared.forget_sizes(result)
