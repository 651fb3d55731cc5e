"""Narrowing the FP32 file that onnx2tf wrote. onnx2tf itself would fold a narrow ONNX weight back into floats."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from pipeline.backends import converters, loading
from pipeline.backends.litert import dynamic, half
from pipeline.backends.litert.flatbuffer import Graph
from pipeline.backends.litert.kept import KeptNodes
from pipeline.backends.litert.layers import DENSE, find_layers, narrow_tables
from pipeline.backends.litert.static import StaticPlan
from pipeline.backends.narrowing import Narrowing
from pipeline.data.stream import SampleStream
from pipeline.errors import BuildError
from pipeline.graph.quantization.ranges import Method
from pipeline.runtimes.calibrator import Probe
from pipeline.runtimes.litert import Probed
from pipeline.runtimes.mapping import Interface
from pipeline.runtimes.session import Session
from pipeline.steps.quantize.calibration import Calibration, Measurements


def narrow_file(
    path: Path, asked: Narrowing, kept: KeptNodes, interface: Interface, *, full_integer: bool = False
) -> None:
    """With `full_integer` and calibration, the inputs and outputs become INT8 too, and all that has such a kernel."""
    graph, parameters, before = Graph(path), asked.parameters, path.stat().st_size
    is_kept = kept.in_graph(graph).__contains__
    if asked.step == "to_fp16":
        count = half.narrow_weights(graph, is_kept)
    elif (samples := asked.samples(kept.model)) is not None:
        count = narrow_tables(graph, is_kept)
        plan = StaticPlan(graph, is_kept, full_integer=full_integer)
        calibration = _Calibration(kept.model, samples, parameters["method"], (graph, path, interface))
        plan.apply(calibration, per_channel=parameters["per_channel"])
        count += len(plan.layers)
    else:
        # Measuring a convolution's input on each run can take longer than FP32 does.
        layers = [layer for layer in find_layers(graph, is_kept).values() if layer.kind == DENSE]
        for layer in layers:
            dynamic.narrow_layer(graph, layer, per_channel=parameters["per_channel"])
        count = len(layers) + narrow_tables(graph, is_kept)
    needs_samples = asked.step == "quantize" and parameters["calibration"] is None
    remedy = "give it calibration, which convolutions need" if needs_samples else "remove the step"
    if not count:
        if parameters.get("optional"):
            return
        raise BuildError(
            f"{asked.step} found no weight that LiteRT takes in a narrower type",
            fix=f"{remedy}, or give it optional = true",
        )
    graph.compact()
    graph.write(path)
    if not kept.count:
        converters.require_narrower(asked, "LiteRT", before, path.stat().st_size, remedy)


class _Calibration(Calibration):
    """It runs the .tflite graph, whose tensors it names by their indexes."""

    def __init__(
        self, model: onnx.ModelProto, samples: SampleStream, method: Method, converted: tuple[Graph, Path, Interface]
    ) -> None:
        super().__init__(model, samples, method)
        self._known = Measurements()  # another conversion has other indexes
        self._graph, self._path, self._interface = converted

    @contextmanager
    def _session(self, probes: Collection[Probe]) -> Iterator[Session[Any]]:
        copy = self._path.with_name("exposed.tflite")
        self._graph.write(copy, exposing=[int(probe.tensor) for probe in probes])
        with loading.BackendSession(partial(Probed, copy, self._interface), "LiteRT") as session:
            yield session
