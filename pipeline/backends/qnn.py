"""The `qnn` backend: Qualcomm's Hexagon NPU, through onnxruntime's QNN provider."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import onnx

from pipeline.backends import converters, loading, npu, rules
from pipeline.backends.base import LoadResult, Opening, TargetModel, backend
from pipeline.backends.cures import REPLACE
from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError
from pipeline.graph import dataflow, operators
from pipeline.graph.op_groups import QDQ, REORDERING
from pipeline.graph.quantization.layers import WEIGHT_AT
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.graph.selection import choose_nodes
from pipeline.onnx_io import walk
from pipeline.runtimes import qnn
from pipeline.runtimes.environment import LOG
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.runtimes.tools import ENVIRONMENT, QNN
from pipeline.util.text import shortened

Soc = Literal["qcs6490", "sm8350", "sm8450", "sm8475", "sm8550", "sm8650", "sm8750", "sm8850", "sc8380xp"]


class _Chip(NamedTuple):
    number: int
    """In QNN's list of SoCs."""
    architecture: int

    @property
    def has_fp16(self) -> bool:
        return self.architecture > 68

    @property
    def options(self) -> dict[str, str]:
        return {"soc_model": str(self.number), "htp_arch": str(self.architecture)}


_CHIPS = {
    "qcs6490": _Chip(35, 68),
    "sm8350": _Chip(30, 68),
    "sm8450": _Chip(36, 69),
    "sm8475": _Chip(42, 69),
    "sm8550": _Chip(43, 73),
    "sm8650": _Chip(57, 75),
    "sm8750": _Chip(69, 79),
    "sm8850": _Chip(87, 81),
    "sc8380xp": _Chip(60, 73),
}
_LEAVING = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Celu", "Cosh", "Erf", "Hardmax", "Mish", "Shrink", "Sinh"),
    "Softsign",
)
_SCALE_PER_CHANNEL_FROM = 13
_CHANNELS_LAST = "com.ms.internal.nhwc"
"""The provider moves a layer to this domain before it tries it, and then has no way back to the CPU."""
_INVALID = re.compile(r"failed for node `([^`]*)`")
_COMPILED = "EPContext"


def apply_rules(target: TargetModel, review: Review) -> None:
    npu.apply_rules(target, review, "QNN", _LEAVING)
    npu.require_method(target, ["minmax", "percentile", "entropy"])
    if any(asked.parameters["per_channel"] for asked in target.narrowing):
        rules.check_opset(review, target.model, "QNN's quantizer", _SCALE_PER_CHANNEL_FROM, None)
    if target.external_data:
        raise BuildError("QNN compiles the weights into model.onnx", fix="leave external_data out")


def _open(target: TargetModel, folder: Path) -> Opening:
    load = partial(qnn.Emulator, folder / target.file(MODEL_FILE), _CHIPS[target.options["soc"]].options)
    return loading.BackendSession(load, QNN.runtime())


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    """On YOLO11n, FP16's rounding moves a box by 4 pixels. With the table of the fused SiLU it is 117, as in QNN."""
    try:
        return npu.load(target, folder, trial)
    except WrongResults as error:
        if silus := [] if target.narrowing else _fused_silus(target.model.graph):
            error.details.append(
                "in FP16, QNN fuses a SiLU into its convolution and is then off by up to 0.02, which is more than "
                f"rounding and may add up: {shortened(silus)}"
            )
            error.fix = f"add quantize with a calibration, and an accuracy gate; or {error.fix}"
        raise


def _fused_silus(graph: onnx.GraphProto) -> list[str]:
    results = {node.output[0] for node in graph.node if node.op_type == "Conv"}
    products = {frozenset(node.input) for node in graph.node if node.op_type == "Mul"}
    gates = (node for node in graph.node if node.op_type == "Sigmoid" and node.input[0] in results)
    return [walk.label(node) for node in gates if frozenset([*node.input, *node.output]) in products]


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    lines = [
        "import onnxruntime as ort",
        "import onnxruntime_qnn as qnn",
        "ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())",
        "devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]",
        "options = ort.SessionOptions()",
        'options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path()})',
        f"session = ort.InferenceSession({literal(target.file(MODEL_FILE))}, options)",
        "outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))",
    ]
    return {"deploy": "\n".join(lines), "npu": npu.report_of(target, folder)}


@backend(
    name="qnn",
    files=[MODEL_FILE, npu.REPORT],
    static_shapes=True,
    libraries=[f"{ENVIRONMENT}{QNN.name}"],
    fp16=True,
    precision=Precision(converter=NARROWING_STEPS),
    rules=apply_rules,
    rule_names=npu.RULE_NAMES,
    open=_open,
    load=_load,
    describe=_describe,
)
def write(target: TargetModel, folder: Path, *, soc: Annotated[Soc, "The chip to compile for"]) -> dict[str, str]:
    """Qualcomm's NPU: model.onnx, compiled by QNN and run in its emulator"""
    QNN.require()
    chip, marked, allowed = _CHIPS[soc], npu.Marked(target), []
    with converters.scratch_copy(marked.target, folder) as scratch:
        source, result = scratch.absolute() / MODEL_FILE, scratch.absolute() / "compiled.onnx"
        for asked in target.narrowing:
            is_kept = choose_nodes(target.model, asked.parameters["keep_nodes"])
            tail = _after_last_layers(target.model.graph) if chip.has_fp16 else []
            floats = [mark for mark, node in marked.nodes.items() if is_kept(node) or node in tail]
            allowed += [] if chip.has_fp16 else npu.require_one_scale(target, asked, scratch)
            samples, quantized = npu.saved_samples(target, scratch), source.with_name("int8.onnx")
            settings = {key: asked.parameters[key] for key in ("method", "per_channel")}
            npu.call(QNN, marked, scratch, qnn.quantize, source, quantized, samples, floats, settings)
            source = quantized
        cure = REPLACE if chip.has_fp16 else f"quantize it, since {soc} has no floats; or {REPLACE}"
        try:
            npu.call(QNN, marked, scratch, qnn.compile_model, source.name, result.name, chip.options)
        except Refused as refusal:
            if _CHANNELS_LAST not in " ".join(refusal.details):
                raise
            refused = marked.named_in(" ".join(_INVALID.findall((scratch / LOG).read_text(errors="replace"))))
            message = "QNN cannot put {} on the NPU, nor compile the model with it on the CPU"
            broken = npu.leaving_npu(message, refused, cure)
            npu.require_unbroken(Review(target.backend, broken), fix="do as told above")
            raise
        # If the NPU takes no node, nothing is written.
        nodes = onnx.load(result if result.exists() else source).graph.node
        left = [node for node in nodes if node.op_type != _COMPILED]
        found = npu.leaving_npu("QNN leaves {} on the CPU", _origins(left, marked), cure)
        allowed += npu.require_allowed(target, found)
        if len(left) == len(nodes):
            raise Refused("QNN put no node on the NPU", fix='use the backend "onnxruntime" for this model')
        os.replace(result, folder / target.file(MODEL_FILE))
    converters.require_loadable(target, _open(target, folder))
    return npu.finish(
        target,
        folder,
        allowed,
        compiler=QNN.version,
        checked_by=f"Qualcomm's emulator runs the shipped {target.file(MODEL_FILE)} on the CPU",
        placement={"npu_partitions": len(nodes) - len(left), "cpu_operators": len(left)},
        estimates={"note": "QNN's provider gives no estimates"},
    )


def _after_last_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """What follows them, such as decoding boxes and joining them with scores, is cheap in FP16 and ruined in INT8."""
    stored, writers = operators.stored_tensors(graph), {name: node for node in graph.node for name in node.output}

    def is_layer(node: onnx.NodeProto) -> bool:
        if node.op_type not in WEIGHT_AT or node.op_type == "Gather":
            return False
        before = writers.get(node.input[0])
        while before and before.op_type in REORDERING:
            before = writers.get(before.input[0])
        weight = stored.get(node.input[1])
        averages_bins = before and before.op_type == "Softmax" and weight and sum(n > 1 for n in weight.dims) == 1
        return not averages_bins

    results = [name for node in graph.node if is_layer(node) for name in node.output]
    ahead = {name for node in dataflow.upstream(graph, results) for name in node.output}
    return [node for node in graph.node if ahead.isdisjoint(node.output)] if results else []


def _origins(left: list[onnx.NodeProto], marked: npu.Marked) -> list[onnx.NodeProto]:
    """The user's nodes behind those that stay on the CPU. A pair stays only because its neighbour does."""
    telling = [node for node in left if node.op_type not in QDQ] or left
    return [
        origin
        for node in telling
        for origin in marked.named_in(node.name) or marked.named_in(" ".join(node.output)) or [node]
    ]
