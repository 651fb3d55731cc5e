"""Applying a `Plan` to the model: new types, narrowed weights, and a Cast wherever FP16 meets FP32."""

from collections import ChainMap

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.graph import operators
from pipeline.graph.builder import Builder
from pipeline.graph.fields import replace_all
from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.names import FreshNames
from pipeline.graph.op_groups import MEASURING
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import read_array, write_array
from pipeline.steps.to_fp16.plan import Plan
from pipeline.util.progress import tracked


class Rewrite:
    def __init__(self, plan: Plan, root: Scope, *, half_outputs: bool) -> None:
        """Rewrite the main graph or a function. `half_outputs` narrows the main graph's outputs."""
        self.casts = 0
        self._plan, self._half = plan, plan.half
        self._fresh = FreshNames(walk.graph_view(root.proto))
        self._stored_as: dict[Tensor, str] = {}
        self._scope(root, ChainMap(), half_outputs)

    def _scope(self, scope: Scope, outer: ChainMap[Tensor, str], half_outputs: bool) -> None:
        """`outer` has the Casts that enclosing graphs already hold: for a tensor, the name of its other-typed copy."""
        proto, copies = scope.proto, outer.new_child()
        weights = [
            tensor.initializer
            for tensor in scope.initializers
            if tensor in self._half and tensor.initializer is not None
        ]
        for weight in tracked(weights, "to_fp16", tensor_refs.byte_size):
            _narrow(weight)
        cast_outputs = _outputs_to_cast(self._plan, scope, half_outputs)
        builder = Builder(self._fresh)
        for node in scope.nodes:
            self._read(node, copies, builder)
            for inner in node.subgraphs:
                self._scope(inner, copies, half_outputs=False)
            if self._plan.narrowing[node].outputs:
                _retype(node)
            builder.nodes.append(node.proto)
            for at, result in enumerate(node.outputs):
                if result in cast_outputs:  # the output keeps the name, so the node's own result needs another
                    node.proto.output[at] = self._stored_as[result] = self._copy_name(result, result in self._half)
                    copies[result] = result.name
                    self._cast(builder, result, result.name)
        if len(builder.nodes) > len(scope.nodes):
            replace_all(proto.node, builder.nodes)

        own = [
            *scope.inputs,
            *scope.initializers,
            *(tensor for node in scope.nodes for tensor in node.outputs if tensor),
        ]
        half = {tensor.name for tensor in own if (tensor in self._half) != (tensor in cast_outputs)}
        read = {tensor for node in scope.nodes for tensor in node.inputs if tensor and tensor in self._half}
        half |= {tensor.name for tensor in read.difference(own) if tensor not in self._stored_as}
        for value in walk.declarations(proto):
            if value.name in half and value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16

    def _read(self, node: Node, copies: ChainMap[Tensor, str], builder: Builder) -> None:
        takes_any = node.standard_op == "Cast" or node.standard_op in MEASURING
        for at, tensor in enumerate(node.inputs):
            if not tensor:
                continue
            if takes_any or (tensor in self._half) == (at in self._plan.narrowing[node].inputs):
                if tensor in self._stored_as:
                    node.proto.input[at] = self._stored_as[tensor]
                continue
            if tensor not in copies:
                copies[tensor] = self._copy_name(tensor, tensor not in self._half)
                self._cast(builder, tensor, copies[tensor])
            node.proto.input[at] = copies[tensor]

    def _copy_name(self, tensor: Tensor, half: bool) -> str:
        return self._fresh.take(f"{tensor.name}_fp{16 if half else 32}")

    def _cast(self, builder: Builder, tensor: Tensor, name: str) -> None:
        self.casts += 1
        source = self._stored_as.get(tensor, tensor.name)
        to = TensorProto.FLOAT if tensor in self._half else TensorProto.FLOAT16
        builder.add("Cast", source, output=name, name=f"{name}_cast", to=to)


def _outputs_to_cast(plan: Plan, scope: Scope, half_outputs: bool) -> set[Tensor]:
    """The outputs that are computed in one type and must be given in the other. A function needs no Cast."""
    if isinstance(scope.proto, onnx.FunctionProto):
        return set()
    computed = {tensor for node in scope.nodes for tensor in node.outputs}
    return {
        tensor
        for tensor in scope.outputs
        if tensor in computed and (tensor in plan.half) != (half_outputs and plan.can_be_half(tensor))
    }


def _retype(node: Node) -> None:
    attributes = node.proto.attribute
    if node.standard_op == "Cast":
        next(attribute for attribute in attributes if attribute.name == "to").i = TensorProto.FLOAT16
    elif node.standard_op in ("Constant", "ConstantOfShape"):
        if not attributes:
            attributes.append(helper.make_attribute("value", helper.make_tensor("", TensorProto.FLOAT, [1], [0])))
        elif attributes[0].name != "value":
            attributes[0].CopyFrom(helper.make_attribute("value", operators.constant_tensor(attributes[0])))
        _narrow(attributes[0].t)


def _narrow(tensor: TensorProto) -> None:
    write_array(tensor, read_array(tensor).astype(np.float16))
