import math
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.declare import Report, step
from pipeline.errors import Declined
from pipeline.graph.bridge.lookup import constant_value
from pipeline.graph.bridge.values import numpy_type
from pipeline.graph.interface import element_name
from pipeline.graph.matching import ElementTypes, label, producer, rewrite_each

_FIRST_OPSET_WITH_BOUND_INPUTS = 11
# The smallest normal number and the largest finite one.
_RANGES: dict[int, tuple[float, float]] = {
    TensorProto.FLOAT16: (2.0**-14, (2 - 2.0**-10) * 2.0**15),
    TensorProto.BFLOAT16: (2.0**-126, (2 - 2.0**-7) * 2.0**127),
    TensorProto.FLOAT: (2.0**-126, (2 - 2.0**-23) * 2.0**127),
    TensorProto.DOUBLE: (2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
}


@step(changes="rounding", must_match=True)
def fold_log_exp(graph: gs.Graph, *, nodes: tuple[str, ...] = ()) -> Report:
    """Replace `Log(Clip(Exp(Clip(x, lo, hi)), floor, ceiling))` with one Clip, for an NPU that has no Log.

    Exp and Log are increasing, so up to rounding this is `Clip(x, c(lo), c(hi))`, where `c(v)` is `v` clipped to
    `log(floor)` and `log(ceiling)`. Bounds may be initializers, Constant nodes or attributes, and an omitted one is
    the type's limit. Only the Log is replaced: whatever else reads the tensors in between keeps its values.

    `nodes` names the Logs to fold (an unnamed one goes by its output), and each of them must fold. By default every
    Log is tried. A Log is declined if a bound is not constant, or if Exp can underflow or overflow where the second
    Clip does not catch it.
    """
    return rewrite_each(graph, "Log", partial(_fold, ElementTypes()), only=nodes)


def _fold(types: ElementTypes, graph: gs.Graph, log: gs.Node) -> None:
    outer = producer(log, "Clip")
    inner = producer(producer(outer, "Exp"), "Clip")
    x = inner.inputs[0]
    data_type = types.of(log.outputs[0], graph.opset)
    if data_type not in _RANGES:
        raise Declined(f'the float type of "{x.name}" is not known, and it decides where Exp underflows')
    tiny, largest = _RANGES[data_type]
    lo, hi = _bounds(inner, graph.opset, largest)
    floor, ceiling = _bounds(outer, graph.opset, largest)
    name = element_name(data_type)
    if ceiling < tiny:
        raise Declined(f"the ceiling {ceiling:g} leaves Log no normal positive number")
    if floor < tiny and lo < math.log(tiny):
        raise Declined(f"Exp underflows {name} at {lo:g}, and floor {floor:g} does not catch it")
    if floor > largest or (ceiling > largest and hi > math.log(largest)):
        raise Declined(f"Exp overflows {name} at {hi:g}, and ceiling {ceiling:g} does not catch it")

    # Nothing above touches the graph, and nothing below can decline.
    low, high = np.clip([lo, hi], math.log(max(floor, tiny)), math.log(ceiling)).tolist()
    log.op = "Clip"
    if graph.opset < _FIRST_OPSET_WITH_BOUND_INPUTS:
        log.inputs, log.attrs = [x], {"min": low, "max": high}
        return
    stem, dtype = log.outputs[0].name, numpy_type(data_type)
    log.inputs = [
        x,
        gs.Constant(f"{stem}_min", np.array(low, dtype)),
        gs.Constant(f"{stem}_max", np.array(high, dtype)),
    ]


def _bounds(clip: gs.Node, opset: int, largest: float) -> tuple[float, float]:
    """Where the bounds cross, Clip gives the upper one for every input."""
    if opset < _FIRST_OPSET_WITH_BOUND_INPUTS:
        largest = min(largest, _RANGES[TensorProto.FLOAT][1])  # attributes are FLOAT whatever the tensor is
    low, high = _bound(clip, "min", 1, -largest), _bound(clip, "max", 2, largest)
    return min(low, high), high


def _bound(clip: gs.Node, name: str, position: int, default: float) -> float:
    value = clip.attrs.get(name, default)
    if position < len(clip.inputs) and clip.inputs[position].name:
        value = constant_value(clip.inputs[position])
    if value is None or isinstance(value, gs.Node.AttributeRef):
        raise Declined(f"the {name} of {label(clip)} is not a constant")
    if np.size(value) != 1 or math.isnan(bound := float(np.ravel(value)[0])):
        raise Declined(f"the {name} of {label(clip)} is not one number")
    return bound
