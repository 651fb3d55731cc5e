"""The backward pass: of what can become FP16, choosing what its readers want so."""

from collections.abc import Sequence

from onnx import TensorProto

from pipeline.graph.operators import MEASURING
from pipeline.steps.to_fp16 import constraints
from pipeline.steps.to_fp16.survey import ON_SIZES
from pipeline.steps.to_fp16.wiring import UNCHANGED, Body, Narrowing, Op, Tensor, Wiring


def choose(wiring: Wiring, *, keep_io: bool, inputs_override: bool) -> None:
    """Set `half` on the tensors and the final `narrowing` on the ops, after a `Survey`."""
    for function in wiring.functions.values():
        _choose_in(function, keep_outputs=True, inputs_override=True)
        for tensor in function.inputs:
            tensor.half = _only_read_as_half(tensor)
    _choose_in(wiring.main, keep_outputs=keep_io, inputs_override=inputs_override)
    if not keep_io:
        for tensor in wiring.main.inputs:
            if tensor.weight is None or inputs_override:
                tensor.half = tensor.declared == TensorProto.FLOAT and tensor.fits and not tensor.exact


def _choose_in(body: Body, *, keep_outputs: bool, inputs_override: bool) -> None:
    for tensor in body.outputs:
        tensor.read_as_float |= keep_outputs
        tensor.read_as_half |= not keep_outputs and tensor.declared == TensorProto.FLOAT and tensor.fits
    for op in reversed(body.ops):
        for inner in op.bodies:
            _choose_in(inner, keep_outputs=True, inputs_override=True)
        _choose_op(op)
    given = set(body.inputs) if inputs_override else set()
    for tensor in body.weights:
        tensor.half = tensor not in given and _only_read_as_half(tensor)


def _choose_op(op: Op) -> None:
    outputs = [tensor for tensor in op.outputs if tensor]
    exact = set(constraints.size_operands(op.kind))
    if op.callee:
        op.narrowing = Narrowing(_halves(op.callee.inputs), _halves(op.callee.outputs))
        exact = {at for at, tensor in enumerate(op.callee.inputs) if tensor.exact}
    elif op.narrowing is None:
        op.narrowing = UNCHANGED
    elif op.narrowing.outputs and any(tensor.exact for tensor in outputs):
        op.narrowing, op.reason, exact = UNCHANGED, ON_SIZES, set(range(len(op.inputs)))
    elif (op.follows_readers and any(tensor.read_as_float for tensor in outputs)) or (
        op.kind == "Cast" and not op.narrowing.outputs
    ):
        op.narrowing = UNCHANGED
    for at, result in enumerate(op.outputs):
        if result:
            result.half = at in op.narrowing.outputs
    for at, tensor in enumerate(op.inputs):
        if tensor and op.kind not in MEASURING:
            tensor.read_as_half |= at in op.narrowing.inputs
            tensor.read_as_float |= at not in op.narrowing.inputs
            tensor.exact |= at in exact


def _halves(tensors: Sequence[Tensor]) -> frozenset[int]:
    return frozenset(at for at, tensor in enumerate(tensors) if tensor.half)


def _only_read_as_half(tensor: Tensor) -> bool:
    return tensor.read_as_half and not tensor.read_as_float
