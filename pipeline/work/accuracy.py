"""Giving the accuracy gate the user's metric, and the very files that will ship."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.backends.loading import Unavailable
from pipeline.data.decoder import Signature
from pipeline.data.parts import Pipeline
from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import Benchmark, Runtime, default_session
from pipeline.measure.generation import BENCHMARKS, GenerationBenchmark
from pipeline.measure.score import Score, require_passed
from pipeline.plugins.steps import find_function
from pipeline.runtimes.refusal import Refused
from pipeline.store.files import remove
from pipeline.util.text import quoted
from pipeline.work.messages import AccuracyResult
from pipeline.work.stage import target_model_of, write_stage
from pipeline.work.target import TargetSpec


def score_stage(target: TargetSpec, model: TargetModel) -> Score:
    """Score the artifact that is written in the target's stage."""
    assert target.accuracy
    return _score(benchmark_of(target), [(target, model)])


def score_parts(parts: Sequence[TargetSpec], accuracy: Accuracy) -> Score:
    """Score all of an artifact's parts together. Each is written in its own stage, as `evaluate` leaves it."""
    chains = {part.artifact.part: part.chain for part in parts}
    staged = {part.artifact.part: (part, target_model_of(part.artifact)) for part in parts}
    if accuracy.metric in BENCHMARKS:
        return _score(BENCHMARKS[accuracy.metric](chains, accuracy, _shared_folder(parts[0])), [*staged.values()])
    pipeline = Pipeline({name: Signature.of(model.model) for name, (_, model) in staged.items()})
    order = pipeline.longest_chain(accuracy.output or accuracy.boxes)
    if others := [name for name in chains if name not in order]:
        raise BuildError(
            f'{accuracy.metric} scores the part "{order[-1]}", which takes nothing from {quoted(others)}',
            fix="give an output and the input that it feeds one name; or give each part its own accuracy",
        )
    first, *later = (chains[name] for name in order)
    benchmark = Benchmark(first, accuracy, shared=_shared_folder(parts[0]), later=later)
    return _score(benchmark, [staged[name] for name in order])


def gate_parts(parts: Sequence[TargetSpec], accuracy: Accuracy, scratch: Path) -> AccuracyResult:
    """The accuracy job's action."""
    parts = [replace(part, stage=f"{scratch}/{at}") for at, part in enumerate(parts)]
    try:
        for part in parts:
            write_stage(target_model_of(part.artifact), Path(part.stage), part.artifact.converted)
        score = score_parts(parts, accuracy)
    finally:
        remove(scratch)
    require_passed(score)
    if score.warning:  # the parts' verdicts rest on it
        raise BuildError(score.warning, fix="measure on more varied samples")
    return {"accuracy": score.record}


def benchmark_of(target: TargetSpec) -> Benchmark | GenerationBenchmark:
    accuracy, function = target.accuracy, None
    assert accuracy
    if accuracy.metric in BENCHMARKS:
        return BENCHMARKS[accuracy.metric]({target.artifact.part: target.chain}, accuracy, _shared_folder(target))
    if accuracy.metric_file:
        function = find_function(accuracy.metric_file, accuracy.metric.rpartition(":")[2], "metric")
    return Benchmark(target.chain, accuracy, function, shared=_shared_folder(target))


def _shared_folder(target: TargetSpec) -> Path | None:
    if not target.source_results:
        return None
    folder = Path(target.source_results).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _score(benchmark: Benchmark | GenerationBenchmark, parts: Sequence[tuple[TargetSpec, TargetModel]]) -> Score:
    sessions: dict[str, Runtime] = {}
    notes = []
    with ExitStack() as stack:
        for target, model in parts:
            stage, session = Path(target.stage), None
            try:
                if runner.can_run(model):
                    session = stack.enter_context(runner.open(model, stage))
            except (Unavailable, Refused) as failure:
                notes.append(f"it was not measured in the backend's own runtime: {failure.what}")
            session = session or stack.enter_context(default_session(runner.checked_model(model, stage)))
            sessions[target.artifact.part] = session
        score = benchmark.score(*sessions.values()) if isinstance(benchmark, Benchmark) else benchmark.score(sessions)
    return replace(score, notes=[*score.notes, *dict.fromkeys(notes)])
