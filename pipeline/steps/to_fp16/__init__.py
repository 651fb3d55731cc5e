"""Narrowing a model to half precision."""

from collections import defaultdict
from collections.abc import Sequence

import onnx

from pipeline.api import Report, step
from pipeline.errors import Declined, require_known
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import walk
from pipeline.steps.to_fp16.choice import choose
from pipeline.steps.to_fp16.rewrite import Rewrite
from pipeline.steps.to_fp16.survey import OUT_OF_RANGE, Survey
from pipeline.steps.to_fp16.wiring import UNCHANGED, Op, Tensor, Wiring
from pipeline.util.text import some_quoted, tally

_OPSET_FOR_CASTS = 13


@step(changes="precision", weights=False, must_match=True, cleanup=False)
def to_fp16(
    model: onnx.ModelProto, *, keep_io: bool = True, keep_ops: tuple[str, ...] = (), keep_nodes: tuple[str, ...] = ()
) -> Report:
    """Narrow FLOAT to FLOAT16, in subgraphs and functions too.

    With `keep_io` the inputs and outputs stay FP32, as do initializers that a caller may override. `keep_ops` lists
    operators to leave in FP32, and `keep_nodes` lists nodes, by name or glob; an unnamed node goes by its first output.

    These also stay FP32, behind Casts: operators with no FP16 form, arithmetic on sizes (such as Resize's scales),
    sequences, and the inputs and outputs of subgraphs. So does a constant that FP16 cannot hold, with the nodes that
    carry it: nothing is clamped, and an attention mask's -3.4e38 stays FP32 up to its Softmax. Activations that
    overflow only on real data cannot be seen here; the equivalence check finds them, and `keep_nodes` cures them.
    """
    if 0 < walk.opset(model) < 6:
        raise Declined(f"opset {walk.opset(model)} is too old; put set_opset before this step")
    if keep_ops:
        require_known("operator", keep_ops, dict.fromkeys(node.op_type for node in walk.nodes(model)))
    is_named = choose_nodes(model, keep_nodes)
    wiring = Wiring(model)
    survey = Survey(wiring, lambda node: node.op_type in keep_ops or is_named(node))
    choose(wiring, keep_io=keep_io, inputs_override=model.ir_version >= OVERRIDABLE_FROM_IR)

    roots = [wiring.main, *wiring.functions.values()]
    bodies = [body for root in roots for body in root.nested()]
    ops = [op for body in bodies for op in body.ops]
    report = Report(declined=_reasons(ops))
    narrowed = sum(op.narrowing != UNCHANGED for op in ops)
    weights = [tensor for body in bodies for tensor in body.weights]
    if not narrowed and not any(tensor.half for tensor in (*wiring.main.inputs, *weights)):
        return report

    casts = sum(Rewrite(root, half_outputs=not keep_io and root is wiring.main).casts for root in roots)
    if casts:
        _import_standard_operators(model)
    halved = sum(tensor.half for tensor in weights)
    report.changed = [f"narrowed {narrowed} nodes and {halved} initializers, with {casts} new Casts"]
    if carriers := sum(op.reason == OUT_OF_RANGE for op in ops):
        constants = some_quoted(survey.unfit) or "some constants"
        report.warnings.append(f"FP16 cannot hold {constants}, so {carriers} nodes stay FP32")
    report.warnings += _interface_warnings(wiring, keep_io)
    return report


def _import_standard_operators(model: onnx.ModelProto) -> None:
    """A model or function that only calls functions, or other domains' operators, has had no need of them."""
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    version = max(map(walk.opset, owners)) or _OPSET_FOR_CASTS
    for owner, root in zip(owners, walk.roots(model), strict=True):
        if not walk.opset(owner) and any(walk.is_standard(node) for node in walk.nodes_in(root)):
            owner.opset_import.add(domain="", version=version)


def _reasons(ops: Sequence[Op]) -> list[str]:
    by_reason = defaultdict(list)
    for op in ops:
        if op.reason:
            by_reason[op.reason].append(op.node.op_type)
    return [f"{tally(kinds)}: {reason}" for reason, kinds in by_reason.items()]


def _interface_warnings(wiring: Wiring, keep_io: bool) -> list[str]:
    def stays(tensor: Tensor) -> bool:
        return tensor.declared == onnx.TensorProto.FLOAT and not tensor.half

    inputs = list(filter(stays, wiring.main.inputs))
    if keep_io:
        defaults = [tensor.name for tensor in inputs if tensor.weight is not None and not tensor.read_as_float]
        fix = "to narrow them, put fold_constants with freeze_inputs = true first"
        return [f"the weights {some_quoted(defaults)} are also inputs, so they stay FP32; {fix}"] if defaults else []
    left = inputs + [tensor for tensor in wiring.main.outputs if stays(tensor) and not tensor.fits]
    return [f"FP16 would not be safe for {some_quoted(t.name for t in left)}, left as FP32"] if left else []
