"""Every kind of storage keeps the same promises."""

import uuid

import pytest

from pipeline.store.digest import hash_bytes
from pipeline.store.storage import SourceChanged, StorageError, local_folder, open_storage, shown
from tests.s3 import use_endpoint
from tests.server import Reply, Server, dead_address

DATA = bytes(range(256)) * 50


@pytest.fixture(params=["folder", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    if request.param == "s3":
        return open_storage(request.getfixturevalue("s3").url)
    return open_storage(str(tmp_path / "place") if request.param == "folder" else f"memory://{uuid.uuid4().hex}")


def test_files_come_back_as_they_went(storage, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    storage.upload(tmp_path / "file", "a [1]/b é/file", hash_bytes(DATA))
    storage.write("a [1]/note", b"first")
    storage.write("a [1]/note", b"second")
    storage.write("a [1]b/empty", b"")
    assert storage.download("a [1]/b é/file", tmp_path / "copy") == hash_bytes(DATA)
    assert (tmp_path / "copy").read_bytes() == DATA
    assert [storage.read("a [1]/note", most) for most in (3, 100)] == [b"sec", b"second"]
    assert storage.read("a [1]b/empty", 100) == b""
    sizes = {name: stored.size for name, stored in storage.listing("a [1]").items()}
    assert sizes == {"a [1]/b é/file": len(DATA), "a [1]/note": 6}
    storage.delete("a [1]/note")
    assert storage.size("a [1]/note") is None
    assert storage.size("a [1]") is None


def test_what_is_missing_is_no_error(storage, tmp_path):
    storage.delete("a/b")
    assert storage.read("a/b", 10) is None
    assert storage.download("a/b", tmp_path / "copy") is None
    assert storage.listing("a") == {}


@pytest.mark.parametrize("name", ["other", "gone"])
def test_a_file_without_its_hash_is_not_stored(storage, tmp_path, name):
    (tmp_path / "other").write_bytes(b"other")
    with pytest.raises(SourceChanged):
        storage.upload(tmp_path / name, "a/file", hash_bytes(DATA))
    assert storage.listing("a") == {}


def test_a_folder_has_three_spellings(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spellings = ["my cache", "~/my cache", (tmp_path / "my cache").as_uri()]
    assert set(map(local_folder, spellings)) == {tmp_path / "my cache"}
    assert local_folder("s3://bucket/prefix") is None


@pytest.mark.parametrize(
    ("location", "public"),
    [
        ("s3://key:hunter2@bucket/prefix", "s3://bucket/prefix"),
        ("s3://key:hun/t@er2@bucket/prefix", "s3://bucket/prefix"),
        ("s3://key:hun?ter2@bucket/prefix", "s3://***"),
        ("https://host/cache?token=hunter2", "https://host/cache"),
        ("https://host/cache?token=me@hunter2", "https://***"),
        ("simplecache::sftp://me:hunter2@host/x", "simplecache::sftp://host/x"),
        ("folder/me@home", "folder/me@home"),
    ],
)
def test_a_location_is_shown_without_secrets(location, public):
    assert shown(location) == public


def test_a_web_address_is_read_only_and_keeps_its_query():
    with Server() as server:
        server.serve("/cache/a", DATA)
        server.serve("/cache/private", Reply(status=403))
        storage = open_storage(f"{server.address}/cache?token=hunter2")
        assert storage.read("a", len(DATA)) == DATA
        assert storage.read("b", 10) is None
        with pytest.raises(StorageError, match="403") as refusal:
            storage.read("private", 10)
        with pytest.raises(StorageError, match="can only be read"):
            storage.write("a", b"")
    assert "hunter2" not in str(refusal.value)
    assert all(request.target.endswith("?token=hunter2") for request in server.requests)


def test_offline_forbids_a_url_before_any_request(monkeypatch):
    monkeypatch.setenv("ZOOMAKE_OFFLINE", "1")
    with Server() as server, pytest.raises(StorageError, match="ZOOMAKE_OFFLINE"):
        open_storage(server.address)
    assert server.requests == []


def test_a_silent_server_is_given_up(monkeypatch):
    monkeypatch.setenv("ZOOMAKE_STORAGE_TIMEOUT", "0.2")
    with Server() as server, pytest.raises(StorageError, match=r"no answer for 0\.2 s"):
        server.serve("/index.json", Reply(stall=-1))
        open_storage(server.address)


def test_a_refused_connection_is_told_without_the_keys(monkeypatch):
    with dead_address() as address, pytest.raises(StorageError, match="Could not connect") as refusal:
        use_endpoint(monkeypatch, address)
        open_storage("s3://key:swordfish@bucket/prefix")
    assert "swordfish" not in str(refusal.value)


def test_an_unknown_protocol_is_named():
    with pytest.raises(StorageError, match='unknown protocol "s4"'):
        open_storage("s4://bucket")
