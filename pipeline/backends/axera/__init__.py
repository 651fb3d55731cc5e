"""The `ax637`, `ax650` and `ax620e` backends: the rules of Pulsar2 7.0, which itself is never run here.

The vendor's limits on attributes only warn. Its own published models go past them, with Resize's nearest_mode for one.
"""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import onnx

from pipeline.backends import cures, rules, script
from pipeline.backends.analysis import Analysis, Dependence, element_type, is_onnx_operator
from pipeline.backends.axera import pulsar2
from pipeline.backends.base import LoadResult, TargetModel, backend
from pipeline.backends.cures import Cure
from pipeline.backends.findings import Review
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.checks.trial import Trial
from pipeline.graph.elements import HALVES, element_name, element_types
from pipeline.graph.index import Node
from pipeline.graph.op_groups import QDQ
from pipeline.util.text import shortened

_SCRIPT = "pulsar2.sh"
_LOWEST_OPSET = 11
_NEEDED_ATTRIBUTES = {"Elu": ("alpha",), "LeakyRelu": ("alpha",), "TopK": ("largest", "sorted")}
_TAKES_QUANTIZED = "ax650"
_CURES = {
    "NonMaxSuppression": "run NMS on the host: cut the tail off with set_outputs (prune = true)",
    **dict.fromkeys(QDQ, "ship the float model, which Pulsar2 quantizes"),
}


def apply_rules(target: TargetModel, review: Review) -> None:
    """The rules come in the order in which their cures must run."""
    config = pulsar2.config(target)
    analysis, operators = Analysis(target.model), read_table(__package__, target.backend)
    rules.check_opset(review, target.model, "Pulsar2", _LOWEST_OPSET, None)
    rules.check_static(review, target.model, "Pulsar2")
    _check_casts(target, analysis, review, operators.operators["Cast"].types)
    quantized = config.get("model_type") == "QuantONNX"
    _check_operators(target, analysis, review, {*operators.operators, *(QDQ if quantized else ())})
    if quantized and target.backend != _TAKES_QUANTIZED:
        review.warnings.append(
            f'Pulsar2 documents model_type = "QuantONNX" for the AX650, and not for the {target.backend.upper()}; '
            "if it refuses, ship the float model"
        )
    rules.check_limits(review, analysis, operators, "Pulsar2")
    if halves := sorted(element_types(target.model).intersection(HALVES)):
        review.warnings.append(f"Pulsar2 documents no {element_name(halves[0])} tensors; to_fp32 widens them")
        review.advised.append("to_fp32")
    if target.backend == "ax650":
        _warn_of_omitted_attributes(analysis, review)
    if not target.options.get("calibration") and (missing := pulsar2.own_archives(target, config)):
        review.warnings.append(
            f"there is no calibration set, and Pulsar2 needs one: set the option calibration to an .npz of real "
            f"inputs, or supply {shortened(missing)} (.npy files of such inputs) where you run {target.file(_SCRIPT)}"
        )
    if target.options.get("calibration") and (unread := pulsar2.unread_archives(target, config)):
        review.warnings.append(
            f"the option config names a calibration_dataset of its own, so Pulsar2 will not read {shortened(unread)}"
        )
    review.notes.append(operators.citation)


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    return LoadResult("rules-only", notes=["Pulsar2 was not run: a listed operator is no promise that it compiles"])


def _deploy_hint(target: TargetModel) -> str:
    needs = "" if target.options.get("calibration") else f", once {target.file(pulsar2.CALIBRATION_FILE)} is here"
    return (
        f"# In Pulsar2's container{needs}. It writes {target.file(pulsar2.OUTPUT_FOLDER)}/compiled.axmodel; "
        f"`sh {shlex.quote(target.file(_SCRIPT))}` does the same.\n{script.command_text(pulsar2.command(target))}"
    )


def _chip(name: str) -> Callable[..., dict[str, str]]:
    @backend(
        name=name,
        files=[MODEL_FILE, pulsar2.CONFIG_FILE, _SCRIPT],
        optional_files={"calibration": [pulsar2.CALIBRATION_FILE]},
        optional_libraries={"calibration": ["numpy"]},
        operators=read_table(__package__, name).operators,
        onnx_file=MODEL_FILE,
        rules=apply_rules,
        rule_names=("opset", "static-shape", "operator", "type"),
        load=_load,
        deploy=_deploy_hint,
    )
    def write(
        target: TargetModel,
        folder: Path,
        *,
        calibration: Annotated[
            str | None, '"data:NAME", or an .npz of samples by the names of the inputs', {"format": "samples"}
        ] = None,
        config: Annotated[Mapping[str, Any], "A table merged into Pulsar2's config"] = {},
    ) -> dict[str, str]:
        """An Axera NPU: the model with its Pulsar2 config, build command and calibration archive"""
        own = pulsar2.write_files(target, folder)
        command = script.write_script(folder / target.file(_SCRIPT), pulsar2.command(target))
        return target.write_model(folder) | own | command

    return write


ax637, ax650, ax620e = map(_chip, ("ax637", "ax650", "ax620e"))


def _check_casts(target: TargetModel, analysis: Analysis, review: Review, targets: Sequence[str]) -> None:
    casts = (
        node for node in analysis.nodes if node.op_type == "Cast" and node.results and element_type(node.results[0])
    )
    wrong = (node for node in casts if element_name(element_type(node.results[0])) not in targets)
    groups = rules.grouped(
        wrong, lambda node: (element_type(node.results[0]), analysis.dependence(node) < Dependence.DATA)
    )
    for (element, foldable), nodes in groups.items():
        cure = Cure(f"cast to one of {', '.join(targets)} in a step of your own, or cut that part off")
        if element in HALVES:
            cure = Cure("to_fp32", ("to_fp32",))
        elif foldable:
            cure = cures.folding(target.model, [analysis.dependence(node) for node in nodes])
        message = f"{target.backend.upper()} cannot cast to {element_name(element)}"
        rules.refuse(review, "type", message, cure, nodes, "Cast")


def _check_operators(target: TargetModel, analysis: Analysis, review: Review, listed: set[str]) -> None:
    def is_listed(node: Node) -> bool:  # the vendor's own operators have no set domain
        return node.op_type in listed and (is_onnx_operator(node.proto) or not onnx.defs.has(node.op_type))

    unlisted = (node for node in analysis.nodes if not is_listed(node))
    groups = rules.grouped(unlisted, lambda node: (node.op_type, analysis.needed_to_fold(node) < Dependence.DATA))
    for (operator, foldable), nodes in groups.items():
        words = _CURES.get(operator, cures.REPLACE)
        if operator in QDQ and target.backend == _TAKES_QUANTIZED:
            words += '; or set model_type = "QuantONNX" in the option config'
        remedies = [(Cure(words), nodes)]
        if foldable and operator != "DequantizeLinear":
            remedies = [(cures.folding(target.model, [analysis.needed_to_fold(node) for node in nodes]), nodes)]
        elif operator == "Log":
            from pipeline.steps.fold_log_exp import fold_log_exp  # with graphsurgeon, which is slow to import

            does = "turns Clip, Exp, Clip and Log into one Clip"
            remedies = cures.try_step(target, fold_log_exp, nodes, does, cures.REPLACE)
        message = f"the {target.backend.upper()} operator list has no {operator}, so it fails or runs on the CPU"
        for cure, group in remedies:
            rules.refuse(review, "operator", message, cure, group, operator)


def _warn_of_omitted_attributes(analysis: Analysis, review: Review) -> None:
    omitting = [
        node
        for node in analysis.nodes
        if node.op_type in _NEEDED_ATTRIBUTES
        and {*_NEEDED_ATTRIBUTES[node.op_type]} - {attribute.name for attribute in node.proto.attribute}
    ]
    if omitting:
        review.warnings.append(
            "Pulsar2 6.0 is reported to crash where alpha, largest or sorted is left to its default, as in "
            f"{shortened(rules.labels(omitting))}"
        )
