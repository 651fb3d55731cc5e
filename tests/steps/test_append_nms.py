import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.graph.interface import count_operators
from pipeline.onnx_io import walk
from pipeline.steps.append_nms import append_nms
from tests.oracle import run, values_of
from tests.real_models import corpus, real
from tests.runner import apply_reporting, apply_step
from tests.steps.detectors import (
    KINDS,
    OUTPUTS,
    RECORDED_CASES,
    SCALES,
    assert_same_detections,
    detector,
    interface,
    kernel_results,
    random_head,
    recorded_parameters,
)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(("cases", "empty"), [(25, 2), pytest.param(150, 20, marks=pytest.mark.slow)])
def test_equals_the_kernel_on_random_cases(per_class, cases, empty):
    counts = []
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        batch, count, width = (int(rng.integers(1, limit)) for limit in (4, 40, 6))
        ties = seed % 2 == 0
        parameters = {
            "per_class": per_class,
            "max_detections": int(rng.choice([1, 3, 10, 50])),
            # Which of two equal classes of one anchor comes first is unspecified in the fast mode.
            "max_classes_per_detection": 1 if ties and not per_class else int(rng.choice([1, 1, 2, 7])),
            "iou_threshold": float(rng.choice([0.1, 0.5, 1.0])),
            "score_threshold": float(rng.choice([0, 0.25, 0.5, 0.875, 1.0, 1.5])),
            "background_label_id": int(rng.integers(-1, width)) if width > 1 else -1,
        } | {name: float(rng.choice([3, 5, 10])) for name in SCALES}
        b, n = ("B", "N") if seed % 3 == 0 else (batch, count)
        model = detector(f"{b}, {n}, 4", f"{b}, {n}, {width}", f"{n}, 4", opset=int(rng.choice([11, 12, 13, 18, 23])))
        feeds = random_head(rng, batch, count, width, ties)
        expected = kernel_results(feeds, **parameters)
        assert_same_detections(run(apply_step(append_nms, model, **parameters), feeds), expected)
        counts += expected["num_detections"].ravel().tolist()
    assert counts.count(0) > empty and max(counts) > 20


def test_the_regular_mode_keeps_at_most_a_hundred_of_a_class():
    feeds = random_head(np.random.default_rng(0), 1, 130, 2)
    parameters = {"per_class": True, "max_detections": 120, "iou_threshold": 1.0, "score_threshold": 0.0}
    results = run(apply_step(append_nms, detector("1, 130, 4", "1, 130, 2", "130, 4"), **parameters), feeds)
    assert results["num_detections"] == 100
    assert_same_detections(results, kernel_results(feeds, **parameters))


@pytest.mark.parametrize(("threshold", "count"), [(0.5, 3), (0.49, 2)])
def test_an_overlap_at_the_threshold_and_a_box_without_area_stay(threshold, count):
    feeds = {
        "concat": np.zeros((1, 3, 4), np.float32),
        "convert_scores": np.float32([[[0, 0.9], [0, 0.8], [0, 0.7]]]),
        "anchors": np.float32([[0.5, 0.5, 1, 1], [0.25, 0.5, 0.5, 1], [0.5, 0.5, 0, 0]]),
    }
    results = run(apply_step(append_nms, detector("1, 3, 4", "1, 3, 2", "3, 4"), iou_threshold=threshold), feeds)
    assert results["num_detections"] == count
    assert_same_detections(results, kernel_results(feeds, iou_threshold=threshold))


@pytest.mark.parametrize(("element", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
@pytest.mark.parametrize("anchor_axes", [(12, 4), (1, 12, 4), (2, 12, 4)])
def test_takes_every_form_of_the_three_tensors(element, dtype, anchor_axes):
    rng = np.random.default_rng(1)
    feeds = random_head(rng, 2, 12, 3)
    feeds["concat"] = feeds["concat"].reshape(2, 12, 1, 4)
    feeds["convert_scores"] = feeds["convert_scores"].reshape(2, 12, 3, 1)
    feeds["anchors"] = feeds["anchors"] * rng.uniform(0.9, 1.1, anchor_axes)
    feeds = {name: array.astype(dtype) for name, array in feeds.items()}
    model = apply_step(append_nms, detector("B, 12, 1, 4", "B, 12, 3, 1", str(anchor_axes)[1:-1], element))
    assert_same_detections(run(model, feeds), kernel_results(feeds))


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("score_threshold", [0.5, 2.0])
def test_openvino_gives_the_same_detections(per_class, score_threshold, tmp_path):
    openvino = pytest.importorskip("openvino")
    parameters = {"per_class": per_class, "score_threshold": score_threshold}
    onnx.save(apply_step(append_nms, detector("2, 12, 4", "2, 12, 3"), **parameters), tmp_path / "m.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    feeds = random_head(np.random.default_rng(2), 2, 12, 3)
    results = compiled(feeds)
    assert_same_detections({name: results[name] for name in OUTPUTS}, kernel_results(feeds, **parameters))


@pytest.mark.parametrize("case", RECORDED_CASES)
def test_the_real_ssd_matches_the_recorded_kernel(case):
    recorded = np.load(corpus("models/ssd-postprocess-cases.npz"))
    parameters = recorded_parameters(recorded, case)
    columns = (recorded[f"{case}_{part}"] for part in ("count", "boxes", "scores", "classes"))
    expected = dict(zip(OUTPUTS, columns, strict=True))
    expected["num_detections"] = np.int32(expected["num_detections"]).reshape(4, 1)

    tail = apply_step(append_nms, detector("4, 1917, 4", "4, 1917, 91", "1917, 4"), **parameters)
    feeds = {"concat": recorded["box_encodings"], "convert_scores": recorded["class_scores"]}
    assert_same_detections(run(tail, feeds | {"anchors": recorded["anchors"]}), expected)

    if "100" not in case:  # far down the list, the order hangs on the last bits of this machine's convolutions
        whole = apply_step(append_nms, corpus("models/ssd-mobilenet-v1.onnx"), **parameters)
        results = run(whole, {"normalized_input_image_tensor": recorded["input"][:1]})
        assert_same_detections(results, {name: rows[:1] for name, rows in expected.items()}, score_tolerance=1e-4)


def test_the_sample_detects_on_noise_as_the_kernel_does():
    source = real("ssd")
    image = {"image": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)}
    results = run(apply_step(append_nms, source), image)
    assert results["num_detections"] >= 3
    assert_same_detections(results, kernel_results(values_of(source, image, ["concat", "convert_scores", "anchors"])))


@pytest.mark.parametrize("batch", [1, 3, "batch", None])
@pytest.mark.parametrize(
    ("kind", "rows", "classes"), [("onnx", 10, "float32"), ("tflite_trt", 5, "float32"), ("efficient_trt", 5, "int32")]
)
def test_outputs_have_the_batch_of_the_graph(kind, rows, classes, batch):
    source = detector(f"{batch or '?'}, 12, 4", f"{batch or '?'}, 12, 3")
    model, report = apply_reporting(append_nms, source, kind=kind, max_detections=5, max_classes_per_detection=2)
    assert interface(model) == [
        ("int32", [batch, 1]),
        ("float32", [batch, rows, 4]),
        ("float32", [batch, rows]),
        (classes, [batch, rows]),
    ]
    assert "Softsign" not in count_operators(model)
    assert any("ignores max_classes_per_detection" in line for line in report.warnings) == (kind != "onnx")


@pytest.mark.parametrize("first", KINDS)
def test_a_tail_with_the_same_output_names_is_replaced(first):
    twice, report = apply_reporting(append_nms, apply_step(append_nms, detector(), kind=first), max_detections=4)
    once = apply_step(append_nms, detector(), max_detections=4)
    feeds = random_head(np.random.default_rng(0), 1, 12, 3)
    assert_same_detections(run(twice, feeds), run(once, feeds))
    assert count_operators(twice) == count_operators(once)
    assert list(report.renamed) == OUTPUTS


def test_the_checks_are_told_about_the_tail():
    _, report = apply_reporting(append_nms, detector(), per_class=True)
    assert report.effects.parameters == {
        "kind": "onnx",
        "head": "ssd",
        "boxes": "concat",
        "scores": "convert_scores",
        "anchors": "anchors",
        "max_detections": 10,
        "max_classes_per_detection": 1,
        "iou_threshold": 0.6,
        "score_threshold": 0.1,
        "background_label_id": 0,
        "per_class": True,
        **SCALES,
    }


def test_num_classes_supplies_a_width_that_the_graph_does_not_tell():
    feeds = random_head(np.random.default_rng(0), 1, 12, 3)
    model = apply_step(append_nms, detector(scores="1, 12, C"), num_classes=3)
    assert_same_detections(run(model, feeds), kernel_results(feeds))


@pytest.mark.parametrize(
    ("shapes", "parameters", "message"),
    [
        ({}, {"boxes": "concat_1"}, 'did you mean "concat"'),
        ({}, {"num_classes": 2}, "includes the background: set it to 3"),
        ({"scores": "1, 12, C"}, {}, "set num_classes"),
        ({}, {"boxes": "convert_scores"}, r'the boxes "convert_scores" \[1, 12, 3\] do not have the shape'),
        ({"boxes": "1, 12, 2, 4"}, {}, "do not have the shape"),
        ({"anchors": "11, 4"}, {}, "number of anchors"),
        ({"scores": "2, 12, 3"}, {}, "batch size"),
        ({"anchors": "2, 12, 4"}, {}, "batch size"),
        ({}, {"background_label_id": 3}, "background_label_id = 3"),
        ({}, {"background_label_id": -2}, "background_label_id = -2"),
        ({"scores": "1, 12, 1"}, {}, "the scores have one column"),
        ({}, {"max_detections": 0}, "max_detections = 0"),
        ({}, {"max_detections": 2**40}, "from 1 to 1000000"),
        ({}, {"max_classes_per_detection": 0}, "max_classes_per_detection = 0"),
        ({}, {"iou_threshold": 0}, "above 0 and at most 1"),
        ({}, {"iou_threshold": 60}, "above 0 and at most 1"),
        ({}, {"score_threshold": float("nan")}, "finite"),
        ({}, {"h_scale": 0}, "h_scale = 0"),
        ({}, {"kind": "tflite_trt", "max_detections": 13}, "up to 12"),
        ({}, {"kind": "efficient_trt", "score_threshold": -1}, "0 or more"),
        ({"element": "uint8"}, {}, "dequantized"),
    ],
)
def test_refuses_what_does_not_fit(shapes, parameters, message):
    with pytest.raises(BuildError, match=message):
        apply_step(append_nms, detector(**shapes), **parameters)


def test_an_old_opset_is_raised():
    model, report = apply_reporting(append_nms, detector(opset=10))
    assert report.changed[0] == "raised the opset from 10 to 11 for NMS"
    feeds = random_head(np.random.default_rng(0), 1, 12, 3)
    assert_same_detections(run(model, feeds), kernel_results(feeds))


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("threshold", [0.1, -3e38])
def test_no_constant_is_infinite_which_litert_cannot_hold(per_class, threshold):
    parameters = {"per_class": per_class, "score_threshold": threshold}
    model = apply_step(append_nms, detector("1, 4, 4", "1, 4, 3", "4, 4"), **parameters)
    assert all(np.isfinite(onnx.numpy_helper.to_array(tensor)).all() for tensor in walk.tensors(model))
    feeds = random_head(np.random.default_rng(0), 1, 4, 3)
    assert_same_detections(run(model, feeds), kernel_results(feeds, **parameters))
