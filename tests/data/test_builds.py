import io
import tarfile

import numpy as np
import pytest

from tests.data.folders import save_image
from tests.models import parse, with_noise
from tests.small_zoos import checkout

MANIFEST = """
[data.photos]
images = "photos"
scale = 0.5

[models.m]
source = { path = "m.onnx" }
verify = { inputs = "data:photos" }

[models.m.targets.int8]
backend = "onnx"
allow = ["unverified"]
steps = [{ use = "quantize", calibration = "data:photos" }]

[models.m.targets.ax650]
steps = [{ use = "set_input_shapes", shapes = { x = [2, 3, 8, 8] } }]
options = { calibration = "data:photos" }
"""


def photo(seed):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)


@pytest.fixture
def photos(zoo):
    model = parse("g (float[n, 3, 8, 8] x) => (float[n, 4, 8, 8] y) { y = Conv<kernel_shape = [1, 1]>(x, w) }")
    zoo.save("m.onnx", with_noise(model, w=(4, 3, 1, 1)))
    for number in range(4):
        save_image(zoo.root / f"photos/{number}.png", photo(number))
    zoo.manifest(MANIFEST)
    return zoo


@pytest.mark.slow
def test_each_image_is_a_dependency_by_content_and_a_stray_file_is_none(photos):
    photos.doit()
    assert photos.json("dist/m/ax650/checks.json")["equivalence"]["inputs"].startswith("4 samples from data:photos")
    assert photos.json("dist/m/int8/artifact.json")["steps"][0]["parameters"]["calibration"] == "data:photos"
    with tarfile.open(photos.root / "dist/m/ax650/calibration.tar") as archive:
        batches = [np.load(io.BytesIO(archive.extractfile(member).read())) for member in archive]
    np.testing.assert_array_equal(np.concatenate(batches), [photo(n).transpose(2, 0, 1) * 0.5 for n in range(4)])

    photos.write("photos/notes.txt", "taken in May")
    save_image(photos.root / "photos/0.png", photo(0))
    idle = photos.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert idle.did_nothing and not idle.imported & {"numpy", "onnx", "PIL"}

    save_image(photos.root / "photos/0.png", photo(9))
    assert "the images in photos changed" in photos.zoomake("plan").stdout
    assert {"step:m:int8:1-quantize", "build:m:ax650"} <= set(photos.doit().with_status("ran"))
    photos.edit("models.toml", "scale = 0.5", "scale = 0.25")
    assert {"step:m:int8:1-quantize", "build:m:ax650"} <= set(photos.doit().with_status("ran"))


@pytest.mark.slow
def test_another_checkout_restores_reproduces_and_collects_nothing_of_the_users(photos, tmp_path):
    cache = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    photos.doit(env=cache)
    other = checkout(photos, "other")
    assert not other.doit(env=cache).with_status("ran", "step")
    other.zoomake("reproduce")
    other.zoomake("gc")
    assert other.doit().did_nothing


@pytest.mark.slow
def test_a_plug_in_step_and_the_single_file_commands_take_data_sets(photos):
    photos.write(
        "mine.py",
        """
        import onnx
        from pipeline import Report, Samples, read_samples, step

        @step
        def brightest(model: onnx.ModelProto, *, on: Samples) -> Report:
            return Report(changed=[f"at most {max(feed['x'].max() for feed in read_samples(on, model))}"])
        """,
    )
    told = photos.zoomake("apply", "brightest", "on=data:photos", "-i", "m.onnx", "-o", "n.onnx", "--plugin", "mine.py")
    assert "at most 127.5" in told.stdout
    assert "data:photos" in photos.zoomake("diff", "m.onnx", "n.onnx", "--verify", "inputs=data:photos").stdout


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('inputs = "data:photos"', 'inputs = "data:fotos"', ['unknown data set "fotos"', 'did you mean "photos"']),
        ('inputs = "data:photos"', 'inputs = "photos"', ["photos is a folder", "[data.NAME]"]),
        ("scale = 0.5", "std = [1, 0, 1]", ["data.photos.std", "other than 0"]),
        ('images = "photos"', 'images = "absent"', ["absent is missing", "data.photos.images"]),
    ],
)
def test_mistakes_are_explained(photos, old, new, words):
    photos.edit("models.toml", old, new)
    output = photos.fails("build:m:ax650").output
    assert all(word in output for word in words), output
