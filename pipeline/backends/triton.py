"""The `triton` backend: a model folder for Triton's ONNX Runtime backend. No server is run.

The config follows Triton's docs/user_guide/model_configuration.md, and the checks that its core and that backend make
when they load a model.
"""

import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import onnx
from google.protobuf.text_encoding import CEscape
from onnx import TensorProto

from pipeline.backends import converters, loading, ort, rules
from pipeline.backends.base import LoadResult, TargetModel, backend
from pipeline.backends.batching import FREE_BATCH, check_batching
from pipeline.backends.findings import Review, Violation
from pipeline.backends.registry import MODEL_FILE, ONNXRUNTIME
from pipeline.backends.script import command_text
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError
from pipeline.graph import inference
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.quantization.precision import Precision
from pipeline.manifest.model import StepEntry
from pipeline.onnx_io import walk
from pipeline.runtimes.ort import Deployed
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import write_atomically
from pipeline.util.text import shape_text

_CONFIG, _MODEL = "config.pbtxt", f"1/{MODEL_FILE}"
_TYPES = {
    TensorProto.FLOAT: "FP32",
    TensorProto.DOUBLE: "FP64",
    TensorProto.FLOAT16: "FP16",
    TensorProto.BFLOAT16: "BF16",
    **{getattr(TensorProto, name): name for name in ("BOOL", "STRING")},
    **{getattr(TensorProto, f"{u}INT{bits}"): f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)},
}
_LARGEST_BATCH = 2**31 - 1
_CONTAINER = "onnxruntime 1.27, which Triton's container has,"
_HIGHEST_OPSET, _HIGHEST_IR = 26, 13
_VERSION = re.compile(r"[1-9][0-9]*")

Values = list[onnx.ValueInfoProto]


def apply_rules(target: TargetModel, review: Review) -> None:
    _check_options(target)
    rules.check_opset(review, target.model, _CONTAINER, 1, _HIGHEST_OPSET)
    rules.check_ir_version(review, target.model, _CONTAINER, _HIGHEST_IR, _HIGHEST_OPSET)
    ort.check_operators(target, review)
    rules.check_interface_types(review, target.model, "Triton", set(TensorProto.DataType.values()) - set(_TYPES))
    inputs, outputs = _interface(target.model)
    shapes = {value.name: shape_of(value) for value in (*inputs, *outputs) if value.type.HasField("tensor_type")}

    def refuse(rule: str, message: str, cure: str, names: list[str], steps: Sequence[StepEntry] = ()) -> None:
        labels = tuple(
            f'"{name}" {shape_text(shapes[name] or [])}' if rule == "batch" else f'"{name}"' for name in names
        )
        review.broken += [Violation(rule, message, cure, labels, list(steps))] if names else []

    unfit = [name for name, shape in shapes.items() if shape is None or 0 in shape]
    refuse("shape", "Triton needs every rank, and no axis of length 0", "declare it with set_input_shapes", unfit)
    if target.options.get("max_batch_size"):
        fixed = [name for name, shape in shapes.items() if shape is not None and (not shape or type(shape[0]) is int)]
        message = "with max_batch_size, the first axis of every input and output must be a dynamic batch"
        is_curable = any(shapes[name] for name in fixed)
        cure = 'set_batch with size = "batch", or else ' * is_curable + "max_batch_size = 0"
        refuse("batch", message, cure, fixed, [{"use": "set_batch", "size": "batch"}] * is_curable)
        quantizers = [walk.label(node) for node in walk.nodes(target.model) if node.op_type == "DynamicQuantizeLinear"]
        if quantizers and target.options["max_batch_size"] > 1:
            message = "DynamicQuantizeLinear takes one range for a batch, so one request can wreck another's answer"
            cure = "give quantize a calibration set, use quantize_weights, or set max_batch_size = 0"
            review.broken.append(Violation("batch", message, cure, tuple(quantizers)))
        if len(names := {shape[0] for value in inputs if (shape := shapes.get(value.name))} - {None}) > 1 and not fixed:
            review.warnings.append(
                f"Triton takes the first axis of every input for the batch, but they are called "
                f"{', '.join(sorted(map(str, names)))}; if one is no batch, set max_batch_size = 0"
            )


def _open(target: TargetModel, folder: Path) -> loading.BackendSession[Deployed]:
    return loading.BackendSession(partial(Deployed, folder / target.file(_MODEL), threads=target.threads))


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    result = loading.run_trial(trial, _open(target, folder), unrun="built")
    if trial and _is_batch_checked(target):
        check_batching(_open(target, folder), trial, target.options["max_batch_size"])
    result.notes.append("no Triton server was run: the model ran in onnxruntime, and nothing has read config.pbtxt")
    return result


def _deploy_hint(target: TargetModel) -> str:
    name = target.options.get("name") or target.name
    served = f"/models/{name}-{target.part}" if target.part else f"/models/{name}"
    return "\n".join(
        [
            "# In Triton's container. A model's folder gives it its name.",
            command_text(["mkdir", "-p", served]),
            command_text(["cp", "-R", target.file(_CONFIG), target.file("1"), served]),
            "tritonserver --model-repository=/models",
        ]
    )


def _check_paths(target: TargetModel, paths: Collection[str]) -> None:
    """Triton takes each folder of a repository for a model, and each numbered folder of a model for a version.

    An artifact with parts is a repository. Side files may add models and versions of their own to it.
    """
    model_depth = 1 if target.part else 0
    split = [path.split("/") for path in paths]
    for path, names in zip(paths, split, strict=True):
        if len(names) <= model_depth:
            continue
        model, (folder, *below) = names[:model_depth], names[model_depth:]
        inside = [each[model_depth:] for each in split if each[:model_depth] == model]
        if not any(len(each) > 1 and _VERSION.fullmatch(each[0]) for each in inside):
            raise BuildError(
                f'Triton would take the folder of the side file "{path}" for a model, and fail to start',
                fix=f'put it inside a part\'s folder, as "{target.part}/{path}", or in no folder',
            )
        version = _VERSION.match(folder) if below else None  # Triton reads "2024-notes" as 2024
        is_ours = "/".join([*model, _MODEL]) in paths
        if version and is_ours and "/".join([*model, version[0], MODEL_FILE]) not in paths:
            raise BuildError(
                f'Triton would take the folder of the side file "{path}" for version {version[0]} of the model',
                fix="give the folder a name that starts with a letter",
            )


@backend(
    name="triton",
    precision=Precision("onnxruntime"),
    files=[_CONFIG, _MODEL],
    libraries=ONNXRUNTIME,
    runtime_libraries=ONNXRUNTIME,
    onnx_file=_MODEL,
    rules=apply_rules,
    rule_names=("opset", "operator", "type", "shape", "batch"),
    open=_open,
    timed=True,
    load=_load,
    deploy=_deploy_hint,
    check_paths=_check_paths,
)
def write(
    target: TargetModel,
    folder: Path,
    *,
    max_batch_size: Annotated[int, "The largest batch, or 0 if Triton is not to batch", {"minimum": 0}] = 0,
    name: Annotated[str, "The model's name, which its folder on the server must have too"] = "",
) -> dict[str, str]:
    """Triton Inference Server: a model folder with config.pbtxt and 1/model.onnx"""
    files = target.write_model(folder, _MODEL)
    lines = [f"name: {_text(name)}"] if name and not target.part else []
    lines += ['backend: "onnxruntime"', f"max_batch_size: {max_batch_size}"]
    if max_batch_size > 1 and _is_batch_checked(target):
        lines.append("dynamic_batching { }")
    inputs, outputs = _interface(target.model)
    for side, values in ("input", inputs), ("output", _as_in_session(outputs, target, folder)):
        entries = (_entry(value, batched=max_batch_size > 0) for value in values)
        lines += [f"{side} [", ",\n".join(entries), "]"] if values else []
    config = target.file(_CONFIG)
    return files | {config: write_atomically(folder / config, "".join(f"{line}\n" for line in lines).encode())}


def _check_options(target: TargetModel) -> None:
    name = target.options.get("name") or ""
    if name and (name in (".", "..") or not name.isprintable() or {"/", "\\"} & set(name)):
        raise BuildError(f"the option name is {name!r}, which no folder can be called", fix="give a plain name")
    if target.options.get("max_batch_size", 0) > _LARGEST_BATCH:
        raise BuildError("max_batch_size is too large for Triton", fix=f"give at most {_LARGEST_BATCH}")


def _interface(model: onnx.ModelProto) -> tuple[Values, Values]:
    return fed_inputs(model.graph), converters.unique_outputs(inference.infer_shapes(model).graph)


def _is_batch_checked(target: TargetModel) -> bool:
    """Where `allow` waives the rule, joined requests may get wrong answers."""
    return bool(target.options.get("max_batch_size")) and "batch" not in target.allow


def _as_in_session(outputs: Values, target: TargetModel, folder: Path) -> Values:
    """Triton compares an output's dims exactly with onnxruntime's, which may know more or less than ONNX's inference.

    A model that loads only on the server, with a library of operators, keeps the shapes that it has.
    """
    try:
        with _open(target, folder) as session:
            shapes = session.call(Deployed.output_shapes)
    except Refused as refusal:
        if refusal.timed_out:
            raise
        return outputs
    stated = []
    for value in outputs:
        shape = shapes.get(value.name)
        if shape is None:
            stated.append(value)
            continue
        if (0 in shape or (not shape and shape_of(value))) and "shape" not in target.allow:
            raise BuildError(
                f'Triton cannot serve "{value.name}": onnxruntime finds it empty, or of another rank than is declared',
                fix="correct the declared shapes with the step repair, or drop the output with set_outputs",
            )
        if _is_batch_checked(target) and shape[:1] != [-1]:
            raise BuildError(
                f'the first axis of "{value.name}" is no batch: onnxruntime gives it the shape {shape_text(shape)}',
                fix=FREE_BATCH,
            )
        stated.append(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return stated


def _entry(value: onnx.ValueInfoProto, *, batched: bool) -> str:
    shape = shape_of(value)
    dims = [-1] if shape is None else [size if isinstance(size, int) else -1 for size in shape[batched:]]
    fields = [
        f"name: {_text(value.name)}",
        f"data_type: TYPE_{_TYPES.get(value.type.tensor_type.elem_type, 'INVALID')}",
        f"dims: [ {', '.join(map(str, dims or [1]))} ]",
    ]
    # Triton refuses an empty reshape where it does not batch. There its backend takes dims of 1 for a scalar.
    if batched and not dims:
        fields.append("reshape: { shape: [ ] }")
    return "\n".join(["  {", *(f"    {field}" for field in fields), "  }"])


def _text(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
