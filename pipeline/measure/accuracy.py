"""The accuracy gate: an artifact and its source are scored on the same real samples.

`Benchmark` does the scoring, and `require_passed` turns a miss into an error.
"""

import itertools
import os
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pipeline import runtimes
from pipeline.checks.chain import Chain
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.model_file import ModelFile, Values, only, specs
from pipeline.checks.plan import CheckPlan
from pipeline.checks.real_samples import feeds_after
from pipeline.checks.tolerance import FP16, arrays_in, measure
from pipeline.data.folder import evenly_spread
from pipeline.data.npz import save_feed
from pipeline.data.samples import read_samples
from pipeline.data.stream import Batch, SampleStream
from pipeline.errors import BuildError
from pipeline.manifest.image_folder import ImageFolder
from pipeline.manifest.model import Accuracy, Verify
from pipeline.measure.metrics import Metric, Outputs, UserFunction, new_metric
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.store.digest import hash_bytes
from pipeline.util.process import ChildDied
from pipeline.util.text import counted, score_text

# A chunk of feeds must fit in memory and in the time limit.
_CHUNK_BYTES = 64 << 20
_CHUNK_SECONDS = 20
_MOST_SHARED_BYTES = 2 << 30
_ROUNDING = 1e-12  # 597/600 - 591/600 is a drop of 0.01, whatever floats make of it
_NEAR_CHANCE = 0.1  # of the way from guessing to a perfect score


@dataclass(frozen=True)
class Score:
    accuracy: Accuracy
    data: str
    """The data set's name."""
    samples: int
    labelled: bool
    source: float | None
    """None if the source cannot be run on the artifact's samples, which a bound on the labelled score does not need."""
    artifact: float
    runtime: str
    worst: list[str]
    """For a miss, a line for each of the worst samples."""
    notes: list[str]
    warning: str = ""
    """Why passing proves little, if it does."""
    overflow: Batch | None = None
    """The first feed for which real FP16 gives NaN or infinity in place of a number. No score makes up for that."""

    @property
    def bounds(self) -> dict[str, float]:
        """The least score that each of the table's keys allows."""
        bounds = {} if self.accuracy.min is None else {"min": self.accuracy.min}
        if self.accuracy.max_drop is not None and self.source is not None:
            bounds["max_drop"] = self.source - self.accuracy.max_drop
        return bounds

    @property
    def passed(self) -> bool:
        return not self.overflow and all(self.artifact >= bound - _ROUNDING for bound in self.bounds.values())

    @property
    def settles(self) -> bool:
        """Whether it vouches for the steps that change precision."""
        return self.passed and bool(self.bounds) and not self.warning

    @property
    def record(self) -> dict[str, Any]:
        """The entry in checks.json."""
        return {
            "metric": os.path.basename(self.accuracy.metric),
            "samples": self.samples,
            "source": self.source,
            "artifact": self.artifact,
            "passed": self.passed,
            "runtime": self.runtime,
            "inputs": self.data,
            "labelled": self.labelled,
            **{key: getattr(self.accuracy, key) for key in self.bounds},
            "notes": self.notes,
            "warnings": [self.warning] if self.warning else [],
        }


def require_passed(score: Score) -> None:
    if score.passed:
        return
    if score.overflow:
        raise BuildError(
            f"in real FP16 the artifact gives NaN or infinity for {score.overflow.names[0]} of {score.data}",
            details=["FP16 holds no number beyond 65504; onnxruntime's CPU hides that, and a GPU does not"],
            fix="leave the nodes whose values are too large in FP32, which `zoomake tune` finds",
        )
    accuracy, (key, _) = score.accuracy, max(score.bounds.items(), key=lambda item: item[1])
    theirs = "" if score.source is None else f" and the source {score_text(score.source)}"
    error = BuildError(
        f"the accuracy is too low: in {accuracy.metric} the artifact scores {score_text(score.artifact)}{theirs}, "
        f"and {key} is {getattr(accuracy, key):g}",
        details=[
            f"measured on {counted(score.samples, 'sample')} of {score.data}, in {score.runtime}",
            *score.notes,
            *(["the worst samples:"] if score.worst else []),
            *(f"  {line}" for line in score.worst),
        ],
        fix="the source misses that bound itself: see to the samples' preprocessing and labels, or lower min"
        if score.source is not None and score.source < score.bounds.get("min", score.source)
        else "calibrate on samples like these, or keep the layers that suffer in FP32, which `zoomake tune` finds",
    )
    error.facts["accuracy"] = score.record
    raise error


def locate_overflow(chain: Chain, batch: Batch) -> BuildError | None:
    """The equivalence check's error on that feed, which names the node and the `keep_nodes` that cures it."""
    save_feed(batch.feed, chain.evidence)
    replay = replace(chain, verify=Verify(inputs=str(chain.evidence)))
    try:
        check_equivalence(replay, chain.stages[-1].path if chain.stages else chain.source, has_accuracy_gate=True)
    except BuildError as error:
        error.details.append(f"that input is {batch.names[0]} of the accuracy gate's samples")
        return error
    return None


@dataclass(frozen=True)
class RealHalves:
    """A model with every FP16 and BF16 result rounded, as on a GPU. Runtimes on a CPU keep FP32 between nodes."""

    file: ModelFile
    name: str = "onnxruntime with real FP16 rounding"

    def run_all(self, feeds: Sequence[Values]) -> list[Values]:
        return self.file.run(feeds, list(self.file.outputs), keep=True)


Runtime = Session[Any] | RealHalves


@contextmanager
def default_session(model: Path) -> Iterator[Session[ort.Deployed]]:
    """A model file in onnxruntime, as a user's program would load it."""
    try:
        with Session(partial(ort.Deployed, model.absolute())) as session:
            yield session
    except (Refused, ChildDied) as failure:
        raise _does_not_run(failure) from None


@dataclass(frozen=True)
class _SharingEnds(ChainEnds):
    """Keeps the source's own results in a folder, where the checks of the model's other targets find them."""

    folder: Path
    written: list[int] = field(default_factory=lambda: [0])

    def run_first(self, feed: Values, names: list[str]) -> Values:
        described = [(name, _described(feed[name])) for name in sorted(feed)]
        path = self.folder / hash_bytes(repr((self.source.sha256, sorted(names), described)).encode())
        if path.exists():
            results: Values = pickle.loads(path.read_bytes())  # written by this very build, in its locked folder
            return results
        results = super().run_first(feed, names)
        if self.written[0] < _MOST_SHARED_BYTES:
            draft = path.with_suffix(".part")
            self.written[0] += draft.write_bytes(pickle.dumps(results))
            draft.replace(path)
        return results


def _described(value: Any) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, hash_bytes(value.tobytes())
    return hash_bytes(pickle.dumps(value))


@dataclass(frozen=True)
class _Case:
    """A feed of the artifact, with what the source gives for it."""

    batch: Batch
    source: Outputs | None

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in arrays_in([*self.batch.feed.values(), *(self.source or {}).values()]))

    def has_lost_numbers(self, result: Outputs) -> bool:
        return any(measure(want, result[name], FP16).lost_number for name, want in (self.source or {}).items())


class Benchmark:
    """A data set and a metric, ready to score the last model of a chain."""

    def __init__(
        self,
        chain: Chain,
        accuracy: Accuracy,
        function: UserFunction | None = None,
        *,
        shared: Path | None = None,
    ) -> None:
        """`function` is the user's own metric.

        The source is not run twice on one feed by benchmarks that have the folder `shared` in common.
        """
        self._accuracy, self._function, self._shared = accuracy, function, shared
        # How much a step that changes the results did change them is just what is to be measured.
        opaque = [stage for stage in chain.stages if stage.changes == "results" and not stage.reference]
        stages = tuple(replace(stage, changes="precision") if stage in opaque else stage for stage in chain.stages)
        self._notes = [f"the inputs and outputs are taken to mean the same after {stage.label}" for stage in opaque]
        ends = ChainEnds.of(replace(chain, stages=stages))
        self._ends = _SharingEnds(ends.source, ends.transitions, shared) if shared else ends
        metric = self._new_metric()
        self._outputs = metric.outputs
        self._stream, self._for_source = self._open(chain)
        if metric.uses_labels and self._stream.labels_problem:
            raise BuildError(self._stream.labels_problem, fix="save a plain array with one label for each sample")
        self._labelled = metric.uses_labels and self._stream.labels is not None
        self._source_problem = ""

    def feeds(self, most: int) -> Iterator[Values]:
        """Some of the artifact's feeds, evenly spread."""
        return (dict(batch.feed) for batch in self._batches(most))

    def score(self, runtime: Runtime) -> Score:
        """Score the chain's last model in `runtime`.

        A model with FP16 is also scored with real rounding, and the lower of the two scores counts.
        """
        file = self._ends.artifact
        runners: list[Runtime] = (
            [RealHalves(file), runtime] if file.has_halves and not file.foreign_nodes else [runtime]
        )
        metrics, count = [self._new_metric() for _ in runners], 0
        overflow = None
        for chunk in self._chunks():
            count += sum(len(case.batch.names) for case in chunk)
            for index, runner in enumerate(runners):
                results = self._run_artifact(runner, chunk)
                for case, result in zip(chunk, results, strict=True):
                    self._add(metrics[index], case, result)
                    if runner is not runtime and not overflow and case.has_lost_numbers(result):
                        overflow = case.batch
        scores = [self._result(metric, runner.name, count) for metric, runner in zip(metrics, runners, strict=True)]
        lowest = min(scores, key=lambda score: score.artifact)
        others = [f"it scores {score_text(each.artifact)} in {each.runtime}" for each in scores if each is not lowest]
        return replace(lowest, notes=lowest.notes + others, overflow=overflow)

    def _new_metric(self) -> Metric:
        return new_metric(self._accuracy, self._ends.artifact.outputs, self._function)

    def _open(self, chain: Chain) -> tuple[SampleStream, bool]:
        """The samples for the artifact, or else for the source; and whether they are for the source."""
        ends, source = self._ends, self._accuracy.inputs
        try:
            return read_samples(source, list(ends.artifact.inputs.values()), fixed=_fixed(chain, ends.artifact)), False
        except BuildError as error:
            plan = CheckPlan(ends.source, list(itertools.takewhile(lambda step: not step.reference, ends.transitions)))
            try:
                inputs, fixed = list(ends.source.inputs.values()), _fixed(chain, ends.source)
                stream = read_samples(source, inputs, shapes=plan.shapes[0], fixed=fixed)
            except BuildError:
                raise error from None
            if feeds_after([dict(next(iter(stream)))], ends.transitions):
                return stream, True
            error.details.append("it fits the source, but a step changes the inputs in a way that cannot be undone")
            raise

    def _batches(self, most: int | None = None) -> Iterator[Batch]:
        chosen = set(evenly_spread(len(self._stream), most))
        for number, batch in enumerate(self._stream.batches("measuring accuracy on")):
            if number in chosen and self._for_source:
                (feed,) = feeds_after([dict(batch.feed)], self._ends.transitions)
                yield replace(batch, feed=feed)
            elif number in chosen:
                yield batch

    def _chunks(self) -> Iterator[list[_Case]]:
        batches = self._batches()
        while chunk := self._next_chunk(batches):
            yield chunk

    def _next_chunk(self, batches: Iterable[Batch]) -> list[_Case]:
        chunk: list[_Case] = []
        size = 0
        with FileLock(self._shared / "lock") if self._shared else nullcontext():
            deadline = time.monotonic() + min(_CHUNK_SECONDS, runtimes.time_limit() / 10)
            for batch in batches:
                chunk.append(_Case(batch, self._run_source(batch)))
                size += chunk[-1].size
                if size >= _CHUNK_BYTES or time.monotonic() > deadline:
                    break
        return chunk

    def _run_source(self, batch: Batch) -> Outputs | None:
        if self._source_problem:
            return None
        try:
            return self._ends.run_source(dict(batch.feed), self._outputs)
        except (NotComparable, Refused, ChildDied) as failure:
            problem = failure.what if isinstance(failure, NotComparable) else _reason(failure)
            if self._labelled and self._accuracy.metric == "top1" and self._accuracy.max_drop is None:
                self._source_problem = problem
                return None
            raise BuildError(
                f"the accuracy cannot be measured: the source gives no result for {batch.names[0]}",
                details=[problem],
                fix=failure.fix if isinstance(failure, NotComparable) else "measure on samples that the source takes",
            ) from None

    def _run_artifact(self, runtime: Runtime, chunk: list[_Case]) -> Sequence[Outputs]:
        try:
            return runtime.run_all([dict(case.batch.feed) for case in chunk])
        except (Refused, ChildDied) as failure:
            sample = chunk[failure.sample].batch.names[0] if isinstance(failure, Refused) and failure.loaded else ""
            raise _does_not_run(failure, sample) from None

    def _add(self, metric: Metric, case: _Case, result: Outputs) -> None:
        batch, result = case.batch, only(result, self._outputs)
        labels = batch.labels if self._labelled else None
        for row, name in enumerate(batch.names):
            ours, theirs = (self._row(outputs, row, batch.rows) for outputs in (result, case.source or result))
            metric.add(name, ours, theirs, None if labels is None else labels[row, ...])

    def _row(self, outputs: Outputs, row: int, rows: int) -> Outputs:
        """One sample's part of a batch's outputs, as a batch of one would give it."""
        if rows <= 1:
            return outputs
        parts = {}
        for name, value in outputs.items():
            length = len(value) if isinstance(value, list) or np.ndim(value) else 0
            if length and not length % rows:
                parts[name] = value[row * length // rows : (row + 1) * length // rows]
            elif self._function:
                parts[name] = value
            else:
                raise BuildError(
                    f'"{name}" has shape {list(np.shape(value))}, which does not divide among a batch of {rows}',
                    fix="score an output whose first axis is the batch",
                )
        return parts

    def _result(self, metric: Metric, runtime: str, count: int) -> Score:
        accuracy, (source, artifact), notes = self._accuracy, metric.scores(), [*self._notes, *metric.notes]
        if self._source_problem:
            notes.append(f"the source was not scored: {self._source_problem}")
        if accuracy.metric == "top1" and not self._labelled:
            why = ", since not every image lies in a sub-folder" if isinstance(accuracy.inputs, ImageFolder) else ""
            notes.append(f"there are no labels{why}, so the score is the agreement with the source")
        known = None if self._source_problem else source
        score = Score(accuracy, self._stream.name, count, self._labelled, known, artifact, runtime, [], notes)
        if not score.passed:
            return replace(score, worst=metric.worst())
        if (
            score.bounds
            and metric.chance
            and max(source, artifact) <= metric.chance + _NEAR_CHANCE * (1 - metric.chance)
        ):
            return replace(
                score,
                warning=f"the source scores only {score_text(source)} on {score.data}, which is near chance, so "
                "the accuracy gate proves nothing; see to the labels, and to scale, mean and std",
            )
        return score


def _fixed(chain: Chain, file: ModelFile) -> Values:
    """What `verify.values` gives to the file's inputs."""
    fixed = {}
    for name, spec in specs(file.inputs).items():
        if name in chain.verify.values:
            with suppress(ValueError, TypeError, OverflowError):  # the input then counts as one that has no value
                value = np.array(chain.verify.values[name], spec.dtype)
                sizes = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
                fixed[name] = value if value.ndim else np.full(sizes, value, value.dtype)
    return fixed


def _does_not_run(failure: Refused | ChildDied, sample: str = "") -> BuildError:
    return BuildError(
        f"the accuracy cannot be measured: the artifact does not run{f' on {sample}' if sample else ''}",
        details=[_reason(failure)],
        fix="measure on samples that it takes" if sample else "give this target accuracy = false",
    )


def _reason(failure: Refused | ChildDied) -> str:
    return "; ".join([failure.what, *failure.details]) if isinstance(failure, Refused) else f"the runtime {failure}"
