"""TensorRT's rules on element types."""

from onnx import TensorProto

from pipeline.backends import cures, rules
from pipeline.backends.analysis import Analysis, element_type, is_onnx_operator
from pipeline.backends.base import TargetModel
from pipeline.backends.cures import Cure
from pipeline.backends.findings import Review, Violation
from pipeline.backends.operator_table import Table
from pipeline.graph.elements import element_name, element_types
from pipeline.graph.index import Node, Tensor
from pipeline.graph.interface import fed_inputs, type_name
from pipeline.graph.op_groups import CASTS, MEASURING
from pipeline.manifest.model import StepEntry
from pipeline.util.text import shortened

_MISSING = {
    TensorProto.INT16,
    TensorProto.UINT16,
    TensorProto.UINT32,
    TensorProto.UINT64,
    TensorProto.STRING,
    TensorProto.COMPLEX64,
    TensorProto.COMPLEX128,
    TensorProto.FLOAT8E5M2,
    TensorProto.INT2,
}
_WIDER: dict[int, str] = {TensorProto.INT16: "int32", TensorProto.UINT16: "int32", TensorProto.UINT32: "int64"}
_JUDGED_ELSEWHERE = {*_MISSING, TensorProto.UNDEFINED, TensorProto.UINT8, TensorProto.DOUBLE}
_READS_UINT8 = (*CASTS, *MEASURING)
_UINT8 = "TensorRT has uint8 only for the model's inputs and outputs"
_WIDEN = "cast to int32 instead, in a step of your own"


def check_types(target: TargetModel, review: Review, analysis: Analysis, table: Table) -> None:
    _check_uint8(target, review, analysis)
    _check_missing(review, analysis)
    _warn_of_unlisted(review, analysis, table)
    dequantizers = (node for node in analysis.nodes if node.standard_op == "DequantizeLinear")
    review.unlikely += rules.labels(node for node in dequantizers if element_type(node.inputs[0]) == TensorProto.INT32)
    if TensorProto.DOUBLE in element_types(analysis.model):
        message = "the model has float64 tensors, which TensorRT narrows to float32 and clamps"
        review.broken.append(Violation("type", message, "to_fp32, whose results are checked", steps=["to_fp32"]))


def _check_uint8(target: TargetModel, review: Review, analysis: Analysis) -> None:
    """Report the first node that misuses a uint8 tensor, not all that follow. TensorRT widens uint8 weights itself."""
    casts = [node for node in analysis.nodes if node.op_type in CASTS and _writes_uint8(node)]
    inner = [node for node in casts if not node.results[0].is_model_output]
    for operator, nodes in rules.grouped(inner, lambda node: node.op_type).items():
        remedies = [(Cure(_WIDEN), nodes)]
        if operator == "Cast":
            from pipeline.steps.remove_uint8_casts import remove_uint8_casts  # with graphsurgeon, slow to import

            remedies = cures.try_step(target, remove_uint8_casts, nodes, "keeps the mask boolean", _WIDEN)
        message = f"{_UINT8}, and this {operator} makes an inner tensor of it"
        for cure, group in remedies:
            rules.refuse(review, "uint8", message, cure, group, operator)

    interface = [analysis.main.tensors[value.name] for value in fed_inputs(analysis.model.graph)]
    interface += [node.results[0] for node in casts if node.results[0].is_model_output]
    readers = _wrong_readers([value for value in interface if element_type(value) == TensorProto.UINT8])
    for operator, nodes in rules.grouped(readers, lambda node: node.op_type).items():
        cure = Cure("put a Cast ahead of it in a step of your own, or make a later tensor the input with extract")
        rules.refuse(review, "uint8", f"{_UINT8}, and {operator} cannot read it", cure, nodes, operator)

    if quantizers := [node for node in analysis.nodes if node.op_type == "QuantizeLinear" and _writes_uint8(node)]:
        review.warnings.append(f"TensorRT documents int8, not uint8, for {shortened(rules.labels(quantizers))}")


def _writes_uint8(node: Node) -> bool:
    return bool(node.results) and element_type(node.results[0]) == TensorProto.UINT8


def _wrong_readers(values: list[Tensor]) -> list[Node]:
    wrong: dict[Node, None] = {}
    for value in values:  # the list grows as Identity nodes are followed
        for node in value.consumers:
            if node.op_type == "Identity" and all(output.is_model_output for output in node.results):
                values += node.results
            elif node.op_type not in _READS_UINT8 and is_onnx_operator(node.proto):
                wrong[node] = None
    return list(wrong)


def _check_missing(review: Review, analysis: Analysis) -> None:
    """Report where a type enters the model: an input, a weight, or a node that reads none of it."""
    cure = "change it to int32, int64 or float32 in a step of your own, or cut that part off with extract"
    entries = [
        f'input "{value.name}" is {type_name(value.type)}'
        for value in fed_inputs(analysis.model.graph)
        if not value.type.HasField("tensor_type") or value.type.tensor_type.elem_type in _MISSING
    ]
    entries += [
        f'"{w.name}" is {element_name(element_type(w))}' for w in analysis.weights if element_type(w) in _MISSING
    ]
    interface = (*fed_inputs(analysis.model.graph), *analysis.model.graph.output)
    wider = {value.name: _WIDER[kind] for value in interface if (kind := value.type.tensor_type.elem_type) in _WIDER}
    if entries:
        steps: list[StepEntry] = [{"use": "set_types", "types": wider}] if wider else []
        words = "set_types, to a type that holds the same values" if wider else cure
        review.broken.append(
            Violation("type", "TensorRT lacks the type of these tensors", words, tuple(entries), steps)
        )
    origins = [
        (node, element_type(output))
        for node in analysis.nodes
        for output in node.results[:1]
        if element_type(output) in _MISSING
        and all(element_type(value) != element_type(output) for value in node.inputs)
    ]
    for (operator, element), group in rules.grouped(origins, lambda pair: (pair[0].op_type, pair[1])).items():
        message = f"TensorRT has no {element_name(element)}, which this {operator} writes"
        review.broken.append(
            Violation("type", message, cure, tuple(node.label for node, _ in group), operator=operator)
        )


def _warn_of_unlisted(review: Review, analysis: Analysis, table: Table) -> None:
    """The table's types are known to be incomplete, so a miss refuses nothing."""
    nodes = (node for node in analysis.nodes if node.inputs and node.op_type in table.operators)
    for (operator, element), group in rules.grouped(nodes, lambda s: (s.op_type, element_type(s.inputs[0]))).items():
        listed = table.operators[operator].types
        if element not in _JUDGED_ELSEWHERE and element_name(element) not in listed:
            review.warnings.append(
                f"TensorRT's table lists no {element_name(element)} for {operator}, though it may well take it: "
                f"{shortened(rules.labels(group))}"
            )
