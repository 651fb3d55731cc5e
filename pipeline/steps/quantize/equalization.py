"""Evening out the channels of an activation, which share one range, by moving their sizes into the weights.

The convolutions that write a tensor divide each channel, and the layers that read it multiply it again. Where that
cannot be done, as after a transformer's LayerNorm, a Mul divides the channels: that is known as SmoothQuant.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.graph.index import Node, Tensor
from pipeline.graph.op_groups import MEASURING
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.calibrator import Channels, Probe
from pipeline.steps.quantize.kernels import Kernel
from pipeline.steps.quantize.placement import AVERAGING, Placement

_SCALING = AVERAGING | {"Relu", "LeakyRelu", "MaxPool", "Identity", "Add"}
"""If a channel of their inputs is multiplied by a positive number, so is that of their result."""
_LEAST_SHARE = 1 / 8
"""Of the widest channel's peak. One that the samples hardly stir may still be stirred by others."""
_LEAST_GAIN = 1.5
"""What a Mul of its own must take off the error."""


@dataclass
class Group:
    """Tensors whose channels can only be divided together."""

    tensors: list[Tensor]
    writers: list[Kernel] = field(default_factory=list)
    """If there are none, a Mul has to divide the one tensor."""
    readers: list[Kernel] = field(default_factory=list)

    def probe(self, tensor: Tensor) -> Probe:
        return Probe(tensor.name, 1) if self.writers else self.readers[0].probe


def find_groups(kernels: Mapping[Node, Kernel], placement: Placement) -> Iterator[Group]:
    seen: set[Tensor] = set()
    for node in kernels:
        if node.op_type == "Conv" and node.outputs[0] not in seen:
            group, is_closed = _connected(node.outputs[0], kernels)
            seen.update(group.tensors)
            if is_closed and group.readers:
                yield group
    for tensor, nodes in placement.readers.items():
        readers = [kernels[node] for node in nodes if node in kernels and node.op_type != "Conv"]
        is_free = tensor not in seen and tensor not in placement.held and placement.measured_at(tensor) is tensor
        if is_free and len(readers) == len(nodes):
            yield Group([tensor], readers=readers)


def equalize(group: Group, measured: Mapping[Probe, Channels]) -> Array | None:
    """Rescale the group's weights. Returns what its channels are now divided by, unless nothing is to be gained."""
    found = [measured[probe].peak for probe in map(group.probe, group.tensors) if probe in measured]
    sizes = [reader.input_sizes() for reader in group.readers]
    peaks, reach = _relative(found), _relative(sizes)
    if peaks is None or reach is None:
        return None
    if all(reader.is_depthwise for reader in group.readers):  # each channel's weights have a scale of their own
        divisors = np.maximum(peaks, _LEAST_SHARE)
    else:  # the activation and the weights each take half of the unevenness
        least = _LEAST_SHARE if group.writers else _LEAST_SHARE**2  # a transformer's outliers stand out further
        divisors = np.sqrt(np.maximum(peaks, least) / np.maximum(reach, _LEAST_SHARE))
    rounded: Array = np.exp2(np.rint(4 * np.log2(divisors / divisors.max())) / 4).astype(np.float32)
    noise = (peaks / rounded).max() * np.linalg.norm(reach * rounded)
    if not group.writers and np.linalg.norm(reach) < _LEAST_GAIN * noise:
        return None
    for writer in group.writers:
        writer.divide_outputs(rounded)
    for reader in group.readers:
        reader.multiply_inputs(rounded)
    return rounded


def _relative(arrays: list[Array]) -> Array | None:
    """For each channel, the largest share that it has of any array's largest entry."""
    shares = [array / array.max() for array in arrays if array.max() > 0]
    return np.max(shares, axis=0) if shares else None


def _connected(start: Tensor, kernels: Mapping[Node, Kernel]) -> tuple[Group, bool]:
    """The group, and whether only its own layers would notice that its channels are divided."""
    group, is_closed = Group([start]), True
    for tensor in group.tensors:  # it grows meanwhile
        producer, linked = tensor.producer, []
        if producer and producer in kernels and producer.op_type == "Conv":
            group.writers.append(kernels[producer])
        elif producer and _scales(producer):
            linked += producer.inputs
        else:
            is_closed = False
        for node in dict.fromkeys(tensor.consumers):
            if _scales(node):
                linked += node.outputs
            elif node in kernels and tensor not in node.inputs[1:] and _reads_channels(node, tensor):
                group.readers.append(kernels[node])
            elif node.standard_op not in MEASURING:
                is_closed = False
        is_closed &= not tensor.is_model_output
        group.tensors += [each for each in dict.fromkeys(linked) if each not in group.tensors]
    are_alike = len({writer.result_form for writer in group.writers}) == 1  # else an Add broadcasts
    return group, is_closed and are_alike


def _scales(node: Node) -> bool:
    if node.standard_op == "Flatten":
        before = node.inputs[0].producer
        is_pooled = bool(before and before.standard_op == "GlobalAveragePool")
        is_read_whole = all(each.op_type in ("Gemm", "MatMul") for each in node.outputs[0].consumers)
        return is_pooled and is_read_whole and (not node.proto.attribute or walk.int_attribute(node.proto, "axis") == 1)
    return node.standard_op in _SCALING and len(node.outputs) == 1


def _reads_channels(node: Node, tensor: Tensor) -> bool:
    return node.op_type == "Conv" or bool(tensor.producer and tensor.producer.standard_op == "Flatten")
