import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.steps.bind_inputs import bind_inputs
from pipeline.steps.fold_constants import fold_constants
from tests.models import names_of, parse
from tests.oracle import assert_same, run
from tests.real_models import EXPORTS, real
from tests.runner import apply_step
from tests.steps.references import assert_follows_reference


def product(gain="float[2]", opset=17, ir=8):
    return parse(
        f"g (float[n,2] x, {gain} gain) => (float[n,2] y) {{ g = Cast<to=1>(gain)  y = Mul(x, g) }}", opset, ir
    )


@pytest.mark.parametrize(("opset", "ir"), [(7, 3), (17, 8)])
@pytest.mark.parametrize(
    ("gain", "value", "expected"),
    [
        ("float[2]", [2, 0.5], [2, 0.5]),
        ("float16[2]", 3, 3),
        ("int64", 4.0, 4),
        ("bool[1,2]", [[True, False]], [1, 0]),
        ("uint8[n,2]", 255, 255),
        ("float[k]", [1, 2], [1, 2]),
    ],
)
def test_an_input_becomes_a_constant(gain, value, expected, opset, ir):
    source, x = product(gain, opset, ir), np.float32([[1, 2], [3, 4], [5, 6]])
    result = apply_step(bind_inputs, source, values={"gain": value})
    assert "gain" not in names_of(result.graph.input)
    found = assert_follows_reference(bind_inputs, source, result, {"x": x}, values={"gain": value})
    np.testing.assert_array_equal(found["y"], x * expected)


def test_binds_a_condition_a_string_and_an_input_that_is_an_output():
    source = parse(
        """g (bool c, string[1] s, float[1] x) => (string[1] y, float[1] x) {
            y = If(c) <then_branch = a () => (string[1] p) { p = Identity(s) },
                       else_branch = b () => (string[1] q) { q = StringConcat(s, s) }> }""",
        20,
    )
    values = {"c": False, "s": "ab", "x": 2}
    found = run(apply_step(bind_inputs, source, values=values), {})
    assert [array.tolist() for array in found.values()] == [["abab"], [2]]


def test_one_value_for_a_large_input_is_not_stored_in_full():
    source = parse("g (float[4096,4096] x) => (float y) { y = ReduceMax<keepdims=0>(x) }")
    result = apply_step(bind_inputs, source, values={"x": 1.5})
    assert result.ByteSize() < 1000
    assert run(result, {})["y"] == 1.5


@pytest.mark.parametrize(
    ("gain", "values", "message"),
    [
        ("float[2]", {"gains": 1}, 'did you mean "gain"'),
        ("float[2]", {"gain": [1, 2, 3]}, r"is \[2\], and its values are \[3\]"),
        ("float[2]", {"gain": "1"}, "cannot hold '1'"),
        ("float[2,2]", {"gain": [[1, 2], [3]]}, "equally long"),
        ("float[2]", {"gain": {"a": 1}}, "cannot hold"),
        ("float16[2]", {"gain": 1e6}, "cannot hold"),
        ("uint8[2]", {"gain": -1}, "cannot hold -1"),
        ("int64[2]", {"gain": 0.5}, "cannot hold 0.5"),
        ("int64[2]", {"gain": float("nan")}, "cannot hold nan"),
        ("bool[2]", {"gain": 2}, "cannot hold 2"),
        ("float[k]", {"gain": 1}, 'free axis "k"'),
        ("float[n,2]", {"gain": 1, "x": 1}, 'free axis "n"'),
    ],
)
def test_refuses(gain, values, message):
    with pytest.raises(BuildError, match=message):
        apply_step(bind_inputs, product(gain), values=values)


@pytest.mark.slow
def test_a_bound_sample_rate_lets_folding_drop_half_of_silero():
    source, feeds = onnx.load(real("silero-vad")), dict(EXPORTS["silero-vad"])
    expected = run(source, feeds)
    result = apply_step(fold_constants, apply_step(bind_inputs, source, values={"sr": int(feeds.pop("sr"))}))
    assert result.ByteSize() < 0.6 * source.ByteSize()
    assert_same(run(result, feeds), expected)
