"""Folding into a convolution what scales and shifts its channels, which would otherwise run in floats after it."""

from collections.abc import Callable

import numpy as np
import onnx

from pipeline.graph import liveness
from pipeline.graph.builder import Insertions
from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.quantization.layers import Selection
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array, read_array
from pipeline.steps.quantize.int8 import values_of


def fold_into_convolutions(
    model: onnx.ModelProto, selection: Selection, is_kept: Callable[[onnx.NodeProto], bool]
) -> list[str]:
    """Returns the operators that were folded. If there are any, `selection` is out of date."""
    main, folded = selection.main, []
    insertions, gone, replaced = Insertions(main), set(), set[str]()
    for weight in selection.weights:
        for conv in (layer.node for layer in weight.layers if layer.node.op_type == "Conv"):
            biases = [stored_in(tensor) for tensor in conv.inputs[2:] if tensor]
            if len(weight.layers) > 1 or weight.has_other_readers or None in biases:
                continue
            factor, result, chain = np.ones(weight.shape[0]), conv.outputs[0], []
            shift = sum((read_array(bias) for bias in biases if bias is not None), np.zeros(weight.shape[0]))
            while (node := sole_reader(result)) and not is_kept(node.proto):
                if not (affine := _affine(node, result, weight.shape)):
                    break
                factor, shift, result = factor * affine[0], shift * affine[0] + affine[1], node.outputs[0]
                chain.append(node)
            if not chain or not np.isfinite([factor, shift]).all():
                continue
            kernel = values_of(weight) * factor.reshape(-1, *[1] * (len(weight.shape) - 1))
            conv.proto.input[1:] = [
                insertions.constant(main, f"{weight.name}_folded", kernel.astype(np.float32)),
                insertions.constant(main, f"{weight.name}_bias", shift.astype(np.float32)),
            ]
            conv.proto.output[0] = result.name
            gone.update(chain)
            replaced.update(tensor.name for node in (conv, *chain) for tensor in node.inputs)
            folded += [node.op_type for node in chain]
    for at in reversed([at for at, node in enumerate(main.nodes) if node in gone]):
        del main.proto.node[at]
    liveness.remove_dead(model, only=replaced)
    return folded


def hide_subgraphs(main: Scope) -> None:
    """In the index, let an If or a Loop stand for the readers inside it, which nothing may be fused with."""
    holders = {inner: node for node in main.nodes for graph in node.subgraphs for inner in graph.all_nodes()}
    for tensor in main.tensors.values() if holders else ():
        tensor.consumers = [holders.get(node, node) for node in tensor.consumers]


def stored_in(tensor: Tensor) -> onnx.TensorProto | None:
    """Its constant value. Exporters store equal constants once, and give the copies as Identity nodes."""
    while tensor.producer and tensor.producer.standard_op == "Identity":
        tensor = tensor.producer.inputs[0]
    return tensor.constant


def sole_reader(tensor: Tensor) -> Node | None:
    readers = set(tensor.consumers)
    return readers.pop() if len(readers) == 1 and not tensor.is_model_output else None


def _affine(node: Node, result: Tensor, kernel: tuple[int, ...]) -> tuple[Array, Array] | None:
    """The factor and the shift of each channel, if that is all that `node` does to a convolution's `result`."""
    stored = [stored_in(tensor) for tensor in node.inputs if tensor is not result]
    if node.standard_op not in ("BatchNormalization", "Add", "Mul") or not stored or any(x is None for x in stored):
        return None
    channels, constants = kernel[0], [read_array(each).astype(np.float64) for each in stored if each is not None]
    if node.op_type == "BatchNormalization":
        is_training = len(node.results) > 1 or walk.int_attribute(node.proto, "training_mode")
        if is_training or any(each.shape != (channels,) for each in constants):
            return None
        scale, shift, mean, variance = constants
        epsilon = next((each.f for each in node.proto.attribute if each.name == "epsilon"), 1e-5)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + epsilon)
            return factor, shift - mean * factor
    (values,) = constants
    shape = (1,) * (len(kernel) - values.ndim) + values.shape
    if len(shape) > len(kernel) or shape[1] != values.size or values.size not in (1, channels):
        return None
    values = np.broadcast_to(values.ravel(), channels)
    return (values, np.zeros(channels)) if node.op_type == "Mul" else (np.ones(channels), values)
