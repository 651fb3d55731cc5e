"""What a model gives for padding neither fails it nor hides its errors."""

import numpy as np
import pytest
from onnx import numpy_helper

from pipeline.checks.equivalence import check_equivalence
from pipeline.data.padding import without_padding
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import Benchmark, default_session
from pipeline.steps.quantize import quantize
from tests.checks.chains import build, edit
from tests.models import parse, with_weights

MASK = np.array([[1, 1, 0], [1, 0, 0]])
TAGGER = """g (int64[1, 32] input_ids, int64[1, 32] attention_mask) => (float[1, 32, 40] y) {
    rows = Gather(table, input_ids)  y = MatMul(rows, w) }"""


def tagger(table, gains=1):
    return with_weights(parse(TAGGER), table=np.float32(table), w=np.float32(np.eye(40) * gains))


def texts(folder, length):
    ids = np.random.default_rng(0).integers(1, 50, (16, 32)) * (np.arange(32) < length)
    np.savez(folder / "texts.npz", input_ids=ids, attention_mask=np.int64(ids > 0))
    return str(folder / "texts.npz")


def test_only_results_for_each_token_lose_their_padding():
    results = {"states": np.arange(6).reshape(2, 3, 1), "pooled": np.ones((2, 3))}
    found = without_padding(results, {"attention_mask": MASK})
    assert found["states"].tolist() == [[[0], [1], [3]]] and found["pooled"] is results["pooled"]


@pytest.mark.parametrize(
    "feed", [{}, {"attention_mask": MASK * 0}, {"attention_mask": MASK, "decoder_input_ids": MASK}]
)
def test_a_mask_that_says_nothing_of_the_results_is_ignored(feed):
    assert without_padding({"states": np.ones((2, 3, 1))}, feed)["states"].shape == (2, 3, 1)


@pytest.mark.parametrize("metric", ["cosine", "top1"])
@pytest.mark.parametrize(("changed", "score"), [(slice(1), 1), (slice(1, None), 0)])
def test_a_gate_scores_the_real_tokens(tmp_path, metric, changed, score):
    table = np.eye(40)[np.arange(50) % 40]

    def shift_classes(model):
        table[changed] = np.roll(table[changed], 1, axis=1)
        model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32(table), "table"))

    chain, artifact = build(tmp_path, tagger(table), edit(shift_classes, "precision"))
    with default_session(artifact) as session:
        assert Benchmark(chain, Accuracy(texts(tmp_path, 2), metric)).score(session).artifact == pytest.approx(score)


def test_int8_is_judged_by_the_real_tokens(tmp_path):
    table = np.random.default_rng(1).standard_normal((50, 40))
    table[0, 0] = 1000  # no result reads it, but beside it the rest of the padding's row is rounded to 0
    step = quantize, {"keep_nodes": ["y"]}
    chain, artifact = build(tmp_path, tagger(table, np.arange(40) > 0), step, inputs=texts(tmp_path, 20))
    found = check_equivalence(chain, artifact, has_accuracy_gate=True).as_deployed()
    assert "lowest cosine of 1.0000" in str(found.cases) and "INT8's limits" not in str(found.cases)
