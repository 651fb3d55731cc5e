"""Valid graphs that onnxruntime mishandles only from some opset on, so that a conversion must warn of them.

They are found by pattern, not by loading: the fault depends on the CPU, and a step's report must not.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from pipeline.graph.op_groups import QDQ_PROPAGATING
from pipeline.onnx_io import walk

_OUTPUT_DTYPE_OPSET = 21
# The optimizer puts a new QuantizeLinear after these. On x86 it then retypes the zero point, but not `output_dtype`.


def runtime_warnings(model: onnx.ModelProto, old_opset: int) -> list[str]:
    """What may go wrong with `model` now that it has left `old_opset`."""
    if not old_opset < _OUTPUT_DTYPE_OPSET <= walk.opset(model):
        return []
    node = next((node for graph in walk.graphs(model.graph) for node in _after_int8_pairs(graph)), None)
    if node is None:
        return []
    return [
        f"from opset {_OUTPUT_DTYPE_OPSET} on, a default onnxruntime session on x86 may not load this model: its "
        f"optimizer breaks an INT8 QuantizeLinear and DequantizeLinear ahead of {walk.label(node)}; for onnxruntime, "
        f"stay at opset {_OUTPUT_DTYPE_OPSET - 1} or set session.qdqisint8allowed to 1"
    ]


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
