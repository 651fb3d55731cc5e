"""`ran` needs outputs that hold numbers and agree. A decision upstream excuses only a near-tie."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.backends import loading
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.steps.quantize_weights import quantize_weights
from pipeline.steps.to_fp16 import to_fp16
from tests.backends.shipping import loaded, target_model
from tests.checks.chains import PASSED_GATE, build, change_weight
from tests.models import parse, with_noise
from tests.oracle import run

GATE = parse("""g (float[64] x) => (float[64] y) <float gain = {1}, float limit = {0.5}, float after = {2}> {
    h = Mul(x, gain)  over = Greater(h, limit)  f = Cast<to = 1>(over)  y = Mul(f, after) }""")
AT_THE_LIMIT = {"values": {"x": [0.5, *np.linspace(-1, 1, 63).tolist()]}}


def trial_for(folder, model, *steps, **verify):
    return check_equivalence(*build(folder, model, *steps, **verify)).trial


def judged(trial, *, can_rerun=True, precision=False, **factors):
    """The result for a runtime that scales these weights."""

    def runtime(model):
        for name, factor in factors.items():
            change_weight(model, name, lambda values, factor=factor: values * factor)
        return [run(model, feed) for feed in trial.feeds]

    trial = replace(trial, rerun=runtime if can_rerun else None)
    return loading.judged(trial, "it", runtime(trial.artifact.with_fixed_draws()), unrun="built", precision=precision)


def test_a_near_tie_is_shown_and_then_the_outputs_agree(tmp_path):
    result = judged(trial_for(tmp_path, GATE, **AT_THE_LIMIT), gain=1 + 1e-6)
    assert result.verdict == "ran" and "near-ties alone" in result.notes[0]


@pytest.mark.parametrize("precision", [False, True])
@pytest.mark.parametrize(("wrong", "tensor"), [({"gain": 1.3}, "h"), ({"after": 1.3}, "y"), ({"limit": 0.5}, "over")])
def test_a_threshold_excuses_no_wrong_operator_around_it(tmp_path, wrong, tensor, precision):
    with pytest.raises(BuildError, match=f'no near-tie explains that: "{tensor}"'):
        judged(trial_for(tmp_path, GATE, **AT_THE_LIMIT), precision=precision, **wrong)


def test_without_evidence_a_difference_is_never_ran(tmp_path):
    trial = trial_for(tmp_path, GATE, **AT_THE_LIMIT)
    with pytest.raises(BuildError, match="computes other results"):
        judged(trial, can_rerun=False, gain=1 + 1e-6)
    result = judged(trial, can_rerun=False, precision=True, gain=1 + 1e-6)
    assert (result.verdict, result.record()["not_compared"]) == ("built", ["y"])
    assert "max_abs_error" not in result.record()


def test_a_runtime_is_tried_on_the_branch_that_no_sample_takes(tmp_path):
    model = parse("""g (float[8] x) => (float[8] y) <float limit = {1000}, float gain = {2}> {
        m = ReduceMax<keepdims = 0>(x)  c = Greater(m, limit)
        y = If(c) <then_branch = t () => (float[8] p) { p = Mul(x, gain) },
                   else_branch = e () => (float[8] q) { q = Sin(x) }> }""")
    trial = trial_for(tmp_path, model)
    assert judged(trial).verdict == "ran"
    with pytest.raises(BuildError, match="computes other results"):
        judged(trial, gain=1.5)


def test_an_exact_tie_may_fall_either_way(tmp_path):
    text = "g (float[4] x) => (int64[1] y) { h = Abs(x)  y = ArgMax<select_last_index = 0>(h) }"
    trial = trial_for(tmp_path, parse(text), values={"x": [1, 3, -3, 2]})

    def last_wins(model):
        model.graph.node[1].attribute[0].i = 1
        return [run(model, feed) for feed in trial.feeds]

    outputs = last_wins(trial.artifact.with_fixed_draws())
    assert outputs[0]["y"] != trial.own[0]["y"]
    assert replace(trial, rerun=last_wins).compare(outputs, "it").agrees


def test_empty_outputs_are_not_ran(tmp_path):
    model = parse(
        "g (float[4] x) => (float[n] y) <float high = {100}> { big = Greater(x, high)  y = Compress(x, big) }"
    )
    result = loaded(target_model(tmp_path, model, "onnxruntime"), trial_for(tmp_path, model, ranges={"x": [0, 1]}))
    assert result["verdict"] == "built" and "proves nothing" in result["warnings"][0]


def test_a_random_model_whose_copy_cannot_be_run_is_not_ran(tmp_path):
    trial = trial_for(tmp_path, parse("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }"))
    assert judged(trial, can_rerun=False).verdict == "built"


def test_a_runtime_that_keeps_fp32_between_fp16_nodes_is_not_blamed(tmp_path):
    model = parse("g (float16[40] x) => (float16[40] y) { s = Mul(x, x)  y = Div(s, x) }")
    trial = trial_for(tmp_path, model, ranges={"x": [100, 600]})
    assert np.isinf(trial.own[0]["y"]).any()
    assert loaded(target_model(tmp_path, model, "onnxruntime"), trial)["verdict"] == "ran"
    assert judged(trial_for(tmp_path, GATE, to_fp16)).verdict == "ran"


def test_an_untouched_int4_model_runs_in_a_default_session(tmp_path):
    dense = with_noise(parse("g (float[n, 256] x) => (float[n, 64] y) { y = MatMul(x, w) }", 21), w=(256, 64))
    model = build(tmp_path, dense, quantize_weights)[1]
    result = loaded(target_model(tmp_path, model, "onnxruntime"), trial_for(tmp_path, model))
    assert result["verdict"] == "ran"


def test_a_gate_can_accept_what_a_runtime_makes_of_a_narrow_language_model_and_of_no_other(tmp_path):
    def checked(tokens, has_gate):
        text = f"g (float[1, 4, 32] x) => (float[1, 4, {tokens}] logits) {{ logits = MatMul(x, w) }}"
        chain = build(tmp_path, with_noise(parse(text, 21), w=(32, tokens)), (quantize_weights, {"bits": 8}))
        return check_equivalence(*chain, has_accuracy_gate=has_gate)

    def in_runtime(found, change=lambda logits: logits + logits.max() / 4):
        outputs = [{"logits": change(own["logits"])} for own in found.trial.own]
        return found.including(found.trial.compare(outputs, "it").objections)

    gated = checked(1000, has_gate=True)
    assert in_runtime(gated).verdict(PASSED_GATE).name == "close"
    with pytest.raises(BuildError, match='"logits" differs'):
        in_runtime(gated).verdict(SimpleNamespace(settles=False))
    for found in (checked(1000, has_gate=False), checked(100, has_gate=True)):
        with pytest.raises(BuildError, match="computes other results"):
            in_runtime(found)
    with pytest.raises(BuildError, match="computes other results"):
        in_runtime(gated, lambda logits: logits[:, 1:])
