"""The operators of a .tflite graph that have a weight, and rounding that weight to INT8."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from pipeline.backends.litert.flatbuffer import Graph, Operator
from pipeline.onnx_io.weights import Array

DENSE, DEPTHWISE = "FULLY_CONNECTED", "DEPTHWISE_CONV_2D"
LARGEST_CODE = 127
VALUES_AT = {"CONV_2D": (0, 1, 2), DEPTHWISE: (0, 1, 2), DENSE: (0, 1, 2), "TRANSPOSE_CONV": (2, 1, 3)}
"""Of the input, the weight and the bias, among an operator's inputs."""
_SMALLEST_EMBEDDING, _SMALLEST_TABLE = 16, 256  # a smaller one holds anchors or coordinates

IsKept = Callable[[Operator], bool]


@dataclass(eq=False)
class Layer:
    operator: Operator
    kind: str
    weight: Array
    """Its last axis is that of the input's channels."""
    bias: Array

    @property
    def input(self) -> int:
        return int(self.operator.inputs[VALUES_AT[self.kind][0]])

    @property
    def output(self) -> int:
        return int(self.operator.outputs[0])

    @property
    def axis(self) -> int:
        """That of the output's channels in the weight."""
        return 3 if self.kind == DEPTHWISE else 0

    def along_outputs(self, values: Array) -> Array:
        """A value for each output channel, in a shape that broadcasts to the weight."""
        return values.reshape([-1 if at == self.axis else 1 for at in range(self.weight.ndim)])

    def along_inputs(self, values: Array) -> Array:
        """The same for a value for each input channel. Each group of output channels reads its own."""
        outputs, width = self.weight.shape[self.axis], self.weight.shape[-1]
        if self.kind == DEPTHWISE:
            return values.repeat(outputs // len(values))
        groups = values.reshape(-1, *[1] * (self.weight.ndim - 2), width)
        return groups.repeat(outputs // len(groups), 0)

    def takes_channels(self, count: int) -> bool:
        """Whether `along_inputs` fits an input with so many channels. A dense layer may flatten its input first."""
        return self.kind != DENSE or count == self.weight.shape[-1]

    def rewire(self, values: int, weight: int, bias: int) -> None:
        inputs, positions = self.operator.inputs, VALUES_AT[self.kind]
        inputs += [-1] * (positions[2] + 1 - len(inputs))
        for at, tensor in zip(positions, (values, weight, bias), strict=True):
            inputs[at] = tensor


def find_layers(graph: Graph, is_kept: IsKept) -> dict[Operator, Layer]:
    _make_dense(graph)
    _absorb_biases(graph)
    layers = {}
    for operator in graph.operators:
        if (kind := graph.kind(operator)) not in VALUES_AT or is_kept(operator):
            continue
        values, stored, offset = ([*operator.inputs, -1][at] for at in VALUES_AT[kind])
        weight, bias = graph.floats(stored), graph.floats(offset)
        if weight is None or not graph.is_float(values) or graph.floats(values) is not None:
            continue
        if offset < 0:
            bias = np.zeros(weight.shape[3 if kind == DEPTHWISE else 0], np.float32)
        if bias is not None and np.isfinite(weight).all() and np.isfinite(bias).all():
            layers[operator] = Layer(operator, kind, weight, bias)
    return layers


def rounded(weight: Array, axis: int | None, least_scale: Array | float = 0) -> tuple[Array, Array]:
    """Symmetric codes, and their scale in a shape that broadcasts: one, or one for each entry of `axis`."""
    others = tuple(at for at in range(weight.ndim) if at != axis)
    scale = np.maximum(np.abs(weight).max(others, keepdims=True) / np.float32(LARGEST_CODE), np.float32(least_scale))
    # A channel of zeros takes any scale. One like its neighbours' keeps the kernel's multiplier in its range.
    usable = scale >= np.finfo(np.float32).tiny
    scale[~usable] = scale.max() if usable.any() else 1
    return np.rint(weight / scale).astype(np.int8), scale


def narrow_tables(graph: Graph, is_kept: IsKept) -> int:
    """Look embeddings up as INT8 codes, with a scale for each row. Returns the number of lookups."""
    operators, count = [], 0
    for operator in graph.operators:
        operators.append(operator)
        if graph.kind(operator) != "GATHER" or operator.builtinOptions.axis or is_kept(operator):
            continue
        (stored, indices), [result], table = operator.inputs, operator.outputs, graph.floats(operator.inputs[0])
        if table is None or table.ndim != 2 or table.shape[1] < _SMALLEST_EMBEDDING or table.size < _SMALLEST_TABLE:
            continue
        if not np.isfinite(table).all():
            continue
        codes, scale = rounded(table, 0)
        rows, unscaled = graph.add_like(result, "_int8", "int8"), graph.add_like(result, "_unscaled", "float32")
        scales = graph.add_like(result, "_scale", "float32")
        for shape in filter(None, (graph.tensors[scales].shape, graph.tensors[scales].shapeSignature)):
            shape[-1] = 1
        operator.inputs[0], operator.outputs[0] = graph.add_constant(stored, "_int8", codes), rows
        graph.raise_version(operator, 2)
        lookup = graph.new_operator("GATHER", [graph.add_constant(stored, "_scale", scale), indices], [scales])
        lookup.builtinOptionsType, lookup.builtinOptions = operator.builtinOptionsType, operator.builtinOptions
        product = graph.new_operator("MUL", [unscaled, scales], [result])
        product.builtinOptionsType, product.builtinOptions = schema.BuiltinOptions.MulOptions, schema.MulOptionsT()
        operators += [lookup, graph.new_operator("CAST", [rows], [unscaled]), product]
        count += 1
    graph.operators = operators
    return count


def _make_dense(graph: Graph) -> None:
    """Turn each product with a constant matrix into the operator that has INT8 kernels."""
    for at, product in enumerate(graph.operators):
        if graph.kind(product) != "BATCH_MATMUL" or product.builtinOptions.adjX:
            continue
        (values, stored), [result], matrix = product.inputs, product.outputs, graph.floats(product.inputs[1])
        if matrix is None or matrix.ndim != 2:
            continue
        weight = graph.add_constant(stored, "_dense", matrix if product.builtinOptions.adjY else matrix.T)
        dense = graph.operators[at] = graph.new_operator(DENSE, [values, weight, -1], [result], 6)
        dense.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        dense.builtinOptions = schema.FullyConnectedOptionsT()
        dense.builtinOptions.keepNumDims = True


def _absorb_biases(graph: Graph) -> None:
    """onnx2tf adds the bias of a product or of a transposed convolution apart, which would part two INT8 layers."""
    readers, absorbed = graph.readers(), set()
    for operator in graph.operators:
        kind, result = graph.kind(operator), operator.outputs[0]
        if kind not in (DENSE, "TRANSPOSE_CONV") or result in graph.outputs:
            continue
        at, options = VALUES_AT[kind][2], operator.builtinOptions
        is_bare = [*operator.inputs, -1][at] < 0 and not options.fusedActivationFunction
        if not is_bare or [graph.kind(each) for each in readers[result]] != ["ADD"]:
            continue
        [addition], shape = readers[result], graph.tensors[result].shape
        offset = addition.inputs[addition.inputs[0] == result]
        bias = graph.floats(offset)
        if bias is not None and 0 < bias.ndim <= len(shape) and bias.size == bias.shape[-1] == shape[-1]:
            operator.inputs[at:], operator.outputs = (
                [graph.add_constant(offset, "_flat", bias.ravel())],
                addition.outputs,
            )
            options.fusedActivationFunction = addition.builtinOptions.fusedActivationFunction
            graph.raise_version(operator, 4)
            absorbed.add(addition)
    graph.operators = [operator for operator in graph.operators if operator not in absorbed]
