import math

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from pipeline.api import Report, step
from pipeline.errors import Declined
from pipeline.graph.elements import element_name, numpy_type, onnx_type
from pipeline.graph.surgeon.toolkit import Editor, is_op, label, producer, writer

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
    `log(floor)` and `log(ceiling)`. Whatever else reads the tensors in between keeps its values.

    `nodes` names the Logs to fold (an unnamed one goes by its output), and each of them must fold. By default every
    Log is tried. A Log is declined if a bound is not constant, or if Exp can underflow or overflow where the second
    Clip does not catch it.
    """
    return Editor(graph).rewrite_each("Log", _fold, only=nodes)


def _fold(edit: Editor, log: gs.Node) -> None:
    outer = producer(log, "Clip")
    inner = producer(producer(outer, "Exp"), "Clip")
    x, in_attributes = inner.inputs[0], edit.opset < _FIRST_OPSET_WITH_BOUND_INPUTS
    alike = [tensor for tensor in (log.outputs[0], *inner.inputs, *outer.inputs) if tensor.name]
    dtypes = (edit.dtype(tensor, infer=False) for tensor in alike)
    data_type = next((onnx_type(dtype) for dtype in dtypes if dtype is not None), 0)
    # A function's input has no type. Bounds in attributes need none, if they are the same for every float type.
    candidates = [data_type] if data_type in _RANGES else list(_RANGES) if in_attributes else []
    results = {_folded_bounds(edit, inner, outer, candidate, in_attributes) for candidate in candidates}
    if len(results) != 1:
        raise Declined(f'the float type of "{x.name}" is not known, and it decides where Exp underflows or overflows')

    low, high = np.array(results.pop(), float if in_attributes else numpy_type(data_type))
    edit.rewrite(log, "Clip", x, min=low, max=high)


def _folded_bounds(
    edit: Editor, inner: gs.Node, outer: gs.Node, data_type: int, in_attributes: bool
) -> tuple[float, ...]:
    name, (tiny, largest) = element_name(data_type), _RANGES[data_type]
    omitted = min(largest, _RANGES[TensorProto.FLOAT][1]) if in_attributes else largest  # an attribute is FLOAT
    lo, hi = _bounds(edit, inner, data_type, omitted)
    floor, ceiling = _bounds(edit, outer, data_type, omitted)
    if ceiling < tiny:
        raise Declined(f"the ceiling {ceiling:g} leaves Log no normal positive number")
    if floor < tiny and lo < math.log(tiny):
        raise Declined(f"Exp underflows {name} at {lo:g}, and floor {floor:g} does not catch it")
    if floor > largest or (ceiling > largest and hi > math.log(largest)):
        raise Declined(f"Exp overflows {name} at {hi:g}, and ceiling {ceiling:g} does not catch it")
    return tuple(np.clip([lo, hi], math.log(max(floor, tiny)), math.log(ceiling)).tolist())


def _bounds(edit: Editor, clip: gs.Node, data_type: int, omitted: float) -> tuple[float, float]:
    """Where the bounds cross, Clip gives the upper one for every input."""
    low, high = _bound(edit, clip, "min", data_type, -omitted), _bound(edit, clip, "max", data_type, omitted)
    return min(low, high), high


def _bound(edit: Editor, clip: gs.Node, name: str, data_type: int, omitted: float) -> float:
    value = edit.argument(clip, name, omitted)
    if isinstance(value, gs.Tensor):
        value = edit.constant(value.inputs[0].inputs[0] if is_op(writer(value), "CastLike") else value)
        with np.errstate(over="ignore"):
            value = None if value is None else value.astype(numpy_type(data_type))
    if value is None or isinstance(value, gs.Node.AttributeRef):
        raise Declined(f"the {name} of {label(clip)} is not a constant")
    bound = float(np.ravel(value)[0]) if np.size(value) == 1 else math.nan
    if math.isnan(bound):
        raise Declined(f"the {name} of {label(clip)} is not one number")
    return bound
