"""Quantizing a model to INT8."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from pipeline import runtimes
from pipeline.api import Report, step
from pipeline.errors import BuildError
from pipeline.graph.external_tool import ToolEdit
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version
from pipeline.graph.interface import fed_inputs
from pipeline.graph.names import FreshNames
from pipeline.graph.npz_inputs import read_samples
from pipeline.graph.opsets import convert_opset
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array
from pipeline.runtimes import quantizer
from pipeline.steps.quantize.choice import ASKED, Choice, weights_as_initializers
from pipeline.util.text import tally

_DYNAMIC_OPSET, _STATIC_OPSET = 11, 13


@step(changes="precision", weights=False)
def quantize(
    model: onnx.ModelProto,
    *,
    calibration: Path | None = None,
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
    choice = Choice(model, is_kept, static=bool(samples))
    report = Report(declined=[_line(reason, nodes) for reason, nodes in choice.left.items()])
    report.warnings = [f"not quantized: {_line(why, nodes)}" for why, nodes in choice.left.items() if why != ASKED]
    if not choice.nodes:
        report.warnings = report.warnings or ["quantize found no node to quantize"]
        return report

    report.changed.append(f"quantized {tally(node.op_type for node in choice.nodes)}")
    report.facts = {"calibrated": True} if samples else {}
    chosen = {node.output[0] for node in choice.nodes}
    if walk.opset(model) < (needed := _STATIC_OPSET if samples else _DYNAMIC_OPSET):
        report.changed.append(f"raised the opset from {walk.opset(model)} to {needed}")
        report.warnings += convert_opset(model, needed)[1]
    raise_ir_version(model, OVERRIDABLE_FROM_IR)
    weights_as_initializers(model.graph, choice.weights)
    edit = ToolEdit(model)
    nodes = _single_out(edit, chosen, static=bool(samples))
    edit.rewrite(
        "onnxruntime's quantizer",
        lambda given, written, external: runtimes.call(
            quantizer.quantize, given, written, external, nodes, per_channel, samples
        ),
    )
    return report


def _samples(path: Path, graph: onnx.GraphProto) -> list[dict[str, Array]]:
    samples = read_samples(path, fed_inputs(graph))
    for name, array in (item for sample in samples for item in sample.items()):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise BuildError(f'"{name}" in {path.name} holds NaN or infinity', fix="calibrate on finite values")
    if not any(array.size for sample in samples for array in sample.values()):
        raise BuildError(f"{path.name} holds no data", fix="save at least one sample")
    return samples


def _single_out(edit: ToolEdit, chosen: set[str], *, static: bool) -> dict[str, str]:
    """Give the nodes that write the `chosen` tensors names of their own. Returns their operators by those names."""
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


def _line(reason: str, nodes: list[onnx.NodeProto]) -> str:
    return f"{tally(node.op_type for node in nodes)}: {reason}"
