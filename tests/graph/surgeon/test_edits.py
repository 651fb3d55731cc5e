"""graphsurgeon's ordinary API, used as the author of a plug-in would."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from onnx import AttributeProto, TensorProto

from pipeline.errors import BuildError
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk
from tests.graph.surgeon.editing import PAIR, W, X, attribute, edited, scale_in_place
from tests.models import dense_model, names_of, operators, parse, with_functions
from tests.oracle import run

BRANCHES = """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> {
    h = Neg(x)
    y = If(c) <then_branch = t () => (float[2] a) { a = Add(h, w) },
               else_branch = e () => (float[2] b) { b = Mul(h, w) }> }"""


def branch_results(model):
    return [run(model, {"x": PAIR, "c": np.array(taken)})["y"].tolist() for taken in (True, False)]


def test_a_renamed_tensor_keeps_its_doc_string_and_its_readers_in_branches():
    def rename(graph):
        for tensor in [*graph.tensors().values(), graph.nodes[1].attrs["then_branch"].tensors()["w"]]:
            tensor.name = tensor.name if tensor.name in "xcy" else tensor.name.upper()

    model = parse(BRANCHES)
    model.graph.initializer[0].doc_string = "gain"
    result = edited(model, rename)
    assert [(tensor.name, tensor.doc_string) for tensor in result.graph.initializer] == [("W", "gain")]
    assert attribute(result.graph.node[1], "else_branch").node[0].input == ["H", "W"]
    assert branch_results(result) == branch_results(model)


def test_layers_are_added_and_the_new_output_gets_its_type():
    @gs.Graph.register()
    def halved(self, tensor):
        return self.layer(op="Mul", inputs=[tensor, 0.5], outputs=["half"])[0]

    def extend(graph):
        graph.outputs = [graph.halved(graph.halved(graph.outputs[0]))]

    result = edited(edited(dense_model(), extend), extend)
    assert len(set(names_of(result.graph.node))) == 6
    assert shape_of(result.graph.output[0]) == ["batch", 32]
    np.testing.assert_allclose(*run(result, {"x": X}).values(), np.maximum(X @ W, 0) / 16, atol=1e-5)


def test_new_nodes_are_sorted_and_namesakes_told_apart():
    def prepend(graph):
        tensor = graph.inputs[0]
        for factor in (2, 3):
            scaled, constant = gs.Variable("h"), gs.Constant("w", np.array(factor, np.float32))
            graph.nodes.append(gs.Node("Mul", "mm", inputs=[tensor, constant], outputs=[scaled]))
            tensor = scaled
        graph.nodes[0].inputs[0] = tensor

    result = edited(dense_model(), prepend)
    assert names_of(result.graph.node) == ["mm_1", "mm_2", "mm", "act"]
    assert (result.graph.node[2].input[1], result.graph.node[2].output) == ("w", ["h"])
    np.testing.assert_allclose(run(result, {"x": X})["y"], np.maximum(6 * X @ W, 0), atol=1e-4)


def test_a_weight_becomes_an_input_and_an_input_a_weight():
    def swap(graph):
        x, w = graph.nodes[0].inputs
        x.to_constant(X)
        graph.inputs = [w.to_variable(np.float32, [32, "width"])]

    result = edited(dense_model(), swap)
    assert (names_of(result.graph.input), names_of(result.graph.initializer)) == (["w"], ["x"])
    np.testing.assert_allclose(run(result, {"w": W})["y"], np.maximum(X @ W, 0), atol=1e-5)


def test_a_new_weight_is_listed_as_an_input_in_ir_3_even_from_a_branch():
    def replace(graph):
        graph.nodes[1].attrs["then_branch"].outputs = [gs.Constant("fixed", np.float32([7, 8]))]

    result = edited(parse(BRANCHES.replace("bool c", "bool c, float[2] w"), opset=8, ir=3), replace)
    assert names_of(result.graph.input) == ["x", "c", "w", "fixed"]
    assert branch_results(result) == [[7, 8], [-1, 4]]


def test_a_weight_that_branches_share_is_edited_once():
    result = edited(parse(BRANCHES), lambda graph: scale_in_place(graph.nodes[1].attrs["then_branch"].tensors()["w"]))
    assert len(list(walk.tensors(result))) == 1
    assert branch_results(result) == [[1, 6], [-2, 8]]


def test_a_branch_may_return_an_outer_tensor():
    def shortcut(graph):
        graph.nodes[1].attrs["then_branch"].outputs = [graph.nodes[0].outputs[0]]

    assert branch_results(edited(parse(BRANCHES), shortcut)) == [[-1, 2], [-1, 4]]


def test_a_branch_is_replaced_by_an_edited_copy_of_the_other():
    def replace(graph):
        copied = graph.nodes[1].attrs["else_branch"] = graph.nodes[1].attrs["then_branch"].copy()
        copied.nodes[0].op = "Sub"
        graph.nodes.reverse()
        graph.cleanup()

    result = edited(parse(BRANCHES), replace)
    assert len(list(walk.tensors(result))) == 1
    assert branch_results(result) == [[0, 4], [-2, 0]]


def test_functions_are_edited_and_added():
    def edit(graph):
        old = graph.functions[0]
        old.outputs = old.layer(op="Add", inputs=[old.outputs[0], 10.0], outputs=["sum"])
        new = gs.Function("square", inputs=[gs.Variable("i")])
        new.outputs = new.layer(op="Mul", inputs=new.inputs * 2, outputs=["o"])
        graph.functions.append(new)
        graph.outputs = graph.square(inputs=graph.outputs)

    model = with_functions("g (float[2] x) => (float[2] y) { y = local.f(x) } <local> f (i) => (o) { o = Neg(i) }")
    assert [result.tolist() for result in run(edited(model, edit), {"x": PAIR}).values()] == [[81, 144]]


def test_attributes_take_the_type_that_the_operator_asks_for():
    def edit(graph):
        graph.nodes[0].attrs["alpha"] = 2
        graph.nodes[1].attrs["perm"].reverse()
        graph.nodes[2].attrs["to"] = np.float32

    text = """g (float[2, 2] x) => (float[2, 2] y) {
        a = LeakyRelu(x)  b = Transpose<perm = [0, 1]>(a)  y = Cast<to = 1>(b) }"""
    result = edited(parse(text), edit)
    assert result.graph.node[0].attribute[0].type == AttributeProto.FLOAT
    assert run(result, {"x": np.float32([[1, -2], [3, 4]])})["y"].tolist() == [[1, 3], [-4, 4]]


@pytest.mark.parametrize("exports", [False, True])
def test_new_domains_are_imported_in_the_order_of_their_names(exports):
    domains = [f"vendor.{letter}" for letter in "qwertyuiop"]

    def append(graph):
        for domain in domains:
            result = gs.Variable(domain, np.float32, ["batch", 32])
            graph.outputs = graph.layer(op="Op", domain=domain, inputs=graph.outputs, outputs=[result])
        if exports:
            gs.export_onnx(graph)

    assert [entry.domain for entry in edited(dense_model(), append).opset_import] == ["", *sorted(domains)]


def test_the_opset_is_set_in_the_model_and_its_functions():
    model = with_functions("g (float[2] x) => (float[2] y) { y = local.f(x) } <local> f (i) => (o) { o = Neg(i) }")
    result = edited(model, lambda graph: setattr(graph, "opset", 20))
    assert (walk.opset(result), walk.opset(result.functions[0])) == (20, 20)


def test_graphsurgeons_own_export_holds_the_lazy_weights():
    exported = []
    result = edited(dense_model(), lambda graph: exported.append(gs.export_onnx(graph)))
    np.testing.assert_array_equal(run(exported[0], {"x": X})["y"], run(dense_model(), {"x": X})["y"])
    assert result == dense_model()


def test_a_copy_is_independent():
    def edit_a_copy(graph):
        copied = graph.copy()
        copied.tensors()["w"].values = copied.tensors()["w"].values.astype(np.float16)
        copied.inputs[0].shape[0], copied.nodes[1].op = 1, "Neg"
        assert gs.export_onnx(copied).graph.initializer[0].data_type == TensorProto.FLOAT16

    assert edited(dense_model(), edit_a_copy) == dense_model()


def test_a_deep_chain_in_reverse_is_sorted():
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(5000))
    model = parse(f"g (float[2] t0) => (float[2] t5000) {{ {chain} }}")

    def shuffle(graph):
        graph.nodes.reverse()
        assert graph.toposort().nodes[0].inputs[0].name == "t0"

    assert edited(model, shuffle) == model


def test_cleanup_removes_what_was_unused_before_too_but_no_input():
    text = """g (float[2] x, float idle, float fed) => (float[2] y) <float spare = {1}, float fed = {2}> {
        dead = Neg(x)  y = Relu(x) }"""
    result = edited(parse(text), lambda graph: graph.cleanup()).graph
    assert (operators(result), names_of(result.input), names_of(result.initializer)) == (
        ["Relu"],
        ["x", "idle", "fed"],
        ["fed"],
    )
    result = edited(parse(text), lambda graph: graph.cleanup(remove_unused_graph_inputs=True)).graph
    assert (names_of(result.input), names_of(result.initializer)) == (["x"], [])


def test_cleanup_cuts_at_a_new_input():
    def cut(graph):
        graph.inputs = [graph.tensors()["h"].to_variable(np.float32, ["batch", 32])]
        graph.cleanup()

    result = edited(dense_model(), cut).graph
    assert (operators(result), names_of(result.input), names_of(result.initializer)) == (["Relu"], ["h"], [])


def test_cleanup_keeps_what_goes_by_position():
    model = parse("""g (float[2] x) => (int64[1] i, float[2] y) <int64[1] k = {1}, int64 n = {2}> {
        top, i = TopK(x, k)  kept, mask = Dropout(x)
        y = Loop(n, "", kept) <body = b (int64 turn, bool go, float[2] v) => (bool on, float[2] u) {
            on = Identity(go)  dead = Abs(v)  u = Add(v, v) }> }""")
    result = edited(model, lambda graph: graph.cleanup(True, remove_unused_graph_inputs=True))
    assert [node.output for node in result.graph.node] == [["top", "i"], ["kept"], ["y"]]
    assert operators(attribute(result.graph.node[2], "body")) == ["Identity", "Add"]
    assert run(result, {"x": PAIR})["y"].tolist() == [4, -8]


def opaque_output(graph):
    graph.outputs = graph.layer(op="Op", domain="vendor", inputs=graph.outputs, outputs=["z"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph: graph.nodes[0].inputs.__setitem__(0, graph.outputs[0]), 'a cycle through MatMul "mm"'),
        (lambda graph: graph.nodes[1].attrs.update(alpha=None), 'attribute "alpha" cannot hold.*\n.*Relu "act"'),
        (lambda graph: graph.nodes[1].attrs.update(alpha=[1, "a"]), 'attribute "alpha" mixes'),
        (lambda graph: setattr(graph.inputs[0], "shape", [1.5]), 'the shape of tensor "x" holds 1.5'),
        (lambda graph: setattr(graph.inputs[0], "dtype", "wide"), "ONNX has no element type wide"),
        (lambda graph: graph.nodes.pop(0), "fails ONNX's full check"),
        (opaque_output, 'output "z_0" are not given and cannot be inferred'),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(BuildError, match=message):
        edited(dense_model(), mistake)
