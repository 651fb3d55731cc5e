"""The part of each job that runs in a worker process.

The main process names the functions below, and must not load onnx, so each imports its action only when it runs.
"""

from collections.abc import Sequence

from pipeline.measure.timing import Effort, Timing
from pipeline.work.messages import (
    AccuracyResult,
    BudgetResult,
    CheckResult,
    ConvertRequest,
    ConvertResult,
    EmitRequest,
    EmitResult,
    FetchRequest,
    FetchResult,
    StepRequest,
    StepResult,
    UnpackRequest,
    UnpackResult,
)
from pipeline.work.target import AccuracyRequest, BudgetRequest, CheckRequest, TargetSpec


def run_fetch(request: FetchRequest) -> FetchResult:
    from pipeline.work.fetch import fetch

    return fetch(request)


def run_unpack(request: UnpackRequest) -> UnpackResult:
    from pipeline.work.unpack import unpack

    return unpack(request)


def run_step(request: StepRequest) -> StepResult:
    from pipeline.work.step import run

    return run(request)


def run_convert(request: ConvertRequest) -> ConvertResult:
    from pipeline.work.convert import convert

    return convert(request)


def run_check(request: CheckRequest) -> CheckResult:
    from pipeline.work.check import check

    return check(request)


def run_accuracy(request: AccuracyRequest) -> AccuracyResult:
    from pipeline.work.accuracy import gate_parts

    return gate_parts(request)


def run_budget(request: BudgetRequest) -> BudgetResult:
    from pipeline.work.budget import check_budget

    return check_budget(request)


def run_timing(targets: Sequence[TargetSpec], size: int, effort: Effort) -> Timing:
    from pipeline.work.timing import measure

    return measure(targets, size, effort)


def run_emit(request: EmitRequest) -> EmitResult:
    from pipeline.work.emit import emit

    return emit(request)
