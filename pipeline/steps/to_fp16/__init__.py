"""Narrowing a model to half precision."""

from collections import defaultdict
from collections.abc import Sequence

import onnx

from pipeline.api import Report, step
from pipeline.errors import Declined, require_known
from pipeline.graph import inference
from pipeline.graph.builder import DEFAULT_OPSET
from pipeline.graph.index import GraphIndex, Node, Scope, Tensor
from pipeline.graph.quantization.precision import BackendName
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import walk
from pipeline.steps.to_fp16.constraints import UNCHANGED
from pipeline.steps.to_fp16.plan import OUT_OF_RANGE, Plan, make_plan
from pipeline.steps.to_fp16.rewrite import Rewrite
from pipeline.util.text import counted, some_quoted, tally


@step(changes="precision", weights=False, must_match=True, cleanup=False)
def to_fp16(
    model: onnx.ModelProto,
    *,
    keep_io: bool = True,
    keep_ops: tuple[str, ...] = (),
    keep_nodes: tuple[str, ...] = (),
    backend: BackendName = None,
) -> Report:
    """Narrow FLOAT to FLOAT16, in subgraphs and functions too.

    With `keep_io` the inputs and outputs stay FP32, as do initializers that a caller may override. `keep_ops` and
    `keep_nodes` (names or globs) list what else to leave in FP32.

    These also stay FP32, behind Casts: operators with no FP16 form, arithmetic on sizes (such as Resize's scales),
    sequences, the inputs and outputs of subgraphs, and a spelled-out LayerNorm or RMSNorm from its squares to their
    root. So does a constant that FP16 cannot hold, with the nodes that carry it: nothing is clamped, and an attention
    mask's -3.4e38 stays FP32 up to its Softmax. Other activations that overflow cannot be seen here; the equivalence
    check computes in real FP16, and gives the `keep_nodes` that cures them.

    For LiteRT and ncnn it narrows the converted weights alone.
    """
    if 0 < walk.opset(model) < 6:
        raise Declined(f"opset {walk.opset(model)} is too old; put set_opset before this step")
    if keep_ops:
        require_known("operator", keep_ops, dict.fromkeys(node.op_type for node in walk.nodes(model)))
    is_named = choose_nodes(model, keep_nodes)
    index = GraphIndex(model, typed=inference.infer_shapes(model))
    plan = make_plan(index, lambda node: node.op_type in keep_ops or is_named(node), keep_io=keep_io)

    roots = [index.main, *index.called_functions]
    scopes = [scope for root in roots for scope in root.nested()]
    nodes = [node for scope in scopes for node in scope.nodes]
    report = Report(declined=_reasons(plan, nodes))
    narrowed = sum(plan.narrowing[node] != UNCHANGED for node in nodes)
    weights = [tensor for scope in scopes for tensor in scope.initializers]
    if not narrowed and plan.half.isdisjoint((*index.main.inputs, *weights)):
        return report

    casts = sum(Rewrite(plan, root, half_outputs=not keep_io and root is index.main).casts for root in roots)
    if casts:
        _import_standard_operators(model)
    halved = sum(tensor in plan.half for tensor in weights)
    report.changed = [f"narrowed {narrowed} nodes and {halved} initializers, with {casts} new Casts"]
    if carriers := sum(reason == OUT_OF_RANGE for reason in plan.reasons.values()):
        constants = some_quoted(plan.out_of_range_constants) or "some constants"
        report.warnings.append(f"FP32 stays in {counted(carriers, 'node')}, since FP16 cannot hold {constants}")
    report.warnings += _interface_warnings(plan, index.main, keep_io)
    return report


def _import_standard_operators(model: onnx.ModelProto) -> None:
    """The new Casts need the standard opset, which a model or function without standard operators may not import."""
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    version = max(map(walk.opset, owners)) or DEFAULT_OPSET
    for owner, root in zip(owners, walk.roots(model), strict=True):
        if not walk.opset(owner) and any(walk.is_standard(node) for node in walk.nodes_in(root)):
            owner.opset_import.add(domain="", version=version)


def _reasons(plan: Plan, nodes: Sequence[Node]) -> list[str]:
    by_reason = defaultdict(list)
    for node in nodes:
        if node in plan.reasons:
            by_reason[plan.reasons[node]].append(node.op_type)
    return [f"{tally(kinds)}: {reason}" for reason, kinds in by_reason.items()]


def _interface_warnings(plan: Plan, main: Scope, keep_io: bool) -> list[str]:
    def stays(tensor: Tensor) -> bool:
        return tensor.element_type == onnx.TensorProto.FLOAT and tensor not in plan.half

    inputs = list(filter(stays, main.inputs))
    if keep_io:
        defaults = [t.name for t in inputs if t.initializer is not None and t not in plan.read_as_float]
        fix = "to narrow them, put fold_constants with freeze_inputs = true first"
        return [f"the weights {some_quoted(defaults)} are also inputs, so they stay FP32; {fix}"] if defaults else []
    left = inputs + [tensor for tensor in main.outputs if stays(tensor) and tensor in plan.out_of_range]
    return [f"FP16 would not be safe for {some_quoted(t.name for t in left)}, left as FP32"] if left else []
