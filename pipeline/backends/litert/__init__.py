"""The `litert` backend. onnx2tf writes the file, and moves the channels of some inputs and outputs to the end.

Which ones is kept in the file itself: as mapping.json in a zip after the flatbuffer, where LiteRT's own metadata keeps
a model's associated files.
"""

import json
import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.backends import converters, loading
from pipeline.backends.base import Opening, TargetModel, backend
from pipeline.backends.converters import Converter
from pipeline.backends.findings import Review
from pipeline.backends.litert.kept import KeptNodes
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.errors import BuildError
from pipeline.graph import dataflow, declared
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.onnx_io import walk
from pipeline.runtimes import litert, ort
from pipeline.runtimes.mapping import Interface, Port, inverse
from pipeline.runtimes.refusal import Refused
from pipeline.util.installed import PROGRAM, distribution_of
from pipeline.util.text import quoted

OPERATORS = read_table(__package__, "litert").operators

_NAME, _MODULE = "LiteRT", "ai_edge_litert.interpreter"
_FILE, _MAPPING = "model.tflite", "mapping.json"
_WRITTEN = "out/model_float32.tflite"
_ONNX2TF = Converter("onnx2tf", ("-i", MODEL_FILE, "-o", os.path.dirname(_WRITTEN)), (_WRITTEN,), "litert")
_STEPS = ("quantize", "to_fp16")
_IMAGE_CHANNELS = (1, 3, 4)
_MOVABLE_RANKS = (3, 4, 5)


def apply_rules(target: TargetModel, review: Review) -> None:
    converters.require_heeded(target, _STEPS)
    converters.check_convertible(target, review, "onnx2tf")
    review.notes.append(read_table(__package__, "litert").citation)


def open_file(target: TargetModel, path: Path, interface: Interface) -> Opening:
    loading.require_extra(_NAME, _MODULE, "litert")
    load = partial(litert.LiteRtModel, path, target.threads)
    return loading.BackendSession(converters.mapped(target, load, interface), _NAME)


def _open(target: TargetModel, folder: Path) -> Opening:
    path = folder / target.file(_FILE)
    return open_file(target, path, _stored_interface(path))


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    interface = _stored_interface(folder / target.file(_FILE))

    def transposed(array: str, perm: Sequence[int] | None) -> str:
        return f"{array}.transpose{tuple(perm)}" if perm else array

    lines = [
        "import numpy as np",
        "from ai_edge_litert.interpreter import Interpreter",
        f"interpreter = Interpreter(model_path={literal(target.file(_FILE))})",
        "run = interpreter.get_signature_runner()",
        "feed = {}",
    ]
    for port in interface.inputs:
        array = transposed(f"inputs[{port.name!r}]", port.perm)
        lines.append(f'feed["{port.runtime_name}"] = np.asarray({array}, "{port.type}", order="C")')
    lines += [
        "results = run(**feed)",
        "interpreter.reset_all_variables()  # after each run, or an LSTM or RNN begins the next where this one ended",
        "outputs = {}",
    ]
    for port in interface.outputs:
        array = transposed(f'results["{port.runtime_name}"]', port.perm and inverse(port.perm))
        lines.append(f"outputs[{port.name!r}] = {array}")
    return {"deploy": "\n".join(lines), "mapping": interface.record()}


@backend(
    name="litert",
    files=[_FILE],
    operators=OPERATORS,
    libraries=[f"{PROGRAM}onnx2tf", "ai-edge-litert"],
    runtime_libraries=["ai-edge-litert"],
    precision=Precision(converter=NARROWING_STEPS, reads_only_floats=True),
    rules=apply_rules,
    rule_names=converters.RULE_NAMES,
    open=_open,
    timed=True,
    describe=_describe,
)
def write(target: TargetModel, folder: Path) -> dict[str, str]:
    """LiteRT: model.tflite, converted by onnx2tf and run on the CPU"""
    convert(target, folder / target.file(_FILE))
    return target.hashes(folder)


def convert(target: TargetModel, path: Path, *, full_integer: bool = False) -> Interface:
    """With `full_integer`, a calibrated `quantize` leaves no floats where there is an INT8 kernel, nor at the ends."""
    program = _ONNX2TF.find()
    _require_version_2(program)
    converters.require_runtime(_NAME, _MODULE, "litert")
    names = _plain_names(target.model)
    unmoved = [names[value.name] for value in fed_inputs(target.model.graph) if not _is_image(value)]
    kept = KeptNodes(target.model, target.narrowing[0].parameters if target.narrowing else {})
    with converters.scratch_copy(replace(target, model=kept.model), path.parent, names) as scratch:
        _ONNX2TF.convert(program, scratch, ["-kat", *unmoved] if unmoved else [])
        interface = _find_interface(target, scratch / _WRITTEN, names)
        if target.narrowing:
            from pipeline.backends.litert.narrowing import narrow_file  # which needs the extra

            narrow_file(scratch / _WRITTEN, target.narrowing[0], kept, interface, full_integer=full_integer)
        os.replace(scratch / _WRITTEN, path)
    with zipfile.ZipFile(path, "a") as archive:
        entry = zipfile.ZipInfo(_MAPPING)  # which has no time
        entry.create_system = 0
        archive.writestr(entry, json.dumps(interface.record()))
    return interface


def _require_version_2(program: Path) -> None:
    """pip picks version 1 on Python 3.11. That downloads sample images, and writes no signature."""
    if (distribution := distribution_of("onnx2tf", program)) and distribution.version.startswith(("0.", "1.")):
        what = f"the converter on PATH is onnx2tf {distribution.version}, and not version 2"
        raise BuildError(what, fix="run `zoomake install litert`")


def _stored_interface(path: Path) -> Interface:
    with zipfile.ZipFile(path) as archive:
        return Interface.from_record(json.loads(archive.read(_MAPPING)))


def _plain_names(model: onnx.ModelProto) -> dict[str, str]:
    """For each input and output, a name that onnx2tf leaves alone, and that its command line takes for no option."""
    taken = {name for graph in walk.graphs(model.graph) for name in dataflow.defined(graph)}
    names = {}
    for name in dict.fromkeys(value.name for value in (*fed_inputs(model.graph), *model.graph.output)):
        plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
        while plain == "self" or (plain != name and plain in taken):  # the signature runner takes them as keywords
            plain += "_"
        taken.add(plain)
        names[name] = plain
    return names


def _is_image(value: onnx.ValueInfoProto) -> bool:
    """Such an input becomes NHWC, as a camera gives it. The others keep their layout."""
    shape = shape_of(value) or []
    return len(shape) == 4 and shape[1] in _IMAGE_CHANNELS and shape[3] not in _IMAGE_CHANNELS


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _find_interface(target: TargetModel, path: Path, names: dict[str, str]) -> Interface:
    """The layout of an output follows from its shape, or else from running both models once."""
    with loading.BackendSession(partial(litert.LiteRtModel, path), _NAME) as session:
        takes, gives = session.call(litert.LiteRtModel.interface)
    graph = target.model.graph
    outputs = converters.unique_outputs(graph)
    if lost := [value.name for value in outputs if names[value.name] not in gives]:
        raise Refused(
            f"onnx2tf lost the output {quoted(lost)}", fix="choose outputs that are computed, with set_outputs"
        )
    interface, undecided = Interface([], []), []
    for value in fed_inputs(graph):
        if (name := names[value.name]) in takes:
            perm = _channels_last(4) if _is_image(value) else None
            interface.inputs.append(Port(value.name, name, takes[name][0], perm))
    for value in outputs:
        element, found = gives[names[value.name]]
        port, shape = Port(value.name, names[value.name], element), shape_of(value)
        if len(found) in _MOVABLE_RANKS:
            perm = _channels_last(len(found))
            is_known = shape and len(shape) == len(found) and declared.is_static(value.type)
            moved = [shape[axis] for axis in perm] if shape and is_known else None
            if found == moved != shape:
                port = replace(port, perm=perm)
            elif not (moved and found == shape != moved):
                undecided.append(len(interface.outputs))
        interface.outputs.append(port)
    if undecided:
        _probe_layouts(target, path, interface, undecided)
    return interface


def _probe_layouts(target: TargetModel, path: Path, interface: Interface, positions: list[int]) -> None:
    """Take the layout in which an output is nearer to onnxruntime's. The check that follows has other inputs."""
    feed = converters.probe_feed(target.model)
    try:
        with loading.BackendSession(partial(ort.Deployed, target.skeleton.absolute())) as source:
            expected = source.run(feed)
        with loading.BackendSession(partial(litert.LiteRtModel, path), _NAME) as converted:
            results = converted.run(interface.to_runtime(feed))
    except Refused as refusal:
        refusal.details.append("it was run to find out whether onnx2tf moved the channels of an output")
        refusal.fix = refusal.fix or "give the inputs and outputs fixed shapes, with set_input_shapes"
        raise

    def distance(actual: Any, wanted: Any) -> float:
        if actual.shape != wanted.shape:
            return np.inf
        with np.errstate(all="ignore"):
            return float(np.nansum(np.abs(actual.astype(np.float64) - wanted)))

    for position in positions:
        port = interface.outputs[position]
        actual, wanted = results[port.runtime_name], expected[port.name]
        perm = _channels_last(wanted.ndim)
        if wanted.ndim in _MOVABLE_RANKS and distance(actual, wanted.transpose(perm)) < distance(actual, wanted):
            interface.outputs[position] = replace(port, perm=perm)
