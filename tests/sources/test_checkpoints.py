"""`export = true`. The slow tests run the real exporter on tiny checkpoints."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import tomli

from pipeline.runtimes.tools import EXPORTER
from tests.cli.commands import refusal, reported
from tests.oracle import run
from tests.server import Reply
from tests.sources.hub_server import COMMIT, serve_repository

TOKENS = np.int64([[1, 5, 7, 3, 9, 2, 11, 4]])
TEXT = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
NO_CACHE = {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 8), np.float32) for kind in ("key", "value")}
FEEDS = {
    "classifier": TEXT | {"token_type_ids": np.zeros_like(TOKENS)},
    "llama": TEXT | NO_CACHE | {"position_ids": np.arange(8)[None]},
    "timm": {"pixel_values": np.ones((1, 3, 160, 160), np.float32)},
}


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    """A folder for each case of checkpoints.py, with its checkpoint and its output, and the outcomes."""
    if not EXPORTER.is_installed:
        pytest.skip("needs `zoomake install export`")
    folder = tmp_path_factory.mktemp("checkpoints")
    command = [EXPORTER.program("python"), "-P", Path(__file__).with_name("checkpoints.py")]
    subprocess.run(command, cwd=folder, env=EXPORTER.process_variables(), check=True)
    return folder, json.loads((folder / "outcomes.json").read_text())


@pytest.mark.slow
def test_an_export_gives_the_results_of_the_model_that_was_saved(tried):
    folder, outcomes = tried
    for name, feed in FEEDS.items():
        actual = run(onnx.load(folder / name / "output/model.onnx"), feed)["logits"]
        np.testing.assert_allclose(actual, outcomes[name]["expected"], atol=1e-4, err_msg=name)
    assert (folder / "classifier/output/tokenizer.json").is_file()
    published = json.loads((folder / "timm/output/preprocessor_config.json").read_text())
    assert (published["size"], published["crop_size"]) == ({"shortest_edge": 168}, {"height": 160, "width": 160})
    graphs = sorted(file.name for file in (folder / "whisper/output").glob("*.onnx*"))
    assert graphs == ["decoder_model_merged.onnx", "encoder_model.onnx"]

    errors = {name: outcome["error"] for name, outcome in outcomes.items() if outcome["error"]}
    expected = {
        "hostile pickle": "never unpickled",
        "needed code": "needs code of its own",
        "no head": "classifier.weight",
        "misspelt": 'did you mean "text-classification"',
        "cut short": "files are whole",
        "damaged classifier": "results differ",
        "damaged llama": "results differ",
    }
    assert errors.keys() == expected.keys(), errors
    assert [errors[name] for name, words in expected.items() if words not in errors[name]] == []
    assert not list(folder.glob("*/ran"))


@pytest.mark.slow
def test_only_the_checkpoint_and_the_options_repeat_an_export(zoo, tried, tmp_path):
    shutil.copytree(tried[0] / "classifier/checkpoint", zoo.root / "runs/best")
    zoo.manifest("")
    assert set(reported(zoo, "add", "runs/best")["files"]) >= {"config.json", "tokenizer.json"}
    zoo.write("runs/best/optimizer.pt", "left by training")
    zoo.edit("models.toml", "source =", 'steps = ["fold_constants"]\nsource =')
    without_exporter = {"ZOOMAKE_TOOLS": str(tmp_path / "none")}
    zoo.doit(env=without_exporter)
    source = zoo.json("dist/best/onnx/artifact.json")["source"]
    assert (source["path"], source["export"], source["exporter"]) == ("runs/best", True, EXPORTER.version)
    idle = zoo.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert idle.did_nothing and not idle.imported & {"onnx", "numpy", "rattler"}
    zoo.zoomake("reproduce")

    zoo.edit("models.toml", "export = true", "export = true, opset = 19")
    assert "zoomake install export" in zoo.fails(env=without_exporter).output
    zoo.edit("models.toml", ", opset = 19", "")
    zoo.doit(env=without_exporter)
    zoo.write("runs/best/model.safetensors", b"trained on")
    assert "zoomake install export" in zoo.fails(env=without_exporter).output


@pytest.mark.slow
def test_a_speech_model_is_exported_from_the_hub_at_its_commit(zoo, tried, server):
    files = {file.name: file.read_bytes() for file in (tried[0] / "whisper/checkpoint").iterdir()}
    unwanted = {"modeling_own.py": b"", "pytorch_model.bin": b"", "training_args.bin": b""}
    hub = serve_repository(server, "owner/Tiny.en", files | unwanted, revisions=["main"])
    zoo.manifest("")
    told = reported(zoo, "add", "owner/Tiny.en", env=hub)
    assert told["source"] == {"hf": "owner/Tiny.en", "revision": COMMIT, "export": True}
    asked = len(server.requests)
    zoo.doit(env=hub)
    shipped = set(zoo.json("dist/tiny.en/onnx/artifact.json")["files"])
    assert shipped == {"encoder_model.onnx", "decoder_model_merged.onnx", "config.json", "generation_config.json"}
    assert len(server.requests) == asked
    assert not {request.path.rpartition("/")[2] for request in server.requests} & unwanted.keys()


@pytest.mark.slow
def test_a_branch_is_refused_until_it_is_pinned(zoo, server):
    hub = serve_repository(server, "o/r", {})
    zoo.manifest('[models.m]\nsource = { hf = "o/r", export = true }\n')
    assert f'revision = "{COMMIT}"' in zoo.fails(env=hub).output
    assert reported(zoo, "pin", "m", env=hub)["revision"] == COMMIT
    assert tomli.loads((zoo.root / "models.toml").read_text())["models"]["m"]["source"]["revision"] == COMMIT
    server.serve("/api/models/o/r/revision/main", Reply(b'{"sha": "main"}'))
    assert "names no commit" in refusal(zoo, "add", "o/r", env=hub)


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ([], 'path = "best"', "best is missing"),
        (["best"], 'path = "best"', "starts from a folder"),
        (["best/config.json", "best/tf_model.h5"], 'path = "best"', "has no model.safetensors"),
        (["best/adapter_config.json"], 'path = "best"', "holds an adapter"),
        (["best/config.json", "best/model.safetensors"], 'path = "best"', "run `zoomake install export`"),
        ([], 'hf = "o/r", file = "m.onnx"', '"file"'),
        ([], 'url = "http://127.0.0.1:1/m.zip"', '"export"'),
    ],
)
def test_what_cannot_be_exported_is_named(zoo, tmp_path, files, source, message):
    for file in files:
        zoo.write(file, "{}")
    zoo.manifest(f"[models.m]\nsource = {{ {source}, export = true }}\n")
    assert message in zoo.fails(env={"ZOOMAKE_TOOLS": str(tmp_path / "tools")}).output
    assert not (tmp_path / "tools").exists()
