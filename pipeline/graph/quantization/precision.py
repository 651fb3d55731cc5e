"""What a backend declares of narrow types, and how the steps that narrow a model learn of it.

The main process imports this module, so it needs neither onnx nor numpy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Literal

from pipeline.errors import BuildError

NARROWING_STEPS = ("quantize", "quantize_weights", "to_fp16")

BackendName = Annotated[str | None, {"format": "backend"}]
"""The type of a step's parameter that is the target's backend, unless the user names another."""
Form = Literal["portable", "onnxruntime", "openvino", "tensorrt"]


@dataclass(frozen=True)
class Precision:
    form: Form = "portable"
    """The runtime for whose kernels the steps write the graph."""
    converter: Sequence[str] = ()
    """The steps that leave the graph as it is, since the backend's function does their work."""
    reads_only_floats: bool = False
    """Whether its converter folds an ONNX model's narrow weights into FP32."""


_current: ContextVar[Precision | None] = ContextVar("precision", default=None)


@contextmanager
def narrowing_for(precision: Precision) -> Iterator[None]:
    token = _current.set(precision)
    try:
        yield
    finally:
        _current.reset(token)


def form_of(backend: str | None) -> Form:
    """For a step that is running, and was given this `backend`."""
    if not backend:
        return "portable"
    if (precision := _current.get()) is None:
        raise BuildError("a step cannot reach a backend when it is called directly", fix="run it with pipeline.apply")
    return precision.form
