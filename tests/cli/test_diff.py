"""`zoomake diff`."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.cli.commands import reported
from tests.models import dense_model, parse


def test_diff_ignores_how_weights_are_stored(zoo):
    zoo.save("a.onnx", dense_model())
    onnx.save(dense_model(), zoo.root / "b.onnx", save_as_external_data=True, location="b.data")
    told = reported(zoo, "diff", "a.onnx", "b.onnx", "--run")
    assert told["same"]
    assert told["drift"]["outputs"][0]["max_error"] == 0


def test_diff_names_what_changed_and_measures_the_drift(zoo):
    zoo.save("a.onnx", dense_model())
    other = parse(
        "g (float[n, 32] x) => (float[n, 32] y) { [mm] h = MatMul(x, w)  [act] r = Abs(h)  [new] y = Neg(r) }"
    )
    other.graph.initializer.extend(dense_model(seed=1).graph.initializer)
    zoo.save("b.onnx", other)
    x = np.random.default_rng(0).standard_normal((2, 32), dtype=np.float32)
    np.savez(zoo.root / "x.npz", x=x)
    told = reported(zoo, "diff", "a.onnx", "b.onnx", "--verify", "inputs=x.npz")
    changes = {key: {row["name"]: row["change"] for row in told[key]} for key in ("inputs", "nodes", "tensors")}
    assert changes == {
        "inputs": {"x": "changed"},
        "nodes": {"act": "changed", "new": "added"},
        "tensors": {"w": "changed"},
    }
    first, second = (x @ numpy_helper.to_array(dense_model(seed).graph.initializer[0]) for seed in (0, 1))
    expected = (np.maximum(first, 0) + np.abs(second)).max()
    assert told["drift"]["outputs"][0]["max_error"] == pytest.approx(expected, rel=1e-4)
    assert "operator: Relu -> Abs" in zoo.zoomake("diff", "a.onnx", "b.onnx").stdout
