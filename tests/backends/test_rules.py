"""What the backends' rules have in common: where they look, how they report, and what `allow` accepts."""

import onnx
import pytest
import tomli

from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import BUILT_IN
from pipeline.errors import BuildError
from pipeline.util.toml_text import toml_value
from tests.backends.shipping import broken, review
from tests.models import parse

RULED = ["onnxruntime", "opencv", "openvino", "tensorrt", "ax637", "ax650", "ax620e", "web", "ncnn", "litert"]
MANY_FAULTS = parse(
    """g (float[n, 4] x) => (float[n, 4] y) {
        [first] a = Log(x)  [second] b = Log(a)  [flip] y = Reciprocal(b)
    }""",
    opset=9,
)
BRANCHED = parse(
    """g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <
            then_branch = t () => (float[2] a) {
                a = If(c) <
                    then_branch = tt () => (float[2] d) { [hidden] d = mine.Odd(x) },
                    else_branch = te () => (float[2] e) { e = Relu(x) }
                >
            },
            else_branch = e () => (float[2] b) { b = Relu(x) }
        >
    }""",
    domains=["mine"],
)


@pytest.mark.parametrize("backend", RULED)
def test_rules_look_into_nested_subgraphs(backend):
    [found] = [each for each in review(BRANCHED, backend).broken if each.operator == "Odd"]
    assert (found.rule, found.nodes) == ("operator", ('Odd "hidden"',))


@pytest.mark.parametrize("backend", RULED)
def test_rules_look_into_functions(backend):
    model = parse(
        """g (float[2] x) => (float[2] y) { y = local.Wrap(x) }
        <domain: "local", opset_import: ["mine" : 1]> Wrap (a) => (b) { b = mine.Odd(a) }""",
        domains=["local", "mine"],
    )
    assert ("operator", "Odd", []) in broken(model, backend)


def test_the_onnx_backend_has_no_rules():
    assert broken(BRANCHED, "onnx") == []


def test_all_broken_rules_are_reported_at_once_with_nodes_and_cures():
    text = str(review(MANY_FAULTS, "ax637").error())
    assert "breaks 4 rules" in text
    for words in ("set_opset", "set_input_shapes", 'Log "first", Log "second"', 'Reciprocal "flip"'):
        assert words in text


def test_a_step_is_not_offered_where_it_would_decline():
    [log] = [each for each in review(MANY_FAULTS, "ax637").broken if each.operator == "Log"]
    assert log.steps == []
    assert "fold_log_exp does not apply" in log.cure


@pytest.mark.parametrize(
    ("allow", "left"),
    [
        (["Log"], ["opset", "static-shape", "Reciprocal"]),
        (["operator"], ["opset", "static-shape"]),
        (["opset", "static-shape", "Softmax"], ["Log", "Reciprocal"]),
    ],
)
def test_allow_accepts_what_it_names_and_no_more(allow, left):
    found = review(MANY_FAULTS, "ax637", allow)
    assert [each.allow_name for each in found.broken] == left
    assert len(found.record()["allowed"]) == 4 - len(left)


@pytest.mark.parametrize("backend", RULED)
def test_the_allow_line_of_the_message_accepts_everything(backend):
    line = review(BRANCHED, backend).error().fix.rpartition("set ")[2]
    assert review(BRANCHED, backend, **tomli.loads(line)).error() is None


def test_a_misspelt_entry_of_allow_gets_the_nearest_name():
    with pytest.raises(BuildError, match=r'(?s)unknown operator or rule "static_shape".*did you mean "static-shape"'):
        review(MANY_FAULTS, "ax637", ["static_shape"])


def test_a_cure_is_valid_toml_whatever_the_names():
    step = {"use": "set_input_shapes", "shapes": {'a "b": \\c\n\x7f é😀': [1, 2], "": []}, "flag": True}
    assert tomli.loads(f"step = {toml_value(step)}")["step"] == step


@pytest.mark.parametrize("backend", RULED[1:])
def test_each_table_states_its_source_and_version(backend):
    operators = read_table(BUILT_IN[backend], backend)
    assert operators.source and any(map(str.isdigit, operators.version))
    assert {"Conv", "Relu", "Softmax"} <= operators.operators.keys()
    assert operators.citation in review(BRANCHED, backend).notes


@pytest.mark.parametrize(
    ("backend", "options", "opset", "cured"),
    [
        ("tensorrt", {}, 8, 9),
        ("tensorrt", {}, 25, 24),
        ("tensorrt", {"version": 10}, 21, 20),
        ("onnxruntime", {}, 29, 28),
        ("ax650", {}, 10, 11),
    ],
)
def test_an_opset_out_of_range_points_to_the_nearest(backend, options, opset, cured):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=opset)
    assert broken(model, backend, **options) == [("opset", "", [{"use": "set_opset", "version": cured}])]
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("", cured))
    assert broken(model, backend, **options) == []
