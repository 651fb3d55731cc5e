"""The `ethos_u` backend: Arm's Vela compiles a LiteRT model that computes in integers alone."""

import csv
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import onnx

from pipeline.backends import converters, litert, loading, npu
from pipeline.backends.base import Opening, TargetModel, backend
from pipeline.backends.cures import REPLACE
from pipeline.backends.findings import Review, Violation
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.runtimes import programs
from pipeline.runtimes.mapping import Interface
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.tools import ENVIRONMENT, VELA
from pipeline.util.installed import PROGRAM
from pipeline.util.process import describe_exit

if TYPE_CHECKING:
    from pipeline.backends.litert.flatbuffer import Graph

Accelerator = Literal[
    "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256", "ethos-u65-256", "ethos-u65-512",
    "ethos-u85-128", "ethos-u85-256", "ethos-u85-512", "ethos-u85-1024", "ethos-u85-2048",
]  # fmt: skip

_FILE, _INPUT = "model.tflite", "model.int8.tflite"
_RUNTIME, _MODULE = "LiteRT", "ai_edge_litert.interpreter"
_SYSTEMS = {
    "ethos-u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65": ("Ethos_U65_High_End", "Dedicated_Sram"),
    "ethos-u85": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram"),
}
"""The system and the memory mode of Vela's own vela.ini that each family gets by default."""
_LEAVING = (
    *("Acos", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Celu", "Cos", "Elu", "Erf", "Floor"),
    *("Log", "LogSoftmax", "Mish", "Neg", "Reciprocal", "Round", "Selu", "Shrink", "Sign", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Tan", "ThresholdedRelu"),
)


def apply_rules(target: TargetModel, review: Review) -> None:
    npu.apply_rules(target, review, "onnx2tf", _LEAVING, ["keep_nodes"])
    if not target.narrowing:
        message = "Ethos-U has no floats, so all of the model would stay on the CPU"
        review.broken.append(Violation(npu.CPU_FALLBACK, message, "quantize, with a calibration"))


def _open(target: TargetModel, folder: Path) -> Opening:
    interface = Interface.from_record(npu.report_of(target, folder)["mapping"])
    return litert.open_file(target, folder / target.file(_INPUT), interface)


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    report = npu.report_of(target, folder)
    lines = [
        f"xxd -i {target.file(_FILE)} > model.cc",
        "# Link it with LiteRT for Microcontrollers, and call AddEthosU() on the operator resolver.",
        '# "tensors" gives the scale and the zero point of each input and output, in order.',
    ]
    return {"deploy": "\n".join(lines), "mapping": report.pop("mapping"), "npu": report}


@backend(
    name="ethos_u",
    files=[_FILE, _INPUT, npu.REPORT],
    static_shapes=True,
    operators=litert.OPERATORS,
    libraries=[f"{ENVIRONMENT}{VELA.name}", f"{PROGRAM}onnx2tf", "ai-edge-litert"],
    runtime_libraries=["ai-edge-litert"],
    precision=Precision(converter=NARROWING_STEPS, reads_only_floats=True),
    rules=apply_rules,
    rule_names=npu.RULE_NAMES,
    open=_open,
    load=npu.load,
    describe=_describe,
)
def write(
    target: TargetModel,
    folder: Path,
    *,
    accelerator: Annotated[Accelerator, "The NPU to compile for"],
    config: Annotated[Path | None, "Your board's .ini file, in place of Vela's own"] = None,
    system_config: Annotated[str | None, "A System_Config section of that file"] = None,
    memory_mode: Annotated[str | None, "A Memory_Mode section of that file"] = None,
) -> dict[str, str]:
    """Arm's Ethos-U: model.tflite, compiled by Vela, whose input is run in LiteRT"""
    VELA.require()
    converters.require_runtime(_RUNTIME, _MODULE, "litert")
    from pipeline.backends.litert.flatbuffer import Graph  # which needs the extra

    marked, usual = npu.Marked(target), _SYSTEMS[accelerator.rpartition("-")[0]]
    system = {"system_config": system_config or usual[0], "memory_mode": memory_mode or usual[1]}
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        allowed = [each for asked in target.narrowing for each in npu.require_one_scale(target, asked, scratch)]
        interface = litert.convert(marked.target, scratch / _FILE, full_integer=True)
        source = Graph(scratch / _FILE)
        for tensor in source.tensors:  # onnx2tf leaves -1 there, which Vela takes for a dynamic shape
            tensor.shapeSignature = None
        _average_with_channels_last(source)
        source.write(scratch / _FILE)
        reasons = list(map(marked.in_own_names, _compile(scratch, accelerator, config, system)))
        compiled = Graph(scratch / "out/model_vela.tflite")
        left = [operator for operator in compiled.operators if compiled.kind(operator) != "CUSTOM"]
        allowed += npu.require_allowed(target, _leaving(compiled, left, marked, interface), reasons)
        if len(left) == len(compiled.operators):
            raise Refused("Vela put no operator on the NPU", details=reasons, fix='use the backend "litert" instead')
        (summary,) = csv.DictReader(next((scratch / "out").glob("*_summary_*.csv")).read_text().splitlines())
        os.replace(scratch / "out/model_vela.tflite", folder / target.file(_FILE))
        os.replace(scratch / _FILE, folder / target.file(_INPUT))
    figures = {"npu_cycles": round(float(summary["cycles_total"]))}
    for memory in ("sram", "dram", "on_chip_flash", "off_chip_flash"):
        if kibibytes := float(summary[f"{memory}_memory_used"]):
            figures[f"{memory}_bytes"] = round(kibibytes * 1024)
    files = npu.finish(
        target,
        folder,
        allowed,
        compiler=VELA.version,
        checked_by=f"LiteRT runs Vela's input, {target.file(_INPUT)}, and cannot read {target.file(_FILE)}",
        placement={"npu_partitions": len(compiled.operators) - len(left), "cpu_operators": len(left)},
        estimates=npu.estimates("Vela", figures) | system,
        tensors={"inputs": _codes(compiled, compiled.inputs), "outputs": _codes(compiled, compiled.outputs)},
        mapping=interface.with_codes(source.int8_ports()).record(),
    )
    converters.require_loadable(target, _open(target, folder))
    return files


def _average_with_channels_last(graph: "Graph") -> None:
    """onnx2tf leaves some global pooling with the channels first, and Vela takes no mean along the last axis."""

    def like(tensor: int, shape: list[int]) -> int:
        new = graph.add_like(tensor, "_channels_last", "int8")
        graph.tensors[new].shape, graph.tensors[new].quantization = shape, graph.tensors[tensor].quantization
        return new

    for mean in [operator for operator in graph.operators if graph.kind(operator) == "MEAN"]:
        (data, axes), (result,) = mean.inputs, mean.outputs
        shape, reduced = graph.tensors[data].shape, graph.integers(axes) or []
        if graph.is_float(data) or len(shape or ()) != 4 or sorted(axis % 4 for axis in reduced) != [2, 3]:
            continue
        constant = partial(graph.add_constant, result)
        order, sizes = [0, 2, 3, 1], np.array(graph.tensors[result].shape, np.int32)
        moved, averaged = like(data, [shape[axis] for axis in order]), like(result, [shape[0], 1, 1, shape[1]])
        mean.inputs, mean.outputs = [moved, constant("_axes", np.array([1, 2], np.int32))], [averaged]
        mean.builtinOptions.keepDims = True
        at = graph.operators.index(mean)
        graph.operators[at : at + 1] = [
            graph.new_operator("TRANSPOSE", [data, constant("_order", np.array(order, np.int32))], [moved], 2),
            mean,
            graph.new_operator("RESHAPE", [averaged, constant("_sizes", sizes)], [result]),
        ]


def _compile(scratch: Path, accelerator: str, config: Path | None, system: dict[str, str]) -> list[str]:
    """Returns Vela's reasons for leaving operators on the CPU."""
    arguments = [_FILE, "--output-dir", "out", "--accelerator-config", accelerator]
    arguments += ["--config", os.path.abspath(config) if config else "Arm/vela.ini"]
    arguments += [f"--{key.replace('_', '-')}={value}" for key, value in system.items()]
    status, said = loading.call("vela", programs.run, VELA.program("vela"), arguments, scratch, "^Reason: ")
    if status or not (scratch / "out/model_vela.tflite").is_file():
        raise Refused(
            f"Vela cannot compile the model: it {describe_exit(status) if status else 'wrote no file'}",
            details=said,
            fix="see to the option or the operator that it names",
        )
    return [line.replace("Reason: ", "", 1) for line in said if line.startswith("| Reason: ")]


def _leaving(graph: "Graph", left: list[Any], marked: npu.Marked, interface: Interface) -> list[Violation]:
    """onnx2tf names a tensor after the ONNX node or tensor that it stands for."""
    renamed = {port.name: port.runtime_name for port in interface.outputs}
    readers, nodes, unnamed = graph.readers(), [], []
    for operator in [each for each in left if graph.kind(each) not in ("QUANTIZE", "DEQUANTIZE")] or left:
        origins, pending = list[onnx.NodeProto](), [operator]
        while pending and not origins:
            results = pending.pop(0).outputs
            origins = [node for tensor in results for node in marked.origins(graph.name(tensor), renamed)]
            pending += [reader for tensor in results for reader in readers[tensor] if reader in left]
        nodes += origins
        unnamed += [] if origins else [f'{graph.kind(operator)} "{graph.name(operator.outputs[0])}"']
    found = npu.leaving_npu("Vela leaves {} on the CPU", nodes)
    message = "Vela leaves operators on the CPU that onnx2tf added"
    return [*found, Violation(npu.CPU_FALLBACK, message, REPLACE, tuple(unnamed))] if unnamed else found


def _codes(graph: "Graph", tensors: list[int]) -> list[dict[str, Any]]:
    """Firmware feeds and reads codes, by position."""
    rows = []
    for tensor in tensors:
        row: dict[str, Any] = {"name": graph.name(tensor), "shape": list(map(int, graph.tensors[tensor].shape or ()))}
        if (grid := graph.tensors[tensor].quantization) and grid.scale is not None and len(grid.scale):
            row |= {"type": "int8", "scale": float(grid.scale[0]), "zero_point": int(grid.zeroPoint[0])}
        rows.append(row)
    return rows
