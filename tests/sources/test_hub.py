"""The Hugging Face Hub, played by the loopback server with the headers that its own client reads."""

import pytest
import tomli

from pipeline.errors import BuildError
from pipeline.sources import download
from pipeline.sources.hub import HubSource, RepositoryPage, parse_hub_address
from tests.cli.commands import reported
from tests.helpers import sha256
from tests.models import dense_model
from tests.onnx_io.model_files import save_external
from tests.server import Reply, redirect
from tests.sources.payloads import DATA

PATH, COMMIT = "/o/r/resolve/main/m.onnx", "0123456789" * 4
SOURCE = HubSource("o/r", "m.onnx")


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.address)
    return server


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://huggingface.co/o/r/blob/main/onnx/m.onnx", HubSource("o/r", "onnx/m.onnx")),
        ("https://huggingface.co/o/r/resolve/v1.0/m.onnx?download=true", HubSource("o/r", "m.onnx", "v1.0")),
        ("https://hf.co/gpt2/raw/main/a%20b.onnx#L1", HubSource("gpt2", "a b.onnx")),
        ("https://huggingface.co/o/r/blob/refs%2Fpr%2F7/m.onnx", HubSource("o/r", "m.onnx", "refs/pr/7")),
        ("https://huggingface.co/o/r/blob/refs/pr/7/blob/x/m.onnx", HubSource("o/r", "blob/x/m.onnx", "refs/pr/7")),
        ("http://127.0.0.1:1/api/hub/o/r/blob/main/m.onnx", SOURCE),
        ("https://huggingface.co/spaces/o/r/blob/main/m.onnx", "https://huggingface.co/spaces/o/r/resolve/main/m.onnx"),
        ("https://huggingface.co.example.org/o/r/blob/main/m.onnx", None),
        ("https://me:secret@huggingface.co/o/r/resolve/main/m.onnx", None),
        ("http://127.0.0.1:1/api/hub/m.onnx", None),
    ],
)
def test_an_address_is_read_as_a_browser_shows_it(monkeypatch, address, expected):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1/api/hub/")
    assert parse_hub_address(address) == (expected or address)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("o/r.1", ["o/r.1"]),
        ("gpt2/?library=onnx", ["gpt2"]),
        ("o/r/tree/v2", ["o/r", "v2"]),
        ("o/r/tree/refs%2Fpr%2F7/onnx/a%20b/", ["o/r", "refs/pr/7", "onnx/a b"]),
    ],
)
def test_a_page_that_is_no_file_is_a_repository(page, expected):
    assert parse_hub_address(f"https://huggingface.co/{page}") == RepositoryPage(*expected)


def test_the_page_of_a_data_set_is_named():
    with pytest.raises(BuildError, match="page of a data set or a Space"):
        parse_hub_address("https://huggingface.co/datasets/o/r")


@pytest.mark.slow
def test_add_logs_in_writes_the_commit_and_finds_a_free_name(zoo, hub, other, tmp_path):
    graph = save_external(dense_model(), tmp_path, lambda index: "w.bin").read_bytes()
    weights = (tmp_path / "w.bin").read_bytes()
    moved = {"Location": other.serve("/cdn", graph), "X-Repo-Commit": COMMIT}
    hub.serve("/o/net-v1.5/resolve/main/onnx/model.onnx", Reply(b"", 302, moved, auth="Bearer hf_x"))
    hub.serve(f"/o/net-v1.5/resolve/{COMMIT}/onnx/w.bin", Reply(weights, auth="Bearer hf_x"))
    zoo.manifest("")
    address, env = f"{hub.address}/o/net-v1.5/blob/main/onnx/model.onnx?download=true", {"HF_TOKEN": "hf_x"}
    names = [reported(zoo, "add", address, env=env)["model"] for _ in range(3)]
    assert names == ["model", "net-v1_5", "net-v1_5-model"]
    assert tomli.loads((zoo.root / "models.toml").read_text())["models"]["model"]["source"] == {
        "hf": "o/net-v1.5",
        "file": "onnx/model.onnx",
        "revision": COMMIT,
        "sha256": sha256(graph),
        "data": {"w.bin": sha256(weights)},
    }
    assert "warning" not in zoo.doit("fetch").output
    assert len(hub.requests) == 6 and "hf_x" not in repr(other.requests)


@pytest.mark.parametrize(("named", "revision"), [(COMMIT, COMMIT), (None, "main"), ("../x", "main")])
def test_a_mirror_that_names_no_commit_with_the_file_is_asked_for_it(hub, tmp_path, named, revision):
    hub.serve(PATH, DATA, Reply(DATA, headers={"X-Repo-Commit": named}))
    assert SOURCE.download_at_commit(tmp_path) == HubSource("o/r", "m.onnx", revision, sha256(DATA))


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("HOME", ".", ".cache/huggingface/token"),
        ("XDG_CACHE_HOME", "x", "x/huggingface/token"),
        ("HF_HOME", "h", "h/token"),
        ("HF_TOKEN_PATH", "t", "t"),
    ],
)
def test_the_token_of_a_login_is_sent(hub, tmp_path, monkeypatch, variable, value, file):
    for name in ("HF_TOKEN_PATH", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path / value))
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("hf_stored\r\n", "utf-8-sig")
    hub.serve(PATH, Reply(DATA, auth="Bearer hf_stored"))
    assert SOURCE.download(tmp_path) == sha256(DATA)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert SOURCE.token() == ""
    monkeypatch.setenv("HF_TOKEN", "hf_given")
    assert SOURCE.token() == "hf_given"


def test_an_expired_token_is_named_and_costs_no_public_file(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    hub.serve(PATH, Reply(status=401), DATA, Reply(status=401))
    assert SOURCE.download(tmp_path) == sha256(DATA)
    assert [request.headers.get("Authorization") for request in hub.requests] == ["Bearer hf_old", None]
    with pytest.raises(BuildError, match="the token was refused"):
        SOURCE.download(tmp_path)


def test_the_hubs_offline_switch_holds_for_the_hub_alone(zoo, hub):
    model = dense_model().SerializeToString()
    hub.serve(PATH, model)
    zoo.manifest(f"""
        models.hub.source = {{ hf = "o/r", file = "m.onnx", sha256 = "{"0" * 64}" }}
        models.web.source = {{ url = "{hub.serve("/web", model)}", sha256 = "{sha256(model)}" }}
    """)
    run = zoo.fails("--continue", "fetch", env={"HF_HUB_OFFLINE": "1"})
    assert run.with_status("failed") == ["fetch:hub"] and "HF_HUB_OFFLINE forbids the network" in run.stderr
    assert [request.path for request in hub.requests] == ["/web"]


@pytest.mark.parametrize(
    ("header", "pause"),
    [('"resolvers";r=0;t=240', 241), ('"api";r=9;t=100, "resolvers"; r=0; t=2', 3), ('"api";r=9;t=100', 0), ("?", 0)],
)
def test_a_rate_limit_is_waited_out(hub, tmp_path, monkeypatch, capsys, header, pause):
    slept = []
    monkeypatch.setattr(download.time, "sleep", slept.append)
    hub.serve(PATH, Reply(status=429, headers={"RateLimit": header}), DATA)
    assert (SOURCE.download(tmp_path), slept) == (sha256(DATA), [pause])
    assert ("waiting 241 s" in capsys.readouterr().err) == (pause == 241)


@pytest.mark.parametrize(
    ("status", "headers", "told"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "is gated.*ask for access"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated.*ask for access"),
        (401, {"X-Error-Code": "RepoNotFound"}, "does not exist, or is private"),
        (401, {}, "does not exist, or is private.*check its name"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no such revision"),
        (404, {"X-Error-Code": "EntryNotFound"}, "no such file(?!.*HF_TOKEN)"),
        (429, {"RateLimit": '"api";r=0;t=86400'}, "the rate limit ends in 86400 s"),
    ],
)
def test_a_refusal_is_told_by_its_cause_at_once(hub, tmp_path, status, headers, told):
    hub.serve(PATH, redirect("/new/r/resolve/main/m.onnx", 307))
    hub.serve("/new/r/resolve/main/m.onnx", Reply(status=status, headers=headers))
    with pytest.raises(BuildError, match=f"(?s){told}"):
        SOURCE.download(tmp_path)
    assert len(hub.requests) == 2
