"""`zoomake add OWNER/NAME` for repositories with ONNX files, against a server on the loopback interface."""

import pytest
import tomli

from pipeline.sources.layout import needed_graphs
from tests.cli.commands import refusal, reported
from tests.helpers import sha256
from tests.models import dense_model
from tests.sources.hub_server import COMMIT, serve_repository

MODEL, OTHER = (dense_model(seed).SerializeToString() for seed in (0, 1))


@pytest.mark.parametrize(
    ("graphs", "left_out"),
    [
        ("onnx/model", "onnx/model_fp16 onnx/model_q4f16 onnx/model_O3 onnx/model_qint8_avx512 onnx/model_bnb4"),
        ("model", "onnx/model onnx/decoder_model"),
        ("decoder_model_merged encoder_model", "decoder_model decoder_with_past_model encoder_model_int8"),
        ("decoder_model decoder_with_past_model encoder_model", "decoder_model_quantized"),
        ("onnx/decoder_model_merged", "onnx/decoder_model onnx/decoder_model_merged_quantized"),
        ("detector.int8", ""),
        ("unet/model vae/model", "unet/model.fp16"),
    ],
)
def test_the_graphs_that_make_up_one_model(graphs, left_out):
    graphs, left_out = ([f"{name}.onnx" for name in names.split()] for names in (graphs, left_out))
    assert needed_graphs([*left_out, *graphs]) == graphs


@pytest.mark.parametrize("word", ["owner/Mini-v1.5", "{hub}/owner/Mini-v1.5/tree/main"])
@pytest.mark.slow
def test_a_repository_is_pinned_with_its_side_files_and_downloaded_once(zoo, server, word):
    files = {"onnx/model.onnx": MODEL, "onnx/model_int8.onnx": OTHER, "README.md": b"#", "own.py": b"#"}
    files |= {"config.json": b'{"old": 1}', "onnx/config.json": b"{}", "tokenizer.json": b"{}"}
    hub = serve_repository(server, "owner/Mini-v1.5", files, cardData={"license": "mit"})
    (zoo.root / "dodo.py").unlink()  # a new folder
    told = reported(zoo, "add", word.format(hub=server.address), env=hub)
    source = {"hf": "owner/Mini-v1.5", "file": "onnx/model.onnx", "revision": COMMIT, "sha256": sha256(MODEL)}
    assert (told["model"], told["source"]) == ("mini-v1.5", source)
    asked = len(server.requests)
    zoo.doit(env=hub)
    record = zoo.json("dist/mini-v1.5/onnx/artifact.json")
    assert (set(record["files"]), record["license"]) == ({"model.onnx", "config.json", "tokenizer.json"}, "mit")
    assert zoo.json("dist/mini-v1.5/onnx/config.json") == {} and len(server.requests) == asked


@pytest.mark.slow
def test_an_encoder_and_its_one_decoder_become_parts_from_the_hub_or_a_folder(zoo, server):
    files = {"encoder_model.onnx": MODEL, "decoder_model_merged.onnx": OTHER, "config.json": b"{}"}
    files |= {"decoder_model.onnx": b"unread", "decoder_with_past_model.onnx": b"unread"}
    hub = serve_repository(server, "o/remote", files)
    for name, data in files.items():
        zoo.write(f"local/{name}", data)
    zoo.manifest("")
    for word in ("o/remote", "local"):
        assert "also has decoder_model.onnx" in zoo.zoomake("add", word, env=hub).stdout
    zoo.doit(env=hub)
    for name in ("remote", "local"):
        assert set(zoo.json(f"dist/{name}/onnx/artifact.json")["files"]) == set(list(files)[:3])


@pytest.mark.slow
def test_a_collection_needs_a_choice(zoo, server):
    hub = serve_repository(server, "o/voices", {f"{number}/voice.onnx": MODEL for number in range(9)})
    zoo.manifest("")
    assert "holds 9 models" in refusal(zoo, "add", "o/voices", env=hub)
    zoo.zoomake("add", "o/voices", "--member", "3/voice.onnx", env=hub)
    zoo.zoomake("add", f"{server.address}/o/voices/tree/main/4", "--name", "four", env=hub)
    models = tomli.loads((zoo.root / "models.toml").read_text())["models"]
    assert [model["source"]["file"] for model in models.values()] == ["3/voice.onnx", "4/voice.onnx"]


@pytest.mark.slow
def test_a_mistyped_path_is_not_sent_to_the_hub(zoo, server):
    hub = {"HF_ENDPOINT": server.address}
    zoo.manifest("")
    zoo.write("runs/best/config.json", "{}")
    for word in ("runs/bset", "exports/model.onnx"):
        assert f"{word} is missing" in refusal(zoo, "add", word, env=hub)
    assert "photos is missing" in refusal(zoo, "add", "o/r", "--data", "photos", env=hub)
    assert "forbids the network" in refusal(zoo, "add", "o/r", env=hub | {"HF_HUB_OFFLINE": "1"})
    assert server.requests == []
    assert "could not look up the repository o/r" in refusal(zoo, "add", "o/r", env=hub)
