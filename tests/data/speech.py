"""Tiny models of language and speech, with the tensors and the side files that an export has."""

import json

import numpy as np
import soundfile

from tests.models import parse, with_weights

WORDS = ["<s>", "</s>", "[UNK]", "one", "two", "three", "four", "five"]
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }
)
RATE, WORD_SAMPLES, MOST_WORDS = 8000, 800, 4

_rng = np.random.default_rng(0)
NEXT = 3 * np.roll(np.eye(8, dtype=np.float32), 1, 1)
EMBEDDING, HEAD = (_rng.normal(size=shape).astype(np.float32) for shape in ((8, 32), (32, 8)))
HEAD /= 8


def _decoder(body, inputs, has_past):
    """`new` has the embeddings of the new tokens, `present.0.key` those of all, and `start` how many came before."""
    past = ", float[b, p, 32] past_0" if has_past else ""
    joined = "all = Concat<axis = 1>(past_0, new) start = Shape<start = 1, end = 2>(past_0)"
    model = parse(
        f"""g (int64[b, n] input_ids{past}{inputs}) => (float[b, n, 8] logits, float[b, t, 32] all) {{
            one = Constant<value_ints = [1]>()
            new = Gather(embedding, input_ids)
            {joined if has_past else "all = Identity(new) start = Sub(one, one)"}
            end = Shape<start = 1, end = 2>(all)
            {body} }}"""
    )
    names = {"past_0": "past_key_values.0.key", "all": "present.0.key"}
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (node.input, node.output))
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    return with_weights(model, embedding=EMBEDDING)


def language_model(has_past=True):
    """It expects the next word of WORDS, and is swayed by all the earlier ones."""
    body = """axis = Constant<value_int = 1>() sums = CumSum(all, axis) own = Slice(sums, start, end, one)
        hidden = Tanh(own) swayed = MatMul(hidden, head) next = Gather(table, input_ids) logits = Add(swayed, next)"""
    return with_weights(_decoder(body, "", has_past), head=HEAD, table=NEXT)


def perplexity_of(texts):
    losses = []
    for text in texts:
        ids = [WORDS.index(word) for word in text.split()]
        logits = (np.tanh(EMBEDDING[ids].cumsum(0)) @ HEAD + NEXT[ids]).astype(np.float64)
        chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        losses += [-np.log(chances[at, token]) for at, token in enumerate(ids[1:])]
    return np.exp(np.mean(losses))


def encoder():
    """A word is a stretch of a clip whose level is a tenth of its token."""
    model = parse(
        f"""g (float[1, {MOST_WORDS * WORD_SAMPLES}] input_values) => (float[1, 5, 1] last_hidden_state) {{
            words = Reshape(input_values, shape) levels = MatMul(words, mean) found = Max(levels, stop)
            last_hidden_state = Concat<axis = 1>(found, stop) }}"""
    )
    mean = np.full((WORD_SAMPLES, 1), 10 / WORD_SAMPLES, np.float32)
    return with_weights(model, shape=np.array([1, MOST_WORDS, -1]), mean=mean, stop=np.ones((1, 1, 1), np.float32))


def speech_decoder(has_past=True):
    """It knows which word comes next only by the length of its cache."""
    body = """heard = Slice(encoder_hidden_states, start, end, one) spread = MatMul(heard, ones)
        gap = Sub(spread, tokens) square = Mul(gap, gap) logits = Neg(square)"""
    model = _decoder(body, ", float[b, 5, 1] encoder_hidden_states", has_past)
    return with_weights(model, tokens=np.arange(8, dtype=np.float32), ones=np.ones((1, 8), np.float32))


def save_clip(path, text, rate=RATE, channels=1):
    levels = np.repeat([WORDS.index(word) / 10 for word in text.split()], WORD_SAMPLES * rate // RATE)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(levels[:, None], channels), rate)


def save_side_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    extractor = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": RATE, "do_normalize": False}
    config = {"decoder_start_token_id": 0, "eos_token_id": 1, "id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}
    files = {
        "tokenizer.json": TOKENIZER,
        "preprocessor_config.json": json.dumps(extractor),
        "config.json": json.dumps(config),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return {name: str(folder / name) for name in files}
