import zipfile

import numpy as np
import pytest

from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from tests.models import parse


def read(folder, signature, **arrays):
    np.savez(folder / "real.npz", **arrays)
    return list(read_samples(folder / "real.npz", inputs(signature)))


def inputs(signature):
    return parse(f"g ({signature}) => (float y) {{ y = Constant<value_float = 1.0>() }}").graph.input


@pytest.mark.parametrize(
    ("declared", "saved", "count", "each"),
    [
        ("[2, 3]", (2, 3), 1, (2, 3)),
        ("[2, 3]", (5, 2, 3), 5, (2, 3)),
        ("[2, 3]", (6, 3), 3, (2, 3)),
        ("[1, 3]", (4, 3), 4, (1, 3)),
        ("[n, 3]", (6, 3), 6, (1, 3)),
        ("[?, 3]", (6, 1, 3), 6, (1, 3)),
        ("[2, 3]", (6, 1, 3), 3, (2, 3)),
        ("[2, 3]", (2, 3, 3), 3, (2, 3)),
        ("[n]", (6,), 1, (6,)),
        ("[n, n]", (6, 6), 1, (6, 6)),
        ("[seq_len, 3]", (6, 3), 1, (6, 3)),
        ("[?, batch, 3]", (6, 2, 3), 1, (6, 2, 3)),
        ("[n, ?]", (4, 6, 3), 4, (6, 3)),
        ("", (), 1, ()),
        ("", (3,), 3, ()),
        ("[]", (3, 2), 1, (3, 2)),
    ],
)
def test_an_array_is_a_sample_a_stack_or_batches(tmp_path, declared, saved, count, each):
    array = np.random.default_rng(0).random(saved)
    samples = [sample["x"] for sample in read(tmp_path, f"float{declared} x", x=array)]
    assert [(type(x), x.shape, x.dtype) for x in samples] == [(np.ndarray, each, np.float32)] * count
    np.testing.assert_array_equal(np.ravel(samples), array.astype(np.float32).ravel())


def test_a_single_sample_is_held_while_the_others_vary(tmp_path):
    samples = read(tmp_path, "float[1] x, int64 rate, string[1] word", x=[[1], [2]], rate=8000.0, word=["é"])
    assert [(s["x"][0], s["rate"], s["word"][0]) for s in samples] == [(1, 8000, "é"), (2, 8000, "é")]


@pytest.mark.parametrize(
    ("signature", "arrays", "message"),
    [
        ("float[1] images", {"image": [1]}, '(?s)unknown input "image".*did you mean "images"'),
        ("float[1] x, float[1] mask", {"x": [1]}, 'no array for input "mask"'),
        ("float[n, 2] x", {"x": np.ones((3, 4))}, r"shape \[3, 4\], and that input takes \[n, 2\]"),
        ("float[2] x", {"x": np.ones((0, 2))}, r"shape \[0, 2\]"),
        ("float[1] x, float[1] z", {"x": [1, 2], "z": [1, 2, 3]}, "different numbers of samples"),
        ("int64[1] x", {"x": [0.5]}, "do not fit int64"),
        ("uint8[1] x", {"x": [-1]}, "do not fit uint8"),
        ("bool[1] x", {"x": [2]}, "do not fit bool"),
        ("float16[1] x", {"x": [1e6]}, "do not fit float16"),
        ("float[1] x", {"x": ["1"]}, "do not fit float32"),
        ("float[1] x", {"x": np.array([{}])}, "never unpickled"),
        ("seq(float[1]) x", {"x": [1]}, r"sequence\(float32\)"),
    ],
)
def test_arrays_that_do_not_suit_the_model_are_refused(tmp_path, signature, arrays, message):
    with pytest.raises(BuildError, match=message):
        read(tmp_path, signature, **arrays)


def test_other_files_are_refused(tmp_path):
    np.save(tmp_path / "single.npy", [1.0])
    (tmp_path / "empty.npz").touch()
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "meow")
    for name in ("single.npy", "empty.npz", "photos.zip"):
        with pytest.raises(BuildError, match=f"{name} is not an .npz file"):
            read_samples(tmp_path / name, inputs("float[1] x"))
    with pytest.raises(BuildError, match="is missing"):
        read_samples(tmp_path / "absent.npz", inputs("float[1] x"))
