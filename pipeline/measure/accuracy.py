"""The accuracy gate: an artifact and its source are scored on the same real samples."""

import itertools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pipeline import runtimes
from pipeline.checks.chain import Chain, Stage
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.model_file import ModelFile, Values, only, specs
from pipeline.checks.plan import CheckPlan
from pipeline.checks.real_samples import feeds_after
from pipeline.checks.tolerance import FP16, arrays_in, measure
from pipeline.data.annotations import Boxes, Masks
from pipeline.data.decoder import typed_feed
from pipeline.data.folder import evenly_spread
from pipeline.data.images import ImageStream
from pipeline.data.labels import OR_UNLABELLED
from pipeline.data.npz import save_feed
from pipeline.data.padding import without_padding
from pipeline.data.parts import aliased
from pipeline.data.pixels import View
from pipeline.data.samples import read_samples
from pipeline.data.stream import Batch, SampleStream
from pipeline.errors import BuildError
from pipeline.graph.interface import shape_of
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.manifest.model import Accuracy, Verify
from pipeline.measure.metric import Metric, Outputs
from pipeline.measure.metrics import Top1, UserFunction, new_metric
from pipeline.measure.score import Score, lowest_of
from pipeline.measure.source_view import OwnNumbers
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Feed, Session
from pipeline.store.digest import hash_bytes
from pipeline.util.process import ChildDied
from pipeline.util.text import counted

# A chunk of feeds must fit in memory and in the time limit.
_CHUNK_BYTES = 64 << 20
_CHUNK_SECONDS = 20
_MOST_SHARED_BYTES = 2 << 30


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

    def run(self, feed: Feed) -> Values:
        return only(self.run_all([dict(feed)])[0], self.file.outputs)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)


Runtime = Session[Any] | RealHalves


def with_real_halves(file: ModelFile, runtime: Runtime) -> Runtime:
    return RealHalves(file) if file.has_halves and not file.foreign_nodes else runtime


def name_of(runtimes: Iterable[Runtime]) -> str:
    return " and ".join(dict.fromkeys(runtime.name for runtime in runtimes))


@contextmanager
def default_session(model: Path) -> Iterator[Session[ort.Deployed]]:
    """A model file in onnxruntime, as a user's program would load it."""
    try:
        with Session(partial(ort.Deployed, model.absolute())) as session:
            yield session
    except (Refused, ChildDied) as failure:
        raise does_not_run(failure) from None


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


def _is_opaque(stage: Stage) -> bool:
    return stage.changes == "results" and not stage.reference


def _ends_of(chain: Chain, shared: Path | None) -> ChainEnds:
    """How much a step that changes the results did change them is just what is to be measured."""
    stages = tuple(replace(stage, changes="precision") if _is_opaque(stage) else stage for stage in chain.stages)
    ends = ChainEnds.of(replace(chain, stages=stages))
    return _SharingEnds(ends.source, ends.transitions, shared) if shared else ends


@dataclass(frozen=True)
class _Case:
    """A feed of the artifact, with what the source gives for it."""

    batch: Batch
    source: list[Outputs] | None
    """For each sample in the batch."""
    views: list[list[View]]
    """For each, where a photo lies in the source's input, if that is not where it lies in the artifact's."""

    @property
    def size(self) -> int:
        values = [value for each in (self.batch.feed, *(self.source or ())) for value in each.values()]
        return sum(array.nbytes for array in arrays_in(values))

    def has_lost_numbers(self, results: list[Outputs]) -> bool:
        pairs = zip(self.source or (), results, strict=False)
        return any(
            measure(want, ours[name], FP16).lost_number for theirs, ours in pairs for name, want in theirs.items()
        )


class Benchmark:
    """A data set and a metric, ready to score the last model of a chain."""

    def __init__(
        self,
        chain: Chain,
        accuracy: Accuracy,
        function: UserFunction | None = None,
        *,
        shared: Path | None = None,
        later: Sequence[Chain] = (),
    ) -> None:
        """`function` is the user's own metric. `later` has the parts that the chain's outputs go on through, in order.

        The source is not run twice on one feed by benchmarks that have the folder `shared` in common.
        """
        self._accuracy, self._function, self._shared = accuracy, function, shared
        self._notes = [
            f"the inputs and outputs are taken to mean the same after {stage.label}"
            for each in (chain, *later)
            for stage in each.stages
            if _is_opaque(stage)
        ]
        self._ends, *self._later = (_ends_of(each, shared) for each in (chain, *later))
        self._fixed = {
            n: v
            for each, ends in zip(later, self._later, strict=True)
            for n, v in fixed_values(each, ends.artifact).items()
        }
        metric = self._new_metric()
        self._outputs = list(self._ends.artifact.outputs) if later else metric.outputs
        self._stream, self._for_source = self._open(chain)
        stream = self._stream
        if later and stream.per_feed > 1:
            fix = "leave the batch free, or fix it at 1"
            raise BuildError(f"parts are scored one sample at a time, and the batch is {stream.per_feed}", fix=fix)
        self._own_numbers = None
        if isinstance(stream, ImageStream) and not self._for_source:
            self._own_numbers = OwnNumbers.of(self._ends, stream)
        self._annotations = self._open_annotations()
        if metric.uses_labels and stream.labels_problem:
            raise stream.labels_problem
        self._labelled = metric.uses_labels and (stream.labels is not None or self._annotations is not None)
        if accuracy.subset is not None:
            self._stream = stream.only(accuracy.subset)
        self._source_problem = ""

    @property
    def feed_count(self) -> int:
        return len(self._stream)

    def feeds(self, most: int) -> Iterator[Values]:
        """Some of the artifact's feeds, evenly spread."""
        return (dict(batch.feed) for batch in self._batches(most))

    def score(self, *runtimes: Runtime) -> Score:
        """Score the chain's last model in a runtime, and each later part in the next.

        A model with FP16 is also scored with real rounding, and the worse of the two scores counts.
        """
        files = [ends.artifact for ends in (self._ends, *self._later)]
        rounding = tuple(map(with_real_halves, files, runtimes))
        trials = [runtimes] if rounding == runtimes else [rounding, runtimes]
        metrics, count = [self._new_metric() for _ in trials], 0
        overflow = None
        for chunk in self._chunks():
            count += sum(len(case.batch.names) for case in chunk)
            for metric, runners in zip(metrics, trials, strict=True):
                for case, result in zip(chunk, self._run_artifact(runners, chunk), strict=True):
                    rows = self._rows(only(result, metric.outputs), case.batch)
                    self._add(metric, case, rows)
                    if runners is not runtimes and not overflow and case.has_lost_numbers(rows):
                        overflow = case.batch
        scores = [self._result(metric, name_of(each), count) for metric, each in zip(metrics, trials, strict=True)]
        return replace(lowest_of(scores), overflow=overflow)

    def _new_metric(self) -> Metric:
        outputs = [self._ends, *self._later][-1].artifact.outputs
        metric = new_metric(self._accuracy, outputs, self._function)
        metric.class_axis.declared = shape_of(outputs[metric.outputs[0]])
        return metric

    def _open_annotations(self) -> Boxes | Masks | None:
        stream, metric = self._stream, self._accuracy.metric
        if isinstance(stream, ImageStream) and stream.settings.annotations and stream.settings.labels:
            if metric == "map":
                return Boxes(stream.settings, stream.files)
            if metric in ("miou", "top1"):
                return Masks(stream.settings, stream.files, stream.settings.reduces_labels)
        if metric == "map":
            raise BuildError(
                f"map needs images with annotations, and {stream.name} has none",
                fix='give the data set annotations = "instances.json"; or use boxes, which compares with the source',
            )
        return None

    def _open(self, chain: Chain) -> tuple[SampleStream, bool]:
        """The samples for the artifact, or else for the source; and whether they are for the source."""
        ends, source = self._ends, self._accuracy.inputs
        try:
            return read_samples(
                source, list(ends.artifact.inputs.values()), fixed=fixed_values(chain, ends.artifact)
            ), False
        except BuildError as error:
            plan = CheckPlan(ends.source, list(itertools.takewhile(lambda step: not step.reference, ends.transitions)))
            try:
                inputs, fixed = list(ends.source.inputs.values()), fixed_values(chain, ends.source)
                stream = read_samples(source, inputs, shapes=plan.shapes[0], fixed=fixed)
            except BuildError:
                raise error from None
            if feeds_after([dict(next(iter(stream)))], ends.transitions):
                return stream, True
            error.details.append("it fits the source, but a step changes the inputs in a way that cannot be undone")
            raise

    def _batches(self, most: int | None = None) -> Iterator[Batch]:
        stream = self._stream.only(evenly_spread(len(self._stream), most))
        for batch in stream.batches("measuring accuracy on"):
            if self._for_source:
                (feed,) = feeds_after([dict(batch.feed)], self._ends.transitions)
                batch = replace(batch, feed=feed)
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
                chunk.append(self._case(batch))
                size += chunk[-1].size
                if size >= _CHUNK_BYTES or time.monotonic() > deadline:
                    break
            return self._through_later_sources(chunk) if self._later else chunk

    def _through_later_sources(self, chunk: list[_Case]) -> list[_Case]:
        """A part at a time, since only one source stays loaded."""
        known = [{**case.batch.feed, **(case.source or [{}])[0]} for case in chunk]
        for ends in self._later:
            for case, values in zip(chunk, known, strict=True):
                try:
                    values |= ends.run_source(self._feed_for(ends, values))
                except (NotComparable, Refused, ChildDied) as failure:
                    raise _source_fails(failure, case.batch) from None
        wanted = self._new_metric().outputs
        return [replace(case, source=[only(values, wanted)]) for case, values in zip(chunk, known, strict=True)]

    def _feed_for(self, later: ChainEnds, known: Values) -> Values:
        return typed_feed(aliased(known) | self._fixed, later.artifact.inputs)

    def _case(self, batch: Batch) -> _Case:
        if self._source_problem:
            return _Case(batch, None, [])
        try:
            if not self._own_numbers:
                return _Case(batch, self._rows(self._ends.run_source(dict(batch.feed), self._outputs), batch), [])
            runs = [self._own_numbers.run(batch, row, self._outputs) for row in range(len(batch.names))]
            return _Case(
                batch, [self._row(outputs, 0, batch.rows) for outputs, _ in runs], [views for _, views in runs]
            )
        except (NotComparable, Refused, ChildDied) as failure:
            error = _source_fails(failure, batch)
            if self._labelled and self._accuracy.metric == "top1" and self._accuracy.max_drop is None:
                self._source_problem = error.details[0]
                return _Case(batch, None, [])
            raise error from None

    def _run_artifact(self, runtimes: Sequence[Runtime], chunk: list[_Case]) -> Sequence[Values]:
        feeds = [dict(case.batch.feed) for case in chunk]
        try:
            known = [feed | result for feed, result in zip(feeds, runtimes[0].run_all(feeds), strict=True)]
            for ends, runtime in zip(self._later, runtimes[1:], strict=True):
                results = runtime.run_all([self._feed_for(ends, values) for values in known])
                known = [values | result for values, result in zip(known, results, strict=True)]
        except (Refused, ChildDied) as failure:
            sample = chunk[failure.sample].batch.names[0] if isinstance(failure, Refused) and failure.loaded else ""
            raise does_not_run(failure, sample) from None
        return known

    def _add(self, metric: Metric, case: _Case, results: list[Outputs]) -> None:
        batch = case.batch
        metric.class_axis.inputs = [np.shape(value) for value in batch.feed.values() if isinstance(value, np.ndarray)]
        for row, name in enumerate(batch.names):
            ours, theirs, label = results[row], (case.source or results)[row], self._label(case, row)
            if label is None and not self._function:  # labels, and a function of the user's, go by the whole length
                ours, theirs = (without_padding(each, batch.feed, slice(row, row + 1)) for each in (ours, theirs))
            metric.add(name, ours, theirs, label)

    def _label(self, case: _Case, row: int) -> Any:
        batch, stream = case.batch, self._stream
        if self._annotations and isinstance(stream, ImageStream):
            position = batch.positions[row]
            return self._annotations.of(
                stream.files[position], case.views[row] if case.views else [stream.view(position)]
            )
        return batch.labels[row, ...] if self._labelled and batch.labels is not None else None

    def _rows(self, outputs: Outputs, batch: Batch) -> list[Outputs]:
        return [self._row(outputs, row, batch.rows) for row in range(len(batch.names))]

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
        if accuracy.metric in ("top1", "miou") and not self._labelled:
            notes.append("there are no labels, so the score is the agreement with the source")
        data, folders = accuracy.inputs, self._stream.class_folders
        if isinstance(data, ImageFolder) and data.frames and data.frames.fit:
            notes.append(f"preprocess fits a frame by {data.frames.fit}, and the source got it as {data} fits it")
        if isinstance(metric, Top1) and folders and metric.classes and folders != metric.classes:
            raise BuildError(
                f'{data} has {counted(folders, "class folder")}, and "{metric.outputs[0]}" {metric.classes} classes',
                details=["a folder's label is its sorted position, which is right only if every class has one"],
                fix=f"name the folders by their classes' numbers, or as config.json does; {OR_UNLABELLED}",
            )
        known = None if self._source_problem else source
        score = Score(accuracy, self._stream.name, count, self._labelled, known, artifact, runtime, [], notes)
        score = replace(score, useless=metric.useless)
        if not score.passed:
            return replace(score, worst=metric.worst())
        return (
            replace(score, warning=f"the gate settles nothing: {metric.doubt}")
            if metric.doubt and score.bounds
            else score
        )


def fixed_values(chain: Chain, file: ModelFile) -> Values:
    """What `verify.values` gives to the file's inputs."""
    fixed = {}
    for name, spec in specs(file.inputs).items():
        if name in chain.verify.values:
            with suppress(ValueError, TypeError, OverflowError):  # the input then counts as one that has no value
                value = np.array(chain.verify.values[name], spec.dtype)
                sizes = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
                fixed[name] = value if value.ndim else np.full(sizes, value, value.dtype)
    return fixed


def _source_fails(failure: NotComparable | Refused | ChildDied, batch: Batch) -> BuildError:
    return BuildError(
        f"the accuracy cannot be measured: the source gives no result for {batch.names[0]}",
        details=[failure.what if isinstance(failure, NotComparable) else reason_of(failure)],
        fix=failure.fix if isinstance(failure, NotComparable) else "measure on samples that the source takes",
    )


def does_not_run(failure: Refused | ChildDied, sample: str = "") -> BuildError:
    return BuildError(
        f"the accuracy cannot be measured: the artifact does not run{f' on {sample}' if sample else ''}",
        details=[reason_of(failure)],
        fix="measure on samples that it takes" if sample else "give this target accuracy = false",
    )


def reason_of(failure: Refused | ChildDied) -> str:
    return "; ".join([failure.what, *failure.details]) if isinstance(failure, Refused) else f"the runtime {failure}"
