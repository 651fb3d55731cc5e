"""The `rknn` backend: Rockchip's NPU, through rknn-toolkit2."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import onnx

from pipeline.api import Tensors
from pipeline.backends import converters, loading, npu
from pipeline.backends.base import TargetModel, backend
from pipeline.backends.cures import REPLACE
from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.errors import BuildError
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import fed_inputs
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.runtimes import rknn
from pipeline.runtimes.mapping import Interface, Mapped, Port
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Feed, Session
from pipeline.runtimes.tools import ENVIRONMENT, RKNN
from pipeline.store.digest import hash_bytes, hash_file

Chip = Literal["rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1103", "rv1103b", "rv1106", "rv1106b", "rv1126b"]

_FILE = "model.rknn"
_METHODS = {"minmax": "normal", "mse": "mmse", "entropy": "kl_divergence"}
_WITHOUT_FLOATS = ("rv1103", "rv1103b", "rv1106", "rv1106b")
_LEAVING = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Celu", "Cos", "Cosh", "Erf", "Exp", "Floor", "Log"),
    *("LogSoftmax", "Mish", "Reciprocal", "Round", "Selu", "Shrink", "Sign", "Sin", "Sinh", "Softsign", "Tan"),
)
_TABLE = re.compile(r"Network Layer Information Table(.*?)Feature Tensor Information Table", re.DOTALL)
_NUMBERED = re.compile(r"^D RKNN: \[[^\]]*\] \d+ +(.*?) *$", re.MULTILINE)
_ROW = re.compile(r"(\w+) +\w+ +([A-Z]PU) +(\S+) +(\S+) +\d+/\d+/(\d+) +\S+ *(.*)")
_NO_KERNEL = re.compile(r"No lowering found for: (.*), node type = (\w+)")
_MEMORY = re.compile(r"Total (Internal|Weight) Memory Size: ([\d.e+]+)KB")


class _Layer(NamedTuple):
    """A row of the table that the compiler prints."""

    kind: str
    place: str
    input_shapes: str
    output_shape: str
    cycles: str
    name: str


class _Session(loading.BackendSession[Mapped]):
    def run_all(self, feeds: Sequence[Feed]) -> list[Tensors]:
        """The toolkit's NumPy cannot unpickle an array whose axes are in another order."""
        return super().run_all([{name: np.asarray(array, order="C") for name, array in each.items()} for each in feeds])


def apply_rules(target: TargetModel, review: Review) -> None:
    npu.apply_rules(target, review, "RKNN", _LEAVING, ["keep_nodes"])
    npu.require_method(target, list(_METHODS))


@contextmanager
def _open(target: TargetModel, folder: Path) -> Iterator[Session[Any]]:
    inputs, outputs = fed_inputs(target.model.graph), converters.unique_outputs(target.model.graph)
    interface = Interface(
        *([Port(each.name, each.name, str(dtype_of(each))) for each in side] for side in (inputs, outputs))
    )
    with converters.scratch_copy(_marked(target).target, folder) as scratch:
        names = [each.name for each in inputs], [each.name for each in outputs]
        load = partial(rknn.Simulator, _recipe(target, scratch), *names)
        # Building is slow, so the accuracy gate takes over what the comparison built.
        key = hash_file(folder / target.file(_FILE))
        with _Session(converters.mapped(target, load, interface), RKNN.runtime(), keep_as=key) as session:
            yield session


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    report, inputs = npu.report_of(target, folder), [each.name for each in fed_inputs(target.model.graph)]
    lines = [
        "from rknnlite.api import RKNNLite  # on the board",
        "model = RKNNLite()",
        f"model.load_rknn({literal(target.file(_FILE))})",
        "model.init_runtime()",
        "# Its inputs of four axes have the channels last.",
        f"arrays = [inputs[name] for name in {inputs!r}]",
        "results = model.inference([each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for each in arrays])",
        f"outputs = dict(zip({[each.name for each in converters.unique_outputs(target.model.graph)]!r}, results))",
    ]
    unrepeatable = {"files": [target.file(_FILE)], "made_from": report.pop("made_from")}
    return {"deploy": "\n".join(lines), "npu": report, "unrepeatable": unrepeatable}


@backend(
    name="rknn",
    files=[_FILE, npu.REPORT],
    opsets=(1, 19),
    static_shapes=True,
    libraries=[f"{ENVIRONMENT}{RKNN.name}"],
    fp16=True,
    precision=Precision(converter=NARROWING_STEPS),
    rules=apply_rules,
    rule_names=npu.RULE_NAMES,
    open=_open,
    load=npu.load,
    describe=_describe,
)
def write(target: TargetModel, folder: Path, *, chip: Annotated[Chip, "The chip to compile for"]) -> dict[str, str]:
    """Rockchip's NPU: model.rknn, compiled by rknn-toolkit2, whose simulator runs a second build"""
    RKNN.require()
    if chip in _WITHOUT_FLOATS and not target.narrowing:
        raise BuildError(f"{chip} has no floats", fix="add quantize, with a calibration, to the target's steps")
    marked = _marked(target)
    with converters.scratch_copy(marked.target, folder) as scratch:
        allowed = [each for asked in target.narrowing for each in npu.require_one_scale(target, asked, scratch)]
        recipe, result = _recipe(target, scratch), scratch.absolute() / _FILE
        files = [MODEL_FILE, *(name for sample in recipe.samples for name in sample)]
        made_from = [RKNN.version, recipe.config, [hash_file(scratch / name) for name in files]]
        _, said = npu.call(RKNN, marked, scratch, rknn.compile_model, recipe, result)
        layers = _read_layers(said)
        _require_kernels(target, said, marked)
        left = _on_cpu(layers)
        nodes = [node for layer in left for node in _origins(layer.name, layer.kind, marked)]
        allowed += npu.require_allowed(target, npu.leaving_npu("RKNN leaves {} on the CPU", nodes))
        on_npu = [layer for layer in layers if layer.place == "NPU" and not layer.kind.endswith("putOperator")]
        if not on_npu:
            raise Refused("RKNN put no layer on the NPU", fix='use the backend "onnxruntime" for this model')
        os.replace(result, folder / target.file(_FILE))
    figures = {"npu_cycles": sum(int(layer.cycles) for layer in on_npu)}
    figures |= {f"{kind.lower()}_bytes": round(float(size) * 1024) for kind, size in _MEMORY.findall(said)}
    return npu.finish(
        target,
        folder,
        allowed,
        compiler=RKNN.version,
        checked_by=f"Rockchip's simulator cannot read {target.file(_FILE)}, and runs a second build from the same "
        "model, samples and settings",
        placement={"npu_layers": len(on_npu), "cpu_operators": len(left)},
        estimates=npu.estimates("RKNN", figures),
        made_from=hash_bytes(repr(made_from).encode()),
    )


def _marked(target: TargetModel) -> npu.Marked:
    """The compiler fails on a HardSigmoid that leaves an attribute at its default."""
    marked = npu.Marked(target)
    for node in marked.target.model.graph.node:
        if node.op_type == "HardSigmoid":
            given, defaults = {each.name for each in node.attribute}, onnx.defs.get_schema(node.op_type).attributes
            node.attribute.extend(each.default_value for name, each in sorted(defaults.items()) if name not in given)
    return marked


def _recipe(target: TargetModel, scratch: Path) -> rknn.Recipe:
    config = {"target_platform": target.options["chip"]}
    for asked in target.narrowing:
        config["quantized_algorithm"] = _METHODS[asked.parameters["method"]]
        config["quantized_method"] = "channel" if asked.parameters["per_channel"] else "layer"
    inputs = fed_inputs(target.model.graph)
    samples = [[sample[each.name].name for each in inputs] for sample in npu.saved_samples(target, scratch)]
    return rknn.Recipe(scratch.absolute() / MODEL_FILE, config, samples)


def _read_layers(said: str) -> list[_Layer]:
    """A row that was passed over could be one that stays on the CPU."""
    rows = _NUMBERED.findall("".join(_TABLE.findall(said)[-1:]))
    if not rows or not all(map(_ROW.fullmatch, rows)):
        unread = [row for row in rows if not _ROW.fullmatch(row)][:1]
        raise BuildError("RKNN's table of layers cannot be read", details=unread, fix="please report it")
    return [_Layer(*_ROW.findall(row)[0]) for row in rows]


def _on_cpu(layers: list[_Layer]) -> list[_Layer]:
    """Without the handing over of inputs and outputs, which includes a Reshape to or from the NPU's four axes."""
    inputs = {layer.output_shape for layer in layers if layer.kind == "InputOperator"}
    outputs = {layer.input_shapes.partition("),")[0].rstrip(")") for layer in layers if layer.kind == "OutputOperator"}

    def hands_over(layer: _Layer) -> bool:
        is_at_an_end = layer.input_shapes.startswith(tuple(inputs)) or layer.output_shape.rstrip(")") in outputs
        return layer.kind in ("InputOperator", "OutputOperator") or (layer.kind == "Reshape" and is_at_an_end)

    return [layer for layer in layers if layer.place != "NPU" and not hands_over(layer)]


def _require_kernels(target: TargetModel, said: str, marked: npu.Marked) -> None:
    """The simulator runs such an operator, and the board fails on it unless the user registers a kernel."""
    nodes = [node for name, kind in _NO_KERNEL.findall(said) for node in _origins(name, kind, marked)]
    cure = f"{REPLACE}; or write it as a custom operator"
    found = npu.leaving_npu("the board has no kernel for {}, on the NPU or on its CPU", nodes, cure)
    npu.require_unbroken(Review(target.backend, [each for each in found if each.operator not in target.allow]))


def _origins(name: str, kind: str, marked: npu.Marked) -> list[onnx.NodeProto]:
    """A layer that the compiler added has the name of a tensor beside it."""
    return marked.origins(name.removeprefix(f"{kind}:")) or [onnx.NodeProto(op_type=kind, name=name)]
