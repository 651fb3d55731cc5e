"""Computing the outputs of a model that has no inputs."""

import ctypes
from typing import Any

from pipeline.graph.ort_session import open_session

Computed = tuple[int, list[int], bytes | list[bytes]]
"""An element type, a shape, and the raw bytes or the strings."""


def compute(model: bytes) -> list[Computed] | None:
    """The outputs in their order, or None if onnxruntime cannot give them all."""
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
