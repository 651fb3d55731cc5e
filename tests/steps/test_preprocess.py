import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from pipeline.errors import BuildError
from pipeline.steps.preprocess import preprocess
from pipeline.steps.set_batch import set_batch
from tests.models import names_of, operators, parse, shapes_of
from tests.oracle import run
from tests.real_models import corpus, real
from tests.runner import apply_reporting, apply_step
from tests.steps.references import assert_follows_reference

IMAGENET = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def echo(shape="1,3,6,8", element="float", opset=17, ir=8):
    """A model that shows what it is given."""
    return parse(f"g ({element}[{shape}] x) => (float[{shape}] y) {{ y = Cast<to=1>(x) }}", opset, ir)


def frames(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def by_opencv(frame, height, width):
    return cv2.resize(frame.astype(np.float32), (width, height)).reshape(height, width, -1)


def outputs(source, feeds, tolerance=1e-5, **parameters):
    result = apply_step(preprocess, source, **parameters)
    return assert_follows_reference(preprocess, source, result, feeds, tolerance, **parameters)


@pytest.mark.parametrize("frame", [(6, 8), (12, 16), (17, 11), (3, 5), (1, 1), (480, 640)])
@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("opset", [9, 11, 19])
def test_does_what_opencv_does(frame, free, opset):
    pixels = frames(2, *frame, 3)
    size = ["height", "width"] if free else frame
    source = echo("n,3,6,8" if free else "2,3,6,8", opset=opset)
    y = outputs(source, {"x": pixels}, size=size, swap_channels=True, **IMAGENET)["y"]
    rgb = np.stack([by_opencv(cv2.cvtColor(each, cv2.COLOR_BGR2RGB), 6, 8) for each in pixels])
    np.testing.assert_allclose(y, ((rgb / 255 - IMAGENET["mean"]) / IMAGENET["std"]).transpose(0, 3, 1, 2), atol=5e-4)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("size", [(6, 8), (9, 5)])
@pytest.mark.parametrize(
    ("shape", "channels", "to_model"),
    [
        ("1,6,8,3", 3, lambda image: image[None]),
        ("1,1,6,8", 1, lambda image: image.transpose(2, 0, 1)[None]),
        ("1,6,8,1", 1, lambda image: image[None]),
        ("1,4,6,8", 4, lambda image: image.transpose(2, 0, 1)[None]),
        ("3,6,8", 3, lambda image: image.transpose(2, 0, 1)),
    ],
)
def test_finds_the_models_layout(shape, channels, to_model, size, layout, dtype):
    frame, mean = frames(*size, channels), [10.0, 20.0, 30.0, 40.0][:channels]
    fed = (frame if layout == "nhwc" else frame.transpose(2, 0, 1)).astype(dtype)
    feeds = {"x": fed[None] if shape.count(",") == 3 else fed}
    y = outputs(echo(shape), feeds, size=size, layout=layout, dtype=dtype, swap_channels=True, mean=mean)["y"]
    order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[channels]
    np.testing.assert_allclose(y, to_model(by_opencv(frame, 6, 8)[..., order] - mean), atol=1e-3)


def test_resizes_only_the_axes_that_the_model_fixes():
    assert outputs(echo("n,3,6,w"), {"x": frames(2, 9, 7, 3)}, size=["h", "w"])["y"].shape == (2, 3, 6, 7)
    result = apply_step(preprocess, echo("n,3,h,w"))
    assert operators(result.graph) == ["Cast", "Transpose", "Cast"]
    assert shapes_of(result.graph.input) == {"x": ["n", "h", "w", 3]}


def test_model_layout_settles_other_numbers_of_channels():
    assert outputs(echo("1,3,5,6"), {"x": frames(1, 3, 5, 6)}, model_layout="nhwc")["y"].shape == (1, 3, 5, 6)
    assert outputs(echo("1,c,5,6"), {"x": frames(1, 5, 6, 3)}, model_layout="nchw", **IMAGENET)["y"].shape[1] == 3


def test_feeds_an_fp16_model():
    y = outputs(echo(element="float16"), {"x": frames(1, 6, 8, 3)}, 1e-3, scale=1 / 255)["y"]
    np.testing.assert_allclose(y, frames(1, 6, 8, 3).transpose(0, 3, 1, 2) / 255, atol=1e-3)


@pytest.mark.parametrize(("element", "mean"), [("uint8", 0), ("int8", 128)])
def test_rounds_for_a_model_that_takes_integers(element, mean):
    frame = frames(12, 16, 3)
    y = outputs(echo("1,6,8,3", element), {"x": frame[None]}, size=[12, 16], mean=mean)["y"]
    np.testing.assert_array_equal(y[0] + mean, cv2.resize(frame, (8, 6)))


def test_keeps_other_inputs_subgraphs_and_names():
    source = parse(
        """g (bool c, float[1,3,2,2] x, float[1] w = {2}) => (float[1,3,2,2] y) {
            frames = Mul(x, w)
            y = If(c) <then_branch = a () => (float[1,3,2,2] p) { p = Add(x, frames) },
                       else_branch = b () => (float[1,3,2,2] q) { q = Neg(x) }> }"""
    )
    parameters = {"input": "x", "name": "frames", "scale": 0.5}
    assert names_of(apply_step(preprocess, source, **parameters).graph.input) == ["c", "frames", "w"]
    y = outputs(source, {"c": np.array(True), "frames": frames(1, 2, 2, 3)}, **parameters)["y"]
    np.testing.assert_array_equal(y, frames(1, 2, 2, 3).transpose(0, 3, 1, 2) * 1.5)


def test_raises_an_old_opset_only_to_resize():
    source = parse("g (float[1,3,4,4] x, float[1] w = {2}) => (float[1,3,4,4] y) { y = Mul(x, w) }", 8, 3)
    assert apply_step(preprocess, source, **IMAGENET).opset_import[0].version == 8
    assert "raised the opset from 8 to 11" in apply_reporting(preprocess, source, size=[8, 8])[1].changed[0]
    outputs(source, {"x": frames(1, 8, 8, 3)}, size=[8, 8])


@pytest.mark.parametrize("size", [3, "n"])
def test_a_batch_can_be_set_afterwards(size):
    source = apply_step(preprocess, echo(), size=["h", "w"], **IMAGENET)
    result = apply_step(set_batch, source, size=size)
    assert shapes_of(result.graph.output) == {"y": [size, 3, 6, 8]}
    assert_follows_reference(set_batch, source, result, {"x": frames(3, 7, 9, 3)}, size=size)


@pytest.mark.parametrize(
    ("source", "parameters", "message"),
    [
        (echo("1,64"), {}, "is no image"),
        (echo("1,6,8,8"), {}, "set model_layout"),
        (echo(), {"input": "xx"}, 'did you mean "x"'),
        (echo(), {"name": "y"}, 'already has an input or output "y"'),
        (echo(), {"mean": [1, 2]}, "mean has 2 numbers"),
        (echo(), {"std": []}, "std has 0 numbers"),
        (echo("1,1,6,8"), IMAGENET, "mean has 3 numbers"),
        (echo(), {"std": [1, 0, 1]}, "other than 0"),
        (echo(), {"scale": float("nan")}, "finite"),
        (echo(element="int8"), {}, "into 0 to 255, .* is int8"),
        (echo(element="int8"), {"dtype": "float32"}, "into 0 to 255, .* is int8"),
        (echo(element="uint8"), {"mean": 128}, "into -128 to 127"),
        (echo(element="uint8"), {"scale": 1 / 255}, "into 0 to 1,"),
        (echo(element="float16"), {"std": 1e-3}, "numbers up to 65504"),
        (echo(), {"crop_fraction": 0.9}, 'together with fit = "crop"'),
        (echo(), {"fit": "crop", "crop_fraction": 0}, "above 0"),
        (echo("1,3,h,w"), {"fit": "letterbox"}, "set_input_shapes"),
        (echo(), {"size": [0, 4]}, "cannot work with size"),
        (echo("n,3,6,8"), {"size": ["n", 4]}, "cannot work with size"),
        (parse("g (float[1] a, float[1] b) => (float[1] y) { y = Add(a, b) }"), {}, 'set input to "a" or "b"'),
    ],
)
def test_refuses(source, parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(preprocess, source, **parameters)


@pytest.mark.slow
def test_ultraface_finds_the_face_in_a_bgr_frame():
    photo = np.load(corpus("models/ssd-postprocess-cases.npz"))["input"][:1]
    source = onnx.load(real("ultraface-rfb-320"))
    found = outputs(source, {"input": photo[..., ::-1]}, 1e-4, size=["h", "w"], swap_channels=True, mean=127, std=128)
    best = found["scores"][0, :, 1].argmax()
    assert found["scores"][0, best, 1] > 0.99
    np.testing.assert_allclose(found["boxes"][0, best], [0.35, 0.12, 0.52, 0.34], atol=0.02)


@pytest.mark.slow
def test_the_digit_classifier_keeps_its_accuracy_on_raw_images():
    digits = np.load(corpus("models/digits.npz"))
    batched = apply_step(set_batch, real("digits-cnn"), size="n")
    result = apply_step(preprocess, batched, scale=1 / 255, mean=0.3, std=0.4)
    assert (run(result, {"image": digits["images"][..., None]})["logits"].argmax(1) == digits["labels"]).sum() == 597


def by_pillow(frame, height, width, fit, crop_fraction, interpolation):
    image, resample = Image.fromarray(frame), Image.Resampling[interpolation.upper()]
    if fit == "stretch":
        return np.array(image.resize((width, height), resample))
    if fit == "crop":
        ratio = max(int(height / crop_fraction) / image.height, int(width / crop_fraction) / image.width)
        image = image.resize([int(side * ratio + 1e-6) for side in image.size], resample)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return np.array(image.crop((left, top, left + width, top + height)))
    ratio = min(height / image.height, width / image.width)
    image = image.resize([int(side * ratio + 0.5) for side in image.size], resample)
    canvas = Image.new("RGB", (width, height), (114, 114, 114))
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return np.array(canvas)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize(("fit", "crop_fraction"), [("stretch", 1), ("crop", 0.875), ("letterbox", 1)])
@pytest.mark.parametrize(
    ("frame", "size", "backend"),
    [((37, 91), (37, 91), None), ((9, 5), ("h", "w"), None), ((91, 37), ("h", "w"), "onnxruntime")],
)
def test_fits_a_frame_as_pillow_does(frame, size, backend, fit, crop_fraction, interpolation):
    pixels, fitting = frames(1, *frame, 3), {"fit": fit, "crop_fraction": crop_fraction, "interpolation": interpolation}
    y = outputs(echo("1,3,14,16"), {"x": pixels}, 0.006 if backend else 1e-4, size=size, backend=backend, **fitting)[
        "y"
    ]
    np.testing.assert_allclose(y[0].transpose(1, 2, 0), by_pillow(pixels[0], 14, 16, **fitting), atol=1.2)


@pytest.mark.parametrize(("backend", "first"), [("onnxruntime", "Resize"), ("tensorrt", "Cast"), (None, "Cast")])
def test_a_large_frame_is_shrunk_before_it_is_widened_where_the_runtime_can(backend, first):
    result = apply_step(preprocess, echo("1,3,24,32"), size=[480, 640], backend=backend)
    assert operators(result.graph)[0] == first
    frame = frames(480, 640, 3)
    y = run(result, {"x": frame[None]})["y"]
    np.testing.assert_allclose(y[0].transpose(1, 2, 0), cv2.resize(frame, (32, 24)), atol=1)
