"""Finding the first tensor that differs between two files, by judging each layer alone.

Every tensor that both files have is fed to its readers with the earlier file's values. So no error is passed on, and
a layer that is wrong stands out from one that only amplifies rounding or flips a decision.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks import flow
from pipeline.checks.link import Link, trace
from pipeline.checks.snapshot import Snapshot, Values
from pipeline.checks.tolerance import EXACT, FP16, INT8, INT8_LAYER, Gap, Grade, Tolerance, is_float, measure
from pipeline.graph import dataflow
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused


@dataclass(frozen=True)
class Finding:
    tensor: str
    node: str
    gap: Gap


@dataclass(frozen=True)
class Survey:
    first: Finding | None
    """The first tensor that is beyond the tolerance."""
    covered: frozenset[str]
    """The tensors that were looked at."""
    first_lost: Finding | None = None
    """The first in which a NaN or an infinity stands against a number, with the errors passed on."""


def survey(
    links: Sequence[Link], feeds: tuple[Values, Values], wanted: Sequence[str], tolerance: Tolerance, *, lost: bool
) -> Survey:
    """Compare the layers that `wanted` stands on. `feeds` are for the file before `links` and for the one after.

    `lost` says that a number was lost on the way, and asks where.
    """
    before, after = links[0].before, links[-1].after
    origins = _shared(links, wanted)
    if not origins:
        return Survey(None, frozenset())
    types, old_types = after.element_types(list(origins)), before.element_types(list(dict.fromkeys(origins.values())))
    origins = {name: origin for name, origin in origins.items() if name in types and origin in old_types}
    fetched = list(dict.fromkeys(origins.values()))
    expected = before.run([feeds[0]], fetched)[0]
    first_lost = None
    if lost:
        actual = after.run([feeds[1]], list(origins))[0]
        findings = _findings(after, origins, expected, actual, tolerance)
        first_lost = next((finding for finding in findings if finding.gap.lost_number), None)
    pins = {name: _narrowed(expected[origin], types[name]) for name, origin in origins.items() if name in after.varying}
    old_pins = {origins[name]: pin.astype(old_types[origins[name]], copy=False) for name, pin in pins.items()}
    try:
        actual = after.run_pinned(feeds[1], pins, list(origins))
        if any(np.float16 in (types[name], old_types[origins[name]]) for name in pins):
            expected = before.run_pinned(feeds[0], old_pins, fetched)  # both sides start from the same rounded values
    except Refused:
        actual, pins, old_pins = after.run([feeds[1]], list(origins))[0], {}, {}
    excused, old_excused = _unsteady(after, pins, tolerance), _unsteady(before, old_pins, tolerance)
    judged = {name: origin for name, origin in origins.items() if name not in excused or origin not in old_excused}
    return Survey(next(_findings(after, judged, expected, actual, tolerance), None), frozenset(origins), first_lost)


def _findings(
    after: Snapshot, origins: Mapping[str, str], expected: Values, actual: Values, tolerance: Tolerance
) -> Iterator[Finding]:
    for name, origin in origins.items():
        own = INT8_LAYER if tolerance == INT8 and name not in after.outputs else tolerance
        if (gap := measure(expected[origin], actual[name], own)).fault:
            yield Finding(name, walk.label(after.producers[name]), gap)


def _shared(links: Sequence[Link], wanted: Sequence[str]) -> dict[str, str]:
    """The computed tensors of the later file, in order, each with its counterpart in the earlier one."""
    before, after = links[0].before, links[-1].after
    nodes = dataflow.upstream(after.model.graph, wanted)
    quantized = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    origins = {}
    for node in nodes:
        for name in filter(None, node.output):
            origin = trace(links, name)
            if origin is None or origin in before.out_of_reach:
                continue
            # A quantizer drops a Relu, gives its name to the node before, and lets the quantization cut off instead.
            former = before.producers.get(origin)
            if not (name in quantized and former and former.op_type != node.op_type):
                origins[name] = origin
    return origins


def _narrowed(value: Array, dtype: np.dtype[Any]) -> Array:
    if is_float(dtype) and dtype.itemsize < value.itemsize:
        limit = np.finfo(dtype).max
        value = np.where(np.isinf(value), value, np.clip(value, -limit, limit))
    with np.errstate(all="ignore"):
        return value.astype(dtype, copy=False)


def _unsteady(snapshot: Snapshot, pins: Values, tolerance: Tolerance) -> set[str]:
    """The tensors that may jump although the pinned ones are the same on both sides."""
    nodes = list(snapshot.random_nodes)
    if tolerance != EXACT:
        coarse = isinstance(tolerance, Grade) and tolerance >= FP16  # then thresholds are rounded too
        loose = snapshot.varying if coarse else snapshot.varying - pins.keys() - snapshot.inputs.keys()
        nodes += flow.decisions(snapshot.model, loose)
    return dataflow.downstream(snapshot.model.graph, nodes, pins)
