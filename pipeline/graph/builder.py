"""Writing new nodes into a model's main graph, under names that collide with nothing."""

from typing import Any

import numpy as np
import onnx

from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, write_array

Operand = str | Array | np.generic
"""A tensor's name, or the values of a constant."""

_OPSET_WHERE_NONE_IS_IMPORTED = 13


class Builder:
    """Collects nodes and constants. The model stays as it is until `append` or `prepend`."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.opset = walk.opset(model) or _OPSET_WHERE_NONE_IS_IMPORTED
        self.names = FreshNames(model.graph)
        self._model = model
        self._prefix = prefix
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], onnx.TensorProto] = {}

    def add(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.add_with_outputs(1, op_type, *operands, **attributes)[0]

    def add_with_outputs(
        self, outputs: int | list[str], op_type: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        """Add a node that writes these tensors, or this many new ones, and return their names."""
        name = self.names.take(f"{self._prefix}/{op_type}")
        if isinstance(outputs, int):
            outputs = [self.names.take(f"{name}_output_{index}") for index in range(outputs)]
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self._nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def append(self) -> None:
        """Put the new nodes after the graph's own."""
        self._store_constants()
        self._model.graph.node.extend(self._nodes)

    def prepend(self) -> None:
        """Put the new nodes before the graph's own."""
        self._store_constants()
        for position, node in enumerate(self._nodes):
            self._model.graph.node.insert(position, node)

    def _store_constants(self) -> None:
        model, graph = self._model, self._model.graph
        if not walk.opset(model):
            model.opset_import.add(domain="", version=self.opset)
        graph.initializer.extend(self._constants.values())
        if model.ir_version < OVERRIDABLE_FROM_IR:  # which wants every initializer among the inputs
            describe = onnx.helper.make_tensor_value_info
            graph.input.extend(describe(t.name, t.data_type, t.dims[:]) for t in self._constants.values())

    def _constant(self, values: Array | np.generic) -> str:
        array = np.asarray(values)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = onnx.TensorProto(name=self.names.take(f"{self._prefix}/constant"))
            write_array(self._constants[key], array)
        return self._constants[key].name
