"""The `opencv` backend. What 4.x cannot take is refused if it has a cure, and is otherwise a warning."""

from functools import partial
from pathlib import Path

import onnx

from pipeline.backends import cures, loading, rules
from pipeline.backends.analysis import Analysis, inlined, is_onnx_operator
from pipeline.backends.base import Opening, TargetModel, backend
from pipeline.backends.findings import Review, Violation
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.graph.elements import element_types
from pipeline.graph.index import Node
from pipeline.graph.interface import fed_inputs
from pipeline.graph.operators import einsum_terms, function_calls
from pipeline.onnx_io import walk
from pipeline.onnx_io.wire import PROTOBUF_LIMIT
from pipeline.runtimes import opencv
from pipeline.util.text import shortened

_NAME = "OpenCV"
_DISTRIBUTIONS = (
    "opencv-python-headless",
    "opencv-python",
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
    "opencv-python-rolling",
    "opencv",
)


def apply_rules(target: TargetModel, review: Review) -> None:
    _check_single_file(target, review)
    _check_types(target.model, review)
    _check_functions(target.model, review)
    rules.check_operators(review, target.model, _NAME, ("com.microsoft",), read_table(__package__, "opencv").operators)
    analysis = Analysis(target.model)
    _warn_of_version_4(inlined(target.model), review)
    _check_diagonals(analysis, review)
    review.unlikely += rules.labels(filter(_adds_bias_of_higher_rank, analysis.nodes))
    review.notes.append(read_table(__package__, "opencv").citation)


def _open(target: TargetModel, folder: Path) -> Opening:
    loading.require_extra(_NAME, "cv2", "opencv")
    names = list(dict.fromkeys(value.name for value in target.model.graph.output))
    return loading.BackendSession(
        partial(opencv.OpenCvModel, folder / target.file(MODEL_FILE), names, target.threads), _NAME
    )


def _deploy_hint(target: TargetModel) -> str:
    graph = target.model.graph
    return "\n".join(
        [
            "import cv2",
            f"net = cv2.dnn.readNetFromONNX({literal(target.file(MODEL_FILE))})",
            *(f"net.setInput(inputs[{value.name!r}], {value.name!r})" for value in fed_inputs(graph)),
            f"outputs = net.forward({[value.name for value in graph.output]!r})",
        ]
    )


@backend(
    name="opencv",
    files=[MODEL_FILE],
    operators=read_table(__package__, "opencv").operators,
    runtime_libraries=_DISTRIBUTIONS,
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=("single-file", "type", "function", "operator", rules.RUNTIME_FAULT),
    open=_open,
    timed=True,
    deploy=_deploy_hint,
)
def write(target: TargetModel, folder: Path) -> dict[str, str]:
    """OpenCV DNN: a single file, run with forward()"""
    return target.write_model(folder)


def _check_single_file(target: TargetModel, review: Review) -> None:
    if rules.weight_bytes(target.model) > PROTOBUF_LIMIT:
        cure = "make the model smaller than 2 GB, which one file can hold"
    elif target.external_data:
        cure = "remove external_data = true from the target"
    else:
        return
    review.broken.append(Violation("single-file", "OpenCV 4.x crashes on a model with external data", cure))


def _check_types(model: onnx.ModelProto, review: Review) -> None:
    rules.check_interface_types(review, model, _NAME, [onnx.TensorProto.STRING])
    elements = element_types(model)
    if onnx.TensorProto.BFLOAT16 in elements:
        review.broken.append(Violation("type", "OpenCV 4.x cannot read bfloat16 tensors", "to_fp32", steps=["to_fp32"]))
    if onnx.TensorProto.FLOAT16 in elements:
        review.warnings.append(
            "the model has float16 tensors: OpenCV 4.x computes and answers in float32 instead, and the classic "
            "engine of 5.0 refuses float16 arrays and casts; to_fp32 makes every version agree"
        )
        review.advised.append("to_fp32")


def _check_functions(model: onnx.ModelProto, review: Review) -> None:
    calls = filter(function_calls(model), walk.nodes_in(model.graph)) if model.functions else ()
    for operator, group in rules.grouped(calls, lambda node: node.op_type).items():
        cure = "export without functions, or call onnx.inliner.inline_local_functions in a step of your own"
        names = tuple(map(walk.label, group))
        review.broken.append(Violation("function", "OpenCV does not expand local functions", cure, names, [], operator))


def _check_diagonals(analysis: Analysis, review: Review) -> None:
    """The run cannot be left to find this: the results may be right, and the crash come later or not at all."""
    if nodes := list(filter(_takes_matrix_diagonal, analysis.nodes)):
        message = "OpenCV 5.1 writes outside its memory when an Einsum takes the diagonal of a matrix"
        cure = cures.Cure("lower, which replaces it", ("lower",))
        rules.refuse(review, rules.RUNTIME_FAULT, message, cure, nodes, "Einsum")


def _takes_matrix_diagonal(node: Node) -> bool:
    if node.standard_op != "Einsum":
        return False
    equation = b"".join(each.s for each in node.proto.attribute if each.name == "equation")
    terms = [term.replace(".", "") for term in einsum_terms(equation.decode(errors="replace"))[0]]
    operands = zip(terms, node.inputs, strict=False)
    return any(len(term) == 2 and term[0] == term[1] and tensor.rank in (2, None) for term, tensor in operands)


def _adds_bias_of_higher_rank(node: Node) -> bool:
    """OpenCV fuses it into the MatMul ahead of it, which then fails."""
    if node.standard_op != "Add" or not any(x.producer and x.producer.op_type == "MatMul" for x in node.inputs):
        return False
    stored = (x.initializer or x.constant for x in node.inputs)
    return any(bias is not None and len(bias.dims) > 1 and bias.dims[0] == 1 for bias in stored)


def _warn_of_version_4(model: onnx.ModelProto, review: Review) -> None:
    listed = read_table(__package__, "opencv").operators
    used = rules.grouped(filter(is_onnx_operator, walk.nodes(model)), lambda node: node.op_type)
    if newer := [operator for operator in used if operator in listed and listed[operator].since > 4]:
        review.warnings.append(f"the model needs OpenCV 5, since 4.x has no {shortened(newer)}")
    elif "Shape" in used and cures.dynamic_inputs(model):
        review.warnings.append(
            "OpenCV 4.x cannot take the Shape of a tensor with dynamic axes; for 4.x, fix them with set_input_shapes"
        )
    if bare := [node for node in used.get("Conv", ()) if all(each.name != "kernel_shape" for each in node.attribute)]:
        names = shortened([walk.label(node) for node in bare])
        review.warnings.append(f"OpenCV 4.11 and earlier refuse a Conv without kernel_shape: {names}")
