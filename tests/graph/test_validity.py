import numpy as np
import onnx
import pytest

from pipeline.graph.validity import find_flaws, new_flaw
from tests.models import parse, with_weights
from tests.runner import store_source

GOOD = "y = Abs(x) z = Abs(x)"
BAD_ADD = "y = Add(x, three) z = Abs(x)"
FALSE_SHAPE = "y = Abs(three) z = Abs(x)"
DANGLING = "y = Abs(nowhere) z = Abs(x)"


@pytest.fixture
def flaws(tmp_path):
    def of(body):
        model = parse(f"g (float[2] x, float[3] three, int64[2] whole) => (float[2] y, float[2] z) {{ {body} }}")
        onnx.save(model, tmp_path / "m.onnx")
        return find_flaws(tmp_path / "m.onnx")

    return of


def test_a_valid_model_has_no_flaw(flaws):
    assert flaws(GOOD) == {}


@pytest.mark.parametrize(
    ("before", "after", "blamed"),
    [
        (GOOD, BAD_ADD, "Add"),
        (GOOD, DANGLING, "nowhere"),
        (GOOD, "y = Add(x, whole) z = Abs(x)", "Add"),
        (GOOD, "y = Abs(z) z = Abs(x)", "topologically"),
        (GOOD, "y = Nonsense(x) z = Abs(x)", "Nonsense"),
        (BAD_ADD, "y = Add(x, three) z = Mul(x, three)", "Mul"),
        (BAD_ADD, "y = Add(x, three) z = Add(x, three)", "Add"),
        (BAD_ADD, DANGLING, "nowhere"),
        (FALSE_SHAPE, "y = Neg(three) z = Neg(three)", "Neg"),
        (FALSE_SHAPE, "y = ReduceSum(three) z = Abs(x)", "ReduceSum"),
        ("y = Abs<odd = 1>(x) z = Abs(x)", "y = Abs<odd = 1>(x) z = Mul(x, three)", "Mul"),
    ],
)
def test_a_new_flaw_is_blamed_on_the_edit(flaws, before, after, blamed):
    assert blamed in new_flaw(flaws(before), flaws(after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BAD_ADD, BAD_ADD),
        (BAD_ADD, GOOD),
        (FALSE_SHAPE, "t = Abs(three) y = Cast<to = 1>(t) z = Abs(x)"),
        (BAD_ADD, "z = Neg(x) [renamed] y = Add(z, three)"),
        (DANGLING, "y = Abs(elsewhere) z = Neg(x)"),
        ("y = Add(x, three) z = Mul(x, three)", BAD_ADD),
    ],
)
def test_an_old_flaw_is_not(flaws, before, after):
    assert flaws(before)
    assert new_flaw(flaws(before), flaws(after)) == ""


def test_a_skeleton_is_checked_by_the_shapes_of_its_lazy_weights(tmp_path):
    for rows, expected in ((40, []), (41, ["inference"])):
        model = parse("g (float[1,40] x) => (float[1,50] y) { y = MatMul(x, w) }")
        with_weights(model, w=np.ones((rows, 50), np.float32))
        assert list(store_source(model, tmp_path)[1].flaws) == expected


def test_a_message_names_no_folder(tmp_path):
    model = parse("g () => (float[500] w) {}")
    with_weights(model, w=np.ones(500, np.float32))
    path, saved = store_source(model, tmp_path)
    (tmp_path / saved.blobs[0]).unlink()
    [message] = find_flaws(path).values()
    assert saved.blobs[0] in message
    assert str(tmp_path) not in message
