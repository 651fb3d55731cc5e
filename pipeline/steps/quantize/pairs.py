"""Writing a static quantization as QuantizeLinear and DequantizeLinear pairs."""

import numpy as np

from pipeline.graph.builder import Builder
from pipeline.graph.fields import keep_only
from pipeline.graph.index import Node, Tensor
from pipeline.graph.quantization.layers import Selection, Weight
from pipeline.graph.quantization.precision import Form
from pipeline.graph.quantization.ranges import Range
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, read_array
from pipeline.steps.quantize.dynamic import DynamicRewrite
from pipeline.steps.quantize.folding import stored_in
from pipeline.steps.quantize.int8 import LARGEST_CODE, add_widening, round_weight, shared_channel_axis
from pipeline.steps.quantize.kernels import Kernel
from pipeline.steps.quantize.static import Plan

_LARGEST_UNSIGNED_CODE = 255
_LARGEST_BIAS_CODE = 1 << 30

Coding = tuple[np.float32, np.int8 | np.uint8]
"""A scale and a zero point."""


def write_pairs(selection: Selection, plan: Plan, form: Form, *, per_channel: bool, reduce_range: bool) -> None:
    writer = _Writer(selection, plan, form)
    for weight in selection.weights:
        writer.store(weight, per_channel=per_channel, reduce_range=reduce_range)
    writer.round_activations()
    writer.finish()
    writer.rename_equalized()


def _coding(found: Range, form: Form) -> Coding:
    """TensorRT takes only symmetric codes. With signed ones, OpenVINO is far off on a CPU without AMX."""
    if form in ("onnxruntime", "openvino"):
        scale = _scale((found.high - found.low) / _LARGEST_UNSIGNED_CODE)
        return scale, np.uint8(min(round(-found.low / float(scale)), _LARGEST_UNSIGNED_CODE))
    return _scale(found.peak / LARGEST_CODE), np.int8(0)


def _scale(step: float) -> np.float32:
    return np.float32(step if step >= np.finfo(np.float32).tiny else 1)


class _Writer(DynamicRewrite):
    def __init__(self, selection: Selection, plan: Plan, form: Form) -> None:
        super().__init__(selection.main)
        self._plan, self._form = plan, form
        self._padded: dict[Tensor, int] = {}
        """Each with its rank."""
        self._codings = {tensor: _coding(found, form) for tensor, found in plan.ranges.items()}

    def store(self, weight: Weight, *, per_channel: bool, reduce_range: bool) -> None:
        embeddings = [layer.node for layer in weight.layers if layer.is_embedding]
        products = [layer.node for layer in weight.layers if layer.node in self._plan.layers]
        axis = shared_channel_axis(weight) if per_channel and not embeddings else None
        if len(embeddings) == len(weight.layers) and self._form in ("onnxruntime", "openvino"):
            self.narrow(weight, shared_channel_axis(weight), reduce_range=reduce_range)  # with a scale for each token
            return
        if not products and not embeddings:
            add_widening(self, weight, axis)
            return
        kernel = self._plan.kernels.get(weight.layers[0].node)
        biases = {kernel.node: kernel.bias()} if kernel else _own_biases(products)
        # A runtime holds the bias in INT32, in units of the input's scale times the weight's, and it has to fit.
        needs = [_finite_sizes(bias) / self._codings[node.inputs[0]][0] for node, bias in biases.items()]
        least = (needs[0] if kernel else max((need.max(initial=0) for need in needs), default=0)) / _LARGEST_BIAS_CODE
        values = kernel.values() if kernel else None
        codes, scale = round_weight(weight, axis, reduce_range=reduce_range, least_scale=least, values=values)
        stored = self._with_whole_quads(kernel, codes) if kernel and self._form == "onnxruntime" else codes
        inputs = self._constants(weight.name, stored, scale)
        self.redefine(weight.scope, weight.name).add("DequantizeLinear", *inputs, output=weight.name, axis=axis)
        for layer in weight.layers if self._form == "onnxruntime" else ():
            if layer.node in products and layer.transposed != bool(walk.int_attribute(layer.node.proto, "transB")):
                # It finds no integer kernel behind a Transpose, and transposes the codes only once.
                builder, across = self.before[layer.node], None if axis is None else 1 - axis
                turned = builder.add("Transpose", inputs[0], like=f"{inputs[0]}_transposed", perm=[1, 0])
                like = f"{weight.name}_transposed"
                layer.node.proto.input[1] = builder.add("DequantizeLinear", turned, *inputs[1:], like=like, axis=across)
        if kernel and kernel.bias_at and values is not None:
            rounded = codes * scale.reshape([-1 if at == axis else 1 for at in range(codes.ndim)])
            biases[kernel.node] -= kernel.mean_effect(rounded - values, self._plan.means[kernel.node])
            self._store_bias(kernel.node, kernel.bias_at, biases[kernel.node], scale)
        elif not kernel and self._form == "onnxruntime":
            for node, bias in biases.items():
                if bias.ndim == 1 and scale.size in (1, bias.size):
                    self._store_bias(node, (node, 2), bias, scale)
        for node in embeddings:
            # This pair loses nothing, and lets a runtime look up the codes instead of widening the whole table.
            rows = node.outputs[0]
            if not rows.is_model_output and not any(each.standard_op in ("MatMul", "Gemm") for each in rows.consumers):
                self._hold(rows, node, (np.float32(scale), np.int8(0)))

    def _with_whole_quads(self, kernel: Kernel, codes: Array) -> Array:
        """onnxruntime's fastest convolution takes channels in fours, so an image gets a fourth, with no weight."""
        tensor, placement = kernel.node.inputs[0], self._plan.placement
        is_alone = placement.readers[tensor] == [kernel.node] and tensor not in placement.held
        if not (kernel.node.op_type == "Conv" and is_alone and kernel.groups == 1 and codes.shape[1] == 3):
            return codes
        self._padded[tensor] = codes.ndim
        keep_only(walk.graph_view(self._main.proto).value_info, lambda value: value.name != kernel.weight.name)
        return np.concatenate([codes, np.zeros_like(codes[:, :1])], 1)

    def round_activations(self) -> None:
        placement = self._plan.placement
        for tensor, node in placement.held.items():
            self._hold(tensor, node, self._codings[tensor])
        for tensor, readers in placement.readers.items():
            if tensor in placement.held:
                continue
            builder, name = self.before[next(node for node in tensor.consumers if node in readers)], tensor.name
            if tensor in self._plan.smoothed:
                factors = self.constant(self._main, f"{name}_smoothing", 1 / self._plan.smoothed[tensor])
                name = builder.add("Mul", name, factors, like=f"{name}_smoothed")
            rounded = self.names.take(f"{tensor.name}_dequantized")
            self._round_trip(builder, tensor, name, rounded, self._codings[tensor])
            for node in readers:
                inputs = node.proto.input
                count = 1 if node in self._plan.layers else len(inputs)
                inputs[:count] = [rounded if old == tensor.name else old for old in inputs[:count]]
        for node in placement.shielded:
            name = node.proto.input[0]  # the sum of one tensor is a copy that the optimizer does not see through
            node.proto.input[0] = self.before[node].add("Sum", name, like=f"{name}_in_floats")

    def rename_equalized(self) -> None:
        """They no longer hold the values of the tensors whose names they have."""
        graph = walk.graph_view(self._main.proto)
        names = {tensor.name: self.names.take(f"{tensor.name}_equalized") for tensor in self._plan.equalized}
        for node in walk.nodes_in(graph):
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        keep_only(graph.value_info, lambda value: value.name not in names)

    def _hold(self, tensor: Tensor, node: Node, coding: Coding) -> None:
        """The pair writes the tensor, in place of its node or of the Relu or Clip after that."""
        builder = self.after[node]
        if tensor in node.outputs:
            unrounded = self.names.take(f"{tensor.name}_unrounded")
            node.proto.output[node.outputs.index(tensor)] = unrounded
            self._round_trip(builder, tensor, unrounded, tensor.name, coding)
            return
        self.redefine(self._main, tensor.name)
        self._round_trip(builder, tensor, node.proto.output[0], tensor.name, coding)

    def _round_trip(self, builder: Builder, tensor: Tensor, source: str, output: str, coding: Coding) -> None:
        parameters = [
            self.constant(self._main, f"{tensor.name}_scale", coding[0]),
            self.constant(self._main, f"{tensor.name}_zero_point", coding[1]),
        ]
        codes = builder.add("QuantizeLinear", source, *parameters, like=f"{tensor.name}_quantized")
        if rank := self._padded.get(tensor):
            pads = self.constant(self._main, f"{tensor.name}_pads", np.eye(2 * rank, dtype=np.int64)[rank + 1])
            codes = builder.add("Pad", codes, pads, like=f"{tensor.name}_padded")
        builder.add("DequantizeLinear", codes, *parameters, output=output)

    def _store_bias(self, layer: Node, place: tuple[Node, int], bias: Array, weight_scale: Array) -> None:
        """onnxruntime's integer kernels need it in INT32. TensorRT takes only floats."""
        node, at = place
        name = f"{node.outputs[0].name}_bias"
        if self._form == "onnxruntime" and np.isfinite(bias).all():
            scale = self._codings[layer.inputs[0]][0] * weight_scale
            codes = np.rint(bias / np.maximum(scale, np.finfo(np.float32).tiny)).astype(np.int32)
            inputs, axis = self._constants(name, codes, scale), 0 if scale.ndim else None
            stored = self.before[node].add("DequantizeLinear", *inputs, like=name, axis=axis)
        else:
            stored = self.constant(self._main, name, bias.astype(np.float32))
        node.proto.input[at:] = [stored, *node.proto.input[at + 1 :]]

    def _constants(self, name: str, codes: Array, scale: Array) -> list[str]:
        parts = {"quantized": codes, "scale": scale}
        if codes.dtype == np.int8 and self._form != "openvino":  # which would keep four more nodes for it
            parts["zero_point"] = np.zeros(scale.shape, np.int8)
        return [self.constant(self._main, f"{name}_{part}", values) for part, values in parts.items()]


def _own_biases(layers: list[Node]) -> dict[Node, Array]:
    stored = {node: stored_in(node.inputs[2]) for node in layers if len(node.inputs) > 2}
    return {node: read_array(bias) for node, bias in stored.items() if bias is not None}


def _finite_sizes(values: Array) -> Array:
    return np.where(np.isfinite(values), np.abs(values), 0)
