"""TensorRT's rules on element types."""

from onnx import TensorProto

from pipeline.backends import cures, rules
from pipeline.backends.cures import Cure
from pipeline.backends.findings import Broken, Review
from pipeline.backends.shipment import Shipment
from pipeline.backends.survey import Site, Survey, Value, is_onnx_operator
from pipeline.backends.tables import Table
from pipeline.graph.elements import element_name, element_types
from pipeline.graph.interface import fed_inputs, type_name
from pipeline.graph.operators import MEASURING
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
_JUDGED_ELSEWHERE = {*_MISSING, TensorProto.UNDEFINED, TensorProto.UINT8, TensorProto.DOUBLE}
_CASTS = ("Cast", "CastLike")
_READS_UINT8 = (*_CASTS, *MEASURING)
_UINT8 = "TensorRT has uint8 only for the model's inputs and outputs"
_WIDEN = "cast to int32 instead, in a step of your own"


def check_types(shipment: Shipment, review: Review, survey: Survey, table: Table) -> None:
    _check_uint8(shipment, review, survey)
    _check_missing(review, survey)
    _warn_of_unlisted(review, survey, table)
    if TensorProto.DOUBLE in element_types(survey.model):
        review.warnings.append("the model has float64 tensors, which TensorRT narrows to float32 and clamps")


def _check_uint8(shipment: Shipment, review: Review, survey: Survey) -> None:
    """Blame the node where a uint8 tensor goes astray, and not all that follow it. Stored uint8 is widened on load."""
    casts = [site for site in survey.sites if site.operator in _CASTS and _writes_uint8(site)]
    inner = [site for site in casts if not site.outputs[0].is_output]
    for operator, sites in rules.grouped(inner, lambda site: site.operator).items():
        remedies = [(Cure(_WIDEN), sites)]
        if operator == "Cast":
            from pipeline.steps.remove_uint8_casts import remove_uint8_casts  # with graphsurgeon, slow to import

            remedies = cures.rehearsed(shipment, remove_uint8_casts, sites, "keeps the mask boolean", _WIDEN)
        message = f"{_UINT8}, and this {operator} makes an inner tensor of it"
        for cure, group in remedies:
            rules.refuse(review, "uint8", message, cure, group, operator)

    lawful = [survey.main[value.name] for value in fed_inputs(survey.model.graph)]
    lawful += [site.outputs[0] for site in casts if site.outputs[0].is_output]
    readers = _wrong_readers([value for value in lawful if value.element == TensorProto.UINT8])
    for operator, sites in rules.grouped(readers, lambda site: site.operator).items():
        cure = Cure("put a Cast ahead of it in a step of your own, or make a later tensor the input with extract")
        rules.refuse(review, "uint8", f"{_UINT8}, and {operator} cannot read it", cure, sites, operator)

    if quantizers := [site for site in survey.sites if site.operator == "QuantizeLinear" and _writes_uint8(site)]:
        review.warnings.append(f"TensorRT documents int8, not uint8, for {shortened(rules.labels(quantizers))}")


def _writes_uint8(site: Site) -> bool:
    return bool(site.outputs) and site.outputs[0].element == TensorProto.UINT8


def _wrong_readers(values: list[Value]) -> list[Site]:
    wrong: dict[Site, None] = {}
    for value in values:  # which grows
        for site in value.readers:
            if site.operator == "Identity" and all(output.is_output for output in site.outputs):
                values += site.outputs
            elif site.operator not in _READS_UINT8 and is_onnx_operator(site.node):
                wrong[site] = None
    return list(wrong)


def _check_missing(review: Review, survey: Survey) -> None:
    """Blame where a type enters the model: an input, a weight, or a node that reads none of it."""
    cure = "change it to int32, int64 or float32 in a step of your own, or cut that part off with extract"
    entries = [
        f'input "{value.name}" is {type_name(value.type)}'
        for value in fed_inputs(survey.model.graph)
        if not value.type.HasField("tensor_type") or value.type.tensor_type.elem_type in _MISSING
    ]
    entries += [f'"{w.name}" is {element_name(w.element)}' for w in survey.weights if w.element in _MISSING]
    if entries:
        review.broken.append(Broken("type", "TensorRT lacks the type of these tensors", cure, tuple(entries)))
    origins = [
        (site, output.element)
        for site in survey.sites
        for output in site.outputs[:1]
        if output.element in _MISSING and all(value.element != output.element for value in site.inputs)
    ]
    for (operator, element), group in rules.grouped(origins, lambda pair: (pair[0].operator, pair[1])).items():
        message = f"TensorRT has no {element_name(element)}, which this {operator} writes"
        review.broken.append(Broken("type", message, cure, tuple(site.label for site, _ in group), operator=operator))


def _warn_of_unlisted(review: Review, survey: Survey, table: Table) -> None:
    """The table's types are known to be incomplete, so a miss refuses nothing."""
    sites = (site for site in survey.sites if site.inputs and site.operator in table.operators)
    for (operator, element), group in rules.grouped(sites, lambda s: (s.operator, s.inputs[0].element)).items():
        listed = table.operators[operator].types
        if element not in _JUDGED_ELSEWHERE and element_name(element) not in listed:
            review.warnings.append(
                f"TensorRT's table lists no {element_name(element)} for {operator}, though it may well take it: "
                f"{shortened(rules.labels(group))}"
            )
