from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import DeclinedNode
from pipeline.graph.surgeon.lookup import is_op, label, writer
from pipeline.graph.surgeon.traversal import all_graphs
from pipeline.steps.remove_uint8_casts.flows import Flows
from pipeline.steps.remove_uint8_casts.regions import Region, casts_of_masks, region_of


@step(must_match=True)
def remove_uint8_casts(graph: gs.Graph) -> Report:
    """Keep a boolean mask BOOL where the exporter carried it as UINT8, which TensorRT refuses inside a graph.

    From each Cast of a BOOL to UINT8 the mask is followed through operators that only move data (Gather, Slice,
    Reshape, Concat and the like, If, Loop, Scan and function calls) up to the readers that take BOOL as it is: Cast,
    NonZero, Shape and Size. All of that becomes BOOL, and the Casts that no longer convert anything are removed.

    A mask is declined as a whole if it reaches an output of the model, is mixed with real bytes, or is read by any
    other operator, such as Add, or Where, for which onnxruntime has no BOOL kernel. Real bytes, such as an image, and
    the model's inputs and outputs stay as they are.
    """
    casts = [node for owner in all_graphs(graph) for node in owner.nodes if _casts_to(node, TensorProto.UINT8)]
    if not casts:
        return Report()
    flows = Flows(graph)
    mask_casts = casts_of_masks(casts, flows, graph.opset)
    interface = set(map(id, graph.inputs + graph.outputs))
    regions, changed, declined = [], [], []
    obstacles: dict[int, str] = {}  # for each tensor of a region; empty where it becomes BOOL
    for cast in casts:
        if id(cast) in mask_casts and id(cast.outputs[0]) not in obstacles:
            region = region_of(cast.outputs[0], flows, mask_casts, interface)
            obstacles |= dict.fromkeys(map(id, region.tensors), region.obstacle)
            if not region.obstacle:
                regions.append(region)
                changed.append(f"kept the mask of {label(cast)} BOOL (UINT8 tensors before: {len(region.tensors)})")
    for cast in casts:
        if reason := obstacles.get(id(cast.outputs[0]), f'its input "{cast.inputs[0].name}" is not known to be BOOL'):
            declined.append(DeclinedNode(label(cast), reason))
    return Report(changed=changed, declined=[*declined], renamed=_make_bool(graph, regions))


def _make_bool(graph: gs.Graph, regions: list[Region]) -> dict[str, str]:
    """Returns the tensors of the main graph that are gone, each with the one that is read in its place."""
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
    returned = {id(tensor) for owner in all_graphs(graph) for tensor in owner.outputs}
    for cast in idle.values():
        cast.op, cast.attrs = "Identity", {}
    tensors = [tensor for node in graph.nodes for tensor in node.outputs]
    replaced = _bypass(node for node in idle.values() if id(node.outputs[0]) not in returned)
    return {tensor.name: replaced[id(tensor)].name for tensor in tensors if id(tensor) in replaced}


def _replace_constants(region: Region) -> None:
    twins: dict[int, gs.Constant] = {}
    # The sources are read first, because one input of a Split flows to several outputs.
    for flow, values, source in [(flow, values, flow.source) for flow, values in region.constants]:
        if id(source) not in twins:
            twins[id(source)] = gs.Constant(f"{source.name}_bool", values.astype(bool))
        flow.holder[flow.position] = twins[id(source)]


def _casts_to(node: gs.Node, data_type: int) -> bool:
    return is_op(node, "Cast") and node.attrs.get("to") == data_type


def _bypass(nodes: Iterable[gs.Node]) -> dict[int, gs.Tensor]:
    """Remove nodes that only pass their first input on. None may write an output of its graph.

    Returns what is read in place of each output, by the output's identity. Unlike assigning to `Node.inputs`,
    this takes no longer for tensors with many readers.
    """
    nodes = list(nodes)
    replacements = {id(node.outputs[0]): node.inputs[0] for node in nodes}
    for key in replacements:
        trail = [key]
        while id(replacements[trail[-1]]) in replacements:
            trail.append(id(replacements[trail[-1]]))
        replacements.update(dict.fromkeys(trail, replacements[trail[-1]]))
    readers = {id(reader): reader for node in nodes for reader in node.outputs[0].outputs}
    for reader in readers.values():
        for index, tensor in enumerate(reader.inputs):
            if id(tensor) in replacements:
                list.__setitem__(reader.inputs, index, replacements[id(tensor)])
                list.append(replacements[id(tensor)].outputs, reader)
    for node in nodes:
        list.clear(node.outputs[0].outputs)
        node.outputs.clear()
    return replacements
