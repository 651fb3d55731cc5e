"""Running models in onnxruntime: as they are written, so that equal graphs give equal bits, or as they are deployed."""

import ctypes
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.api import Tensors
from pipeline.runtimes.refusal import Refused, refusal
from pipeline.runtimes.session import Feed, Model, run_each
from pipeline.util.paths import DATA_SUFFIX

_FATAL_ONLY = 4
_ALIGNMENT = 64
_MOST_THREADS = 8
_LACKS_OPERATOR = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|Could not find an implementation|Kernel not found"
    r"|official released onnx opset|Unsupported model IR version"
)
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : |Load model from .*? failed:")
_SOURCE_PLACE = re.compile(r"(?:[A-Za-z]:)?[/\\]\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?")

Blanks = Mapping[str, tuple[str, tuple[int, ...]]]
"""Weights by name, each as its NumPy type and its shape."""


class _OrtModel(Model):
    def __init__(self, path: Path, load: Callable[[], Any]) -> None:
        self._path = path
        try:
            self._session = load()
        except Exception as error:  # onnxruntime's errors have no common base
            raise _refusal(error, path, loaded=False) from None

    def run(self, feed: Feed, outputs: Sequence[str] = ()) -> Tensors:
        names = list(dict.fromkeys(outputs or (output.name for output in self._session.get_outputs())))
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            raise _refusal(error, self._path, loaded=True) from None


class Unoptimized(_OrtModel):
    """With the optimizer off. `path` is absolute. The weights in `blanks` are zeros, which take no memory."""

    name = "onnxruntime with its optimizer off"

    def __init__(self, path: Path, blanks: Blanks | None = None) -> None:
        threads, weights = min(os.cpu_count() or 1, _MOST_THREADS), _zeros(blanks or {})
        super().__init__(path, lambda: _unoptimized_session(str(path), threads, weights))

    def run(self, feed: Feed, outputs: Sequence[str] = ()) -> Tensors:
        return super().run(_aligned(feed), outputs)

    def fetch(self, feeds: Sequence[Feed], outputs: Sequence[str]) -> list[Tensors]:
        """Only these outputs, for each feed."""
        return run_each(lambda feed: self.run(feed, outputs), feeds)

    def dry_run(self, feed: Feed) -> None:
        self.run(feed)

    def output_types(self) -> dict[str, str]:
        """The type that onnxruntime infers for each output, such as "tensor(float16)"."""
        return {output.name: output.type for output in self._session.get_outputs()}


class Deployed(_OrtModel):
    """With default options, as in a user's program. `path` is absolute."""

    def __init__(self, path: Path, optimized_copy: Path | None = None, threads: int | None = None) -> None:
        """`optimized_copy` gets the graph after the basic optimizations. Higher levels tie a file to this CPU."""
        import onnxruntime

        self.name = f"onnxruntime {onnxruntime.__version__} with its default options"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        if optimized_copy:
            data_name = optimized_copy.name + DATA_SUFFIX
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(optimized_copy)
            options.add_session_config_entry("session.save_model_format", "ONNX")
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_name)
        super().__init__(path, lambda: _cpu_session(str(path), options))

    def output_shapes(self) -> dict[str, list[int]]:
        """With -1 for a free axis. An unknown rank is stated as a scalar's."""
        outputs = self._session.get_outputs()
        return {each.name: [size if isinstance(size, int) else -1 for size in each.shape] for each in outputs}


def _zeros(blanks: Blanks) -> Tensors:
    sizes = {name: np.dtype(dtype).itemsize * math.prod(shape) for name, (dtype, shape) in blanks.items()}
    zeros = np.zeros(max(sizes.values(), default=0), np.uint8)  # the system gives memory only to pages that are written
    return {name: zeros[: sizes[name]].view(dtype).reshape(shape) for name, (dtype, shape) in blanks.items()}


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


def _unoptimized_session(model: str | bytes, threads: int = 1, weights: Mapping[str, Any] | None = None) -> Any:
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
    session = _cpu_session(model, options)
    session.lent = lent  # it does not keep them alive itself
    return session


def _cpu_session(model: str | bytes, options: Any) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


Computed = tuple[int, list[int], bytes | list[bytes]]
"""An element type, a shape, and the raw bytes or the strings."""


def compute_constants(model: bytes) -> list[Computed] | None:
    """The outputs of a model with no inputs, in their order, or None if onnxruntime cannot give them all."""
    try:
        session = _unoptimized_session(model)
        return [(value.element_type(), value.shape(), _data(value)) for value in session.run_with_ort_values(None, {})]
    except Exception:  # onnxruntime's errors have no common base
        return None


def _data(value: Any) -> bytes | list[bytes]:
    if value.data_type() == "tensor(string)":
        return [text.encode() for text in value.numpy().flat]
    # Straight from memory, since NumPy lacks the rarer element types.
    return ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
