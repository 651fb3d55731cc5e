"""The steps that may cure a model, in the order that its failure suggests."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx

from pipeline.backends import cures
from pipeline.errors import BuildError
from pipeline.graph.elements import HALVES, element_types
from pipeline.manifest.model import StepEntry
from pipeline.onnx_io import walk
from pipeline.work.messages import LOWER

_WELL_SUPPORTED_OPSETS = (13, 18)
_FEW_OPERATORS = 8
"""With more, a try for each would use up the time before fixed shapes get theirs."""
_OF_FREE_SIZES = re.compile(r"dynamic|\bstatic|symbolic|unknown (?:shape|dim|size|rank)|\bShape\b|pnnx\.Expression")
_WORD = re.compile(r"[\w./:-]*\w")

Remedy = Sequence[StepEntry]


def general_steps(model: onnx.ModelProto) -> list[StepEntry]:
    """For broken rules that name nodes or types, and propose no step that helps."""
    cut = cures.without_zipmaps(model)
    return [*(cut.steps if cut else ()), LOWER, *_to_fp32(model)]


def remedies_for(model: onnx.ModelProto, failure: BuildError | None) -> Iterator[Remedy]:
    """What the runtime's words point to comes first. Of the rest, those that keep the interface do."""
    said = " ".join([failure.what, *failure.details]) if failure else ""
    opset, folding = walk.opset(model), {"use": "fold_constants", "freeze_inputs": True}
    oldest_ir = max(onnx.helper.find_min_ir_version_for(list(model.opset_import), True), 4)
    counts = Counter(_operator(node) for node in walk.nodes(model) if node.op_type != "Constant")
    rarest_first = sorted(counts, key=counts.__getitem__)
    named = _named_operators(model, said)
    fixing = cures.fixed_shapes(model).steps if cures.dynamic_inputs(model) else ()
    fixed: list[Remedy] = [[*fixing, "fold_constants"]] if fixing else []

    yield ["repair"]
    if opset and oldest_ir < model.ir_version and re.search(r"\bIR\b|ir_version", said):
        yield [{"use": "set_opset", "version": opset, "ir_version": oldest_ir}]
    yield [LOWER]
    if foreign := [name for name in rarest_first if "." in name]:
        yield [_lowering(*foreign)]  # a runtime that lacks one of a vendor's operators names only the first
    yield from ([_lowering(name)] for name in rarest_first if name in named)
    yield ["fold_constants"]
    if _OF_FREE_SIZES.search(said) or len(counts) > _FEW_OPERATORS:
        yield from fixed
    if opset and oldest_ir < model.ir_version:
        yield [{"use": "set_opset", "version": opset, "ir_version": oldest_ir}]
    yield from ([_lowering(name)] for name in rarest_first if name not in named)
    yield from ([{"use": "set_opset", "version": each}] for each in _WELL_SUPPORTED_OPSETS if opset)
    yield [folding]
    yield from ([each] for each in _to_fp32(model))
    yield from fixed
    # Several faults may all give the same answer, such as a crash.
    yield ["repair", *fixing, folding, *map(_lowering, rarest_first)]


def _named_operators(model: onnx.ModelProto, said: str) -> set[str]:
    """Those that the text names, or whose nodes it does."""
    words = {*_WORD.findall(said), *re.findall(r"\w+", said)}
    return {_operator(node) for node in walk.nodes(model) if node.op_type in words or node.name in words}


def _operator(node: onnx.NodeProto) -> str:
    return f"{walk.plain_domain(node.domain)}.{node.op_type}".lstrip(".")


def _lowering(*operators: str) -> StepEntry:
    return {"use": LOWER, "ops": list(operators)}


def _to_fp32(model: onnx.ModelProto) -> list[StepEntry]:
    types = element_types(model)
    if onnx.TensorProto.DOUBLE in types:
        return [{"use": "to_fp32", "doubles": True}]
    return ["to_fp32"] if types.intersection(HALVES) else []
