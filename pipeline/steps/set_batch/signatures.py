"""Which axes an operator passes through, written as an Einsum equation would write it.

Each axis of each input and output gets a label. Axes with one label run in step: position i of the outputs depends only
on position i of the inputs. So the batch may lie on a label that all outputs have. None marks an axis that the operator
works across, and an input without labels is a parameter, which cannot hold samples.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.graph.interface import Dimension
from pipeline.graph.op_groups import QDQ
from pipeline.graph.operators import einsum_terms

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    """The last one also stands for any further outputs."""
    broadcasts: bool = False
    """Whether an input's axis of size 1 stretches to fit the others."""


class Call(Protocol):
    """A node, with what is known of its tensors. Where something is not known, the methods raise."""

    @property
    def node(self) -> gs.Node: ...
    @property
    def opset(self) -> int: ...
    def shape(self, tensor: gs.Tensor) -> list[Dimension]: ...
    def value(self, argument: str, default: Any = None) -> Any: ...


def signature_of(call: Call) -> Signature | None:
    rule = _RULES.get(call.node.op)
    return rule(call) if rule else None


def _rank(call: Call, index: int = 0) -> int:
    tensors = call.node.inputs
    return len(call.shape(tensors[index])) if index < len(tensors) and tensors[index].name else 0


def _from_right(rank: int) -> list[Hashable]:
    return list(range(-rank, 0))


def _without(rank: int, axes: Iterable[int]) -> list[Hashable]:
    across = {int(axis) % rank for axis in axes} if rank else set()
    return [None if axis in across else axis for axis in range(rank)]


def _elementwise(call: Call) -> Signature:
    ranks = [_rank(call, index) for index in range(len(call.node.inputs))]
    return Signature([_from_right(rank) for rank in ranks], [_from_right(max(ranks))], broadcasts=True)


def _across(axes: Callable[[Call], Iterable[int]], operands: int = 1) -> Callable[[Call], Signature]:
    """For an operator that keeps the rank, and whose first `operands` inputs have that rank."""

    def rule(call: Call) -> Signature:
        labels = _without(_rank(call), axes(call))
        return Signature([labels] * min(operands, len(call.node.inputs)), [labels])

    return rule


def _axis(call: Call) -> list[int]:
    return [np.ravel(call.value("axis"))[0]]


def _from_axis_on(call: Call) -> range:
    return range(_axis(call)[0] % _rank(call), _rank(call))


def _all_but_first(call: Call) -> range:
    return range(1, _rank(call))


def _resized(call: Call) -> list[int]:
    before, after = call.shape(call.node.inputs[0]), call.shape(call.node.outputs[0])
    return [axis for axis, (old, new) in enumerate(zip(before, after, strict=True)) if new not in (old, None)]


def _padded(call: Call) -> Iterable[int]:
    pads = np.reshape(call.value("pads"), (2, -1))
    return np.asarray(call.value("axes", range(_rank(call))))[pads.any(axis=0)]


def _reduction(call: Call) -> Signature:
    rank = _rank(call)
    axes = _axis(call) if call.node.op.startswith("Arg") else np.ravel(call.value("axes", []))
    labels = _without(rank, axes if len(axes) or call.value("noop_with_empty_axes", 0) else range(rank))
    return Signature([labels], [labels if call.value("keepdims") else [each for each in labels if each is not None]])


def _quantized_axes(call: Call) -> list[int]:
    return _axis(call) if any(size != 1 for size in call.shape(call.node.inputs[1])) else []


def _transpose(call: Call) -> Signature:
    labels = range(_rank(call))
    return Signature([labels], [np.ravel(call.value("perm", labels[::-1])).tolist()])


def _squeeze(call: Call) -> Signature:
    labels = _without(_rank(call), np.ravel(call.value("axes")))
    return Signature([labels], [[each for each in labels if each is not None]])


def _unsqueeze(call: Call) -> Signature:
    axes = np.ravel(call.value("axes"))
    labels = _without(_rank(call) + len(axes), axes)
    return Signature([[each for each in labels if each is not None]], [labels])


def _gather(call: Call) -> Signature:
    data, indices = _without(_rank(call), _axis(call)), _from_right(_rank(call, 1))
    axis = data.index(None)
    return Signature([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _gather_nd(call: Call) -> Signature:
    shared, indices = int(call.value("batch_dims", 0)), range(_rank(call, 1) - 1)
    kept = _from_right(len(call.shape(call.node.outputs[0])) - len(indices))
    data = [*range(shared), *[None] * (_rank(call) - shared - len(kept)), *kept]
    return Signature([data, [*indices, None]], [[*indices, *kept]])


def _scatter_nd(call: Call) -> Signature:
    positions = _rank(call, 1) - 1
    kept = _from_right(_rank(call, 2) - positions)
    data = [*[None] * (_rank(call) - len(kept)), *kept]
    return Signature([data, [], [*[None] * positions, *kept]], [data])


def _one_hot(call: Call) -> Signature:
    labels = _without(_rank(call) + 1, _axis(call))
    return Signature([[each for each in labels if each is not None]], [labels])


def _matmul(call: Call) -> Signature:
    second = 3 if call.node.op == "QLinearMatMul" else 1
    left, right = _rank(call), _rank(call, second)
    rows, columns = ["rows"] * (left > 1), ["columns"] * (right > 1)
    return Signature(
        [[*_from_right(left - 2), *rows, None], *[[]] * (second - 1), [*_from_right(right - 2), None, *columns]],
        [[*_from_right(max(left, right) - 2), *rows, *columns]],
        broadcasts=True,
    )


def _gemm(call: Call) -> Signature:
    left, right = ([0, None], [None, 1])
    bias = [0, 1][2 - _rank(call, 2) :]
    inputs: list[Labels] = [left[:: -1 if call.value("transA") else 1], right[:: -1 if call.value("transB") else 1]]
    return Signature([*inputs, bias], [[0, 1]], broadcasts=True)


def _einsum(call: Call) -> Signature:
    terms, result = einsum_terms(str(call.value("equation")))

    def labels(term: str, rank: int) -> Labels:
        head, _, tail = term.partition("...")
        named = [*head, *_from_right(rank - len(head) - len(tail)), *tail]
        return [each if named.count(each) == 1 else None for each in named]

    inputs = [labels(term, _rank(call, index)) for index, term in enumerate(terms)]
    return Signature(inputs, [labels(result, len(call.shape(call.node.outputs[0])))], broadcasts=True)


def _recurrent(call: Call) -> Signature:
    first = call.value("layout", 0)
    state = [0, None, None] if first else [None, 0, None]
    sequence = [0, None, None, None] if first else [None, None, 0, None]
    return Signature([state, [], [], [], [0], state, state], [sequence, state])


def _leading(*operands: int) -> Callable[[Call], Signature]:
    """For an operator that has a batch axis of its own: the first one, of these inputs and of every output."""

    def rule(call: Call) -> Signature:
        inputs = [
            [0, *[None] * (_rank(call, index) - 1)] if index in operands else []
            for index in range(len(call.node.inputs))
        ]
        return Signature(inputs, [[0]])

    return rule


def _attention(call: Call) -> Signature:
    inputs = list(_leading(0, 1, 2, 4, 5, 6)(call).inputs)
    if _rank(call, 3) == 4:
        inputs[3] = [0, None, None, None]
    return Signature(inputs, [[0]])


def _max_pool(call: Call) -> Signature:
    """The indices count through the whole batch."""
    return Signature([[0, *[None] * (_rank(call) - 1)]], [[0], []])


def _normalized_axes(call: Call) -> Iterable[int]:
    return range(_rank(call)) if call.value("training_mode", 0) else [1]


def _softmax_axes(call: Call) -> Iterable[int]:
    return _axis(call) if call.opset >= 13 else _from_axis_on(call)


_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
    Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
    IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu RandomNormalLike
    RandomUniformLike Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
_LEADING = """
    AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace DFT GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool LRN QLinearConv SpaceToDepth STFT"""
_REDUCTIONS = """
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
_ALL_INPUTS = 1 << 31

_RULES: dict[str, Callable[[Call], Signature]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_LEADING.split(), _leading(0)),
    **dict.fromkeys(_REDUCTIONS.split(), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _across(_softmax_axes)),
    **dict.fromkeys(("CumSum", "LpNormalization", "Split", "TopK"), _across(_axis)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _across(_from_axis_on)),
    **dict.fromkeys(("Resize", "Slice", "Upsample"), _across(_resized)),
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _matmul),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(QDQ, _across(_quantized_axes)),
    **dict.fromkeys(("Scatter", "ScatterElements"), _across(_axis, operands=3)),
    "Attention": _attention,
    "BatchNormalization": _across(_normalized_axes),
    "CastLike": _across(lambda call: []),
    "Concat": _across(_axis, operands=_ALL_INPUTS),
    "DeformConv": _leading(0, 2, 4),
    "DynamicQuantizeLinear": _across(lambda call: range(_rank(call))),
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": _across(_axis, operands=2),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _across(_all_but_first, operands=2),
    "MaxPool": _max_pool,
    "MeanVarianceNormalization": _across(lambda call: np.ravel(call.value("axes"))),
    "OneHot": _one_hot,
    "Pad": _across(_padded),
    "RotaryEmbedding": lambda call: _leading(*([0, 3] if len(call.node.inputs) > 3 else [0, 1, 2]))(call),
    "ScatterND": _scatter_nd,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Trilu": _across(lambda call: [-2, -1]),
    "Unsqueeze": _unsqueeze,
}
