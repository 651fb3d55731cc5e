import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.steps.repair import repair
from tests.models import dense_model, operators, parse, record, shapes_of
from tests.node_cases import node_cases
from tests.oracle import run_as_declared
from tests.runner import apply_reporting, apply_step

X = np.array([[1.0, -2.0]], np.float32)


def repaired(model, feeds):
    """The result's outputs and the one line of the report. A second repair must find nothing."""
    result, report = apply_reporting(repair, model)
    assert apply_reporting(repair, result)[1].changed == []
    [line] = report.changed
    return result, run_as_declared(result, feeds), line


def test_a_sound_model_keeps_its_bytes():
    model = record(dense_model(), h=["batch", 32])
    result, report = apply_reporting(repair, model)
    assert (report.changed, result.SerializeToString()) == ([], model.SerializeToString())


def test_nodes_are_sorted_also_by_what_their_subgraphs_read():
    model = parse("""g (float[1,2] x, bool c) => (float[1,2] y) {
        y = If(c) <then_branch = t () => (float[1,2] a) { a = Relu(n) n = Neg(m) },
                   else_branch = e () => (float[1,2] b) { b = Identity(x) }>
        m = Add(x, x) }""")
    result = apply_step(repair, model)
    assert operators(result.graph) == ["Add", "If"]
    assert run_as_declared(result, {"x": X, "c": np.array(True)})["y"].tolist() == [[0, 4]]


def test_a_cycle_is_named():
    with pytest.raises(BuildError, match="cycle through"):
        apply_step(repair, parse("g (float[2] x) => (float[2] y) { y = Add(x, m) m = Relu(y) }"))


def test_repeated_node_names_avoid_those_that_exist():
    model = parse("g (float[1,2] x) => (float[1,2] y) { [n] a = Neg(x) [n] b = Relu(a) [n_2] y = Neg(b) }")
    result, outputs, _ = repaired(model, {"x": X})
    assert [node.name for node in result.graph.node] == ["n", "n_3", "n_2"]
    assert outputs["y"].tolist() == [[0, -2]]


def test_only_trailing_empty_inputs_go():
    model = parse("""g (float[1,2] x) => (float y) <float top = {0}> {
        c = Clip(x, "", top) y = ReduceSum<keepdims = 0>(c, "") }""")
    result, outputs, _ = repaired(model, {"x": X})
    assert [node.input for node in result.graph.node] == [["x", "", "top"], ["c"]]
    assert outputs["y"] == -2


@pytest.mark.parametrize("output", ["float[1,2] y", "float[N,3] y", "float y", "int32[N,2] y", "float[] y"])
def test_wrong_declarations_are_corrected(output):
    model = record(parse(f"g (float[N,2] x) => ({output}) {{ h = Neg(x) y = Relu(h) }}"), h=[1, 2])
    result, outputs, line = repaired(model, {"x": np.tile(X, (3, 1))})
    assert shapes_of([*result.graph.value_info, *result.graph.output]) == {"h": ["N", 2], "y": ["N", 2]}
    assert outputs["y"].tolist() == [[0, 2]] * 3
    assert '"h", "y"' in line


def test_a_negative_size_becomes_a_free_axis():
    result, _, _ = repaired(parse("g (float[-1,2] x) => (float[-1,2] y) { y = Relu(x) }"), {"x": X})
    assert shapes_of(result.graph.input) == {"x": [None, 2]}


@pytest.mark.parametrize(("shape", "kept"), [("2", False), ("2,1", True)])
def test_spatial_goes_only_where_the_parameters_are_per_channel(shape, kept):
    text = f"""g (float[1,2,1] x) => (float[1,2,1] y) <float[{shape}] p = {{1, 4}}> {{
        y = BatchNormalization<spatial = 0, epsilon = 0.0>(x, p, p, p, p) }}"""
    result = apply_step(repair, parse(text, opset=7))
    assert any(each.name == "spatial" for each in result.graph.node[0].attribute) == kept
    assert run_as_declared(result, {"x": X[..., None]})["y"].ravel().tolist() == [1, -8]


def test_the_header_is_made_valid():
    model = parse("g (float[1,2] x) => (float[1,2] y) <float[1] w = {2}> { y = Mul(x, w) }", opset=8, ir=3)
    model.graph.name = ""
    model.opset_import.append(model.opset_import[0])
    result, report = apply_reporting(repair, model)
    assert (len(report.changed), len(result.opset_import)) == (3, 1)
    assert run_as_declared(result, {"x": X})["y"].tolist() == [[2, -4]]


@pytest.mark.slow
def test_onnx_s_own_cases_need_no_declaration_corrected():
    for case in node_cases():
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        assert all("trailing empty" in line for line in repair(model).changed), case.name
