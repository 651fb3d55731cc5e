"""Valid graphs that a default onnxruntime session cannot load, for a backend that does not try it.

They are found by pattern, since the fault depends on the CPU.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from pipeline.backends.findings import Review, Violation
from pipeline.backends.rules import RUNTIME_FAULT
from pipeline.graph.op_groups import QDQ_PROPAGATING
from pipeline.onnx_io import walk

_OUTPUT_DTYPE_OPSET = 21


def check_int8_pairs(review: Review, model: onnx.ModelProto) -> None:
    """The optimizer puts a QuantizeLinear after these nodes. On x86 it retypes its zero point, not `output_dtype`."""
    if walk.opset(model) < _OUTPUT_DTYPE_OPSET:
        return
    if nodes := [node for graph in walk.graphs(model.graph) for node in _after_int8_pairs(graph)]:
        message = (
            f"from opset {_OUTPUT_DTYPE_OPSET} on, a default onnxruntime session on x86 does not load a model in which "
            "an INT8 QuantizeLinear and DequantizeLinear lead into such a node"
        )
        version = _OUTPUT_DTYPE_OPSET - 1
        cure = f"set_opset with version = {version}; or allow it, and set session.qdqisint8allowed to 1"
        steps = [{"use": "set_opset", "version": version}]
        review.broken.append(Violation(RUNTIME_FAULT, message, cure, tuple(map(walk.label, nodes)), [*steps]))


def _after_int8_pairs(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes that move an INT8 pair's values, and whose result no QuantizeLinear takes."""
    int8 = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8}
    readers = defaultdict(list)
    for node in graph.node:
        if node.input:
            readers[node.input[0]].append(node.op_type)
    quantized, dequantized = set(), set()
    for node in graph.node:
        source, result = "".join(node.input[:1]), "".join(node.output[:1])
        if node.op_type == "Constant" and any(each.t.data_type == onnx.TensorProto.INT8 for each in node.attribute):
            int8.add(result)
        elif node.op_type == "QuantizeLinear" and not int8.isdisjoint(node.input[2:]):
            quantized.add(result)
        elif node.op_type == "DequantizeLinear" and source in quantized:
            dequantized.add(result)
        elif node.op_type in QDQ_PROPAGATING and source in dequantized and "QuantizeLinear" not in readers[result]:
            yield node
