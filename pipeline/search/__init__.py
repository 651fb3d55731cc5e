"""Searches, which propose variants of a target and leave it to `work.variant` to build and judge them.

The engine calls the functions below in a worker, after a job has failed. Its own process must not load onnx, so each
imports its search only when it runs. A failure is never stored, so this code is in no key.
"""

from pipeline.errors import BuildError
from pipeline.work.messages import StepRequest
from pipeline.work.target import TargetSpec


def cure_target(error: BuildError, target: TargetSpec) -> BuildError:
    from pipeline.search.cures.in_build import with_target_cure

    return with_target_cure(error, target)


def cure_opset(error: BuildError, request: StepRequest) -> BuildError:
    from pipeline.search.cures.in_build import with_opset_cure

    return with_opset_cure(error, request)
