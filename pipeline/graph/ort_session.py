"""An onnxruntime session that computes a graph as it is written."""

from typing import Any

_FATAL_ONLY = 4


def open_session(model: str | bytes, threads: int = 1) -> Any:
    """On one thread, sums do not depend on the machine's number of cores."""
    import onnxruntime  # most steps never need it

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    options.enable_cpu_mem_arena = False  # a kept session would hold on to its largest run
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # A packed weight is a second copy, and is summed in another order than the same values as an input.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)
