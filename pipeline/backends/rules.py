"""The rules that several backends share."""

from collections.abc import Callable, Container, Hashable, Iterable
from typing import TypeVar

import onnx

from pipeline.backends import cures, operator_table
from pipeline.backends.analysis import Analysis, Dependence, inlined, is_onnx_operator, operator_nodes
from pipeline.backends.base import TargetModel
from pipeline.backends.cures import REPLACE, Cure
from pipeline.backends.findings import Review, Violation
from pipeline.backends.operator_table import Table
from pipeline.graph.index import Node
from pipeline.graph.interface import fed_inputs, shape_of, type_name
from pipeline.onnx_io import tensor_refs, walk
from pipeline.util.text import shape_text, shortened

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

NMS_PLUGINS = ("TFLiteNMS_TRT", "EfficientNMS_TRT")
RUNTIME_FAULT = "runtime-fault"
"""The rule against valid models that a runtime is known to get wrong, where a run here may not show it."""
ML_DOMAIN = "ai.onnx.ml"
ONNXRUNTIME_DOMAINS = (ML_DOMAIN, "com.microsoft")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def labels(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.label for node in nodes)


def refuse(review: Review, rule: str, message: str, cure: Cure, nodes: Iterable[Node], operator: str) -> None:
    review.broken.append(Violation(rule, message, cure.words, labels(nodes), list(cure.steps), operator))


def check_declared(target: TargetModel, review: Review, *, folds: bool = False) -> None:
    """The rules that follow from `opsets`, `static_shapes` and `operators`, in the order in which their cures run.

    `folds` says that the backend itself computes whatever does not depend on the inputs' values.
    """
    declared = target.declaration
    if declared.opsets:
        check_opset(review, target.model, declared.name, *declared.opsets)
    if declared.static_shapes:
        check_static(review, target.model, declared.name)
    if declared.operators is not None:
        _check_listed(target, review, declared.operators, folds)


def check_static(review: Review, model: onnx.ModelProto, runtime: str) -> None:
    if inputs := tuple(map(input_label, cures.dynamic_inputs(model))):
        message, cure = f"{runtime} needs a size for every axis of the inputs", cures.fixed_shapes(model)
        review.broken.append(Violation("static-shape", message, cure.words, inputs, list(cure.steps)))


def _check_listed(target: TargetModel, review: Review, listed: Container[str], folds: bool) -> None:
    """An operator of another domain is listed with that in front. Constant stands for a weight, and needs no entry."""
    analysis = Analysis(target.model)
    groups = grouped(
        analysis.nodes, lambda node: (walk.operator_name(node.proto), analysis.needed_to_fold(node) < Dependence.DATA)
    )
    for (operator, foldable), nodes in groups.items():
        if operator in listed or operator == "Constant" or (foldable and folds):
            continue
        cure = Cure(REPLACE)
        if foldable and operator != "DequantizeLinear":
            cure = cures.folding(target.model, [analysis.needed_to_fold(node) for node in nodes])
        refuse(review, "operator", f"{target.backend} has no operator {operator}", cure, nodes, nodes[0].op_type)


def check_interface_types(review: Review, model: onnx.ModelProto, runtime: str, refused: Container[int]) -> None:
    """Refuse inputs and outputs that are no tensors, or whose element type is `refused`."""
    typed = (value for value in (*fed_inputs(model.graph), *model.graph.output) if type_name(value.type) != "undefined")
    elements = [(value, value.type.tensor_type.elem_type) for value in typed]
    if odd := [value for value, element in elements if element in refused or not element]:
        names = tuple(f'"{value.name}" is {type_name(value.type)}' for value in odd)
        cure = cures.without_zipmaps(model) or Cure("choose other inputs and outputs with extract or set_outputs")
        message = f"{runtime} cannot take or give values of these types"
        review.broken.append(Violation("type", message, cure.words, names, list(cure.steps)))


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(map(tensor_refs.byte_size, filter(tensor_refs.is_lazy, walk.tensors(model))))


def check_opset(review: Review, model: onnx.ModelProto, runtime: str, lowest: int, highest: int | None) -> None:
    version = walk.opset(model)
    nearest = max(lowest, min(version, highest or version))
    if version and version != nearest:
        bound = "later" if version < nearest else "earlier"
        message = f"the model has opset {version}, and {runtime} takes opset {nearest} or {bound}"
        step = {"use": "set_opset", "version": nearest}
        review.broken.append(Violation("opset", message, f"set_opset with version = {nearest}", steps=[step]))


def check_ir_version(review: Review, model: onnx.ModelProto, runtime: str, highest: int, highest_opset: int) -> None:
    if model.ir_version > highest:
        message = f"the model has IR version {model.ir_version}, and {runtime} takes {highest} or earlier"
        step = {"use": "set_opset", "version": min(walk.opset(model), highest_opset), "ir_version": highest}
        review.broken.append(Violation("opset", message, f"set_opset with ir_version = {highest}", steps=[step]))


def check_operators(
    review: Review,
    model: onnx.ModelProto,
    runtime: str,
    domains: tuple[str, ...],
    listed: Container[str] | None = None,
    cure: str = REPLACE,
) -> None:
    """Refuse ONNX's operators unless they are `listed`, and others unless they are in or under one of `domains`."""
    prefixes = tuple(f"{domain}." for domain in domains)

    def is_foreign(node: onnx.NodeProto) -> bool:
        if listed is not None and (is_onnx_operator(node) or node.domain == ML_DOMAIN):
            return node.op_type not in listed
        if walk.is_standard(node):
            return node.op_type.endswith("_TRT")  # runtimes keep old operators of their own in this domain
        return not f"{node.domain}.".startswith(prefixes)

    foreign = filter(is_foreign, operator_nodes(inlined(model)))
    for (domain, operator), nodes in grouped(foreign, lambda node: (node.domain, node.op_type)).items():
        review.broken.append(
            Violation(
                "operator",
                f"{runtime} has no operator {f'{domain}.{operator}'.lstrip('.')}",
                'this is a TensorRT plug-in: use append_nms with kind = "onnx"' if operator in NMS_PLUGINS else cure,
                tuple(map(walk.label, nodes)),
                operator=operator,
            )
        )


def check_limits(review: Review, analysis: Analysis, table: Table, runtime: str) -> None:
    """Refuse the nodes that break what the table requires, and warn of those that break what it advises."""
    nodes = (node for node in analysis.nodes if node.op_type in table.operators)
    for operator, same_kind in grouped(nodes, lambda node: node.op_type).items():
        entry = table.operators[operator]
        for limit in (*entry.requires, *entry.advises):
            breaking = [
                s for s in same_kind if not operator_table.holds(limit, s, analysis) and is_onnx_operator(s.proto)
            ]
            if not breaking:
                continue
            if limit in entry.advises:
                review.warnings.append(
                    f"{runtime} documents {operator} only where {operator_table.in_words(limit)}, so it may refuse or "
                    f"change {shortened(labels(breaking))}"
                )
                continue
            cure = Cure(f"export the model so that this holds, or {REPLACE}")
            if all(operator_table.folding_cures(limit, node, analysis) for node in breaking):
                cure = cures.folding(
                    analysis.model, [analysis.dependence(value) for node in breaking for value in node.inputs[1:]]
                )
            message = f"{runtime} takes {operator} only where {operator_table.in_words(limit)}"
            refuse(review, "restriction", message, cure, breaking, operator)


def input_label(value: onnx.ValueInfoProto) -> str:
    shape = shape_of(value)
    return f'input "{value.name}" {"of unknown rank" if shape is None else shape_text(shape)}'
