import numpy as np
import pytest

from pipeline.api import NearTie
from pipeline.errors import BuildError
from pipeline.steps.postprocess import postprocess
from tests.models import names_of, parse, shapes_of
from tests.runner import apply_step
from tests.steps.references import assert_follows_reference, by_reference

X = np.float32([[[3, 4], [0, 0], [8, 6]], [[1, 1], [5, 12], [-2, 9]]])
FEEDS = {"x": X, "mask": np.int64([[1, 1, 0], [0, 1, 1]])}
E = np.exp(X)


def echo(element="float", opset=17):
    return parse(
        f"""g ({element}[n,t,2] x, int64[n,t] mask) => ({element}[n,t,2] y, int64[n,t] other) {{
            y = Identity(x)  other = Identity(mask) }}""",
        opset,
        8 if opset > 8 else 3,
    )


def outputs(source, feeds=FEEDS, tolerance=1e-6, **parameters):
    result = apply_step(postprocess, source, output="y", **parameters)
    return assert_follows_reference(postprocess, source, result, feeds, tolerance, output="y", **parameters)


KINDS = [
    ({"kind": "softmax"}, E / E.sum(2, keepdims=True)),
    ({"kind": "softmax", "axis": 1}, E / E.sum(1, keepdims=True)),
    ({"kind": "sigmoid"}, E / (1 + E)),
    ({"kind": "argmax"}, [[1, 0, 0], [0, 1, 1]]),
    ({"kind": "argmax", "axis": -2}, [[2, 2], [1, 1]]),
    ({"kind": "l2_normalize"}, X / np.sqrt([[[25], [1], [100]], [[2], [169], [85]]])),
    ({"kind": "mean_pool", "mask": ""}, [[11 / 3, 10 / 3], [4 / 3, 22 / 3]]),
    ({"kind": "mean_pool", "mask": "mask"}, [[1.5, 2], [1.5, 10.5]]),
    ({"kind": "last_token", "mask": ""}, [[8, 6], [-2, 9]]),
    ({"kind": "last_token", "mask": "mask"}, [[0, 0], [-2, 9]]),
    ({"kind": "to_nhwc"}, X.transpose(0, 2, 1)),
]


@pytest.mark.parametrize(("element", "opset"), [("float", 7), ("float", 11), ("float", 18), ("float16", 13)])
@pytest.mark.parametrize(("parameters", "expected"), KINDS, ids=[str(list(each.values())) for each, _ in KINDS])
def test_computes_each_kind(parameters, expected, element, opset):
    feeds, tolerance = (FEEDS, 1e-6) if element == "float" else (FEEDS | {"x": X.astype(np.float16)}, 1e-3)
    found = outputs(echo(element, opset), feeds, tolerance, **parameters)
    assert list(found) == ["y", "other"]
    np.testing.assert_allclose(found["y"], expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("opset", [9, 17])
def test_top_k_gives_two_outputs_in_place_of_one(opset):
    found = outputs(echo(opset=opset), kind="top_k", k=2, axis=1, name="best")
    assert list(found) == ["best_values", "best_indices", "other"]
    assert found["best_values"].tolist() == [[[8, 6], [3, 4]], [[5, 12], [1, 9]]]
    assert found["best_indices"].tolist() == [[[2, 2], [0, 0]], [[1, 1], [0, 2]]]


def test_a_sample_that_is_all_padding_gives_numbers():
    feeds = FEEDS | {"mask": np.zeros((2, 3), np.int64)}
    assert not outputs(echo(), feeds, kind="mean_pool", mask="mask")["y"].any()
    assert outputs(echo(), feeds, kind="last_token", mask="mask")["y"].shape == (2, 2)


def test_sums_of_fp16_do_not_overflow():
    feeds = FEEDS | {"x": np.full((2, 3, 2), 40000, np.float16)}
    assert (outputs(echo("float16"), feeds, 1e-3, kind="mean_pool", mask="mask")["y"] == 40000).all()
    np.testing.assert_allclose(outputs(echo("float16"), feeds, 1e-3, kind="l2_normalize")["y"], 0.5**0.5, rtol=1e-3)


def test_other_readers_keep_the_old_values():
    source = parse("g (float[1,2] x) => (float[1,2] y, float[1,2] z) { y = Neg(x)  p = Neg(y)  z = Relu(p) }")
    found = outputs(source, {"x": np.float32([[1, 2]])}, kind="argmax", name="p")
    assert {name: array.tolist() for name, array in found.items()} == {"p": [0], "z": [[1, 2]]}


def test_keeps_the_names_of_axes():
    result = apply_step(postprocess, echo(), kind="mean_pool", output="y", mask="mask", name="embedding")
    assert shapes_of(result.graph.output) == {"embedding": ["n", 2], "other": ["n", "t"]}
    assert names_of(result.graph.input) == ["x", "mask"]


@pytest.mark.parametrize(("second", "near"), [(1.0000001, True), (1.001, False), (1, False)])
def test_the_reference_tells_a_near_tie(second, near):
    feeds = {"x": np.float32([[[1, second]]]), "mask": np.int64([[1]])}
    assert isinstance(by_reference(postprocess, echo(), feeds, kind="argmax", output="y"), NearTie) == near


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kind": "softmax", "output": None}, 'set output to "y" or "other"'),
        ({"kind": "softmax", "output": "other"}, "needs floating-point values"),
        ({"kind": "softmax", "axis": 3}, "there is no axis 3"),
        ({"kind": "softmax", "k": 3}, "takes no k"),
        ({"kind": "softmax", "mask": "mask"}, "takes no mask"),
        ({"kind": "softmax", "name": "x"}, 'already has an input or output "x"'),
        ({"kind": "mean_pool", "axis": 2}, "takes no axis"),
        ({"kind": "mean_pool", "mask": "masks"}, 'did you mean "mask"'),
        ({"kind": "mean_pool", "mask": "x"}, "does not fit"),
        ({"kind": "top_k"}, "needs a k"),
        ({"kind": "top_k", "k": 3}, "give a k up to 2"),
        ({"kind": "to_nhwc", "output": "other"}, "needs a rank of 3"),
    ],
)
def test_refuses(parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(postprocess, echo(), **({"output": "y"} | parameters))


@pytest.mark.parametrize(
    ("kind", "expected"), [("mean_pool", [[1.5, 2], [1.5, 10.5]]), ("last_token", [[0, 0], [-2, 9]])]
)
def test_the_attention_mask_is_used_unasked(kind, expected):
    source = parse("g (float[n,t,2] x, int64[n,t] attention_mask) => (float[n,t,2] y) { y = Identity(x) }")
    np.testing.assert_allclose(outputs(source, {"x": X, "attention_mask": FEEDS["mask"]}, kind=kind)["y"], expected)


@pytest.mark.parametrize(
    ("inputs", "body", "parameters", "message"),
    [
        ("float[n,t,2] x, bool[n,t] key_padding_mask", "Identity", {"kind": "mean_pool"}, "if that is 1 for a token"),
        ("float[t,n,2] x, int64[n,t] attention_mask", "Identity", {"kind": "mean_pool"}, "does not fit the tokens"),
        ("float[n,t,2] x", "Softmax", {"kind": "softmax"}, "holds probabilities already"),
        ("float[n,t,2] x", "Sigmoid", {"kind": "sigmoid"}, "holds probabilities already"),
        ("float[n,t,1] x", "Identity", {"kind": "argmax"}, "axis of length 1"),
        ("float[n,21,64,48] x", "Identity", {"kind": "argmax"}, "give axis = 1"),
        ("float[n,21,h,w] x", "Identity", {"kind": "softmax"}, "give axis = 1"),
    ],
)
def test_refuses_values_that_do_not_mean_what_it_takes_them_for(inputs, body, parameters, message):
    source = parse(f"g ({inputs}) => ({inputs.partition(' ')[0]} y) {{ y = {body}(x) }}")
    with pytest.raises(BuildError, match=message):
        apply_step(postprocess, source, **parameters)
