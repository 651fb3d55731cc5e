"""FP16 and BF16 are really rounded in the check. `onnx.reference` is the oracle."""

import numpy as np
import onnx
import pytest
import tomli
from onnx.reference import ReferenceEvaluator

from pipeline.checks.ends import ChainEnds
from pipeline.graph.elements import dtype_of
from pipeline.steps.to_fp16 import to_fp16
from pipeline.steps.to_fp32 import to_fp32
from tests.checks.chains import HARMLESS, build, check, failure, replaced_by
from tests.models import parse, with_functions, with_noise

OVERFLOWING = "s = Mul(x, x)  {} = Div(s, x)"
BODIES = {
    "plain": OVERFLOWING.format("y"),
    "branch": f"""c = Constant<value = bool {{1}}>()  y = If(c) <
        then_branch = t () => (T[40] a) {{ {OVERFLOWING.format("a")} }},
        else_branch = e () => (T[40] b) {{ b = Identity(x) }}>""",
    "loop": f"""n = Constant<value = int64 {{2}}>()  c = Constant<value = bool {{1}}>()
        y = Loop(n, c, x) <body = l (int64 i, bool go, T[40] v) => (bool on, T[40] w) {{
            on = Identity(go)  {OVERFLOWING.format("r")}  w = Add(r, v) }}>""",
    "function": "y = local.F(x)",
    "sequence": """q = SequenceConstruct(x, x)  i = Constant<value = int64 {0}>()  a = SequenceAt(q, i)
        s = Mul(a, a)  y = Div(s, x)""",
}


def model_of(body, element="float"):
    function = f"<local>\nF (x) => (y) {{ {OVERFLOWING.format('y')} }}" * (body == "function")
    return with_functions(f"g (T[40] x) => (T[40] y) {{ {BODIES[body]} }}\n{function}".replace("T[", f"{element}["))


@pytest.mark.parametrize(
    ("body", "element"),
    [(body, each) for body in BODIES for each in ("float16", "bfloat16") if (body, each) != ("sequence", "bfloat16")],
)
def test_the_check_computes_what_the_reference_evaluator_does(tmp_path, body, element):
    model = model_of(body, element)
    feed = {"x": np.geomspace(1e-5, 600, 40).astype(dtype_of(model.graph.input[0]))}
    with np.errstate(all="ignore"):
        [expected] = ReferenceEvaluator(model).run(None, feed)
    actual = ChainEnds.of(*build(tmp_path, model, HARMLESS)).run_artifact(feed)["y"]
    assert actual.dtype == expected.dtype
    assert actual.astype(np.float32).tolist() == expected.astype(np.float32).tolist() != feed["x"].tolist()


@pytest.mark.parametrize("opset", [7, 10, 21])
def test_stored_weights_and_old_opsets_are_computed_too(tmp_path, opset):
    model = with_noise(
        parse("g (float[8, 64] x) => (float[8, 64] y) { h = MatMul(x, w)  y = Tanh(h) }", opset), w=(64, 64)
    )
    chain, artifact = build(tmp_path, model, to_fp16)
    feed = {"x": np.random.default_rng(0).standard_normal((8, 64), np.float32)}
    [expected] = ReferenceEvaluator(str(artifact)).run(None, feed)
    np.testing.assert_allclose(ChainEnds.of(chain, artifact).run_artifact(feed)["y"], expected, atol=1e-3)


@pytest.mark.parametrize("body", BODIES)
def test_an_overflow_fails_with_the_keep_nodes_that_cures_it(tmp_path, body):
    model, large = model_of(body), {"ranges": {"x": [300, 600]}}
    if body == "sequence":
        model.graph.node[-2].input[1] = "x"
    error = failure(tmp_path, model, to_fp16, **large)
    assert "is inf instead of" in error.what
    cure = tomli.loads(error.fix.partition("add ")[2])
    record = check(tmp_path, model, (to_fp16, {"keep_nodes": tuple(cure["keep_nodes"]), "optional": True}), **large)
    assert record["verdict"] in ("identical", "close")


def test_an_overflow_that_ends_in_zeros_is_traced_to_its_node(tmp_path):
    model = parse("g (float[40] x) => (float[40] y) { [up] e = Exp(x)  [down] r = Reciprocal(e)  y = Mul(r, x) }")
    error = failure(tmp_path, model, to_fp16, ranges={"x": [11.2, 11.5]})
    assert (error.details[0], error.fix.partition("add ")[2]) == ('Exp "up" writes it', 'keep_nodes = ["up", "down"]')


def test_a_script_that_narrows_to_bf16_gets_that_tolerance(tmp_path):
    text = "g (float[99] x) => (float[99] y) { a = Cast<to = %d>(x)  b = %s(a, a)  y = Cast<to = 1>(b) }"
    source, narrow = parse(text % (1, "Mul")), onnx.TensorProto.BFLOAT16
    assert check(tmp_path, source, replaced_by(parse(text % (narrow, "Mul")), "precision"))["verdict"] == "close"
    assert "BF16" in failure(tmp_path, source, replaced_by(parse(text % (narrow, "Add")), "precision")).what


def test_widening_a_model_that_overflows_is_no_fault(tmp_path):
    record = check(tmp_path, model_of("plain", "float16"), to_fp32, ranges={"x": [100, 600]})
    assert record["verdict"] == "close" and "without FP16 roundings" in record["notes"][0]


@pytest.mark.parametrize(
    "norm",
    [
        "p = Mul(x, x)  m = ReduceMean<axes = [-1]>(p)  r = Sqrt(m)  y = Div(x, r)",
        "p = Pow(x, two)  m = ReduceMean<axes = [-1]>(p)  a = Add(m, two)  r = Pow(a, minus)  y = Mul(x, r)",
        "m = ReduceSumSquare<axes = [-1]>(x)  a = Max(m, two)  r = Sqrt(a)  y = Div(x, r)",
        """p = Mul(x, x)  m = ReduceMean<axes = [-1]>(p)  u = ReduceMean<axes = [-1]>(x)  q = Mul(u, u)  v = Sub(m, q)
           r = Sqrt(v)  y = Div(x, r)""",
    ],
)
def test_to_fp16_keeps_the_squares_of_a_norm_in_fp32(tmp_path, norm):
    model = parse(f"g (float[4, 64] x) => (float[4, 64] y) <float two = {{2}}, float minus = {{-0.5}}> {{ {norm} }}")
    assert check(tmp_path, model, to_fp16, ranges={"x": [300, 900]})["verdict"] == "close"
