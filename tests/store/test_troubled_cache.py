"""A shared cache behind a server that drops connections, is busy, or denies what is missing.

The loopback server plays S3 too, as far as reading goes.
"""

import random
import sys
import time
from types import SimpleNamespace

import pytest

from pipeline.store import storage
from pipeline.store.cache import Record, SharedCache, file_entry, record_entry
from tests.helpers import sha256
from tests.s3 import UNLISTING, use_endpoint
from tests.server import Reply, Server, dead_address
from tests.small_zoos import checkout, write_pair

DATA, KEY = bytes(range(256)) * 50, "a" * 64
RECORD = Record(KEY, {"answer": 42}, []).encode()
BOTH = pytest.mark.parametrize("kind", ["web", pytest.param("s3", marks=pytest.mark.slow)])


def error(status, code):
    return Reply(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), status)


@pytest.fixture
def clock(monkeypatch):
    """The storage's pauses pass at once, and are summed up."""

    def sleep(seconds):
        fake.now += seconds

    fake = SimpleNamespace(now=0, sleep=sleep, monotonic=lambda: fake.now, time=time.time)
    monkeypatch.setattr(storage, "time", fake)
    return fake


@pytest.fixture
def kind():
    return "web"


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def cache(server, kind, warnings, monkeypatch, clock):
    use_endpoint(monkeypatch, server.address)
    server.serve("/zoo/index.json", error(404, "NoSuchKey"))
    server.serve(f"/zoo/{record_entry(KEY)}", RECORD)
    return SharedCache("s3://zoo" if kind == "s3" else f"{server.address}/zoo", writable=False, warn=warnings.append)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3"])
def test_a_file_that_comes_in_parts_survives_a_dropped_connection(server, cache, warnings, tmp_path):
    large = DATA * 4200
    assert len(large) > 50 << 20
    server.serve(f"/zoo/{file_entry(sha256(large))}", large, Reply(large, cut=1000), large)
    assert cache.get_file(sha256(large), tmp_path / "file") and warnings == []


def test_a_web_download_is_resumed_for_as_long_as_it_advances(server, cache, warnings, tmp_path, clock):
    path = f"/zoo/{file_entry(sha256(DATA))}"
    server.serve(path, Reply(DATA, cut=3000))
    assert cache.get_file(sha256(DATA), tmp_path / "file") and (warnings, clock.now) == ([], 0)
    assert server.ranges_asked(path) == [None, *(f"bytes={at}-" for at in range(3000, len(DATA), 3000))]


@pytest.mark.parametrize(
    "replies",
    [
        [Reply(DATA, cut=3000), Reply(DATA, ranges=False)],
        [Reply(DATA[::-1], cut=3000), DATA],
        [Reply(DATA, gzip=True, cut=100, framing="close"), Reply(DATA, gzip=True)],
        [Reply(DATA, framing="chunked", cut=3000), Reply(DATA, framing="chunked")],
    ],
    ids=["no ranges", "replaced", "gzip", "chunked"],
)
def test_a_web_file_arrives_whole(server, cache, warnings, replies, tmp_path):
    server.serve(f"/zoo/{file_entry(sha256(DATA))}", *replies)
    assert cache.get_file(sha256(DATA), tmp_path / "file") and warnings == []


@pytest.mark.parametrize("gzip", [False, True])
def test_a_web_file_may_be_empty_or_wanted_only_in_part(server, tmp_path, gzip):
    noise = random.Random(0).randbytes(3 << 20)
    server.serve("/index.json", Reply(DATA, cut=0), Reply(noise, gzip=gzip))
    server.serve("/empty", Reply(gzip=gzip))
    web = storage.open_storage(server.address)
    assert web.read("index.json", 10) == noise[:10]
    assert (web.read("empty", 10), web.read("missing", 10)) == (b"", None)
    assert [web.download(name, tmp_path / name) for name in ("empty", "missing")] == [sha256(b""), None]
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]
    with pytest.raises(storage.Oversized):
        web.download("index.json", tmp_path / "file", len(noise) - 1)
    assert web.download("index.json", tmp_path / "file", len(noise)) == sha256(noise)


@BOTH
@pytest.mark.parametrize(("name", "then"), [("index.json", error(404, "NoSuchKey")), (record_entry(KEY), RECORD)])
def test_a_busy_server_is_waited_for(server, cache, warnings, clock, name, then):
    server.serve(f"/zoo/{name}", *[error(503, "ServiceUnavailable")] * 6, then)
    assert cache.get_result(KEY) == {"answer": 42} and warnings == [] and clock.now > 0


def test_a_server_that_stays_busy_is_given_up_once(server, cache, warnings, clock):
    server.serve(f"/zoo/{record_entry(KEY)}", Reply(status=503))
    assert [cache.get_result(KEY), cache.get_result(KEY)] == [None, None]
    assert len(warnings) == 1 and "HTTP 503" in warnings[0] and 28 <= clock.now <= 30


@BOTH
def test_a_denied_entry_is_a_missing_one(server, cache, warnings):
    for name in ("index.json", record_entry("b" * 64)):
        server.serve(f"/zoo/{name}", error(403, "AccessDenied"))
    assert cache.get_result("b" * 64) is None and cache.get_result(KEY) == {"answer": 42}
    cache.warn_if_locked_out()
    assert warnings == []


@BOTH
def test_a_cache_that_denies_everything_is_told_of(server, cache, warnings):
    server.serve(f"/zoo/{record_entry(KEY)}", error(403, "AccessDenied"))
    assert cache.get_result(KEY) is None
    cache.warn_if_locked_out()
    assert len(warnings) == 1 and "denied every read" in warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3"])
def test_a_wrong_key_is_not_taken_for_a_missing_entry(server, cache, warnings):
    server.serve("/zoo/index.json", error(403, "InvalidAccessKeyId"))
    assert cache.get_result(KEY) is None and "unreachable" in warnings[0]


def test_a_key_that_may_not_list_fills_and_uses_the_cache(zoo, s3, monkeypatch):
    use_endpoint(monkeypatch, s3.endpoint, UNLISTING)
    env = {"ZOOMAKE_CACHE": s3.url}
    assert "warning" not in write_pair(zoo).doit(env=env).output
    run = checkout(zoo, "runner").doit(env=env)
    assert run.with_status("restored") == list(run.tasks)


def test_a_web_cache_needs_no_extra_and_goes_through_the_proxy(monkeypatch, warnings):
    for name in ("fsspec", "aiohttp"):
        monkeypatch.setitem(sys.modules, name, None)
    with Server() as proxy, dead_address() as origin:
        proxy.serve(f"/zoo/{record_entry(KEY)}", RECORD)
        for name, value in {"http_proxy": proxy.address, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        cache = SharedCache(f"{origin}/zoo", writable=True, warn=warnings.append)
        assert cache.get_result(KEY) == {"answer": 42} and not cache.put(KEY, {}, {}) and warnings == []
    assert proxy.requests[-1].target == f"{origin}/zoo/{record_entry(KEY)}"


def test_an_endless_web_file_is_refused(server, cache, warnings, tmp_path, monkeypatch):
    monkeypatch.setenv("ZOOMAKE_MAX_DOWNLOAD_BYTES", "1M")
    server.serve(f"/zoo/{file_entry(KEY)}", Reply(DATA, endless=True))
    assert not cache.get_file(KEY, tmp_path / "file") and "download limit" in warnings[0]
    assert list(tmp_path.iterdir()) == []
