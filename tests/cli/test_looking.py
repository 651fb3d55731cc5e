"""`zoomake inspect`, `check` and `diff`."""

import json
from collections import Counter

import numpy as np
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


@pytest.mark.parametrize(("sample", "backend"), [("mask", "tensorrt"), ("depth", "ax637"), ("speech", "ax650")])
def test_the_lines_that_check_prints_cure_the_model(zoo, sample, backend):
    zoo.write("m.onnxtxt", (SAMPLES / f"{sample}.onnxtxt").read_bytes())
    run = zoo.zoomake("check", "m.onnxtxt", "--backend", backend, check=False)
    assert run.returncode == 1
    zoo.manifest('[models.m]\nsource.path = "m.onnxtxt"\n' + run.stdout[run.stdout.index("# For models.toml") :])
    zoo.doit()
    assert reported(zoo, "check", f"dist/m/{backend}/model.onnx", "--backend", backend)["passed"]


def test_check_offers_no_step_that_does_not_help(zoo):
    zoo.save("m.onnx", parse("g (float[4] x) => (float[4] y) { [ln] y = Log(x) }"))
    run = zoo.zoomake("check", "m.onnx", "--backend", "ax637", "--json", check=False)
    told = json.loads(run.stdout)
    assert (run.returncode, told["passed"], told["steps"], told["toml"]) == (1, False, [], "")
    assert told["broken"][0]["nodes"] == ['Log "ln"']


def test_diff_ignores_how_weights_are_stored(zoo):
    zoo.save("a.onnx", dense_model())
    onnx.save(dense_model(), zoo.root / "b.onnx", save_as_external_data=True, location="b.data")
    told = reported(zoo, "diff", "a.onnx", "b.onnx", "--run")
    assert told["same"]
    assert told["drift"]["outputs"][0]["max_error"] == 0


def test_diff_names_what_changed_and_measures_the_drift(zoo):
    zoo.save("a.onnx", dense_model())
    other = parse(
        "g (float[n, 32] x) => (float[n, 32] y) { [mm] h = MatMul(x, w)  [act] r = Abs(h)  [new] y = Neg(r) }"
    )
    other.graph.initializer.extend(dense_model(seed=1).graph.initializer)
    zoo.save("b.onnx", other)
    x = np.random.default_rng(0).standard_normal((2, 32), dtype=np.float32)
    np.savez(zoo.root / "x.npz", x=x)
    told = reported(zoo, "diff", "a.onnx", "b.onnx", "--verify", "inputs=x.npz")
    changes = {key: {row["name"]: row["change"] for row in told[key]} for key in ("inputs", "nodes", "tensors")}
    assert changes == {
        "inputs": {"x": "changed"},
        "nodes": {"act": "changed", "new": "added"},
        "tensors": {"w": "changed"},
    }
    first, second = (x @ numpy_helper.to_array(dense_model(seed).graph.initializer[0]) for seed in (0, 1))
    expected = (np.maximum(first, 0) + np.abs(second)).max()
    assert told["drift"]["outputs"][0]["max_error"] == pytest.approx(expected, rel=1e-4)
    assert "operator: Relu -> Abs" in zoo.zoomake("diff", "a.onnx", "b.onnx").stdout
