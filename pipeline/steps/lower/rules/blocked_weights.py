"""Rules for onnxruntime's operators on weights of 2, 4 or 8 bits, with a scale for each block of a row."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.elements import numpy_type
from pipeline.graph.surgeon.lookup import is_op, writer
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering
from pipeline.steps.lower.rules.fused import inputs_of, sum_of


@lowering("com.microsoft.MatMulNBits")
def matmul_int4(edit: Rewriter, node: gs.Node) -> Value:
    """x DequantizeLinear(W)ᵀ + bias, where W has 4 bits and no zero point of its own. The weight stays as small."""
    if node.attrs.get("bits", 4) != 4 or edit.opset < 21 or node.attrs["K"] % node.attrs["block_size"]:
        raise NotApplicable
    codes, zeros, scales = _matrix(edit, node)
    if (zeros != 8).any():
        raise NotApplicable
    signed = (codes.view(np.int8) - 8).astype(numpy_type(onnx.TensorProto.INT4))
    weight = edit.DequantizeLinear(signed, scales, axis=1, block_size=node.attrs["block_size"])
    return _product(edit, node, edit.Transpose(weight, perm=[1, 0]))


@lowering("com.microsoft.MatMulNBits")
def matmul_nbits(edit: Rewriter, node: gs.Node) -> Value:
    """x Wᵀ + bias, where W = (codes - zero point) * scale becomes a float constant."""
    return _product(edit, node, _real(*_matrix(edit, node), node.attrs["block_size"]).T)


@lowering("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(edit: Rewriter, node: gs.Node) -> Value:
    """A Gather from (codes - zero point) * scale, which becomes a float constant."""
    table, indices, scales, zeros = inputs_of(node, 4)
    scales, zeros, bits = _stored(edit, scales), _stored(edit, zeros), node.attrs.get("bits", 4)
    if node.attrs.get("quantize_axis", 1) % scales.ndim != scales.ndim - 1:
        raise Declined("its blocks do not lie along the last axis")
    source = writer(table)
    if is_op(source, "Reshape"):  # a table that is tied to a MatMulNBits
        codes = _stored(edit, source.inputs[0]).reshape(*scales.shape[:-1], -1)
    else:
        codes = _stored(edit, table)
    if codes.dtype == np.uint8:
        codes, zeros = _unpacked(codes, bits), _zero_points(zeros, scales, bits)
    elif zeros is None:
        zeros = np.zeros(scales.shape, np.int8)
    weight = _real(codes, zeros, scales, node.attrs.get("block_size", 128))
    return edit.Gather(weight, indices, axis=node.attrs.get("gather_axis", 0))


def _stored(edit: Rewriter, tensor: Value) -> Any:
    if (values := edit.constant(tensor)) is None and tensor is not None:
        raise Declined(f'"{tensor.name}" is not a constant')
    return values


def _matrix(edit: Rewriter, node: gs.Node) -> tuple[Any, Any, Any]:
    """The codes, the zero points and the scales, each with a row for each output channel."""
    codes, scales, zeros, groups = (_stored(edit, each) for each in inputs_of(node, 5)[1:5])
    rows, width, bits = node.attrs["N"], node.attrs["K"], node.attrs.get("bits", 4)
    if bits not in (2, 4, 8) or codes.dtype != np.uint8:
        raise Declined("its codes are not of 2, 4 or 8 bits, packed in bytes")
    if groups is not None and (groups[:width] != np.arange(width) // node.attrs["block_size"]).any():
        raise Declined("its blocks are reordered")
    scales = scales.reshape(rows, -1)
    return _unpacked(codes.reshape(rows, -1), bits)[:, :width], _zero_points(zeros, scales, bits), scales


def _zero_points(zeros: Any, scales: Any, bits: int) -> Any:
    if zeros is None:
        return np.full(scales.shape, 1 << (bits - 1))
    rows = zeros.reshape(*scales.shape[:-1], -1)
    return _unpacked(rows, bits)[..., : scales.shape[-1]] if zeros.dtype == np.uint8 else rows


def _unpacked(packed: Any, bits: int) -> Any:
    """The low bits of a byte come first."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _real(codes: Any, zeros: Any, scales: Any, block_size: int) -> Any:
    blocks = np.arange(codes.shape[-1]) // block_size
    centred = codes.astype(np.float32) - zeros.astype(np.float32)[..., blocks]
    return (centred * scales[..., blocks]).astype(scales.dtype)


def _product(edit: Rewriter, node: gs.Node, weight: Value) -> Value:
    return sum_of(edit, edit.MatMul(node.inputs[0], weight), inputs_of(node, 6)[5])
