"""The operators that the main graph or one function imports: their schemas, and which may be folded."""

from collections.abc import Sequence

import onnx
from onnx import helper

from pipeline.graph import operators
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.op_groups import QDQ, RANDOM
from pipeline.onnx_io import walk

# A runtime reads the quantization from the Quantize and Dequantize nodes, and a Loop may never end.
_NEVER = RANDOM | QDQ | {"DequantizePacked", "Loop"}


class Opset:
    def __init__(
        self, model: onnx.ModelProto, root: walk.Body, functions: dict[operators.FunctionId, onnx.FunctionProto]
    ) -> None:
        owner = root if isinstance(root, onnx.FunctionProto) else model
        self._versions = operators.versions(owner)
        self.imports = [helper.make_opsetid(*entry) for entry in self._versions.items() if entry[0] != "ai.onnx"]
        self.functions = functions
        self._ir_version = model.ir_version
        self.version = walk.opset(owner)

    def schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        return operators.schema(node.op_type, node.domain, self._versions.get(node.domain, 0))

    def is_foldable(self, node: onnx.NodeProto) -> bool:
        """Whether the node always gives the same results for the same inputs, and is better off as those."""
        if any(attribute.ref_attr_name or attribute.HasField("g") for attribute in node.attribute):
            return False
        called = operators.called_functions(self.functions, [node]).values()
        inner = [n for function in called for n in walk.nodes_in(function)]
        return all(map(self._is_plain, [node, *inner]))

    def _is_plain(self, node: onnx.NodeProto) -> bool:
        if not walk.is_standard(node):
            return node.domain == "ai.onnx.ml" or operators.called_id(node) in self.functions
        may_train = node.op_type == "Dropout" and (any(node.input[2:]) or self.version < 7)
        return node.op_type not in _NEVER and not may_train

    def empty_model(self, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
        """A model with the opsets and the functions that `nodes` need."""
        called = operators.called_functions(self.functions, nodes).values()
        model = onnx.ModelProto(ir_version=max(self._ir_version, OVERRIDABLE_FROM_IR), functions=called)
        imports = [entry for function in model.functions for entry in function.opset_import] + self.imports
        domains = {"", *(node.domain for node in (*nodes, *walk.nodes(model)))}
        model.opset_import.extend({entry.domain: entry for entry in imports if entry.domain in domains}.values())
        model.graph.name = "constants"
        return model
