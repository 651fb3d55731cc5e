"""The part of each job that runs in a worker process.

The main process names the functions below, and must not load onnx, so each imports its action only when it runs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.manifest.model import Accuracy, Budget
from pipeline.measure.timing import Effort, Timing
from pipeline.sources.base import Destination, Source
from pipeline.work.messages import (
    AccuracyResult,
    ArtifactSpec,
    BudgetResult,
    CheckResult,
    ConvertResult,
    EmitRequest,
    EmitResult,
    FetchResult,
    StepRequest,
    StepResult,
    UnpackResult,
)
from pipeline.work.target import TargetSpec


def read_built_in_steps(names: Sequence[str]) -> dict[str, Any]:
    from pipeline.plugins.steps import describe_built_in

    return describe_built_in(names)


def read_plugin_steps(plugin: str) -> dict[str, Any]:
    from pipeline.plugins.steps import describe_plugin

    return describe_plugin(plugin)


def read_backends(home: str, plugin: str) -> list[dict[str, Any]]:
    from pipeline.plugins.backends import describe_backends

    return describe_backends(home, plugin)


def read_locations(model: str) -> list[str]:
    from pipeline.onnx_io.external import external_locations

    return external_locations(model)


def run_fetch(source: Source, destination: Destination, output: Path) -> FetchResult:
    from pipeline.work.fetch import fetch

    return fetch(source, destination, output)


def run_unpack(source: Source, destination: Destination, whole: bool) -> UnpackResult:
    from pipeline.work.unpack import unpack

    return unpack(source, destination, whole)


def run_step(request: StepRequest) -> StepResult:
    from pipeline.work.step import run

    return run(request)


def run_convert(artifact: ArtifactSpec, stage: Path) -> ConvertResult:
    from pipeline.work.convert import convert

    return convert(artifact, stage)


def run_check(target: TargetSpec, may_write_ahead: bool) -> CheckResult:
    from pipeline.work.check import check

    return check(target, may_write_ahead)


def run_accuracy(parts: Sequence[TargetSpec], accuracy: Accuracy, scratch: Path) -> AccuracyResult:
    from pipeline.work.accuracy import gate_parts

    return gate_parts(parts, accuracy, scratch)


def run_budget(parts: Sequence[TargetSpec], budget: Budget, scratch: Path) -> BudgetResult:
    from pipeline.work.budget import check_budget

    return check_budget(parts, budget, scratch)


def run_timing(targets: Sequence[TargetSpec], size: int, effort: Effort) -> Timing:
    from pipeline.work.timing import measure

    return measure(targets, size, effort)


def run_emit(request: EmitRequest) -> EmitResult:
    from pipeline.work.emit import emit

    return emit(request)
