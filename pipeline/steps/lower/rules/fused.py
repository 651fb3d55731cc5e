"""Rules for the operators that onnxruntime's optimizer writes in place of several of ONNX's."""

import math
from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""With the names of their parameters."""


def inputs_of(node: gs.Node, count: int) -> list[Value]:
    """With None for each one that is omitted."""
    return [each if each.name else None for each in node.inputs] + [None] * (count - len(node.inputs))


@lowering("com.microsoft.FusedConv")
def fused_conv(edit: Rewriter, node: gs.Node) -> Value:
    """activation(Conv(x) + z)."""
    x, w, bias, z = inputs_of(node, 4)
    settings = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    names = _ACTIVATIONS.get(node.attrs.get("activation", ""), ())
    parameters = dict(zip(names, node.attrs.get("activation_params", ()), strict=False))
    return _activated(edit, node, sum_of(edit, edit.Conv(x, w, bias, **settings), z), parameters)


@lowering("com.microsoft.FusedGemm")
def fused_gemm(edit: Rewriter, node: gs.Node) -> Value:
    """activation(Gemm(A, B, C))."""
    settings = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    names = _ACTIVATIONS.get(node.attrs.get("activation", ""), ())
    parameters = {name: node.attrs.get(f"activation_{name}") for name in names}
    return _activated(edit, node, edit.Gemm(*node.inputs, **settings), parameters)


@lowering("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(edit: Rewriter, node: gs.Node) -> Value:
    """alpha * A B, after the Transposes that the attributes stand for."""
    operands = []
    for x, side in zip(node.inputs, "AB", strict=True):
        moves_batch, swaps = node.attrs.get(f"transBatch{side}"), node.attrs.get(f"trans{side}")
        order = list(range(edit.rank(x))) if moves_batch or swaps else []
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[:-3:-1]
        operands.append(edit.transpose(x, order))
    product, alpha = edit.MatMul(*operands), node.attrs.get("alpha", 1)
    return product if alpha == 1 else edit.Mul(product, alpha)


@lowering("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(edit: Rewriter, node: gs.Node) -> list[Value]:
    """y / √(mean of y² + epsilon) * scale for y = x + skip + bias, in float32."""
    x, skip, scale, bias = inputs_of(node, 4)
    total = sum_of(edit, x, skip, bias)
    wide = total if edit.type_of(scale) == np.float32 else edit.cast(total, np.float32)
    squares = edit.ReduceMean(edit.Mul(wide, wide), axes=-1)
    normalized = edit.Div(wide, edit.Sqrt(edit.Add(squares, np.float32(node.attrs.get("epsilon", 1e-12)))))
    normalized = normalized if wide is total else edit.cast(normalized, edit.type_of(scale))
    return [edit.Mul(normalized, scale), None, None, total]


@lowering("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(edit: Rewriter, node: gs.Node) -> list[Value]:
    """LayerNormalization of the sum of the embeddings of word, position and segment; and the mask's sum in each row."""
    ids, segments, words, positions, kinds, scale, bias, mask, places = inputs_of(node, 9)
    length = edit.slice(edit.Shape(ids), 0, 1, 2)
    placed = edit.Slice(positions, 0, length, 0) if places is None else edit.Gather(positions, places)
    total = sum_of(edit, edit.Gather(words, ids), placed, None if segments is None else edit.Gather(kinds, segments))
    lengths = edit.ReduceSum(edit.Mul(ids, 0) if mask is None else mask, axes=1, keepdims=0)
    return [edit.LayerNormalization(total, scale, bias, epsilon=node.attrs.get("epsilon", 1e-12)), lengths, total]


@lowering("com.microsoft.Attention")
def packed_attention(edit: Rewriter, node: gs.Node) -> Value:
    """Attention over Q, K and V, which are the three parts of x W + b. It has no cache."""
    x, w, bias, mask, past, offsets, *_ = inputs_of(node, 6)
    if past is not None or node.attrs.get("do_rotary"):
        raise Declined("it has a cache or a rotary embedding")
    return attended_in_parts(edit, node, sum_of(edit, edit.MatMul(x, w), bias), edit.size(w, 1), mask, offsets)


@lowering("com.microsoft.MultiHeadAttention")
def multi_head_attention(edit: Rewriter, node: gs.Node) -> Value:
    """Attention over Q, K and V, each with its part of the bias. It has no cache."""
    *operands, bias, mask, offsets, past = inputs_of(node, 7)[:7]
    if past is not None or any(each is None or edit.rank(each) != 3 for each in operands):
        raise Declined("it has a cache, or packed inputs")
    widths = [edit.size(each, 2) for each in operands]
    if bias is not None:
        biases = edit.add_with_outputs(3, "Split", bias, split=widths)
        operands = [edit.Add(each, own) for each, own in zip(operands, biases, strict=True)]
    return _attended(edit, node, operands, widths, mask, offsets)


def attended_in_parts(edit: Rewriter, node: gs.Node, packed: Value, width: int, mask: Value, offsets: Value) -> Value:
    """`packed` has Q, K and V side by side, in a last axis of this width."""
    widths = list(node.attrs.get("qkv_hidden_sizes", [width // 3] * 3))
    return _attended(edit, node, edit.add_with_outputs(3, "Split", packed, split=widths, axis=2), widths, mask, offsets)


def _attended(
    edit: Rewriter, node: gs.Node, operands: list[Value], widths: list[int], mask: Value, offsets: Value
) -> Value:
    heads, hidden = node.attrs["num_heads"], node.attrs.get("mask_filter_value", -10000.0)
    q, k, v = (
        edit.Transpose(edit.Reshape(x, [0, 0, heads, width // heads]), perm=order)
        for x, width, order in zip(operands, widths, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scores = edit.Mul(edit.MatMul(q, k), node.attrs.get("scale") or 1 / math.sqrt(widths[0] // heads))
    scores = sum_of(edit, scores, offsets)

    def positions(axis: int) -> Value:
        return edit.Range(0, edit.Gather(edit.Shape(scores), axis), 1)

    if mask is not None:
        if edit.rank(mask) == 1 and (edit.shape(mask) or [])[:1] == (edit.shape(node.inputs[0]) or [])[:1]:
            is_seen = edit.Less(positions(3), edit.Unsqueeze(edit.cast(mask, np.int64), [1, 2, 3]))
        elif edit.rank(mask) in (2, 3):
            is_seen = edit.Unsqueeze(edit.Greater(mask, 0), [1, 2][: 4 - edit.rank(mask)])
        else:
            raise Declined("its mask gives neither a length for each row nor a flag for each key")
        scores = edit.Add(scores, edit.Where(is_seen, edit.like(scores, 0), edit.like(scores, hidden)))
    if node.attrs.get("unidirectional"):
        scores = edit.Where(edit.Greater(positions(3), edit.Unsqueeze(positions(2), 1)), -math.inf, scores)
    mixed = edit.MatMul(edit.Softmax(scores, axis=-1), v)
    return edit.Reshape(edit.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, widths[2]])


def sum_of(edit: Rewriter, *terms: Value) -> Value:
    """None stands for a term that is omitted."""
    return reduce(edit.Add, [each for each in terms if each is not None])


def _activated(edit: Rewriter, node: gs.Node, x: Value, parameters: dict[str, float | None]) -> Value:
    if not (activation := node.attrs.get("activation")):
        return x
    if activation not in _ACTIVATIONS:
        raise Declined(f"its activation is {activation}")
    return edit.add(activation, x, **parameters)
