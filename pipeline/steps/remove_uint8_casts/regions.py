"""The UINT8 tensors that share a mask's elements, and whether they can all be BOOL."""

from collections import defaultdict
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.graph.surgeon.lookup import constant_value, is_op, label, literal, writer
from pipeline.graph.surgeon.typing_rules import stated_type
from pipeline.onnx_io.weights import Array
from pipeline.steps.remove_uint8_casts.flows import Flow, Flows


@dataclass
class Region:
    tensors: list[gs.Tensor] = field(default_factory=list)
    constants: list[tuple[Flow, Array]] = field(default_factory=list)
    """Zeros and ones that join the mask. Others may read them too, so they are replaced and not retyped."""
    obstacle: str = ""


def casts_of_masks(casts: list[gs.Node], flows: Flows, opset: int) -> set[int]:
    """The identities of the Casts whose input is BOOL for certain; in a function, whoever calls it."""
    pending = [cast.inputs[0] for cast in casts]
    seen = set(map(id, pending))
    dependents: dict[int, list[int]] = defaultdict(list)
    doubtful = []
    while pending:
        tensor = pending.pop()
        stated = stated_type(tensor, opset)
        sources = [] if isinstance(stated, int) else stated or [flow.source for flow in flows.into[id(tensor)]]
        if not sources and stated != TensorProto.BOOL:
            doubtful.append(id(tensor))
        for source in sources:
            dependents[id(source)].append(id(tensor))
            if id(source) not in seen:
                seen.add(id(source))
                pending.append(source)
    for key in doubtful:
        doubtful += dependents.pop(key, ())
    not_masks = set(doubtful)
    return {id(cast) for cast in casts if id(cast.inputs[0]) not in not_masks}


def region_of(start: gs.Tensor, flows: Flows, mask_casts: set[int], interface: set[int]) -> Region:
    """Every tensor that must have the type of `start`. `interface` holds the model's inputs and outputs."""
    region, seen = Region([start]), {id(start)}
    for tensor in region.tensors:
        neighbours = [flow.target for flow in flows.out_of[id(tensor)]]
        from_mask = id(writer(tensor)) in mask_casts
        for flow in () if from_mask else flows.into[id(tensor)]:
            values = None if id(writer(flow.source)) in mask_casts else constant_value(flow.source)
            if values is not None and _is_binary(values):
                region.constants.append((flow, values))
                neighbours += flows.targets[flow.slot]
            else:
                neighbours.append(flow.source)
        for neighbour in neighbours:
            if id(neighbour) not in seen:
                seen.add(id(neighbour))
                region.tensors.append(neighbour)
        region.obstacle = region.obstacle or _obstacle(tensor, flows, interface)
    return region


def _obstacle(tensor: gs.Tensor, flows: Flows, interface: set[int]) -> str:
    if id(tensor) in interface:
        return f'the mask shares its type with "{tensor.name}", an input or output of the model'
    if not flows.into[id(tensor)] and not _is_binary_fill(writer(tensor)):
        return f'the mask is mixed with "{tensor.name}", which may hold more than 0 and 1'
    if (reader := flows.computed_by.get(id(tensor))) is not None:
        return f'{label(reader)} reads "{tensor.name}" and cannot take it as BOOL'
    return ""


def _is_binary_fill(node: gs.Node | None) -> bool:
    value = literal(node) if is_op(node, "ConstantOfShape") else None
    return value is not None and _is_binary(value.values)


def _is_binary(values: Array) -> bool:
    return values.dtype.kind in "fiu" and bool(((values == 0) | (values == 1)).all())
