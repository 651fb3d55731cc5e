"""Choosing the range of each activation from real samples, which pass through the model one at a time."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from pipeline.data.stream import Batch, SampleStream
from pipeline.errors import BuildError
from pipeline.graph import liveness
from pipeline.graph.quantization.layers import WEIGHT_AT
from pipeline.onnx_io.weights import Array, current_store
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import calibrator
from pipeline.runtimes.ort import Unoptimized
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.steps.quantize.int8 import LARGEST_CODE
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied

Method = Literal["minmax", "percentile", "entropy"]

_PERCENTILE = 0.9999
_LEAST_SHARE_BY_ENTROPY = 0.99  # on data with few distinct values, such as pixels, the divergence alone cuts far deeper
_RANGE_BITS = 8
_remembered: ContextVar[dict[str, float]] = ContextVar("ranges")


@contextmanager
def reusing_ranges(ranges: dict[str, float]) -> Iterator[None]:
    """Take ranges from this dict, and add those measured. It must serve one model, one data set and one method."""
    token = _remembered.set(ranges)
    try:
        yield
    finally:
        _remembered.reset(token)


def calibrate(
    model: onnx.ModelProto, tensors: Sequence[str], samples: SampleStream, method: Method
) -> dict[str, float]:
    """The largest magnitude to represent in each of these tensors."""
    ranges = _remembered.get({})
    if missing := [name for name in tensors if name not in ranges]:
        with _exposing(model, missing) as path, _explained(""), Session(partial(Unoptimized, path)) as session:
            ranges |= _measure(session, missing, samples, method)
    return {name: ranges[name] for name in tensors}


def _measure(
    session: Session[Unoptimized], tensors: Sequence[str], samples: SampleStream, method: Method
) -> dict[str, float]:
    ranges, has_data = dict.fromkeys(tensors, 0.0), False
    for batch in samples.batches("calibrating on"):
        _require_finite(batch, samples)
        has_data |= any(array.size for array in batch.feed.values())
        with _explained(f" on {batch.names[0]}"):
            peaks = session.call(calibrator.peaks, batch.feed, tensors)
        for name, peak in peaks.items():
            if not math.isfinite(peak):
                raise BuildError(
                    f'the tensor "{name}" holds NaN or infinity on {batch.names[0]}, so it has no range',
                    fix="calibrate on other samples, or list the layers beside that tensor in keep_nodes",
                )
            ranges[name] = max(ranges[name], peak)
    if not has_data:
        raise BuildError(f"{samples.name} holds no data", fix="save at least one sample")
    if method != "minmax" and (limits := {name: peak for name, peak in ranges.items() if peak}):
        counts = {name: np.zeros(calibrator.BINS, np.int64) for name in limits}
        for batch in samples.batches("counting values of"):
            with _explained(f" on {batch.names[0]}"):
                histograms = session.call(calibrator.histograms, batch.feed, limits)
            for name, found in histograms.items():
                counts[name] += found
        for name, histogram in counts.items():
            bins = _bins_holding(histogram, _PERCENTILE) if method == "percentile" else _bins_by_entropy(histogram)
            ranges[name] *= bins / calibrator.BINS
    return {name: _coarse(value) for name, value in ranges.items()}


@contextmanager
def _exposing(model: onnx.ModelProto, tensors: Sequence[str]) -> Iterator[Path]:
    """A complete copy of the model up to its last layer. What follows, such as a TensorRT plug-in, need not run."""
    copy, wanted = deepcopy(model), set(tensors)
    layers = [node for node in copy.graph.node if node.op_type in WEIGHT_AT and wanted.intersection(node.input)]
    liveness.expose(copy, [*tensors, *(node.output[0] for node in layers)], prune=True)
    folder = current_store().folder
    with tempfile.TemporaryDirectory(prefix=TRIAL_PREFIX, suffix=".part", dir=folder) as name:
        path = Path(name, "model.onnx").absolute()
        write_model(copy, folder, path)
        yield path


def _require_finite(batch: Batch, samples: SampleStream) -> None:
    for name, array in batch.feed.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise BuildError(f'"{name}" in {samples.name} holds NaN or infinity', fix="calibrate on finite values")


@contextmanager
def _explained(on_sample: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        fix = "see that the model runs on the calibration samples" if error.loaded else "leave calibration out"
        raise BuildError(f"calibration fails{on_sample}: {error.what}", details=error.details, fix=fix) from None
    except ChildDied as ending:
        raise BuildError(
            f"onnxruntime {ending} while calibrating{on_sample}",
            fix="calibrate on smaller samples; or, if it needs more time, raise ZOOMAKE_TIMEOUT",
        ) from None


def _bins_holding(histogram: Array, share: float) -> int:
    return int(np.searchsorted(np.cumsum(histogram), share * histogram.sum())) + 1


def _bins_by_entropy(histogram: Array) -> int:
    """The cut that loses the least information, as the Kullback-Leibler divergence measures it."""
    least = max(_bins_holding(histogram, _LEAST_SHARE_BY_ENTROPY), LARGEST_CODE + 1)
    return min(range(len(histogram), least - 1, -8), key=lambda bins: _divergence(histogram, bins))


def _divergence(histogram: Array, bins: int) -> float:
    """Between the values clipped at `bins`, and those below it with each code's count spread over its bins."""
    inside = histogram[:bins].astype(np.float64)
    clipped = inside.copy()
    clipped[-1] += histogram[bins:].sum()
    used = clipped > 0
    codes = np.arange(bins) * (LARGEST_CODE + 1) // bins
    spread = (np.bincount(codes, inside) / np.maximum(np.bincount(codes, used), 1))[codes]
    true, coded = clipped[used], np.maximum(spread[used], 1e-4)
    return float((true / true.sum() * np.log(true / true.sum() / (coded / coded.sum()))).sum())


def _coarse(value: float) -> float:
    """Round up to a few bits. Processors differ in an activation's last bits, which then seldom reach the artifact."""
    fraction, exponent = math.frexp(value)
    # The slack is for values such as 1 and 6, which lie on the grid and which rounding may just exceed.
    return math.ldexp(math.ceil(math.ldexp(fraction, _RANGE_BITS) - 1 / 64), exponent - _RANGE_BITS)
