"""The check job's accuracy gate, on the very files that will ship."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.backends.loading import Unavailable
from pipeline.checks.chain import Chain
from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.model_file import ModelFile
from pipeline.data.npz import save_feed
from pipeline.data.stream import Batch
from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy, Verify
from pipeline.measure.accuracy import Benchmark, Score, default_session, require_passed
from pipeline.measure.metrics import UserFunction
from pipeline.plugins.steps import find_function
from pipeline.runtimes.refusal import Refused


def run_gate(accuracy: Accuracy, chain: Chain, shared_folder: str, target: TargetModel, stage: Path) -> Score:
    """Score the artifact that is written in `stage`. Raises on a miss."""
    shared = Path(shared_folder).absolute() if shared_folder else None
    if shared:
        shared.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(chain, accuracy, users_metric(accuracy), shared=shared)
    score = score_stage(benchmark, target, stage)
    if score.overflow:
        _locate_overflow(chain, score.overflow)
    require_passed(score)
    return score


def _locate_overflow(chain: Chain, batch: Batch) -> None:
    """Raise the equivalence check's error on that feed, which names the node and the `keep_nodes` that cures it."""
    save_feed(batch.feed, chain.evidence)
    replay = replace(chain, verify=Verify(inputs=str(chain.evidence)))
    try:
        check_equivalence(replay, chain.stages[-1].path if chain.stages else chain.source)
    except BuildError as error:
        error.details.append(f"that input is {batch.names[0]} of the accuracy gate's samples")
        raise


def score_stage(benchmark: Benchmark, target: TargetModel, stage: Path, file: ModelFile | None = None) -> Score:
    """`file` is the target's skeleton, if that is not the last one of the benchmark's chain."""
    with ExitStack() as stack:
        session, problem = None, ""
        try:
            if runner.can_run(target):
                session = stack.enter_context(runner.open(target, stage))
        except (Unavailable, Refused) as failure:
            problem = failure.what
        session = session or stack.enter_context(default_session(runner.checked_model(target, stage)))
        score = benchmark.score(session, file)
    if problem:
        score.notes.append(f"it was not measured in the backend's own runtime: {problem}")
    return score


def users_metric(accuracy: Accuracy) -> UserFunction | None:
    if not accuracy.metric_file:
        return None
    return find_function(accuracy.metric_file, accuracy.metric.rpartition(":")[2], "metric")
