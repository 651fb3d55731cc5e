"""Quantizing a .tflite graph to INT8, with the ranges that real samples gave."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pipeline.backends.litert import dynamic, placement
from pipeline.backends.litert.flatbuffer import Graph, Operator
from pipeline.backends.litert.layers import DENSE, DEPTHWISE, IsKept, Layer, find_layers, rounded
from pipeline.errors import BuildError
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.calibrator import Channels, Probe
from pipeline.steps.quantize.calibration import Calibration

_LARGEST_BIAS_CODE = 1 << 30
_MIXED_SCALES = 32  # the largest channel over the smallest, which then has fewer than 8 codes a side
_MOST_GAIN = 16
_SCALE_FREE_ACTIVATIONS = (0, 1)  # none, and Relu


class Grid(NamedTuple):
    """A code stands for `(code - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "Grid":
        scale = float(np.float32((high - low) / 255)) or 1 / 255
        return cls(scale, round(-128 - low / scale))


_FIXED_GRIDS = {"LOGISTIC": Grid(1 / 256, -128), "SOFTMAX": Grid(1 / 256, -128), "TANH": Grid(1 / 128, 0)}


class StaticPlan:
    """With `full_integer`, all that has a kernel is quantized, and the inputs and outputs too."""

    def __init__(self, graph: Graph, is_kept: IsKept, *, full_integer: bool) -> None:
        self._graph, self._is_kept, self._full_integer = graph, is_kept, full_integer
        self.layers = find_layers(graph, is_kept)
        unsuited = placement.decoding_boxes(graph, self.layers) | placement.slower_in_int8(graph, self.layers)
        for operator in () if full_integer else unsuited:
            del self.layers[operator]
        self._readers = graph.readers()

    def apply(self, calibration: Calibration, *, per_channel: bool) -> None:
        graph, layers = self._graph, self.layers
        place = placement.everywhere if self._full_integer else placement.between_layers
        chosen = place(graph, layers, self._is_kept)
        by_channel = {tensor for layer in layers.values() for tensor in (layer.input, layer.output)}
        probes = {
            tensor: Probe(str(tensor), -1 if tensor in by_channel else None)
            for operator in graph.operators
            for tensor in (*operator.inputs, *operator.outputs)
            if operator in chosen and graph.is_float(tensor) and graph.floats(tensor) is None
        }
        measured = calibration.channels(probes.values())
        channels = {tensor: measured[probe] for tensor, probe in probes.items()}
        if layers and not channels[next(iter(layers.values())).input].peak.any():
            raise BuildError("the first layer's input is 0 on every calibration sample", fix="calibrate on real data")
        giving_floats = [] if self._full_integer else self._giving_floats(chosen, channels)
        layers = {operator: layer for operator, layer in layers.items() if layer not in giving_floats}
        chosen = place(graph, layers, self._is_kept)
        divisors = self._equalize(layers, chosen, channels) if per_channel else {}
        ranges = calibration.ranges({probe: divisors.get(tensor, np.ones(1)) for tensor, probe in probes.items()})
        grids = {tensor: Grid.spanning(ranges[probe].low, ranges[probe].high) for tensor, probe in probes.items()}
        means = {tensor: each.mean / divisors.get(tensor, 1) for tensor, each in channels.items()}
        for layer in giving_floats:
            dynamic.narrow_layer(graph, layer, per_channel=per_channel)
        _Rewrite(graph, chosen, grids).run(layers, means, per_channel=per_channel, ports=self._full_integer)

    def _giving_floats(self, chosen: set[Operator], channels: Mapping[int, Channels]) -> list[Layer]:
        """The layers whose result is read as floats, and which one scale would harm: it has outliers, or mixes scales.

        They compute in INT8 all the same, with their input's range measured on each run.
        """

        def needs_floats(layer: Layer) -> bool:
            peaks = channels[layer.output].peak
            mixes_scales = peaks.max() > _MIXED_SCALES * peaks.min(initial=np.inf, where=peaks > 0)
            return layer.kind == DENSE or (layer.kind == "CONV_2D" and mixes_scales)

        last = (layer for layer in self.layers.values() if chosen.isdisjoint(self._readers[layer.output]))
        return list(filter(needs_floats, last))

    def _equalize(
        self, layers: Mapping[Operator, Layer], chosen: set[Operator], channels: Mapping[int, Channels]
    ) -> dict[int, Array]:
        """Enlarge the small channels between two layers, which would get few codes. Returns each tensor's divisors."""
        divisors: dict[int, Array] = {}
        for layer in layers.values():
            activation = getattr(layer.operator.builtinOptions, "fusedActivationFunction", 0)
            tensors, readers = [layer.output], []
            for tensor in tensors:
                for reader in self._readers[tensor]:
                    if reader in chosen and self._graph.kind(reader) == "PAD":
                        tensors.append(reader.outputs[0])
                    else:
                        readers.append(layers.get(reader))
            peaks = channels[layer.output].peak
            following = [each for each in readers if each and len(channels[each.input].peak) == len(peaks)]
            following = [each for each in following if each.takes_channels(len(peaks))]
            is_private = set(tensors).isdisjoint(self._graph.outputs) and len(following) == len(readers)
            if not is_private or activation not in _SCALE_FREE_ACTIVATIONS or not peaks.any():
                continue
            shares = np.where(peaks > 0, np.maximum(peaks / peaks.max(), 1 / _MOST_GAIN), 1)
            # A depthwise layer has a scale for each of these channels. Any other's weights take on what is evened out.
            power = 0.75 if all(each.kind == DEPTHWISE for each in following) else 0.25
            divisor = (shares**power).astype(np.float32)
            layer.weight, layer.bias = layer.weight / layer.along_outputs(divisor), layer.bias / divisor
            for each in following:
                each.weight = each.weight * each.along_inputs(divisor)
            divisors |= {tensor: divisor for tensor in tensors if len(channels[tensor].peak) == len(peaks)}
        return divisors


class _Rewrite:
    def __init__(self, graph: Graph, chosen: set[Operator], measured: Mapping[int, Grid]) -> None:
        self._graph, self._chosen, self._measured = graph, chosen, measured
        self._readers = graph.readers()
        self._operators: list[Operator] = []
        self._written: dict[int, Grid] = {}
        """The float tensors that now exist as codes alone."""
        self._codes: dict[tuple[int, Grid], int] = {}
        self._widened: set[int] = set()

    def run(
        self, layers: Mapping[Operator, Layer], means: Mapping[int, Array], *, per_channel: bool, ports: bool
    ) -> None:
        graph = self._graph
        for tensor in graph.inputs if ports else ():
            if tensor in self._measured:
                self._write(tensor, self._measured[tensor])
        for operator in graph.operators:
            if operator not in self._chosen:
                self._widen(operator.inputs)
            elif layer := layers.get(operator):
                self._rewrite_layer(layer, means[layer.input], per_channel)
            else:
                self._rewrite(operator)
            self._operators.append(operator)
        if ports:
            graph.replace_ports({tensor: self._codes[tensor, grid] for tensor, grid in self._written.items()})
        self._widen(graph.outputs)
        graph.operators = self._operators

    def _rewrite_layer(self, layer: Layer, means: Array, per_channel: bool) -> None:
        graph, grid, stored = self._graph, self._grid(layer.input), layer.operator.inputs[1]
        # The bias is an INT32 in units of the input's scale times the weight's, and it has to fit.
        least = layer.along_outputs(np.abs(layer.bias) / grid.scale / _LARGEST_BIAS_CODE)
        codes, scale = rounded(layer.weight, layer.axis if per_channel else None, least if per_channel else least.max())
        bias = layer.bias.astype(np.float64)
        if layer.kind != "TRANSPOSE_CONV" and layer.takes_channels(len(means)):
            # On the average input, the weights' rounding errors add up to an offset.
            errors = (codes * scale - layer.weight) * layer.along_inputs(means.astype(np.float32))
            bias -= errors.sum(tuple(at for at in range(errors.ndim) if at != layer.axis), np.float64)
        unit = scale.ravel() * np.float32(grid.scale)
        layer.rewire(
            self._read(layer.input, grid),
            graph.set_scale(graph.add_constant(stored, "_int8", codes), scale, axis=layer.axis),
            graph.set_scale(graph.add_constant(stored, "_bias", np.rint(bias / unit).astype(np.int32)), unit),
        )
        layer.operator.outputs[0] = self._write(layer.output, self._best_grid(layer.output))
        graph.raise_version(layer.operator, placement.VERSIONS[layer.kind])

    def _rewrite(self, operator: Operator) -> None:
        graph, kind = self._graph, self._graph.kind(operator)
        shared, filler = None, graph.floats(operator.inputs[-1])
        if kind in placement.SAME_SCALE:
            shared = self._grid(next(filter(graph.is_float, operator.inputs)))
        elif kind in ("CONCATENATION", "MINIMUM", "MAXIMUM"):  # each result is one of the inputs
            shared = self._measured[operator.outputs[0]]
        if kind == "PADV2" and shared and filler is not None and shared.zero_point == -128 and filler <= 0:
            # Nothing lies below 0 here, as after a Relu. XNNPACK has only the operator that pads with that.
            kind, operator.inputs = "PAD", operator.inputs[:2]
            graph.change_kind(operator, kind)
        operator.inputs = [
            self._read(tensor, shared or self._grid(tensor)) if graph.is_float(tensor) else tensor
            for tensor in operator.inputs
        ]
        fixed = shared or _FIXED_GRIDS.get(kind)
        operator.outputs = [self._write(tensor, fixed or self._best_grid(tensor)) for tensor in operator.outputs]
        graph.raise_version(operator, placement.VERSIONS[kind])

    def _grid(self, tensor: int) -> Grid:
        if (values := self._graph.floats(tensor)) is not None:
            return Grid.spanning(
                *(float(end(values, initial=0, where=np.isfinite(values))) for end in (np.min, np.max))
            )
        return self._written.get(tensor) or self._measured[tensor]

    def _best_grid(self, tensor: int) -> Grid:
        """A concatenation's inputs need its own grid, and are rounded only once if they are written in that."""
        match self._readers[tensor]:
            case [reader] if reader in self._chosen and self._graph.kind(reader) == "CONCATENATION":
                return self._measured[tensor if tensor in self._graph.outputs else reader.outputs[0]]
        return self._measured[tensor]

    def _write(self, tensor: int, grid: Grid) -> int:
        self._written[tensor] = grid
        self._codes[tensor, grid] = self._graph.set_scale(self._graph.add_like(tensor, "_int8", "int8"), *grid)
        return self._codes[tensor, grid]

    def _read(self, tensor: int, grid: Grid) -> int:
        graph = self._graph
        if (tensor, grid) not in self._codes:
            if (values := graph.floats(tensor)) is not None:
                steps = np.clip(values.astype(np.float64) / grid.scale + grid.zero_point, -128, 127)
                codes = graph.add_constant(tensor, "_int8", np.asarray(np.rint(steps), np.int8))
            else:
                source = self._codes[tensor, self._written[tensor]] if tensor in self._written else tensor
                codes = graph.add_like(tensor, f"_int8_{len(self._codes)}", "int8")
                self._operators.append(graph.new_operator("QUANTIZE", [source], [codes]))
            self._codes[tensor, grid] = graph.set_scale(codes, *grid)
        return self._codes[tensor, grid]

    def _widen(self, tensors: list[int]) -> None:
        for tensor in tensors:
            if tensor in self._written and tensor not in self._widened:
                self._widened.add(tensor)
                codes = self._codes[tensor, self._written[tensor]]
                self._operators.append(self._graph.new_operator("DEQUANTIZE", [codes], [tensor], 2))
