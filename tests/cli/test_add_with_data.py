"""`zoomake add --data`: the data set and the gate that it writes, and a model's published size of image."""

import json

import numpy as np
import pytest
from PIL import Image

from pipeline.cli.common.proposed_gate import Data, data_at, propose_gate
from pipeline.errors import BuildError
from tests.cli.commands import refusal, reported
from tests.models import parse

BRIGHTEST_CHANNEL = """
    g (float[batch_size, 3, height, width] pixel_values) => (float[batch_size, 3] logits) {
        pooled = GlobalAveragePool(pixel_values)
        logits = Flatten(pooled)
    }
"""


def graph(inputs, outputs):
    """`outputs` are as in ONNX's text, and nothing computes them."""
    return parse(f"g ({', '.join(f'float[n] {name}' for name in inputs.split())}) => ({outputs}) {{}}").graph


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "config", "expected"),
    [
        ("text", "input_ids", "float[n, 2] logits", {}, ["top1"]),
        ("text", "input_ids", "float[n, 1] logits", {}, ["cosine"]),
        ("text", "input_ids", "float[n, 5] logits", {"problem_type": "multi_label_classification"}, ["cosine"]),
        ("text", "input_ids", "float[n, s, 9] logits", {"architectures": ["BertForMaskedLM"]}, ["cosine"]),
        ("text", "input_ids", "float[n, s, 9] logits", {"architectures": ["GPT2LMHeadModel"]}, ["perplexity"]),
        ("text", "input_ids past_key_values_0", "float[n, s, 9] logits", {}, ["perplexity"]),
        (
            "text",
            "input_ids",
            "float[n, 8] pooled, float[n, s, 8] last_hidden_state",
            {},
            ["cosine", "last_hidden_state"],
        ),
        ("audio", "input_values", "float[n, s, 9] logits", {"architectures": ["Wav2Vec2ForCTC"]}, ["wer"]),
        ("images", "x", "float[n, 9, h, w] y", {"architectures": ["SegformerForSemanticSegmentation"]}, ["miou"]),
        ("npz", "x", "float[n, 8] embedding", {}, ["cosine"]),
        ("images", "x", "float[n, 1000] resnetv17_dense0_fwd", {}, ["top1"]),
        ("images", "x", "float[n, 1001, 1, 1] y", {}, ["top1"]),
        ("npz", "x", "int64[n] label, float[n, 3] probabilities", {}, ["top1", "label"]),
        ("text", "input_ids", "float[n, s, 9] logits", {"architectures": ["BertForTokenClassification"]}, ["top1"]),
    ],
)
def test_the_gate_suits_the_task(tmp_path, kind, inputs, outputs, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    gate, _ = propose_gate(Data(kind, str(tmp_path)), {"": graph(inputs, outputs)}, tmp_path / "config.json")
    assert [gate[key] for key in ("metric", "output") if key in gate] == expected
    assert gate.keys() & {"min", "max_drop"}


def test_a_softmax_or_labels_tell_a_classifier_from_an_embedding(tmp_path):
    def metric(data, last="y = Relu(x)", output="y"):
        model = parse(f"g (float[n, 7] x) => (float[n, 7] {output}) {{ {last} }}")
        return propose_gate(data_at(str(tmp_path / data)), {"": model.graph}, None)[0]["metric"]

    np.savez(tmp_path / "plain.npz", x=np.ones((2, 7)))
    np.savez(tmp_path / "classes.npz", x=np.ones((2, 7)), labels=[0, 6])
    np.savez(tmp_path / "amounts.npz", x=np.ones((2, 7)), labels=[0.5, 6])
    for name in ("flat/a.png", "flat/.ipynb_checkpoints/a.png", "sorted/cat/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert metric("plain.npz", "shares = Softmax(x) y = Flatten(shares)") == "top1"
    assert [metric(data) for data in ("classes.npz", "sorted")] == ["top1"] * 2
    assert [metric(data) for data in ("plain.npz", "amounts.npz", "flat")] == ["cosine"] * 3
    assert metric("sorted", "features = Relu(x)", "features") == "cosine"


@pytest.mark.parametrize(
    ("output", "least"),
    [
        ("float[n, 7] output", 0.999),
        ("float[n, s, 9] logits", 0.999),
        ("float[n, 384] sentence_embedding", 0.99),
        ("float[n, 1, h, w] depth", 0.99),
    ],
)
def test_what_may_be_logits_gets_a_tight_cosine_and_a_warning(tmp_path, output, least):
    gate, warning = propose_gate(Data("images", str(tmp_path)), {"": graph("x", output)}, None)
    assert gate == {"metric": "cosine", "min": least}
    assert ("top1" in warning) == (least > 0.99)


def test_a_damaged_configuration_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": 5}')
    with pytest.raises(BuildError, match=r"config\.json is not a model's configuration"):
        propose_gate(Data("text", "a.txt"), {"": graph("input_ids", "float[n, 2] logits")}, tmp_path / "config.json")


def test_a_speech_models_parts_get_one_gate_and_only_audio():
    parts = {"a": graph("input_features", "float[n] y"), "b": graph("input_ids encoder_hidden_states", "float[n] y")}
    assert propose_gate(Data("audio", "clips"), parts, None)[0]["metric"] == "wer"
    for kind in ("images", "text"):
        with pytest.raises(BuildError, match=r"give --data audio$"):
            propose_gate(Data(kind, "samples"), parts, None)


def test_the_kind_of_data_follows_from_its_files(tmp_path):
    for name in ("clips/a.WAV", "clips/b.flac", "clips/cover.jpg", "texts/a.txt", "rows.CSV", "rows.xlsx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [data_at(str(tmp_path / name)).kind for name in ("clips", "rows.CSV")] == ["audio", "text"]
    for name in ("texts", "rows.xlsx"):
        with pytest.raises(BuildError, match="give --data a folder of images or clips"):
            data_at(str(tmp_path / name))


@pytest.fixture
def published(zoo):
    zoo.write("colours/model.onnx", parse(BRIGHTEST_CHANNEL).SerializeToString())
    zoo.write("colours/config.json", json.dumps({"id2label": {0: "red", 1: "green", 2: "blue"}}))
    zoo.write("colours/preprocessor_config.json", json.dumps({"size": {"height": 12, "width": 20}}))
    zoo.manifest('[data.colours]\nimages = "elsewhere"\n')
    return zoo


@pytest.mark.slow
def test_one_flag_gives_a_gate_that_the_build_measures(published):
    zoo = published
    for folder, colour in [("red", "red"), ("green", "green"), ("blue", "blue"), ("blue", "red")]:
        (zoo.root / "my photos" / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), colour).save(zoo.root / "my photos" / folder / f"{colour}.png")
    zoo.write("lines.txt", "some text")
    assert "takes" in refusal(zoo, "add", "colours", "--data", "lines.txt")
    told = reported(zoo, "add", "colours", "--data", zoo.root / "my photos")
    assert (told["data"], told["verify"]) == ({"colours-2": {"images": "my photos"}}, {"inputs": "data:colours-2"})
    zoo.doit()
    score = zoo.json("dist/colours/onnx/checks.json")["accuracy"]
    assert (score["metric"], score["labelled"]) == ("top1", True)
    np.testing.assert_allclose([score["source"], score["artifact"]], 3 / 4)


def test_an_image_gets_its_published_size_and_no_guess(published):
    told = reported(published, "add", "colours", "--backend", "ax650", "--rules-only")
    assert told["verify"] == {"dims": {"height": 12, "width": 20}}
    fixing = {"use": "set_input_shapes", "dims": {"batch_size": 1, "height": 12, "width": 20}}
    assert told["targets"]["ax650"]["steps"] == [fixing]
