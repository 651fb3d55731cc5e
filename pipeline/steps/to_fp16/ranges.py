"""Finding the constants that FP16 cannot hold, and following them to where they stop mattering.

Clamping such a constant would change the results, and narrowing it gives an infinity or a zero, and then NaN from
0 * inf or 0 / 0. So it stays FP32, with the nodes that carry it. An attention mask's -3.4e38 is carried as far as the
Softmax, and a normalization's 1e-12 as far as the division.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.graph.op_groups import CASTS, MOVING
from pipeline.onnx_io.weights import Array

_OVERFLOW = 65520.0  # the smallest value that rounds to infinity
_SMALLEST_NORMAL = 2.0**-14
_FEW_VALUES = 8
_CHUNK_VALUES = 1 << 18

_BOUNDED = {"Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Sign", "Sin", "Cos", "Atan"}
_BOUNDED |= {"Log", "Attention"}
_NORMALIZING = {f"{op_type}Normalization" for op_type in ("Batch", "Instance", "Layer", "Group", "RMS", "Lp")}
KEEPING_VALUES = MOVING | CASTS
_SCALING = {"Mul", "Div", "MatMul", "Gemm", "Conv", "Neg", "Abs", "Relu", "Concat", "ReduceSum", "ReduceMean"}
_POWERS = {"Sqrt", "Pow", "Reciprocal"}
_ADDED_AT = dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LSTM", "GRU", "RNN", *_NORMALIZING), 2)


class Risk(enum.IntEnum):
    """How a tensor's values may leave the range of FP16."""

    NONE = 0
    NEAR_ZERO = 1
    """It can be as small as a tiny constant, like a variance plus its epsilon."""
    TINY = 2
    HUGE = 3


@dataclass(frozen=True, slots=True)
class Fact:
    """What is known of a tensor without running the model."""

    type: int = 0
    risk: Risk = Risk.NONE
    constant: bool = False
    size: bool = False
    """It is computed from shapes. FP16 counts exactly only up to 2048."""
    low: float = -math.inf
    high: float = math.inf


def measure(data_type: int, array: Array) -> Fact:
    """The range and the risk of a constant. FP16 holds infinities and NaN, so they do not count."""
    values = array.reshape(-1)
    low = high = 0.0
    for start in range(0, len(values), _CHUNK_VALUES):
        chunk = values[start : start + _CHUNK_VALUES]
        least, most = float(chunk.min()), float(chunk.max())
        if not math.isfinite(least - most):
            finite = chunk[np.isfinite(chunk)]
            least, most = float(finite.min(initial=0)), float(finite.max(initial=0))
        low, high = min(low, least), max(high, most)
    if max(-low, high) >= _OVERFLOW:
        return Fact(data_type, Risk.HUGE, constant=True, low=low, high=high)
    # In a large weight, a few tiny values drown in the rounding of the others.
    significant = values.tolist() if len(values) <= _FEW_VALUES else [max(-low, high)]
    risk = Risk.TINY if any(map(_underflows, significant)) else Risk.NONE
    return Fact(data_type, risk, constant=True, low=low, high=high)


def _underflows(value: float) -> bool:
    return 0 < abs(value) < _SMALLEST_NORMAL and abs(float(np.float16(value)) - value) > abs(value) * 2.0**-11


def input_risks(op_type: str, facts: Sequence[Fact]) -> list[Risk]:
    """The risk of each input for this operator. A bias that rounds to zero does no harm."""
    added = _ADDED_AT.get(op_type, len(facts))
    return [Risk.NONE if at >= added and fact.risk is Risk.TINY else fact.risk for at, fact in enumerate(facts)]


def risk_after(op_type: str, facts: Sequence[Fact], risks: Sequence[Risk]) -> Risk:
    """The risk of an operator's results."""
    worst = max(risks, default=Risk.NONE)
    if worst is Risk.NONE or op_type in _BOUNDED or op_type in _NORMALIZING:
        return Risk.NONE
    if op_type in KEEPING_VALUES:
        return risks[0]
    if worst is Risk.HUGE:
        if op_type == "Div" and risks[0] is not Risk.HUGE:
            return Risk.TINY
        return Risk.NONE if _is_limited(op_type, facts) else Risk.HUGE
    if worst is Risk.TINY:
        if op_type == "Div" and risks[1] is Risk.TINY:
            return Risk.HUGE
        biased = len(facts) > _ADDED_AT.get(op_type, len(facts))
        return Risk.TINY if op_type in _SCALING and not biased else Risk.NEAR_ZERO
    return Risk.NEAR_ZERO if op_type in _POWERS or (op_type == "Div" and facts[0].constant) else Risk.NONE


def _is_limited(op_type: str, facts: Sequence[Fact]) -> bool:
    """Whether the huge values are only bounds that never take effect, or are cut off by bounds."""

    def harmless_floor(fact: Fact) -> bool:
        return fact.risk is not Risk.HUGE or fact.high < _OVERFLOW

    def harmless_ceiling(fact: Fact) -> bool:
        return fact.risk is not Risk.HUGE or fact.low > -_OVERFLOW

    if op_type == "Clip":
        value, floor, ceiling = [*facts, Fact(), Fact()][:3]
        cut_off = floor.low > -_OVERFLOW and ceiling.high < _OVERFLOW
        return (value.risk is not Risk.HUGE or cut_off) and harmless_floor(floor) and harmless_ceiling(ceiling)
    return op_type in ("Max", "Min") and all(map(harmless_floor if op_type == "Max" else harmless_ceiling, facts))
