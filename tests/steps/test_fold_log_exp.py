import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.fold_log_exp import fold_log_exp
from tests.models import mentioned, parse
from tests.oracle import run
from tests.runner import apply_reporting, apply_step

X = np.array([-30, -9, -4, -2.5, -0.3, 0, 0.25, 1, 2.5, 4, 9, 30])
TYPES = {"float16": (np.float16, 8e-3), "float": (np.float32, 1e-5), "double": (np.float64, 1e-6)}
_FUNCTION = '<domain: "local", opset_import: ["" : {opset}]>\nHead (x) => (y) {{ {body} }}'


def head(lo, hi, floor, ceiling, element="float", form="initializer", place="main", outputs=()):
    """Log(Clip(Exp(Clip(x)))). A bound of None is omitted."""
    opset, typed = (10 if form == "attribute" else 17), f"{element}[{len(X)}]"
    bounds = {"lo": lo, "hi": hi, "floor": floor, "ceiling": ceiling}
    stated = {name: value for name, value in bounds.items() if value is not None}

    def clip(x, *names):
        if form == "attribute":
            pairs = [f"{key} = {stated[n]:f}" for key, n in zip(("min", "max"), names, strict=True) if n in stated]
            return f"Clip<{', '.join(pairs)}>({x})" if pairs else f"Clip({x})"
        return f"Clip({x}, " + ", ".join(name if name in stated else '""' for name in names) + ")"

    constants = "".join(
        f"{name}_wide = Constant<value = double {{{value}}}>()  {name} = CastLike({name}_wide, x)  "
        if form == "cast"
        else f"{name} = Constant<value = {element} {{{_literal(value, element)}}}>()  "
        for name, value in stated.items()
        if form in ("node", "cast")
    )
    body = f"{constants}a = {clip('x', 'lo', 'hi')}  b = Exp(a)  c = {clip('b', 'floor', 'ceiling')}  [log] y = Log(c)"
    main = {
        "main": body,
        "function": "y = local.Head(x)",
        "branch": f"""y = If(flag) <then_branch = t () => ({typed} inner) {{ {body.replace("] y", "] inner")} }},
            else_branch = e () => ({typed} other) {{ other = Neg(x) }}>""",
    }[place]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n'
        f"g ({typed} x, bool flag) => ({', '.join(f'{typed} {name}' for name in ('y', *outputs))}) {{ {main} }}\n"
        + (_FUNCTION.format(opset=opset, body=body) if place == "function" else "")
    )
    for name, value in stated.items() if form == "initializer" else ():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, TYPES[element][0]), name))
    onnx.checker.check_model(model, full_check=True)
    return model


def _literal(value, element):
    """ONNX text spells a FLOAT16 by its bits."""
    return np.float16(value).view(np.uint16) if element == "float16" else value


def exact(lo, hi, floor, ceiling):
    def clip(values, low, high):
        return np.minimum(np.maximum(values, -np.inf if low is None else low), np.inf if high is None else high)

    return np.log(clip(np.exp(clip(X, lo, hi)), floor, ceiling))


def feeds(element="float"):
    return {"x": X.astype(TYPES[element][0]), "flag": np.array(True)}


logs = st.sampled_from([-8.0, -3.0, -0.5, 0.0, 1.5, 3.0, 8.0])
positives = st.none() | st.sampled_from([0.001, 0.05, 1.0, 6.0, 2000.0])


@given(data=st.data(), lo=logs | st.none(), hi=logs, floor=positives, ceiling=positives)
@pytest.mark.parametrize("place", ["main", "branch", "function"])
def test_any_bounds_in_any_form_fold_to_the_same_values(place, data, lo, hi, floor, ceiling):
    forms = ["node", "attribute"] if place == "function" else ["node", "attribute", "initializer", "cast"]
    form = data.draw(st.sampled_from(forms))
    element = "float" if form == "attribute" else data.draw(st.sampled_from(list(TYPES)))
    before = head(lo, hi, floor, ceiling, element, form, place)
    if lo is None and floor is None:
        with pytest.raises(BuildError, match="Exp underflows"):
            apply_step(fold_log_exp, before)
        return
    after = apply_step(fold_log_exp, before)
    operators = list(mentioned(after))
    assert operators.count("Clip") == 1 and {"Log", "Exp", "CastLike"}.isdisjoint(operators)
    assert operators.count("Constant") <= (2 if place == "function" else 0)  # a function has no initializers
    assert not {"lo", "hi", "floor", "ceiling"} & {tensor.name for tensor in after.graph.initializer}
    result = run(after, feeds(element))["y"]
    np.testing.assert_allclose(result, exact(lo, hi, floor, ceiling), rtol=0, atol=TYPES[element][1])
    if form != "attribute":  # onnxruntime refuses attributes that cross
        np.testing.assert_allclose(result, run(before, feeds(element))["y"], rtol=0, atol=TYPES[element][1])


@pytest.mark.parametrize(("reader", "left"), [("a", ["Clip"]), ("b", ["Clip", "Exp"]), ("c", ["Clip", "Exp", "Clip"])])
def test_a_tensor_in_between_keeps_its_values(reader, left):
    before = head(-4, 3, 0.5, 10, outputs=[reader])
    after = apply_step(fold_log_exp, before)
    assert sorted(node.op_type for node in after.graph.node) == sorted([*left, "Clip"])
    np.testing.assert_array_equal(run(after, feeds())[reader], run(before, feeds())[reader])
    np.testing.assert_allclose(run(after, feeds())["y"], exact(-4, 3, 0.5, 10), atol=1e-6)


@pytest.mark.parametrize(
    ("bounds", "element", "reason"),
    [
        ((-200, 3, 0, 10), "float", "Exp underflows float32 at -200"),
        ((-12, 3, None, 10), "float16", "Exp underflows float16 at -12"),
        ((-4, 100, 0.5, np.inf), "float", "Exp overflows float32 at 100"),
        ((-4, 3, -2, -1), "float", "leaves Log no normal positive number"),
        ((np.nan, 3, 0.5, 10), "float", "is not one number"),
    ],
)
def test_what_would_change_the_results_is_declined(bounds, element, reason):
    with pytest.raises(BuildError, match=f'Log "log": .*{reason}'):
        apply_step(fold_log_exp, head(*bounds, element))


def test_a_bound_that_callers_can_override_is_no_constant():
    model = head(-4, 3, 0.5, 10)
    model.graph.input.append(onnx.helper.make_tensor_value_info("floor", onnx.TensorProto.FLOAT, []))
    with pytest.raises(BuildError, match="is not a constant"):
        apply_step(fold_log_exp, model)
    after, report = apply_reporting(fold_log_exp, model, optional=True)
    assert after.graph.node == model.graph.node and len(report.declined) == 1


def test_nodes_chooses_among_the_logs_and_each_must_fold():
    model = parse("""g (float[4] x) => (float[4] y, float[4] z, float[4] w) <float lo = {1}, float hi = {2}> {
        a = Clip(x, lo, hi)  b = Exp(a)  c = Clip(b, lo, hi)  [one] y = Log(c)  [two] z = Log(c)
        [bare] w = Log(x) }""")
    after = apply_step(fold_log_exp, model, nodes=["two"])
    assert [node.name for node in after.graph.node if node.op_type == "Log"] == ["one", "bare"]
    with pytest.raises(BuildError, match='Log "bare"'):
        apply_step(fold_log_exp, model, nodes=["two", "bare"])
    with pytest.raises(BuildError, match='did you mean "two"'):
        apply_step(fold_log_exp, model, nodes=["twoo"])
