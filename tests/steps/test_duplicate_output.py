import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.duplicate_output import duplicate_output
from tests.models import names_of, parse, record, shapes_of
from tests.oracle import assert_same, run, run_as_declared, values_of
from tests.runner import apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.float32([[1, -2]])


def source():
    return parse(
        'g (float[batch, 2] x) => (float[batch, 2] y) { ["y_identity/Identity"] logits = Neg(x)  y = Relu(logits) }'
    )


def test_adds_one_identity_and_one_output_of_the_same_type():
    result = apply_step(duplicate_output, record(source(), y_identity=[9]), output="y")
    *nodes, identity = result.graph.node
    assert nodes == list(source().graph.node)
    assert (identity.op_type, identity.input, identity.output) == ("Identity", ["y"], ["y_identity"])
    assert identity.name != nodes[0].name
    assert shapes_of(result.graph.output) == {"y": ["batch", 2], "y_identity": ["batch", 2]}
    assert_same(run_as_declared(result, {"x": X}), dict.fromkeys(["y", "y_identity"], np.float32([[0, 2]])))


def test_a_model_without_standard_operators_gets_their_opset():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["ai.onnx.ml" : 1]>
        g (float[1, 2] x) => (float[1, 2] y) { y = ai.onnx.ml.Binarizer(x) }""")
    assert run_as_declared(apply_step(duplicate_output, model, output="y"), {"x": X})["y_identity"].tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"output": "logit"}, 'did you mean "logits"'),
        ({"output": "y", "name": "logits"}, 'cannot be called "logits"'),
        ({"output": "y", "name": "y"}, 'cannot be called "y"'),
        ({"output": "y", "name": ""}, 'cannot be called ""'),
    ],
)
def test_refuses_unknown_and_taken_names(parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(duplicate_output, source(), **parameters)


@given(wired_graphs(), st.data())
def test_the_copy_of_any_tensor_comes_last(wired, data):
    output = data.draw(st.sampled_from(["x", "weight", "bias", *wired.layers]))
    result = apply_step(duplicate_output, wired.model, output=output, name="copy")
    expected = run(wired.model, wired.feeds) | {"copy": values_of(wired.model, wired.feeds, [output])[output]}
    assert_same(run_as_declared(result, wired.feeds), expected)
    assert names_of(result.graph.input) == names_of(wired.model.graph.input)
