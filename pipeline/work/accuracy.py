"""Giving the accuracy gate the user's metric, and the very files that will ship."""

from contextlib import ExitStack
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.backends.loading import Unavailable
from pipeline.measure.accuracy import Benchmark, Score, default_session
from pipeline.plugins.steps import find_function
from pipeline.runtimes.refusal import Refused
from pipeline.work.target import TargetSpec


def score_stage(target: TargetSpec, model: TargetModel) -> Score:
    """Score the artifact that is written in the target's stage."""
    stage = Path(target.stage)
    benchmark = benchmark_of(target)
    with ExitStack() as stack:
        session, problem = None, ""
        try:
            if runner.can_run(model):
                session = stack.enter_context(runner.open(model, stage))
        except (Unavailable, Refused) as failure:
            problem = failure.what
        session = session or stack.enter_context(default_session(runner.checked_model(model, stage)))
        score = benchmark.score(session)
    if problem:
        score.notes.append(f"it was not measured in the backend's own runtime: {problem}")
    return score


def benchmark_of(target: TargetSpec) -> Benchmark:
    accuracy, function, shared = target.accuracy, None, None
    assert accuracy
    if accuracy.metric_file:
        function = find_function(accuracy.metric_file, accuracy.metric.rpartition(":")[2], "metric")
    if target.source_results:
        shared = Path(target.source_results).absolute()
        shared.mkdir(parents=True, exist_ok=True)
    return Benchmark(target.chain, accuracy, function, shared=shared)
