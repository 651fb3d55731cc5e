"""Both quantizing steps find the weights that a model computes, and store those that it holds twice once."""

import numpy as np
import pytest
from onnx import TensorProto

from pipeline.errors import BuildError
from pipeline.steps.quantize import quantize
from pipeline.steps.quantize_weights import quantize_weights
from tests.models import parse, with_weights
from tests.runner import apply_reporting, apply_step
from tests.steps.quantized import error, matrices

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((64, 64), np.float32), {"x": RNG.standard_normal((5, 64), np.float32)}
STEPS = pytest.mark.parametrize(("step", "parameters"), [(quantize, {}), (quantize_weights, {"bits": 8})])


def product(nodes, **weights):
    return with_weights(parse(f"g (float[n, 64] x) => (float[n, 64] y) {{ {nodes}  y = MatMul(x, k) }}"), **weights)


@STEPS
@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ("k = Cast<to = 1>(w)", {"w": W.astype(np.float16)}),
        ("t = Transpose(w)  k = Cast<to = 1>(t)", {"w": W.astype(np.float16)}),
        ("s = Constant<value_float = 0.5>()  m = Mul(w, s)  k = Transpose(m)", {"w": W}),
        ("k = Reshape(w, s)", {"w": W.ravel(), "s": np.int64([64, 64])}),
        ("d = MatMul(a, b)  k = Add(w, d)", {"w": W, "a": W[:, :8] / 4, "b": W[:8] / 4}),
        ("u, k = Split(w)", {"w": np.concatenate([W.T, W])}),
    ],
)
def test_a_weight_behind_constant_arithmetic_is_quantized(step, parameters, nodes, weights):
    model = product(nodes, **weights)
    result, report = apply_reporting(step, model, **parameters)
    assert result.ByteSize() < 1.5 * W.size
    assert 0 < error(result, model, X) < 0.03
    assert "computed 1 weight ahead of time" in report.changed


@STEPS
@pytest.mark.parametrize(
    ("nodes", "weights", "kept"),
    [
        ("k = Cast<to = 1>(w)", {"w": W.astype(np.float16)}, ["y"]),
        ("k = Cast<to = 1>(w)", {"w": W.astype(np.int8)}, []),
        ("k = Expand(w, s)", {"w": W[0], "s": np.int64([64, 64])}, []),
        ("r = RandomNormalLike(w)  k = Add(w, r)", {"w": W}, []),
    ],
)
def test_what_is_kept_quantized_smaller_or_random_is_not_computed(step, parameters, nodes, weights, kept):
    with pytest.raises(BuildError, match="rewrote nothing"):
        apply_step(step, product(nodes, **weights), keep_nodes=kept, **parameters)


def tied(table, head):
    rows = len(table)
    model = parse(
        f"g (int64[n] i) => (float[n, {rows}] y) {{ e = Gather(table, i)  t = Tanh(e)  y = MatMul(t, head) }}"
    )
    return with_weights(model, head=np.ascontiguousarray(head), table=table)


@STEPS
@pytest.mark.parametrize("rows", [64, 1100])
def test_a_table_that_was_written_twice_is_stored_once(step, parameters, rows):
    table = RNG.standard_normal((rows, 64), np.float32)
    model = tied(table, table.T)
    result = apply_step(step, model, **parameters)
    assert result.ByteSize() < 1.7 * table.size
    assert 0 < error(result, model, {"i": np.int64([1, 50])}) < 0.03


@STEPS
def test_a_head_that_differs_in_one_value_or_is_kept_stays_apart(step, parameters):
    table = RNG.standard_normal((1100, 64), np.float32)
    head = table.T.copy()
    head[7, 1090] += 1
    assert apply_step(step, tied(table, head), **parameters).ByteSize() > 2 * table.size
    result = apply_step(step, tied(table, table.T), keep_nodes=["y"], **parameters)
    assert [each.name for each in matrices(result, TensorProto.FLOAT) if each.dims[0] * each.dims[1] > 9999] == ["head"]
