import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.steps.remove_uint8_casts import remove_uint8_casts
from tests.models import mentioned, parse
from tests.oracle import run
from tests.runner import apply_reporting, apply_step

# Each writes the UINT8 tensor {y}, of the shape [4, 4], from two earlier ones.
_MOVES = [
    "{y} = Transpose({a})",
    "{y} = Identity({a})",
    "{y} = Cast<to = 2>({a})",
    "{y} = Gather<axis = 1>({a}, order)",
    "{y}_t = Tile({a}, twice)  {y} = Slice({y}_t, two, six)",
    "{y} = local.Turn({a})",
    "{y}_c = Concat<axis = 0>({a}, {b})  {y} = Slice({y}_c, two, six)",
    "{y}_c = Concat<axis = 0>({a}, ones)  {y} = Slice({y}_c, two, six)",
    "{y}_c = Concat<axis = 1>({a}, {b})  {y}_rest, {y} = Split<axis = 1>({y}_c)",
    "{y}_s = Shape({b})  {y}_f = Flatten<axis = 0>({a})  {y} = Reshape({y}_f, {y}_s)",
    "{y}_u = Unsqueeze({a}, two)  {y} = Squeeze({y}_u, two)",
    "{y}_q = SequenceConstruct({a}, {b})  {y} = SequenceAt({y}_q, one)",
    """{y} = If(flag) <then_branch = t () => (uint8[4, 4] {y}_t) {{ {y}_t = Transpose({a}) }},
        else_branch = e () => (uint8[4, 4] {y}_e) {{ {y}_b = Less(x, zero)  {y}_e = Cast<to = 2>({y}_b) }}>""",
    """{y} = Loop(one, "", {a}) <body = l (int64 {y}_i, bool {y}_go, uint8[4, 4] {y}_old)
        => (bool {y}_on, uint8[4, 4] {y}_new) {{ {y}_on = Identity({y}_go)  {y}_new = Transpose({y}_old) }}>""",
]
_READERS = {
    "bool[4, 4]": "Cast<to = 9>",
    "float[4, 4]": "Cast<to = 1>",
    "int64[2, n]": "NonZero",
    "int64[2]": "Shape",
}
FEEDS = {"x": np.random.default_rng(0).standard_normal((4, 4), np.float32), "image": np.full((4, 4), 200, np.uint8)}


def masked(lines, outputs, infer=False):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        g (float[4, 4] x, uint8[4, 4] image, bool flag) => ({outputs})
        <float zero = {{0}}, int64 one = {{1}}, int64[1] two = {{2}}, int64[1] six = {{6}},
         int64[2] twice = {{2, 1}}, int64[4] order = {{2, 0, 0, 3}}, uint8[2, 4] ones = {{1, 0, 1, 1, 0, 0, 1, 0}}>
        {{ above = Greater(x, zero)  [narrow] t0 = Cast<to = 2>(above)  {lines} }}
        <domain: "local", opset_import: ["" : 17]> Turn (a) => (b) {{ b = Transpose(a) }}""")
    onnx.checker.check_model(model, full_check=True)
    return onnx.shape_inference.infer_shapes(model) if infer else model


@st.composite
def moves(draw):
    """Lines that move the mask about, and the name of the last tensor."""
    tensors, lines = ["t0"], []
    for number in range(1, draw(st.integers(1, 7))):
        lines.append(
            draw(st.sampled_from(_MOVES)).format(y=f"t{number}", a=tensors[-1], b=draw(st.sampled_from(tensors)))
        )
        tensors.append(f"t{number}")
    return "  ".join(lines), tensors[-1]


def assert_identical(before, after):
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    for flag in (False, True):
        expected = run(before, FEEDS | {"flag": np.array(flag)})
        for name, array in run(after, FEEDS | {"flag": np.array(flag)}).items():
            np.testing.assert_array_equal(array, expected[name], strict=True)


@given(moved=moves(), reader=st.sampled_from(list(_READERS)), infer=st.booleans())
def test_a_mask_stays_bool_through_any_chain_of_moves(moved, reader, infer):
    lines, last = moved
    outputs = f"{reader} y, float[4, 4] pixels"
    before = masked(f"{lines}  y = {_READERS[reader]}({last})  pixels = Cast<to = 1>(image)", outputs, infer)
    after = apply_step(remove_uint8_casts, before)
    assert_identical(before, after)
    inferred = onnx.shape_inference.infer_shapes(after)
    del inferred.graph.input[:]
    assert list(mentioned(inferred)).count("UINT8") == ("ones" not in lines), "only an unused constant may stay"


@given(moved=moves(), infer=st.booleans())
@pytest.mark.parametrize(
    ("ending", "output", "reason"),
    [
        ("y = Identity({})", "uint8[4, 4]", "an input or output of the model"),
        ("sum = Add({}, image)  y = Cast<to = 1>(sum)", "float[4, 4]", "cannot take it as BOOL"),
        ("both = Concat<axis = 0>({}, image)  y = Cast<to = 1>(both)", "float[8, 4]", "input or output of the model"),
        (
            "n = Abs(x)  bytes = Cast<to = 2>(n)  both = Concat<axis = 0>({}, bytes)  y = Cast<to = 1>(both)",
            "float[8, 4]",
            "mixed with",
        ),
    ],
)
def test_a_mask_that_meets_real_bytes_is_declined(ending, output, reason, moved, infer):
    lines, last = moved
    with pytest.raises(BuildError, match=f'Cast "narrow": .*{reason}'):
        apply_step(remove_uint8_casts, masked(f"{lines}  {ending.format(last)}", f"{output} y", infer))


def test_one_mask_is_mended_and_another_declined():
    lines = "y = NonZero(t0)  below = Less(x, zero)  [summed] u = Cast<to = 2>(below)  z = Add(u, image)"
    before = masked(lines, "int64[2, n] y, uint8[4, 4] z")
    after, report = apply_reporting(remove_uint8_casts, before)
    assert_identical(before, after)
    assert [node.name for node in after.graph.node if node.op_type == "Cast"] == ["summed"]
    assert len(report.changed) == 1 and report.declined[0].startswith('Cast "summed"')


def test_every_cast_of_a_declined_region_is_named():
    model = parse("""g (bool[2] a, bool[2] b) => (float[4] y) {
        [first] c = Cast<to = 2>(a)  [second] d = Cast<to = 2>(b)
        e = Concat<axis = 0>(c, d)  f = Add(e, e)  y = Cast<to = 1>(f) }""")
    _, report = apply_reporting(remove_uint8_casts, model, optional=True)
    assert [line.partition(":")[0] for line in report.declined] == ['Cast "first"', 'Cast "second"']
