"""Running models in onnxruntime, so that equal graphs give equal bits."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.graph.ort_session import open_session
from pipeline.runtime.refusal import Refused, refusal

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

    The last session that was given a `keep_as` stays loaded, and serves the next call that gives the same one.
    """
    if keep_as and keep_as not in _kept:
        _kept.clear()
        _kept[keep_as] = _load(path)
    return run_session(_kept[keep_as] if keep_as else _load(path), path, map(_aligned, feeds), outputs)


def run_session(
    session: Any, path: Path, feeds: Iterable[Mapping[str, Any]], outputs: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    names = list(dict.fromkeys(outputs or (output.name for output in session.get_outputs())))
    results: list[dict[str, Any]] = []
    try:
        for feed in feeds:
            results.append(dict(zip(names, session.run(names, feed), strict=True)))
    except Exception as error:  # onnxruntime's errors have no common base
        failure = ort_refusal(error, path, loaded=True)
        failure.sample = len(results)
        raise failure from None
    return results


def output_types(path: Path) -> dict[str, str]:
    """The type that onnxruntime infers for each output, such as "tensor(float16)"."""
    return {output.name: output.type for output in _load(path).get_outputs()}


def _load(path: Path) -> Any:
    try:
        return open_session(str(path), min(os.cpu_count() or 1, _MOST_THREADS))
    except Exception as error:
        raise ort_refusal(error, path, loaded=False) from None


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


def ort_refusal(error: Exception, path: Path, *, loaded: bool) -> Refused:
    what = f"onnxruntime cannot {'run' if loaded else 'load'} the model"
    message = _SOURCE_PLACE.sub("", _STATUS.sub("", str(error)))
    return refusal(what, message, path, loaded=loaded, lacks_operator=bool(_LACKS_OPERATOR.search(str(error))))
