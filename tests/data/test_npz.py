import tracemalloc
import zipfile

import numpy as np
import pytest

from pipeline.data.npz import save_feed
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from tests.data.folders import inputs


def read(folder, signature, **arrays):
    np.savez(folder / "real.npz", **arrays)
    return list(read_samples(folder / "real.npz", inputs(signature)))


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


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("saved", [(5, 2), (5, 1, 2)])
def test_rows_are_regrouped_to_any_batch_with_their_labels(tmp_path, save, order, saved):
    rows = np.arange(10.0).reshape(5, 2)
    save(tmp_path / "real.npz", np.asarray(rows.reshape(saved), ">f8", order=order), labels=[5, 6, 7, 8, 9])
    first, last = read_samples(tmp_path / "real.npz", inputs("float[3, 2] x")).batches()
    assert (first.feed["x"].tolist(), last.feed["x"].tolist()) == (rows[:3].tolist(), rows[[3, 4, 3]].tolist())
    assert (last.names, last.labels.tolist(), last.rows) == (["real.npz[3]", "real.npz[4]"], [8, 9], 3)
    free = read_samples(tmp_path / "real.npz", inputs("float[n, 2] x"), batch=2)
    assert [feed["x"].tolist() for feed in free] == [rows[:2].tolist(), rows[2:4].tolist(), rows[4:].tolist()]


@pytest.mark.parametrize(
    ("signature", "saved", "count", "each"),
    [
        ("float[b, t] x, float[b] z", [(4, 7), (4,)], 4, [(1, 7), (1,)]),
        ("float[b, t] x, float[b, t] z", [(4, 7), (1, 7)], 4, [(1, 7), (1, 7)]),
        ("float[2, 7] x, float[2, 7] z", [(5, 7), (5, 7)], 3, [(2, 7), (2, 7)]),
        ("float[2, 7] x, float[2, 7] z", [(6, 7), (2, 7)], 3, [(2, 7), (2, 7)]),
        ("float[b, 7] x, float z", [(4, 7), ()], 4, [(1, 7), ()]),
        ("float[1, 7] x, float[2, 1, 5] z", [(4, 7), (4, 2, 1, 5)], 4, [(1, 7), (2, 1, 5)]),
        ("float[?, 7] x, float[2, ?, 5] z", [(4, 7), (2, 4, 5)], 1, [(4, 7), (2, 4, 5)]),
        ("float[n, 7] x, float[m, 7] z", [(4, 7), (3, 7)], 1, [(4, 7), (3, 7)]),
    ],
)
def test_inputs_are_split_together_or_not_at_all(tmp_path, signature, saved, count, each):
    samples = read(tmp_path, signature, x=np.ones(saved[0]), z=np.ones(saved[1]))
    assert [[sample["x"].shape, sample["z"].shape] for sample in samples] == [each] * count


@pytest.mark.parametrize("labels", [["cat", "dog", "bird"], np.array([{}, {}]), 7])
def test_labels_that_cannot_be_used_do_not_stop_the_samples(tmp_path, labels):
    np.savez(tmp_path / "real.npz", x=np.ones((2, 3)), labels=labels)
    samples = read_samples(tmp_path / "real.npz", inputs("float[1, 3] x"))
    assert len(list(samples)) == 2 and samples.labels is None and "labels" in samples.labels_problem.what


def test_an_input_may_be_named_labels(tmp_path):
    (sample,) = read(tmp_path, "float[1] x, int64[1] labels", x=[1], labels=[2])
    assert sample["labels"] == [2]


def test_a_saved_feed_comes_back_whole(tmp_path):
    save_feed({"x": np.ones((3, 2), np.float32)}, tmp_path / "failing.npz")
    assert [feed["x"].shape for feed in read_samples(tmp_path / "failing.npz", inputs("float[n, 2] x"))] == [(3, 2)]


def test_memory_does_not_grow_with_the_file(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((200, 3, 64, 64), np.float32))
    tracemalloc.start()
    total = sum(feed["x"].nbytes for feed in read_samples(tmp_path / "real.npz", inputs("float[n, 3, 64, 64] x")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 10


def test_a_flipped_byte_is_found(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.zeros((100, 64), np.float32))
    data = bytearray((tmp_path / "real.npz").read_bytes())
    data[len(data) // 2] = 1
    (tmp_path / "real.npz").write_bytes(data)
    with pytest.raises(BuildError, match="cannot be read: Bad CRC"):
        list(read_samples(tmp_path / "real.npz", inputs("float[n, 64] x")))
