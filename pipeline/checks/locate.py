"""Finding the first tensor that differs between two files, by judging each layer alone.

Every tensor that both files have is fed to its readers with the earlier file's values. So no error is passed on, and
a layer that is wrong stands out from one that only amplifies rounding or flips a decision.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.tolerance import (
    EXACT,
    FP16,
    INT8,
    INT8_LAYER,
    Difference,
    RelativeTolerance,
    Tolerance,
    arrays_in,
    measure,
)
from pipeline.checks.transition import Transition, trace
from pipeline.graph import dataflow, operators
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.util.text import node_handle

_FP16_LIMIT = 65504


@dataclass(frozen=True)
class LayerMismatch:
    tensor: str
    node: str
    diff: Difference


@dataclass(frozen=True)
class LayerComparison:
    first: LayerMismatch | None
    """The first tensor that is beyond the tolerance."""
    covered: frozenset[str]
    """The tensors that were looked at."""
    first_lost: LayerMismatch | None = None
    """The first in which a NaN or an infinity stands against a number, with the errors passed on."""


def compare_layers(
    transitions: Sequence[Transition],
    feeds: tuple[Values, Values],
    wanted: Sequence[str],
    tolerance: Tolerance,
    *,
    lost: bool,
) -> LayerComparison:
    """Compare the layers that `wanted` depends on. `feeds` are for the file before `transitions` and for the one after.

    `lost` says that a number was lost on the way, and asks where.
    """
    before, after = transitions[0].before, transitions[-1].after
    origins = _shared(transitions, wanted)
    if not origins:
        return LayerComparison(None, frozenset())
    types, old_types = after.element_types(list(origins)), before.element_types(list(dict.fromkeys(origins.values())))
    origins = {name: origin for name, origin in origins.items() if name in types and origin in old_types}
    fetched = list(dict.fromkeys(origins.values()))
    expected = before.run([feeds[0]], fetched)[0]
    first_lost = None
    if lost:
        actual = after.run([feeds[1]], list(origins))[0]
        mismatches = _mismatches(after, origins, expected, actual, tolerance)
        first_lost = next((each for each in mismatches if each.diff.lost_number), None)
    pins = {name: _narrowed(expected[origin], types[name]) for name, origin in origins.items() if name in after.varying}
    old_pins = {origins[name]: pin.astype(old_types[origins[name]], copy=False) for name, pin in pins.items()}
    try:
        actual = after.run_pinned(feeds[1], pins, list(origins))
        if before.has_halves or after.has_halves:
            expected = before.run_pinned(feeds[0], old_pins, fetched)  # both sides start from the same rounded values
    except Refused:
        actual, pins, old_pins = after.run([feeds[1]], list(origins))[0], {}, {}
    excused, old_excused = _unstable_tensors(after, pins, tolerance), _unstable_tensors(before, old_pins, tolerance)
    judged = {name: origin for name, origin in origins.items() if name not in excused or origin not in old_excused}
    return LayerComparison(
        next(_mismatches(after, judged, expected, actual, tolerance), None), frozenset(origins), first_lost
    )


def _mismatches(
    after: ModelFile, origins: Mapping[str, str], expected: Values, actual: Values, tolerance: Tolerance
) -> Iterator[LayerMismatch]:
    own = INT8_LAYER if tolerance == INT8 else tolerance
    for name, origin in origins.items():
        if (diff := measure(expected[origin], actual[name], own)).fault:
            yield LayerMismatch(name, walk.label(after.producers[name]), diff)


def _shared(transitions: Sequence[Transition], wanted: Sequence[str]) -> dict[str, str]:
    """The computed tensors of the later file, in order, each with its counterpart in the earlier one."""
    before, after = transitions[0].before, transitions[-1].after
    nodes = dataflow.upstream(after.model.graph, wanted)
    quantized = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    origins = {}
    for node in nodes:
        for name in filter(None, node.output):
            origin = trace(transitions, name)
            if origin is None or origin in before.uncomputable:
                continue
            # A quantizer drops a Relu, gives its name to the node before, and lets the quantization cut off instead.
            former = before.producers.get(origin)
            if not (name in quantized and former and former.op_type != node.op_type):
                origins[name] = origin
    return origins


def _narrowed(value: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f" and dtype.itemsize < value.itemsize:
        limit = np.finfo(dtype).max
        value = np.where(np.isinf(value), value, np.clip(value, -limit, limit))
    with np.errstate(all="ignore"):
        return value.astype(dtype, copy=False)


def _unstable_tensors(file: ModelFile, pins: Values, tolerance: Tolerance) -> set[str]:
    """The tensors that may jump although the pinned ones are the same on both sides."""
    if tolerance == EXACT:
        return set()
    coarse = isinstance(tolerance, RelativeTolerance) and tolerance >= FP16  # then thresholds are rounded too
    loose = file.varying if coarse else file.varying - pins.keys() - file.inputs.keys()
    jumping = [node for node in file.decisions if not loose.isdisjoint(dataflow.reads(node))]
    return dataflow.downstream(file.model.graph, jumping, pins)


def overflowing_nodes(
    transitions: Sequence[Transition], samples: Sequence[Values], wanted: Sequence[str], first: str, share: float = 0.5
) -> list[str]:
    """The nodes that must stay FP32 for no value to overflow, if the steps narrowed to FP16 and that is the fault.

    `samples` are of the file before the steps, and `first` is the first tensor that differs after them. A value
    counts from this `share` of FP16's limit on, by default with room for other inputs.
    """
    before, after = transitions[0].before, transitions[-1].after
    if before.has_halves or not after.has_halves:
        return []
    nodes = dataflow.upstream(before.model.graph, filter(None, (trace(transitions, name) for name in wanted)))
    tensors = [*before.inputs, *(name for node in nodes for name in node.output if name in before.varying)]
    large = set()
    for sample in samples:
        values = before.run([only(sample, before.inputs)], tensors, keep=True)[0]
        large |= {
            name for name in tensors if any(_exceeds(each, share * _FP16_LIMIT) for each in arrays_in(values[name]))
        }
    # An unnamed node goes by its output, which narrowing may have renamed. Such a node counts as narrowed.
    wide = {
        _handle(node)
        for node in after.model.graph.node
        if after.half_types.keys().isdisjoint({*node.input, *node.output})
    }
    found = [node for node in nodes if large & {*node.input, *node.output} and _handle(node) not in wide]
    culprit = before.producers.get(trace(transitions, first) or "")
    if culprit and (any(walk.subgraphs(culprit)) or operators.function_calls(before.model)(culprit)):
        found.append(culprit)  # its inner values cannot be seen
    return list(dict.fromkeys(map(_handle, found)))


def _exceeds(array: Array, limit: float) -> bool:
    return array.dtype.kind == "f" and bool((np.isfinite(array) & (np.abs(array) > limit)).any())


def _handle(node: onnx.NodeProto) -> str:
    return node_handle(node.name, node.output)
