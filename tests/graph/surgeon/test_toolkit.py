"""The toolkit, through the step runner. NumPy says what is right; onnxruntime and onnx.reference must both agree."""

import pickle

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from pipeline import BuildError, Declined, step, toolkit
from pipeline.graph.surgeon.importing import import_model
from tests.models import names_of, operators, parse, shapes_of, with_functions
from tests.runner import apply_reporting

X = np.random.default_rng(0).standard_normal((2, 4, 6), dtype=np.float32)
BRANCHES = """g (float[2, 4, 6] x, bool c) => (float[2, 4, 6] y, float[2, 4, 6] z) {
    y = Neg(x)
    z = If(c) <then_branch = a () => (float[2, 4, 6] p) { t = Transpose(y) u = Transpose(t) p = Neg(u) },
               else_branch = b () => (float[2, 4, 6] q) { q = Abs(y) }>
}"""


def negation(opset=17, element="float"):
    text = f"g ({element}[n, 4, 6] x) => ({element}[n, 4, 6] y) {{ h = Neg(x) y = Identity(h) }}"
    return parse(text, opset, ir=3 if opset < 9 else 10)


def edited(model, change):
    @step(changes="results")
    def plugin(graph: gs.Graph):
        change(edit := toolkit.Editor(graph))
        return edit.report

    return apply_reporting(plugin, model)


def assert_gives(model, feeds, *expected):
    for runtime in (onnxruntime.InferenceSession(model.SerializeToString()), ReferenceEvaluator(model)):
        for result, wanted in zip(runtime.run(None, feeds), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6, strict=True)


def test_an_operator_of_another_domain_can_be_added_found_and_rewritten():
    def add_vendor_node(edit):
        last = edit.graph.nodes[-1]
        edit.replace_node(last, edit.add("com.microsoft.BiasGelu", last.inputs[0], np.ones(6, np.float32)))

    def as_quick_gelu(edit, node):
        edit.rewrite(node, "com.microsoft.QuickGelu", edit.add("Add", *node.inputs), alpha=2.0)

    def rewrite_vendor_node(edit):
        assert edit.nodes("BiasGelu") == []
        edit.rewrite_each("com.microsoft.BiasGelu", as_quick_gelu)

    model, report = edited(edited(negation(), add_vendor_node)[0], rewrite_vendor_node)
    assert report.changed == ['rewrote BiasGelu "BiasGelu"']
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(result, (1 - X) / (1 + np.exp(-2 * (1 - X))), atol=1e-5)


def test_a_python_number_is_refused_as_the_input_of_another_domains_operator():
    edit = toolkit.Editor(import_model(negation()))
    with pytest.raises(TypeError, match="tensors or NumPy values"):
        edit.add("com.microsoft.BiasGelu", edit.graph.inputs[0], 1)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


NODES = {
    "Clip": ({"min": 0, "max": 0.5}, lambda x: [x.clip(0, 0.5)]),
    "Clip max": ({"max": 0}, lambda x: [np.minimum(x, 0)]),
    "Mul": ({"B": 3}, lambda x: [x * 3]),
    "Pow": ({"Y": 2}, lambda x: [x * x]),
    "Slice": ({"starts": 1, "ends": 3, "axes": -1, "steps": 1}, lambda x: [x[..., 1:3]]),
    "Unsqueeze": ({"axes": [-1]}, lambda x: [x[..., None]]),
    "ReduceSum": ({"axes": -1, "keepdims": 0}, lambda x: [x.sum(-1)]),
    "ReduceMean": ({"axes": [0, 1], "noop_with_empty_axes": 0}, lambda x: [x.mean((0, 1), keepdims=True)]),
    "TopK": ({"k": 2, "largest": 1}, lambda x: [-np.sort(-x)[..., :2], np.argsort(-x)[..., :2]]),
    "Pad": (
        {"pads": [0, 0, 1, 0, 0, 1], "constant_value": 2},
        lambda x: [np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=2)],
    ),
    "Split": ({"split": [1, 3], "axis": 1}, lambda x: np.split(x, [1], 1)),
    "Split evenly": ({"axis": -1}, lambda x: np.split(x, 3, -1)),
    "Softmax": ({}, lambda x: [softmax(x)]),
    "Reshape": ({"shape": [-1, 6]}, lambda x: [x.reshape(-1, 6)]),
    "Gather": ({"indices": 1, "axis": 1}, lambda x: [x[:, 1]]),
    "Resize": ({"scales": [1, 1, 2]}, lambda x: [x.repeat(2, -1)]),
    "Resize to sizes": ({"sizes": [2, 4, 12]}, lambda x: [x.repeat(2, -1)]),
}


@pytest.mark.parametrize("opset", [7, 10, 11, 13, 18, 21])
@pytest.mark.parametrize("case", NODES)
def test_a_node_is_written_for_any_opset(case, opset):
    op, (arguments, formula) = case.split()[0], NODES[case]
    expected = formula(-X)

    def change(edit):
        def convert(y):
            return dict(zip("abc", edit.add_with_outputs(len(expected), op, y, **arguments), strict=False))

        if op == "Resize":
            toolkit.raise_opset(edit, 11, op)
        edit.insert_after(edit.graph.outputs[0], convert)

    model, _ = edited(negation(opset), change)
    assert_gives(model, {"x": X}, *expected)


@pytest.mark.parametrize("opset", [9, 13, 18])
def test_an_argument_is_read_and_passed_on_wherever_the_opset_has_it(opset):
    edit = toolkit.Editor(import_model(negation(opset)))
    wide = edit.add("Unsqueeze", edit.graph.inputs[0], axes=[1])
    axes = edit.argument(toolkit.writer(wide), "axes")
    assert edit.constant(axes).tolist() == [1]
    assert edit.shape(wide) == ["n", 1, 4, 6]
    assert edit.shape(edit.add("Squeeze", wide, axes=axes)) == ["n", 4, 6]
    mean = edit.add("ReduceMean", wide, axes=axes, keepdims=0)
    assert edit.shape(mean) == ["n", 4, 6]
    assert edit.argument(toolkit.writer(edit.add("LeakyRelu", mean)), "alpha") == pytest.approx(0.01)
    assert edit.constant(mean) is None


@pytest.mark.parametrize(
    ("opset", "element", "op", "arguments", "needed"),
    [
        (9, "float", "Round", {}, 11),
        (9, "float", "Slice", {"starts": 0, "ends": 4, "steps": 2}, 10),
        (10, "float", "Resize", {"scales": [1, 1, 2]}, 11),
        (11, "float", "Softmax", {"axis": 1}, 13),
        (9, "float", "TopK", {"k": 1, "largest": 0}, 11),
        (11, "int32", "Clip", {"min": 0}, 12),
        (13, "float", "Pad", {"pads": [1, 1], "axes": [0]}, 18),
    ],
)
def test_an_opset_that_is_too_old_names_the_one_that_is_needed(opset, element, op, arguments, needed):
    edit = toolkit.Editor(import_model(negation(opset, element)))
    with pytest.raises(toolkit.OpsetTooOld, match=f"opset {needed} is needed") as raised:
        edit.add(op, edit.graph.inputs[0], **arguments)
    assert raised.value.needed == needed
    assert len(edit.graph.nodes) == 2


@pytest.mark.parametrize("value", [3, np.int64(3), gs.Constant("", np.array([3]))], ids=["int", "array", "unnamed"])
def test_a_tensor_attribute_keeps_its_value(value):
    def change(edit):
        edit.insert_after(
            edit.graph.outputs[0], lambda y: edit.add("ConstantOfShape", edit.add("Shape", y), value=value)
        )

    assert_gives(edited(negation(), change)[0], {"x": X}, np.full(X.shape, 3))


def test_an_argument_goes_by_its_old_name_too():
    edit = toolkit.Editor(import_model(negation()))
    pad = toolkit.writer(edit.add("Pad", edit.graph.inputs[0], pads=[1] * 6, value=2))
    assert edit.constant(edit.argument(pad, "constant_value")) == 2


def test_mistakes_are_named():
    edit = toolkit.Editor(import_model(negation(element="int32")))
    x = edit.graph.inputs[0]
    with pytest.raises(BuildError, match='did you mean "Clip"'):
        edit.add("Clipp", x)
    with pytest.raises(BuildError, match='did you mean "axes"'):
        edit.add("ReduceSum", x, axis=1)
    with pytest.raises(Declined, match=r"int32 cannot hold 0\.5"):
        edit.add("Mul", x, 0.5)
    with pytest.raises(BuildError, match='already has an input or output "x"'):
        edit.insert_after(edit.graph.outputs[0], lambda y: edit.add("Abs", y), name="x")


@pytest.mark.parametrize("element", ["float16", "double", "int32"])
def test_numbers_take_the_type_of_the_tensor_beside_them(element):
    def change(edit):
        edit.insert_after(
            edit.graph.outputs[0], lambda y: edit.add("Where", edit.add("Less", y, 0), 7, edit.add("Max", y, 1, 2))
        )

    x = (X * 3).astype(element)
    assert_gives(edited(negation(element=element), change)[0], {"x": x}, np.where(x > 0, 7, np.maximum(-x, 2)))


def test_types_and_shapes_are_inferred_in_subgraphs_and_past_them():
    edit = toolkit.Editor(import_model(parse(BRANCHES)))
    _, transpose = edit.nodes("Transpose")[0]
    assert (edit.dtype(transpose.outputs[0]), edit.shape(transpose.outputs[0])) == (np.float32, [6, 4, 2])
    assert edit.shape(edit.add("Concat", *edit.graph.outputs, axis=0)) == [4, 4, 6]


def test_replacing_uses_reaches_subgraphs_and_keeps_the_output_as_declared():
    def change(edit):
        y = edit.graph.outputs[0]
        edit.replace_uses(y, edit.add("Add", edit.add("Relu", y), y))

    source = parse(BRANCHES)
    source.graph.output[0].doc_string = "kept"
    model, report = edited(source, change)
    assert model.graph.output == source.graph.output and not report.renamed
    y = np.maximum(-X, 0) - X
    assert_gives(model, {"x": X, "c": np.array(True)}, y, -y)
    assert_gives(model, {"x": X, "c": np.array(False)}, y, abs(y))


@pytest.mark.parametrize("by", ["input", "array"])
def test_an_output_can_be_replaced_by_what_no_node_writes(by):
    model, _ = edited(
        negation(), lambda e: e.replace_uses(e.graph.outputs[0], e.graph.inputs[0] if by == "input" else X)
    )
    assert operators(model.graph) == ["Identity"] and names_of(model.graph.output) == ["y"]
    assert_gives(model, {"x": X}, X)


def neg_as_mul(edit, node):
    edit.replace_node(node, edit.add("Mul", node.inputs[0], -1))


def test_a_rule_rewrites_nodes_in_subgraphs_and_keeps_the_tensors_names():
    model, report = edited(parse(BRANCHES), lambda edit: edit.rewrite_each("Neg", neg_as_mul))
    assert len(report.changed) == 2 and "Neg" not in onnx.printer.to_text(model)
    assert_gives(model, {"x": X, "c": np.array(True)}, -X, X)
    model, _ = edited(negation(), lambda edit: edit.rewrite_each("Neg", neg_as_mul))
    assert [node.output[0] for node in model.graph.node] == ["h", "y"]


def test_a_rule_rewrites_nodes_in_functions_whose_types_are_open():
    source = with_functions(
        "g (float[2, 4, 6] x) => (float[2, 4, 6] y) { y = local.f(x) } <local> f (a) => (b) { b = Neg(a) }"
    )
    model, report = edited(source, lambda edit: edit.rewrite_each("Neg", neg_as_mul))
    assert not report.declined and "Neg" not in operators(model.functions[0])
    assert_gives(model, {"x": X}, -X)


def test_a_rule_that_declines_leaves_no_trace_and_gives_the_node_as_data():
    def rule(edit, node):
        edit.add("Mul", edit.add("Abs", node.inputs[0]), 2)
        raise Declined("not today: no")

    model, report = edited(source := negation(), lambda edit: edit.rewrite_each("Neg", rule))
    assert model == source
    (line,) = toolkit.Editor(import_model(source)).rewrite_each("Neg", rule).declined
    line = pickle.loads(pickle.dumps(line))
    assert (line.node, line.reason) == (toolkit.label(import_model(source).nodes[0]), "not today: no")
    assert report.declined == [f"{line.node}: {line.reason}"] and type(report.declined[0]) is str


@pytest.mark.parametrize("name", ["", "pixels", "h"])
@pytest.mark.parametrize("opset", [7, 18])
def test_inserting_before_an_input(opset, name):
    def change(edit):
        def convert(raw):
            return edit.add("Div", edit.add("Transpose", edit.add("Cast", raw, to=np.float32), perm=[0, 2, 1]), 255)

        edit.insert_before(edit.graph.inputs[0], convert, name=name, dtype=np.uint8, shape=["n", 6, 4])

    model, _ = edited(negation(opset), change)
    assert shapes_of(model.graph.input[:1]) == {name or "x": ["n", 6, 4]}
    pixels = np.arange(48, dtype=np.uint8).reshape(2, 6, 4)
    assert_gives(model, {name or "x": pixels}, pixels.transpose(0, 2, 1).astype(np.float32) / -255)


def test_inserting_after_an_output_leaves_its_other_readers_alone():
    def change(edit):
        edit.insert_after(edit.graph.outputs[0], lambda y: edit.add("ArgMax", y, axis=-1, keepdims=0))

    model, _ = edited(parse(BRANCHES), change)
    assert shapes_of(model.graph.output) == {"y": [2, 4], "z": [2, 4, 6]}
    assert_gives(model, {"x": X, "c": np.array(True)}, X.argmin(-1), X)


def test_raising_the_opset_converts_the_nodes_that_were_there_and_says_so():
    def change(edit):
        toolkit.raise_opset(edit, 14, "HardSwish")
        toolkit.raise_opset(edit, 11, "Round")
        edit.insert_after(edit.graph.outputs[0], lambda y: edit.add("HardSwish", y))

    source = parse("g (float[2, 4, 6] x) => (float[2, 4] y) { y = ReduceSum<axes = [2], keepdims = 0>(x) }", 7, ir=3)
    source.doc_string = "kept"
    model, report = edited(source, change)
    assert report.changed == ["raised the opset from 7 to 14 for HardSwish"]
    assert (model.opset_import[0].version, model.doc_string, names_of(model.graph.input)) == (14, "kept", ["x"])
    y = X.sum(2)
    assert_gives(model, {"x": X}, y * np.clip(y / 6 + 0.5, 0, 1))
