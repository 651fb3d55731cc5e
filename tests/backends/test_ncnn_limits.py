"""What pnnx cannot convert as it stands: `lower` rewrites it, and a refusal says why."""

import numpy as np
import pytest

from pipeline.runtimes.refusal import Refused
from pipeline.steps.lower import lower
from tests.backends.shipping import loaded, target_model, trial_of, written
from tests.models import parse, with_noise, with_weights
from tests.runner import apply_step

pytestmark = pytest.mark.slow

WINDOWS = """last = Transpose<perm = [0, 2, 3, 1]>(c)  six = Reshape(last, cut)
    moved = Transpose<perm = [0, 1, 3, 2, 4, 5]>(six)  windows = Reshape(moved, tokens)"""
CUTS = {"cut": [1, 2, 4, 2, 4, 12], "tokens": [4, 16, 12]}
BLOCKS = {
    "attention in windows": (
        f"""{WINDOWS}  five = Reshape(windows, heads)  first = Transpose<perm = [2, 0, 3, 1, 4]>(five)
        q = Gather(first, zero)  k = Gather(first, one)  v = Gather(first, two)  kt = Transpose<perm = [0, 1, 3, 2]>(k)
        scores = MatMul(q, kt)  by_window = Reshape(scores, apart)  masked = Add(by_window, mask)
        again = Reshape(masked, together)  p = Softmax<axis = -1>(again)  mixed = MatMul(p, v)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)  grid = Reshape(joined, back)
        image = Transpose<perm = [0, 5, 1, 3, 2, 4]>(grid)  y = Reshape(image, planes)""",
        CUTS
        | {"heads": [4, 16, 3, 2, 2], "zero": 0, "one": 1, "two": 2, "apart": [1, 4, 2, 16, 16]}
        | {"together": [4, 2, 16, 16], "back": [1, 2, 2, 4, 4, 4], "planes": [1, 4, 8, 8]}
        | {"mask": np.linspace(-2, 2, 1024, dtype=np.float32).reshape(1, 4, 1, 16, 16)},
    ),
    "patches for a Conv": (
        """six = Reshape(c, cut)  moved = Transpose<perm = [0, 3, 5, 1, 2, 4]>(six)  deep = Reshape(moved, planes)
        y = Conv<kernel_shape = [1, 1]>(deep, mix)""",
        {"cut": [1, 12, 4, 2, 4, 2], "planes": [1, 48, 4, 4], "mix": np.eye(2, 48, 20, np.float32)[..., None, None]},
    ),
    "strided unfolding": (
        """rows = Gather<axis = 2>(c, table)  both = Gather<axis = 4>(rows, table)
        moved = Transpose<perm = [0, 1, 2, 4, 3, 5]>(both)  y = Reshape(moved, columns)""",
        {"table": np.arange(3)[:, None] + np.arange(0, 6, 2), "columns": [1, 12, 9, 9]},
    ),
    "shuffled channels": ("y = Gather<axis = 1>(c, order)", {"order": np.random.default_rng(0).permutation(12)}),
    "asymmetric coordinates": (
        'y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(c, "", "", sizes)',
        {"sizes": [1, 12, 13, 24]},
    ),
}


def after_a_conv(body, constants):
    model = parse(f"g (float[1,3,8,8] x) => (float[a,b,h,w] y) {{ c = Conv<kernel_shape = [1, 1]>(x, kernel) {body} }}")
    return with_weights(with_noise(model, kernel=(12, 3, 1, 1)), **{k: np.asarray(v) for k, v in constants.items()})


@pytest.mark.parametrize("name", BLOCKS)
def test_a_lowered_model_runs_in_ncnn(tmp_path, require, name):
    require("ncnn")
    model = after_a_conv(*BLOCKS[name])
    trial = trial_of(model, {"x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)})
    lowered = apply_step(lower, model, backend="ncnn")
    assert loaded(target_model(tmp_path, lowered, "ncnn"), trial)["verdict"] == "ran"


def test_a_refusal_has_the_reason_of_pnnx_and_the_node(tmp_path, require):
    require("ncnn")
    with pytest.raises(Refused) as caught:
        written(target_model(tmp_path, after_a_conv(*BLOCKS["strided unfolding"]), "ncnn"))
    said = "\n".join(caught.value.details)
    assert "permute 5-rank tensor is not supported" in said
    assert 'Gather writing "rows"' in said
