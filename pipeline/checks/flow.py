"""Which nodes of a graph are random, discrete or unknown to onnxruntime, and which tensors they affect."""

from collections.abc import Callable, Collection, Iterable

import onnx
from onnx import numpy_helper

from pipeline.checks.tolerance import BF16, FP16, INT8, ROUNDING, Grade
from pipeline.graph import interface, names, tensor_refs, walk

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
_DISCRETE = {
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Unique", "Hardmax", "ThresholdedRelu", "Shrink"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Floor", "Ceil", "Round", "Sign", "Mod"),
    *("Binarizer", "LinearClassifier", "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier"),
    "TreeEnsembleRegressor",
}
_READS_ONLY_SHAPES = ("Shape", "Size")
_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft")
_NARROW_TYPES = {"float16": FP16, "bfloat16": BF16}


def holding(model: onnx.ModelProto, test: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    """The main graph's nodes that pass `test`, or hold one that does in a subgraph or a function."""
    functions = {(function.domain, function.name): function for function in model.functions}
    verdicts: dict[tuple[str, str], bool] = {}

    def holds(node: onnx.NodeProto) -> bool:
        if functions and (key := (node.domain, node.op_type)) in functions:
            if key not in verdicts:
                verdicts[key] = False
                verdicts[key] = any(map(holds, functions[key].node))
            return verdicts[key]
        return test(node) or any(holds(inner) for subgraph in walk.subgraphs(node) for inner in subgraph.node)

    return list(filter(holds, model.graph.node))


def random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in walk.nodes(model) if n.op_type == "Constant" and n.attribute}

    def is_random(node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2], onnx.TensorProto())
            return training.data_type != training.BOOL or bool(numpy_helper.to_array(training).any())
        return node.op_type in _RANDOM

    return holding(model, is_random)


def foreign_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Plug-ins and custom operators."""
    imports = [entry for body in (model, *model.functions) for entry in body.opset_import]  # type: ignore[attr-defined]
    domains = {entry.domain for entry in imports if entry.domain and not entry.domain.startswith(_KNOWN_DOMAINS)}
    return holding(model, lambda node: node.domain in domains) if domains else []


def varying(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on the inputs' values, and not just on their shapes."""
    found = {value.name for value in interface.fed_inputs(graph)}
    for node in graph.node:
        if node.op_type not in _READS_ONLY_SHAPES and not found.isdisjoint(names.reads(node)):
            found.update(node.output)
    return found - {""}


def decisions(model: onnx.ModelProto, among: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that read one of the tensors `among`, and whose results can jump when that moves by its last bit."""

    def is_discrete(node: onnx.NodeProto) -> bool:
        if node.op_type == "Cast":
            return "float" not in _cast_type(node)
        return node.op_type in _DISCRETE

    return [node for node in holding(model, is_discrete) if any(name in among for name in names.reads(node))]


def downstream(graph: onnx.GraphProto, origins: Iterable[onnx.NodeProto], cut: Collection[str] = ()) -> set[str]:
    """What the nodes `origins` write, and all that follows from it. Nothing follows from the tensors `cut`."""
    found = {name for node in origins for name in node.output}
    if found:
        for node in graph.node:
            if any(name in found and name not in cut for name in names.reads(node)):
                found.update(node.output)
    return found - {""}


def arithmetic(model: onnx.ModelProto) -> Grade:
    """How coarsely the model rounds as it computes."""
    if any(name.endswith("QuantizeLinear") or "DynamicQuantize" in name for name in interface.count_operators(model)):
        return INT8
    types = {interface.type_name(value.type) for value in model.graph.input}
    types |= set(map(interface.element_name, {tensor.data_type for tensor in walk.tensors(model)}))
    types |= {_cast_type(node) for node in walk.nodes(model) if node.op_type == "Cast"}
    return max((grade for name, grade in _NARROW_TYPES.items() if name in types), default=ROUNDING)


def narrow_weight_bytes(model: onnx.ModelProto) -> int:
    """The size of the weights that have 8 bits or fewer."""
    narrow = (tensor for tensor in walk.tensors(model) if tensor_refs.element_bits(tensor.data_type) <= 8)
    return sum(tensor_refs.byte_size(tensor) for tensor in narrow if tensor.data_type != tensor.BOOL)


def _cast_type(node: onnx.NodeProto) -> str:
    return interface.element_name(next((attribute.i for attribute in node.attribute if attribute.name == "to"), 0))
