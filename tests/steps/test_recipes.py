"""The manifests of docs/recipes.md, built by the real doit from real exports, against results from outside ONNX."""

import numpy as np
import onnx
import pytest
import tomli
import tomlkit

from tests.helpers import REPOSITORY
from tests.models import mentioned, parse, shapes_of, with_noise
from tests.oracle import run, run_as_declared, values_of
from tests.pages import blocks_of
from tests.real_models import EXPORTS, corpus, minilm_path
from tests.steps.detectors import by_opencv

HEAD = "dfl/Transpose dfl/Softmax dfl/conv/Conv dfl/Reshape_1 Slice Slice_1 Sub Add_1 Sub_1 Concat_4 Mul_2 Sigmoid"
TF2ONNX_NAMES = {
    "concat": "concat_prequant",
    "convert_scores": "convert_scores_prequant_relu_TFL_RELU__38:0",
    "anchors": "anchors_dequant__99",
}


@pytest.fixture(scope="module")
def reference():
    return np.load(corpus("models/reference-outputs.npz"))


def build(zoo, name, source, **changed):
    """Returns each target's model, and its equivalence verdict."""
    manifests = [tomli.loads(b.text) for b in blocks_of(REPOSITORY / "docs/recipes.md") if b.language == "toml"]
    (model,) = [manifest["models"][name] for manifest in manifests if name in manifest["models"]]
    zoo.manifest(tomlkit.dumps({"models": {name: model | {"source": {"path": str(source)}} | changed}}))
    zoo.doit()
    entries = zoo.json("dist/index.json")["artifacts"]
    models = {entry["target"]: zoo.model(f"dist/{entry['path']}/model.onnx") for entry in entries}
    return models, {entry["verdicts"]["equivalence"] for entry in entries}


def image(reference, name):
    return reference[f"{name}_input"].astype(np.float32) / 255


@pytest.mark.parametrize("file", ["faster-rcnn-uint8", "faster-rcnn-uint8-slice"])
@pytest.mark.slow
def test_faster_rcnn_has_no_uint8_and_the_same_detections(zoo, reference, file):
    source = corpus(f"models/{file}.onnx")
    models, verdicts = build(zoo, "fasterrcnn12", source, verify={"shapes": {"image": [3, 96, 128]}})
    assert verdicts == {"identical"}
    assert "UINT8" not in set(mentioned(onnx.shape_inference.infer_shapes(models["tensorrt"])))
    feeds = {"image": image(reference, "faster_rcnn")}
    before, after = run(source, feeds), run(models["tensorrt"], feeds)
    for name, tolerance in (("boxes", 2e-3), ("labels", 0), ("scores", 1e-4)):
        np.testing.assert_array_equal(after[name], before[name], strict=True)
        np.testing.assert_allclose(after[name], reference[f"faster_rcnn_{name}"], rtol=0, atol=tolerance)


@pytest.mark.slow
def test_the_yolo_variants_differ_only_in_their_outputs(zoo, reference):
    source = onnx.load(corpus("models/yolo11n.onnx"))
    models, verdicts = build(zoo, "yolo11n", corpus("models/yolo11n.onnx"))
    outputs = {
        target.removeprefix("onnx-"): [value.name for value in model.graph.output] for target, model in models.items()
    }
    inner = outputs["first"][1:]
    assert verdicts == {"identical"} and len(set(inner)) == 7
    assert outputs == {
        "alone": ["output0"],
        "first": ["output0", *inner],
        "last": [*inner, "output0"],
        "twice": ["output0", "output0_identity"],
        "head": [*(f"/model.23/{node}_output_0" for node in HEAD.split()), "output0"],
    }
    feeds = {"images": image(reference, "yolo11n")}
    expected = values_of(source, feeds, [*inner, *outputs["head"]])
    for target, model in models.items():
        assert model.graph.node[:320] == source.graph.node[:] and len(model.graph.node) == 320 + (target == "twice")
        for name, array in run_as_declared(model, feeds).items():
            np.testing.assert_array_equal(array, expected[name.removesuffix("_identity")], strict=True)
    np.testing.assert_allclose(expected["output0"][:, :4], reference["yolo11n_output"][:, :4], rtol=0, atol=0.02)
    np.testing.assert_allclose(expected["output0"][:, 4:], reference["yolo11n_output"][:, 4:], rtol=0, atol=2e-4)


@pytest.mark.slow
def test_a_matrix_gives_27_variants_that_share_their_shapes(zoo):
    text = """g (float[n, 3, h, w] images) => (float[n, 4] y) <int64 first = {0}> {
        row = Gather<axis=2>(images, first)  a = Gather<axis=2>(row, first)  y = MatMul(a, m) }"""
    models, _ = build(zoo, "detector", zoo.save("m.onnx", with_noise(parse(text), m=(3, 4))))
    assert len(models) == 27 and len(list((zoo.root / "build/detector").glob("*set_input_shapes.onnx"))) == 9
    assert shapes_of(models["ort-4-640-int8"].graph.input) == {"images": [4, 3, 640, 640]}


@pytest.mark.slow
def test_yolo_depth_loses_its_log_and_nothing_is_left_dead(zoo, reference):
    models, verdicts = build(zoo, "depth", corpus("models/yolo-depth.onnx"))
    graph = models["ax637"].graph
    assert verdicts == {"close"} and len(graph.node) == 327 and "Log" not in {node.op_type for node in graph.node}
    assert {tensor.name for tensor in graph.initializer} <= {name for node in graph.node for name in node.input}
    depth = run(models["ax637"], {"images": image(reference, "yolo_depth")})["output0"]
    np.testing.assert_allclose(depth, reference["yolo_depth_output"], rtol=5e-4)


def test_jasper_takes_three_or_four_axes_in_opencv(zoo, reference):
    cv2 = pytest.importorskip("cv2")
    models, verdicts = build(zoo, "jasper", corpus("models/jasper-fp16.onnx"))
    assert verdicts == {"close"} and "FLOAT16" not in set(mentioned(models["opencv"]))
    features = reference["jasper_input"].astype(np.float32)
    for fed in (features, features[..., None]):
        network = cv2.dnn.readNetFromONNX(str(zoo.root / "dist/jasper/opencv/model.onnx"))
        network.setInput(fed)
        np.testing.assert_allclose(network.forward(), reference["jasper_output"], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_ssd_detects_what_tflite_does(zoo):
    recorded, exported = np.load(corpus("models/ssd-postprocess-cases.npz")), corpus("models/ssd-mobilenet-v1.onnx")
    model = onnx.load(exported)
    for names in (listed for node in model.graph.node for listed in (node.input, node.output)):
        names[:] = [TF2ONNX_NAMES.get(name, name) for name in names]
    for tensor in model.graph.initializer:
        tensor.name = TF2ONNX_NAMES.get(tensor.name, tensor.name)
    models, verdicts = build(zoo, "ssd", zoo.save("ssd.onnx", model))
    assert verdicts <= {"identical", "close"}
    assert models["tensorrt"].graph.node[-1].op_type == "EfficientNMS_TRT"
    assert models["tflite_plugin"].graph.node[-1].op_type == "TFLiteNMS_TRT"
    for photo, pixels in enumerate(recorded["input"]):
        found = run(models["onnxruntime"], {"normalized_input_image_tensor": pixels[None]})
        for part in ("boxes", "scores", "classes"):
            np.testing.assert_allclose(found[f"nmsed_{part}"][0], recorded[f"fast_{part}"][photo], rtol=0, atol=1e-4)


def test_the_digit_classifier_takes_all_its_images_at_once(zoo):
    digits = np.load(corpus("models/digits.npz"))
    models, verdicts = build(zoo, "digits", corpus("models/digits-cnn.onnx"))
    assert verdicts <= {"identical", "close"}
    found = run_as_declared(models["onnxruntime"], {"image": digits["images"][..., None]})
    assert (found["digit"] == digits["labels"]).sum() == 597


@pytest.mark.slow
def test_minilm_gives_sentence_embeddings(zoo):
    models, verdicts = build(zoo, "minilm", minilm_path())
    assert verdicts <= {"identical", "close"}
    declared = tomli.loads((REPOSITORY / "models.toml").read_text())["models"]["minilm"]["targets"]["embeddings"]
    assert declared == tomli.loads((zoo.root / "models.toml").read_text())["models"]["minilm"]["targets"]["embeddings"]
    padded = EXPORTS["minilm"]
    found = run_as_declared(models["embeddings"], {name: array.astype(np.int32) for name, array in padded.items()})
    for row, length in enumerate(padded["attention_mask"].sum(1)):
        alone = run(minilm_path(), {name: array[row : row + 1, :length] for name, array in padded.items()})
        mean = alone["last_hidden_state"][0].mean(0)
        np.testing.assert_allclose(found["embedding"][row], mean / np.linalg.norm(mean), atol=1e-5)


@pytest.mark.slow
def test_yolo_goes_from_bgr_frames_to_the_boxes_that_opencv_finds(zoo):
    cv2 = pytest.importorskip("cv2")
    source = corpus("models/yolo11n.onnx")
    models, verdicts = build(zoo, "camera", source)
    assert verdicts <= {"identical", "close"}
    assert models["tensorrt"].graph.node[-1].op_type == "EfficientNMS_TRT"
    photos = np.load(corpus("models/ssd-postprocess-cases.npz"))["input"]
    resize, counts = next(node for node in models["onnxruntime"].graph.node if node.op_type == "Resize"), []
    for batch, size in ((4, (640, 480)), (1, (200, 360))):
        frames = np.stack([cv2.resize(photo[..., ::-1], size) for photo in photos[:batch]])
        found = run_as_declared(models["onnxruntime"], {"frames": frames})
        for index, frame in enumerate(frames):
            # Random weights amplify a grey level, so the oracle goes on from the same bytes.
            resized = values_of(models["onnxruntime"], {"frames": frame[None]}, resize.output)[resize.output[0]][0]
            np.testing.assert_allclose(resized, cv2.resize(frame.astype(np.float32), (320, 320)), atol=1.5)
            blob = cv2.dnn.blobFromImage(resized, 1 / 255, swapRB=True)
            boxes, scores, classes = by_opencv(run(source, {"images": blob})["output0"][0], 0.25, 0.45, 100)
            counts.append(count := found["num_detections"][index, 0])
            assert count == len(boxes) and not found["nmsed_scores"][index, count:].any()
            np.testing.assert_allclose(found["nmsed_scores"][index, :count], scores, atol=1e-3)
            # Scores that differ only by rounding may change places.
            ours = np.column_stack([found["nmsed_boxes"][index, :count], found["nmsed_classes"][index, :count]])
            assert all(np.abs(ours - row).max(1).min() < 0.5 for row in np.column_stack([boxes, classes]))
    assert [count > 0 for count in counts] == [True, False, True, True, True]  # also a frame with nothing in it
