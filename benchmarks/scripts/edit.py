"""The graphsurgeon script that the alternatives run: edit.py MODEL PLAN. It infers no shapes and checks nothing.

The plan, in JSON, gives the steps for each file to write.
"""

import json
import sys
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs


def set_input_shapes(graph: gs.Graph, dims: dict[str, int]) -> None:
    for tensor in (*graph.inputs, *graph.outputs):
        tensor.shape = [dims.get(axis, axis) for axis in tensor.shape]


def set_outputs(graph: gs.Graph, outputs: list[str]) -> None:
    tensors, like = graph.tensors(), graph.outputs[0]
    graph.outputs = [tensors[name].to_variable(like.dtype, like.shape) for name in outputs]


def rename(graph: gs.Graph, names: dict[str, str]) -> None:
    for tensor in graph.outputs:
        tensor.name = names.get(tensor.name, tensor.name)


model = onnx.load(sys.argv[1])
for destination, steps in json.loads(Path(sys.argv[2]).read_text()).items():
    graph = gs.import_onnx(model)
    for step in steps:
        globals()[step.pop("use")](graph, **step)
    onnx.save(gs.export_onnx(graph), destination)
