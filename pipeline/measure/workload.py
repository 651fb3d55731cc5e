"""What a model is fed while it is timed, and what its source is fed in its place."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.checks.chain import Chain
from pipeline.checks.ends import ChainEnds
from pipeline.checks.input_settings import settings_after
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.real_samples import feeds_after, feeds_before, read_real_samples
from pipeline.checks.samples import Sampler, SampleSet
from pipeline.checks.tolerance import arrays_in
from pipeline.data.decoder import Decoder, Signature, State, cache_of
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.graph.interface import shape_of
from pipeline.manifest.data_kinds import Samples
from pipeline.manifest.model import Verify

_SAMPLES_SEEN = 15
_LIKELY_GUESSES = 3
ENCODER_INPUT, ENCODER_OUTPUT = "encoder_hidden_states", "last_hidden_state"
_PROMPT_TOKENS, _PROMPT_TOKENS_AFTER_ENCODER = 32, 4


def candidates(chain: Chain, ends: ChainEnds, samples: Samples | str) -> Iterator[tuple[Values, str]]:
    """Feeds of the artifact, each with where it is from, for the caller to try until one runs. Real ones come first."""
    verify = settings_after(chain.verify, ends.source, ends.transitions)
    guesses = _guesses(ends.artifact, verify)
    guessed = list(itertools.islice(guesses, 1))
    with suppress(BuildError):  # the checks tell what is wrong with the samples, and a decoder has none of its own
        fixed = only(guessed[0], [name for name in verify.values if name in guessed[0]]) if guessed else {}
        if not decoder_of(ends.artifact) and (real := _real(chain, ends, samples, fixed)) and real.samples:
            yield sorted(real.samples, key=_size)[len(real.samples) // 2], f"a sample of {real.origin}"
    yield from ((feed, "guessed values") for feed in itertools.chain(guessed, guesses))


def _guesses(file: ModelFile, verify: Verify) -> Iterator[Values]:
    """One sample at a time, and an image at a usual size: the checks prefer a batch, and small images."""
    sets = Sampler(CheckPlan(file, []), verify, 0).guesses()
    has_image = not cache_of(file.inputs) and any(len(shape_of(value) or ()) == 4 for value in file.inputs.values())
    likely = list(itertools.islice(sets, _LIKELY_GUESSES))
    likely.sort(key=lambda each: (each.guess.batch, -each.guess.length * has_image) if each.guess else ())
    return (each.samples[0] for each in itertools.chain(likely, sets))


def _real(chain: Chain, ends: ChainEnds, samples: Samples | str, fixed: Values) -> SampleSet | None:
    if not samples:
        test_data = read_real_samples(chain, ends.source, ends.transitions)
        return test_data.at(len(ends.transitions), ends.transitions) if test_data else None

    def read_for(file: ModelFile) -> SampleSet:
        stream = read_samples(samples, list(file.inputs.values()), fixed=fixed)
        return SampleSet([dict(feed) for feed in itertools.islice(stream, _SAMPLES_SEEN)], "", origin=stream.name)

    with suppress(BuildError):
        return read_for(ends.artifact)
    found = read_for(ends.source)
    return replace(found, samples=feeds_after(found.samples, ends.transitions))


def _size(feed: Values) -> int:
    return sum(array.size for array in arrays_in(list(feed.values())))


def described(feed: Values, file: ModelFile) -> str:
    cache = cache_of(file.inputs)
    shapes = {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}
    return ", ".join(f'"{name}" {shape}' for name, shape in shapes.items() if name not in cache)


def decoder_of(file: ModelFile) -> Decoder | None:
    """None unless it has a cache, so that a later token takes another time than the first."""
    decoder = Decoder.of(Signature.of(file.model))
    return decoder if decoder and decoder.cache else None


def token_feeds(decoder: Decoder, guessed: Values, run: Callable[[Values], Values]) -> tuple[Values, Values]:
    """A prompt with an empty cache, and then one more token with the cache that the prompt gave."""
    count = _PROMPT_TOKENS_AFTER_ENCODER if ENCODER_INPUT in guessed else _PROMPT_TOKENS
    prompt, state = np.resize(guessed[decoder.tokens], count).tolist(), State(guessed)
    first = decoder.feed(prompt, state)
    return first, decoder.feed(prompt[:1], decoder.advance(prompt, state, run(first)))


@dataclass(frozen=True)
class _RecordingEnds(ChainEnds):
    fed: list[Values] = field(default_factory=list)

    def run_first(self, feed: Values, names: list[str]) -> Values:
        self.fed.append(only(feed, self.source.inputs))
        return super().run_first(feed, names)


def feeds_of_earlier(ends: ChainEnds, position: int, feed: Values) -> Sequence[Values]:
    """The runs of the chain's file after `position` steps that do what one run of the artifact does.

    They are several where a step made a batch of a model that takes one sample.
    """
    later = ends.transitions[position:]
    if plain := feeds_before([feed], later):
        return plain
    recording = _RecordingEnds(later[0].before, later)
    recording.run_source(feed)
    return recording.fed
