"""`zoomake inspect`, and bad input to the commands that read a model file."""

from collections import Counter

import onnx
import pytest
from onnx import numpy_helper

from tests.cli.commands import refusal, reported
from tests.models import dense_model, parse, with_functions
from tests.real_models import SAMPLES, corpus


def test_inspect_agrees_with_onnx_on_a_real_model(zoo):
    path = corpus("models/yolo11n.onnx")
    graph, told = onnx.load(path).graph, reported(zoo, "inspect", path)
    assert told["operators"] == Counter(node.op_type for node in graph.node)
    assert told["weights"]["bytes"] == sum(numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer)


def test_inspect_needs_no_weights(zoo):
    onnx.save(dense_model(), zoo.root / "m.onnx", save_as_external_data=True, location="m.data")
    (zoo.root / "m.data").unlink()
    told = reported(zoo, "inspect", "m.onnx")
    assert told["inputs"] == [{"name": "x", "type": "float32", "shape": ["batch", 32]}]
    assert (told["opsets"], told["external_data"]) == ({"ai.onnx": 17}, ["m.data"])
    assert told["weights"]["types"] == {"float32": {"tensors": 1, "values": 1024, "bytes": 4096}}
    assert "  w  float32  [32, 32]  4.1 kB" in zoo.zoomake("inspect", "m.onnx").stdout


def test_inspect_finds_names_by_glob(zoo):
    found = reported(zoo, "inspect", SAMPLES / "detector.onnxtxt", "/head/*/Conv", "box_m?p")
    assert [node["name"] for node in found["nodes"]] == ["/head/box/Conv", "/head/class/Conv"]
    assert [(tensor["name"], tensor["origin"]) for tensor in found["tensors"]] == [("box_map", 'Conv "/head/box/Conv"')]


def test_inspect_finds_a_functions_input_and_the_writer_of_a_second_output(zoo):
    text = "g (float[2] x) => (float[2] y) { y = local.F(x) } <local> F (given) => (made) { a, made = Dropout(given) }"
    model = with_functions(text)
    model.functions[0].node[0].output[0] = ""
    zoo.save("m.onnx", model)
    found = {each["name"]: each["origin"] for each in reported(zoo, "inspect", "m.onnx", "given", "made")["tensors"]}
    assert found == {"given": "an input", "made": 'Dropout writing "made"'}


def test_odd_names_stay_text(zoo):
    model = parse("g (float[1] XXXXXX) => (float[1] YYYY) { YYYY = Relu(XXXXXX) }").SerializeToString()
    zoo.write("m.onnx", model.replace(b"XXXXXX", "\x1b[2Jé".encode()).replace(b"YYYY", b"y\xff\xfey"))
    zoo.save("other.onnx", dense_model())
    for words in (["inspect", "m.onnx"], ["inspect", "m.onnx", "*"], ["diff", "m.onnx", "other.onnx"]):
        assert "\\x1b[2J\\xe9" in zoo.zoomake(*words, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert reported(zoo, "inspect", "m.onnx")["outputs"][0]["name"] == "y\\xff\\xfey"


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["inspect", "gone.onnx"], "gone.onnx is missing"),
        (["inspect", "dodo.py"], "dodo.py is not an ONNX model"),
        (["inspect", "caf\udce9.onnx"], "not in the locale's encoding"),
        (["check", ".", "-b", "onnx"], "is a folder"),
        (["check", SAMPLES / "mask.onnxtxt", "-b", "tensorrt", "versio=10"], 'did you mean "version"'),
        (["diff", SAMPLES / "mask.onnxtxt", "dodo.py"], "dodo.py is not an ONNX model"),
    ],
)
def test_bad_input_is_named(zoo, words, told):
    assert told in refusal(zoo, *words)
