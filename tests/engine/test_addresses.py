"""A source whose address changes while its sha256 stays."""

import pytest

from tests.helpers import sha256
from tests.models import dense_model
from tests.onnx_io.model_files import save_external
from tests.small_zoos import checkout
from tests.sources.payloads import SECRET, pack

OLD, NEW = (dense_model(seed).SerializeToString() for seed in (1, 2))


def declare(zoo, where, body=OLD):
    zoo.manifest(f"""
        zoo.cache = "../cache"
        models.m = {{ verify = false, source = {{ {where}, sha256 = "{sha256(body)}" }} }}
    """)


@pytest.mark.parametrize("change", ["path", "query", "file", "revision"])
@pytest.mark.slow
def test_other_bytes_at_the_new_address_fail_warm_as_they_do_cold(zoo, server, change):
    first, second, paths = {
        "path": (f'url = "{server.address}/1"', f'url = "{server.address}/2"', ["/1", "/2"]),
        "query": (f'url = "{server.address}/get?id=1"', f'url = "{server.address}/get?id=2"', ["/get", "/get"]),
        "file": ('hf = "o/r", file = "a"', 'hf = "o/r", file = "b"', ["/o/r/resolve/main/a", "/o/r/resolve/main/b"]),
        "revision": (
            'hf = "o/r", file = "a"',
            'hf = "o/r", file = "a", revision = "v2"',
            ["/o/r/resolve/main/a", "/o/r/resolve/v2/a"],
        ),
    }[change]
    env = {"HF_ENDPOINT": server.address}
    server.serve(paths[0], OLD)
    declare(zoo, first)
    zoo.doit("fetch", env=env)
    server.serve(paths[1], NEW)
    declare(zoo, second)
    for each in (zoo, checkout(zoo, "runner")):
        assert f'its sha256 is "{sha256(NEW)}"' in each.fails(env=env).stderr
        assert not (each.root / "dist/m").exists()
    declare(zoo, first)
    server.requests.clear()
    zoo.doit("fetch", env=env)
    assert server.requests == []


@pytest.mark.slow
def test_a_moved_archive_is_fetched_once_for_all_who_share_the_cache(zoo, server):
    archive = pack("zip", {"a.onnx": OLD, "b.onnx": NEW})
    for path in ("/1.zip", "/2.zip"):
        declare(zoo, f'url = "{server.serve(path, archive)}", member = "a.onnx"', archive)
        zoo.doit("fetch")
    runner = checkout(zoo, "runner")
    runner.edit("models.toml", "a.onnx", "b.onnx")
    assert runner.doit("fetch").with_status("ran") == ["fetch:m"]
    assert [request.path for request in server.requests] == ["/1.zip", "/2.zip"]


@pytest.mark.slow
def test_a_download_counts_even_if_its_job_fails(zoo, server):
    archive = pack("zip", {"a.onnx": OLD})
    declare(zoo, f'url = "{server.serve("/1.zip", archive)}", member = "typo.onnx"', archive)
    zoo.fails()
    zoo.fails()
    zoo.edit("models.toml", '1.zip", member = "typo', '2.zip", member = "a')
    assert "HTTP 404" in zoo.fails().stderr
    assert [request.path for request in server.requests] == ["/1.zip", "/2.zip"]


@pytest.mark.slow
def test_the_weights_beside_a_moved_model_are_checked_too(zoo, server, tmp_path):
    graph = save_external(dense_model(), tmp_path, lambda index: "w.bin").read_bytes()
    weights = (tmp_path / "w.bin").read_bytes()
    server.serve("/1/w.bin", weights)
    server.serve("/2/w.bin", weights[::-1])
    server.serve("/2/m", graph)
    declare(zoo, f'url = "{server.serve("/1/m", graph)}", data."w.bin" = "{sha256(weights)}"', graph)
    zoo.doit("fetch")
    zoo.edit("models.toml", "/1/m", "/2/m")
    assert "the download of w.bin is not the expected file" in zoo.fails().stderr


@pytest.mark.slow
def test_a_local_model_does_not_vouch_for_its_upload(zoo, server):
    zoo.write("m.onnx", OLD)
    zoo.manifest('zoo.cache = "../cache"\nmodels.m.source.path = "m.onnx"')
    zoo.doit("fetch")
    declare(zoo, f'url = "{server.address}/typo.onnx"')
    for each in (zoo, checkout(zoo, "runner")):
        assert "HTTP 404" in each.fails().stderr


@pytest.mark.slow
def test_new_credentials_are_no_new_address(zoo, server, tmp_path):
    url = server.serve("/m", OLD).replace("://", f"://me:{SECRET}1@")
    declare(zoo, f'url = "{url}?id=7&token={SECRET}1&X-Amz-Signature={SECRET}1&Expires={SECRET}1"')
    zoo.doit("fetch")
    zoo.edit("models.toml", f"{SECRET}1", f"{SECRET}2")
    assert zoo.doit("fetch").did_nothing
    checkout(zoo, "runner").doit("fetch")
    assert len(server.requests) == 1
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "models.toml"]
    assert not [path for path in written if SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_offline_says_that_the_address_was_not_checked_until_it_is(zoo, server):
    declare(zoo, f'url = "{server.serve("/1", OLD)}"')
    zoo.doit()
    declare(zoo, f'url = "{server.serve("/2", NEW)}"')
    for _ in range(2):
        assert f"{server.address}/2 was not checked" in zoo.doit(env={"ZOOMAKE_OFFLINE": "1"}).output
    assert len(server.requests) == 1
    assert "not checked yet" in zoo.zoomake("publish", "../release").stderr
    for each in (checkout(zoo, "runner"), zoo):
        assert "wrong hash" in each.fails().stderr


@pytest.mark.slow
def test_pin_counts_as_the_check(zoo, server):
    declare(zoo, f'url = "{server.serve("/1", OLD)}"')
    zoo.doit("fetch")
    declare(zoo, f'url = "{server.serve("/2", OLD)}"')
    zoo.zoomake("pin", "m")
    zoo.doit("fetch")
    assert len(server.seen("/2")) == 1
