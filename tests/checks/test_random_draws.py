"""Random operators get the same draws in every model, and keep their distributions."""

import numpy as np
import pytest

from pipeline.checks.ends import ChainEnds
from pipeline.steps.rename import rename
from pipeline.steps.set_opset import set_opset
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import HARMLESS, build, check, edit, failure, replaced_by, scale
from tests.models import parse, with_functions

# Each writes "n", with this mean and standard deviation where x is 0.25.
DRAWS = {
    "RandomNormal": ("n = RandomNormal<shape = [100, 200], mean = 3.0, scale = 2.0>()", 3, 2),
    "RandomUniform": ("n = RandomUniform<shape = [100, 200], low = -1.0, high = 5.0>()", 2, 3**0.5),
    "RandomNormalLike": ("n = RandomNormalLike(x)", 0, 1),
    "RandomUniformLike": ("d = RandomUniformLike<dtype = 11>(x)  n = Cast<to = 1>(d)", 0.5, 12**-0.5),
    "Multinomial": ("i = Multinomial<sample_size = 200>(x)  n = Cast<to = 1>(i)", 99.5, 57.7),
    "Bernoulli": ("n = Bernoulli(x)", 0.25, 0.433),
    "Dropout": ('on = Constant<value = bool {1}>()  n, kept = Dropout(x, "", on)', 0.25, 0.25),
    "branch": (
        """c = Constant<value = bool {1}>()  n = If(c) <
            then_branch = t () => (float[?, ?] a) { a = RandomNormalLike(x) },
            else_branch = e () => (float[?, ?] b) { b = RandomUniformLike(x) }>""",
        0,
        1,
    ),
    "function": ("n = local.F(x)", 0, 1),
}
OLD = [(name, opset) for name in list(DRAWS)[:5] for opset in (7, 10)]


def model_of(name, opset=18):
    text = f"g (float[100, 200] x) => (float[100, 200] y) <float w = {{1}}> {{ {DRAWS[name][0]}  y = Mul(n, w) }}"
    if name == "function":
        return with_functions(f"{text}\n<local>\nF (a) => (b) {{ b = RandomNormalLike(a) }}")
    return parse(text, opset)


@pytest.mark.parametrize(("name", "opset"), [*((name, 18) for name in DRAWS), *OLD])
def test_draws_are_equal_and_have_the_operators_distribution(tmp_path, name, opset):
    model = model_of(name, opset)
    feed = {"x": np.full((100, 200), 0.25, np.float32)}
    drawn = ChainEnds.of(*build(tmp_path, model)).run_artifact(feed)["y"]
    mean, deviation = DRAWS[name][1:]
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [mean, deviation], atol=0.05 * deviation)
    assert check(tmp_path, model, (rename, {"names": {"n": "noise"}}))["verdict"] == "identical"
    assert failure(tmp_path, model, HARMLESS, scale("w")).what.startswith("step 2 (planted) changed the results")


@pytest.mark.parametrize("step", [to_fp16, (set_opset, {"version": 18})])
def test_the_draws_outlast_a_new_type_or_opset(tmp_path, step):
    assert check(tmp_path, model_of("RandomNormalLike", 9), step)["verdict"] in ("identical", "close")


@pytest.mark.parametrize("count", [5, 8191, 20_000])
def test_an_opset_without_range_gets_the_same_draws(tmp_path, count):
    drawn = []
    for opset in (7, 18):
        model = parse("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }", opset)
        (folder := tmp_path / str(opset)).mkdir()
        drawn.append(ChainEnds.of(*build(folder, model)).run_artifact({"x": np.zeros(count, np.float32)})["y"])
    np.testing.assert_array_equal(*drawn, strict=True)


def test_a_changed_distribution_is_found(tmp_path):
    def widen(model):
        next(each for each in model.graph.node[0].attribute if each.name == "scale").f = 2.1

    assert '"n"' in failure(tmp_path, model_of("RandomNormal"), edit(widen)).what


def test_two_nodes_draw_differently_in_whatever_order_they_stand(tmp_path):
    text = "g (float[64] x) => (float[64] y) { %s = RandomNormalLike(x)  %s = RandomNormalLike(x)  y = Sub(a, %s) }"
    source = parse(text % tuple("abb"))
    assert check(tmp_path, source, replaced_by(parse(text % tuple("bab"))))["verdict"] == "identical"
    assert "changed the results" in failure(tmp_path, source, replaced_by(parse(text % tuple("aba")))).what
