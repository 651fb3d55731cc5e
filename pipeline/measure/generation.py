"""The metrics perplexity and wer, which run a model token by token, through its cache and all its parts."""

import contextlib
import itertools
import math
import pickle
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.chain import Chain
from pipeline.checks.ends import ChainEnds
from pipeline.checks.model_file import ModelFile, Values
from pipeline.data.audio import AudioStream
from pipeline.data.decoder import LOGITS, Decoder, Signature, State
from pipeline.data.folder import evenly_spread
from pipeline.data.greedy import Rules, Runner, Runs, decode, step
from pipeline.data.parts import Pipeline
from pipeline.data.samples import read_samples
from pipeline.data.side_files import interpreting, load_tokenizer, require_side_file, settings
from pipeline.data.stream import Batch, SampleStream
from pipeline.data.text import TextStream
from pipeline.errors import BuildError, missing_extra
from pipeline.manifest.data_kinds import CONFIG, TOKENIZER, VOCABULARY, DataSet
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import (
    Runtime,
    default_session,
    does_not_run,
    fixed_values,
    name_of,
    reason_of,
    with_real_halves,
)
from pipeline.measure.score import Score, lowest_of
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_bytes, write_atomically
from pipeline.util.process import ChildDied
from pipeline.util.text import quoted

_LAST_ALONE = 4
"""So many tokens at the end of a text are fed one at a time, as in generation."""
_WORST_PERPLEXITY = 1e30  # JSON has no infinity
_WORST_SHOWN = 5


@dataclass(frozen=True)
class _Reading:
    """What a model made of one sample."""

    text: str = ""
    surprise: float = 0
    """The sum of the negative log likelihoods."""
    tokens: int = 0
    vocabulary: int = 0
    is_finite: bool = True


class _Model:
    """The source or the artifact, with the samples as it takes them."""

    def __init__(self, files: Mapping[str, ModelFile], chains: Mapping[str, Chain], accuracy: Accuracy) -> None:
        assert isinstance(accuracy.inputs, DataSet)
        self.files = files
        self.pipeline = Pipeline({name: Signature(file.inputs, tuple(file.outputs)) for name, file in files.items()})
        self.last = self.pipeline.first_decoder if self.pipeline.decoders else self._giving_logits(accuracy)
        entry = self.pipeline.entry_for(self.last)
        self.fixed = {
            name: value for part, file in files.items() for name, value in fixed_values(chains[part], file).items()
        }
        data, inputs = replace(accuracy.inputs, part=""), list(files[entry].inputs.values())
        self.stream: SampleStream = read_samples(data, inputs, fixed=self.fixed)
        if self.stream.per_feed > 1:
            raise BuildError(
                f"{accuracy.metric} feeds one sample at a time, and the model's batch is {self.stream.per_feed}",
                fix="leave the batch free, or fix it at 1",
            )
        if accuracy.subset is not None:
            self.stream = self.stream.only(accuracy.subset)

    def _giving_logits(self, accuracy: Accuracy) -> str:
        for name, file in self.files.items():
            if (accuracy.output or LOGITS) in file.outputs or len(file.outputs) == len(self.files) == 1:
                return name
        outputs = quoted(name for file in self.files.values() for name in file.outputs)
        raise BuildError(
            f'{accuracy.metric} reads "{LOGITS}", and the model gives {outputs}',
            fix="keep the exporter's names for the inputs and outputs",
        )


class GenerationBenchmark(ABC):
    """The source is the model as it came, in a default onnxruntime session."""

    def __init__(self, chains: Mapping[str, Chain], accuracy: Accuracy, shared: Path | None = None) -> None:
        """`chains` has one for each part. The source reads no sample twice for those that have `shared` in common."""
        if not isinstance(accuracy.inputs, DataSet):
            raise BuildError(
                f"{accuracy.metric} needs a data set, and not an .npz",
                fix='declare [data.NAME] with text or audio, and write inputs = "data:NAME"',
            )
        self._accuracy, self._data, self._shared = accuracy, accuracy.inputs, shared
        ends = {name: ChainEnds.of(chain) for name, chain in chains.items()}
        self._artifact = _Model({name: each.artifact for name, each in ends.items()}, chains, accuracy)
        self._source = _Model({name: each.source for name, each in ends.items()}, chains, accuracy)

    @property
    def feed_count(self) -> int:
        return len(self._artifact.stream)

    def feeds(self, most: int) -> Iterator[Values]:
        """Some feeds of the part that takes the samples, evenly spread."""
        return (dict(feed) for feed in self._artifact.stream.only(evenly_spread(self.feed_count, most)))

    def score(self, runtimes: Mapping[str, Runtime]) -> Score:
        """`runtimes` has the artifact's parts. With FP16 it is also scored with real rounding, and the worse counts."""
        source = list(self._source_readings())
        rounding = {name: with_real_halves(self._artifact.files[name], each) for name, each in runtimes.items()}
        scores, overflow = [], None
        for runners in [runtimes] if rounding == runtimes else [rounding, runtimes]:
            batches, readings = [], []
            for batch, theirs in zip(self._artifact.stream.batches("measuring accuracy on"), source, strict=True):
                try:
                    readings.append(self._read(self._artifact, batch, runners))
                except (Refused, ChildDied) as failure:
                    raise does_not_run(failure, batch.names[0]) from None
                if runners is not runtimes and theirs.is_finite and not readings[-1].is_finite:
                    overflow = overflow or batch
                batches.append(replace(batch, feed={}))
            scores.append(self._score(batches, source, readings, name_of(runners.values())))
        return replace(lowest_of(scores), overflow=overflow)

    def _source_readings(self) -> Iterator[_Reading]:
        files = self._source.files
        identity = repr([self._accuracy.metric, vars(self._data), [file.sha256 for file in files.values()]]).encode()
        with contextlib.ExitStack() as stack:
            runners: dict[str, Runner] = {}
            for batch in self._source.stream.batches("running the source on"):
                key = hash_bytes(identity + pickle.dumps(batch.feed))
                if self._shared and (self._shared / key).exists():
                    yield pickle.loads((self._shared / key).read_bytes())  # written by this very run
                    continue
                runners = runners or {n: stack.enter_context(default_session(f.path)) for n, f in files.items()}
                try:
                    reading = self._read(self._source, batch, runners)
                except (Refused, ChildDied) as failure:
                    raise BuildError(
                        f"the accuracy cannot be measured: the source gives no result for {batch.names[0]}",
                        details=[reason_of(failure)],
                        fix="measure on samples that the source takes, with its own tokenizer",
                    ) from None
                if self._shared:
                    write_atomically(self._shared / key, pickle.dumps(reading))
                yield reading

    @abstractmethod
    def _read(self, model: _Model, batch: Batch, runners: Mapping[str, Runner]) -> _Reading: ...

    @abstractmethod
    def _score(self, batches: list[Batch], source: list[_Reading], ours: list[_Reading], runtime: str) -> Score: ...


class Perplexity(GenerationBenchmark):
    """Each text by itself. Every token but its first counts alike."""

    def _read(self, model: _Model, batch: Batch, runners: Mapping[str, Runner]) -> _Reading:
        if not isinstance(model.stream, TextStream) or not model.pipeline.decoders or model.pipeline.before(model.last):
            raise BuildError(
                'perplexity needs text, and a causal language model that takes "input_ids" and gives "logits"',
                fix="use another metric, such as cosine or wer",
            )
        (tokens,) = model.stream.token_ids(batch)
        if len(tokens) < 2:
            return _Reading()
        first, later = model.pipeline.loaded_decoders(runners)
        count = len(tokens) - 1
        prompt = -(-count // 4) if later.decoder.cache else count
        together = first is later and later.decoder.takes_many_after_cache
        ends = [prompt, *range(max(prompt + 1, count - _LAST_ALONE if together else 0), count + 1)]
        state = State(model.fixed)
        if later is first:
            return first.runner.call(_surprise, first.decoder, tokens, ends, state, _Reading(), False)[0]
        reading, after_prompt = first.runner.call(_surprise, first.decoder, tokens, ends[:1], state, _Reading(), True)
        return later.runner.call(_surprise, later.decoder, tokens, ends[1:], after_prompt, reading, False)[0]

    def _score(self, batches: list[Batch], source: list[_Reading], ours: list[_Reading], runtime: str) -> Score:
        if not any(each.tokens for each in source):
            raise BuildError(f"no text in {self._data.path} has two tokens", fix="measure on longer texts")
        if _perplexity(source) < 1.01:
            raise BuildError(
                "the source's perplexity is 1, so it sees the tokens that it is to foretell",
                fix="use perplexity only for a causal language model, and cosine for an encoder",
            )
        pairs = [
            (batch.names[0], _perplexity([a]), _perplexity([b]))
            for batch, a, b in zip(batches, source, ours, strict=True)
        ]
        worst = sorted(pairs, key=lambda each: each[1] / each[2])[:_WORST_SHOWN]
        lines = [f"{name}: the artifact scores {found:.4g}, the source {wanted:.4g}" for name, wanted, found in worst]
        figures = _perplexity(source), _perplexity(ours)
        guessing = max(each.vocabulary for each in source)
        return Score(
            self._accuracy, str(self._data), len(batches), True, *figures, runtime, lines, [], useless=guessing
        )


def _surprise(
    model: Runs,
    decoder: Decoder,
    tokens: Sequence[int],
    ends: Sequence[int],
    state: State,
    before: _Reading,
    keep: bool,
) -> tuple[_Reading, State | None]:
    """Feed the tokens up to each end in turn. It runs beside the model, and sends the cache back only to `keep` it."""
    for end in ends:
        start = len(state.tokens)
        logits, state = step(model, decoder, tokens[start:end], state)
        if max(tokens) >= logits.shape[1]:
            raise BuildError(f"the model has no token {max(tokens)}", fix="give the model's own tokenizer")
        with np.errstate(all="ignore"):
            logits -= logits.max(1, keepdims=True)
            losses = (
                np.log(np.exp(logits).sum(1, np.float64)) - logits[np.arange(end - start), tokens[start + 1 : end + 1]]
            )
        surprise = before.surprise + float(losses.sum())
        before = _Reading("", surprise, end, logits.shape[1], math.isfinite(surprise))
    return before, state if keep else None


def _perplexity(readings: Sequence[_Reading]) -> float:
    mean = sum(each.surprise for each in readings) / (sum(each.tokens for each in readings) or 1)
    return math.exp(mean) if mean < math.log(_WORST_PERPLEXITY) else _WORST_PERPLEXITY


class WordErrorRate(GenerationBenchmark):
    """Over all words, whatever their case and punctuation. Without transcripts, the source's words are right."""

    def __init__(self, chains: Mapping[str, Chain], accuracy: Accuracy, shared: Path | None = None) -> None:
        if not find_spec("jiwer"):
            raise missing_extra("the metric wer", "audio")
        super().__init__(chains, accuracy, shared)
        stream = self._artifact.stream
        self._transcripts = stream.transcripts() if isinstance(stream, AudioStream) else None

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._data)

    @cached_property
    def _rules(self) -> Rules:
        return Rules.of(self._data)

    def _read(self, model: _Model, batch: Batch, runners: Mapping[str, Runner]) -> _Reading:
        pipeline = model.pipeline
        context = pipeline.context(model.last, {**model.fixed, **batch.feed}, runners)
        if not pipeline.decoders:
            outputs = runners[model.last].run(context)
            return self._collapsed(outputs.get(self._accuracy.output or LOGITS, next(iter(outputs.values()))))
        if not pipeline.before(model.last):
            raise BuildError(
                "wer needs an encoder beside the decoder, as another part of the model",
                fix="put the gate on the model or its target; for a language model, use perplexity",
            )
        decoded = decode(*pipeline.loaded_decoders(runners), context, self._rules)
        return _Reading(self._tokenizer.decode(decoded.tokens), is_finite=decoded.is_finite)

    @cached_property
    def _letters(self) -> dict[int, str]:
        if TOKENIZER in self._data.side_files and VOCABULARY not in self._data.side_files:
            return {number: token for token, number in self._tokenizer.get_vocab().items()}
        with interpreting(require_side_file(self._data, VOCABULARY), "a table of tokens"):
            return {int(number): token for token, number in settings(self._data, VOCABULARY).items()}

    def _collapsed(self, logits: Any) -> _Reading:
        """CTC: each frame's best token, without repeats, blanks and other special tokens."""
        if np.ndim(logits) != 3:
            raise BuildError(f"wer cannot read words from an output of shape {list(np.shape(logits))}", fix="use top1")
        blank = settings(self._data, CONFIG).get("pad_token_id")
        tokens = (self._letters.get(best, "") for best, _ in itertools.groupby(logits[0].argmax(-1)) if best != blank)
        text = "".join(token for token in tokens if token[:1] + token[-1:] not in ("<>", "[]"))
        return _Reading(text.replace("|", " ").replace("\u2581", " "), is_finite=bool(np.isfinite(logits).all()))

    def _score(self, batches: list[Batch], source: list[_Reading], ours: list[_Reading], runtime: str) -> Score:
        known = self._transcripts
        right = [known[batch.positions[0]] for batch in batches] if known else [each.text for each in source]
        if not (words := sum(len(plain_words(text)) for text in right)):
            whose = "the transcripts have" if known else "the source gives"
            raise BuildError(f"{whose} no words for any sample, which proves nothing", fix="measure on other samples")
        theirs, errors = ([*map(word_errors, right, (each.text for each in found))] for found in (source, ours))
        worst = sorted(range(len(right)), key=lambda at: (theirs[at] - errors[at], -errors[at]))[:_WORST_SHOWN]
        lines = [
            f'{batches[at].names[0]}: the artifact gives "{_short(ours[at].text)}" for "{_short(right[at])}"'
            for at in worst
            if errors[at]
        ]
        notes = [] if known else ["there are no transcripts, so the source's words are taken to be right"]
        figures = sum(theirs) / words, sum(errors) / words
        return Score(
            self._accuracy, str(self._data), len(right), bool(known), *figures, runtime, lines, notes, useless=0.9
        )


def plain_words(text: str) -> list[str]:
    """In lower case. A dash or a slash parts words, and other punctuation is dropped."""
    kinds = ((letter, unicodedata.category(letter)) for letter in unicodedata.normalize("NFKC", text).casefold())
    return "".join(
        " " if kind == "Pd" or each == "/" else "" if kind[0] == "P" else each for each, kind in kinds
    ).split()


def word_errors(right: str, found: str) -> int:
    import jiwer

    counts = jiwer.process_words(" ".join(plain_words(right)), " ".join(plain_words(found)))
    return int(counts.substitutions + counts.deletions + counts.insertions)


def _short(text: str) -> str:
    return " ".join(text.split())[:80]


BENCHMARKS: dict[str, type[GenerationBenchmark]] = {"perplexity": Perplexity, "wer": WordErrorRate}
