"""The web, ncnn and litert backends, with the real converters and runtimes. `zoomake install` installs them."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.engine.code import version_of
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.tools import find_program
from tests.backends.shipping import PROGRAMS, broken, loaded, review, target_model, trial_of, web_package, written
from tests.models import parse, with_noise
from tests.oracle import run
from tests.real_models import corpus, minilm_path

CONVERTS_A_RELU = "grep -q Relu model.onnx && exec touch model.ncnn.param model.ncnn.bin model_ncnn.py"
WEB_CALLER = """
import fs from "node:fs";
const given = JSON.parse(fs.readFileSync(0));
const inputs = Object.fromEntries(given.map(([name, data, dims]) => [name, { data: Float32Array.from(data), dims }]));
%s
console.log(JSON.stringify(Object.entries(outputs).map(([name, { data, dims }]) => [name, [...data], dims])));
"""


def awkward_model():
    """Odd names, an image, an output whose shape does not tell its layout, and a weight that is listed as an input."""
    model = parse("""
        g (float[1, 3, 8, 8] x, float[8, 3, 1, 1] w) => (float[1, 8, 8, 8] cube, float[1, 8, 4, 4] y, float[1, 8] z) {
            cube = Conv<kernel_shape = [1, 1]>(x, w)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(cube)
            pooled = GlobalAveragePool(y)
            z = Flatten(pooled)
        }
    """)
    model.graph.input[0].name = model.graph.node[0].input[0] = '-in "put":0'
    model.graph.output[2].name = model.graph.node[3].output[0] = "/head/it's"
    return with_noise(model, 0, w=(8, 3, 1, 1))


FEED = {'-in "put":0': np.random.default_rng(1).random((1, 3, 8, 8), np.float32)}


def deployed(backend, code, folder, feed):
    """What the lines of artifact.json give, with none of our code."""
    if backend == "web":
        (folder / "node_modules").symlink_to(web_package().parent)
        (folder / "caller.mjs").write_text(WEB_CALLER % code)
        given = json.dumps([[name, array.ravel().tolist(), array.shape] for name, array in feed.items()])
        done = subprocess.run(["node", "caller.mjs"], cwd=folder, input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {name: np.float32(data).reshape(dims) for name, data, dims in json.loads(done.stdout)}
    np.savez(folder / "inputs.npz", **feed)
    script = f'import numpy\ninputs = numpy.load("inputs.npz")\n{code}\nnumpy.savez("outputs.npz", **outputs)'
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    return dict(np.load(folder / "outputs.npz"))


def on_path(folder, name, script):
    """The variables under which a build finds this script as the program."""
    program = folder / "bin" / name
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}", "ZOOMAKE_TOOLS": str(folder / "no tools")}


def stand_in(monkeypatch, folder, name, script):
    for variable, value in on_path(folder, name, script).items():
        monkeypatch.setenv(variable, value)


def runnable(name):
    """pnnx's launcher needs torch, and the native program in its package does not."""
    program = find_program(name)
    return next(program.parent.parent.glob(f"lib/*/site-packages/{name}/{name}"), program)


def stocked(zoo, backend, more=""):
    zoo.save("m.onnx", awkward_model())
    zoo.manifest(f'[models.m]\nsource.path = "m.onnx"\ntargets.{backend} = {{}}\n{more}')
    return zoo


@pytest.mark.slow
@pytest.mark.parametrize("backend", PROGRAMS)
def test_the_files_run_through_the_mapping_and_through_the_deploy_lines(tmp_path, require, backend):
    require(backend)
    model = awkward_model()
    assert broken(model, backend) == []
    target = target_model(tmp_path, model, backend)
    folder, expected = written(target), run(model, FEED)
    result = runner.load(target, folder, trial_of(model, FEED))
    assert (result.verdict, len(result.comparison.outputs)) == ("ran", 3)
    record = runner.deployment(target, folder)
    outputs = deployed(backend, record["deploy"], folder, FEED)
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, atol=1e-5, strict=True)
    inputs = {
        "ncnn": [{"name": '-in "put":0', "runtime_name": "in0", "type": "float32", "batch_axis": 0}],
        "litert": [{"name": '-in "put":0', "runtime_name": "_in__put__0", "type": "float32", "perm": [0, 2, 3, 1]}],
    }
    assert record.get("mapping", {}).get("inputs") == inputs.get(backend)


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("RNN", 1)])
def test_a_recurrent_layer_begins_each_run_anew_in_litert(tmp_path, require, operator, gates):
    require("litert")
    model = parse(f"g (float[5, 1, 4] x) => (float[5, 1, 1, 6] y) {{ y = {operator}<hidden_size = 6>(x, w, r, b) }}")
    model = with_noise(model, 0, w=(1, 6 * gates, 4), r=(1, 6 * gates, 6), b=(1, 12 * gates))
    feed = {"x": np.random.default_rng(0).random((5, 1, 4), np.float32)}
    target = target_model(tmp_path, model, "litert")
    folder = written(target)
    assert runner.load(target, folder, trial_of(model, feed, feed)).verdict == "ran"
    once = runner.deployment(target, folder)["deploy"]
    twice = f"{once}\n{once[once.index('feed = ') :]}"
    np.testing.assert_allclose(deployed("litert", twice, folder, feed)["y"], run(model, feed)["y"], atol=1e-5)


@pytest.mark.slow
def test_fp16_halves_the_weights_of_ncnn(tmp_path, require):
    require("ncnn")
    model = awkward_model()
    whole, halved = (target_model(tmp_path, model, "ncnn", fp16=fp16) for fp16 in (False, True))
    assert [(written(each) / "model.bin").stat().st_size for each in (whole, halved)] == [4 + 24 * 4, 4 + 24 * 2]
    assert loaded(halved, trial_of(model, FEED))["verdict"] == "ran"


def test_an_operator_that_ncnn_lacks_is_refused_though_pnnx_exits_with_0(tmp_path, require):
    require("ncnn")
    model = parse("g (float[3, 2, 2] x) => (float[3] y) { y = Det(x) }")
    assert broken(model, "ncnn") == [("operator", "Det", [])]
    with pytest.raises(BuildError, match=r"(?s)cannot load the model.*[dD]et"):
        written(target_model(tmp_path, model, "ncnn"))


@pytest.mark.parametrize("backend", ["ncnn", "litert"])
def test_what_a_converter_folds_away_breaks_no_rule(backend):
    model = parse("g (float[2] x) => (float[2] y) <float[2, 2] c = {1, 2, 3, 5}> { d = Det(c)  y = Mul(x, d) }")
    assert broken(model, backend) == []


@pytest.mark.parametrize("backend", ["ncnn", "litert"])
def test_a_dynamic_axis_gets_a_note(backend):
    notes = review(parse("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"), backend).notes
    assert "may bake in a size" in notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "ir_version", "fits"), [(26, 13, True), (27, 13, False), (17, 14, False)])
def test_the_rules_and_onnxruntime_web_agree_on_the_versions(tmp_path, require, opset, ir_version, fits):
    require("web")
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=opset)
    model.ir_version = ir_version
    assert (broken(model, "web") == []) == fits
    assert loaded(target_model(tmp_path, model, "web", ["load"]))["verdict"] == ("parsed" if fits else "rules-only")


@pytest.mark.slow
def test_each_type_and_external_data_reach_onnxruntime_web(tmp_path, require):
    require("web")
    model = parse("""
        g (float16[1, 32] h, int64[2] i, bool b, string[2] s) => (float16[1, 32] y, int64[2] j, bool c, string[2] t) {
            f = Cast<to = 1>(h)  m = MatMul(f, w)  y = Cast<to = 10>(m)  j = Add(i, i)  c = Not(b)  t = Identity(s)
        }
    """)
    model = with_noise(model, 0, w=(32, 32))
    feed = {"h": np.ones((1, 32), np.float16), "i": np.int64([2**40 + 1, -3]), "b": np.array(True)}
    feed["s"] = np.array(["é", ""], object)
    result = loaded(target_model(tmp_path, model, "web", external_data=True), trial_of(model, feed))
    assert (result["verdict"], len(result["outputs"])) == ("ran", 4)


@pytest.mark.parametrize("backend", PROGRAMS)
def test_a_missing_program_is_an_error_that_says_how_to_install_it(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ZOOMAKE_TOOLS", str(tmp_path / "tools"))
    with pytest.raises(BuildError, match=f"run `zoomake install {backend}`"):
        loaded(target_model(tmp_path, awkward_model(), backend))
    assert not (tmp_path / "tools").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{CONVERTS_A_RELU}; exit 0", "^pnnx cannot convert the model: it wrote no model.ncnn.param"),
        (f"{CONVERTS_A_RELU}; echo out of luck; exit 3", r"^pnnx cannot .* exited with status 3\n  \| out of luck"),
        pytest.param("exec sleep 600", "did not finish in 6 s", marks=pytest.mark.slow),
    ],
)
def test_a_converter_that_fails_or_hangs_is_stopped(tmp_path, monkeypatch, script, message):
    stand_in(monkeypatch, tmp_path, "pnnx", script)
    monkeypatch.setenv("ZOOMAKE_TIMEOUT", "6" if "sleep" in script else "600")
    with pytest.raises(BuildError, match=message):
        written(target_model(tmp_path, awkward_model(), "ncnn"))


@pytest.mark.parametrize("backend", PROGRAMS)
def test_a_program_that_fails_on_any_model_is_blamed_itself_whatever_is_allowed(
    tmp_path, monkeypatch, require, backend
):
    require(backend)
    stand_in(monkeypatch, tmp_path, PROGRAMS[backend], "echo no version is set; exit 127")
    with pytest.raises(BuildError, match=rf"(?s)^{PROGRAMS[backend]} does not work here.*no version is set") as raised:
        loaded(target_model(tmp_path, awkward_model(), backend, ["load"]))
    assert not isinstance(raised.value, Refused) and "install" in raised.value.fix


def test_an_ncnn_artifact_states_the_oldest_ncnn_that_reads_it(tmp_path, monkeypatch, require):
    require("ncnn")
    target = target_model(tmp_path, awkward_model(), "ncnn")
    folder = written(target)
    assert runner.deployment(target, folder)["requires"] == {"ncnn": ">=1.0.20261020"}
    stand_in(monkeypatch, tmp_path, "pnnx", "exit 0")
    record = tmp_path / "lib/python3.12/site-packages/pnnx-20270301.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: pnnx\nVersion: 20270301\n")
    assert runner.deployment(target, folder)["deploy"].startswith("import ncnn  # 1.0.20270301 or later")


def test_the_web_snippet_encodes_its_urls(tmp_path):
    target = replace(target_model(tmp_path, awkward_model(), "web", external_data=True), part="b#1 %")
    (tmp_path / "b#1 %.onnx.data").touch()
    snippet = runner.deployment(target, tmp_path)["deploy"]
    assert 'create("./b%231%20%25.onnx"' in snippet
    assert '{ path: "b#1 %.onnx.data", data: "./b%231%20%25.onnx.data" }' in snippet


def with_tables(*rows):
    """Looks up a row of 1024 floats in each table. They lie in model.onnx.data, which is not written."""
    numbers = range(len(rows))
    outputs = ", ".join(f"float[1, 1024] y{number}" for number in numbers)
    lookups = " ".join(f"y{number} = Gather(t{number}, i)" for number in numbers)
    model = parse(f"g (int64[1] i) => ({outputs}) {{ {lookups} }}")
    for number, count in enumerate(rows):
        table = model.graph.initializer.add(name=f"t{number}", data_type=onnx.TensorProto.FLOAT, dims=[count, 1024])
        table.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": "model.onnx.data", "offset": sum(rows[:number]) * 4096, "length": count * 4096}
        for key, value in place.items():
            table.external_data.add(key=key, value=str(value))
    return model


def test_weights_that_webassembly_cannot_address_break_a_rule():
    assert broken(with_tables(*[2**18] * 4), "web") == [("size", "", [])]


@pytest.mark.slow
def test_onnxruntime_web_reads_weights_past_2_gib(tmp_path, require):
    require("web")
    model, folder = with_tables(2**18, 2**18, 1), tmp_path / "artifact"
    folder.mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    last = np.arange(1024, dtype=np.float32)
    with open(folder / "model.onnx.data", "wb") as file:
        file.seek(2**31)
        file.write(last.tobytes())
    assert broken(model, "web") == []
    target = TargetModel("web", model, folder / "model.onnx", None, {}, (), True)
    with runner.open(target, folder) as session:
        outputs = session.run({"i": np.int64([0])})
    np.testing.assert_array_equal(outputs["y2"], [last])


def test_the_version_of_a_program_is_its_distributions_or_else_its_hash(tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, "convert-it", "exit 0")
    first = version_of("program:convert-it")
    on_path(tmp_path, "convert-it", "exit 1")
    assert first.startswith("sha256:") and version_of("program:convert-it") != first
    record = tmp_path / "lib/python3.12/site-packages/convert_it-2.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: convert-it\nVersion: 2.1\n")
    assert version_of("program:convert-it") == "2.1"


def test_version_1_of_onnx2tf_which_downloads_images_is_not_started(tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, "onnx2tf", f'touch "{tmp_path}/started"')
    record = tmp_path / "lib/python3.11/site-packages/onnx2tf-1.29.24.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: onnx2tf\nVersion: 1.29.24\n")
    with pytest.raises(BuildError, match=r"(?s)onnx2tf 1.29.24, and not version 2.*zoomake install litert"):
        written(target_model(tmp_path, awkward_model(), "litert"))
    assert not (tmp_path / "started").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "suffixes"), [("web", [".onnx"]), ("ncnn", [".bin", ".param"]), ("litert", [".tflite"])]
)
def test_each_part_has_its_own_files_and_deploy_lines(zoo, tmp_path, require, backend, suffixes):
    require(backend)
    parts = {"head": awkward_model(), "tail": parse("g (float[1, 8] z) => (float[1, 8] p) { p = Softmax(z) }")}
    lines = [f'parts.{name}.source.path = "{zoo.save(f"{name}.onnx", model).name}"' for name, model in parts.items()]
    zoo.manifest("\n".join(["[models.m]", *lines, f"targets.{backend} = {{}}"]))
    zoo.doit()
    record, feed = zoo.json(f"dist/m/{backend}/artifact.json"), {"z": np.float32([range(8)])}
    assert list(record["files"]) == [name + suffix for name in parts for suffix in suffixes]
    assert zoo.json(f"dist/m/{backend}/checks.json")["backend"]["verdict"] == "ran"
    folder = shutil.copytree(zoo.root / "dist/m" / backend, tmp_path / "deployed")
    outputs = deployed(backend, record["parts"]["tail"]["deploy"], folder, feed)
    np.testing.assert_allclose(outputs["p"], run(parts["tail"], feed)["p"], atol=1e-6, strict=True)


@pytest.mark.slow
def test_another_converter_makes_the_artifact_out_of_date(zoo, tmp_path, require):
    require("ncnn")
    stocked(zoo, "ncnn").doit()
    assert zoo.json("dist/m/ncnn/artifact.json")["libraries"]["program:pnnx"] == version_of("program:pnnx")
    idle = zoo.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert idle.did_nothing and not idle.imported & {"onnx", "numpy", "ncnn"}
    other = on_path(tmp_path, "pnnx", f'exec "{runnable("pnnx")}" "$@"')
    assert "library program:pnnx" in zoo.doit(env=other).tasks["check:m:ncnn"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", PROGRAMS)
def test_a_wrong_conversion_is_stopped(zoo, tmp_path, require, backend):
    """The real program is handed a model in which one weight is 10% off."""
    require(backend)
    wrong = awkward_model()
    weights = onnx.numpy_helper.to_array(wrong.graph.initializer[0]).copy()
    old = weights.tobytes().hex()
    weights.flat[np.abs(weights).argmax()] *= 1.1
    spoil = zoo.write(
        "spoil.py",
        f"""
        import json, pathlib
        request = pathlib.Path("model.json")
        path = pathlib.Path(json.loads(request.read_text())["model"] if request.exists() else "model.onnx")
        path.write_bytes(path.read_bytes().replace(bytes.fromhex("{old}"), bytes.fromhex("{weights.tobytes().hex()}")))
        """,
    )
    real = runnable(PROGRAMS[backend])
    script = f'"{sys.executable}" "{spoil}" && PATH="{real.parent}:$PATH" exec "{real}" "$@"'
    run = stocked(zoo, backend).fails(env=on_path(tmp_path, PROGRAMS[backend], script))
    assert "computes other results" in run.tasks[f"check:m:{backend}"]["reason"]
    assert not (zoo.root / "dist/m" / backend).exists()


@pytest.mark.slow
def test_a_trained_model_keeps_its_accuracy_and_is_reproduced(zoo, monkeypatch, require):
    require(*PROGRAMS)
    (zoo.root / "node_modules").symlink_to(web_package().parent)  # as after `npm install` in the zoo
    monkeypatch.delenv("NODE_PATH")
    digits = np.load(corpus("models/digits.npz"))
    images = (digits["images"][:100, None].astype(np.float32) / 255 - 0.3) / 0.4
    np.savez(zoo.root / "digits.npz", image=images, labels=digits["labels"][:100])
    shutil.copy(corpus("models/digits-cnn.onnx"), zoo.root)
    zoo.manifest("""
        [models.digits]
        source.path = "digits-cnn.onnx"
        accuracy = { inputs = "digits.npz", metric = "top1", min = 0.97 }
        targets = { web = {}, ncnn = {}, litert = {} }
    """)
    zoo.doit()
    for backend in PROGRAMS:
        checks = zoo.json(f"dist/digits/{backend}/checks.json")
        assert (checks["backend"]["verdict"], checks["accuracy"]["runtime"]) == ("ran", checks["backend"]["runtime"])
        assert checks["accuracy"]["artifact"] == checks["accuracy"]["source"]
    zoo.zoomake("reproduce")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, backend) for name in ("yolo11n", "ultraface-rfb-320") for backend in PROGRAMS), ("minilm", "web")],
)
def test_a_real_export_runs_with_no_step(zoo, require, name, backend):
    require(backend)
    path = minilm_path() if name == "minilm" else corpus(f"models/{name}.onnx")
    zoo.manifest(f"[models.m]\nsource.path = '{path}'\ntargets.{backend} = {{}}")
    zoo.doit()
    record = zoo.json(f"dist/m/{backend}/checks.json")["backend"]
    assert (record["verdict"], record["not_compared"]) == ("ran", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "head"), [("ncnn", ""), ("litert", '{ use = "append_nms", head = "yolo", max_detections = 5 }')]
)
def test_camera_frames_and_a_detection_head_reach_a_phone(zoo, require, backend, head):
    require(backend)
    model = parse("""
        g (float[1, 3, 4, 4] x) => (float[1, 6, 16] y) <int64[3] sizes = {1, 6, 16}> {
            c = Conv<kernel_shape = [1, 1]>(x, w)  s = Sigmoid(c)  y = Reshape(s, sizes)
        }
    """)
    zoo.save("m.onnx", with_noise(model, 0, w=(6, 3, 1, 1)))
    frames = '{ use = "preprocess", swap_channels = true, scale = 0.004 }'
    zoo.manifest(f'[models.m]\nsource.path = "m.onnx"\ntargets.{backend}.steps = [{frames}, {head}]')
    zoo.doit()
    record = zoo.json(f"dist/m/{backend}/checks.json")["backend"]
    assert (record["verdict"], record["not_compared"]) == ("ran", [])
