"""Timing an artifact's files in its backend's runtime, in turns with its source."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import runtimes
from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.checks.ends import ChainEnds
from pipeline.checks.model_file import Values
from pipeline.errors import BuildError
from pipeline.measure import workload
from pipeline.measure.timing import Effort, Timing
from pipeline.measure.turns import Estimate, until_steady
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.util.paths import SCRATCH, STATE
from pipeline.util.process import ChildDied
from pipeline.work import baseline
from pipeline.work.stage import target_model_of, wait_for_writers
from pipeline.work.target import TargetSpec


@dataclass(frozen=True)
class _Loaded:
    """An open model, with the feeds of one run."""

    session: Session[Any]
    feeds: Sequence[Values]
    prompt: Sequence[Values] = ()
    """A decoder's feeds for its first token. Its `feeds` are for a later one."""


@dataclass(frozen=True)
class _Part:
    target: TargetSpec
    model: TargetModel
    ends: ChainEnds
    loaded: _Loaded
    inputs: str


def measure(
    targets: Sequence[TargetSpec], size: int, effort: Effort, *, with_source: bool = True, encoded: Array | None = None
) -> Timing:
    """Time the files in the stages of a target's parts, which have `size` bytes. What cannot be timed gets a note.

    `encoded` is the encoder's result, for a decoder that is timed without its encoder.
    """
    source_size = sum(_whole_size(target.chain.source) for target in targets) if with_source else None
    sizes = Timing(threads=targets[0].budget.threads, size_bytes=size, source_size_bytes=source_size)
    models = [replace(target_model_of(target.artifact), threads=sizes.threads) for target in targets]
    if not models[0].declaration.timed:
        return replace(sizes, note=f"nothing on this machine runs the files of {models[0].backend} as its device does")
    wait_for_writers()
    if effort.memory:
        runtimes.restart()
    try:
        with ExitStack() as stack:
            parts = _open_parts(targets, models, stack, encoded)
            return _time(parts, sizes, effort, stack if with_source else None)
    except BuildError as error:
        return replace(sizes, note="; ".join([error.what, *error.details]))


def _whole_size(skeleton: Path) -> int:
    lazy = filter(tensor_refs.is_lazy, walk.tensors(read_skeleton(skeleton)))
    return skeleton.stat().st_size + sum(map(tensor_refs.byte_size, lazy))


def _open_parts(
    targets: Sequence[TargetSpec], models: Sequence[TargetModel], stack: ExitStack, encoded: Array | None
) -> list[_Part]:
    """An encoder comes before its decoder, which is fed its result."""
    graphs = [(target, model, ChainEnds.of(target.chain)) for target, model in zip(targets, models, strict=True)]
    graphs.sort(key=lambda graph: workload.ENCODER_INPUT in graph[2].artifact.inputs)
    parts: list[_Part] = []
    for target, model, ends in graphs:
        known = _encoder_inputs(parts, encoded) if workload.ENCODER_INPUT in ends.artifact.inputs else {}
        session = stack.enter_context(runner.open_to_time(model, Path(target.stage)))
        parts.append(_Part(target, model, ends, *_find_feeds(target, ends, session, known)))
    return parts


def _encoder_inputs(parts: Sequence[_Part], encoded: Array | None) -> Values:
    encoder = next((part.loaded for part in parts if workload.ENCODER_OUTPUT in part.ends.artifact.outputs), None)
    states = encoder.session.run(encoder.feeds[0])[workload.ENCODER_OUTPUT] if encoder else encoded
    if states is None:
        return {}
    return {workload.ENCODER_INPUT: states, "encoder_attention_mask": np.ones(states.shape[:2])}


def _find_feeds(target: TargetSpec, ends: ChainEnds, session: Session[Any], known: Values) -> tuple[_Loaded, str]:
    """The first feed that the artifact runs on, which is its warm-up too."""
    samples = target.accuracy.inputs if target.accuracy else target.chain.verify.inputs
    refusals = []
    for own, origin in workload.candidates(target.chain, ends, samples):
        feed = own | {name: value.astype(own[name].dtype) for name, value in known.items() if name in own}
        if decoder := workload.decoder_of(ends.artifact):
            with suppress(BuildError):  # some exports cannot start from an empty cache
                prompt, later = workload.token_feeds(decoder, feed, session.run)
                session.warm_up([later])
                return _Loaded(session, [later], [prompt]), f"a prompt: {workload.described(prompt, ends.artifact)}"
        try:
            session.warm_up([feed])
            return _Loaded(session, [feed]), f"{origin}: {workload.described(feed, ends.artifact)}"
        except Refused as refusal:
            if refusal.timed_out:
                raise
            refusals += [refusal.what, *refusal.details]
    raise BuildError("it runs on none of the inputs that were tried, so verify must give some", details=refusals[:2])


def _time(parts: Sequence[_Part], timing: Timing, effort: Effort, stack: ExitStack | None) -> Timing:
    """Without a `stack` to open it in, the source is left out."""
    ours = [part.loaded for part in parts]
    memory = _peak_memory(ours) if effort.memory else None  # before the source is loaded beside them
    theirs, note = _open_sources(parts, stack) if stack else ([], "its source is not at hand")
    found = until_steady(partial(_round, ours, theirs, effort), effort)

    def milliseconds(name: str) -> float | None:
        return _rounded(found[name].median * 1000) if name in found else None

    speedup = found.get("speedup", Estimate(0, 0))
    return replace(
        timing,
        runtime=ours[0].session.name,
        latency_ms=milliseconds("latency"),
        # From each round's ratio, which holds even if the machine's speed changed between rounds.
        source_latency_ms=_rounded(found["latency"].median * speedup.median * 1000) or None,
        speedup=_rounded(speedup.median) or None,
        memory_bytes=memory,
        load_ms=_rounded(sum(each.session.load_seconds() for each in ours) * 1000),
        first_token_ms=milliseconds("first token"),
        next_token_ms=milliseconds("next token"),
        latency_noise=_rounded(found["latency"].noise),
        speedup_noise=_rounded(speedup.noise),
        inputs="; ".join(part.inputs for part in parts),
        note=note,
    )


def _rounded(figure: float) -> float:
    return float(f"{figure:.4g}")


def _peak_memory(models: Sequence[_Loaded]) -> int | None:
    """In each process, the first model's peak includes those of the models after it."""
    by_process: dict[int, int] = {}
    for model in models:
        model.session.warm_up(model.feeds)  # a runtime may plan its memory from the first run
    for model in models:
        process, peak = model.session.peak_memory()
        if peak is None:
            return None
        by_process.setdefault(process, peak)
    return sum(by_process.values())


def _round(ours: Sequence[_Loaded], theirs: Sequence[_Loaded], effort: Effort) -> dict[str, float]:
    def seconds(model: _Loaded, *, first: bool = False) -> float:
        return model.session.time(model.prompt if first else model.feeds, by_cpu=effort.by_cpu)

    def one_run(model: _Loaded) -> float:
        if model.prompt and effort.later_tokens:
            return seconds(model, first=True) + effort.later_tokens * seconds(model)
        return seconds(model)

    runs = list(map(one_run, ours))
    figures = {"latency": sum(runs)}
    pairs = list(zip(ours, runs, strict=True))
    if theirs:
        matched = zip(pairs, theirs, strict=True)
        source = sum(run if other is own else one_run(other) for (own, run), other in matched)
        figures["speedup"] = source / figures["latency"]
    if any(each.prompt for each in ours) and not effort.later_tokens:
        figures["first token"] = sum(seconds(each, first=True) if each.prompt else run for each, run in pairs)
        figures["next token"] = sum(run for each, run in pairs if each.prompt)
    return figures


def _open_sources(parts: Sequence[_Part], stack: ExitStack) -> tuple[list[_Loaded], str]:
    """Each part's source and what to remark on them; or none, and why."""
    try:
        found = [_open_source(part, stack) for part in parts]
    except BuildError as error:
        return [], f"its source does not run in the same runtime: {error.what}"
    return [loaded for loaded, _ in found], "; ".join(dict.fromkeys(note for _, note in found if note))


def _open_source(part: _Part, stack: ExitStack) -> tuple[_Loaded, str]:
    chain, problem = part.target.chain, None
    for position in baseline.positions(chain):
        if baseline.is_the_artifact(part.model, chain, position):
            if problem:
                break
            return part.loaded, ""
        try:
            loaded = _open_earlier(part, position, stack)
        except (BuildError, ChildDied) as failure:
            problem = problem or (failure if isinstance(failure, BuildError) else BuildError(f"onnxruntime {failure}"))
            continue
        stand_in = f"the model after {chain.stages[position - 1].label} stands for the source" if position else ""
        return loaded, stand_in and f"{stand_in}, which {part.model.backend} does not run"
    assert problem
    raise problem


def _open_earlier(part: _Part, position: int, stack: ExitStack) -> _Loaded:
    target = part.target
    feeds = workload.feeds_of_earlier(part.ends, position, part.loaded.feeds[0])
    prompt = [feed for own in part.loaded.prompt for feed in workload.feeds_of_earlier(part.ends, position, own)]
    if not feeds:
        raise BuildError("the artifact does not use its results")
    with ExitStack() as own:
        home = target.baselines or own.enter_context(tempfile.TemporaryDirectory(dir=_scratch()))
        model, folder = baseline.write_baseline(part.model, target.chain, position, Path(home))
        session = own.enter_context(runner.open_to_time(model, folder))
        session.warm_up(feeds)
        stack.enter_context(own.pop_all())
    return _Loaded(session, feeds, prompt)


def _scratch() -> str | None:
    """In a zoo, the folder that the next build empties if this one is killed."""
    if not Path(STATE).is_dir():
        return None
    Path(SCRATCH).mkdir(exist_ok=True)
    return SCRATCH
