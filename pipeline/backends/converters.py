"""What the backends share whose files another program writes: running it, and the tensors that it renames.

A converter gets a copy of the model in a scratch folder, since it may write over its input and beside it. Its exit
status proves nothing, so its files are looked for, and then loaded in the runtime.
"""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from pipeline.api import TensorSpec
from pipeline.backends import cures, loading, rules
from pipeline.backends.base import Opening, TargetModel
from pipeline.backends.findings import Review, Violation
from pipeline.backends.narrowing import Narrowing
from pipeline.backends.registry import MODEL_FILE
from pipeline.checks.judge import UNVERIFIED
from pipeline.errors import BuildError, missing_extra
from pipeline.graph import declared, initializers, names
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.onnx_io.weights import Array
from pipeline.onnx_io.wire import PROTOBUF_LIMIT
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import programs
from pipeline.runtimes.mapping import Interface, Mapped
from pipeline.runtimes.refusal import USUAL_FIX, Refused
from pipeline.runtimes.session import Model
from pipeline.runtimes.tools import find_program
from pipeline.util.process import describe_exit
from pipeline.util.text import shortened

RULE_NAMES = ("opset", "operator", "type", "single-file")

_ONE_RELU = '<ir_version: 8, opset_import: ["" : 17]> g (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }'

_LEAST_JUDGED_BYTES, _MOST_SHARE = 1 << 17, 0.75  # a smaller file may be mostly graph

_working: set[Path] = set()


def unique_outputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return list({value.name: value for value in graph.output}.values())


def check_convertible(target: TargetModel, review: Review, converter: str) -> None:
    """The declared rules, but for the nodes that the converter folds away, and those of any converter."""
    rules.check_declared(target, review, folds=True)
    rules.check_interface_types(review, target.model, converter, refused=[onnx.TensorProto.STRING])
    if rules.weight_bytes(target.model) > PROTOBUF_LIMIT:
        message, cure = f"{converter} is given the model as one file", "make the model smaller than 2 GB"
        review.broken.append(Violation("single-file", message, cure))
    if dynamic := [rules.input_label(value) for value in cures.dynamic_inputs(target.model)]:
        review.notes.append(f"{converter} may bake in a size for {shortened(dynamic)}, so the check runs several")
    if target.external_data is not None:
        review.notes.append(f"external_data has no effect here: {converter} decides where the weights go")


def require_heeded(target: TargetModel, steps: Sequence[str], unheeded: Sequence[str] = ()) -> None:
    """Refuse to narrow, unless by one of `steps`, with a float interface and none of the `unheeded` parameters."""
    backend, choice = target.backend, " or ".join(steps)
    for asked in target.narrowing:
        if asked.step not in steps:
            raise BuildError(
                f"{asked.step} cannot narrow a model for {backend}, whose converter would widen the weights again",
                fix=f"use {choice} instead",
            )
        given = [name for name in unheeded if asked.parameters.get(name)]
        given += [] if asked.parameters.get("keep_io", True) else ["keep_io = false"]
        if given:
            raise BuildError(f"{asked.step} cannot heed {given[0]} for {backend}", fix=f"leave {given[0]} out")
    if len(target.narrowing) > 1:
        asked_for = " and by ".join(each.step for each in target.narrowing)
        raise BuildError(f"{backend} cannot narrow a model both by {asked_for}", fix="keep one of these steps")


def require_narrower(asked: Narrowing, runtime: str, before: int, after: int, remedy: str = "remove the step") -> None:
    """The sizes are in bytes."""
    if before >= _LEAST_JUDGED_BYTES and after > _MOST_SHARE * before and not asked.parameters.get("optional"):
        raise BuildError(
            f"{asked.step} leaves {after / before:.0%} of the bytes, since {runtime} needs most weights in FP32",
            fix=f"{remedy}; or give it optional = true, to narrow what can be",
        )


def require_runtime(name: str, module: str, backend: str) -> None:
    """The extra has the backend's name."""
    try:
        loading.require_extra(name, module, backend)
    except loading.Unavailable:
        raise missing_extra(f"the {backend} backend", backend) from None


@contextmanager
def scratch_copy(target: TargetModel, beside: Path, renamed: Mapping[str, str] | None = None) -> Iterator[Path]:
    """A folder that holds only model.onnx. In that copy no weight is an input, and an output is listed once."""
    model = deepcopy(target.model)
    graph = model.graph
    inputs, outputs = fed_inputs(target.model.graph), unique_outputs(target.model.graph)
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    model.ir_version = max(model.ir_version, initializers.OVERRIDABLE_FROM_IR)
    names.rename_tensors(graph, renamed or {})
    with tempfile.TemporaryDirectory(dir=beside.parent) as scratch:
        write_model(model, target.skeleton.parent, Path(scratch, MODEL_FILE), False)
        yield Path(scratch)


@dataclass(frozen=True, slots=True)
class Converter:
    name: str
    arguments: tuple[str, ...]
    """Those that convert the model.onnx in its folder."""
    files: tuple[str, ...]
    """What it must then have written."""
    backend: str
    """The name that `zoomake install` knows it by."""
    complaints: str = ""
    """A pattern for the lines in which it says what it cannot convert, though it goes on."""

    def find(self) -> Path:
        if (program := find_program(self.name)) is None:
            raise BuildError(f"the converter {self.name} is not installed", fix=f"run `zoomake install {self.backend}`")
        return program

    def convert(self, program: Path, scratch: Path, options: Sequence[str]) -> list[str]:
        """Returns its complaints."""
        try:
            return self._run(program, scratch, options)
        except Refused as refusal:
            if not refusal.timed_out:
                require_working(program, self.backend, lambda model: self._run(program, model.parent, []))
            raise

    def _run(self, program: Path, scratch: Path, options: Sequence[str]) -> list[str]:
        arguments = [*self.arguments, *options]
        status, said = loading.call(self.name, programs.run, program, arguments, scratch, self.complaints)
        missing = [file for file in self.files if not (scratch / file).is_file()]
        if status or missing:
            outcome = describe_exit(status) if status else f"wrote no {Path(missing[0]).name}"
            raise Refused(
                f"{self.name} cannot convert the model: it {outcome}",
                details=said,
                fix="if it names an operator, replace that with a step; else try set_input_shapes and fold_constants",
            )
        return [line for line in said if self.complaints and re.search(self.complaints, line)]


def require_working(program: Path, backend: str, attempt: Callable[[Path], object]) -> None:
    """Before a failure is put down to the user's model, see that `attempt` succeeds on a model of one Relu."""
    if program in _working:
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, MODEL_FILE)
        onnx.save(onnx.parser.parse_model(_ONE_RELU), model)
        try:
            attempt(model)
        except Refused as refusal:
            raise BuildError(
                f"{program.name} does not work here: it fails even on a model of one Relu",
                details=[f"the program is {program}", refusal.what, *refusal.details],
                fix=f"run `zoomake install --force {backend}`",
            ) from None
    _working.add(program)


def mapped(target: TargetModel, load: Callable[[], Model], interface: Interface) -> Callable[[], Mapped]:
    """Loads the converted model so that it runs as the ONNX model does."""
    outputs = {
        value.name: TensorSpec(dtype_of(value), shape_of(value) if declared.is_static(value.type) else None)
        for value in target.model.graph.output
    }
    return partial(Mapped, load, interface, outputs)


def require_loadable(target: TargetModel, opening: Opening) -> None:
    """Even with verify = false. Where `allow` may account for a refusal, that is left to the check."""
    try:
        with opening:
            pass
    except Refused as refusal:
        if set(target.allow) <= {UNVERIFIED}:
            refusal.fix = refusal.fix or USUAL_FIX
            raise


def probe_feed(model: onnx.ModelProto) -> dict[str, Array]:
    """Inputs to try a model on. Its integers are 0, which is a valid index into any table."""
    inputs, generator = fed_inputs(model.graph), np.random.default_rng(0)
    shapes = cures.guessed_shapes(inputs)
    return {value.name: np.asarray(generator.random(shapes[value.name])).astype(dtype_of(value)) for value in inputs}
