"""Writes seeded models into the current folder: generate.py weights LAYERS WIDTH, or chains MODELS NODES."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)


def save(path: str, nodes: list[onnx.NodeProto], initializers: list[TensorProto], width: int) -> None:
    nodes[0].input[0], nodes[-1].output[0] = "x", "y"
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width]) for name in "xy")
    graph = helper.make_graph(nodes, "generated", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    Path(path).write_bytes(model.SerializeToString())


def weights(layers: int, width: int) -> None:
    nodes, initializers = [], []
    with open("large.onnx.data", "wb") as data:
        for layer in range(layers):
            tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[width, width])
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", data.name), ("offset", data.tell()), ("length", 4 * width**2)):
                tensor.external_data.add(key=key, value=str(value))
            data.write((rng.standard_normal((width, width), np.float32) / width**0.5).tobytes())
            initializers.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"t{layer}", tensor.name], [f"t{layer + 1}"]))
    save("large.onnx", nodes, initializers, width)


def chains(models: int, length: int) -> None:
    """No two are alike, so no result can serve twice. Each ends in a mask that is carried as UINT8."""
    Path("sources").mkdir(exist_ok=True)
    for number in range(models):
        nodes = [helper.make_node(("Add", "Mul")[n % 2], [f"t{n}", "bias"], [f"t{n + 1}"]) for n in range(length)]
        nodes += [
            helper.make_node("Greater", [f"t{length}", "bias"], ["above"]),
            helper.make_node("Cast", ["above"], ["mask"], to=TensorProto.UINT8),
            helper.make_node("Cast", ["mask"], ["y"], to=TensorProto.FLOAT),
        ]
        save(f"sources/m{number}.onnx", nodes, [numpy_helper.from_array(rng.random(8, np.float32), "bias")], 8)


{"weights": weights, "chains": chains}[sys.argv[1]](*map(int, sys.argv[2:]))
