import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import Benchmark, default_session
from pipeline.measure.class_axis import ClassAxis
from tests.checks.chains import build
from tests.data.folders import save_image
from tests.models import parse, with_weights
from tests.real_models import corpus


def scored(folder, model, metric, data, **settings):
    chain, _ = build(folder, model)
    with default_session(chain.source) as session:
        return Benchmark(chain, Accuracy(data, metric, **settings)).score(session)


def cocos_map(path, detections):
    truth = COCO(path)
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def save_coco(path, sizes, objects, categories):
    images = [{"id": at, "file_name": name, "width": w, "height": h} for at, (name, (w, h)) in enumerate(sizes.items())]
    rows = [
        {"id": at, "area": row["bbox"][2] * row["bbox"][3], "iscrowd": 0} | row for at, row in enumerate(objects, 1)
    ]
    table = {"info": {}, "images": images, "annotations": rows, "categories": [{"id": each} for each in categories]}
    path.write_text(json.dumps(table))
    return str(path)


@pytest.mark.parametrize("form", ["coco", "yolo"])
@pytest.mark.parametrize("family", ["letterboxed pixels", "shares with y first"])
def test_map_is_pycocotools_whatever_the_detectors_conventions(tmp_path, form, family):
    """The detector always gives the same twelve boxes, and each image has some objects near them."""
    rng, categories = np.random.default_rng(0), [1, 4, 9] if form == "coco" else [0, 1, 2]
    boxes = np.hstack([rng.uniform(0, 1, (12, 2)) * [80, 30], rng.uniform(12, 30, (12, 2))])
    scores, classes = rng.uniform(0.05, 1, 12).astype(np.float32), np.arange(12) % 3
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    letterboxed = family == "letterboxed pixels"
    given = corners / 2 + [0, 16] * 2 if letterboxed else (corners / ([128, 64] * 2))[:, [1, 0, 3, 2]]
    model = parse(
        "g (float[1, 3, 64, 64] x) => (float[12, 4] b, float[12] s, int64[12] c)"
        "{ b = Identity(wb) s = Identity(ws) c = Identity(wc) }"
    )
    model = with_weights(model, wb=given.astype(np.float32), ws=scores, wc=classes)
    objects, found = [], []
    for image in range(4):
        save_image(tmp_path / f"val/{image}.png", np.zeros((64, 128, 3), np.uint8))
        rows = [
            {"image_id": image, "category_id": categories[c], "bbox": list(b)}
            for b, c in zip(boxes, classes, strict=True)
        ]
        found += [row | {"score": float(score)} for row, score in zip(rows, scores, strict=True)]
        own = [row | {"bbox": list(row["bbox"] + rng.uniform(0, 3, 4))} for row in rows if image and rng.random() < 0.7]
        objects += own
        lines = []
        for row in own:
            x, y, w, h = np.divide(row["bbox"], [128, 64] * 2)
            lines.append(f"{row['category_id']} {x + w / 2} {y + h / 2} {w} {h}\r\n")
        (tmp_path / "yolo").mkdir(exist_ok=True)
        (tmp_path / f"yolo/{image}.txt").write_text("".join(lines))
    objects[0]["iscrowd"] = int(form == "coco")
    path = save_coco(tmp_path / "i.json", {f"val/{at}.png": (128, 64) for at in range(4)}, objects, categories)
    annotations, fit = path if form == "coco" else str(tmp_path / "yolo"), "letterbox" if letterboxed else "stretch"
    data = ImageFolder("val", str(tmp_path / "val"), annotations=annotations, fit=fit)
    score = scored(tmp_path, model, "map", data, boxes="b", scores="s", classes="c")
    assert 0.1 < score.source == score.artifact == pytest.approx(cocos_map(path, found), abs=1e-9)

    if form == "coco":
        save_image(tmp_path / "val/new.png", np.zeros((64, 128, 3), np.uint8))
        with pytest.raises(BuildError, match=r'has nothing for "new\.png"'):
            scored(tmp_path, model, "map", data, boxes="b", scores="s", classes="c")


@pytest.mark.slow
def test_map_of_a_trained_ssd_is_pycocotools(zoo):
    """The annotations are model-labelled: the SSD's confident detections on the mirrored photos, mirrored back."""
    model, photos = corpus("models/ssd-mobilenet-v1.onnx"), corpus("photos")
    session = onnxruntime.InferenceSession(model)

    def detections(image, number):
        pixels = np.asarray(image.convert("RGB").resize((300, 300), Image.Resampling.BILINEAR))[None]
        boxes, classes, scores, count = (each[0] for each in session.run(None, {session.get_inputs()[0].name: pixels}))
        corners = boxes[: int(count), [1, 0, 3, 2]].astype(float) * (image.size * 2)
        for (left, top, right, bottom), category, score in zip(corners, classes, scores, strict=False):
            box = [left, top, right - left, bottom - top]
            yield {"image_id": number, "category_id": int(category) + 1, "bbox": box, "score": float(score)}

    sizes, objects, found = {}, [], []
    for number, path in enumerate(sorted(photos.glob("*.jpg"))):
        with Image.open(path) as image:
            sizes[path.name] = image.size
            found += detections(image, number)
            for row in detections(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), number):
                row["bbox"][0] = image.width - row["bbox"][0] - row["bbox"][2]
                objects += [row] if row["score"] > 0.45 else []
    expected = cocos_map(save_coco(zoo.root / "instances.json", sizes, objects, range(1, 91)), found)
    zoo.manifest(
        f"""
        data.street = {{ images = '{photos}', annotations = "instances.json" }}
        [models.ssd]
        source = {{ path = '{model}' }}
        accuracy = {{ inputs = "data:street", metric = "map", max_drop = 0.01 }}
        targets.onnxruntime = {{ verify = false }}
        """
    )
    zoo.doit()
    record = zoo.json("dist/ssd/onnxruntime/checks.json")["accuracy"]
    assert 0.2 < record["source"] == record["artifact"] == pytest.approx(expected, abs=1e-9)


def jaccard(truth, given):
    kept = truth != 255
    truth, given = truth[kept], given[kept]
    classes = np.union1d(truth, given)
    return np.mean(
        [np.sum((truth == each) & (given == each)) / np.sum((truth == each) | (given == each)) for each in classes]
    )


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("float[1, 3, 8, 12] y", "y = Identity(x)"),
        ("float[1, 8, 12, 3] y", "y = Transpose<perm = [0, 2, 3, 1]>(x)"),
        ("int64[1, 1, 8, 12] y", "y = ArgMax<axis = 1>(x)"),
        ("float[1, 3, 4, 6] y", "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)"),
    ],
)
def test_miou_is_over_all_pixels_that_have_a_class(tmp_path, output, body):
    rng = np.random.default_rng(0)
    photos = rng.integers(0, 256, (3, 8, 12, 3), np.uint8)
    masks = np.where(rng.random((3, 8, 12)) < 0.8, photos.argmax(-1), rng.choice([0, 255], (3, 8, 12))).astype(np.uint8)
    for number in range(3):
        save_image(tmp_path / f"val/{number}.bmp", photos[number])
        save_image(tmp_path / f"masks/{number}.png", masks[number])
    logits = photos.astype(np.float32)
    if "Pool" in body:
        small = logits.reshape(3, 4, 2, 6, 2, 3).mean((2, 4)).transpose(0, 3, 1, 2)
        planes = [
            [Image.fromarray(plane).resize((12, 8), Image.Resampling.BILINEAR) for plane in each] for each in small
        ]
        logits = np.array(planes).transpose(0, 2, 3, 1)
    model = parse(f"g (float[1, 3, 8, 12] x) => ({output}) {{ {body} }}")
    data = ImageFolder("val", str(tmp_path / "val"), annotations=str(tmp_path / "masks"))
    assert scored(tmp_path, model, "miou", data).artifact == pytest.approx(jaccard(masks, logits.argmax(-1)))
    assert scored(tmp_path, model, "miou", ImageFolder("val", data.path)).artifact == 1


@pytest.mark.slow
def test_miou_runs_through_all_parts(zoo):
    photo = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    mask = np.where(np.arange(12) < 9, photo.argmin(-1), 0).astype(np.uint8)
    save_image(zoo.root / "val/a.png", photo)
    save_image(zoo.root / "masks/a.png", mask)
    zoo.save("body.onnx", parse("g (float[1, 3, 8, 12] x) => (float[1, 3, 8, 12] f) { f = Neg(x) }"))
    zoo.save("head.onnx", parse("g (float[1, 3, 8, 12] f) => (float[1, 3, 8, 12] y) { y = Add(f, f) }"))
    zoo.manifest(
        """
        data.val = { images = "val", annotations = "masks" }
        [models.m]
        parts = { head.source.path = "head.onnx", body.source.path = "body.onnx" }
        verify.inputs = "data:val"
        accuracy = { inputs = "data:val", metric = "miou", max_drop = 0 }
        targets.onnxruntime.parts = { body.steps = ["preprocess"], head.steps = ["to_fp16"] }
        """
    )
    assert zoo.doit().with_status("ran", "accuracy") == ["accuracy:m:onnxruntime"]
    record = zoo.json("dist/m/onnxruntime/checks.json")["accuracy"]
    assert record["source"] == record["artifact"] == pytest.approx(jaccard(mask, photo.argmin(-1)))


def test_a_mask_in_black_and_white_has_two_classes_and_is_fitted_like_its_photo(tmp_path):
    mask = np.repeat([[0, 0, 0, 255, 255, 255, 255, 255]], 4, 0).astype(np.uint8)
    save_image(tmp_path / "masks/a.png", mask)
    save_image(tmp_path / "val/a.png", np.roll(mask, 1, 1) & mask)
    model = parse("g (float[1, 1, 8, 8] x) => (float[1, 1, 8, 8] y) { y = Identity(x) }")
    data = ImageFolder("val", str(tmp_path / "val"), annotations=str(tmp_path / "masks"), fit="letterbox", mean=(9,))
    assert scored(tmp_path, model, "miou", data).artifact == pytest.approx((3 / 4 + 4 / 5) / 2)


@pytest.mark.parametrize(
    ("shape", "fed", "declared", "axis"),
    [
        ((1, 21, 64, 48), (1, 3, 512, 384), None, 1),
        ((1, 33, 25, 21), (1, 513, 385, 3), None, 3),
        ((1, 150, 16, 16), (1, 3, 64, 64), None, 1),
        ((21, 16, 16), (3, 16, 16), None, 0),
        ((1, 7, 9), (1, 7), None, 2),
        ((1, 5, 100), (1, 2, 100), None, 1),
        ((1, 49, 32), (1, 16000), ("n", "frames", 32), 2),
        ((1, 16, 16, 16), (1, 3, 16, 16), None, None),
        ((1, 49, 32), (1, 16000), None, None),
    ],
)
def test_the_axis_of_classes_is_known_or_asked_for(shape, fed, declared, axis):
    finder, wide = ClassAxis("y", None, declared, [fed]), [at for at, size in enumerate(shape) if size > 1]
    if axis is not None:
        assert finder.of(shape, wide) == axis
    else:
        with pytest.raises(BuildError, match="class_axis = 1 or"):
            finder.of(shape, wide)
