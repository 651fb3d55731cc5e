"""Greedy decoding, as a model's generation_config.json asks for it. The loop runs beside the model, in its process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from pipeline.api import Tensors
from pipeline.data.decoder import Decoder, State
from pipeline.data.side_files import interpreting, require_side_file, settings
from pipeline.errors import unknown
from pipeline.manifest.data_kinds import CONFIG, GENERATION_CONFIG, AudioFolder, DataSet
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.session import Feed

T = TypeVar("T")

_MOST_TOKENS = 448


class Runs(Protocol):
    def run(self, feed: Feed) -> Tensors: ...


class Runner(Runs, Protocol):
    """A `Session`, or what stands for one."""

    def call(self, function: Callable[..., T], *arguments: Any) -> T: ...


@dataclass(frozen=True)
class LoadedDecoder:
    decoder: Decoder
    runner: Runner


@dataclass(frozen=True)
class Rules:
    start: int
    stop: tuple[int, ...]
    most_tokens: int
    languages: tuple[int, ...] = ()
    """The tokens among which the model chooses the one after the start."""
    prompt: tuple[int, ...] = ()
    """What follows those two."""
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()

    @classmethod
    def of(cls, data: DataSet) -> "Rules":
        path = data.side_files.get(CONFIG) or require_side_file(data, GENERATION_CONFIG)
        table = {**settings(data, CONFIG), **settings(data, GENERATION_CONFIG)}
        with interpreting(data.side_files.get(GENERATION_CONFIG, path), "the settings of a decoder"):
            languages, prompt = _prompt(table, data)
            return cls(
                int(table["decoder_start_token_id"]),
                _tokens(table["eos_token_id"]),
                min(int(table.get("max_target_positions") or _MOST_TOKENS), _MOST_TOKENS),
                languages,
                prompt,
                _tokens(table.get("suppress_tokens")),
                _tokens(table.get("begin_suppress_tokens")),
            )


def _tokens(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value if isinstance(value, list) else [] if value is None else [value]))


def _prompt(table: Mapping[str, Any], data: DataSet) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The languages to choose from, and the tokens after that choice. Whisper transcribes, with no timestamps."""
    forced = [int(token) for _, token in table.get("forced_decoder_ids") or () if token is not None]
    plain = _tokens(table.get("no_timestamps_token_id"))
    languages = {name.strip("<|>"): int(token) for name, token in (table.get("lang_to_id") or {}).items()}
    if not languages or not table.get("is_multilingual", True):
        return (), plain or tuple(forced) or _tokens(table.get("forced_bos_token_id"))
    spoken = data.language.lower() if isinstance(data, AudioFolder) else ""
    if spoken and spoken not in languages:
        raise unknown("language", spoken, languages, f"{data.where}.language")
    chosen = languages.get(spoken or str(table.get("language")).strip("<|>"))
    choices = [chosen] if chosen else [token for token in forced if token in languages.values()] or languages.values()
    return tuple(choices), (int(table["task_to_id"]["transcribe"]), *plain)


@dataclass
class Decoded:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    """Without the one that stopped it."""
    is_finite: bool = True
    """False if it ended because the logits held NaN or infinity."""


def decode(first: LoadedDecoder, later: LoadedDecoder, context: Mapping[str, Array], rules: Rules) -> Decoded:
    """`first` takes the prompt, and `later` each token after it. They may be the same."""
    state, language = State(context), list(rules.languages)
    if len(language) > 1:
        logits = first.runner.call(_last_logits, first.decoder, [rules.start], state)
        language = [language[int(logits[language].argmax())]]
    prompt = [rules.start, *language, *rules.prompt]
    if later is first:
        return first.runner.call(_decode_all, first.decoder, prompt, state, rules)
    logits, state = first.runner.call(step, first.decoder, prompt, state)
    return later.runner.call(_decode_on, later.decoder, logits[-1], state, rules)


def step(model: Runs, decoder: Decoder, tokens: Sequence[int], state: State) -> tuple[Array, State]:
    """The logits after each of the new tokens, and the state after them all."""
    outputs = model.run(decoder.feed(tokens, state))
    return decoder.logits(tokens, state, outputs), decoder.advance(tokens, state, outputs)


def _last_logits(model: Runs, decoder: Decoder, tokens: Sequence[int], state: State) -> Array:
    logits: Array = step(model, decoder, tokens, state)[0][-1]
    return logits


def _decode_all(model: Runs, decoder: Decoder, prompt: Sequence[int], state: State, rules: Rules) -> Decoded:
    logits, state = step(model, decoder, prompt, state)
    return _decode_on(model, decoder, logits[-1], state, rules)


def _decode_on(model: Runs, decoder: Decoder, logits: Array, state: State, rules: Rules) -> Decoded:
    decoded = Decoded(list(state.tokens))
    while len(state.tokens) < rules.most_tokens:
        if not np.isfinite(logits.max()):
            decoded.is_finite = False
            break
        barred = [*rules.suppressed, *(() if decoded.tokens else rules.suppressed_first)]
        logits[[token for token in barred if token < len(logits)]] = -np.inf
        token = int(logits.argmax())
        if token in rules.stop:
            break
        decoded.tokens.append(token)
        rows, state = step(model, decoder, [token], state)
        logits = rows[-1]
    return decoded
