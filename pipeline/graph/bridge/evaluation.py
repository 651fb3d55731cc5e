"""Computing nodes whose inputs are all constant, in onnxruntime."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.bridge.exporting import export_model
from pipeline.graph.bridge.values import onnx_type, type_string
from pipeline.graph.weights import Array, load_weights

_IR_VERSION = 10
_FATAL_ONLY = 4


def evaluate(nodes: list[gs.Node], opset: int) -> dict[int, Array]:
    """The nodes' results by the identity of their tensors, less those that are no tensors of a type that NumPy has."""
    import onnxruntime  # most steps never fold

    outputs = [tensor for node in nodes for tensor in node.outputs if tensor.name]
    model, _ = export_model(gs.Graph(nodes, [], outputs, opset=opset), onnx.ModelProto(ir_version=_IR_VERSION))
    for value in model.graph.output:
        value.ClearField("type")  # a recorded shape may be a leftover of tracing
    load_weights(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # so that sums are taken in the same order on every machine
    options.log_severity_level = _FATAL_ONLY
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return {
        id(tensor): result
        for tensor, output, result in zip(outputs, session.get_outputs(), session.run(None, {}), strict=True)
        if isinstance(result, np.ndarray) and output.type == type_string(onnx_type(result.dtype))
    }
