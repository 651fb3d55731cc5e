"""Secrets through the real doit: they reach the server or the program, and nothing that is stored."""

import base64
import shutil

import pytest

from tests.helpers import sha256
from tests.models import dense_model
from tests.server import Reply
from tests.sources.test_builds import declare, model, model_and_weights, shipped

PLUGIN = """
import onnx, os, shutil
from pathlib import Path
from pipeline import Report, backend, step

def everything():
    return f"{os.path.abspath('m.onnx')} {os.environ['HF_TOKEN']} {os.environ['WORD']} {os.__file__}"

@step(changes="nothing")
def chatty(model: onnx.ModelProto, *, password: str = "", fail: bool = False) -> Report:
    "Say too much."
    if fail:
        raise RuntimeError(f"{password} {everything()}")
    model.doc_string = "seen"
    return Report(changed=[everything()], warnings=[password])

@backend(files=["m.bin"], deploy=lambda target: everything().rpartition(" ")[0])
def chip(model: Path, folder: Path, *, fail: bool = False) -> None:
    "Convert."
    if fail:
        raise RuntimeError(f"{folder} {everything()}")
    shutil.copy(model, folder / "m.bin")
"""

MANIFEST = """
zoo.plugins = ["mine.py"]

[models.exported]
source.command = ["python", "export.py", "{env:WORD}", "--hf-token", "MADEUP-argument", "{output}"]

[models.m]
source.path = "m.onnx"
verify = false
targets.talks.backend = "onnx"
targets.talks.steps = [{ use = "chatty", password = "MADEUP-parameter" }]
targets.step.backend = "onnx"
targets.step.steps = [{ use = "chatty", password = "MADEUP-parameter", fail = true }]
targets.script.backend = "onnx"
targets.script.steps = [{ use = "command", run = ["python", "export.py", "{env:WORD}", "{input}", "{output}"] }]
targets.chip = { backend = "chip" }
targets.converter = { backend = "chip", options.fail = true }
"""


def holding(text, *folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if text.encode() in path.read_bytes()]


@pytest.mark.slow
def test_nothing_that_leaves_the_machine_has_a_secret_or_a_folder(zoo, tmp_path):
    zoo.save("m.onnx", dense_model())
    zoo.write("mine.py", PLUGIN)
    zoo.write("export.py", "import os, sys\nsys.exit(str([*sys.argv, __file__, os.environ['HF_TOKEN']]))\n")
    zoo.manifest(MANIFEST)
    cache, release, dist = tmp_path / "cache", tmp_path / "release", zoo.root / "dist"
    env = {"WORD": "MADEUP-word", "HF_TOKEN": "MADEUP-token", "ZOOMAKE_CACHE": str(cache)}
    run = zoo.fails("--continue", env=env)
    failures = zoo.json("dist/index.json")["failures"]
    assert {failure["target"] for failure in failures} == {"onnx", "step", "script", "converter"}
    assert all("***" in failure["reason"] for failure in failures)
    assert zoo.json("dist/m/talks/artifact.json")["steps"][0]["changed"] == ["m.onnx *** *** os.py"]
    assert zoo.json("dist/m/chip/artifact.json")["deploy"] == "m.onnx *** ***"

    zoo.edit("models.toml", '"m.onnx"', f'"{zoo.root.as_posix()}/gone.onnx"')
    zoo.zoomake("publish", str(release), env=env)
    assert "gone.onnx is missing" in (release / "index.json").read_text()
    assert "MADEUP" not in run.output
    assert not holding("MADEUP", dist, release, cache)
    assert not holding(env["WORD"], zoo.root) + holding(env["HF_TOKEN"], zoo.root)
    assert not holding(str(tmp_path), dist, release, cache)


@pytest.mark.slow
def test_variables_fill_an_address_and_are_in_no_key(zoo, server, tmp_path):
    split, weights = model_and_weights(1, tmp_path / "split")
    login = "Basic " + base64.b64encode(b"bob:MADEUP/p@ss#1").decode()
    url = server.serve("/m.onnx", Reply(model(0), auth=login)).replace("://", "://bob:{env:WORD}@")
    server.serve("/MADEUP/w.bin", weights)
    env = {"WORD": "MADEUP/p@ss#1\n", "WHOLE": server.serve("/MADEUP/m.onnx", split) + "?sig=MADEUP"}
    declare(
        zoo,
        {
            "a": {"url": url, "sha256": sha256(model(0))},
            "b": {"url": "{env:WHOLE}", "sha256": sha256(split), "data": {"w.bin": sha256(weights)}},
        },
    )
    told = zoo.fails("--continue", env={"WHOLE": ""}).output
    assert "WORD is not set" in told and "WHOLE is empty" in told and not server.requests
    assert "MADEUP" not in zoo.doit(env=env).output
    assert shipped(zoo, "a") == model(0)
    assert server.seen("/MADEUP/w.bin")[0].target == "/MADEUP/w.bin?sig=MADEUP"
    assert not holding("MADEUP", zoo.root)
    assert zoo.doit(env={"WORD": "another"}).did_nothing


@pytest.mark.slow
def test_a_file_that_a_variable_names_counts_by_its_content(zoo, tmp_path):
    declare(zoo, {"m": {"command": ["cp", "{env:FOLDER}/m.onnx", "{output}"]}})
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    for seed in (0, 1):
        (first / "m.onnx").write_bytes(model(seed))
        zoo.doit(env={"FOLDER": str(first)})
        assert shipped(zoo, "m") == model(seed)
    shutil.copytree(first, second)
    assert zoo.doit(env={"FOLDER": str(second)}).did_nothing
