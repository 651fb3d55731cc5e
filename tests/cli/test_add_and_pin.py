"""`zoomake add` and `zoomake pin`, against a server on the loopback interface."""

import onnx
import pytest
import tomli

from tests.cli.commands import refusal, reported
from tests.helpers import sha256
from tests.models import dense_model, parse
from tests.real_models import SAMPLES, corpus
from tests.server import Reply
from tests.sources.payloads import pack

MODEL, OTHER = (dense_model(seed).SerializeToString() for seed in (0, 1))
OWN = "# my zoo, café\n[zoo]\nformat = 1  # stays\n"


def manifest(zoo):
    return (zoo.root / "models.toml").read_bytes()


def source_of(zoo, name):
    return tomli.loads(manifest(zoo).decode())["models"][name]["source"]


def split_model(folder, seed=0):
    """The bytes of a model and of its external weights."""
    (folder / "m.data").unlink(missing_ok=True)
    onnx.save(dense_model(seed), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return (folder / "m.onnx").read_bytes(), (folder / "m.data").read_bytes()


@pytest.mark.parametrize("real", [True, False], ids=["yolo-depth", "sample"])
@pytest.mark.slow
def test_from_a_url_to_a_checked_artifact_with_no_hand_edit(zoo, server, real):
    path = corpus("models/yolo-depth.onnx") if real else SAMPLES / "depth.onnxtxt"
    url = server.serve(f"/{path.name}", path.read_bytes())
    zoo.zoomake("init")
    assert "doit build:mine" in zoo.zoomake("add", url, "--backend", "ax637", "--name", "mine").stdout
    assert source_of(zoo, "mine") == {"url": url, "sha256": sha256(path.read_bytes())}
    zoo.doit("build:mine")
    assert "Log" not in {node.op_type for node in zoo.model("dist/mine/ax637/model.onnx").graph.node}
    assert zoo.json("dist/mine/ax637/checks.json")["equivalence"]["verdict"] == "close"
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_local_file_gets_each_backends_own_cure(zoo):
    zoo.manifest(OWN)
    path = zoo.write("exports/my mask v1.2.onnxtxt", (SAMPLES / "mask.onnxtxt").read_bytes())
    told = reported(zoo, "add", path, "-b", "TensorRT", "-b", "onnxruntime", "--license", 'the "MIT" one')
    assert (told["model"], told["source"]) == ("my_mask_v1_2", {"path": "exports/my mask v1.2.onnxtxt"})
    assert told["targets"] == {
        "tensorrt": {"steps": ["remove_uint8_casts"], "passes": True},
        "onnxruntime": {"steps": [], "passes": True},
    }
    assert len(zoo.doit().with_status("ran", "emit")) == 2
    assert zoo.json("dist/my_mask_v1_2/tensorrt/artifact.json")["license"] == 'the "MIT" one'


def test_guesses_and_what_no_step_cures_are_told(zoo):
    zoo.manifest("")
    zoo.save("m.onnx", parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Log(x) }"))
    run = zoo.zoomake("add", "m.onnx", "--backend", "ax637")
    assert "are guesses" in run.stderr
    assert "no step cures [operator]" in run.stderr
    assert b"set_input_shapes" in manifest(zoo)


@pytest.mark.slow
def test_external_weights_and_archives_are_pinned_whole(zoo, server, tmp_path):
    model, data = split_model(tmp_path)
    server.serve("/a/m.data", data)
    zoo.manifest("")
    zoo.zoomake("add", server.serve("/a/m.onnx", model))
    archive = pack("zip", {"in/m.onnx": model, "in/m.data": data, "other.onnx": OTHER})
    zoo.zoomake("add", server.serve("/pack.zip", archive), "--member", "in/m.onnx", "--name", "v1.0 é")
    assert source_of(zoo, "m")["data"] == {"m.data": sha256(data)}
    assert "data" not in source_of(zoo, "v1.0 é")
    zoo.doit(env={"ZOOMAKE_OFFLINE": "1"})
    for name in ("m", "v1.0 é"):
        assert zoo.model(f"dist/{name}/onnx/model.onnx").graph.initializer[0].raw_data == data


@pytest.mark.slow
def test_a_secret_in_the_address_becomes_a_variable(zoo, server):
    zoo.manifest("")
    url = server.serve("/m.onnx", MODEL).replace("://", "://bob:PASSWORD@") + "?id=7&token=TOKEN"
    told = zoo.zoomake("add", url.replace("PASSWORD", "hunter1").replace("TOKEN", "hunter2")).output
    assert "hunter" not in told and "set M_URL_PASSWORD" in told and "set M_URL_TOKEN" in told
    assert source_of(zoo, "m")["url"] == url.replace("PASSWORD", "{env:M_URL_PASSWORD}").replace(
        "TOKEN", "{env:M_URL_TOKEN}"
    )
    zoo.doit()
    assert len(server.requests) == 1
    assert "M_URL_PASSWORD is not set" in refusal(zoo, "pin", "m")
    zoo.zoomake("pin", "m", env={"M_URL_PASSWORD": "hunter1", "M_URL_TOKEN": "hunter2"})
    first, second = server.requests
    assert second == first


@pytest.mark.slow
def test_a_known_token_in_the_path_becomes_a_variable(zoo, server):
    zoo.manifest("")
    known, evident, commit = "s3cr3t-0123456789", "glpat-" + "x" * 20, "0123456789abcdef" * 2
    url = server.serve(f"/{known}/{evident}/{commit}/models/m.onnx", MODEL)
    told = zoo.zoomake("add", url, env={"STORE_TOKEN": known, "DB_PASSWORD": "models"}).output
    assert known not in told and evident not in told
    written = url.replace(known, "{env:STORE_TOKEN}").replace(evident, "{env:M_URL_PATH_TOKEN}")
    assert source_of(zoo, "m")["url"] == written
    zoo.doit()
    zoo.zoomake("pin", "m", env={"STORE_TOKEN": known, "M_URL_PATH_TOKEN": evident})
    first, second = server.requests
    assert second == first


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [("\ufeff", "utf-8", "\r\n"), ("\ufeff", "utf-16-be", "\r\n"), ("", "utf-16-le", "\r")],
)
@pytest.mark.slow
def test_the_manifest_is_saved_as_it_was(zoo, server, mark, encoding, line_end):
    def saved(text):
        return (mark + text.replace("\n", line_end)).encode(encoding)

    url = server.serve("/m.onnx", MODEL, OTHER)
    kept = zoo.write("elsewhere.toml", saved(OWN.rstrip()))
    kept.chmod(0o640)
    (zoo.root / "models.toml").symlink_to(kept)
    zoo.zoomake("add", url)
    text = f'{OWN}\n[models.m]\nsource = {{ url = "{url}", sha256 = "{sha256(MODEL)}" }}\n'
    assert kept.read_bytes() == saved(text)
    zoo.zoomake("pin", "m")
    assert kept.read_bytes() == saved(text.replace(sha256(MODEL), sha256(OTHER)))
    assert kept.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("reply", "options", "told"),
    [
        (Reply(status=404), [], "404"),
        (b"<!DOCTYPE html><html>log in</html>", [], "HTML page"),
        (MODEL[:-2000], [], "not an ONNX model"),
        (pack("zip", {"a.onnx": MODEL, "b.onnx": OTHER[:-2000]}), [], "b.onnx is not an ONNX model"),
        (MODEL, ["--backend", "tensorr"], 'did you mean "tensorrt"'),
        (MODEL, ["--name", "taken"], "--name"),
        (MODEL, ["--name", "Taken"], "one folder"),
        (MODEL, ["--name", "../up"], "unsafe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_failed_add_changes_nothing(zoo, server, reply, options, told):
    before = zoo.manifest(f'{OWN}[models.taken]\nsource.path = "t.onnx"\n').read_bytes()
    assert told in refusal(zoo, "add", server.serve("/m.onnx", reply), *options)
    assert manifest(zoo) == before
    assert {path.name for path in zoo.root.glob("build/*")} <= {".state"}


@pytest.mark.slow
def test_add_needs_a_zoo_that_it_can_append_to(zoo):
    zoo.write("m.onnx", MODEL)
    assert "zoomake init" in refusal(zoo, "add", "m.onnx")
    before = zoo.manifest('models = { a = { source = { path = "m.onnx" } } }\n').read_bytes()
    assert "[models.NAME]" in refusal(zoo, "add", "m.onnx")
    assert manifest(zoo) == before


@pytest.mark.slow
def test_two_adds_at_once_both_arrive(zoo):
    zoo.manifest(OWN)
    zoo.write("m.onnx", MODEL)
    for process in [zoo.start("add", "m.onnx", "--name", name, module="pipeline.cli") for name in "ab"]:
        zoo.finish(process)
    assert tomli.loads(manifest(zoo).decode())["models"].keys() == {"a", "b"}


@pytest.mark.slow
def test_pin_renews_a_hub_source_and_its_weights(zoo, server, tmp_path):
    hub = {"HF_ENDPOINT": server.address, "HF_TOKEN": "secret"}
    zoo.manifest('[models.m]\nsource = { hf = "me/m", file = "m.onnx" }\n')
    for seed in (0, 1):
        model, data = split_model(tmp_path, seed)
        server.serve("/me/m/resolve/main/m.onnx", Reply(model, auth="Bearer secret"))
        server.serve("/me/m/resolve/main/m.data", Reply(data, auth="Bearer secret"))
        assert reported(zoo, "pin", "m", env=hub)["changed"]
        zoo.doit(env=hub | {"ZOOMAKE_OFFLINE": "1"})
        assert zoo.model("dist/m/onnx/model.onnx").graph.initializer[0].raw_data == data
    assert "unchanged" in zoo.zoomake("pin", "m", env=hub).stdout


@pytest.mark.slow
def test_a_failed_pin_changes_nothing(zoo, server):
    url = server.serve("/m.onnx", MODEL[:-2000])
    text = f'[models.net]\nsource = {{ url = "{url}", sha256 = "{sha256(MODEL)}" }}\n[models.b]\nsource.path = "b"\n'
    zoo.manifest(text)
    assert "not an ONNX model" in refusal(zoo, "pin", "net")
    assert 'did you mean "net"' in refusal(zoo, "pin", "nett")
    assert "no download" in refusal(zoo, "pin", "b")
    assert manifest(zoo).decode() == text
