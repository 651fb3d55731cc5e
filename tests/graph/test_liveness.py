import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from pipeline.graph.fields import keep_only
from pipeline.graph.liveness import live_names, remove_dead
from tests.models import parse
from tests.oracle import run

FEEDS = {"x": np.float32([0.5, -2])}


def written(body):
    return [node.output[0] for node in body.node]


@st.composite
def graphs(draw):
    """A random graph whose branches read outer tensors, and what each of its tensors really reads."""
    reads, lines = {"x": [], "u": [], "v": []}, []
    for index in range(draw(st.integers(1, 12))):
        first, second, unused = (draw(st.sampled_from(list(reads))) for _ in range(3))
        if draw(st.booleans()):
            lines.append(f"t{index} = Add({first}, {second})")
        else:
            lines.append(f"""c{index} = Constant<value = bool {{{draw(st.integers(0, 1))}}}>()
                t{index} = If<
                    then_branch = a () => (float[2] p{index}) {{ d{index} = Abs({unused}) p{index} = Neg({first}) }},
                    else_branch = b () => (float[2] q{index}) {{ q{index} = Abs({second}) }}>(c{index})""")
        reads[f"t{index}"] = [first, second]
    output = draw(st.sampled_from(list(reads)[3:]))
    text = (
        f"g (float[2] x) => (float[2] {output}) <float[2] u = {{1, 2}}, float[2] v = {{3, 4}}> {{ {' '.join(lines)} }}"
    )
    return parse(text), reads, output


def ancestors(name, reads):
    return {name}.union(*(ancestors(parent, reads) for parent in set(reads[name])))


@given(graphs())
def test_exactly_what_the_output_depends_on_stays(drawn):
    model, reads, output = drawn
    expected, needed = run(model, FEEDS), ancestors(output, reads)
    assert live_names(model) & set(reads) == needed
    remove_dead(model)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_equal(run(model, FEEDS), expected)
    left = [tensor.name for tensor in model.graph.initializer] + written(model.graph)
    assert [name for name in left if name in reads] == [name for name in reads if name in needed - {"x"}]
    assert [value.name for value in model.graph.input] == ["x"]


@given(graphs(), st.data())
def test_what_was_dead_before_an_edit_stays_and_stays_valid(drawn, data):
    model, reads, _ = drawn
    live_before = live_names(model)
    model.graph.output[0].name = data.draw(st.sampled_from(list(reads)[3:]))
    expected = run(model, FEEDS)
    remove_dead(model, only=live_before)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_equal(run(model, FEEDS), expected)
    assert set(list(reads)[3:]) - live_before <= set(written(model.graph))


def test_only_what_an_edit_made_dead_goes():
    model = parse("g (float[2] x) => (float[2] y) <float[2] b> { a = Abs(x) old = Neg(a) b = Exp(a) y = Sin(b) }")
    live_before = live_names(model)
    model.graph.node[3].input[0] = "x"
    remove_dead(model, only=live_before)
    assert (written(model.graph), list(model.graph.value_info)) == (["a", "old", "y"], [])


def test_a_node_stays_whole_if_one_output_is_read_and_omitted_names_keep_nothing_alive():
    model = parse("""g (float[2] x) => (float[1] y) { dead, "" = Dropout(x) a, b = Split(x) y = Clip(b, "", "") }""")
    remove_dead(model)
    assert [list(node.output) for node in model.graph.node] == [["a", "b"], ["y"]]


def test_a_loop_s_own_input_does_not_keep_an_outer_namesake():
    model = parse("""g (int64 n, bool c, float[2] x) => (float[2] y) {
        y = Loop<body = b (int64 i, bool go, float[2] s) => (bool go, float[2] t) { t = Neg(s) }>(n, c, x)
        s = Abs(x) }""")
    remove_dead(model)
    assert written(model.graph) == ["y"]


def test_a_dead_weight_takes_its_input_along():
    model = parse(
        "g (float[2] x, float[2] unused, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Abs(x) }", 8, 3
    )
    model.graph.sparse_initializer.add().values.name = "sparse"
    remove_dead(model)
    assert [value.name for value in model.graph.input] == ["x", "unused"]
    assert not model.graph.initializer and not model.graph.sparse_initializer


def test_functions_go_with_their_last_caller():
    functions = {"Outer": "local.Inner(a)", "Inner": "Abs(a)", "Old": "local.Shared(a)", "Shared": "Neg(a)"}
    text = "g (float[2] x) => (float[2] y) { o = local.Outer(x) y = local.Shared(o) }"
    for name, call in functions.items():
        text += f'<domain: "local", opset_import: ["" : 17, "local" : 1]> {name} (a) => (b) {{ b = {call} }}'
    model = parse(text)
    live_before = live_names(model)
    model.graph.node[1].CopyFrom(onnx.helper.make_node("Abs", ["x"], ["y"]))
    remove_dead(model, only=live_before)
    assert [function.name for function in model.functions] == ["Old", "Shared"]
    remove_dead(model)
    assert not model.functions


def test_a_long_unsorted_chain_needs_no_recursion():
    model = parse("g (float[2] t0) => (float[2] t5000) {}")
    model.graph.node.extend(onnx.helper.make_node("Neg", [f"t{n}"], [f"t{n + 1}"]) for n in reversed(range(6000)))
    remove_dead(model)
    assert written(model.graph) == [f"t{n}" for n in range(5000, 0, -1)]


@given(st.lists(st.booleans()))
def test_filtering_keeps_the_order_and_the_items_themselves(verdicts):
    graph = onnx.GraphProto(node=[onnx.NodeProto(name=str(index)) for index in range(len(verdicts))])
    kept = [node for node, verdict in zip(graph.node, verdicts, strict=True) if verdict]
    keep_only(graph.node, lambda node: verdicts[int(node.name)])
    for node in kept:
        node.op_type = "Edited"
    assert list(graph.node) == kept
