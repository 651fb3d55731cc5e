"""A zoo, a shared cache, a release and a pulled folder that a released version wrote open whole in today's code.

Each version is taken from the git history and really run. Its web server is stopped before today's code starts, so any
download that is not found in build/ or in the cache fails the build.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest

from tests.cli.commands import reported
from tests.helpers import REPOSITORY, sha256
from tests.keys import bom_errors, verify_with_model_signing, write_keys
from tests.models import dense_model
from tests.server import Server
from tests.small_zoos import contents
from tests.sources.payloads import pack
from tests.zoo import Zoo

FIRST, SECOND = "bd35642", "2b9ec8a"
PLUGIN = """
import onnx_graphsurgeon as gs
from pipeline import Report, step

@step(changes="nothing")
def tag_nodes(graph: gs.Graph, *, suffix: str) -> Report:
    for node in graph.nodes:
        node.name += suffix
    return Report(changed=[node.name for node in graph.nodes])
"""
MANIFEST = """
[zoo]
cache = "../cache"
plugins = ["own_steps.py"]

[models.remote]
source = {{ url = "{address}/remote.onnx", sha256 = "{remote}" }}
steps = [{{ use = "rename", names = {{ y = "out" }} }}, "fold_constants"]
targets.onnxruntime = {{ steps = [{{ use = "set_input_shapes", dims = {{ batch = 1 }} }}], external_data = true }}
targets.half = {{ backend = "onnx", steps = ["to_fp16"] }}

[models.packed]
source = {{ url = "{address}/packed.zip", sha256 = "{packed}", member = "inner/m.onnx" }}

[models.split]
source = {{ url = "{address}/split.onnx", sha256 = "{split}", data = {{ "split.data" = "{weights}" }} }}
steps = [{{ use = "duplicate_output", output = "y" }}]

{more}
[models.local]
source = {{ path = "local.onnx" }}
steps = [{{ use = "tag_nodes", suffix = "_own" }}]
"""
PARTS_AND_GATES = """
[models.pair]
parts.model = { source = { path = "local.onnx" } }
parts.second = { source = { path = "local.onnx" }, steps = ["to_fp16"] }
files = { "labels.txt" = "labels.txt", tokenizer = "tokenizer" }

[models.scored]
source = { path = "local.onnx" }
targets.onnxruntime.steps = ["to_fp16"]
targets.onnxruntime.accuracy = { inputs = "samples.npz", metric = "cosine", min = 0.99 }
"""
ARTIFACTS = ["local/onnx", "packed/onnx", "remote/half", "remote/onnxruntime", "split/onnx"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[FIRST, SECOND])
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def artifacts(commit):
    return ARTIFACTS if commit == FIRST else sorted([*ARTIFACTS, "pair/onnx", "scored/onnxruntime"])


@pytest.fixture(scope="module")
def released_code(commit, tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(["git", "archive", commit, "pipeline"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks commit {commit}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def written(commit, artifacts, released_code, tmp_path_factory):
    """A folder with the zoo/, cache/ and release/ that the released code wrote, and pulled/ if it could pull."""
    home, served = tmp_path_factory.mktemp("written"), tmp_path_factory.mktemp("served")
    zoo = Zoo(home / "zoo")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(released_code)}
        run = subprocess.run(
            [sys.executable, *arguments], cwd=zoo.root, env=environment, capture_output=True, text=True, timeout=600
        )
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    assert python("-c", "import pipeline; print(pipeline.__file__)").startswith(str(released_code))
    onnx.save(dense_model(3), served / "split.onnx", save_as_external_data=True, location="split.data")
    downloads = {
        "remote": ("/remote.onnx", dense_model(1).SerializeToString()),
        "packed": ("/packed.zip", pack("zip", {"inner/m.onnx": dense_model(2).SerializeToString()})),
        "split": ("/split.onnx", (served / "split.onnx").read_bytes()),
        "weights": ("/split.data", (served / "split.data").read_bytes()),
    }
    zoo.save("local.onnx", dense_model(4))
    zoo.write("own_steps.py", PLUGIN)
    zoo.write("labels.txt", "cat\ndog\n")
    zoo.write("tokenizer/vocab.txt", "a\nb\n")
    width = dense_model(4).graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    np.savez(zoo.root / "samples.npz", x=np.random.default_rng(0).standard_normal((16, width), np.float32))
    with Server() as server:
        for path, data in downloads.values():
            server.serve(path, data)
        pins = {name: sha256(data) for name, (_, data) in downloads.items()}
        zoo.manifest(MANIFEST.format(address=server.address, more="" if commit == FIRST else PARTS_AND_GATES, **pins))
        python("-m", "doit")
        assert len(server.requests) == len(downloads)
    python("-m", "pipeline.cli", "publish", "../release")
    assert sorted(entries(home / "release")) == artifacts
    if commit != FIRST:
        python("-m", "pipeline.cli", "pull", "../release", "pair:onnx", "../pulled")
    return home


@pytest.fixture
def old_zoo(written, tmp_path):
    """A copy of the zoo, with the cache and the release beside it."""
    return Zoo(shutil.copytree(written, tmp_path / "copy") / "zoo")


def entries(folder):
    index = json.loads((folder / "index.json").read_bytes())
    assert index["failures"] == []
    return {f"{entry['model']}/{entry['target']}": entry for entry in index["artifacts"]}


def outcome(folder):
    """Each artifact's verdicts and the hashes of its model's files, as they lie in a dist/ or a release."""
    found = {}
    for name, entry in entries(folder).items():
        hashes = {file: sha256((folder / entry.get("path", name) / file).read_bytes()) for file in entry["files"]}
        assert hashes == entry["files"] and not entry["stale"]
        del hashes["artifact.json"]  # it names the versions that wrote it
        assert "model.onnx" in hashes
        found[name] = hashes, entry["verdicts"]
    return found


def test_the_zoo_builds_the_same_models_from_its_own_downloads(old_zoo, written):
    env = {"ZOOMAKE_CACHE": "off"}
    due = reported(old_zoo, "plan", env=env)["tasks"]
    assert not [task for task in due if task["action"] == "fail" or task["reason"] == "not built before"]
    assert "warning" not in old_zoo.doit(env=env).output
    assert outcome(old_zoo.root / "dist") == outcome(written / "release")
    assert old_zoo.doit(env=env).did_nothing and reported(old_zoo, "plan", env=env)["tasks"] == []


def test_the_cache_feeds_a_fresh_checkout(old_zoo, written):
    for folder in ("build", "dist"):
        shutil.rmtree(old_zoo.root / folder)
    assert "warning" not in old_zoo.doit().output
    assert outcome(old_zoo.root / "dist") == outcome(written / "release")


@pytest.mark.parametrize("case", ["warm", "no build", "cluster"])
def test_an_address_that_changed_since_is_asked(old_zoo, server, tmp_path_factory, request, case):
    env = {}
    if case == "no build":
        shutil.rmtree(old_zoo.root / "build")
    elif case == "cluster":
        cluster = pytest.importorskip("tests.cluster.dask_cluster").DaskCluster(tmp_path_factory.mktemp("cluster"))
        request.addfinalizer(cluster.close)
        cluster.add_workers("first")
        env["ZOOMAKE_CLUSTER"] = cluster.address
    old = old_zoo.json("dist/remote/half/artifact.json")["source"]["url"]
    old_zoo.edit("models.toml", old, server.serve("/v2.onnx", dense_model(9).SerializeToString()))
    run = old_zoo.fails("--continue", "fetch", env=env)
    assert run.with_status("failed") == ["fetch:remote"] and "wrong hash" in run.stderr


def test_gc_removes_a_dropped_model_and_keeps_the_rest(old_zoo, written):
    assert reported(old_zoo, "gc")["removed"] == {}
    old_zoo.manifest((old_zoo.root / "models.toml").read_text().partition("[models.local]")[0])
    removed = reported(old_zoo, "gc")["removed"]
    assert {path.split("/")[1] for path in removed} == {"local"}
    assert not (old_zoo.root / "dist/local").exists() and not (old_zoo.root / "build/local").exists()
    old_zoo.doit(env={"ZOOMAKE_CACHE": "off"})
    expected = outcome(written / "release")
    del expected["local/onnx"]
    assert outcome(old_zoo.root / "dist") == expected


def test_gc_knows_every_entry_of_the_cache(old_zoo):
    cache = old_zoo.root.parent / "cache"
    stored = {path.relative_to(cache).as_posix() for path in cache.rglob("*") if path.is_file()}
    assert stored and set(reported(old_zoo, "gc", "--cache", cache, "--max-size", "0")["cache"]["removed"]) == stored


def test_the_release_is_reproduced(old_zoo, artifacts):
    rebuilt = reported(old_zoo, "reproduce", "../release", check=False)["artifacts"]
    assert sorted(each["artifact"] for each in rebuilt) == artifacts
    for each in rebuilt:
        assert each["status"] == "same" or (each["status"], each["files"]) == ("differs", ["artifact.json"])


@pytest.mark.parametrize("place", ["release", "zoo/dist"])
def test_an_artifact_is_pulled(written, zoo, place):
    zoo.zoomake("pull", written / place, "remote:onnxruntime", "served")
    assert contents(zoo.root / "served") == contents(written / "zoo/dist/remote/onnxruntime")


def test_the_release_is_signed_by_publishing_again(old_zoo, tmp_path):
    private, public = write_keys(tmp_path / "key")
    old_zoo.doit()
    old_zoo.zoomake("publish", "../release", "--sign", private)
    old_zoo.zoomake("pull", "../release", "remote:half", "../half", "--key", public)
    verify_with_model_signing(old_zoo.root.parent / "half", public)
    assert contents(old_zoo.root / "dist/remote/half").items() <= contents(old_zoo.root.parent / "half").items()
    assert bom_errors(old_zoo.root.parent / "release") is None


def test_a_pulled_folder_is_updated_around_the_users_own_file(old_zoo):
    pulled = old_zoo.root.parent / "pulled"
    if not pulled.exists():
        pytest.skip("this release could not pull")
    (pulled / "model.plan").write_text("mine")
    (old_zoo.root / "tokenizer/vocab.txt").rename(old_zoo.root / "tokenizer/words.txt")
    old_zoo.doit()
    old_zoo.zoomake("publish", "../release")
    old_zoo.zoomake("pull", "../release", "pair:onnx", pulled)
    assert contents(pulled) == contents(old_zoo.root / "dist/pair/onnx") | {"model.plan": b"mine"}
    assert not (pulled / "tokenizer/vocab.txt").exists()


def test_the_release_is_compared_and_published_to_again(old_zoo, written, artifacts):
    release = old_zoo.root.parent / "release"
    assert reported(old_zoo, "changes", release)["unchanged"] == len(artifacts)
    assert sorted(reported(old_zoo, "publish", release)["present"]) == artifacts
    old_zoo.edit("models.toml", '"_own"', '"_new"')
    old_zoo.doit()
    changes = reported(old_zoo, "changes", release)
    assert not any(changes[kind] for kind in ("failed", "stale", "added", "removed"))
    assert [row["artifact"] for row in changes["changed"] if row["files"] != ["artifact.json"]] == ["local/onnx"]
    published = reported(old_zoo, "publish", release)
    assert "local/onnx" in published["sent"] and published["kept"] == published["dropped"] == []
    assert outcome(release) == outcome(old_zoo.root / "dist")
    earlier = contents(written / "release")  # whoever holds the old index can still fetch its files
    assert {name: data for name, data in earlier.items() if name.count("/") >= 3}.items() <= contents(release).items()
