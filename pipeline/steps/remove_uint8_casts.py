"""Keeping boolean masks BOOL: find where elements flow unchanged, group those tensors into regions, retype each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.graph.dataflow import reachable
from pipeline.graph.op_groups import MEASURING
from pipeline.graph.surgeon.editor import Editor
from pipeline.graph.surgeon.lookup import constant_value, is_op, is_standard, label, literal, writer
from pipeline.graph.surgeon.objects import call_key, function_key
from pipeline.graph.surgeon.tensor_types import stated_type
from pipeline.graph.surgeon.traversal import all_graphs
from pipeline.onnx_io.weights import Array

_FIRST, _ALL = slice(1), slice(None)
_DATA_AND_FILL = slice(0, 3, 2)

MOVERS: dict[str, tuple[int, slice]] = {
    "Compress": (9, _FIRST),
    "Concat": (4, _ALL),
    "ConcatFromSequence": (11, _FIRST),
    "Expand": (8, _FIRST),
    "Flatten": (9, _FIRST),
    "Gather": (1, _FIRST),
    "GatherElements": (11, _FIRST),
    "GatherND": (11, _FIRST),
    "Identity": (1, _FIRST),
    "Pad": (13, _DATA_AND_FILL),
    "Reshape": (5, _FIRST),
    "ReverseSequence": (10, _FIRST),
    "Scatter": (9, _DATA_AND_FILL),
    "ScatterElements": (11, _DATA_AND_FILL),
    "ScatterND": (11, _DATA_AND_FILL),
    "SequenceAt": (11, _FIRST),
    "SequenceConstruct": (11, _ALL),
    "SequenceErase": (11, _FIRST),
    "SequenceInsert": (11, slice(2)),
    "Slice": (1, _FIRST),
    "Split": (2, _FIRST),
    "SplitToSequence": (11, _FIRST),
    "Squeeze": (1, _FIRST),
    "TensorScatter": (24, slice(2)),
    "Tile": (6, _FIRST),
    "Transpose": (1, _FIRST),
    "Trilu": (14, _FIRST),
    "Unsqueeze": (1, _FIRST),
}
"""The opset from which both ONNX and onnxruntime let the operator move BOOL, and the inputs that it moves.

Where, DepthToSpace and SpaceToDepth take BOOL in ONNX, but onnxruntime has no such kernel.
"""

_INDIFFERENT = ("NonZero", "SequenceLength", *MEASURING)


@step(must_match=True)
def remove_uint8_casts(graph: gs.Graph) -> Report:
    """Keep a boolean mask BOOL where the exporter carried it as UINT8, which TensorRT refuses inside a graph.

    From each Cast of a BOOL to UINT8 the mask is followed through operators that only move data, up to a Cast,
    NonZero, Shape or Size, and all of that becomes BOOL. A mask is declined as a whole if it reaches an output of the
    model, is mixed with real bytes, or is read by any other operator, such as Add, or Where, for which onnxruntime has
    no BOOL kernel.
    """
    edit = Editor(graph)
    casts = [node for _, node in edit.nodes("Cast") if _casts_to(node, TensorProto.UINT8)]
    if not casts:
        return edit.report
    flows = Flows(graph)
    mask_casts = casts_of_masks(casts, flows, graph.opset)
    interface = set(map(id, graph.inputs + graph.outputs))
    regions = []
    obstacles: dict[int, str] = {}  # for each tensor of a region; empty where it becomes BOOL
    for cast in casts:
        if id(cast) in mask_casts and id(cast.outputs[0]) not in obstacles:
            region = region_of(cast.outputs[0], flows, mask_casts, interface)
            obstacles |= dict.fromkeys(map(id, region.tensors), region.obstacle)
            if not region.obstacle:
                regions.append(region)
                count = len(region.tensors)
                edit.report.changed.append(f"kept the mask of {label(cast)} BOOL (UINT8 tensors before: {count})")
    for cast in casts:
        if reason := obstacles.get(id(cast.outputs[0]), f'its input "{cast.inputs[0].name}" is not known to be BOOL'):
            edit.decline(cast, reason)
    _make_bool(edit, regions)
    return edit.report


class Flow(NamedTuple):
    """The elements of `tensors[position]`, an input of a node or an output of a graph, end up in `target`."""

    tensors: list[gs.Tensor]
    position: int
    target: gs.Tensor

    @property
    def source(self) -> gs.Tensor:
        return self.tensors[self.position]

    @property
    def slot(self) -> tuple[int, int]:
        return id(self.tensors), self.position


class Flows:
    """All of a model's flows. Tensors are keyed by identity."""

    def __init__(self, graph: gs.Graph) -> None:
        self.into: dict[int, list[Flow]] = defaultdict(list)
        self.out_of: dict[int, list[Flow]] = defaultdict(list)
        self.targets: dict[tuple[int, int], list[gs.Tensor]] = defaultdict(list)
        self.computed_by: dict[int, gs.Node] = {}
        """A reader to which it matters whether the tensor is BOOL or UINT8."""
        self._functions = {function_key(function): function for function in graph.functions}
        for owner in all_graphs(graph):
            for node in owner.nodes:
                self._add(node, owner.opset)

    def _add(self, node: gs.Node, opset: int) -> None:
        passed = set()
        for flow in self._flows(node, opset):
            if flow.source.name and flow.target.name:
                self.into[id(flow.target)].append(flow)
                self.out_of[id(flow.source)].append(flow)
                self.targets[flow.slot].append(flow.target)
            passed.add(flow.slot)
        if _takes_bool(node):
            passed.add((id(node.inputs), 0))
        for tensors in (node.inputs, *(subgraph.outputs for subgraph in (node.subgraphs() if node.attrs else ()))):
            for position, tensor in enumerate(tensors):
                if (id(tensors), position) not in passed:
                    self.computed_by.setdefault(id(tensor), node)

    def _flows(self, node: gs.Node, opset: int) -> Iterator[Flow]:
        if self._functions and (function := self._functions.get(call_key(node))) is not None:
            yield from _pairs(node.inputs, 0, function.inputs)
            yield from _pairs(function.outputs, 0, node.outputs)
        elif not is_standard(node):
            return
        elif node.op in MOVERS:
            since, moved = MOVERS[node.op]
            if opset >= since and node.attrs.get("reduction", "none") == "none":
                for position in range(len(node.inputs))[moved]:
                    yield from (Flow(node.inputs, position, output) for output in node.outputs)
        elif _casts_to(node, TensorProto.UINT8):
            yield from _pairs(node.inputs, 0, node.outputs)
        elif node.op == "If":
            for branch in node.subgraphs():
                yield from _pairs(branch.outputs, 0, node.outputs)
        elif node.op == "Loop" and isinstance(node.attrs.get("body"), gs.Graph):
            body = node.attrs["body"]
            yield from _pairs(node.inputs, 2, body.inputs[2:])
            yield from _pairs(body.outputs, 1, body.inputs[2:])
            yield from _pairs(body.outputs, 1, node.outputs)
        elif node.op == "Scan" and opset >= 9 and isinstance(node.attrs.get("num_scan_inputs"), int):
            for body in node.subgraphs():
                yield from _pairs(node.inputs, 0, body.inputs)
                yield from _pairs(body.outputs, 0, body.inputs[: len(body.inputs) - node.attrs["num_scan_inputs"]])
                yield from _pairs(body.outputs, 0, node.outputs)


def _pairs(tensors: list[gs.Tensor], start: int, targets: Sequence[gs.Tensor]) -> Iterator[Flow]:
    for position, target in zip(range(start, len(tensors)), targets, strict=False):
        yield Flow(tensors, position, target)


def _takes_bool(node: gs.Node) -> bool:
    """Whether the node gives the same for a BOOL first input as for its zeros and ones."""
    if node.op == "Cast":  # runtimes disagree on how to spell a BOOL
        target = node.attrs.get("to")
        return is_standard(node) and isinstance(target, int) and target != TensorProto.STRING
    return node.op in _INDIFFERENT and is_standard(node)


@dataclass
class Region:
    """UINT8 tensors that pass a mask's elements among them, and so can only become BOOL together."""

    tensors: list[gs.Tensor] = field(default_factory=list)
    constants: list[tuple[Flow, Array]] = field(default_factory=list)
    """Zeros and ones that join the mask. Others may read them too, so they are replaced and not retyped."""
    obstacle: str = ""
    """Why the region must stay UINT8, if it must."""


def casts_of_masks(casts: list[gs.Node], flows: Flows, opset: int) -> set[int]:
    """The identities of the Casts whose input is BOOL for certain; in a function, whoever calls it."""

    def sources(tensor: gs.Tensor) -> list[gs.Tensor]:
        stated = stated_type(tensor, opset)
        return [] if isinstance(stated, int) else stated or [flow.source for flow in flows.into[id(tensor)]]

    upstream = reachable((cast.inputs[0] for cast in casts), sources).values()
    dependents: dict[int, list[gs.Tensor]] = defaultdict(list)
    for tensor in upstream:
        for source in sources(tensor):
            dependents[id(source)].append(tensor)
    doubtful = [each for each in upstream if not sources(each) and stated_type(each, opset) != TensorProto.BOOL]
    not_masks = reachable(doubtful, lambda tensor: dependents[id(tensor)])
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


def _make_bool(edit: Editor, regions: list[Region]) -> None:
    """Retype the regions, and remove the Casts that then convert nothing."""
    idle: dict[int, gs.Node] = {}
    for region in regions:
        _replace_constants(region)
        for tensor in region.tensors:
            if tensor.dtype is not None:
                tensor.dtype = np.dtype(bool)
            source = writer(tensor)
            if source is not None and is_op(source, "ConstantOfShape"):
                source.attrs["value"] = gs.Constant("", source.attrs["value"].values.astype(bool))
            elif is_op(source, "Cast"):
                idle[id(source)] = source
            idle.update((id(reader), reader) for reader in tensor.outputs if _casts_to(reader, TensorProto.BOOL))
    edit.bypass(idle.values())


def _replace_constants(region: Region) -> None:
    as_bool: dict[int, gs.Constant] = {}
    # The sources are read first, because one input of a Split flows to several outputs.
    for flow, values, source in [(flow, values, flow.source) for flow, values in region.constants]:
        if id(source) not in as_bool:
            as_bool[id(source)] = gs.Constant(f"{source.name}_bool", values.astype(bool))
        flow.tensors[flow.position] = as_bool[id(source)]


def _casts_to(node: gs.Node, data_type: int) -> bool:
    return is_op(node, "Cast") and node.attrs.get("to") == data_type
