"""Running models in onnxruntime: as they are written, so that equal graphs give equal bits, or as they are deployed."""

import ctypes
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.runtimes.refusal import Refused, refusal

_FATAL_ONLY = 4
_ALIGNMENT = 64
_MOST_THREADS = 8
_LACKS_OPERATOR = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|Could not find an implementation|Kernel not found"
    r"|official released onnx opset|Unsupported model IR version"
)
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : |Load model from .*? failed:")
_SOURCE_PLACE = re.compile(r"(?:[A-Za-z]:)?[/\\]\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?")

_kept: dict[str, Any] = {}


def run(
    path: Path, feeds: Sequence[Mapping[str, Any]], outputs: Sequence[str] | None = None, keep_as: str = ""
) -> list[dict[str, Any]]:
    """The model's outputs by name, for each feed, with the optimizer off. `path` is absolute. Raises `Refused`.

    A session that was given a `keep_as` stays until another is loaded, and serves the calls that give the same one.
    """
    session = _kept[keep_as] if keep_as in _kept else _load(path)
    if keep_as:
        _kept[keep_as] = session
    return _run_session(session, path, map(_aligned, feeds), outputs)


def dry_run(path: Path, feed: Mapping[str, Any], blank: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
    """Run the model with zeros for the weights in `blank`, each given by its NumPy type and shape. Raises `Refused`."""
    sizes = {name: np.dtype(dtype).itemsize * math.prod(shape) for name, (dtype, shape) in blank.items()}
    zeros = np.zeros(max(sizes.values(), default=0), np.uint8)  # the system gives memory only to pages that are written
    weights = {name: zeros[: sizes[name]].view(dtype).reshape(shape) for name, (dtype, shape) in blank.items()}
    _run_session(_load(path, weights), path, [feed])


def _run_session(
    session: Any, path: Path, feeds: Iterable[Mapping[str, Any]], outputs: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    names = list(dict.fromkeys(outputs or (output.name for output in session.get_outputs())))
    results: list[dict[str, Any]] = []
    try:
        for feed in feeds:
            results.append(dict(zip(names, session.run(names, feed), strict=True)))
    except Exception as error:  # onnxruntime's errors have no common base
        failure = _refusal(error, path, loaded=True)
        failure.sample = len(results)
        raise failure from None
    return results


def output_types(path: Path) -> dict[str, str]:
    """The type that onnxruntime infers for each output, such as "tensor(float16)"."""
    return {output.name: output.type for output in _load(path).get_outputs()}


def _load(path: Path, weights: Mapping[str, Any] | None = None) -> Any:
    _kept.clear()  # one session at a time
    try:
        return open_session(str(path), min(os.cpu_count() or 1, _MOST_THREADS), weights)
    except Exception as error:
        raise _refusal(error, path, loaded=False) from None


def _aligned(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Vectorized sums depend on where an array starts, so inputs start where inner tensors do."""
    placed = dict(feed)
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size:
            room = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
            start = -room.ctypes.data % _ALIGNMENT
            placed[name] = room[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
            placed[name][...] = value
    return placed


def _refusal(error: Exception, path: Path, *, loaded: bool) -> Refused:
    what = f"onnxruntime cannot {'run' if loaded else 'load'} the model"
    message = _SOURCE_PLACE.sub("", _STATUS.sub("", str(error)))
    return refusal(what, message, path, loaded=loaded, lacks_operator=bool(_LACKS_OPERATOR.search(str(error))))


def open_session(model: str | bytes, threads: int = 1, weights: Mapping[str, Any] | None = None) -> Any:
    """On one thread, sums do not depend on the machine's number of cores. `weights` stand in for the model's own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    options.enable_cpu_mem_arena = False  # a kept session would hold on to its largest run
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A packed weight is a second copy, and is summed in another order than the same values as an input.
    options.add_session_config_entry("session.disable_prepacking", "1")
    lent = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (weights or {}).items()}
    for name, value in lent.items():
        options.add_initializer(name, value)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)
    session.lent = lent  # it does not keep them alive itself
    return session


Computed = tuple[int, list[int], bytes | list[bytes]]
"""An element type, a shape, and the raw bytes or the strings."""


def compute_constants(model: bytes) -> list[Computed] | None:
    """The outputs of a model with no inputs, in their order, or None if onnxruntime cannot give them all."""
    try:
        session = open_session(model)
        return [(value.element_type(), value.shape(), _data(value)) for value in session.run_with_ort_values(None, {})]
    except Exception:  # onnxruntime's errors have no common base
        return None


def _data(value: Any) -> bytes | list[bytes]:
    if value.data_type() == "tensor(string)":
        return [text.encode() for text in value.numpy().flat]
    # Straight from memory, since NumPy lacks the rarer element types.
    return ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())


def run_deployed(path: Path, feeds: Sequence[Mapping[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """onnxruntime's version, and the outputs by name for each feed, with default options as in a user's program."""
    import onnxruntime

    return onnxruntime.__version__, _run_session(_load_deployed(path, onnxruntime.SessionOptions()), path, feeds)


def output_shapes(path: Path) -> dict[str, list[int]]:
    """The outputs' shapes as a session with default options states them, with -1 for a free axis.

    An unknown rank is stated as a scalar's. Empty if the model does not load.
    """
    import onnxruntime

    try:
        outputs = _load_deployed(path, onnxruntime.SessionOptions()).get_outputs()
    except Refused:
        return {}
    return {each.name: [size if isinstance(size, int) else -1 for size in each.shape] for each in outputs}


def optimize(path: Path, destination: Path, data_name: str) -> None:
    """Save the graph after the basic optimizations. The higher levels add operators that are tied to this CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(destination)
    options.add_session_config_entry("session.save_model_format", "ONNX")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_name)
    _load_deployed(path, options)


def _load_deployed(path: Path, options: Any) -> Any:
    import onnxruntime

    _kept.clear()
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise _refusal(error, path, loaded=False) from None
