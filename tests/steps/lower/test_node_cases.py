"""Each rule alone, on ONNX's own test cases for its operators and on ours where those show nothing."""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from pipeline.graph.surgeon import as_graph
from pipeline.graph.surgeon.lowering import ANY_OPERATOR, LoweringSettings
from pipeline.onnx_io.weights import load_weights, weights_in
from pipeline.steps.lower.driver import Lowering
from pipeline.steps.lower.rules import RULES
from tests.extremes import faults_at_extremes
from tests.models import mentioned
from tests.node_cases import node_cases
from tests.oracle import run
from tests.steps.lower.own_cases import own_cases

RANDOM = ("bernoulli", "random_of_shape", "uniform_from_normal")  # test_lower.py checks their distributions
# onnxruntime itself does not give ONNX's results for these, so a rule must give onnxruntime's.
DISPUTED = (
    "test_sce_small_loss",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
NON_FINITE = ("NaN", "infinity", "-infinity")
UNDEFINED = {
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul"),
        (NON_FINITE, "a range that is not finite gives no integers"),
    ),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceLogSumExp", "RNN"), (("NaN",), "a maximum may skip NaN")),
    **dict.fromkeys(("DFT", "STFT", "DeformConv"), (NON_FINITE, "the order of a sum decides between NaN and infinity")),
    "Det": ((*NON_FINITE, "huge"), "likewise, where products overflow"),
    "GroupNormalization": (("huge",), "the variance overflows in the source too"),
    "GridSample": (("NaN p", "infinity p", "-infinity p", "NaN Grid", "infinity Grid", "-infinity Grid"), "no point"),
    "Compress": (("empty",), "the condition may not be longer than its axis"),
}
"""The kinds of feed for which ONNX does not say what an operator gives, and why."""


def operator(node):
    return f"{node.domain}.{node.op_type}".lstrip(".")


@cache
def onnx_cases():
    """(name, model, feeds, expected) by operator, as ONNX gives each and with all inputs but the first as constants."""
    found = defaultdict(list)
    for case in node_cases():
        inputs, expected = ([as_array(value) for value in values] for values in case.data_sets[0])
        if len(case.model.graph.node) > 1 or not all(isinstance(each, np.ndarray) for each in (*inputs, *expected)):
            continue
        feeds = dict(zip((value.name for value in case.model.graph.input), inputs, strict=True))
        cases = found[operator(case.model.graph.node[0])]
        cases.append((case.name, case.model, feeds, expected))
        if len(feeds) > 1:
            (first, *rest), frozen = feeds.items(), deepcopy(case.model)
            frozen.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in rest)
            del frozen.graph.input[1:]
            frozen.ir_version = max(frozen.ir_version, 4)
            cases.append((f"{case.name} with constants", frozen, dict([first]), expected))
    return found


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def lowered(model, rule, ops, folder):
    """The model after this rule alone, or None if it declines."""
    result = deepcopy(model)
    with weights_in(folder):
        with as_graph(result) as view:
            lowering = Lowering(view.graph, [rule], LoweringSettings(), ops)
            report = lowering.run()
        load_weights(result)
    return result if lowering.rewritten or (rule.name == "deprecated" and not report.declined) else None


def outputs_of(model, feeds):
    """From onnxruntime, or from ONNX's reference where that lacks the opset or a type."""
    with suppress(Exception):  # onnxruntime's errors have no common base
        if not any("FLOAT8" in each for each in mentioned(model.graph)):  # which it gives as bytes
            return list(run(model, feeds).values())
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def fault_in(result, feeds, expected):
    try:
        onnx.checker.check_model(result, full_check=True)
        for actual, wanted in zip(outputs_of(result, feeds), expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if "float" not in wanted.dtype.name:
                np.testing.assert_array_equal(actual, wanted)
                continue
            tolerance, wanted = 1e-3 if wanted.itemsize > 2 else 2e-2, wanted.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual.astype(np.float64), wanted, tolerance, tolerance * scale / 100)
    except Exception as error:
        return " ".join(str(error).split())[:300] or repr(error)
    return ""


def operators_for(rule, model):
    ops = {operator(node) for node in model.graph.node}
    return ops if ANY_OPERATOR in rule.operators else ops.intersection(rule.operators)


def faults_of(rule, cases, folder):
    """The fault, or nothing, in each case that the rule rewrites."""
    faults = {}
    for name, model, feeds, expected in cases:
        ops = operators_for(rule, model)
        if ops and (result := lowered(model, rule, ops, folder)):
            faults[name] = fault_in(result, feeds, expected)
            if faults[name] and name.startswith(DISPUTED):
                faults[name] = fault_in(result, feeds, outputs_of(model, feeds))
    return faults


@pytest.mark.slow
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.name not in RANDOM], ids=lambda rule: rule.name)
def test_a_rule_gives_the_expected_results(rule, tmp_path):
    names = list(onnx_cases()) if ANY_OPERATOR in rule.operators else rule.operators
    cases = [case for name in names for case in onnx_cases()[name]]
    faults = faults_of(rule, [*cases, *own_cases()], tmp_path)
    assert faults, "it rewrote no case"
    if wrong := [f"{fault} in {name}" for name, fault in faults.items() if fault]:
        pytest.fail("\n".join(wrong))


def examples_of(rule):
    """Ours, and a few of ONNX's for each operator."""
    cases = list(own_cases())
    for name in list(onnx_cases()) if ANY_OPERATOR in rule.operators else rule.operators:
        small = [case for case in onnx_cases()[name] if sum(array.size for array in case[2].values()) < 5000]
        cases += small[:: len(small) // (1 if ANY_OPERATOR in rule.operators else 8) + 1]
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule.name not in RANDOM], ids=lambda rule: rule.name)
def test_a_rule_holds_at_extreme_values_or_declines(rule, tmp_path):
    wrong = []
    for name, model, feeds, _ in examples_of(rule):
        if ops := operators_for(rule, model):
            faults = faults_at_extremes(model, feeds, partial(lowered, rule=rule, ops=ops, folder=tmp_path))
            open_kinds = tuple(kind for op in ops & UNDEFINED.keys() for kind in UNDEFINED[op][0])
            faults = {kind: fault for kind, fault in faults.items() if fault and not kind.startswith(open_kinds)}
            wrong += [f"{name[:60]}: {kind}: {fault}" for kind, fault in faults.items()]
    assert not wrong, "\n".join(wrong)
