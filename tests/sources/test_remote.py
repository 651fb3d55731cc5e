import tomllib

import pytest

from pipeline.errors import BuildError
from pipeline.sources.hub import HubSource
from pipeline.sources.url import UrlSource
from tests.helpers import sha256
from tests.server import Reply, redirect
from tests.sources.payloads import DATA, OTHER, POINTER, obtain


def test_only_what_is_not_present_is_downloaded(server, tmp_path, monkeypatch):
    server.serve("/d/w/a b.bin", OTHER)
    source = UrlSource(server.serve("/d/m.onnx", DATA) + "?key=1", sha256(DATA), data={"w/a b.bin": sha256(OTHER)})
    got = obtain(source, tmp_path / "new", ())
    assert (got.name, got.model.read_bytes(), got.data_blob("w/a b.bin").read_bytes()) == ("m.onnx", DATA, OTHER)
    got.model.write_bytes(b"tampered")
    assert obtain(source, tmp_path / "new", {sha256(OTHER)}).model.read_bytes() == DATA
    assert [request.target for request in server.requests] == [
        "/d/m.onnx?key=1",
        "/d/w/a%20b.bin?key=1",
        "/d/m.onnx?key=1",
    ]
    monkeypatch.setenv("ZOOMAKE_OFFLINE", "1")
    assert obtain(source, tmp_path / "new", {sha256(DATA), sha256(OTHER)}).model == got.model


def test_a_data_file_is_looked_for_beside_each_mirror(server, other, tmp_path):
    other.serve("/b/w", OTHER)
    source = UrlSource(
        server.serve("/a/m", DATA) + "?key=1", sha256(DATA), (f"{other.address}/b/m",), data={"w": sha256(OTHER)}
    )
    assert obtain(source, tmp_path, ()).data_blob("w").read_bytes() == OTHER
    assert [request.target for request in other.requests] == ["/b/w"]


def test_missing_hashes_come_as_a_line_to_paste_and_the_files_stay(server, tmp_path):
    url = server.serve("/m.onnx", DATA)
    server.serve('/w"1', OTHER)
    with pytest.raises(BuildError) as caught:
        obtain(UrlSource(url, data={'w"1': ""}), tmp_path, ())
    pasted = tomllib.loads(f"source = {{ {caught.value.fix.partition(': ')[2]} }}")["source"]
    assert pasted == {"sha256": sha256(DATA), "data": {'w"1': sha256(OTHER)}}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        f"{sha256(d)}.blob": d for d in (DATA, OTHER)
    }


def test_an_unlisted_data_file_says_what_to_add(server, tmp_path):
    got = obtain(UrlSource(server.serve("/m.onnx", DATA), sha256(DATA)), tmp_path, ())
    with pytest.raises(BuildError, match=r'add data = \{ "m.onnx_data" = "" \}'):
        got.data_blob("m.onnx_data")


def test_a_pointer_in_the_place_of_weights_is_named_even_with_its_own_hash(server, tmp_path):
    server.serve("/w", POINTER)
    source = UrlSource(server.serve("/m.onnx", DATA), sha256(DATA), data={"w": sha256(POINTER)})
    with pytest.raises(BuildError, match="Git LFS pointer"):
        obtain(source, tmp_path, ()).data_blob("w")


def test_the_hub_token_goes_to_the_hub_alone(server, other, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.address)
    server.serve("/o/r/resolve/v1/onnx/m.onnx", Reply(DATA, auth="Bearer hf_secret"))
    server.serve("/o/r/resolve/v1/onnx/w", redirect(other.serve("/cdn", OTHER)))
    source = HubSource("o/r", "onnx/m.onnx", "v1", sha256(DATA), {"w": sha256(OTHER)})
    with pytest.raises(BuildError, match=r"(?s)HTTP 401.*HF_TOKEN"):
        obtain(source, tmp_path, ())
    monkeypatch.setenv("HF_TOKEN", " hf_secret\n")
    assert obtain(source, tmp_path, ()).data_blob("w").read_bytes() == OTHER
    assert server.requests[-1].headers["Authorization"] == "Bearer hf_secret"
    obtain(UrlSource(other.serve("/m", DATA), sha256(DATA)), tmp_path, ())
    assert len(other.requests) == 2
    assert "hf_secret" not in repr(other.requests)


def test_a_malformed_token_is_refused_unseen(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.address)
    monkeypatch.setenv("HF_TOKEN", "hf_secret\nX: 1")
    with pytest.raises(BuildError, match="HF_TOKEN") as caught:
        obtain(HubSource("o/r", "m.onnx", sha256=sha256(DATA)), tmp_path, ())
    assert "hf_secret" not in str(caught.value)
