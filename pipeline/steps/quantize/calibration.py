"""Choosing the range of each activation from real samples, which pass through the model one at a time."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from pipeline.data.stream import Batch, SampleStream
from pipeline.errors import BuildError
from pipeline.graph import liveness
from pipeline.graph.quantization.layers import WEIGHT_AT
from pipeline.graph.quantization.ranges import RANGE_BITS, Method, Range, choose_range, coarse
from pipeline.onnx_io.weights import Array, current_store
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import calibrator
from pipeline.runtimes.calibrator import Channels, Probe
from pipeline.runtimes.ort import Unoptimized
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied


@dataclass
class Measurements:
    """What is known of one model on one data set."""

    channels: dict[Probe, Channels] = field(default_factory=dict)
    histograms: dict[tuple[Probe, bytes], Array] = field(default_factory=dict)
    """By the limits up to which they count."""


_remembered: ContextVar[Measurements] = ContextVar("measurements")


@contextmanager
def reusing(measurements: Measurements) -> Iterator[None]:
    """Take what these hold, and add what is measured."""
    token = _remembered.set(measurements)
    try:
        yield
    finally:
        _remembered.reset(token)


class Calibration:
    """It runs the model whenever it is asked for something new, so the model must stay as it is."""

    def __init__(self, model: onnx.ModelProto, samples: SampleStream, method: Method) -> None:
        self._model, self._samples, self._method = model, samples, method
        self._known = _remembered.get(Measurements())

    def channels(self, probes: Collection[Probe]) -> dict[Probe, Channels]:
        if missing := [probe for probe in dict.fromkeys(probes) if probe not in self._known.channels]:
            self._known.channels |= self._measure(missing)
        return {probe: self._known.channels[probe] for probe in probes}

    def ranges(self, divisors: Mapping[Probe, Array]) -> dict[Probe, Range]:
        """The range of each tensor, once its channels are divided by these numbers."""
        whole = {
            probe: Range(float((found.low / divisors[probe]).min()), float((found.high / divisors[probe]).max()))
            for probe, found in self.channels(divisors).items()
        }
        limits = {probe: found.peak * divisors[probe] for probe, found in whole.items() if found.peak}
        histograms = {} if self._method == "minmax" else self._histograms(limits)
        return {probe: choose_range(found, histograms.get(probe), self._method) for probe, found in whole.items()}

    def _measure(self, probes: Sequence[Probe]) -> dict[Probe, Channels]:
        measured: dict[Probe, Channels] = {}
        has_data = False
        with self._session(probes) as session:
            for batch in self._samples.batches("calibrating on"):
                _require_finite(batch, self._samples)
                has_data |= any(array.size for array in batch.feed.values())
                with _explained(f" on {batch.names[0]}"):
                    found = session.call(calibrator.channels, batch.feed, probes)
                for probe, channels in found.items():
                    if not np.isfinite(channels.peak).all():
                        raise BuildError(
                            f'the tensor "{probe.tensor}" holds NaN or infinity on {batch.names[0]}, '
                            "so it has no range",
                            fix="calibrate on other samples, or list the layers beside that tensor in keep_nodes",
                        )
                    measured[probe] = measured[probe].joined(channels) if probe in measured else channels
        if not has_data:
            raise BuildError(f"{self._samples.name} holds no data", fix="save at least one sample")
        return {probe: _coarse_channels(channels) for probe, channels in measured.items()}

    def _histograms(self, limits: Mapping[Probe, Array]) -> dict[Probe, Array]:
        known, keys = self._known.histograms, {probe: (probe, limit.tobytes()) for probe, limit in limits.items()}
        if missing := {probe: limit for probe, limit in limits.items() if keys[probe] not in known}:
            counts = {probe: np.zeros(calibrator.BINS, np.int64) for probe in missing}
            with self._session(missing) as session:
                for batch in self._samples.batches("counting values of"):
                    with _explained(f" on {batch.names[0]}"):
                        found = session.call(calibrator.histograms, batch.feed, missing)
                    for probe, histogram in found.items():
                        counts[probe] += histogram
            known |= {keys[probe]: histogram for probe, histogram in counts.items()}
        return {probe: known[key] for probe, key in keys.items()}

    @contextmanager
    def _session(self, probes: Collection[Probe]) -> Iterator[Session[Unoptimized]]:
        tensors = [probe.tensor for probe in probes]
        with _exposing(self._model, tensors) as path, _explained(""), Session(partial(Unoptimized, path)) as session:
            yield session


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


def _coarse_channels(found: Channels) -> Channels:
    low, high = -coarse(-found.low), coarse(found.high)
    step = np.maximum(high - low, np.finfo(np.float32).tiny) / (1 << RANGE_BITS + 2)
    return Channels(low, high, np.rint(found.mean / step) * step, 1)
