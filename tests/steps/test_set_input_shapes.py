import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.set_input_shapes import set_input_shapes
from tests.models import names_of, parse, record, shapes_of
from tests.oracle import assert_same, run, run_as_declared
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import WIDTH, wired_graphs


def pair(x="batch, time", mask="batch, time", y="batch, both"):
    return parse(
        f"g (float[{x}] x, float[{mask}] mask) => (float[{y}] y) {{ a = Relu(x)  y = Concat<axis = 1>(a, mask) }}"
    )


def interface(model):
    return shapes_of([*model.graph.input, *model.graph.output])


@pytest.mark.parametrize(
    ("parameters", "x", "mask", "y"),
    [
        ({"dims": {"batch": 2, "time": 5}}, [2, 5], [2, 5], [2, 10]),
        ({"dims": {"batch": 2}}, [2, "time"], [2, "time"], [2, "both"]),
        ({"shapes": {"x": [2, 3], "mask": [2, 4]}}, [2, 3], [2, 4], [2, 7]),
        ({"shapes": {"x": ["n", 3], "mask": ["n", -1]}}, ["n", 3], ["n", None], ["n", "both"]),
        ({"shapes": {"x": ["batch", 3]}, "dims": {"batch": 1, "time": 2}}, [1, 3], [1, 2], [1, 5]),
    ],
)
def test_fixes_axes_and_infers_the_outputs_again(parameters, x, mask, y):
    result = apply_step(set_input_shapes, pair(), **parameters)
    assert interface(result) == {"x": x, "mask": mask, "y": y}
    assert result.graph.node == pair().graph.node


@pytest.mark.parametrize(("batch", "declared"), [("batch", "batch"), (-1, None), (4, 4)])
def test_changes_a_fixed_axis_whatever_was_recorded(batch, declared):
    source = record(record(pair("1, 3", "1, 3", "1, 6"), a=[1, 3], x=[1, 3]), a=[1, 3])
    result = apply_step(set_input_shapes, source, shapes={"x": [batch, 3], "mask": [batch, 3]})
    assert interface(result)["y"] == [declared, 6]
    assert run_as_declared(result, dict.fromkeys(["x", "mask"], np.ones((4, 3), np.float32)))["y"].shape == (4, 6)


def test_an_output_that_borrows_the_symbol_of_an_input_gets_its_true_size():
    assert interface(apply_step(set_input_shapes, pair(y="batch, time"), dims={"time": 5}))["y"] == ["batch", 10]


def test_the_records_of_subgraphs_are_revised():
    source = parse("""g (float[1, 2] x, bool c) => (float[1, 2] y) { y = If(c) <
        then_branch = t () => (float[1, 2] a) <float[1, 2] n> { n = Neg(x)  a = Relu(n) },
        else_branch = e () => (float[1, 2] b) { b = Abs(x) }> }""")
    result = apply_step(set_input_shapes, source, shapes={"x": [3, 2]})
    assert interface(result)["y"] == [3, 2]
    assert run_as_declared(result, {"x": np.ones((3, 2), np.float32), "c": np.array(True)})["y"].shape == (3, 2)


@pytest.mark.parametrize(("shape", "expected"), [([2, 3], [2, 7]), ([2, 4], [None, None])])
def test_what_an_unknown_operator_declares_holds_until_a_fixed_size_changes(shape, expected):
    source = parse("g (float[n, 3] x) => (float[n, 7] y) { a = vendor.Magic(x)  y = Relu(a) }", domains=["vendor"])
    result = apply_step(set_input_shapes, record(source, a=["n", 7]), shapes={"x": shape})
    assert interface(result)["y"][1] == expected[1]
    assert interface(result)["y"][0] == 2


@pytest.mark.parametrize("ir", [3, 8])
def test_an_initializer_among_the_inputs_stays_and_cannot_be_reshaped(ir):
    source = parse("g (float[n, 2] x, float[2] w) => (float[n, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }", 8, ir)
    result = apply_step(set_input_shapes, source, dims={"n": 4})
    assert (interface(result), names_of(result.graph.initializer)) == ({"x": [4, 2], "w": [2], "y": [4, 2]}, ["w"])
    with pytest.raises(BuildError, match='unknown input "w"'):
        apply_step(set_input_shapes, source, shapes={"w": [3]})


def test_reaches_the_tensors_of_a_sequence():
    source = parse("g (seq(float[n, 2]) s) => (float[n, 2] y) <int64 i = {0}> { y = SequenceAt(s, i) }")
    result = apply_step(set_input_shapes, source, dims={"n": 4})
    assert shapes_of(result.graph.output) == {"y": [4, 2]}
    assert result.graph.input[0].type.sequence_type.elem_type == result.graph.output[0].type


def test_the_meaning_of_an_axis_stays():
    source = pair()
    source.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    source.graph.output[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph = apply_step(set_input_shapes, source, dims={"batch": 1}).graph
    for value in (graph.input[0], graph.output[0]):
        assert value.type.tensor_type.shape.dim[0] == onnx.TensorShapeProto.Dimension(
            dim_value=1, denotation="DATA_BATCH"
        )


def test_warns_of_a_batch_size_that_is_written_into_a_reshape():
    source = parse("g (float[1, 8] x) => (float[1, 2, 4] y) <int64[3] s = {1, 2, -1}> { [fold] y = Reshape(x, s) }")
    _, report = apply_reporting(set_input_shapes, source, shapes={"x": ["batch", 8]})
    assert 'Reshape "fold" seems to have an old input size written into it' in report.warnings[0]


@pytest.mark.parametrize("parameters", [{}, {"shapes": {"x": ["batch", "time"]}}])
def test_no_change_is_no_error(parameters):
    result, report = apply_reporting(set_input_shapes, pair(), **parameters)
    assert (result, report.changed) == (pair(), [])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"shapes": {"masks": [1, 2]}}, 'unknown input "masks"\n.*did you mean "mask"'),
        ({"dims": {"batch_size": 1}}, 'unknown symbolic axis "batch_size"\n.*did you mean "batch"'),
        ({"shapes": {"x": [1, 2, 3]}}, r"has 2 axes, \[batch, time\], but shapes gives 3"),
        ({"shapes": {"x": [1, -2]}}, "has the axis -2"),
        ({"shapes": {"x": [1, "8"]}}, "without quotes"),
        ({"shapes": {"x": [1, ""]}}, "has the axis ''"),
        ({"shapes": {"x": [1, 2**63]}}, "has the axis 9223372036854775808"),
        ({"dims": {"batch": -1}}, "shapes can free an axis"),
        ({"shapes": {"x": [1, 2], "mask": [3, 2]}}, "(?s)full check.*Concat"),
    ],
)
def test_refuses_what_does_not_fit(parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(set_input_shapes, pair(), **parameters)


@given(wired_graphs(), st.sampled_from([3, "n", -1]))
def test_fixing_the_batch_and_changing_it_again_computes_the_same(wired, batch):
    fixed = apply_step(set_input_shapes, wired.model, dims={"batch": 1})
    assert list(shapes_of(fixed.graph.output).values()) == [[1, WIDTH]] * len(fixed.graph.output)
    result = apply_step(set_input_shapes, fixed, shapes={"x": [batch, WIDTH], "z": [batch, WIDTH]})
    assert_same(run_as_declared(result, wired.feeds), run(wired.model, wired.feeds))
