"""What a runtime reads beside the nodes must stay as it was: the interface, the versions and the recorded shapes."""

import numpy as np
import onnx
import pytest

from pipeline import Effects, Report
from pipeline.graph.declared import set_shape
from tests.checks.chains import check, edit, failure, replaced_by
from tests.models import parse, with_functions, with_weights

FLOAT = onnx.TensorProto.FLOAT
BODY = "{ d = Sub(a, b)  y = Softmax(d)  z = Neg(d) }"
PAIR = parse(f"g (float[n, 4] a, float[n, 4] b, float[1] spare) => (float[n, 4] y, float[n, 4] z) {BODY}")


def with_interface(inputs, outputs, body=BODY):
    inputs, outputs = (
        ", ".join(f"float[{'1' if name == 'spare' else 'n, 4'}] {name}" for name in side.split())
        for side in (inputs, outputs)
    )
    return parse(f"g ({inputs}) => ({outputs}) {body}")


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (with_interface("b a spare", "y z"), "swapped inputs"),
        (with_interface("a b", "y z"), 'dropped the input "spare"'),
        (with_interface("d", "y z", "{ y = Softmax(d)  z = Neg(d) }"), 'made the inner tensor "d" an input'),
        (with_interface("a b spare", "d z"), 'gives the inner tensor "d" instead'),
        (with_interface("a b spare", "d y z"), "swapped outputs"),
        (with_interface("a b spare", "z y d"), "swapped outputs"),
    ],
)
def test_another_interface_must_be_declared(tmp_path, edited, message):
    error = failure(tmp_path, PAIR, replaced_by(edited), proof=True)
    assert message in error.what and "cuts = true" in error.fix
    declared = replaced_by(edited, report=Report(effects=Effects(selects_outputs=True)))
    assert check(tmp_path, PAIR, declared, proof=True)["verdict"] == "identical"


def test_a_new_output_may_follow_the_old_ones(tmp_path):
    assert check(tmp_path, PAIR, replaced_by(with_interface("a b spare", "y z d")), proof=True)["method"] == "proof"


@pytest.mark.slow
def test_a_script_declares_that_it_cuts(zoo):
    zoo.save("m.onnx", PAIR)
    zoo.save("cut.onnx", with_interface("a b spare", "d"))
    zoo.write("cut.py", "import shutil, sys\nshutil.copy(sys.argv[1], sys.argv[2])")
    zoo.manifest("""
        [models.m]
        source.path = "m.onnx"
        targets.onnx.steps = [{ use = "command", run = ["python", "cut.py", "cut.onnx", "{output}"], cuts = true }]
    """)
    zoo.doit()
    zoo.edit("models.toml", ", cuts = true", "")
    assert "dropped the output" in zoo.fails().tasks["check:m:onnx"]["reason"]


def test_a_second_import_of_an_opset_fails_though_onnxruntime_agrees(tmp_path):
    importing = edit(lambda model: model.opset_import.add(domain="ai.onnx", version=18))
    assert "at the versions 17 and 18" in failure(tmp_path, PAIR, importing, proof=True).what


def test_the_models_opset_counts_for_the_nodes_in_its_functions(tmp_path):
    model = with_functions("g (float[4] x) => (float[4] y) { y = local.f(x) }\n<local>\nf (a) => (b) { b = Relu(a) }")
    raising = edit(lambda model: setattr(model.opset_import[0], "version", 19))
    assert check(tmp_path, model, raising, proof=True)["method"] == "run"


def repeat_a_name(model):
    model.graph.node[0].name = model.graph.node[1].name = "twice"


def add_an_unused_custom_node(model):
    model.opset_import.add(domain="acme", version=1)
    model.graph.node.append(onnx.helper.make_node("Log", ["d"], ["unused"], domain="acme"))


@pytest.mark.parametrize(
    "spoil",
    [repeat_a_name, add_an_unused_custom_node, lambda model: model.opset_import.add(domain="ai.onnx.ml", version=99)],
)
def test_a_file_that_does_not_load_fails(tmp_path, spoil):
    assert "cannot load" in failure(tmp_path, PAIR, edit(spoil, cleanup=False), proof=True).what


def recording(name, *shape):
    return edit(lambda model: model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, FLOAT, shape)))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recorded_shape_must_be_true_at_each_size(tmp_path, batch):
    assert f'"d" is recorded as [{batch}, 4]' in failure(tmp_path, PAIR, recording("d", batch, 4), proof=True).what
    assert check(tmp_path, PAIR, recording("d", "n", 4), proof=True)["verdict"] == "identical"


def test_a_recorded_axis_must_have_the_size_of_its_name(tmp_path):
    model = parse("g (float[n, t] x) => (float[t, n] y) { h = Transpose(x)  y = Relu(h) }")
    assert "false shape" in failure(tmp_path, model, recording("h", "n", "t"), proof=True).what


def test_a_shape_that_the_source_records_falsely_is_not_blamed_on_a_step(tmp_path):
    stale = parse("g (float[n, 4] x) => (float[n, 4] y) <float[1, 4] h> { h = Relu(x)  y = Neg(h) }")
    assert check(tmp_path, stale, edit(lambda model: None), proof=True)["verdict"] == "identical"


def test_shapes_that_a_freed_axis_left_in_a_branch_are_found(tmp_path):
    model = parse("""g (float[1, 4] x, bool on) => (float[1, 4] y) { y = If(on) <
        then_branch = t () => (float[1, 4] p) { p = Relu(x) },
        else_branch = e () => (float[1, 4] q) { q = Neg(x) }> }""")

    def free(model):
        for value in (model.graph.input[0], model.graph.output[0]):
            set_shape(value.type, ["batch", 4])

    failure(tmp_path, model, edit(free), proof=True)


def with_defaults(inputs, body):
    stated = "".join(f", float[4] {name}" for name in inputs)
    model = parse(f"g (float[4] x{stated}) => (float[4] y) {{ {body} }}")
    return with_weights(model, h=np.zeros(4, np.float32), c=np.zeros(4, np.float32), k=np.zeros(4, np.float32))


@pytest.mark.parametrize(("inputs", "reads"), [("hc", "hh"), ("h", "hh"), ("hc", "ch"), ("hc", "hk")])
def test_inputs_with_equal_defaults_are_not_the_same(tmp_path, inputs, reads):
    body = "a = Add(x, {})  b = Tanh(a)  y = Add(b, {})"
    model = with_defaults("hc", body.format("h", "c"))
    error = failure(tmp_path, model, replaced_by(with_defaults(inputs, body.format(*reads))), proof=True)
    assert "inputs with a default" in error.what
    for honest in (
        with_defaults("", body.format("h", "h")),
        with_defaults("hc", body.format("h", "c").replace("x, h", "h, x")),
    ):
        assert check(tmp_path, model, replaced_by(honest), proof=True)["verdict"] == "identical"
