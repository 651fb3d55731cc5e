"""The `ax637`, `ax650` and `ax620e` backends: the rules of Pulsar2 7.0, which itself is never run here.

The vendor's limits on attributes only warn. Its own published models go past them, with Resize's nearest_mode for one.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from pipeline.backends import cures, pulsar2, rules, script
from pipeline.backends.cures import Cure
from pipeline.backends.findings import Broken, Review
from pipeline.backends.registry import CALIBRATION_FILE, PULSAR2_SCRIPT
from pipeline.backends.shipment import Shipment
from pipeline.backends.survey import Site, Source, Survey, is_onnx_operator
from pipeline.backends.tables import table
from pipeline.graph.elements import HALVES, element_name, element_types
from pipeline.util.text import shortened

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

RULES = ("opset", "static-shape", "operator", "type")

_LOWEST_OPSET = 11
_NEEDED_ATTRIBUTES = {"Elu": ("alpha",), "LeakyRelu": ("alpha",), "TopK": ("largest", "sorted")}
_CURES = {
    "NonMaxSuppression": "run NMS on the host: cut the tail off with set_outputs (prune = true)",
    **dict.fromkeys(
        ("QuantizeLinear", "DequantizeLinear"),
        'ship the float model, which Pulsar2 quantizes; or set model_type = "QuantONNX" in the option config',
    ),
}


def apply_rules(shipment: Shipment, review: Review) -> None:
    """The rules come in the order in which their cures must run."""
    config = pulsar2.config(shipment)
    survey, operators = Survey(shipment.model), table(shipment.backend)
    rules.check_opset(review, shipment.model, "Pulsar2", _LOWEST_OPSET, None)
    _check_static(shipment.model, review)
    _check_casts(shipment, survey, review)
    _check_operators(shipment, survey, review, quantized=config.get("model_type") == "QuantONNX")
    rules.check_limits(review, survey, operators, "Pulsar2")
    if halves := sorted(element_types(shipment.model).intersection(HALVES)):
        review.warnings.append(f"Pulsar2 documents no {element_name(halves[0])} tensors; to_fp32 widens them")
    if shipment.backend == "ax650":
        _warn_of_omitted_attributes(survey, review)
    if not shipment.options.get("calibration") and (missing := pulsar2.own_archives(shipment, config)):
        review.warnings.append(
            f"there is no calibration set, and Pulsar2 needs one: set the option calibration to an .npz of real "
            f"inputs, or supply {shortened(missing)} (.npy files of such inputs) where you run pulsar2.sh"
        )
    review.notes.append(operators.citation)


def write(shipment: Shipment, folder: Path) -> dict[str, str]:
    own = pulsar2.write_files(shipment, folder)
    command = script.write_script(folder / PULSAR2_SCRIPT, pulsar2.command(shipment))
    return shipment.write_model(folder) | own | command


def load(shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]:
    return {"verdict": "rules-only", "notes": ["Pulsar2 was not run: a listed operator is no promise that it compiles"]}


def deploy_hint(shipment: Shipment) -> str:
    needs = "" if shipment.options.get("calibration") else f", once {CALIBRATION_FILE} is here"
    return (
        f"# In Pulsar2's container{needs}. It writes out/compiled.axmodel; `sh {PULSAR2_SCRIPT}` does the same.\n"
        f"{script.command_text(pulsar2.command(shipment))}"
    )


def _check_static(model: onnx.ModelProto, review: Review) -> None:
    if inputs := tuple(map(rules.input_label, cures.dynamic_inputs(model))):
        message, cure = "Pulsar2 needs a size for every axis of the inputs", cures.fixed_shapes(model)
        review.broken.append(Broken("static-shape", message, cure.words, inputs, list(cure.steps)))


def _check_casts(shipment: Shipment, survey: Survey, review: Review) -> None:
    targets = table(shipment.backend).operators["Cast"].types
    casts = (site for site in survey.sites if site.operator == "Cast" and site.outputs and site.outputs[0].element)
    wrong = (site for site in casts if element_name(site.outputs[0].element) not in targets)
    groups = rules.grouped(wrong, lambda site: (site.outputs[0].element, site.source < Source.DATA))
    for (element, foldable), sites in groups.items():
        cure = Cure(f"cast to one of {', '.join(targets)} in a step of your own, or cut that part off")
        if element in HALVES:
            cure = Cure("to_fp32", ("to_fp32",))
        elif foldable:
            cure = cures.folding(shipment.model, [site.source for site in sites])
        message = f"{shipment.backend.upper()} cannot cast to {element_name(element)}"
        rules.refuse(review, "type", message, cure, sites, "Cast")


def _check_operators(shipment: Shipment, survey: Survey, review: Review, *, quantized: bool) -> None:
    listed = {*table(shipment.backend).operators, *(("QuantizeLinear", "DequantizeLinear") if quantized else ())}

    def is_listed(site: Site) -> bool:  # the vendor's own operators have no set domain
        return site.operator in listed and (is_onnx_operator(site.node) or not onnx.defs.has(site.operator))

    unlisted = (site for site in survey.sites if not is_listed(site))
    groups = rules.grouped(unlisted, lambda site: (site.operator, site.folds_from < Source.DATA))
    for (operator, foldable), sites in groups.items():
        remedies = [(Cure(_CURES.get(operator, cures.REPLACE)), sites)]
        if foldable and operator != "DequantizeLinear":
            remedies = [(cures.folding(shipment.model, [site.folds_from for site in sites]), sites)]
        elif operator == "Log":
            from pipeline.steps.fold_log_exp import fold_log_exp  # with graphsurgeon, which is slow to import

            does = "turns Clip, Exp, Clip and Log into one Clip"
            remedies = cures.rehearsed(shipment, fold_log_exp, sites, does, cures.REPLACE)
        message = f"the {shipment.backend.upper()} operator list has no {operator}, so it fails or runs on the CPU"
        for cure, group in remedies:
            rules.refuse(review, "operator", message, cure, group, operator)


def _warn_of_omitted_attributes(survey: Survey, review: Review) -> None:
    omitting = [
        site
        for site in survey.sites
        if site.operator in _NEEDED_ATTRIBUTES
        and {*_NEEDED_ATTRIBUTES[site.operator]} - {attribute.name for attribute in site.node.attribute}
    ]
    if omitting:
        review.warnings.append(
            "Pulsar2 6.0 is reported to crash where alpha, largest or sorted is left to its default, as in "
            f"{shortened(rules.labels(omitting))}"
        )
