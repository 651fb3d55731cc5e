"""Which operators of a .tflite graph compute in INT8."""

from collections.abc import Mapping

from pipeline.backends.litert.flatbuffer import Graph, Operator
from pipeline.backends.litert.layers import DEPTHWISE, IsKept, Layer

SAME_SCALE = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), 1),
    **dict.fromkeys(("TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "PAD", "PADV2", "MIRROR_PAD"), 2),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), 2),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"), 3),
}
"""The operators whose result has its input's scale. Here and below, each has the version that takes INT8."""
_BETWEEN_LAYERS = {
    **SAME_SCALE,
    **dict.fromkeys(("ADD", "SUB", "MUL", "CONCATENATION", "MEAN", "RELU", "RELU6", "LOGISTIC", "TANH"), 2),
    **dict.fromkeys(("HARD_SWISH", "LEAKY_RELU", "RELU_N1_TO_1"), 1),
}
VERSIONS = {
    **_BETWEEN_LAYERS,
    **dict.fromkeys(("SOFTMAX", "EXP", "BATCH_MATMUL", "SUM", "ABS", "MINIMUM", "MAXIMUM"), 2),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), 3),
    "RELU_0_TO_1": 1,
    "FULLY_CONNECTED": 6,
}
_WEIGHTLESS = VERSIONS.keys() - {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"}
_MOST_BINS = 32


def between_layers(graph: Graph, layers: Mapping[Operator, Layer], is_kept: IsKept) -> set[Operator]:
    """The layers, and the operators that lead from some to others. What follows the last ones stays in floats."""
    fed: list[Operator] = []
    codes: set[int] = set()
    inputs = {layer.input for layer in layers.values()}
    for operator in graph.operators:
        kind, read = graph.kind(operator), list(filter(graph.is_float, operator.inputs))
        # One scale holds a single number exactly, but not a mask or a factor for each channel.
        has_codes = all(each in codes or _is_single(graph, each) for each in read) and not codes.isdisjoint(read)
        # XNNPACK pads for free where a convolution directly follows, and else very slowly.
        has_codes |= kind == "PAD" and operator.outputs[0] in inputs
        if operator in layers or (kind in _BETWEEN_LAYERS and has_codes and not is_kept(operator)):
            fed.append(operator)
            codes.update(operator.outputs)
    chosen: set[Operator] = set()
    needed: set[int] = set()
    for operator in reversed(fed):
        if operator in layers or not needed.isdisjoint(operator.outputs):
            chosen.add(operator)
            needed.update(operator.inputs)
    return chosen


def everywhere(graph: Graph, layers: Mapping[Operator, Layer], is_kept: IsKept) -> set[Operator]:
    """Every operator that has an INT8 kernel, for a chip that has no floats."""
    return {
        operator
        for operator in graph.operators
        if operator in layers
        or (graph.kind(operator) in _WEIGHTLESS and graph.is_float(operator.outputs[0]) and not is_kept(operator))
    }


def decoding_boxes(graph: Graph, layers: Mapping[Operator, Layer]) -> set[Operator]:
    """The layers that average bins by their probabilities, as YOLO does to get a distance."""
    probabilities: set[int] = set()
    for operator in graph.operators:
        kind = graph.kind(operator)
        if kind == "SOFTMAX" or (kind in SAME_SCALE and not probabilities.isdisjoint(operator.inputs)):
            probabilities.update(operator.outputs)
    return {each for each, layer in layers.items() if layer.input in probabilities and layer.weight.size <= _MOST_BINS}


def slower_in_int8(graph: Graph, layers: Mapping[Operator, Layer]) -> set[Operator]:
    """The depthwise layers that make several channels of each. XNNPACK has no kernel for them in INT8."""
    depthwise = (layer for layer in layers.values() if layer.kind == DEPTHWISE)
    return {each.operator for each in depthwise if 1 < graph.tensors[each.input].shape[-1] < each.weight.shape[-1]}


def _is_single(graph: Graph, tensor: int) -> bool:
    values = graph.floats(tensor)
    return values is not None and values.size == 1
