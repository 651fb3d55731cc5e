"""Running a model once on made-up inputs, to see the types and ranks that shape inference cannot find.

Any input that runs will do. The checks need telling ones, and their guesses must be free to change without changing
what a step writes.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline import runtimes
from pipeline.errors import BuildError
from pipeline.graph import liveness
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.onnx_io.weights import Array, current_store
from pipeline.runtimes import ort
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied

# A size of 1 comes last, because a Squeeze would take such an axis away.
_FREE_SIZES = (2, 64, 256, 512, 1)
_LARGEST_BATCH = 2
_MOST_ELEMENTS = 1 << 24


def observe(model: onnx.ModelProto, tensors: list[str]) -> dict[str, onnx.TypeProto]:
    """The element type and rank of each tensor. Raises `BuildError` with the first reason if no trial input runs."""
    trial = deepcopy(model)
    del trial.graph.output[:]
    liveness.expose(trial, tensors, prune=True)
    beside_weights = current_store().folder
    handle, name = tempfile.mkstemp(prefix=TRIAL_PREFIX, suffix=".part", dir=beside_weights)
    try:
        with open(handle, "wb") as file:
            file.write(trial.SerializeToString())
        results = _first_run(Path(name).absolute(), _feeds(trial.graph))
    finally:
        os.unlink(name)
    return {tensor: _type_of(tensor, results[tensor]) for tensor in tensors}


def _first_run(path: Path, feeds: Iterator[dict[str, Array]]) -> Any:
    failures = []
    for feed in feeds:
        try:
            return runtimes.call(ort.run, path, [feed])[0]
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
