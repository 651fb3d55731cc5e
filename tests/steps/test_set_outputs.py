import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.set_outputs import set_outputs
from tests.models import names_of, operators, parse, record, shapes_of
from tests.oracle import assert_same, run_as_declared, values_of
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

X = np.float32([[1, -2], [3, 4], [-5, 6]])


def head(batch="batch", recorded=None):
    return parse(
        f"""g (float[{batch}, 2] x) => (float[{recorded or batch}, 1] y) <float[2] w = {{2, 3}}, int64[1] k = {{1}}> {{
        ["/body/Mul"] scaled = Mul(x, w)
        ["/head/Relu"] logits = Relu(scaled)
        ["/head/TopK"] best, place = TopK(logits, k)
        y = Neg(best) }}"""
    )


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"outputs": ["logits", "y", "scaled", "logits"]}, ["logits", "y", "scaled"]),
        ({"outputs": ["logits", "y"], "keep": True}, ["y", "logits"]),
        ({"outputs": [], "keep": True}, ["y"]),
        ({"outputs": ["place", "node:/head/TopK"]}, ["place", "best"]),
        ({"outputs": ["node:/head/*"]}, ["logits", "best", "place"]),
        ({"outputs": ["*l*"]}, ["scaled", "logits", "place"]),
        ({"outputs": ["w", "x"]}, ["w", "x"]),
    ],
)
def test_only_the_outputs_change(parameters, expected):
    source = head()
    result = apply_step(set_outputs, source, **parameters)
    assert_same(run_as_declared(result, {"x": X}), values_of(source, {"x": X}, expected))
    for part in ("node", "input", "initializer"):
        assert getattr(result.graph, part) == getattr(source.graph, part)


def test_new_outputs_have_their_shapes_with_the_symbols_of_the_inputs():
    result = apply_step(set_outputs, head(), outputs=["logits", "place", "w"])
    assert shapes_of(result.graph.output) == {"logits": ["batch", 2], "place": ["batch", 1], "w": [2]}


@pytest.mark.parametrize("name", ["a*", "a[0]", "node:first"])
def test_an_exact_name_wins(name):
    source = parse(f'g (float[2] x) => (float[2] a0) {{ "{name}" = Relu(x)  [first] a0 = Neg("{name}") }}')
    assert names_of(apply_step(set_outputs, source, outputs=[name]).graph.output) == [name]


def test_an_omitted_output_of_a_node_is_passed_over():
    source = parse('g (float[2] x) => (float[1] u) { [once] u, "", inverse = Unique(x) }')
    assert names_of(apply_step(set_outputs, source, outputs=["node:once"]).graph.output) == ["u", "inverse"]


def test_no_change_is_no_error():
    result, report = apply_reporting(set_outputs, head(), outputs=["y"])
    assert (result, report.changed) == (head(), [])


@pytest.mark.parametrize("ir", [3, 8])
def test_prune_removes_nodes_and_weights_but_no_input_that_callers_feed(ir):
    text = """g (float[2] x, float[2] z, float[2] w) => (float[2] y) <float[2] w = {2, 3}> {
        a = Relu(x)  b = Mul(a, w)  y = Add(b, z) }"""
    result = apply_step(set_outputs, record(parse(text, 8, ir), b=[2]), outputs=["a"], prune=True)
    graph = result.graph
    assert (operators(graph), names_of(graph.input)) == (["Relu"], ["x", "z"])
    assert not graph.initializer and not graph.value_info


def test_a_record_of_batch_one_does_not_shape_an_output_of_a_dynamic_model():
    source = record(record(head(), scaled=[1, 2], logits=[1, 2]), logits=[1, 2])
    result = apply_step(set_outputs, source, outputs=["logits"])
    assert shapes_of(result.graph.output) == {"logits": ["batch", 2]}
    assert "logits" not in names_of(result.graph.value_info)
    assert run_as_declared(result, {"x": X})["logits"].shape == (3, 2)


def test_records_that_contradict_the_input_are_corrected_and_not_blamed_on_the_step():
    source = record(head(batch=3, recorded=1), scaled=[1, 2])
    result, report = apply_reporting(set_outputs, source, outputs=["logits"], keep=True)
    assert shapes_of(result.graph.output) == {"y": [3, 1], "logits": [3, 2]}
    assert_same(run_as_declared(result, {"x": X}), values_of(head(), {"x": X}, ["y", "logits"]))
    assert report.warnings == ['the shapes recorded for "scaled", "y" contradict the inputs, and are replaced']


def test_a_former_output_of_an_unknown_operator_can_become_one_again():
    source = parse("g (float[2] x) => (int32[5] y) { a = Relu(x)  y = vendor.Magic(a) }", domains=["vendor"])
    result = apply_step(set_outputs, apply_step(set_outputs, source, outputs=["a"]), outputs=["y"])
    assert result.graph.output == source.graph.output


def test_a_trial_run_finds_the_rank_behind_an_operator_of_onnxruntime():
    source = parse(
        "g (float[batch, 2] x) => (float[batch, 2] y) { a = com.microsoft.Gelu(x)  y = Neg(a) }",
        domains=["com.microsoft"],
    )
    result, report = apply_reporting(set_outputs, source, outputs=["a"])
    assert run_as_declared(result, {"x": X})["a"].shape == (3, 2)
    assert report.warnings == ['shape inference finds no rank for "a"; it is taken from one trial run']


def test_a_tensor_of_no_known_type_is_refused():
    source = parse("g (float[2] x) => (float[2] y) { a = vendor.Magic(x)  y = Neg(a) }", domains=["vendor"])
    with pytest.raises(BuildError, match=r'(?s)cannot tell the type and rank of "a".*value_info'):
        apply_step(set_outputs, source, outputs=["a"])


def test_a_sequence_can_be_an_output():
    source = parse(
        "g (float[2] x) => (float[4] y) { s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(s) }"
    )
    (output,) = apply_step(set_outputs, source, outputs=["s"]).graph.output
    assert output.type == onnx.helper.make_sequence_type_proto(source.graph.input[0].type)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("logit", 'unknown tensor "logit"\n.*did you mean "logits"'),
        ("node:/head/Top", 'unknown node "/head/Top"\n.*did you mean "/head/TopK"'),
        ("/tail/*", r'unknown tensor "/tail/\*"'),
        ("/head/Relu", 'that is a node; write "node:/head/Relu"'),
        ("node:", 'unknown node ""'),
        ("", 'unknown tensor ""'),
    ],
)
def test_a_name_that_is_not_in_the_graph_is_an_error(entry, message):
    with pytest.raises(BuildError, match=message):
        apply_step(set_outputs, head(), outputs=["y", entry])


def test_a_tensor_of_a_subgraph_is_refused():
    source = parse("""g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] a) { a = Neg(x) }, else_branch = e () => (float[2] b) { b = Abs(x) }> }""")
    with pytest.raises(BuildError, match="only inside a subgraph"):
        apply_step(set_outputs, source, outputs=["a"])


def test_a_model_needs_an_output():
    with pytest.raises(BuildError, match="without outputs"):
        apply_step(set_outputs, head(), outputs=[])


@given(wired_graphs(), st.data(), st.booleans(), st.booleans())
def test_any_tensors_keep_their_values_as_outputs(wired, data, keep, prune):
    graph = wired.model.graph
    tensors = ["x", "weight", "bias", *(name for node in graph.node for name in node.output)]
    outputs = data.draw(st.lists(st.sampled_from(tensors), min_size=1, max_size=4))
    result = apply_step(set_outputs, wired.model, outputs=outputs, keep=keep, prune=prune)
    expected = values_of(wired.model, wired.feeds, names_of(graph.output) * keep + outputs)
    assert_same(run_as_declared(result, wired.feeds), expected)
    assert prune or result.graph.node == graph.node
