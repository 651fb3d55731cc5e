"""Computing nodes whose inputs are all constant, in onnxruntime."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.elements import onnx_type, type_string
from pipeline.graph.foldable import BATCH_IR_VERSION
from pipeline.graph.surgeon.exporting import export_model
from pipeline.onnx_io.weights import Array, load_weights
from pipeline.runtimes.ort import open_session


def evaluate(nodes: list[gs.Node], opset: int) -> dict[int, Array]:
    """The nodes' results by the identity of their tensors, less those that are no tensors of a type that NumPy has."""
    outputs = [tensor for node in nodes for tensor in node.outputs if tensor.name]
    model, _ = export_model(gs.Graph(nodes, [], outputs, opset=opset), onnx.ModelProto(ir_version=BATCH_IR_VERSION))
    for value in model.graph.output:
        value.ClearField("type")  # a recorded shape may be a leftover of tracing
    load_weights(model)
    session = open_session(model.SerializeToString())
    return {
        id(tensor): result
        for tensor, output, result in zip(outputs, session.get_outputs(), session.run(None, {}), strict=True)
        if isinstance(result, np.ndarray) and output.type == type_string(onnx_type(result.dtype))
    }
