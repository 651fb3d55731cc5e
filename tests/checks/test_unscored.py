"""A gate on one output lets no other ship ruined."""

import numpy as np
import pytest

from tests.models import parse, with_weights

HEADS = """g (float[n, 64] x) => (float[n, 64] hidden, float[n, 64] embedding, float[n, 64] boxes) {
    hidden = MatMul(x, w)  embedding = Tanh(hidden)  boxes = MatMul(x, v) }"""


@pytest.fixture
def heads(zoo):
    """The first feature is always 0, but its weight leaves INT8 no codes for the others in `boxes`."""
    rng = np.random.default_rng(0)
    samples, (w, v) = rng.standard_normal((16, 64), np.float32), rng.standard_normal((2, 64, 64), np.float32) / 8
    samples[:, 0], v[0] = 0, 100
    np.savez(zoo.root / "real.npz", x=samples)
    zoo.save("m.onnx", with_weights(parse(HEADS), w=w, v=v))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        verify.inputs = "real.npz"
        accuracy = { inputs = "real.npz", metric = "cosine", output = "embedding", min = 0.99 }
        steps = [{ use = "quantize" }]
    """)
    return zoo


def test_a_ruined_output_fails_beside_one_that_passes(heads):
    assert '"boxes" is damaged, and the accuracy gate scores only "embedding"' in heads.fails().stderr
    heads.edit("models.toml", '"quantize"', '"quantize", keep_nodes = ["boxes"]')
    heads.doit(env={"ZOOMAKE_UNTIMED": "1"})
    assert heads.json("dist/m/onnx/checks.json")["equivalence"]["verdict"] == "close"
