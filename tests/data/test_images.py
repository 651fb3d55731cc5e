import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import ImageFolder
from tests.data.folders import inputs, save_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def stream(folder, signature, **settings):
    return read_samples(ImageFolder("photos", str(folder), **settings), inputs(signature))


def only_value(folder, signature, **settings):
    (feed,) = stream(folder, signature, **settings)
    return feed["x"]


def test_values_follow_the_formula_in_the_order_of_color(tmp_path):
    save_image(tmp_path / "a.png", PIXELS)
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    value = only_value(tmp_path, "float[1, 3, 6, 8] x", scale=1 / 255, mean=mean, std=std, color="bgr")
    assert value.dtype == np.float32
    np.testing.assert_allclose(value[0], ((PIXELS[..., ::-1] / 255 - mean) / std).transpose(2, 0, 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("signature", "settings", "shape"),
    [
        ("float[1, 4, 5, 3] x", {}, (1, 4, 5, 3)),
        ("float16[n, 1, 4, 5] x", {}, (1, 1, 4, 5)),
        ("float[3, h, w] x", {"size": (4, 5)}, (3, 4, 5)),
        ("float[2, c, 9, 7] x", {}, (2, 3, 9, 7)),
        ("float[n, 4, 9, 7] x", {}, (1, 4, 9, 7)),
        ("float[n, a, b, c] x", {"size": (4, 5), "layout": "nhwc"}, (1, 4, 5, 3)),
        ("float[1, 3, 9, 7] x", {"size": (4, 5), "layout": "nhwc"}, (1, 3, 9, 7)),
        ("uint8[1, h, w, 3] x", {}, (1, 6, 8, 3)),
    ],
)
def test_the_input_gives_size_and_layout_and_the_table_settles_the_rest(tmp_path, signature, settings, shape):
    save_image(tmp_path / "a.png", PIXELS)
    assert only_value(tmp_path, signature, **settings).shape == shape


def test_a_uint8_input_takes_the_pixels_as_they_are(tmp_path):
    save_image(tmp_path / "a.png", PIXELS)
    value = only_value(tmp_path, "uint8[1, 6, 8, 3] x", scale=1 / 255, mean=(0.5,))
    np.testing.assert_array_equal(value[0], PIXELS, strict=True)
    signed = only_value(tmp_path, "int8[1, 6, 8, 3] x", mean=(128.0,))
    np.testing.assert_array_equal(signed[0], PIXELS.astype(int) - 128)


def test_crop_keeps_the_centre_and_letterbox_keeps_all(tmp_path):
    save_image(tmp_path / "a.png", PIXELS)
    np.testing.assert_array_equal(only_value(tmp_path, "uint8[6, 6, 3] x", fit="crop"), PIXELS[:, 1:7])
    boxed = np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_array_equal(only_value(tmp_path, "uint8[8, 8, 3] x", fit="letterbox"), boxed)


def test_images_as_people_have_them_give_the_same_pixels(tmp_path):
    grey = PIXELS[..., 0]
    plain = Image.fromarray(grey)
    plain.save(tmp_path / "grey.PNG")
    plain.convert("RGB").save(tmp_path / "colour.Bmp")
    plain.convert("RGB").save(tmp_path / "lossless.webp", lossless=True)
    plain.convert("RGB").save(tmp_path / "misnamed.jpg", "PNG")
    plain.convert("P").save(tmp_path / "palette.png", transparency=bytes([128] * 256))
    plain.convert("P").save(tmp_path / "palette.gif")
    plain.convert("CMYK").save(tmp_path / "print.tif")
    for mode in ("LA", "RGBA"):
        translucent = plain.convert(mode)
        translucent.putalpha(77)
        translucent.save(tmp_path / f"{mode}.png")
    for suffix in ("png", "tiff", "pgm"):
        Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / f"deep.{suffix}")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for suffix in ("png", "tif"):
        Image.fromarray(np.rot90(grey)).save(tmp_path / f"sideways é.{suffix}", exif=exif)
    for stray in ("notes.txt", "Thumbs.db", "._grey.PNG", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no image")
    for signature in ("uint8[6, 8, 3] x", "uint8[6, 8, 1] x"):
        batches = list(stream(tmp_path, signature).batches())
        assert len(batches) == 14
        for batch in batches:
            assert (batch.feed["x"] == grey[..., None]).all(), batch.names


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (["10/a.png", "2/a.png", "2/deep/b.png"], [10, 2, 2]),
        (["cat/a.png", "dog/a.png", "dog/b.png"], [0, 1, 1]),
        (["7/a.png", "dog/a.png"], None),
        (["a.png", "dog/a.png"], None),
    ],
)
def test_sub_folders_give_the_labels(tmp_path, files, labels):
    for file in files:
        save_image(tmp_path / file, PIXELS)
    samples = stream(tmp_path, "float[1, 3, 6, 8] x")
    assert [name for batch in samples.batches() for name in batch.names] == files
    assert (samples.labels if labels is None else samples.labels.tolist()) == labels


def test_a_limit_spreads_evenly_and_a_fixed_batch_is_filled_up(tmp_path):
    for number in range(10):
        save_image(tmp_path / f"class{number}/a.png", np.full((2, 2), number, np.uint8))
    samples = pickle.loads(pickle.dumps(stream(tmp_path, "float[3, 1, 2, 2] x", limit=5)))
    assert (samples.count, len(samples)) == (5, 2)
    assert [feed["x"][:, 0, 0, 0].tolist() for feed in samples] == [[0, 2, 4], [6, 8, 6]]
    assert [batch.labels.tolist() for batch in samples.batches()] == [[0, 2, 4], [6, 8]]


def test_memory_does_not_grow_with_the_folder(tmp_path):
    for number in range(60):
        save_image(tmp_path / f"{number}.png", PIXELS)
    samples = stream(tmp_path, "float[1, 3, 128, 128] x")
    next(iter(samples))
    tracemalloc.start()
    total = sum(feed["x"].nbytes for feed in samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"%!PS-Adobe-3.0 EPSF-3.0\n", "format that Pillow does not read"),
    ],
)
def test_a_damaged_image_is_named(tmp_path, damage, message):
    path = save_image(tmp_path / "cats/tom.jpg", np.tile(PIXELS, (20, 20, 1)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BuildError, match=f"(?s)tom.jpg cannot be read.*{message}"):
        list(stream(tmp_path, "float[1, 3, 6, 8] x"))


@pytest.mark.parametrize(
    ("signature", "settings", "message"),
    [
        ("float[1, 3, h, w] x", {}, r"add size = \[height, width\]"),
        ("float[n, a, b, c] x", {"size": (4, 4)}, "add layout"),
        ("float[1, 64] x", {}, "is no image"),
        ("float[1, 7, 8, 8] x", {}, "no axis of 1, 3 or 4 channels"),
        ("float[1, 1, 8, 8] x", {"mean": (1.0, 2.0, 3.0)}, 'mean has 3 numbers, and "x" has 1 channel'),
        ("float[1, 3, 8, 8] x, int64 k", {}, 'feeds one input, and the model needs "x", "k"'),
        ("int8[1, 3, 8, 8] x", {}, "correct scale, mean and std"),
        ("float[1, 3, h, w] x", {"size": (10**6, 10**6)}, "give a smaller size"),
    ],
)
def test_an_input_that_images_cannot_feed_is_refused(tmp_path, signature, settings, message):
    save_image(tmp_path / "a.png", PIXELS)
    with pytest.raises(BuildError, match=message):
        list(stream(tmp_path, signature, **settings))


def test_a_folder_must_be_there_and_hold_images(tmp_path):
    for folder, message in ((tmp_path, "holds no images"), (tmp_path / "absent", "is missing")):
        with pytest.raises(BuildError, match=message):
            stream(folder, "float[1, 3, 6, 8] x")


def test_linked_class_folders_are_followed(tmp_path):
    save_image(tmp_path / "elsewhere/a.png", PIXELS)
    save_image(tmp_path / "photos/dog/a.png", PIXELS)
    (tmp_path / "photos/cat").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/dog/loop").symlink_to(tmp_path / "photos")
    assert stream(tmp_path / "photos", "float[1, 3, 6, 8] x").labels.tolist() == [0, 1]


def test_without_pillow_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(BuildError, match='needs the "images" extra'):
        stream(tmp_path, "float[1, 3, 6, 8] x")
