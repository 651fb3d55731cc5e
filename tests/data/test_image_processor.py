import json

import numpy as np
import pytest
from PIL import Image

from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import ImageFolder
from tests.data.folders import save_image
from tests.models import parse

PHOTO = np.random.default_rng(0).integers(0, 256, (30, 47, 3), np.uint8)
NUMBERS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "resample": 3}
FREE = parse("g (float[n, c, h, w] x) => (y) { y = Identity(x) }")


def stream(folder, side_files, files=("a.png",), **settings):
    for file in files:
        save_image(folder / "photos" / file, PHOTO)
    for name, table in side_files.items():
        (folder / name).write_text(json.dumps(table))
    paths = {name: str(folder / name) for name in side_files}
    return read_samples(
        ImageFolder("p", str(folder / "photos"), side_files=paths, given=(*settings,), **settings), FREE
    )


@pytest.mark.parametrize(
    ("published", "resized", "box"),
    [
        ({"size": {"shortest_edge": 14}, "crop_pct": 0.875}, (25, 16), (5, 1, 19, 15)),
        ({"size": {"shortest_edge": 17}, "do_center_crop": True, "crop_size": 14}, (26, 17), (6, 1, 20, 15)),
        ({"size": {"height": 16, "width": 16}, "crop_size": {"height": 14, "width": 14}}, (16, 16), (1, 1, 15, 15)),
        ({"size": 12, "do_center_crop": False, "crop_size": 8}, (12, 12), None),
        ({"size": {"shortest_edge": 20, "longest_edge": 40}}, (31, 20), None),
    ],
    ids=["ConvNeXt", "CLIP", "DeiT", "ViT", "DETR"],
)
def test_images_get_the_published_preprocessing(tmp_path, published, resized, box):
    (feed,) = stream(tmp_path, {"preprocessor_config.json": NUMBERS | published})
    pixels = np.asarray(Image.fromarray(PHOTO).resize(resized, Image.Resampling.BICUBIC).crop(box))
    expected = (pixels / 255 - NUMBERS["image_mean"]) / NUMBERS["image_std"]
    np.testing.assert_allclose(feed["x"][0].transpose(1, 2, 0), expected, atol=1e-6)


@pytest.mark.parametrize(
    "published",
    [{"size": 14, "crop_pct": -1}, {"size": -1, "crop_size": 14}, {"size": {"shortest_edge": 9, "longest_edge": -1}}],
)
def test_a_size_that_cannot_be_is_refused_by_its_file(tmp_path, published):
    with pytest.raises(BuildError, match=r"preprocessor_config\.json is not the settings"):
        stream(tmp_path, {"preprocessor_config.json": published})


def test_timm_rounds_the_place_of_a_crop_to_even(tmp_path):
    published = {"size": {"shortest_edge": 17}, "crop_size": 14, "do_rescale": False}
    (feed,) = stream(tmp_path, {"preprocessor_config.json": published, "config.json": {"pretrained_cfg": {}}})
    resized = np.asarray(Image.fromarray(PHOTO).resize((26, 17), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(feed["x"][0].transpose(1, 2, 0), resized[2:16, 6:20])


def test_the_data_sets_own_keys_win(tmp_path):
    published = {"preprocessor_config.json": NUMBERS | {"size": 12}}
    (feed,) = stream(tmp_path, published, size=(30, 47), mean=(0,), std=(1,), scale=1)
    np.testing.assert_array_equal(feed["x"][0].transpose(1, 2, 0), PHOTO)


@pytest.mark.parametrize(
    ("files", "empty", "labels", "problem"),
    [
        (["Tabby_cat/a.png", "dog/a.png"], [], [2, 0], ""),
        (["0/a.png", "2/a.png"], ["1"], [0, 2], ""),
        (["ant/a.png", "cow/a.png"], ["bee"], None, '"bee"'),
        (["0/a.png", "misc/a.png"], [], None, '"misc" cannot'),
        (["crane/a.png", "dog/a.png"], [], None, '"crane" cannot'),
        (["0/a.png", "preview.png"], [], None, '"preview.png" outside'),
    ],
)
def test_class_folders_are_read_by_name_or_found_doubtful(tmp_path, files, empty, labels, problem):
    for name in empty:
        (tmp_path / "photos" / name).mkdir(parents=True)
    config = {"config.json": {"id2label": dict(enumerate(["dog", "crane", "tabby, tabby cat", "crane"]))}}
    samples = stream(tmp_path, config, files, size=(4, 4), layout="nchw")
    assert (samples.labels if labels is None else samples.labels.tolist()) == labels
    assert problem in samples.labels_problem.what if problem else not samples.labels_problem
    assert not stream(tmp_path, config, files, size=(4, 4), layout="nchw", labels=False).labels_problem
