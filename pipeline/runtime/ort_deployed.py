"""onnxruntime as a user's program sets it up: with the optimizer on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from pipeline.runtime.ort import ort_refusal, run_session


def run(path: Path, feeds: Sequence[Mapping[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """onnxruntime's version, and the outputs by name for each feed."""
    return ort.__version__, run_session(_load(path, ort.SessionOptions()), path, feeds)


def optimize(path: Path, destination: Path, data_name: str) -> None:
    """Save the graph after the basic optimizations. The higher levels add operators that are tied to this CPU."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(destination)
    options.add_session_config_entry("session.save_model_format", "ONNX")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_name)
    _load(path, options)


def _load(path: Path, options: Any) -> Any:
    try:
        return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        raise ort_refusal(error, path, loaded=False) from None
