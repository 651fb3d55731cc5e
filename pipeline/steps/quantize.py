"""Quantizing a model to INT8."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container

import numpy as np
import onnx
from onnx import TensorProto

from pipeline import runtimes
from pipeline.api import Report, step
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.graph import operators
from pipeline.graph.elements import FLOATS
from pipeline.graph.external_tool import ToolEdit
from pipeline.graph.fields import keep_only
from pipeline.graph.index import GraphIndex, Scope, Tensor
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version
from pipeline.graph.interface import fed_inputs
from pipeline.graph.names import FreshNames
from pipeline.graph.opsets import convert_opset
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.image_folder import Samples
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array, read_array
from pipeline.runtimes import quantizer
from pipeline.util.text import tally

_DYNAMIC_OPSET, _STATIC_OPSET = 11, 13
_ASKED = "keep_nodes"
_WEIGHT_AT = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
_SMALLEST_EMBEDDING = 16  # a narrower table holds anchors or coordinates, which must not round


@step(changes="precision", weights=False)
def quantize(
    model: onnx.ModelProto,
    *,
    calibration: Samples | None = None,
    per_channel: bool = False,
    keep_nodes: tuple[str, ...] = (),
) -> Report:
    """Quantize to INT8 with onnxruntime's quantizer. The inputs and outputs keep their types.

    It takes the Conv, MatMul and Gemm nodes that have a constant FP32 weight, and embedding tables. The rest, such as
    masks, Softmax and box decoding, stays FP32, as does all inside functions.

    Without `calibration` the quantization is dynamic: ranges are measured on each run. That suits transformers in
    onnxruntime, and covers subgraphs too. With it the quantization is static, in the symmetric QuantizeLinear and
    DequantizeLinear pairs that TensorRT and OpenVINO read, and covers ConvTranspose too. `calibration` is an `.npz`
    with an array of real data for each input name: one sample, or many along an extra first axis.

    `per_channel` gives each output channel of a weight its own scale, which is more accurate; a dynamic Conv has no
    such form. Dynamic weights then use 7 of their 8 bits, since a CPU without VNNI would saturate on all 8.

    `keep_nodes` lists nodes to leave in FP32, by name or glob; an unnamed node goes by its first output. Nodes that
    share their weights stay FP32 too. The opset rises if it is below 11, or below 13 with `calibration`.

    INT8 errors add up from layer to layer, so the verdict is often `unverified`: measure the accuracy on real data.
    With `calibration`, also give real `inputs` in `verify`, since made-up ones may leave the calibrated ranges.
    """
    is_kept = choose_nodes(model, keep_nodes)
    samples = _samples(calibration, model.graph) if calibration else []
    selection = _Selection(model, is_kept, static=bool(samples))
    report = Report(declined=[_skipped_line(reason, nodes) for reason, nodes in selection.skipped.items()])
    report.warnings = [
        f"not quantized: {_skipped_line(why, nodes)}" for why, nodes in selection.skipped.items() if why != _ASKED
    ]
    if not selection.nodes:
        report.warnings = report.warnings or ["quantize found no node to quantize"]
        return report

    report.changed.append(f"quantized {tally(node.op_type for node in selection.nodes)}")
    report.facts = {"calibrated": True} if samples else {}
    chosen = {node.output[0] for node in selection.nodes}
    if walk.opset(model) < (needed := _STATIC_OPSET if samples else _DYNAMIC_OPSET):
        report.changed.append(f"raised the opset from {walk.opset(model)} to {needed}")
        report.warnings += convert_opset(model, needed)[1]
    raise_ir_version(model, OVERRIDABLE_FROM_IR)
    _weights_as_initializers(model.graph, selection.weights)
    edit = ToolEdit(model)
    nodes = _name_uniquely(edit, chosen, static=bool(samples))
    edit.rewrite(
        "onnxruntime's quantizer",
        lambda given, written, external: runtimes.call(
            quantizer.quantize, given, written, external, nodes, per_channel, samples
        ),
    )
    return report


def _samples(path: Samples, graph: onnx.GraphProto) -> list[dict[str, Array]]:
    samples = list(read_samples(path, fed_inputs(graph)))
    for name, array in (item for sample in samples for item in sample.items()):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise BuildError(f'"{name}" in {path.name} holds NaN or infinity', fix="calibrate on finite values")
    if not any(array.size for sample in samples for array in sample.values()):
        raise BuildError(f"{path.name} holds no data", fix="save at least one sample")
    return samples


def _name_uniquely(edit: ToolEdit, chosen: set[str], *, static: bool) -> dict[str, str]:
    """Give a unique name to each node that writes a `chosen` tensor, since the quantizer selects nodes by name.

    Returns the operator of each by that name.
    """
    nodes = list(walk.nodes_in(edit.copy.graph))
    uses, fresh = Counter(node.name for node in nodes), FreshNames(edit.copy.graph)
    named = {}
    for node in nodes:
        if node.output and node.output[0] in chosen:
            if not node.name or uses[node.name] > 1:
                node.name = fresh.take(f"{node.output[0]}_{node.op_type}")
            named[node.name] = node.op_type
            if node.op_type == "Gemm" and not static:
                named[f"{node.name}_MatMul"] = "MatMul"
        elif node.op_type == "Gemm" and not static:  # the quantizer would split it into MatMul and Add all the same
            edit.hide(node)
    return named


def _skipped_line(reason: str, nodes: list[onnx.NodeProto]) -> str:
    return f"{tally(node.op_type for node in nodes)}: {reason}"


class _Selection:
    """The nodes to quantize. Left to choose for itself, the quantizer would round masks and pixel boxes too."""

    def __init__(self, model: onnx.ModelProto, is_kept: Callable[[onnx.NodeProto], bool], *, static: bool) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.skipped: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        """The nodes with a weight that stay FP32, by reason."""
        self._static, self._is_kept = static, is_kept
        self._kept_weights = {name for node in walk.nodes(model) if is_kept(node) for name in node.input}
        self._defaults = {tensor.name: tensor for tensor in model.graph.initializer}
        self._visit(GraphIndex(model).main, "")
        for function in model.functions:
            inside = list(walk.nodes_in(function))
            if found := [node for node in inside if node.op_type in _WEIGHT_AT.keys() - {"Gather"}]:
                self.skipped["inside a function"] += found

    @property
    def weights(self) -> set[str]:
        """The tensors that the chosen nodes read."""
        return {name for node in self.nodes for name in node.input}

    def _visit(self, scope: Scope, scope_reason: str) -> None:
        """`scope_reason` is the reason why nothing in this graph can be quantized, if there is one."""
        for node in scope.nodes:
            for subgraph in node.subgraphs:
                unseen = "inside a subgraph, where calibration cannot see" * self._static
                self._visit(subgraph, scope_reason or (_ASKED if self._is_kept(node.proto) else unseen))
            if node.op_type not in _WEIGHT_AT or not walk.is_standard(node.proto):
                continue
            tensor = node.inputs[_WEIGHT_AT[node.op_type]]
            weight = tensor.constant or self._defaults.get(tensor.name)
            if weight is None or not _is_weight(node.proto, weight):
                continue
            if reason := scope_reason or self._reason_to_skip(node.proto, tensor, weight):
                self.skipped[reason].append(node.proto)
            else:
                self.nodes.append(node.proto)

    def _reason_to_skip(self, node: onnx.NodeProto, tensor: Tensor, weight: TensorProto) -> str:
        if tensor.name in self._kept_weights:
            return _ASKED
        if tensor.constant is None:
            return "their weights are also inputs; put fold_constants with freeze_inputs = true first"
        if weight.data_type != TensorProto.FLOAT:
            return "their weights are not FP32" + "; put to_fp32 first" * (weight.data_type != TensorProto.DOUBLE)
        if not self._static and (node.op_type == "ConvTranspose" or _is_general_gemm(node)):
            return "they have no dynamic form; give calibration"
        if not np.isfinite(read_array(weight)).all():
            return "their weights hold NaN or infinity"
        return ""


def _is_weight(node: onnx.NodeProto, tensor: TensorProto) -> bool:
    if tensor.data_type not in FLOATS or len(tensor.dims) < 2 or 0 in tensor.dims:
        return False
    if node.op_type != "Gather":
        return True
    by_rows = len(tensor.dims) == 2 and not any(attribute.i for attribute in node.attribute)
    return by_rows and tensor.dims[1] >= _SMALLEST_EMBEDDING and tensor_refs.is_large(tensor)


def _is_general_gemm(node: onnx.NodeProto) -> bool:
    """Whether the node is a Gemm that is more than a MatMul and an Add."""
    plain = {"alpha": 1, "beta": 1, "transA": 0}
    return any(onnx.helper.get_attribute_value(a) != plain[a.name] for a in node.attribute if a.name in plain)


def _weights_as_initializers(graph: onnx.GraphProto, names: Container[str]) -> None:
    """Turn these Constant nodes into initializers, since the quantizer mistakes their results for activations."""
    moved = set()
    for node in graph.node:
        for inner in walk.subgraphs(node):
            _weights_as_initializers(inner, names)
        if (tensor := operators.constant_of(node)) is not None and node.output[0] in names:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
            moved.add(node.output[0])
    keep_only(graph.node, lambda node: moved.isdisjoint(node.output))
