"""zoomake: make for ONNX model zoos.

The exports are lazy, so that a build with nothing to do imports neither onnx nor numpy.
"""

import importlib
import os
from typing import TYPE_CHECKING

# Both libraries report usage from the moment they are imported, unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

if TYPE_CHECKING:
    from pipeline.api import Report, step
    from pipeline.cli.apply import apply
    from pipeline.errors import BuildError, Declined
    from pipeline.graph.surgeon import toolkit

__version__ = "0.1.0"
__all__ = ["BuildError", "Declined", "Report", "apply", "step", "toolkit"]

_HOMES = {
    "BuildError": "pipeline.errors",
    "Declined": "pipeline.errors",
    "Report": "pipeline.api",
    "apply": "pipeline.cli.apply",
    "step": "pipeline.api",
}


def __getattr__(name: str) -> object:
    if name == "toolkit":
        return importlib.import_module("pipeline.graph.surgeon.toolkit")
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
