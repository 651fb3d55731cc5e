"""Telling a step that narrows a model what its backend declares."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from pipeline.api import Report
from pipeline.errors import BuildError
from pipeline.graph.quantization.precision import narrowing_for
from pipeline.graph.selection import choose_nodes
from pipeline.plugins.backends import declared_in
from pipeline.work.messages import StepSetting


def narrow(
    step: str, parameters: Mapping[str, Any], setting: StepSetting, model: onnx.ModelProto, run: Callable[[], Report]
) -> Report:
    """`run` the step for its backend, unless the backend's converter does that work."""
    backend = parameters["backend"]
    precision = declared_in(backend, setting.plugins)[1].precision
    if step not in precision.converter:
        with narrowing_for(precision):
            return run()
    if not setting.is_targets:
        raise BuildError(
            f"{backend} does the work of {step} while it converts, so the step cannot write it as ONNX",
            fix=f"use the step in a target of {backend}, or leave its backend out",
        )
    choose_nodes(model, parameters.get("keep_nodes", ()))  # raises on a name that matches no node
    return Report(changed=[f"left to the converter of {backend}"])
