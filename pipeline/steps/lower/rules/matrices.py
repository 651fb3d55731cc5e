"""Rules for products of matrices, and for the transforms that are such products."""

import itertools
import math
from collections import Counter
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.operators import einsum_terms
from pipeline.graph.surgeon.lookup import is_op, writer
from pipeline.graph.surgeon.lowering import NotApplicable, Rewriter, Value, lowering

_GEMM_OF_ANY_RANK = 29
_LARGEST_DETERMINANT = 4
_LONGEST_TRANSFORM = 4096
_Term = tuple[Value, list[str]]
"""An operand of Einsum, with a label for each of its axes."""


@lowering("MatMul", keeps_operator=True)
def vector_product(edit: Rewriter, node: gs.Node) -> Value:
    """A vector is a matrix of one row on the left, or of one column on the right, whose axis the product then loses."""
    a, b = node.inputs
    if 1 not in (edit.rank(a), edit.rank(b)):
        raise Declined("neither input is a vector")
    return matmul(edit, a, b)


def matmul(edit: Rewriter, a: Value, b: Value) -> Value:
    """MatMul, in the form that every backend takes."""
    row, column = edit.rank(a) == 1, edit.rank(b) == 1
    product = edit.MatMul(edit.Unsqueeze(a, 0) if row else a, edit.Unsqueeze(b, 1) if column else b)
    return edit.Squeeze(product, [-2] * row + [-1] * column) if row or column else product


@lowering("Add", keeps_operator=True)
def plain_bias(edit: Rewriter, node: gs.Node) -> Value:
    """A constant that is added to a product needs no leading axes of size 1."""
    product, bias = sorted(node.inputs, key=lambda x: not is_op(writer(x), "MatMul"))
    values = edit.constant(bias)
    if not is_op(writer(product), "MatMul") or values is None or values.ndim < 2 or len(values) != 1:
        raise NotApplicable
    shape = [*itertools.dropwhile(lambda size: size == 1, values.shape[:-1]), values.shape[-1]]
    total, missing = edit.Add(product, values.reshape(shape)), values.ndim - max(edit.rank(product), len(shape))
    return edit.Unsqueeze(total, list(range(missing))) if missing > 0 else total


@lowering("Gemm")
def gemm(edit: Rewriter, node: gs.Node) -> Value:
    """alpha * A B + beta * C."""
    if edit.rank(node.inputs[0]) != 2 and (edit.opset < _GEMM_OF_ANY_RANK or edit.argument(node, "transA")):
        raise Declined("its input is not a matrix")
    a, b = (
        edit.transpose(x, [1, 0]) if edit.argument(node, f"trans{n}") else x
        for x, n in zip(node.inputs, "AB", strict=False)
    )
    product, c = _scaled(edit, matmul(edit, a, b), edit.argument(node, "alpha")), edit.argument(node, "C")
    beta = edit.argument(node, "beta")
    return product if c is None or not beta else edit.Add(product, _scaled(edit, c, beta))


def _scaled(edit: Rewriter, x: Value, factor: float) -> Value:
    return x if factor == 1 else edit.Mul(x, factor)


@lowering("Einsum")
def einsum(edit: Rewriter, node: gs.Node) -> Value:
    """A repeated label takes a diagonal, a label that one operand has alone is summed, and each pair is a MatMul."""
    labels, wanted = _parse_equation(node.attrs["equation"], [edit.rank(x) for x in node.inputs])
    terms = [_diagonal(edit, x, own) for x, own in zip(node.inputs, labels, strict=True)]
    terms = _without_broadcast_axes(edit, terms)
    result = terms[0]
    for index, term in enumerate(terms[1:], 2):
        result = _contracted(edit, result, term, {*wanted, *(label for _, own in terms[index:] for label in own)})
    return _arranged(edit, _summed(edit, result, set(wanted)), wanted)


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of the operands and of the result. The axes of an ellipsis are numbered from its end."""
    terms, result = einsum_terms(equation)

    def expand(term: str, count: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(f".{index}" for index in range(count, 0, -1) if ellipsis), *after]

    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    labels = [expand(term, count) for term, count in zip(terms, counts, strict=False)]
    if len(terms) != len(ranks) or list(map(len, labels)) != ranks:
        raise Declined("its equation does not fit its inputs")
    return labels, expand(result, max(counts))


def _diagonal(edit: Rewriter, x: Value, labels: list[str]) -> _Term:
    labels = list(labels)
    while repeated := [label for label, uses in Counter(labels).items() if uses > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == repeated[0])
        size = edit.size(x, first)
        shape = [size if axis in (first, second) else 1 for axis in range(len(labels))]
        x = edit.ReduceSum(edit.Where(np.eye(size, dtype=bool).reshape(shape), x, 0), axes=second, keepdims=0)
        del labels[second]
    return x, labels


def _without_broadcast_axes(edit: Rewriter, terms: list[_Term]) -> list[_Term]:
    """An axis of size 1 stands for every position of a longer one, and so can go."""
    shapes = [edit.shape(x) or [] for x, _ in terms]
    longer = {
        label
        for (_, own), shape in zip(terms, shapes, strict=True)
        for label, size in zip(own, shape, strict=True)
        if size != 1
    }
    result = []
    for (x, labels), shape in zip(terms, shapes, strict=True):
        axes = [axis for axis, label in enumerate(labels) if shape[axis] == 1 and label in longer]
        kept = [label for axis, label in enumerate(labels) if axis not in axes]
        result.append((edit.Squeeze(x, axes) if axes else x, kept))
    return result


def _summed(edit: Rewriter, term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return edit.ReduceSum(x, axes=axes, keepdims=0) if axes else x, [label for label in labels if label in kept]


def _arranged(edit: Rewriter, term: _Term, order: list[str]) -> Value:
    """The operand with its axes in this order, and one of size 1 for each label that it lacks."""
    x, labels = term
    x = edit.transpose(x, [labels.index(label) for label in order if label in labels])
    missing = [axis for axis, label in enumerate(order) if label not in labels]
    return edit.Unsqueeze(x, missing) if missing else x


def _contracted(edit: Rewriter, a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(edit, a, kept | set(b[1])), _summed(edit, b, kept | set(a[1]))
    batch = [label for label in a[1] if label in b[1] and label in kept]
    inner = [label for label in a[1] if label not in kept]
    rows, columns = [label for label in a[1] if label not in b[1]], [label for label in b[1] if label not in a[1]]
    labels = [*batch, *rows, *columns]
    if not inner:
        return edit.Mul(_arranged(edit, a, labels), _arranged(edit, b, labels)), labels
    left, right = _arranged(edit, a, batch + rows + inner), _arranged(edit, b, batch + inner + columns)
    if len(rows) == len(inner) == len(columns) == 1:
        return edit.MatMul(left, right), labels
    sizes = dict(zip(a[1] + b[1], edit.sizes(a[0]) + edit.sizes(b[0]), strict=True))
    outer = [sizes[label] for label in batch]
    height, depth, width = (math.prod(sizes[label] for label in group) for group in (rows, inner, columns))
    product = edit.MatMul(edit.reshape(left, [*outer, height, depth]), edit.reshape(right, [*outer, depth, width]))
    return edit.reshape(product, [sizes[label] for label in labels]), labels


@lowering("Det")
def determinant(edit: Rewriter, node: gs.Node) -> Value:
    """The sum over all permutations of their sign times their entries' product, for a matrix of up to 4 rows."""
    x = node.inputs[0]
    *outer, size, _ = edit.sizes(x)
    if size > _LARGEST_DETERMINANT:
        raise Declined(f"its matrix has more than {_LARGEST_DETERMINANT} rows")
    orders = np.array(list(itertools.permutations(range(size))))
    signs = edit.like(x, np.linalg.det(np.eye(size)[orders]).round())
    entries = edit.reshape(x, [*outer, size * size])
    factors = (edit.Gather(entries, row * size + orders[:, row], axis=-1) for row in range(size))
    return edit.ReduceSum(reduce(edit.Mul, factors, signs), axes=-1, keepdims=0)


@lowering("DFT")
def fourier_transform(edit: Rewriter, node: gs.Node) -> Value:
    """The signal times the matrix of exp(∓2πi j k / n), with real and imaginary parts side by side."""
    x, inverse, onesided = node.inputs[0], edit.argument(node, "inverse"), edit.argument(node, "onesided")
    *sizes, parts = edit.sizes(x)
    axis = int(edit.fixed(node, "axis", -2 if edit.opset >= 20 else 1)) % edit.rank(x)
    length = int(edit.fixed(node, "dft_length", sizes[axis]).item())
    if inverse and onesided:
        raise Declined("it is the inverse of a one-sided transform")
    waves = _waves(sizes[axis], length, onesided)
    waves = waves.conj() / length if inverse else waves
    matrix = np.stack([np.stack([each.real, each.imag], -1) for each in (waves, 1j * waves)[:parts]], 1)
    others = [each for each in range(len(sizes)) if each != axis]
    rows = edit.reshape(edit.transpose(x, [*others, axis, len(sizes)]), [-1, sizes[axis] * parts])
    product = edit.MatMul(rows, edit.like(x, matrix.reshape(sizes[axis] * parts, -1)))
    spectrum = edit.reshape(product, [*(sizes[each] for each in others), waves.shape[1], 2])
    return edit.transpose(spectrum, np.argsort([*others, axis, len(sizes)]).tolist())


@lowering("STFT")
def short_time_fourier_transform(edit: Rewriter, node: gs.Node) -> Value:
    """A strided Conv whose kernels are the window times the waves, for a real signal of any length."""
    x, window = node.inputs[0], edit.fixed(node, "window")
    if edit.rank(x) == 3 and edit.size(x, 2) != 1:
        raise Declined("its signal is complex")
    if window is None and (length := edit.fixed(node, "frame_length")) is not None:
        window = np.ones(length.item())
    if window is None:
        raise Declined("it has neither a window nor a frame length")
    waves = _waves(len(window), len(window), edit.argument(node, "onesided")) * window[:, None]
    kernels = edit.like(x, np.stack([waves.real, waves.imag], -1).reshape(len(window), 1, -1).T)
    step = edit.fixed(node, "frame_step").item()
    signal = edit.Transpose(x, perm=[0, 2, 1]) if edit.rank(x) == 3 else edit.Unsqueeze(x, 1)
    frames = edit.Conv(signal, kernels, strides=step, kernel_shape=len(window))
    return edit.Reshape(edit.Transpose(frames, perm=[0, 2, 1]), [0, 0, waves.shape[1], 2])


def _waves(samples: int, length: int, onesided: int) -> Any:
    """A row for each sample, and a column for each frequency. Samples beyond `length` count for nothing."""
    if max(samples, length) > _LONGEST_TRANSFORM:
        raise Declined(f"it is longer than {_LONGEST_TRANSFORM}")
    times = np.arange(samples)[:, None]
    return np.exp(-2j * np.pi * times * np.arange(length // 2 + 1 if onesided else length) / length) * (times < length)
