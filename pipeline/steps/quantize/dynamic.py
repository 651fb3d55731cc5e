"""Dynamic quantization, in the patterns of standard operators that onnxruntime fuses into its integer kernels."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from pipeline.graph.builder import Builder, Insertions
from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.quantization.layers import DECODING, WEIGHT_AT, Rules, Selection, Weight, WeightedLayer
from pipeline.graph.quantization.precision import Form
from pipeline.onnx_io import walk
from pipeline.steps.quantize.int8 import add_widening, round_weight, shared_channel_axis
from pipeline.steps.quantize.static import decodes_boxes


def _objection(node: Node, in_subgraph: bool) -> str:
    return DECODING if decodes_boxes(node) else ""


RULES = Rules(WEIGHT_AT, [TensorProto.FLOAT], 11, _objection)


@dataclass(frozen=True)
class _Stored:
    """A weight in INT8."""

    weight: Weight
    codes: str
    transposed: bool
    scale: str
    axis: int | None


def quantize_dynamically(selection: Selection, form: Form, *, per_channel: bool, reduce_range: bool) -> list[str]:
    """Returns the operators of the layers that go on computing in floats.

    ConvInteger takes many times as long as Conv, and OpenVINO has no fast kernel for MatMulInteger.
    """
    rewrite, floats = DynamicRewrite(selection.main), []
    for weight in selection.weights:
        products = [layer.node.op_type for layer in weight.layers if not layer.is_embedding]
        # Tokens differ widely in size, and a scale for each costs nothing to apply.
        axis = shared_channel_axis(weight) if per_channel or len(products) < len(weight.layers) else None
        if any(form == "openvino" or operator.startswith("Conv") for operator in products):
            add_widening(rewrite, weight, axis)
            floats += products
        else:
            rewrite.narrow(weight, axis, reduce_range=reduce_range)
    rewrite.quantize_inputs(selection.main)
    rewrite.finish()
    return floats


class DynamicRewrite(Insertions):
    def __init__(self, main: Scope) -> None:
        super().__init__(main)
        self._activations: dict[tuple[Scope, Tensor, bool], list[str]] = {}
        self._readers: dict[Node, tuple[Scope, Tensor, bool]] = {}

    def narrow(self, weight: Weight, axis: int | None, *, reduce_range: bool) -> None:
        codes, scale = round_weight(weight, axis, reduce_range=reduce_range)
        transposed = all(layer.transposed for layer in weight.layers)
        name = self.constant(weight.scope, f"{weight.name}_quantized", codes.T if transposed else codes)
        stored = _Stored(weight, name, transposed, self.constant(weight.scope, f"{weight.name}_scale", scale), axis)
        for layer in weight.layers:
            (self.embedding if layer.is_embedding else self.product)(layer, stored)
        if weight.has_other_readers:
            self.restore(stored)

    def embedding(self, layer: WeightedLayer, stored: _Stored) -> None:
        """Look the codes up, so that only the rows in use are widened."""
        node, after = layer.node.proto, self.after[layer.node]
        result = node.output[0]
        node.input[0] = self._codes(self.before[layer.node], stored, layer.transposed)
        node.output[0] = self.names.take(f"{result}_quantized")
        rows = after.add("Cast", node.output[0], like=f"{result}_unscaled", to=TensorProto.FLOAT)
        scale = self._scale(after, stored, (-1, 1))
        if stored.axis is not None:
            scale = after.add("Gather", scale, node.input[1], like=f"{result}_scale")
        after.add("Mul", rows, scale, output=result)

    def product(self, layer: WeightedLayer, stored: _Stored) -> None:
        node, after = layer.node.proto, self.after[layer.node]
        result, bias = node.output[0], node.input[2] if len(node.input) > 2 else ""
        factors = {attribute.name: attribute.f for attribute in node.attribute}
        values, values_scale, values_zero = self._activation(layer)
        zeros = np.zeros(() if stored.axis is None else stored.weight.shape[stored.axis], np.int8)
        zero = self.constant(stored.weight.scope, f"{stored.weight.name}_zero_point", zeros)
        node.input[:] = [values, self._codes(self.before[layer.node], stored, layer.transposed), values_zero, zero]
        node.output[0] = self.names.take(f"{result}_quantized")
        node.op_type = "MatMulInteger"
        del node.attribute[:]

        sums = after.add("Cast", node.output[0], like=f"{result}_unscaled", to=TensorProto.FLOAT)
        scales = [values_scale, self._times(layer, stored.scale, factors.get("alpha", 1))]
        scaled = [sums, after.add("Mul", *scales, like=f"{result}_scale")]
        if not bias or factors.get("beta") == 0:
            after.add("Mul", *scaled, output=result)
            return
        bias = self._times(layer, bias, factors.get("beta", 1))
        after.add("Add", after.add("Mul", *scaled, like=f"{result}_unbiased"), bias, output=result)

    def restore(self, stored: _Stored) -> None:
        """Give the weight's other readers its rounded values, so that no FP32 copy has to stay."""
        weight = stored.weight
        builder = self.redefine(weight.scope, weight.name)
        # A scale for each channel needs opset 13 here, and a Cast would be folded back into an FP32 copy.
        one = self.constant(weight.scope, f"{weight.name}_unit", np.float32(1))
        codes = builder.add(
            "DequantizeLinear", self._codes(builder, stored, False), one, like=f"{weight.name}_unscaled"
        )
        shape = tuple(-1 if at == stored.axis else 1 for at in range(len(weight.shape)))
        builder.add("Mul", codes, self._scale(builder, stored, shape), output=weight.name)

    def quantize_inputs(self, main: Scope) -> None:
        """Quantize each activation once in a graph, ahead of the first layer that reads it."""
        for node in main.all_nodes():
            if (key := self._readers.get(node)) and (outputs := self._activations.pop(key, None)):
                _, tensor, transposed = key
                builder, name = self.before[node], tensor.name
                if transposed:
                    name = builder.add("Transpose", name, like=f"{name}_transposed", perm=[1, 0])
                builder.add_with_outputs(outputs, "DynamicQuantizeLinear", name)

    def _activation(self, layer: WeightedLayer) -> list[str]:
        """The names of the codes, the scale and the zero point of the layer's input."""
        tensor = layer.node.inputs[0]
        key = self._readers[layer.node] = layer.scope, tensor, bool(walk.int_attribute(layer.node.proto, "transA"))
        if key not in self._activations:
            parts = ("quantized", "scale", "zero_point")
            self._activations[key] = [self.names.take(f"{tensor.name}_{part}") for part in parts]
        return self._activations[key]

    def _codes(self, builder: Builder, stored: _Stored, transposed: bool) -> str:
        if transposed == stored.transposed:
            return stored.codes
        return builder.add("Transpose", stored.codes, like=f"{stored.codes}_transposed", perm=[1, 0])

    def _scale(self, builder: Builder, stored: _Stored, shape: tuple[int, ...]) -> str:
        """The scale, in a shape that broadcasts."""
        if stored.axis is None or len(shape) == 1:
            return stored.scale
        sizes = self.constant(stored.weight.scope, f"{stored.scale}_shape", np.array(shape, np.int64))
        return builder.add("Reshape", stored.scale, sizes, like=f"{stored.scale}_reshaped")

    def _times(self, layer: WeightedLayer, name: str, factor: float) -> str:
        if factor == 1:
            return name
        constant = self.constant(layer.scope, f"{name}_factor", np.float32(factor))
        return self.after[layer.node].add("Mul", name, constant, like=f"{name}_scaled")
