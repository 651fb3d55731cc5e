import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.reshape_input import reshape_input
from tests.models import operators, parse, record, shapes_of
from tests.oracle import assert_same, run, run_as_declared
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import WIDTH, wired_graphs

X = np.arange(12, dtype=np.float32).reshape(2, 2, 3)


def square(axes="batch, 2, time", opset=17):
    return parse(f"g (float[{axes}] audio) => (float[{axes}] y) {{ a = Mul(audio, audio)  y = Add(a, audio) }}", opset)


def test_every_reader_gets_the_reshaped_input_and_the_interface_stays():
    source = square()
    result = apply_step(reshape_input, source, shape=[0, 2, -1])
    reshape, *readers = result.graph.node
    assert (reshape.op_type, reshape.input[0]) == ("Reshape", "audio")
    assert all("audio" not in node.input for node in readers)
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)
    assert_same(run_as_declared(result, {"audio": X}), {"y": X * X + X})


@pytest.mark.parametrize(
    ("declare", "declared", "fed"),
    [
        (["batch", 2, "time", 1], ["batch", 2, "time", 1], (2, 2, 3, 1)),
        ([-1, -1], [None, None], (2, 6)),
        ([2, 6], [2, 6], (2, 6)),
    ],
)
def test_declare_is_what_callers_feed(declare, declared, fed):
    source = record(square(), audio=["batch", 2, "time"])
    result = apply_step(reshape_input, source, shape=[0, 2, -1], declare=declare)
    assert shapes_of(result.graph.input) == {"audio": declared}
    assert_same(run_as_declared(result, {"audio": X.reshape(fed)}), {"y": X * X + X})


@pytest.mark.parametrize("ir", [3, 8])
def test_an_initializer_among_the_inputs_does_not_count_as_one(ir):
    source = parse("g (float[1] w, float[2, 2, 3] x) => (float[2, 2, 3] y) <float[1] w = {2}> { y = Mul(x, w) }", 8, ir)
    assert_same(run_as_declared(apply_step(reshape_input, source, shape=[0, 2, -1]), {"x": X}), {"y": 2 * X})


def test_new_names_collide_with_nothing():
    twice = apply_step(reshape_input, apply_step(reshape_input, square(), shape=[0, 2, -1]), shape=[0, 0, -1])
    assert operators(twice.graph) == ["Reshape", "Reshape", "Mul", "Add"]
    assert_same(run_as_declared(twice, {"audio": X}), {"y": X * X + X})


def test_an_input_that_is_also_an_output_gets_a_warning():
    source = parse("g (float[4] x) => (float[4] x, float[4] y) { y = Neg(x) }")
    result, report = apply_reporting(reshape_input, source, shape=[4], declare=[2, 2])
    assert run_as_declared(result, {"x": np.eye(2, dtype=np.float32)})["y"].tolist() == [-1, 0, 0, -1]
    assert "is also an output" in report.warnings[0]


@pytest.mark.parametrize(
    ("source", "parameters", "message"),
    [
        (square(), {"input": "audios", "shape": [0, 2, -1]}, 'did you mean "audio"'),
        (square(), {"shape": [-1, 2, -1]}, "no target for a Reshape"),
        (square(), {"shape": [0, -2, 3]}, "no target for a Reshape"),
        (square(), {"shape": [0, 3, -1]}, r"does not give the \[batch, 2, time\] that its readers expect"),
        (square(), {"shape": [0, -1]}, "does not give"),
        (square(), {"shape": [0, 2, 0], "declare": ["n", 6]}, "does not give"),
        (square(), {"shape": [0, 2, -1], "declare": [1, 7]}, "does not give"),
        (square("1, 2, 3"), {"shape": [1, 2, 3], "declare": [7]}, "does not give"),
        (square("1, 2, 3"), {"shape": [0, 2, -1], "declare": [1, 8]}, "does not give"),
        (square(), {"shape": [0, 2, -1], "declare": [1, "6"]}, "without quotes"),
        (square(opset=4), {"shape": [0, 2, -1]}, "set_opset"),
        (parse("g (float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }"), {"shape": [2]}, 'to "a" or "b"'),
        (parse("g (seq(float[2]) s) => (int64 y) { y = SequenceLength(s) }"), {"shape": [2]}, "not a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_what_does_not_fit(source, parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(reshape_input, source, **parameters)


@given(wired_graphs(), st.sampled_from("xz"))
def test_readers_in_subgraphs_and_functions_compute_the_same(wired, name):
    result = apply_step(reshape_input, wired.model, input=name, shape=[0, WIDTH], declare=["batch", 2, WIDTH // 2])
    feeds = wired.feeds | {name: wired.feeds[name].reshape(3, 2, -1)}
    assert_same(run_as_declared(result, feeds), run(wired.model, wired.feeds))
