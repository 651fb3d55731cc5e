"""FP16 weights in a .tflite graph. A CPU widens them once, when it loads the file, and computes in FP32."""

import numpy as np

from pipeline.backends.litert.flatbuffer import Graph
from pipeline.backends.litert.layers import VALUES_AT, IsKept

_FEWEST_VALUES = 256  # for a constant outside a layer; a smaller one saves less than its new operator takes
_SMALLEST, _LARGEST = 2.0**-14, 65504.0


def narrow_weights(graph: Graph, is_kept: IsKept) -> int:
    """Returns their number. One that FP16 cannot hold stays."""
    widening, widened = [], {}
    for operator in graph.operators:
        constants = {
            at: values for at, each in enumerate(operator.inputs) if (values := graph.floats(each)) is not None
        }
        # XNNPACK takes a layer only if its weight and its bias have one type.
        is_worth = graph.kind(operator) in VALUES_AT or any(each.size >= _FEWEST_VALUES for each in constants.values())
        peaks = [np.abs(values).max() for values in constants.values()]
        if not peaks or not is_worth or is_kept(operator) or not _SMALLEST <= np.max(peaks) <= _LARGEST:
            continue
        for at, values in constants.items():
            if (tensor := operator.inputs[at]) not in widened:
                halves = graph.add_constant(tensor, "_fp16", values.astype(np.float16))
                widened[tensor] = graph.add_like(tensor, "_widened", "float32")
                widening.append(graph.new_operator("DEQUANTIZE", [halves], [widened[tensor]], 3))
            operator.inputs[at] = widened[tensor]
    graph.operators = [*widening, *graph.operators]
    return len(widened)
