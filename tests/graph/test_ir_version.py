import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.steps.set_opset import set_opset
from tests.models import dense_model, names_of, parse, with_functions
from tests.oracle import assert_same, run, run_as_declared
from tests.runner import apply_reporting, apply_step


def test_the_ir_version_goes_down_with_the_same_results():
    model, feeds = dense_model(), {"x": np.ones((1, 32), np.float32)}
    result, report = apply_reporting(set_opset, model, version=15, ir_version=8)
    assert (result.ir_version, report.changed[-1]) == (8, "changed the IR version from 10 to 8")
    assert_same(run_as_declared(result, feeds), run(model, feeds))


def test_weights_stay_constants_when_it_goes_up():
    model = parse("g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }", opset=8, ir=3)
    assert names_of(apply_step(set_opset, model, version=8, ir_version=7).graph.input) == ["x"]


@pytest.mark.parametrize(
    ("model", "opset", "ir", "reason"),
    [
        (dense_model(), 21, 9, "opset 21 needs 10"),
        (dense_model(), 8, 3, "an initializer as this model declares it needs 4"),
        (parse("g (int4[2] x) => (int4[2] x) {}"), 17, 9, "the type int4 needs 10"),
        (
            with_functions("g (float[1] x) => (float[1] y) { y = local.f(x) } <local> f (a) => (b) { b = Neg(a) }", 13),
            13,
            7,
            "the field functions needs 8",
        ),
        (dense_model(), 17, 99, "cannot be written"),
    ],
)
def test_a_version_that_the_model_rules_out_is_refused(model, opset, ir, reason):
    with pytest.raises(BuildError) as caught:
        apply_step(set_opset, model, version=opset, ir_version=ir)
    assert reason in " ".join([caught.value.what, *caught.value.details])
