"""The operators of one graph or function: which may be folded, and what types they give."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.graph import declared, operators, shape_arithmetic, tensor_refs, walk
from pipeline.graph.foldable import NEVER_FOLDED
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.steps.fold_constants.values import INTEGERS, Value, Visit

_NEVER = NEVER_FOLDED | {"DequantizePacked", "Loop"}  # a Loop may never end
_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")
_POOLS = ("MaxPool", "AveragePool", "LpPool")
_POOLS_CORRECTED_IN = 22


class Catalog:
    def __init__(
        self, model: onnx.ModelProto, root: walk.Body, functions: dict[operators.FunctionId, onnx.FunctionProto]
    ) -> None:
        owner = root if isinstance(root, onnx.FunctionProto) else model
        self._versions = operators.versions(owner)
        self._imports = [helper.make_opsetid(*entry) for entry in self._versions.items() if entry[0] != "ai.onnx"]
        self._functions = functions
        self._ir_version = model.ir_version
        self.opset = walk.opset(owner)

    def schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        return operators.schema(node.op_type, node.domain, self._versions.get(node.domain, 0))

    def is_foldable(self, node: onnx.NodeProto) -> bool:
        """Whether the node always gives the same results for the same inputs, and is better off as those."""
        if any(attribute.ref_attr_name or attribute.HasField("g") for attribute in node.attribute):
            return False
        inner = [n for function in self._called([node]) for n in walk.nodes_in(function)]
        return all(map(self._is_plain, [node, *inner]))

    def _is_plain(self, node: onnx.NodeProto) -> bool:
        if not walk.is_standard(node):
            return node.domain == "ai.onnx.ml" or operators.called_id(node) in self._functions
        may_train = node.op_type == "Dropout" and (any(node.input[2:]) or self.opset < 7)
        return node.op_type not in _NEVER and not may_train

    def _called(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.FunctionProto]:
        seen = set()
        pending = list(nodes) if self._functions else []
        while pending:
            key = operators.called_id(pending.pop())
            if key in self._functions and key not in seen:
                seen.add(key)
                yield self._functions[key]
                pending += list(walk.nodes_in(self._functions[key]))

    def empty_model(self, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        """A model with the opsets and the functions that `nodes` need."""
        model = onnx.ModelProto(ir_version=max(self._ir_version, OVERRIDABLE_FROM_IR), functions=self._called(nodes))
        imports = [entry for function in model.functions for entry in function.opset_import] + self._imports
        domains = {"", *(node.domain for node in (*nodes, *walk.nodes(model)))}
        model.opset_import.extend({entry.domain: entry for entry in imports if entry.domain in domains}.values())
        model.graph.name = "constants"
        return model

    def infer(self, visit: Visit) -> dict[str, onnx.TypeProto]:
        """The types of the node's outputs, where they can be told. Raises if the inputs cannot be right."""
        node, schema = visit.node, self.schema(visit.node)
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
                schema = operators.schema(node.op_type, "", max(self.opset, _POOLS_CORRECTED_IN)) or schema
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=self._imports)
        elif schema or operators.called_id(node) in self._functions:
            found = self._infer_through_body(node, types, data)
        else:
            return {}
        if walk.is_standard(node) and node.output[0] in found:
            _correct(visit, found[node.output[0]])
        return found

    def _infer_through_body(
        self, node: onnx.NodeProto, types: dict[str, onnx.TypeProto], data: dict[str, TensorProto]
    ) -> dict[str, onnx.TypeProto]:
        model = self.empty_model([node])
        for body in walk.bodies(model):
            forget_declared_shapes(body)
        model.graph.node.append(node)
        model.graph.input.extend(onnx.ValueInfoProto(name=name, type=found) for name, found in types.items())
        for name, tensor in data.items():
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = name
        return {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}


def may_give_size(node: onnx.NodeProto, value: Value) -> bool:
    """Whether the shape of the node's result may depend on this input's values."""
    return value.element in INTEGERS or node.op_type in _SIZED_BY_FLOATS


def without_shape(given: onnx.TypeProto) -> onnx.TypeProto:
    bare = deepcopy(given)
    if (inner := declared.innermost(bare)).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return bare


def forget_declared_shapes(body: walk.Body) -> None:
    for value in walk.declarations(body):
        value.type.CopyFrom(without_shape(value.type))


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
        for axis, size in zip(reversed(declared.axes(result)), reversed(target.tolist()), strict=False):
            if size is not None and size > (kind == "Expand"):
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
