"""Which nodes of a graph are random, discrete or unknown to onnxruntime, and which tensors they affect."""

from collections import ChainMap
from collections.abc import Callable, Collection

import onnx
from onnx import numpy_helper

from pipeline.graph import dataflow, interface, operators
from pipeline.graph.elements import element_name
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io import walk

_DISCRETE = {
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Unique", "Hardmax", "ThresholdedRelu", "Shrink"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Floor", "Ceil", "Round", "Sign", "Mod"),
    *("Binarizer", "LinearClassifier", "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier"),
    "TreeEnsembleRegressor",
}
_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft")


def _holding(model: onnx.ModelProto, test: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    return list(filter(operators.holding(model, test), model.graph.node))


def random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    constants = ChainMap(*map(operators.stored_tensors, walk.bodies(model)))

    def is_random(node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2], onnx.TensorProto())
            return training.data_type != training.BOOL or bool(numpy_helper.to_array(training).any())
        return node.op_type in operators.RANDOM

    return _holding(model, is_random)


def foreign_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Plug-ins and custom operators."""
    imports = [entry for body in (model, *model.functions) for entry in body.opset_import]  # type: ignore[attr-defined]
    domains = {entry.domain for entry in imports if entry.domain and not entry.domain.startswith(_KNOWN_DOMAINS)}
    return _holding(model, lambda node: node.domain in domains) if domains else []


def varying(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on the inputs' values, and not just on their shapes."""
    found = {value.name for value in interface.fed_inputs(graph)}
    for node in graph.node:
        if node.op_type not in MEASURING and not found.isdisjoint(dataflow.reads(node)):
            found.update(node.output)
    return found - {""}


def decisions(model: onnx.ModelProto, among: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that read one of the tensors `among`, and whose results can jump when that moves by its last bit."""

    def is_discrete(node: onnx.NodeProto) -> bool:
        if node.op_type == "Cast":
            return "float" not in element_name(walk.int_attribute(node, "to"))
        return node.op_type in _DISCRETE

    return [node for node in _holding(model, is_discrete) if any(name in among for name in dataflow.reads(node))]
