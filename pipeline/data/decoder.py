"""Feeding a decoder token by token, through its cache. It is known by its tensors, as optimum names them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from pipeline.api import Tensors
from pipeline.errors import BuildError
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.onnx_io.weights import Array
from pipeline.util.text import some_quoted

LOGITS = "logits"
_TOKENS = ("decoder_input_ids", "input_ids")
_PAST = re.compile(r"past(?:_key_values)?(?=[._])")
_BRANCH = "use_cache_branch"


@dataclass(frozen=True)
class Signature:
    inputs: Mapping[str, onnx.ValueInfoProto]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Signature":
        inputs = {value.name: value for value in fed_inputs(model.graph)}
        return cls(inputs, tuple(value.name for value in model.graph.output))


@dataclass(frozen=True)
class State:
    """What a decoder has been given so far."""

    context: Mapping[str, Array] = field(default_factory=dict)
    """The values that stay the same, such as an encoder's result, by input."""
    tokens: tuple[int, ...] = ()
    cache: Mapping[str, Array] = field(default_factory=dict)
    """By the name of the output that gave it."""


@dataclass(frozen=True)
class Decoder:
    signature: Signature
    tokens: str
    """The input for the tokens."""
    cache: Mapping[str, str]
    """For each input of the cache, the output that feeds it."""

    @classmethod
    def of(cls, signature: Signature) -> "Decoder | None":
        """None unless it takes tokens and gives logits. A classifier of text does too."""
        tokens = next((name for name in _TOKENS if name in signature.inputs), None)
        return cls(signature, tokens, cache_of(signature.inputs)) if tokens and LOGITS in signature.outputs else None

    @property
    def takes_many_after_cache(self) -> bool:
        """A graph that was traced for the later tokens alone may take them only one at a time."""
        return _BRANCH not in self.signature.inputs and self._length is None

    @property
    def _length(self) -> int | None:
        length = (shape_of(self.signature.inputs[self.tokens]) or [None])[-1]
        return length if isinstance(length, int) else None

    def feed(self, tokens: Sequence[int], state: State) -> dict[str, Array]:
        """For these new tokens. A decoder with no cache gets the earlier ones again."""
        past = len(state.tokens) if self.cache else 0
        ids = [*state.tokens[past:], *tokens]
        padding = [0] * ((self._length or 0) - len(ids))
        positions = np.arange(past, past + len(ids) + len(padding))
        mask = [[1] * (past + len(ids)) + padding]
        known: dict[str, Any] = {
            **state.context,
            self.tokens: [ids + padding],
            "attention_mask" if self.tokens == "input_ids" else "decoder_attention_mask": mask,
            "token_type_ids": [[0] * len(positions)],
            "position_ids": positions[None],
            "cache_position": positions,
            _BRANCH: [bool(past)],
        }
        known |= {name: state.cache[output] for name, output in self.cache.items() if output in state.cache}
        if not past:
            known |= {name: empty_cache(self.signature.inputs[name], 1) for name in self.cache}
        return typed_feed(known, self.signature.inputs)

    def logits(self, tokens: Sequence[int], state: State, outputs: Tensors) -> Array:
        """A row for each of the new tokens, which scores the token after it."""
        logits = np.asarray(outputs[LOGITS])
        start = 0 if self.cache else len(state.tokens)
        if logits.ndim != 3 or logits.shape[1] < start + len(tokens):
            raise BuildError(
                f'"{LOGITS}" has shape {list(logits.shape)} for {start + len(tokens)} tokens, unlike a decoder',
                fix="score it with another metric, such as top1 or cosine",
            )
        return logits[0, start : start + len(tokens)].astype(np.float32)

    def advance(self, tokens: Sequence[int], state: State, outputs: Tensors) -> State:
        """The keys and values of an encoder's result are computed once. Later steps give placeholders for them."""
        given = {name: value for name, value in outputs.items() if name.startswith("present")}
        kept = {name: value for name, value in state.cache.items() if ".encoder." in name}
        return replace(state, tokens=(*state.tokens, *tokens), cache=given | kept)


def cache_of(inputs: Mapping[str, onnx.ValueInfoProto]) -> dict[str, str]:
    return {name: _PAST.sub("present", name, count=1) for name in inputs if _PAST.match(name)}


def empty_cache(value: onnx.ValueInfoProto, batch: int) -> Array:
    first, *rest = shape_of(value) or [None]
    sizes = [first if isinstance(first, int) else batch, *(size if isinstance(size, int) else 0 for size in rest)]
    if 0 not in sizes:
        raise BuildError(
            f'"{value.name}" has a fixed size, so the decoder cannot start with an empty cache',
            fix="leave the length of the cache free, or use an .npz of samples",
        )
    return np.zeros(sizes, dtype_of(value))


def typed_feed(known: Mapping[str, Any], inputs: Mapping[str, onnx.ValueInfoProto]) -> dict[str, Array]:
    """Those of the known values that are inputs, in their types."""
    if missing := [name for name in inputs if name not in known]:
        raise BuildError(
            f"the data set gives no value for {some_quoted(missing)}",
            fix="keep the exporter's names for the inputs, and give others a value with bind_inputs or verify.values",
        )
    return {name: np.asarray(known[name], dtype_of(value)) for name, value in inputs.items()}
