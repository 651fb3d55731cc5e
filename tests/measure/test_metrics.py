import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy
from pipeline.measure.metrics import new_metric

NAN = float("nan")


def measured(metric, samples, function=None, **settings):
    """`samples` holds a result, the source's and a label for each. A bare value is the output "y"."""

    def outputs(value):
        return {name: np.array(each) for name, each in (value if isinstance(value, dict) else {"y": value}).items()}

    judge = new_metric(Accuracy("", metric, **settings), outputs(samples[0][0]), function)
    for number, (result, source, label) in enumerate(samples):
        judge.add(f"s{number}", outputs(result), outputs(source), None if label is None else np.array(label))
    return judge


@pytest.mark.parametrize("offset", [0, -30])
def test_a_cosine_that_a_constant_result_reaches_is_doubted(offset):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((32, 100)) + offset

    def scored(results):
        metric = measured("cosine", [(ours, theirs, None) for ours, theirs in zip(results, logits, strict=True)])
        return metric.scores()[1], metric.doubt

    for useless in (np.broadcast_to(logits.mean(0), logits.shape), logits[::-1]):
        score, doubt = scored(useless)
        assert (score > 0.99) == bool(offset) and "one result for every sample" in doubt
    assert not scored(logits + rng.standard_normal(logits.shape) / 5)[1]


def test_a_cosine_is_not_doubted_on_few_samples_on_several_sizes_or_if_it_is_perfect():
    few, ragged = [([1, 2.1], [1, 2], None)] * 7, [([1.1] + [1] * n, [1] + [1] * n, None) for n in range(1, 9)]
    for samples in (few, ragged, [([1, 2], [1, 2], None)] * 8):
        metric = measured("cosine", samples)
        assert metric.scores()[1] > 0.99 and not metric.doubt


def test_top1_counts_right_classes_and_blames_what_the_source_had_right_first():
    cat, dog = [[0.9, 0.1]], [[0.2, 0.8]]
    metric = measured("top1", [(dog, dog, 0), (cat, cat, 0), (cat, dog, 1), ([[NAN, 0.0]], cat, 0)])
    assert metric.scores() == (0.75, 0.25)
    assert metric.worst() == [
        "s2: the artifact gives 0, the source 1, and the label is 1",
        "s3: the artifact gives NaN, the source 0, and the label is 0",
        "s0: the artifact gives 1, the source 1, and the label is 0",
    ]


@pytest.mark.parametrize(
    ("result", "source", "label", "scores"),
    [
        ([[[0.0, 1], [1, 0], [0, 1], [0, 1]]], [[[0.0, 1]] * 4], None, (1, 0.75)),
        ([[[[0.0]], [[1]], [[0]]]], [[[[1.0]], [[0]], [[0]]]], 1, (0, 1)),
        ([[[0.0, 1], [1, 0], [0, 0]]], [[[0.0, 0], [1, 0], [0, 1]]], [1, 2], (1, 0.5)),
        ([[0.0, 1, 0]], [[1.0, 0, 0]], [0, 1, 0], (0, 1)),
        ([7], [3], 7, (0, 1)),
        ([[7, 3]], [[3, 7]], 3, (1, 0)),
        (np.uint8([[3, 200]]), np.uint8([[200, 3]]), 1, (0, 1)),
        (["cat"], ["dog"], "cat", (0, 1)),
    ],
    ids=["rows", "trailing ones", "classes first", "one-hot", "arg max", "top k", "uint8 scores", "names"],
)
def test_top1_reads_outputs_as_models_give_them(result, source, label, scores):
    axis = {"class_axis": -1} if label is None else {}
    assert measured("top1", [(result, source, label)], **axis).scores() == scores


def test_chance_goes_by_the_answers_that_a_model_gives():
    cat, dog = [[0.9, 0.1]], [[0.2, 0.8]]
    always_cat = measured("top1", [(cat, cat, 0)] * 19 + [(cat, cat, 1)])
    assert always_cat.scores()[1] == 0.95 <= always_cat.useless
    right = measured("top1", [(cat, cat, 0)] * 19 + [(dog, dog, 1)])
    assert right.scores()[1] == 1 > right.useless and not right.doubt
    unlabelled = measured("top1", [(cat, cat, None)] * 8)
    assert unlabelled.scores() == (1, 1) and "the source always gives 0" in unlabelled.doubt


def test_cosine_is_the_mean_over_samples():
    inf = float("inf")
    samples = [([1.0, 1], [2.0, 0], None), ([3.0, -inf], [1.0, -inf], None), ([NAN, 1], [1.0, 1], None)]
    metric = measured("cosine", samples)
    assert metric.scores() == pytest.approx((1, (0.5**0.5 + 1 + 0) / 3))
    assert metric.worst() == ["s2: cosine 0.0000, since it has NaN or infinity", "s0: cosine 0.7071"]


def detections(*rows, count=None):
    table = np.array(rows, np.float32).reshape(1, -1, 6)
    boxes = {"nmsed_boxes": table[..., :4], "nmsed_scores": table[..., 4], "nmsed_classes": table[..., 5]}
    return boxes | {"num_detections": [[len(rows) if count is None else count]]}


@pytest.mark.parametrize(
    ("result", "f1"),
    [
        (detections([0, 0, 2, 2, 0.6, 1]), 1),
        (detections([2, 1, 0, 0, 0.6, 1]), 1),
        (detections([0, 0, 2, 0.99, 0.6, 1]), 0),
        (detections([0, 0, 2, 2, 0.6, 2]), 0),
        (detections([0, 0, 2, 2, 0.4, 1]), 0),
        (detections([0, 0, 2, 2, 0.6, 1], count=0), 0),
        (detections([0, 0, 2, 2, 0.6, 1], [0, 0, 2, 2, 0.7, 1]), 2 / 3),
        (detections([0, 0, NAN, 2, 0.6, 1]), 0),
        (detections(), 0),
    ],
)
def test_boxes_match_once_within_a_class_from_half_an_overlap(result, f1):
    source = detections([0, 0, 2, 2, 0.9, 1], [5, 5, 6, 6, 0.3, 1])
    assert measured("boxes", [(result, source, None)]).scores() == (1, f1)


def test_a_background_column_does_not_hide_lost_detections():
    boxes = np.arange(40.0).reshape(1, 10, 4)
    faces = [np.float32([[[1 - p, p] for p in scores + [0] * 8]]) for scores in ([0.9, 0.1], [0.9, 0.8])]
    metric = measured(
        "boxes", [({"b": boxes, "s": faces[0]}, {"b": boxes, "s": faces[1]}, None)], boxes="b", scores="s"
    )
    assert metric.scores() == (1, 2 / 3)
    assert metric.worst() == ["s0: the artifact finds 1 of the source's 2 detections, and 0 more"]


def test_a_users_metric_gets_lists_of_outputs_and_cannot_spoil_them():
    def closeness(results, sources, labels):
        assert labels.tolist() in ([4, 5], [4], [5])
        for result, source in zip(results, sources, strict=True):
            result["y"] -= source["y"]
        return -sum(abs(result["y"]).sum() for result in results)

    metric = measured("m.py:closeness", [([1.0], [1.0], 4), ([5.0], [2.0], 5)], closeness)
    assert metric.scores() == (0, -3)
    assert metric.worst() == ["s1: the artifact scores -3, the source -0"]


@pytest.mark.parametrize(
    ("metric", "sample", "settings", "message"),
    [
        ("top1", ([[0.3]], [[0.9]], None), {}, "arg max is always 0"),
        ("top1", ([[0.3, 0.1]], [[0.9, 0.1]], 2), {}, 'has the label 2, and "y" has 2 classes'),
        ("top1", ([[0.3, 0.1]], [[0.9, 0.1]], [0, 1, 1]), {}, r"labels of shape \[3\]"),
        ("top1", ({"a": 1, "b": 1}, {}, None), {}, 'scores one output, and the artifact has "a", "b"'),
        ("cosine", ({"logits": 1}, {}, None), {"output": "logit"}, 'did you mean "logits"'),
        ("cosine", ([0.0], [0.0], None), {}, "proves nothing"),
        ("boxes", (detections(), detections(), None), {}, "the source detects nothing"),
        ("boxes", ([1.0], [1.0], None), {}, "append_nms"),
        ("boxes", ([1.0], [1.0], None), {"boxes": "y", "scores": "y"}, "cannot read"),
        ("m.py:f", ([1.0], [1.0], None), {"function": lambda *_: NAN}, "no finite number"),
        ("m.py:f", ([1.0], [1.0], None), {"function": lambda *_: None}, "returned None"),
    ],
)
def test_a_metric_that_cannot_tell_says_so(metric, sample, settings, message):
    with pytest.raises(BuildError, match=message):
        measured(metric, [sample], **settings).scores()
