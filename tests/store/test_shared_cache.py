"""Real builds in separate folders that share only a cache."""

import numpy as np
import pytest

from pipeline.store.cache import file_entry
from pipeline.store.storage import open_storage
from tests.helpers import pretend_version, sha256
from tests.models import dense_model, parse, with_weights
from tests.s3 import use_endpoint
from tests.server import dead_address
from tests.small_zoos import checkout, contents, served, write_pair
from tests.sources.payloads import pack

WEIGHT = np.random.default_rng(0).standard_normal((512, 512), dtype=np.float32)
MANIFEST = """
[models.m]
source = %s
steps = [{ use = "set_metadata", values = { team = "vision" } }, { use = "rename", names = { y = "out" } }]
targets.onnxruntime.steps = [{ use = "duplicate_output", output = "out" }]
targets.fixed = { backend = "onnx", steps = [{ use = "set_input_shapes", dims = { batch = 1 } }] }
"""


@pytest.fixture
def download(zoo, server):
    """The bytes of the zoo's one source."""
    model = parse("g (float[batch, 512] x) => (float[batch, 512] y) { y = MatMul(x, w) }")
    with_weights(model, w=WEIGHT)
    zoo.manifest(MANIFEST % served(server, model.SerializeToString()))
    return model.SerializeToString()


def restored_all(run):
    return bool(run.tasks) and run.with_status("restored") == list(run.tasks)


@pytest.mark.slow
def test_an_empty_folder_runs_nothing_and_downloads_nothing(zoo, server, download, location):
    env = {"ZOOMAKE_CACHE": location}
    first = zoo.doit("-n", 2, env=env)
    assert first.with_status("ran") == list(first.tasks) and len(server.requests) == 1
    runner = checkout(zoo, "runner")
    second = runner.doit(env=env)
    assert restored_all(second) and "warning" not in first.output + second.output
    assert len(server.requests) == 1
    assert contents(runner.root / "dist") == contents(zoo.root / "dist")
    assert len(runner.sums().splitlines()) == 4
    # Four steps and two artifacts have these weights.
    stored = sum(entry.size for entry in open_storage(location).listing("v1").values())
    assert WEIGHT.nbytes < stored < 1.05 * WEIGHT.nbytes


@pytest.mark.parametrize("kind", ["files", "jobs"])
@pytest.mark.slow
def test_damaged_entries_are_reported_rebuilt_and_replaced(zoo, download, location, kind):
    env, storage = {"ZOOMAKE_CACHE": location}, open_storage(location)
    zoo.doit(env=env)
    for name, entry in storage.listing(f"v1/{kind}").items():
        data = bytearray(storage.read(name, entry.size))
        data[len(data) // 2] ^= 1
        storage.write(name, bytes(data))
    victim = checkout(zoo, "victim")
    run = victim.doit(env=env)
    assert "damaged entry" in run.stderr and len(run.with_status("ran", "step")) == 4
    assert victim.sums() == zoo.sums()
    for line in victim.sums().splitlines():
        assert sha256((victim.root / "dist" / line[66:]).read_bytes()) == line[:64]
    healed = checkout(zoo, "later").doit(env=env)
    assert restored_all(healed) and "damaged" not in healed.output


@pytest.mark.slow
def test_an_evicted_file_is_made_again(zoo, server, download, tmp_path):
    env = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    zoo.doit(env=env)
    (tmp_path / "cache" / file_entry(sha256(download))).unlink()
    runner = checkout(zoo, "runner")
    assert runner.doit(env=env).with_status("ran") == ["fetch:m"]
    assert len(server.requests) == 2 and runner.sums() == zoo.sums()
    assert (tmp_path / "cache" / file_entry(sha256(download))).read_bytes() == download


@pytest.mark.parametrize("lost", ["v1", "v1/files", "v1/jobs"])
@pytest.mark.slow
def test_an_up_to_date_zoo_refills_a_trimmed_cache(zoo, server, download, location, lost):
    env, storage = {"ZOOMAKE_CACHE": location}, open_storage(location)
    zoo.doit(env=env)
    whole = set(storage.listing("v1"))
    for name in storage.listing(lost):
        storage.delete(name)
    assert zoo.doit(env=env).did_nothing
    refilled = storage.listing("v1")
    assert set(refilled) == whole
    assert zoo.doit(env=env).did_nothing and storage.listing("v1") == refilled
    assert restored_all(checkout(zoo, "runner").doit(env=env)) and len(server.requests) == 1


@pytest.mark.slow
def test_a_read_only_run_restores_and_adds_nothing(zoo, download, location):
    zoo.doit(env={"ZOOMAKE_CACHE": location})
    before = open_storage(location).listing("v1")
    branch = checkout(zoo, "branch")
    branch.edit("models.toml", "batch = 1", "batch = 2")
    run = branch.doit(env={"ZOOMAKE_CACHE": location, "ZOOMAKE_CACHE_READONLY": "1"})
    assert run.with_status("ran") == ["step:m:fixed:1-set_input_shapes", "check:m:fixed", "build:m:fixed"]
    assert open_storage(location).listing("v1") == before


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_an_unreachable_cache_is_one_warning(zoo, kind, monkeypatch):
    with dead_address() as address:
        use_endpoint(monkeypatch, address)
        location = "s3://bucket/cache" if kind == "s3" else "first.onnx/cache"
        run = write_pair(zoo).doit(env={"ZOOMAKE_CACHE": location})
    assert run.with_status("ran") == list(run.tasks)
    assert run.output.count("warning") == 1 and location in run.stderr


@pytest.mark.parametrize(
    ("library", "checked_again"),
    [("onnxruntime", ["check:m:onnx", "check:m:opencv"]), ("opencv_python_headless", ["check:m:opencv"])],
)
@pytest.mark.slow
def test_a_check_is_reused_only_under_the_same_runtime_version(zoo, tmp_path, library, checked_again):
    pytest.importorskip("cv2")
    zoo.save("m.onnx", dense_model())
    zoo.manifest("""
        [zoo]
        cache = "../cache"
        [models.m]
        source = { path = "m.onnx" }
        steps = [{ use = "rename", names = { y = "out" } }]
        targets = { onnx = {}, opencv = {} }
    """)
    zoo.doit()
    upgraded = checkout(zoo, "upgraded")
    run = upgraded.doit(env={"PYTHONPATH": pretend_version(tmp_path / "site", library, "99.0")})
    assert run.with_status("ran", "check") == checked_again and not run.with_status("ran", "step")
    assert restored_all(checkout(zoo, "same").doit())


@pytest.mark.slow
def test_builds_at_once_fill_one_cache_with_an_archive_and_a_warm_folders_results(zoo, server, tmp_path):
    archive = pack(
        "zip", {"one.onnx": dense_model(1).SerializeToString(), "two.onnx": dense_model(2).SerializeToString()}
    )
    source = served(server, archive, "/m.zip").replace(" }", ', member = "one.onnx" }')
    zoo.manifest(MANIFEST % source)
    zoo.doit()
    env, zoos = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}, [zoo, checkout(zoo, "a"), checkout(zoo, "b")]
    started = [each.start(env=env) for each in zoos]
    assert not any("warning" in each.finish(process).output for each, process in zip(zoos, started, strict=True))
    assert len({each.sums() for each in zoos}) == 1
    server.requests.clear()
    late = checkout(zoo, "late")
    assert restored_all(late.doit(env=env))
    late.edit("models.toml", "one.onnx", "two.onnx")
    assert "fetch:m" in late.doit(env=env).with_status("ran")
    assert server.requests == []
