"""Turning inner tensors into inputs and outputs, which must each have a type and a rank."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.api import Report
from pipeline.errors import BuildError
from pipeline.graph import declared, liveness, value_info
from pipeline.graph.fields import replace_all
from pipeline.graph.inference import infer_types
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.value_info import drop_records
from pipeline.onnx_io import walk
from pipeline.onnx_io.walk import weight_names
from pipeline.onnx_io.weights import Array, current_store
from pipeline.runtimes import ort
from pipeline.runtimes.session import Session
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

# A size of 1 comes last, because a Squeeze would take such an axis away.
_FREE_SIZES = (2, 64, 256, 512, 1)
_LARGEST_BATCH = 2
_MOST_ELEMENTS = 1 << 24


def describe_tensors(model: onnx.ModelProto, tensors: Iterable[str], report: Report) -> list[onnx.ValueInfoProto]:
    """A declaration for each tensor: the one that it has as an input or output, or else a new one."""
    tensors = list(tensors)
    graph = model.graph
    values = {value.name: value for value in (*graph.input, *graph.output) if declared.has_rank(value.type)}
    if missing := [name for name in tensors if name not in values]:
        for name, found in ranked_types(model, missing, report).items():
            values[name] = onnx.ValueInfoProto(name=name, type=found)
    return [values[name] for name in tensors]


def ranked_types(model: onnx.ModelProto, tensors: list[str], report: Report) -> dict[str, onnx.TypeProto]:
    """Inferred types. Where inference finds no rank, a trial run supplies it, and `report` gets a warning.

    Declared shapes that inference contradicts are corrected, since the new declarations would clash with them.
    """
    graph = model.graph
    inferred = infer_types(model, tensors, also=(value.name for value in (*graph.value_info, *graph.output)))
    _correct_records(graph, inferred, report)
    types = {name: inferred[name] for name in tensors}
    if rankless := [name for name, found in types.items() if not declared.has_rank(found)]:
        try:
            types.update(_types_from_trial_run(model, rankless))
        except BuildError as failure:
            raise BuildError(
                f"cannot tell the type and rank of {some_quoted(rankless)}",
                details=[f"shape inference does not find them, and a trial run failed: {failure.summary}"],
                fix="fix the input sizes with set_input_shapes first, or record the tensor in the model's value_info",
            ) from None
        report.warnings.append(
            f"shape inference finds no rank for {some_quoted(rankless)}; it is taken from one trial run"
        )
    return types


def replace_outputs(graph: onnx.GraphProto, outputs: list[onnx.ValueInfoProto]) -> None:
    """Make these the outputs. A former output leaves its type behind, since inference may not find it again."""
    described = {*(value.name for value in (*outputs, *graph.input)), *weight_names(graph)}
    former = {value.name: value for value in graph.output if value.name not in described}
    drop_records(graph, {value.name for value in outputs} | former.keys())
    graph.value_info.extend(former.values())
    replace_all(graph.output, outputs)


def _correct_records(graph: onnx.GraphProto, inferred: Mapping[str, onnx.TypeProto], report: Report) -> None:
    def is_false(value: onnx.ValueInfoProto) -> bool:
        found = inferred[value.name]
        return value.type != found and not declared.could_equal(declared.shape(found), shape_of(value))

    false = dict.fromkeys(value.name for value in (*graph.value_info, *graph.output) if is_false(value))
    if not false:
        return
    for value in filter(is_false, graph.output):
        value.type.CopyFrom(inferred[value.name])
    drop_records(graph, false)
    for value in graph.value_info:  # these come from the same trace
        declared.forget_sizes(value.type)
    for subgraph in walk.graphs(graph)[1:]:
        value_info.forget_recorded_sizes(subgraph)
    report.warnings.append(f"the shapes recorded for {some_quoted(false)} contradict the inputs, and are replaced")


def _types_from_trial_run(model: onnx.ModelProto, tensors: list[str]) -> dict[str, onnx.TypeProto]:
    """The element type and rank of each tensor, from one run. Raises `BuildError` if no made-up input runs.

    Any input that runs will do. The checks' generated inputs are not used, so that improving those cannot change what
    a step writes.
    """
    trial = deepcopy(model)
    del trial.graph.output[:]
    liveness.expose(trial, tensors, prune=True)
    with tempfile.NamedTemporaryFile(prefix=TRIAL_PREFIX, suffix=".part", dir=current_store().folder) as file:
        file.write(trial.SerializeToString())
        file.flush()
        results = _first_run(Path(file.name), _feeds(trial.graph))
    return {tensor: _type_of(tensor, results[tensor]) for tensor in tensors}


def _first_run(path: Path, feeds: Iterator[dict[str, Array]]) -> Any:
    failures = []
    for feed in feeds:
        try:
            with Session(partial(ort.Unoptimized, path)) as session:
                return session.run(feed)
        except BuildError as refusal:
            failures.append(refusal)
        except ChildDied as ending:
            raise BuildError(f"onnxruntime {ending}") from None
    raise failures[0] if failures else BuildError("the inputs are too large to make up")


def _feeds(graph: onnx.GraphProto) -> Iterator[dict[str, Array]]:
    inputs = fed_inputs(graph)
    tried = []
    for size in _FREE_SIZES:
        shapes = [_sample_shape(value, size) for value in inputs]
        if shapes not in tried and all(math.prod(shape) <= _MOST_ELEMENTS for shape in shapes):
            tried.append(shapes)
            yield {value.name: _sample(value, shape) for value, shape in zip(inputs, shapes, strict=True)}


def _sample_shape(value: onnx.ValueInfoProto, free_size: int) -> list[int]:
    shape = shape_of(value) or []
    batch = min(free_size, _LARGEST_BATCH) if len(shape) > 1 else free_size
    return [size if isinstance(size, int) else free_size if axis else batch for axis, size in enumerate(shape)]


def _sample(value: onnx.ValueInfoProto, shape: list[int]) -> Array:
    if not value.type.tensor_type.elem_type:
        raise BuildError(f'input "{value.name}" is not a tensor')
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    if dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape), dtype)
    return np.full(shape, "1" if dtype.kind == "O" else 1, dtype)


def _type_of(name: str, result: object) -> onnx.TypeProto:
    if not isinstance(result, np.ndarray):
        raise BuildError(f'"{name}" is not a tensor')
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(result.dtype), [None] * result.ndim)
