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
    from pipeline.api import Effects, NearTie, Report, Run, Tensors, step
    from pipeline.backends.base import backend
    from pipeline.cli.apply import apply
    from pipeline.data.samples import read_samples
    from pipeline.errors import BuildError, Declined
    from pipeline.graph.surgeon import toolkit
    from pipeline.manifest.data_kinds import Samples

__version__ = "0.3.0"
__all__ = [
    "BuildError",
    "Declined",
    "Effects",
    "NearTie",
    "Report",
    "Run",
    "Samples",
    "Tensors",
    "apply",
    "backend",
    "read_samples",
    "step",
    "toolkit",
]


def __getattr__(name: str) -> object:
    from pipeline.api import EXPORTS

    if name not in EXPORTS:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    module = importlib.import_module(EXPORTS[name])
    return getattr(module, name, module)
