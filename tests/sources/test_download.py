import gzip
import io
import os
import sys
import zlib

import pytest

from pipeline.errors import BuildError
from pipeline.sources import download as download_module
from pipeline.sources.download import download
from tests.helpers import sha256
from tests.server import Reply, dead_address, redirect
from tests.sources.payloads import DATA, OTHER, PAGE, POINTER

PIN = sha256(DATA)


@pytest.fixture
def arrives(tmp_path):
    def check(*urls, pin=PIN, data=DATA):
        assert download(urls, tmp_path, pin) == sha256(data)
        assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {f"{sha256(data)}.blob": data}

    return check


@pytest.fixture
def refusal(tmp_path):
    def text(*urls, pin=PIN):
        with pytest.raises(BuildError) as caught:
            download(urls, tmp_path, pin)
        assert not list(tmp_path.glob("*.blob"))
        return str(caught.value)

    return text


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.delenv("ZOOMAKE_DOWNLOAD_BACKOFF")
    slept = []
    monkeypatch.setattr(download_module.time, "sleep", slept.append)
    return slept


@pytest.mark.parametrize("pinned", [sha256(DATA), ""], ids=["pinned", "unpinned"])
@pytest.mark.parametrize(
    "replies",
    [
        [DATA],
        [Reply(DATA, framing="chunked")],
        [Reply(DATA, framing="close")],
        [Reply(DATA, framing="close", ranges=False)],
        [Reply(DATA, gzip=True)],
        [Reply(DATA, gzip=True, framing="close")],
        [Reply(zlib.compress(DATA), headers={"Content-Encoding": "deflate"})],
        [Reply(DATA, headers={"Content-Encoding": "aws-chunked"})],
        [Reply(DATA, cut=500), DATA],
        [Reply(DATA, cut=0), DATA],
        [Reply(DATA, cut=5000, framing="chunked"), DATA],
        [Reply(DATA, cut=5000, framing="close"), Reply(DATA, framing="close")],
        [Reply(DATA, cut=5000, framing="close"), Reply(DATA, framing="close", ranges=False)],
        [Reply(DATA, cut=5000, gzip=True), DATA],
        [Reply(DATA, cut=5000, gzip=True, framing="close"), Reply(DATA, gzip=True)],
        [Reply(DATA, cut=5000), Reply(DATA, gzip=True)],
        [Reply(DATA, cut=5000), Reply(DATA, ranges=False)],
        [Reply(DATA, cut=5000), Reply(status=416), DATA],
        [Reply(DATA, cut=5000), Reply(DATA, 206, {"Content-Range": "bytes 0-99999/100000"}), DATA],
        [Reply(DATA[:9000], 206, {"Content-Range": "bytes 0-8999/100000", "ETag": None}), DATA],
        [Reply(OTHER, cut=5000), DATA],
        [Reply(OTHER, cut=5000, headers={"ETag": None}), Reply(DATA, headers={"ETag": None})],
        [Reply(status=500), Reply(status=429), Reply(status=503), Reply(status=408), DATA],
    ],
    ids=lambda replies: "",
)
def test_the_whole_file_arrives_however_it_is_sent(server, arrives, replies, pinned):
    arrives(server.serve("/m", *replies), pin=pinned)


@pytest.mark.parametrize("pinned", [sha256(DATA), ""], ids=["pinned", "unpinned"])
def test_cuts_cost_no_retries_while_the_file_grows(server, arrives, pinned):
    arrives(server.serve("/m", Reply(DATA, cut=10_000)), pin=pinned)
    assert server.ranges_asked("/m") == [None, *(f"bytes={n}0000-" for n in range(1, 10))]


@pytest.mark.parametrize("reply", [Reply(DATA, cut=1), Reply(DATA, cut=9000, ranges=False)])
def test_cuts_that_get_nowhere_are_given_up(server, refusal, reply):
    assert "cut short" in refusal(server.serve("/m", reply))
    assert len(server.requests) <= 6


def test_the_next_run_resumes(server, arrives, refusal):
    assert "HTTP 503" in refusal(server.serve("/m", Reply(DATA, cut=7000), Reply(status=503)))
    arrives(server.serve("/n", DATA))
    assert server.ranges_asked("/n") == ["bytes=7000-"]


@pytest.mark.parametrize(
    ("left", "asked"),
    [
        (OTHER[:7000], ["bytes=7000-", None]),
        (OTHER, ["bytes=100000-", None]),
        (DATA + b"more", ["bytes=100004-", None]),
        (DATA, []),
    ],
    ids=["stale", "stale and whole", "too long", "whole"],
)
def test_what_a_killed_run_left_is_never_trusted(server, arrives, tmp_path, left, asked):
    (tmp_path / f".{sha256(DATA)}.part").write_bytes(left)
    arrives(server.serve("/m", DATA))
    assert server.ranges_asked("/m") == asked


def test_a_stale_part_is_replaced_over_a_connection_that_keeps_breaking(server, arrives, tmp_path):
    (tmp_path / f".{sha256(DATA)}.part").write_bytes(OTHER[:95_000])
    arrives(server.serve("/m", Reply(DATA, cut=10_000)))


@pytest.mark.parametrize("pinned", [True, False])
def test_a_gzip_file_that_is_labelled_as_an_encoding_stays_packed(server, arrives, pinned):
    packed = gzip.compress(DATA)
    url = server.serve("/m.tar.gz", Reply(packed, headers={"Content-Encoding": "gzip"}))
    arrives(url, pin=sha256(packed) if pinned else "", data=packed)


def test_pauses_double_and_take_under_four_seconds_in_all(server, refusal, pauses):
    assert "HTTP 502 Bad Gateway" in refusal(server.serve("/m", Reply(status=502)))
    assert pauses == [0.25, 0.5, 1, 2]


@pytest.mark.parametrize(("asked", "pause"), [("3", 3), ("99999", 30), ("soon", 0.25)])
def test_retry_after_is_honoured_within_reason(server, arrives, pauses, asked, pause):
    arrives(server.serve("/m", Reply(status=429, headers={"Retry-After": asked}), DATA))
    assert pauses == [pause]


@pytest.mark.parametrize("status", [204, 302, 401, 403, 404, 410])
def test_a_lasting_refusal_is_not_retried(server, refusal, status):
    assert f"HTTP {status}" in refusal(server.serve("/m", Reply(status=status)))
    assert len(server.requests) == 1


def test_mirrors_are_tried_in_order_without_waiting_for_a_dead_one(server, arrives, pauses):
    replies = {"/a": Reply(status=500), "/b": OTHER, "/c": PAGE, "/d": Reply(OTHER, cut=900), "/e": DATA, "/f": DATA}
    with dead_address() as dead:
        arrives(f"{dead}/m", *(server.serve(path, reply) for path, reply in replies.items()))
    assert [request.path for request in server.requests] == ["/a", "/b", "/c", "/d", "/e", "/e"]
    assert pauses == []


def test_every_address_gets_its_own_line(server, refusal):
    with dead_address() as dead:
        text = refusal(f"{dead}/m", f"{server.address}/gone", server.serve("/m", OTHER))
    assert f"{dead}/m: the connection failed: Connection refused" in text
    assert "/gone: HTTP 404 Not Found" in text
    assert f'its sha256 is "{sha256(OTHER)}"' in text


@pytest.mark.parametrize(
    "reply",
    [Reply(OTHER), Reply(OTHER, gzip=True), Reply(OTHER, framing="close"), Reply(OTHER, cut=10_000)],
    ids=["plain", "gzip", "no length", "cut"],
)
def test_a_wrong_hash_prints_both_and_leaves_nothing(server, refusal, tmp_path, reply):
    text = refusal(server.serve("/m", reply))
    assert f"100000 bytes with sha256 {sha256(OTHER)}" in text
    assert f"expected sha256 {sha256(DATA)}" in text
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("pinned", [sha256(DATA), ""], ids=["wrong", "missing"])
@pytest.mark.parametrize("options", [{}, {"gzip": True}, {"framing": "close"}], ids=str)
@pytest.mark.parametrize(("body", "named"), [(POINTER, "Git LFS pointer"), (PAGE, "HTML page"), (b"", "empty")])
def test_a_stand_in_is_named(server, refusal, body, named, options, pinned):
    assert named in refusal(server.serve("/m", Reply(body, **options)), pin=pinned)


@pytest.mark.parametrize(
    "reply",
    [Reply(stall=-1), Reply(DATA, stall=10), Reply(trickle="headers"), Reply(trickle="body")],
    ids=["silent", "stalls", "trickles headers", "trickles body"],
)
def test_a_slow_server_is_given_up(server, refusal, monkeypatch, reply):
    monkeypatch.setenv("ZOOMAKE_DOWNLOAD_TIMEOUT", "0.2")
    monkeypatch.setenv("ZOOMAKE_DOWNLOAD_RETRIES", "1")
    assert "timed out" in refusal(server.serve("/m", reply))


def test_a_stalled_download_resumes(server, arrives, monkeypatch):
    monkeypatch.setenv("ZOOMAKE_DOWNLOAD_TIMEOUT", "0.5")
    arrives(server.serve("/m", Reply(DATA, stall=300), DATA))
    assert server.ranges_asked("/m")[-1] == "bytes=300-"


def test_redirects_are_followed_without_reading_their_bodies(server, other, arrives):
    other.serve("/é x", Reply(DATA, cut=60_000))
    other.serve("/b/hop", redirect("../é x".encode().decode("latin-1"), 307))
    arrives(server.serve("/m", Reply(b"x" * 999, 301, {"Location": f"{other.address}/b/hop"}, endless=True)))
    assert other.ranges_asked("/é x") == [None, "bytes=60000-"]


@pytest.mark.parametrize(
    ("target", "reason"),
    [("/m", "redirects more than 20"), ("file:///m.onnx", "no valid http"), ("http://[", "no valid http")],
)
def test_a_bad_redirect_is_refused(server, refusal, target, reason):
    assert reason in refusal(server.serve("/m", redirect(target)))


@pytest.mark.parametrize(
    "reply",
    [Reply(DATA), Reply(DATA, endless=True), Reply(bytes(100_000), gzip=True)],
    ids=["declared", "endless", "gzip"],
)
def test_the_size_limit_holds_and_a_mirror_may_still_deliver(server, refusal, arrives, monkeypatch, tmp_path, reply):
    monkeypatch.setenv("ZOOMAKE_MAX_DOWNLOAD_BYTES", "50k")
    url = server.serve("/m", reply)
    text = refusal(url)
    assert "download limit of 50.0 kB" in text
    assert "ZOOMAKE_MAX_DOWNLOAD_BYTES" in text
    assert (len(server.requests), os.listdir(tmp_path)) == (1, [])
    arrives(url, server.serve("/small", b"small"), pin=sha256(b"small"), data=b"small")


def test_a_declared_size_is_refused_before_the_body(server, refusal, monkeypatch):
    url = server.serve("/m", Reply(DATA, headers={"Content-Length": 1 << 60}, stall=0))
    assert "download limit of 64.0 GB" in refusal(url)
    monkeypatch.setenv("ZOOMAKE_MAX_DOWNLOAD_BYTES", str(1 << 61))
    assert "no space left" in refusal(url)


def test_offline_asks_nobody(server, refusal, arrives, monkeypatch):
    url = server.serve("/m", DATA)
    monkeypatch.setenv("ZOOMAKE_OFFLINE", "1")
    assert "ZOOMAKE_OFFLINE" in refusal(url)
    assert server.requests == []
    monkeypatch.setenv("ZOOMAKE_OFFLINE", "0")
    arrives(url)


@pytest.mark.parametrize("value", ["soon", "-1", "nan", "inf"])
@pytest.mark.parametrize("variable", ["ZOOMAKE_DOWNLOAD_TIMEOUT", "ZOOMAKE_MAX_DOWNLOAD_BYTES"])
def test_a_bad_setting_is_named(server, refusal, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert f'{variable} is "{value}"' in refusal(server.serve("/m", DATA))


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_shows_on_a_terminal_only(server, arrives, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    arrives(server.serve("/m.onnx", DATA))
    assert "m.onnx:   0%" in screen.getvalue() if terminal else screen.getvalue() == ""
