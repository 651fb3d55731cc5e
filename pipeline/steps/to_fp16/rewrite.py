"""Carrying the choice out: new types, narrowed weights, and a Cast wherever FP16 meets FP32."""

from collections import ChainMap

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.graph import operators
from pipeline.graph.fields import replace_all
from pipeline.graph.names import FreshNames
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import read_array, write_array
from pipeline.steps.to_fp16.wiring import Body, Op, Tensor
from pipeline.util.progress import tracked


class Rewrite:
    def __init__(self, root: Body, *, half_outputs: bool) -> None:
        """Rewrite the main graph or a function. `half_outputs` narrows the main graph's outputs."""
        self.casts = 0
        self._fresh = FreshNames(walk.graph_view(root.proto))
        self._stored_as: dict[Tensor, str] = {}
        self._body(root, ChainMap(), half_outputs)

    def _body(self, body: Body, outer: ChainMap[Tensor, str], half_outputs: bool) -> None:
        """`outer` names, for each tensor that has one already, its copy in the other type."""
        proto, copies = body.proto, outer.new_child()
        weights = [tensor.weight for tensor in body.weights if tensor.half and tensor.weight is not None]
        for weight in tracked(weights, "to_fp16", tensor_refs.byte_size):
            _narrow(weight)
        leaving = _leaving_in_other_type(body, half_outputs)
        nodes: list[onnx.NodeProto] = []
        for op in body.ops:
            self._read(op, copies, nodes)
            for inner in op.bodies:
                self._body(inner, copies, half_outputs=False)
            if op.narrowing and op.narrowing.outputs:
                _retype(op)
            nodes.append(op.node)
            for at, result in enumerate(op.outputs):
                if result in leaving and result:  # the output keeps the name, so the node's own result needs another
                    op.node.output[at] = self._stored_as[result] = self._copy_name(result, result.half)
                    copies[result] = result.name
                    nodes.append(self._cast(result, result.name))
        if len(nodes) > len(body.ops):
            replace_all(proto.node, nodes)

        own = [*body.inputs, *body.weights, *(tensor for op in body.ops for tensor in op.outputs if tensor)]
        half = {tensor.name for tensor in own if tensor.half != (tensor in leaving)}
        read = {tensor for op in body.ops for tensor in op.inputs if tensor and tensor.half}
        half |= {tensor.name for tensor in read.difference(own) if tensor not in self._stored_as}
        for value in walk.declarations(proto):
            if value.name in half and value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16

    def _read(self, op: Op, copies: ChainMap[Tensor, str], nodes: list[onnx.NodeProto]) -> None:
        assert op.narrowing
        takes_any = op.kind == "Cast" or op.kind in MEASURING
        for at, tensor in enumerate(op.inputs):
            if tensor is None:
                continue
            if takes_any or tensor.half == (at in op.narrowing.inputs):
                if tensor in self._stored_as:
                    op.node.input[at] = self._stored_as[tensor]
                continue
            if tensor not in copies:
                copies[tensor] = self._copy_name(tensor, not tensor.half)
                nodes.append(self._cast(tensor, copies[tensor]))
            op.node.input[at] = copies[tensor]

    def _copy_name(self, tensor: Tensor, half: bool) -> str:
        return self._fresh.take(f"{tensor.name}_fp{16 if half else 32}")

    def _cast(self, tensor: Tensor, name: str) -> onnx.NodeProto:
        self.casts += 1
        source = self._stored_as.get(tensor, tensor.name)
        to = TensorProto.FLOAT if tensor.half else TensorProto.FLOAT16
        return helper.make_node("Cast", [source], [name], self._fresh.take(f"{name}_cast"), to=to)


def _leaving_in_other_type(body: Body, half_outputs: bool) -> set[Tensor]:
    """The outputs that are computed in one type and must be given in the other. A function gives what it has."""
    if isinstance(body.proto, onnx.FunctionProto):
        return set()
    computed = {tensor for op in body.ops for tensor in op.outputs}
    return {
        tensor
        for tensor in body.outputs
        if tensor in computed and tensor.half != (half_outputs and tensor.declared == TensorProto.FLOAT and tensor.fits)
    }


def _retype(op: Op) -> None:
    attributes = op.node.attribute
    if op.kind == "Cast":
        next(attribute for attribute in attributes if attribute.name == "to").i = TensorProto.FLOAT16
    elif op.kind in ("Constant", "ConstantOfShape"):
        if not attributes:
            attributes.append(helper.make_attribute("value", helper.make_tensor("", TensorProto.FLOAT, [1], [0])))
        elif attributes[0].name != "value":
            attributes[0].CopyFrom(helper.make_attribute("value", operators.constant_tensor(attributes[0])))
        _narrow(attributes[0].t)


def _narrow(tensor: TensorProto) -> None:
    write_array(tensor, read_array(tensor).astype(np.float16))
