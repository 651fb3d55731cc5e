"""INT8 weights for layers that take and give floats. LiteRT quantizes their input on each run."""

from pipeline.backends.litert.flatbuffer import Graph
from pipeline.backends.litert.layers import DENSE, Layer, rounded

_VERSIONS = {DENSE: 12, "CONV_2D": 5}


def narrow_layer(graph: Graph, layer: Layer, *, per_channel: bool) -> None:
    stored = layer.operator.inputs[1]
    codes, scale = rounded(layer.weight, layer.axis if per_channel else None)
    # The fast kernels want a scale for each channel, even where all are the same.
    scales = scale.ravel().repeat(1 if per_channel else len(codes))
    weight = graph.set_scale(graph.add_constant(stored, "_int8", codes), scales)
    layer.rewire(layer.input, weight, graph.add_constant(stored, "_bias", layer.bias))
    if layer.kind == DENSE:
        layer.operator.builtinOptions.asymmetricQuantizeInputs = True
    graph.raise_version(layer.operator, _VERSIONS[layer.kind])
