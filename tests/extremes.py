"""The property that a rewrite must have: it gives the source's results on large, tiny, empty and non-finite values.

`faults_at_extremes` needs only an example, a small model with a feed. All else is derived from that, with a fixed seed.
"""

import warnings
from contextlib import suppress
from copy import deepcopy

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.oracle import run

_SCALES = {"large": (1e8, 300), "huge": (1e30, 2e4), "tiny": (1e-8, 1e-3)}
"""Factors for float32, and for float16."""
_CRASH_ON_EMPTY = ("Einsum", "RNN", "GRU", "LSTM", "FusedConv", "QAttention")
"""onnxruntime itself crashes on an empty batch in these."""
_NON_FINITE = {"NaN": np.nan, "infinity": np.inf, "-infinity": -np.inf}


def extreme_feeds(feeds, seed=0):
    """The first two inputs in turn take each kind of value. Later integers stay, as they may be sizes or indices."""
    rng = np.random.default_rng(seed)
    for position, (name, array) in enumerate(list(feeds.items())[:2]):
        if not isinstance(array, np.ndarray) or array.size <= 1:  # a single number may be a length
            continue
        if array.dtype.kind in "iu" and not position:
            limits = np.iinfo(array.dtype)
            yield f"large {name}", feeds | {name: rng.integers(limits.min + 1, limits.max, array.shape, array.dtype)}
        if array.dtype not in (np.float16, np.float32, np.float64):
            continue
        kinds = {"zero": np.zeros(array.shape)}
        for kind, factors in _SCALES.items():
            kinds[kind] = rng.uniform(-3, 3, array.shape) * factors[array.dtype == np.float16]
        for kind, value in _NON_FINITE.items():
            kinds[kind] = np.array(array, np.float64)
            kinds[kind].flat[[rng.integers(array.size), -1]] = value
        for kind, values in kinds.items():
            yield f"{kind} {name}", feeds | {name: np.asarray(values, array.dtype)}


def emptied(model, feeds):
    """The model with the first axis of its first input left free, and a feed with no rows. None if it has no axis."""
    first = next(iter(feeds.values()), None)
    crashes = any(node.op_type in _CRASH_ON_EMPTY for node in model.graph.node)
    if not isinstance(first, np.ndarray) or not first.ndim or crashes:
        return None
    model, feeds = deepcopy(model), dict(feeds)
    for value in model.graph.input:
        array = feeds.get(value.name)
        if value.type.tensor_type.shape.dim and (np.ndim(array), np.shape(array)[:1]) == (first.ndim, first.shape[:1]):
            value.type.tensor_type.shape.dim[0].dim_param, feeds[value.name] = "rows", array[:0]
    for value in model.graph.output:
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    del model.graph.value_info[:]
    return model, feeds


def faults_at_extremes(model, feeds, rewrite):
    """By the kind of feed, what `rewrite(model)` gets wrong. It gives None where it declines, which is no fault."""
    if not (result := rewrite(model)) or not _in_onnxruntime(result, feeds):  # it lacks some types of some operators
        return {}
    faults = {kind: _fault(model, result, feed) for kind, feed in extreme_feeds(feeds)}
    if (empty := emptied(model, feeds)) and _in_onnxruntime(*empty) and (result := rewrite(empty[0])):
        faults["empty"] = _fault(empty[0], result, empty[1])
    return faults


def _fault(source, result, feed):
    """Each value must be onnxruntime's or that of ONNX's reference. They differ where the standard leaves it open."""
    if not (expected := _in_onnxruntime(source, feed)):
        return ""
    if not (actual := _in_onnxruntime(result, feed)):
        return "it does not run"
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, np.ndarray):
            continue
        if got.shape != wanted.shape:
            return f"shape {got.shape} for {wanted.shape}"
        right = _agrees(got, wanted)
        if not right.all() and (second := _in_reference(source, feed)) and np.shape(second[index]) == got.shape:
            right |= _agrees(got, np.asarray(second[index]))
        if not right.all():
            return f"{got[~right][0]} for {wanted[~right][0]}"
    return ""


def _agrees(got, wanted):
    if wanted.dtype.kind != "f":
        return np.asarray(got == wanted)
    tolerance, wanted = 1e-3 if got.itemsize > 2 else 2e-2, wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)  # a sum may cancel
    return np.asarray(np.isclose(got.astype(np.float64), wanted, tolerance, tolerance * scale / 100, equal_nan=True))


def _in_onnxruntime(model, feed):
    with suppress(Exception):  # its errors have no common base
        return list(run(model, feed).values())
    return None


def _in_reference(model, feed):
    with suppress(Exception), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return ReferenceEvaluator(model).run(None, feed)
    return None
