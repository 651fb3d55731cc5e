"""How a model's parts feed each other, and samples for a part as the parts before it really give them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.decoder import Decoder, Signature, State, cache_of, typed_feed
from pipeline.data.folder import evenly_spread
from pipeline.data.greedy import LoadedDecoder, Rules, Runner, decode, step
from pipeline.data.stream import Batch, Feed, Inputs, SampleStream
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import DataSet
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import Array
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.util.process import ChildDied
from pipeline.util.text import quoted

_ENCODED = "encoder_hidden_states"
_FED_BY = {_ENCODED: "last_hidden_state", "encoder_attention_mask": "attention_mask"}
"""Any other input is fed by the tensor of its own name."""
_CACHED_FEEDS = 2
"""For each sample, of a decoder with a cache."""


class Pipeline:
    """The parts are told apart by their tensors, whatever they are called."""

    def __init__(self, signatures: Mapping[str, Signature]) -> None:
        self.signatures = signatures
        found = {name: decoder for name, each in signatures.items() if (decoder := Decoder.of(each))}
        self.decoders = {name: each for name, each in found.items() if self._decodes(each)}

    @classmethod
    def read(cls, paths: Mapping[str, str]) -> "Pipeline":
        return cls({name: Signature.of(read_skeleton(Path(path))) for name, path in paths.items()})

    def _decodes(self, decoder: Decoder) -> bool:
        signature = decoder.signature
        gives_cache = any(name.startswith("present") for name in signature.outputs)
        return bool(decoder.cache) or gives_cache or _ENCODED in signature.inputs or len(self.signatures) == 1

    @property
    def first_decoder(self) -> str:
        """The one that starts with no cache."""
        return min(self.decoders, key=lambda name: (bool(self.decoders[name].cache), -self._input_count(name)))

    @property
    def later_decoder(self) -> str:
        return max(self.decoders, key=lambda name: (bool(self.decoders[name].cache), self._input_count(name)))

    def _input_count(self, part: str) -> int:
        return len(self.signatures[part].inputs)

    def before(self, part: str) -> list[str]:
        """The parts that are no decoders and must run before this one, each after its own."""
        order: list[str] = []

        def visit(name: str, path: tuple[str, ...]) -> None:
            wanted = {each for key in self.signatures[name].inputs for each in (key, _FED_BY.get(key, key))}
            for other, signature in self.signatures.items():
                if other not in (*path, *order, *self.decoders) and not wanted.isdisjoint(signature.outputs):
                    visit(other, (*path, other))
                    order.append(other)

        visit(self.first_decoder if part in self.decoders else part, (part,))
        return order

    def longest_chain(self, output: str = "") -> list[str]:
        """The parts to run, in order, up to the last one that gives `output`, or else up to the very last."""
        giving = [name for name, signature in self.signatures.items() if output in signature.outputs]
        return max(([*self.before(name), name] for name in giving or self.signatures), key=len)

    def entry_for(self, part: str) -> str:
        """The part that takes the data set's own samples."""
        return next(iter(self.before(part)), self.first_decoder if part in self.decoders else part)

    def context(self, part: str, feed: Mapping[str, Array], runners: Mapping[str, Runner]) -> dict[str, Array]:
        """Run the parts before this one. Returns all that is then known, under the names that later parts use."""
        values = dict(feed)
        for name in self.before(part):
            values |= runners[name].run(typed_feed(aliased(values), self.signatures[name].inputs))
        values = aliased(values)
        readers = self.decoders if part in self.decoders else [part]
        return {key: value for key, value in values.items() if any(key in self.signatures[r].inputs for r in readers)}

    def loaded_decoders(self, runners: Mapping[str, Runner]) -> tuple[LoadedDecoder, LoadedDecoder]:
        """For the prompt, and for the tokens after it."""
        loaded = {name: LoadedDecoder(decoder, runners[name]) for name, decoder in self.decoders.items()}
        return loaded[self.first_decoder], loaded[self.later_decoder]


def aliased(values: Mapping[str, Array]) -> dict[str, Array]:
    """Also under the names by which a decoder takes them."""
    return {name: values[origin] for name, origin in _FED_BY.items() if origin in values} | dict(values)


class PartStream(SampleStream):
    """What the sources of the other parts give a part. A decoder gets its own tokens, with and without a cache."""

    def __init__(self, data: DataSet, pipeline: Pipeline, raw: SampleStream, inputs: Inputs) -> None:
        self._data, self._pipeline, self._raw = data, pipeline, raw
        self._inputs, self._fixed = inputs.declared, inputs.fixed
        self._decoder = pipeline.decoders.get(data.part)
        self._each = _CACHED_FEEDS if self._decoder and cache_of(self._inputs) else 1
        self._rules = Rules.of(data) if self._decoder and pipeline.before(data.part) else None
        if self._decoder:
            super().__init__(raw.name, len(raw) * self._each, None, 1)
        else:
            super().__init__(raw.name, raw.count, raw.labels, raw.per_feed)
            self.labels_problem, self.class_folders = raw.labels_problem, raw.class_folders

    def read(self) -> Iterator[Batch]:
        pipeline, part, wanted = self._pipeline, self._data.part, set(self._feed_numbers())
        numbers = sorted({number // self._each for number in wanted})
        needed = [*pipeline.before(part), *(pipeline.decoders if self._decoder else ())]
        try:
            with contextlib.ExitStack() as stack:
                loads = {name: partial(ort.Deployed, Path(self._data.parts[name]).absolute()) for name in needed}
                runners: dict[str, Any] = {name: stack.enter_context(Session(load)) for name, load in loads.items()}
                for number, batch in zip(numbers, self._raw.only(numbers).read(), strict=True):
                    context = pipeline.context(part, {**self._fixed, **batch.feed}, runners)
                    if not self._decoder:
                        yield replace(batch, feed=typed_feed({**context, **self._fixed}, self._inputs))
                        continue
                    for at, feed in enumerate(self._decoder_feeds(context, runners), number * self._each):
                        if at in wanted:
                            yield Batch(
                                typed_feed({**feed, **self._fixed}, self._inputs), batch.names[:1], None, 0, [at]
                            )
        except (Refused, ChildDied) as failure:
            raise BuildError(
                f'{self.name} cannot reach the part "{part}", since {quoted(needed)} cannot be run on it',
                details=[failure.what, *failure.details]
                if isinstance(failure, Refused)
                else [f"the runtime {failure}"],
                where=self._data.where,
                fix="give that part an .npz of samples",
            ) from None

    def _decoder_feeds(self, context: Mapping[str, Array], runners: Mapping[str, Runner]) -> Iterator[Feed]:
        """All the tokens at once where the part can start, which covers every step; then single ones."""
        assert self._decoder
        first, later = self._pipeline.loaded_decoders(runners)
        if self._rules:
            decoded = decode(first, later, context, self._rules)
            tokens = [*decoded.prompt, *decoded.tokens][: self._rules.most_tokens]
        else:
            tokens = np.ravel(context[first.decoder.tokens]).tolist()
        tokens *= 1 if len(tokens) > 1 else 2
        starts = self._data.part == self._pipeline.first_decoder
        if starts:
            yield self._decoder.feed(tokens, State(context))
        singles = self._each - starts
        ends = evenly_spread(len(tokens) - 1, singles) if singles else []
        for end in (ends * singles)[:singles]:
            at = len(tokens) - 1 - end
            _, state = first.runner.call(step, first.decoder, tokens[:at], State(context))
            yield self._decoder.feed(tokens[at : at + 1], state)
