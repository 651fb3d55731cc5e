"""`zoomake pull`, from releases that the real `publish` wrote."""

import json
import shutil

import pytest

from pipeline.errors import BuildError
from pipeline.release.publish import publish
from pipeline.release.pull import pull
from tests.cli.commands import refusal, reported, snapshot
from tests.helpers import sha256, wait_until
from tests.s3 import UNLISTING, use_endpoint
from tests.server import Reply
from tests.small_zoos import checkout, contents, write_pair
from tests.zoo import Zoo

SIDE_FILES = {"1/decoder.onnx": b"graph", "tokenizer/vo cab#1 é%20.json": b"{}", "tokenizer/empty": b""}


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))


def edit_entry(release, **keys):
    edit_json(release / "index.json", lambda index: index["artifacts"][0].update(keys))


def first_entry(release):
    return json.loads((release / "index.json").read_bytes())["artifacts"][0]


def published(zoo, destination):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(zoo.root)
        warnings = []
        publish(str(destination), warnings.append)
    assert warnings == []
    return destination


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The dist/ of two days. On Monday the first artifact has files in sub-folders; on Tuesday it has another model."""
    monday = write_pair(Zoo(tmp_path_factory.mktemp("pull") / "monday"))
    tuesday = checkout(monday, "tuesday")
    tuesday.edit("models.toml", '"out"', '"logits"')
    for zoo in (monday, tuesday):
        zoo.doit()
        shutil.rmtree(zoo.root / "build")
    for name, data in SIDE_FILES.items():
        monday.write(f"dist/first/onnx/{name}", data)
    artifact, hashes = monday.root / "dist/first/onnx/artifact.json", {n: sha256(d) for n, d in SIDE_FILES.items()}
    edit_json(artifact, lambda document: document["files"].update(hashes))
    files = first_entry(monday.root / "dist")["files"] | hashes | {"artifact.json": sha256(artifact.read_bytes())}
    edit_entry(monday.root / "dist", files=files)
    return monday, tuesday


@pytest.fixture
def release(days, tmp_path):
    return published(days[0], tmp_path / "release")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deploy/first"


def built(zoo):
    return contents(zoo.root / "dist/first/onnx")


def serve(server, release):
    for name, data in contents(release).items():
        server.serve(f"/r/{name}", data)
    return f"{server.address}/r"


@pytest.mark.parametrize("kind", ["release", "dist", "index", "web", "web index"])
def test_the_folder_is_the_artifact(days, release, folder, server, kind):
    places = {"release": release, "dist": days[0].root / "dist", "index": release / "index.json"}
    web = serve(server, release) + ("/index.json" if "index" in kind else "/") + "?sig=a/b.json"
    assert pull(str(places.get(kind, web)), "first:onnx", str(folder)).changed
    assert contents(folder) == built(days[0]) and SIDE_FILES.items() <= contents(folder).items()
    assert list(folder.parent.iterdir()) == [folder]
    assert all(request.target.endswith("?sig=a/b.json") for request in server.requests)


def test_from_s3_with_a_key_that_may_not_list(days, s3, folder, monkeypatch):
    published(days[0], s3.url)
    use_endpoint(monkeypatch, s3.endpoint, UNLISTING)
    pull(s3.url, "first:onnx", str(folder))
    assert contents(folder) == built(days[0])


@pytest.mark.slow
def test_the_command_needs_no_zoo_and_fetches_only_what_differs(days, release, zoo, server):
    arguments = ("pull", serve(server, release), "first:onnx", "m")
    run = zoo.zoomake(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "requests" in run.imported and not {"fsspec", "onnx", "numpy"} & run.imported
    before = snapshot(zoo.root / "m")
    assert reported(zoo, *arguments)["changed"] is False and snapshot(zoo.root / "m") == before
    (zoo.root / "m/1/decoder.onnx").unlink()
    assert reported(zoo, *arguments)["bytes_fetched"] == len(b"graph")
    assert contents(zoo.root / "m") == built(days[0])
    assert 'did you mean "first:onnx"' in refusal(zoo, *arguments[:2], "first", "m")


def test_changes_names_files_in_sub_folders(days, release):
    (changed,) = reported(days[1], "changes", release)["changed"]
    assert set(SIDE_FILES) < set(changed["files"])


def test_a_newer_artifact_replaces_the_old_and_nothing_of_the_users(days, release, folder):
    folder.mkdir(mode=0o750, parents=True)
    own = {"model.onnx": b"mine", "model.plan": b"engine", "tokenizer/notes": b"notes"}
    for name, data in own.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    assert "kept as model.onnx.bak" in pull(str(release), "first:onnx", str(folder)).warnings[0]
    own["model.onnx.bak"] = own.pop("model.onnx")
    for name, kept_as in {"model.onnx": "model.onnx.bak2", "tokenizer/empty": "tokenizer/empty"}.items():
        (folder / name).write_bytes(own.setdefault(kept_as, b"edited"))
    pull(str(published(days[1], release)), "first:onnx", str(folder))
    assert contents(folder) == built(days[1]) | own
    assert not (folder / "1").exists() and folder.stat().st_mode & 0o777 == 0o750


def test_a_link_in_the_folder_is_not_written_through(days, release, folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    folder.mkdir(parents=True)
    (folder / "tokenizer").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "current").symlink_to(folder)
    pull(str(release), "first:onnx", str(tmp_path / "current"))
    assert contents(folder) == built(days[0]) and list((tmp_path / "elsewhere").iterdir()) == []
    assert (folder / "tokenizer.bak").is_symlink() and (tmp_path / "current").is_symlink()


@pytest.mark.parametrize("name", ["model.onnx", "1/decoder.onnx", "artifact.json", "checks.json"])
@pytest.mark.parametrize("harm", ["damaged", "missing"])
def test_a_bad_file_leaves_the_folder_as_it_was(days, release, folder, name, harm):
    file = release / first_entry(release)["path"] / name
    file.unlink() if harm == "missing" else file.write_bytes(file.read_bytes() + b" ")
    pull(str(days[1].root / "dist"), "first:onnx", str(folder))
    for place in (folder, folder.with_name("new")):
        with pytest.raises(BuildError, match=f"{name} is {harm}"):
            pull(str(release), "first:onnx", str(place))
    assert contents(folder) == built(days[1]) and list(folder.parent.iterdir()) == [folder]


def test_checks_without_a_hash_must_at_least_be_readable(release, folder):
    edit_entry(release, checks_sha256=None)
    (release / first_entry(release)["path"] / "checks.json").write_text('{"equivalence": {"verd')
    with pytest.raises(BuildError, match=r"checks\.json is damaged"):
        pull(str(release), "first:onnx", str(folder))


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{tmp}/x", "..\\x", "C:x", "", "a//b", "model.onnx/x", "1"])
def test_a_name_that_leaves_the_folder_or_clashes_is_refused(release, folder, tmp_path, name):
    edit_entry(release, files=first_entry(release)["files"] | {name.format(tmp=tmp_path): sha256(b"graph")})
    before = snapshot(tmp_path)
    with pytest.raises(BuildError, match=r"files is malformed|names clash"):
        pull(str(release), "first:onnx", str(folder))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("path", ["../release/{path}", "{release}/{path}", "", None])
def test_a_path_that_leaves_the_release_is_refused(release, folder, path):
    edit_entry(release, path=path and path.format(release=release, path=first_entry(release)["path"]))
    with pytest.raises(BuildError, match="inside the release"):
        pull(str(release), "first:onnx", str(folder))


def test_an_index_that_leaves_a_file_out_is_refused(release, folder):
    edit_entry(release, files={k: v for k, v in first_entry(release)["files"].items() if k != "model.onnx"})
    with pytest.raises(BuildError, match="do not list the same files"):
        pull(str(release), "first:onnx", str(folder))
    assert not folder.exists()


def test_a_stale_artifact_needs_the_flag(release, zoo):
    edit_entry(release, stale=True, stale_reason="fetch:first failed")
    told = refusal(zoo, "pull", release, "first:onnx", "m")
    assert "fetch:first failed" in told and "--allow-stale" in told and not (zoo.root / "m").exists()
    assert "is stale" in zoo.zoomake("pull", release, "first:onnx", "m", "--allow-stale").stderr
    assert (zoo.root / "m/model.onnx").exists()


@pytest.mark.parametrize(
    ("place", "told"),
    [(".", "current folder"), ("", "current folder"), ("dodo.py", "no folder"), ("../release/first", "overlaps")],
)
def test_a_folder_that_cannot_be_swapped_is_refused(release, zoo, monkeypatch, place, told):
    monkeypatch.chdir(zoo.root)
    with pytest.raises(BuildError, match=told):
        pull(str(release), "first:onnx", place)


def test_a_killed_pull_leaves_the_old_artifact_and_the_next_tidies_up(days, release, folder, zoo, server):
    pull(str(days[1].root / "dist"), "first:onnx", str(folder))
    url, path = serve(server, release), f"/r/{first_entry(release)['path']}/1/decoder.onnx"
    server.serve(path, Reply(b"graph", stall=2), b"graph")
    process = zoo.start("pull", url, "first:onnx", folder, module="pipeline.cli")
    wait_until(lambda: server.seen(path), process)
    pull(str(days[1].root / "dist"), "first:onnx", str(folder))
    assert len(list(folder.parent.iterdir())) == 2  # a running pull keeps its stage
    process.kill()
    zoo.finish(process, check=False)
    assert contents(folder) == built(days[1])
    pull(url, "first:onnx", str(folder))
    assert contents(folder) == built(days[0]) and list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("framing", ["length", "close"])
def test_a_file_larger_than_the_whole_artifact_is_not_read_on(release, folder, server, framing):
    url, path = serve(server, release), f"/r/{first_entry(release)['path']}/model.onnx"
    announced = Reply(b"x", headers={"Content-Length": str(10**9)}, stall=0)
    server.serve(path, announced if framing == "length" else Reply(bytes(1 << 16), framing=framing, endless=True))
    with pytest.raises(BuildError, match=r"model\.onnx is damaged"):
        pull(url, "first:onnx", str(folder))
    assert len(server.seen(path)) == 1 and list(folder.parent.iterdir()) == []


def test_a_size_that_is_announced_past_the_download_limit_is_refused_at_once(release, folder, server):
    edit_entry(release, bytes=10**13)
    url, path = serve(server, release), f"/r/{first_entry(release)['path']}/model.onnx"
    server.serve(path, Reply(b"x", headers={"Content-Length": str(10**12)}, stall=0))
    with pytest.raises(BuildError, match="past the download limit"):
        pull(url, "first:onnx", str(folder))


def test_an_executable_file_stays_so_through_a_release_and_is_made_so_again(days, tmp_path, folder, server):
    zoo = Zoo(shutil.copytree(days[0].root, tmp_path / "copy"))
    edit_entry(zoo.root / "dist", executable=["1/decoder.onnx"])
    release = published(zoo, tmp_path / "release")
    assert (release / first_entry(release)["path"] / "1/decoder.onnx").stat().st_mode & 0o100
    for _ in range(2):
        assert pull(serve(server, release), "first:onnx", str(folder)).changed
        assert [name for name in contents(folder) if (folder / name).stat().st_mode & 0o111] == ["1/decoder.onnx"]
        (folder / "1/decoder.onnx").chmod(0o644)
