"""The rules that several backends share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import onnx

from pipeline.backends import limits
from pipeline.backends.findings import Broken, Review, StepEntry, shortened
from pipeline.backends.survey import Site, Source, Survey, inlined, is_onnx_operator, operator_nodes
from pipeline.backends.tables import Table
from pipeline.graph import declared, walk
from pipeline.graph.interface import Dimension, fed_inputs, shape_of

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

NMS_PLUGINS = ("TFLiteNMS_TRT", "EfficientNMS_TRT")
ONNXRUNTIME_DOMAINS = ("ai.onnx.ml", "com.microsoft")
REPLACE = "replace it in a step of your own, or cut it off with set_outputs (prune = true) or extract"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def labels(sites: Iterable[Site]) -> tuple[str, ...]:
    return tuple(site.label for site in sites)


def check_opset(review: Review, model: onnx.ModelProto, runtime: str, lowest: int, highest: int | None) -> None:
    version = walk.opset(model)
    nearest = max(lowest, min(version, highest or version))
    if version and version != nearest:
        bound = "later" if version < nearest else "earlier"
        review.broken.append(
            Broken(
                "opset",
                f"the model has opset {version}, and {runtime} takes opset {nearest} or {bound}",
                f"set_opset with version = {nearest}",
                steps=[{"use": "set_opset", "version": nearest}],
            )
        )


def check_domains(review: Review, model: onnx.ModelProto, runtime: str, domains: tuple[str, ...], cure: str) -> None:
    """Refuse the operators that are neither ONNX's nor in one of `domains` and their subdomains."""
    prefixes = tuple(f"{domain}." for domain in domains)

    def is_foreign(node: onnx.NodeProto) -> bool:
        if walk.is_standard(node):
            return node.op_type.endswith("_TRT")  # runtimes keep old operators of their own in this domain
        return not f"{node.domain}.".startswith(prefixes)

    foreign = filter(is_foreign, operator_nodes(inlined(model)))
    for (domain, operator), nodes in grouped(foreign, lambda node: (node.domain, node.op_type)).items():
        review.broken.append(
            Broken(
                "operator",
                f"{runtime} has no operator {f'{domain}.{operator}'.lstrip('.')}",
                'this is a TensorRT plug-in: use append_nms with kind = "onnx"' if operator in NMS_PLUGINS else cure,
                tuple(map(walk.label, nodes)),
                operator=operator,
            )
        )


def check_limits(review: Review, survey: Survey, table: Table, runtime: str) -> None:
    """Refuse the nodes that break what the table requires, and warn of those that break what it advises."""
    sites = (site for site in survey.sites if site.operator in table.operators)
    for operator, namesakes in grouped(sites, lambda site: site.operator).items():
        entry = table.operators[operator]
        for limit in (*entry.requires, *entry.advises):
            beyond = [s for s in namesakes if not limits.holds(limit, s, survey.opset) and is_onnx_operator(s.node)]
            if not beyond:
                continue
            if limit in entry.advises:
                review.warnings.append(
                    f"{runtime} documents {operator} only where {limits.in_words(limit)}, so it may refuse or "
                    f"change {shortened(labels(beyond))}"
                )
                continue
            cure: tuple[str, list[StepEntry]] = (f"export the model so that this holds, or {REPLACE}", [])
            if all(limits.folding_cures(limit, site, survey.opset) for site in beyond):
                cure = folding(survey.model, [value.source for site in beyond for value in site.inputs[1:]])
            message = f"{runtime} takes {operator} only where {limits.in_words(limit)}"
            review.broken.append(Broken("restriction", message, cure[0], labels(beyond), cure[1], operator))


def folding(model: onnx.ModelProto, sources: Sequence[Source]) -> tuple[str, list[StepEntry]]:
    """The cure, in words and as steps, for tensors that do not depend on the inputs' values."""
    after = ", after set_input_shapes" if max(sources) >= Source.SHAPES and dynamic_inputs(model) else ""
    if Source.DEFAULTS in sources:
        return f"fold_constants with freeze_inputs = true{after}", [{"use": "fold_constants", "freeze_inputs": True}]
    return f"fold_constants{after}", ["fold_constants"]


def dynamic_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    inputs = fed_inputs(model.graph)
    return [value for value in inputs if value.type.HasField("tensor_type") and not declared.is_static(value.type)]


def input_label(value: onnx.ValueInfoProto) -> str:
    shape = shape_of(value)
    return f'input "{value.name}" {"of unknown rank" if shape is None else declared.shape_text(shape)}'


def element_types(model: onnx.ModelProto) -> set[int]:
    """The element types that the model takes, stores or casts to. Any other tensor gets its type from one of these."""
    casts = (node for node in walk.nodes(model) if node.op_type == "Cast")
    return {
        *(value.type.tensor_type.elem_type for value in model.graph.input),
        *(tensor.data_type for tensor in walk.tensors(model)),
        *(attribute.i for node in casts for attribute in node.attribute if attribute.name == "to"),
    }


def guessed_shape(shape: Sequence[Dimension]) -> list[int]:
    """A first value for each free axis, for the user to correct."""
    image = len(shape) >= 3 and any(axis in (1, 3) for axis in shape)
    return [
        axis if isinstance(axis, int) else 1 if position == 0 and len(shape) > 1 else 224 if image else 128
        for position, axis in enumerate(shape)
    ]
