"""Which nodes `lower` rewrites, and what it is told of the zoo."""

import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.steps.lower import lower
from tests.models import mentioned, operators, parse, with_functions
from tests.oracle import assert_same, run
from tests.runner import apply_reporting, apply_step

X = {"x": np.float32([[-1.5, 0.25, 2]])}
CHIP = """
from pathlib import Path
from pipeline import backend, toolkit

@backend(files=["model.chip"], operators=["Mul", "Sigmoid", "Max"])
def chip(model: Path, folder: Path) -> None:
    (folder / "model.chip").write_bytes(model.read_bytes())

@toolkit.lowering("Relu")
def relu_as_max(edit, node):
    return edit.Max(node.inputs[0], 0)
"""


def rows(body, opset=17):
    return parse(f"g (float[1,3] x) => (float[1,3] y) {{ {body} }}", opset)


def test_only_what_the_backend_lacks_is_rewritten():
    model = rows("n = Neg(x)  y = Softsign(n)")
    assert operators(apply_step(lower, model, backend="tensorrt").graph) == ["Neg", "Softsign"]
    result = apply_step(lower, model, backend="ax650")
    assert {"Neg", "Softsign"}.isdisjoint(operators(result.graph))
    assert_same(run(result, X), run(model, X))


def test_a_rule_that_needs_what_the_backend_lacks_is_taken_back():
    result, report = apply_reporting(lower, rows("[t] y = Acosh(x)"), backend="ax620e")
    assert operators(result.graph) == ["Acosh"]
    assert report.changed == []
    assert report.declined == ['Acosh "t": inverse_hyperbolic needs Log, which the backend does not take']


def test_functions_and_branches_are_reached():
    model = with_functions("""
        g (float[1,3] x, bool c) => (float[1,3] y) { y = If(c) <
            then_branch = t () => (float[1,3] a) { a = local.flip(x) },
            else_branch = e () => (float[1,3] b) { b = Neg(x) }> }
        <local> flip (p) => (q) { r = Neg(p)  q = Relu(r) }""")
    result = apply_step(lower, model, ops=["Neg"])
    assert "Neg" not in mentioned(result)
    for choice in (True, False):
        assert_same(run(result, X | {"c": np.array(choice)}), run(model, X | {"c": np.array(choice)}))


@pytest.mark.parametrize(
    ("parameters", "words"),
    [({}, "does not know what to rewrite"), ({"ops": ["Nag"]}, '"Neg"'), ({"ops": ["Tanh"]}, "no rule for Tanh")],
)
def test_a_request_that_cannot_be_met_is_an_error(parameters, words):
    with pytest.raises(BuildError, match=words):
        apply_step(lower, rows("y = Tanh(x)"), **parameters)


@pytest.mark.parametrize(
    ("call", "ops", "mean", "deviation"),
    [
        ("Bernoulli(x)", ["Bernoulli"], 0.2, 0.4),
        ("RandomUniformLike<low = 1.0, high = 4.0>(x)", ["RandomUniformLike"], 2.5, 0.75**0.5),
        ("RandomNormal<shape = [40000], mean = 3.0, scale = 0.5>()", ["RandomNormal"], 3, 0.5),
    ],
)
def test_a_random_operator_keeps_its_distribution(call, ops, mean, deviation):
    result = apply_step(lower, parse(f"g (float[40000] x) => (float[40000] y) {{ y = {call} }}"), ops=ops)
    drawn = run(result, {"x": np.full(40000, 0.2, np.float32)})["y"]
    assert ops[0] not in operators(result.graph)
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [mean, deviation], atol=0.03)


@pytest.mark.slow
def test_a_plug_in_brings_a_backend_and_a_rule(zoo):
    zoo.save("m.onnx", rows("n = Neg(x)  y = Relu(n)"))
    zoo.write("chip.py", CHIP)
    zoo.manifest("""
        zoo.plugins = ["chip.py"]
        [models.m]
        source = { path = "m.onnx" }
        targets.chip.steps = ["lower"]
    """)
    zoo.doit()
    assert operators(zoo.model("build/m/chip.1-lower.onnx").graph) == ["Mul", "Max"]
    zoo.edit("chip.py", "node.inputs[0], 0", "node.inputs[0], 1")
    assert "step 1 (lower)" in zoo.fails().output
    zoo.edit("chip.py", "edit.Max", "edit.maximum")
    assert 'the rule "relu_as_max" raised AttributeError' in zoo.fails().output


@pytest.mark.slow
def test_the_targets_options_and_allow_are_heeded(zoo):
    text = """g (float[1,3] x) => (float[1,3] y) <float s = {0.1}, int8 z = {0}>
        { n = Neg(x)  q = QuantizeLinear(n, s, z)  y = DequantizeLinear(q, s, z) }"""
    zoo.save("m.onnx", parse(text))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        targets.plain = { backend = "ax650", steps = ["lower"], allow = ["Neg"] }
        [models.m.targets.quantized]
        backend = "ax650"
        steps = ["lower"]
        options.config = { model_type = "QuantONNX", input_processors = [{ tensor_name = "x" }] }
    """)
    zoo.doit()
    assert operators(zoo.model("dist/m/plain/model.onnx").graph)[:2] == ["Neg", "Div"]
    assert operators(zoo.model("dist/m/quantized/model.onnx").graph) == ["Mul", "QuantizeLinear", "DequantizeLinear"]


@pytest.mark.parametrize("element", ["float", "float16"])
def test_a_float_remainder_is_exact_at_any_ratio(element):
    model = parse(f"g ({element}[n] x, {element}[n] d) => ({element}[n] y) {{ y = Mod<fmod = 1>(x, d) }}")
    rng, dtype = np.random.default_rng(0), np.dtype("float32" if element == "float" else element)
    x, d = rng.integers(0, 256, (2, 20_000 * dtype.itemsize), np.uint8).view(dtype)  # any bits: NaN, subnormals
    x, d = np.append(x, dtype.type([6e4, 5, 5, np.inf, 9])), np.append(d, dtype.type([3, np.inf, 0, 2, 3]))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(apply_step(lower, model, ops=["Mod"]), {"x": x, "d": d})["y"], np.fmod(x, d))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[n] x", "p = Gather(x, zero)"),
        ("float[n] x", "p = Reshape(x, one)"),
        ("float[4] x, int64[1] i", "p = Gather(x, i)"),
        ("float[4] x, int64[1] k", "t, i = TopK(x, k)  p = ReduceMax(t)"),
    ],
)
def test_an_if_that_may_guard_its_branch_stays(inputs, body):
    model = parse(f"""g ({inputs}, bool c) => (float[1] y) <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        y = If(c) <then_branch = a () => (float[1] p) {{ {body} }},
                   else_branch = b () => (float[1] q) {{ q = Cast<to = 1>(zero) }}> }}""")
    with pytest.raises(BuildError, match="could fail where its branch is not taken"):
        apply_step(lower, model, ops=["If"])
