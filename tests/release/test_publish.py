import itertools
import json
import shutil

import pytest

from pipeline.errors import BuildError
from pipeline.release.publish import publish
from pipeline.store.storage import FolderStorage, open_storage
from tests.helpers import sha256
from tests.s3 import READER, use_endpoint
from tests.small_zoos import BREAK_SECOND, checkout, contents, write_pair
from tests.zoo import Zoo

BOTH = ["first/onnx", "second/onnx"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One zoo on two days. Its first model changes."""
    monday = write_pair(Zoo(tmp_path_factory.mktemp("publish") / "monday"))
    tuesday = checkout(monday, "tuesday")
    tuesday.edit("models.toml", '"out"', '"logits"')
    monday.doit()
    tuesday.doit()
    return monday, tuesday


@pytest.fixture
def copy(built, zoo, monkeypatch):
    """Tuesday's dist/ alone, in the current folder."""
    shutil.copytree(built[1].root / "dist", zoo.root / "dist")
    monkeypatch.chdir(zoo.root)
    return zoo


def release(zoo, destination):
    return json.loads(zoo.zoomake("publish", destination, "--json").stdout)


def read_as_a_client(location):
    """The index's entries, once every file that it names was found whole."""
    storage = open_storage(str(location))
    entries = json.loads(storage.read("index.json", 1 << 20))["artifacts"]
    for entry in entries:
        assert entry["path"] == f"{entry['model']}/{entry['target']}/{entry['files']['artifact.json']}"
        assert "model.onnx" in entry["files"] and storage.size(f"{entry['path']}/checks.json")
        for name, expected in entry["files"].items():
            assert sha256(storage.read(f"{entry['path']}/{name}", 1 << 20)) == expected
    return entries


@pytest.mark.slow
def test_only_what_is_new_is_sent_and_only_the_index_is_replaced(built, location):
    monday, tuesday = built
    storage = open_storage(location)
    assert release(monday, location)["sent"] == BOTH
    old, before = read_as_a_client(location), storage.listing("first") | storage.listing("second")
    assert release(monday, location)["bytes_sent"] == 0
    assert "1 changed; 1 unchanged" in tuesday.zoomake("changes", f"{location}/index.json").stdout
    second = release(tuesday, location)
    assert (second["sent"], second["present"]) == (BOTH[:1], BOTH[1:])
    new, after = read_as_a_client(location), storage.listing("first") | storage.listing("second")
    assert new[0]["path"] != old[0]["path"] and new[1] == old[1]
    assert before.items() < after.items() and (len(before), len(after)) == (6, 9)
    assert "No changes" in tuesday.zoomake("changes", location).stdout


def test_a_run_that_stops_at_any_write_leaves_the_last_release_whole(built, copy, tmp_path, monkeypatch):
    release(built[0], tmp_path / "monday")
    old, replacing = read_as_a_client(tmp_path / "monday"), FolderStorage._replacing
    for allowed in range(5):  # three files, the bill of materials, then the index
        destination, writes = shutil.copytree(tmp_path / "monday", tmp_path / str(allowed)), itertools.count()

        def until_interrupted(folder, name, allowed=allowed, writes=writes):
            if next(writes) == allowed:
                raise KeyboardInterrupt
            return replacing(folder, name)

        monkeypatch.setattr(FolderStorage, "_replacing", until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            publish(str(destination), pytest.fail)
        assert read_as_a_client(destination) == old
        publish(str(destination), pytest.fail)
        assert read_as_a_client(destination) != old and next(writes) == 6


@pytest.mark.slow
def test_a_model_that_broke_on_an_empty_runner_stays_published_as_stale(built, tmp_path):
    release(built[0], tmp_path)
    runner = checkout(built[0], "runner")
    runner.edit(*BREAK_SECOND)
    runner.fails("--continue")
    assert release(runner, tmp_path)["kept"] == ["second/onnx"]
    assert [entry["stale"] for entry in read_as_a_client(tmp_path)] == [False, True]
    runner.manifest((runner.root / "models.toml").read_text().partition("[models.second]")[0])
    runner.doit()
    assert release(runner, tmp_path)["dropped"] == ["second/onnx"]
    assert len(read_as_a_client(tmp_path)) == 1


@pytest.mark.parametrize("name", ["model.onnx", "artifact.json"])
def test_a_file_that_changed_after_the_build_is_never_published(built, copy, tmp_path, name):
    release(built[0], tmp_path / "releases")
    old, path = read_as_a_client(tmp_path / "releases"), copy.root / "dist/first/onnx" / name
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(BuildError, match=f"first/onnx/{name} does not have the hash"):
        publish("../releases", pytest.fail)
    path.unlink()
    with pytest.raises(BuildError, match="is missing"):
        publish("../releases", pytest.fail)
    assert read_as_a_client(tmp_path / "releases") == old


def test_a_published_file_that_was_cut_short_is_sent_again(copy, tmp_path):
    publish("../releases", pytest.fail)
    next(tmp_path.glob("releases/first/onnx/*/model.onnx")).write_bytes(b"cut")
    warnings = []
    assert publish("../releases", warnings.append).sent == ["first/onnx"]
    assert len(read_as_a_client(tmp_path / "releases")) == 2 and "damaged" in warnings[0]


@pytest.mark.parametrize(
    ("destination", "message"),
    [("dist", "lies in dist/"), ("build/x", "lies in build/"), ("", "is empty"), ("site", "is not replaced")],
)
def test_a_destination_that_would_lose_something_is_refused(copy, destination, message):
    copy.write("site/index.json", '{"pages": []}')
    before = contents(copy.root)
    with pytest.raises(BuildError, match=message):
        publish(destination, pytest.fail)
    assert contents(copy.root) == before


def test_a_file_that_is_left_out_is_named(copy, tmp_path):
    for name in ("labels.txt", "notes/a.md", ".DS_Store"):
        copy.write(f"dist/first/onnx/{name}", "mine")
    warnings = []
    publish(str(tmp_path / "out"), warnings.append)
    assert len(warnings) == 1 and '"labels.txt", "notes/a.md", which' in warnings[0] and "`files`" in warnings[0]
    assert not list((tmp_path / "out").rglob("labels.txt"))


def test_published_checks_stay_unless_they_are_damaged(copy, tmp_path):
    warnings, checks = [], copy.root / "dist/first/onnx/checks.json"
    publish(str(tmp_path / "out"), warnings.append)
    (published,) = (tmp_path / "out/first").rglob("checks.json")
    checks.write_bytes(checks.read_bytes() + b"\n")
    assert publish(str(tmp_path / "out"), warnings.append).sent == [] and warnings == []
    published.write_bytes(published.read_bytes()[::-1])
    assert publish(str(tmp_path / "out"), warnings.append).sent == ["first/onnx"] and "damaged" in warnings[0]
    assert read_as_a_client(tmp_path / "out")[0]["checks_sha256"] == sha256(checks.read_bytes())
    assert published.read_bytes() == checks.read_bytes()


def test_credentials_that_may_not_write_fail_the_command(built, s3, monkeypatch):
    use_endpoint(monkeypatch, s3.endpoint, READER)
    run = built[0].zoomake("publish", s3.url, check=False)
    assert run.returncode == 2 and "credentials" in run.stderr and s3.names() == []


@pytest.mark.slow
def test_an_artifact_that_is_behind_the_manifest_is_published_as_stale(zoo):
    write_pair(zoo).doit()
    zoo.edit("models.toml", '"out"', '"logits"')
    warning = zoo.zoomake("publish", "../releases").stderr
    assert "first/onnx is published as stale" in warning and "second" not in warning
    assert [entry["stale"] for entry in read_as_a_client(zoo.root / "../releases")] == [True, False]
    zoo.doit()
    assert not zoo.zoomake("publish", "../releases").stderr
    assert [entry["stale"] for entry in read_as_a_client(zoo.root / "../releases")] == [False, False]


@pytest.mark.parametrize("published_from", ["the zoo", "dist alone"])
@pytest.mark.slow
def test_a_target_that_was_never_tried_stays_published(built, tmp_path, published_from):
    release(built[0], tmp_path / "out")
    runner = checkout(built[0], published_from)
    runner.doit("build:first:onnx")
    if published_from == "dist alone":
        shutil.rmtree(runner.root / "build")
        (runner.root / "models.toml").unlink()
    done = release(runner, tmp_path / "out")
    assert (done["kept"], done["dropped"]) == (["second/onnx"], [])
    assert [entry["stale_reason"] for entry in read_as_a_client(tmp_path / "out")] == ["", "it was not built"]
    assert release(runner, tmp_path / "new")["missing"] == ["second/onnx"]


@pytest.mark.slow
def test_an_artifact_that_cannot_be_indexed_is_a_failure_and_stays_published(zoo):
    write_pair(zoo).doit()
    release(zoo, "../out")
    zoo.write("dist/second/onnx/artifact.json", "{}")
    assert "second/onnx is listed as failed" in zoo.doit("build:first:onnx").stderr
    assert [each["task"] for each in json.loads((zoo.root / "dist/index.json").read_text())["failures"]] == [
        "build:second:onnx"
    ]
    assert release(zoo, "../out")["kept"] == ["second/onnx"]


def test_other_findings_on_the_same_files_are_published_beside_the_first(copy, tmp_path):
    local, paths = copy.root / "dist/first/onnx/checks.json", []
    document = json.loads(local.read_bytes())
    for verdict, error in [("skipped", 0.1), ("close", 0.1), ("close", 0.2), ("identical", 0.0), ("skipped", 0.1)]:
        document["equivalence"] = {"verdict": verdict, "outputs": [{"name": "y", "max_abs_error": error}]}
        local.write_text(json.dumps(document))
        before = contents(tmp_path / "out/first")
        publish(str(tmp_path / "out"), pytest.fail)
        entry = json.loads((tmp_path / "out/index.json").read_bytes())["artifacts"][0]
        published = (tmp_path / "out" / entry["path"] / "checks.json").read_bytes()
        assert (
            json.loads(published)["equivalence"]["verdict"] == verdict and sha256(published) == entry["checks_sha256"]
        )
        assert before.items() <= contents(tmp_path / "out/first").items()
        paths.append(entry["path"])
    assert [paths.index(path) for path in paths] == [0, 1, 1, 3, 0]
