"""The part of each job that runs in a worker process.

The main process names the functions below, and must not load onnx, so each imports its action only when it runs.
"""

from pipeline.work.messages import (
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
from pipeline.work.target import CheckRequest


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


def run_emit(request: EmitRequest) -> EmitResult:
    from pipeline.work.emit import emit

    return emit(request)
