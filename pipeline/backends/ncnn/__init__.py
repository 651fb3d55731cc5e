"""The `ncnn` backend. pnnx writes the files, and calls the inputs and outputs in0, in1, out0 and so on."""

import os
import re
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import onnx

from pipeline.backends import converters, loading, rules
from pipeline.backends.analysis import Analysis
from pipeline.backends.base import Opening, TargetModel, backend
from pipeline.backends.converters import Converter
from pipeline.backends.findings import Review
from pipeline.backends.ncnn.limits import COMPLAINTS, explained, unlikely_nodes, wrote_wrong_layer
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.errors import BuildError
from pipeline.graph import dataflow
from pipeline.graph.interface import fed_inputs
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.onnx_io import walk
from pipeline.runtimes import ncnn
from pipeline.runtimes.mapping import Interface, Port
from pipeline.runtimes.refusal import USUAL_FIX, Refused
from pipeline.util.installed import PROGRAM, distribution_of

_PARAM, _BIN = "model.param", "model.bin"
_WRITTEN = _RAW_PARAM, _RAW_BIN, _SAMPLE = "model.ncnn.param", "model.ncnn.bin", "model_ncnn.py"
_PNNX = Converter("pnnx", (MODEL_FILE,), _WRITTEN, "ncnn", COMPLAINTS)
_FIRST_WITH_BATCHES = "20261020"  # the release of both pnnx and ncnn from which a Mat has a batch axis
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_BYTES, _FLOAT = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8), onnx.TensorProto.FLOAT
# Only pnnx's sample program says which axis of each tensor is the batch. They are kept with the model as the array
# parameter 20 of its first Input layer, which ncnn reads and does not use.
_BATCH_AXES = " -23320="
_SAMPLE_AXIS = re.compile(r"\b((?:in|out)\d+)\.numpy\([^\n]*?batch_index=(\d+)")


def apply_rules(target: TargetModel, review: Review) -> None:
    converters.require_heeded(target, ["to_fp16"], ["keep_nodes", "keep_ops"])
    converters.check_convertible(target, review, "pnnx")
    review.unlikely += rules.labels(unlikely_nodes(Analysis(target.model)))
    review.notes.append(read_table(__package__, "ncnn").citation)


def _open(target: TargetModel, folder: Path) -> Opening:
    loading.require_extra("ncnn", "ncnn", "ncnn")
    interface = _interface(target, folder)
    axes = {port.runtime_name: _batch_index(port) for port in (*interface.inputs, *interface.outputs)}
    param, weights = folder / target.file(_PARAM), folder / target.file(_BIN)
    names = [port.runtime_name for port in interface.outputs]
    load = partial(ncnn.NcnnModel, param, weights, axes, names, target.threads)
    return loading.BackendSession(converters.mapped(target, load, interface), "ncnn")


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    interface = _interface(target, folder)
    least = _least_version()
    lines = [
        f"import ncnn  # {least} or later",
        "import numpy as np",
        "net = ncnn.Net()",
        "# Without this, a CPU that has FP16 computes in that type.",
        "net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False",
        f"net.load_param({literal(target.file(_PARAM))})",
        f"net.load_model({literal(target.file(_BIN))})",
        "outputs = {}",
        "with net.create_extractor() as extractor:",
    ]
    for port in interface.inputs:
        lines += [
            f'    array = np.ascontiguousarray(inputs[{port.name!r}], "{port.type}")',
            f'    extractor.input("{port.runtime_name}", ncnn.Mat(array, batch_index={_batch_index(port)}).clone())',
        ]
    for port in interface.outputs:
        lines += [
            f'    _, mat = extractor.extract("{port.runtime_name}")',
            f"    outputs[{port.name!r}] = mat.numpy(batch_index={_batch_index(port)}).copy()",
        ]
    return {"deploy": "\n".join(lines), "mapping": interface.record(), "requires": {"ncnn": f">={least}"}}


@backend(
    name="ncnn",
    files=[_PARAM, _BIN],
    operators=read_table(__package__, "ncnn").operators,
    libraries=[f"{PROGRAM}pnnx"],
    runtime_libraries=["ncnn"],
    fp16="fp16",
    precision=Precision(converter=NARROWING_STEPS, reads_only_floats=True),
    rules=apply_rules,
    rule_names=converters.RULE_NAMES,
    open=_open,
    timed=True,
    describe=_describe,
)
def write(
    target: TargetModel, folder: Path, *, fp16: Annotated[bool, "Store the weights as FP16"] = False
) -> dict[str, str]:
    """ncnn: model.param and model.bin, converted by pnnx and run on the CPU"""
    program = _native(_PNNX.find())
    converters.require_runtime("ncnn", "ncnn", "ncnn")
    with converters.scratch_copy(replace(target, model=_taking_floats(target.model)), folder) as scratch:
        complaints = _PNNX.convert(program, scratch, [f"fp16={int(fp16 or bool(target.narrowing))}"])
        (folder / target.file(_PARAM)).write_bytes(_with_batch_axes(target.model, scratch))
        os.replace(scratch / _RAW_BIN, folder / target.file(_BIN))
    for asked in target.narrowing:
        size = (folder / target.file(_BIN)).stat().st_size
        converters.require_narrower(asked, "ncnn", rules.weight_bytes(target.model), size)
    try:
        converters.require_loadable(target, _open(target, folder))
    except Refused as refusal:
        refusal.details = [*explained(complaints, target.model), *refusal.details]
        raise
    if wrote_wrong_layer(complaints):
        raise Refused(
            "pnnx cannot convert the model, and wrote layers that compute something else",
            details=explained(complaints, target.model),
            fix=USUAL_FIX,
        )
    return target.hashes(folder)


def _least_version() -> str:
    """pnnx is released with ncnn, and writes layers and parameters that an older ncnn lacks or silently ignores."""
    pnnx = distribution_of("pnnx", _PNNX.find())
    return f"1.0.{max(_FIRST_WITH_BATCHES, pnnx.version if pnnx else '')}"


def _taking_floats(model: onnx.ModelProto) -> onnx.ModelProto:
    """ncnn is fed pixels as floats, and has no layer for the Cast that a model with a uint8 input begins with."""
    copy = deepcopy(model)
    outputs = {value.name for value in copy.graph.output}
    for value in fed_inputs(copy.graph):
        readers = [node for node in copy.graph.node if value.name in dataflow.reads(node)]
        are_casts = all(node.op_type == "Cast" and walk.int_attribute(node, "to") == _FLOAT for node in readers)
        if value.type.tensor_type.elem_type in _BYTES and are_casts and value.name not in outputs:
            value.type.tensor_type.elem_type = _FLOAT
            for node in readers:
                node.op_type = "Identity"
                node.ClearField("attribute")
    return copy


def _native(program: Path) -> Path:
    """The program inside the Python package, since the launcher that pip puts on PATH imports torch."""
    if distribution := distribution_of("pnnx", program):
        inner = Path(str(distribution.locate_file(f"pnnx/{program.name}")))
        return inner if os.access(inner, os.X_OK) else program
    return program


def _blobs(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    sides = {"in": fed_inputs(model.graph), "out": converters.unique_outputs(model.graph)}
    return {f"{side}{number}": value for side, values in sides.items() for number, value in enumerate(values)}


def _with_batch_axes(model: onnx.ModelProto, scratch: Path) -> bytes:
    blobs, axes = _blobs(model), dict(_SAMPLE_AXIS.findall((scratch / _SAMPLE).read_text(errors="replace")))
    if not axes:
        raise BuildError(
            "this pnnx does not say which axis is the batch", fix=f"install pnnx {_FIRST_WITH_BATCHES} or later"
        )
    values = ",".join([str(len(blobs)), *(axes.get(blob, "") for blob in blobs)])
    param, count = re.subn(
        rb"(?m)^Input .*\S", rb"\g<0>" + f"{_BATCH_AXES}{values}".encode(), (scratch / _RAW_PARAM).read_bytes(), count=1
    )
    if not count or axes.keys() != blobs.keys():
        raise Refused(
            "pnnx did not keep the model's inputs and outputs",
            details=[f"it wrote {', '.join(axes)}"],
            fix="give the model inputs that are used and outputs that are computed, with extract or set_outputs",
        )
    return param


def _interface(target: TargetModel, folder: Path) -> Interface:
    found = re.search(rf"{_BATCH_AXES}\d+,(\S+)", (folder / target.file(_PARAM)).read_text(errors="replace"))
    assert found
    interface = Interface([], [])
    for (blob, value), axis in zip(_blobs(target.model).items(), map(int, found[1].split(",")), strict=True):
        is_input = blob.startswith("in")
        element = "int32" if is_input and value.type.tensor_type.elem_type in _INTEGERS else "float32"
        port = Port(value.name, blob, element, batch_axis=None if axis == ncnn.NO_BATCH else axis)
        (interface.inputs if is_input else interface.outputs).append(port)
    return interface


def _batch_index(port: Port) -> int:
    return ncnn.NO_BATCH if port.batch_axis is None else port.batch_axis
