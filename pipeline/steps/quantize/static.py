"""Static quantization: choosing which layers compute in integers, and the range of each activation."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.op_groups import REORDERING
from pipeline.graph.quantization.layers import DECODING, WEIGHT_AT, Rules, Selection
from pipeline.graph.quantization.precision import Form
from pipeline.graph.quantization.ranges import Range
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.calibrator import Channels, Probe
from pipeline.steps.quantize.calibration import Calibration
from pipeline.steps.quantize.equalization import equalize, find_groups
from pipeline.steps.quantize.folding import sole_reader, stored_in
from pipeline.steps.quantize.kernels import Kernel, kernels_of
from pipeline.steps.quantize.placement import Placement, ceiling_of

_FLAT_BELOW = {"HardSwish": -3.0, "Sigmoid": -10.0}
_MIXED = 16
"""Channels whose peaks differ by more than this factor do not share a range well."""


def decodes_boxes(node: Node) -> bool:
    """Whether it takes the mean of a distribution, as a YOLO head does for each side of a box."""
    before, weight = node.inputs[0].producer, node.inputs[1].constant
    while before and before.standard_op in REORDERING:
        before = before.inputs[0].producer
    if not before or before.standard_op != "Softmax" or weight is None or node.op_type == "Gather":
        return False
    return sum(size > 1 for size in weight.dims) == 1


def _objection(node: Node, in_subgraph: bool) -> str:
    if in_subgraph:
        return "inside a subgraph, where calibration cannot see"
    return DECODING if decodes_boxes(node) else ""


RULES = Rules(WEIGHT_AT, [TensorProto.FLOAT], 13, _objection)


@dataclass
class Plan:
    layers: set[Node]
    """Those that compute in integers. The others only store their weights so."""
    placement: Placement
    kernels: dict[Node, Kernel]
    means: dict[Node, Array] = field(default_factory=dict)
    """For each of `kernels`, the mean of each input channel, before it is divided."""
    ranges: dict[Tensor, Range] = field(default_factory=dict)
    equalized: list[Tensor] = field(default_factory=list)
    """The tensors whose channels come out divided."""
    smoothed: dict[Tensor, Array] = field(default_factory=dict)
    """The tensors whose channels are to be divided ahead of their pair, each with the divisors."""


def plan(
    selection: Selection,
    calibration: Calibration,
    form: Form,
    is_kept: Callable[[onnx.NodeProto], bool],
    *,
    per_channel: bool,
    floats: Collection[Node] = (),
) -> Plan:
    main = selection.main
    layers = {layer.node for layer in selection.layers if not layer.is_embedding}.difference(floats)
    if form == "onnxruntime":
        layers = set(filter(_has_kernel_in_onnxruntime, layers))
    placement = Placement(main, layers, form, {node for node in main.nodes if is_kept(node.proto)})
    kernels = {kernel.node: kernel for kernel in kernels_of(selection) if kernel.node in layers}
    groups = list(find_groups(kernels, placement)) if per_channel and form != "portable" else []
    sources = {tensor: placement.measured_at(tensor) for tensor in placement.tensors}
    probes = {tensor: Probe(tensor.name) for tensor in sources.values()}
    probes |= {kernel.node.inputs[0]: kernel.probe for kernel in kernels.values()}
    probes |= {tensor: group.probe(tensor) for group in groups for tensor in group.tensors if tensor in probes}
    heads = {node: Probe(tensor.name, 1) for tensor, node in _last_results(main, placement, layers).items()}
    measured = calibration.channels([*probes.values(), *heads.values(), *(each.probe for each in kernels.values())])
    if mixed := [node for node, probe in heads.items() if _mixes_scales(measured[probe])]:
        return plan(selection, calibration, form, is_kept, per_channel=per_channel, floats=[*floats, *mixed])

    made = Plan(layers, placement, kernels, {node: measured[kernel.probe].mean for node, kernel in kernels.items()})
    divisors: dict[Tensor, Array] = {}
    for group in groups:
        if (found := equalize(group, measured)) is not None:
            divisors |= dict.fromkeys(group.tensors, found)
            if group.writers:
                made.equalized += group.tensors
            else:
                made.smoothed[group.tensors[0]] = found
    ranges = calibration.ranges({probes[tensor]: divisors.get(tensor, np.ones(1)) for tensor in sources.values()})
    made.ranges = {tensor: _within_bounds(ranges[probes[source]], source) for tensor, source in sources.items()}
    return made


def _has_kernel_in_onnxruntime(node: Node) -> bool:
    biases = [stored_in(tensor) for tensor in node.inputs[2:] if tensor]
    has_factors = any(each.name in ("alpha", "beta") and each.f != 1 for each in node.proto.attribute)
    is_plain = all(bias is not None and len(bias.dims) == 1 and not has_factors for bias in biases)
    return is_plain and node.op_type != "ConvTranspose"


def _within_bounds(found: Range, tensor: Tensor) -> Range:
    """Codes that do the work of a Clip end at its bound, though the range was rounded up.

    None are spent on the values of which an activation makes 0.
    """
    readers = sorted(node.standard_op for node in tensor.consumers)
    if not tensor.is_model_output and (readers == ["HardSwish"] or _is_silu(tensor)):
        found = Range(max(found.low, _FLAT_BELOW[readers[-1]]), found.high)
    top = ceiling_of(tensor) or np.inf
    return Range(found.low, min(found.high, top))


def _is_silu(tensor: Tensor) -> bool:
    readers = {node.standard_op: node for node in tensor.consumers}
    is_pair = len(tensor.consumers) == 2 and readers.keys() == {"Mul", "Sigmoid"}
    return is_pair and sole_reader(readers["Sigmoid"].outputs[0]) is readers["Mul"]


def _last_results(main: Scope, placement: Placement, layers: Collection[Node]) -> dict[Tensor, Node]:
    """The rounded results of the convolutions that no other layer follows."""
    leading_on = set[Tensor]()
    for node in reversed(main.nodes):
        is_layer = node in layers or (node.standard_op.startswith("Conv") and not decodes_boxes(node))
        if is_layer or not leading_on.isdisjoint(node.outputs):
            leading_on.update(node.inputs)
    return {tensor: node for tensor, node in placement.held.items() if node in layers and tensor not in leading_on}


def _mixes_scales(channels: Channels) -> bool:
    peaks = channels.peak[channels.peak > 0]
    return bool(peaks.size and peaks.max() > _MIXED * peaks.min())
