"""The `tensorrt` backend: the rules of TensorRT 10 and 11, and the trtexec command."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from onnx import TensorProto

from pipeline.backends import cures, loading, rules, script
from pipeline.backends.analysis import Analysis, Dependence, is_onnx_operator
from pipeline.backends.base import LoadResult, TargetModel, backend
from pipeline.backends.cures import REPLACE, Cure
from pipeline.backends.findings import Review
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.tensorrt import rtx
from pipeline.backends.tensorrt.element_types import check_types
from pipeline.backends.tensorrt.profile import extreme_shapes, guessed_profiles, read_profile, shape_tensors
from pipeline.checks.trial import Trial
from pipeline.graph.elements import element_types
from pipeline.graph.index import Node
from pipeline.graph.quantization.precision import Precision
from pipeline.onnx_io import walk
from pipeline.util.text import quoted, shortened
from pipeline.util.toml_text import toml_value

_LOWEST_OPSET = 9
_HIGHEST_OPSET = {10: 20, 11: 24}
_SCRIPT = "trtexec.sh"
_PLAN_FILE = "model.plan"
_PLUGINS_GONE_IN_11 = ("BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "NMS_TRT", "NMSDynamic_TRT", "EfficientNMS_ONNX_TRT")
_TFLITE_NMS = "TFLiteNMS_TRT"
_PLUGIN_NOTES = {
    "EfficientNMS_TRT": "a plug-in that comes with TensorRT, deprecated since 10.12",
    _TFLITE_NMS: "a plug-in from a fork of TensorRT 8.2, whose flags the script keeps to: `plugins` must name it",
    **dict.fromkeys(_PLUGINS_GONE_IN_11, "a plug-in that was deprecated in TensorRT 9 and removed from 11"),
}
_SAME_AS_ONNX = ("Gelu", "GridSample", "Range", "Trilu", "QuantizeLinear", "DequantizeLinear")
"""onnxruntime's operators that mean what ONNX's of the same name do."""
_DENSE_BELOW = float(np.float32(0.007))  # kernelSelectThreshold in the plug-in's efficientNMSInference.cu
_NARROW = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.FLOAT8E4M3FN, TensorProto.INT4}


def apply_rules(target: TargetModel, review: Review) -> None:
    _warn_of_profile(target, review)
    version = _version(target)
    analysis, operators = Analysis(target.model), read_table(__package__, "tensorrt")
    rules.check_opset(review, target.model, f"TensorRT {version}.1", _LOWEST_OPSET, _HIGHEST_OPSET[version])
    for operator, nodes in rules.grouped(analysis.nodes, lambda node: node.op_type).items():
        _check_operator(target, analysis, review, operator, nodes)
    _check_threshold(analysis, review)
    check_types(target, review, analysis, operators)
    rules.check_limits(review, analysis, operators, "TensorRT")
    review.notes.append(operators.citation)


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    loading.require_extra(rtx.NAME, "tensorrt_rtx_bindings", "tensorrt")
    return rtx.check(folder / target.file(MODEL_FILE), read_profile(target))


def _deploy_hint(target: TargetModel) -> str:
    release = f"TensorRT {_version(target)}"
    if _needs_version_8(target):
        release = f"the TensorRT that has {_TFLITE_NMS} (on 8.2, add --fp16 or --int8 for those types)"
    return (
        f"# On the GPU that will run it, with {release}. `sh {shlex.quote(target.file(_SCRIPT))}` does the same.\n"
        f"{script.command_text(_command(target))}"
    )


@backend(
    name="tensorrt",
    precision=Precision("tensorrt"),
    files=[MODEL_FILE, _SCRIPT],
    operators=read_table(__package__, "tensorrt").operators,
    runtime_libraries=[f"tensorrt-rtx-{cuda}-{part}" for cuda in ("cu13", "cu12") for part in ("bindings", "libs")],
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=("opset", "operator", "restriction", "uint8", "type", rules.RUNTIME_FAULT),
    load=_load,
    sizes=extreme_shapes,
    deploy=_deploy_hint,
)
def write(
    target: TargetModel,
    folder: Path,
    *,
    version: Annotated[Literal[10, 11], "TensorRT's major version"] = 11,
    min_shapes: Annotated[
        Mapping[str, list[int]], "The smallest shape of each dynamic input, or a shape tensor's values"
    ] = {},
    opt_shapes: Annotated[
        Mapping[str, list[int]], "The usual shape of each dynamic input, or a shape tensor's values"
    ] = {},
    max_shapes: Annotated[
        Mapping[str, list[int]], "The largest shape of each dynamic input, or a shape tensor's values"
    ] = {},
    tf32: Annotated[bool, "Let the GPU round FP32 factors to 10 bits, which is faster and is not checked"] = False,
    plugins: Annotated[Sequence[str], "The paths of plug-in libraries on the machine that runs trtexec"] = (),
) -> dict[str, str]:
    """TensorRT: the model with its trtexec command, parsed and built by TensorRT-RTX"""
    return target.write_model(folder) | script.write_script(folder / target.file(_SCRIPT), _command(target))


def _version(target: TargetModel) -> int:
    return int(target.options["version"])


def _check_operator(target: TargetModel, analysis: Analysis, review: Review, operator: str, nodes: list[Node]) -> None:
    """TensorRT goes by an operator's name alone, and looks among the plug-ins for one that it does not know."""
    version, plugins = _version(target), target.options.get("plugins")
    entry = read_table(__package__, "tensorrt").operators.get(operator)
    message, cure = f"TensorRT {version} has no {operator}", Cure(REPLACE)
    if entry and entry.since <= version:
        namesakes = (node for node in nodes if not walk.is_standard(node.proto))
        for domain, group in rules.grouped(namesakes, lambda node: node.proto.domain).items():
            if domain != "com.microsoft" or operator not in _SAME_AS_ONNX:
                message = f"TensorRT ignores the domain {domain}, and would run ONNX's own {operator} in place of this"
                rules.refuse(review, "operator", message, cure, group, operator)
        return
    if entry:
        message = f"TensorRT {version}.1 has no {operator}"
        cure = Cure(f"set version = {entry.since}, or allow it if your release of TensorRT {version} has it")
    elif operator in _PLUGINS_GONE_IN_11 and version >= 11 and not plugins:
        cure = Cure("set version = 10, or replace the detector's tail with append_nms")
    elif note := _origin(operator):
        review.notes.append(f"{shortened(rules.labels(nodes))} is {note}")
        return
    elif not is_onnx_operator(nodes[0].proto) and nodes[0].proto.domain not in rules.ONNXRUNTIME_DOMAINS:
        if plugins:
            review.warnings.append(f"{operator} must come from one of the plugins, which was not checked")
            return
        cure = Cure(f"name its library in the option plugins, or {REPLACE}")
    elif all(analysis.dependence(node) < Dependence.DATA for node in nodes):
        cure = cures.folding(target.model, [analysis.dependence(node) for node in nodes])
    elif operator in ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"):
        cure = Cure("dynamic quantization writes this: ship the float model, or give quantize a calibration set")
    rules.refuse(review, "operator", message, cure, nodes, operator)


def _origin(operator: str) -> str:
    """Where an operator comes from that TensorRT has, though ONNX does not."""
    if operator in _PLUGIN_NOTES:
        return _PLUGIN_NOTES[operator]
    if operator in read_table(__package__, "plugins").operators:
        return "a plug-in that comes with TensorRT 10; most are deprecated, so see that your release still has it"
    if operator in read_table(__package__, "extensions").operators:
        return "an operator of TensorRT's own parser; see that your release has it already"
    return ""


def _check_threshold(analysis: Analysis, review: Review) -> None:
    def is_low(node: Node) -> bool:
        return any(each.name == "score_threshold" and each.f < _DENSE_BELOW for each in node.proto.attribute)

    if low := [node for node in analysis.nodes if node.op_type == "EfficientNMS_TRT" and is_low(node)]:
        message = (
            f"with a score_threshold below {_DENSE_BELOW:g}, EfficientNMS_TRT keeps the boxes that it rejects, with a "
            "score of -32768, and may count them in num_detections"
        )
        cure = Cure(f"give append_nms a score_threshold of {_DENSE_BELOW:g} or more")
        rules.refuse(review, rules.RUNTIME_FAULT, message, cure, low, "EfficientNMS_TRT")


def _warn_of_profile(target: TargetModel, review: Review) -> None:
    profile = read_profile(target)
    if missing := [value for value in cures.dynamic_inputs(target.model) if value.name not in profile]:
        example = cures.guessed_shapes(missing)
        review.guessed_options = None if profile else partial(guessed_profiles, missing)
        review.warnings.append(
            f"there is no shape profile for {shortened([rules.input_label(value) for value in missing])}, and an "
            f"engine needs one: set min_shapes, opt_shapes and max_shapes, such as opt_shapes = {toml_value(example)}"
            ", or fix the axes with set_input_shapes"
        )
    if unset := [name for name in shape_tensors(target.model) if name not in profile]:
        review.warnings.append(
            f"the values of input {quoted(unset)} decide a shape, and trtexec would build an engine that takes only "
            "ones for them: give their range in min_shapes, opt_shapes and max_shapes, or fix them with bind_inputs"
        )
    if awkward := [name for name in profile if "," in name or "'" in name]:
        review.warnings.append(
            f"trtexec splits its shape options at commas and apostrophes, so it will misread {quoted(awkward)}; "
            "the rename step can give a plainer name"
        )


def _command(target: TargetModel) -> list[str]:
    model, plan = target.file(MODEL_FILE), target.file(_PLAN_FILE)
    arguments = ["trtexec", f"--onnx={model}", f"--saveEngine={plan}"]
    # trtexec 8.2 stops at a flag that it does not know. Later ones take --plugins too, with a warning.
    is_old = _needs_version_8(target)
    arguments += [] if is_old else ["--skipInference"]
    if not target.options.get("tf32"):
        arguments.append("--noTF32")  # by default it rounds the factors of FP32 products, and no check did
    if _version(target) == 10 and not is_old and _NARROW & element_types(target.model):
        arguments.append("--stronglyTyped")  # as 11 always is; --fp16 would also narrow what was kept in FP32
    if profile := read_profile(target):
        for position, option in enumerate(("minShapes", "optShapes", "maxShapes")):
            shapes = (_shape_option(name, each[position]) for name, each in profile.items())
            arguments.append(f"--{option}={','.join(shapes)}")
    flag = "--plugins" if is_old else "--staticPlugins"
    return arguments + [f"{flag}={library}" for library in target.options.get("plugins") or ()]


def _needs_version_8(target: TargetModel) -> bool:
    return any(node.op_type == _TFLITE_NMS for node in walk.nodes(target.model))


def _shape_option(name: str, shape: list[int]) -> str:
    sizes = "x".join(map(str, shape))
    return f"'{name}':{sizes}" if ":" in name else f"{name}:{sizes}"
