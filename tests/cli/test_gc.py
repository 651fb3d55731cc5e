import json
import os
import shutil
import time

import onnx
import pytest

from pipeline.store.cache import SharedCache, file_entry, record_entry
from pipeline.store.cache_trimming import trim
from pipeline.store.storage import open_storage, temporary_name
from tests.helpers import sha256
from tests.models import dense_model
from tests.small_zoos import PAIR, checkout, contents, served, write_pair

DAY = 86_400
FIRST_ONLY = PAIR.partition("[models.second]")[0]


def products(zoo):
    return {name for name in contents(zoo.root) if name.startswith(("build/", "dist/")) and "/.state/" not in name}


@pytest.mark.slow
def test_what_is_left_is_what_a_first_build_writes(zoo, server):
    download = f"[models.web]\nsource = {served(server, dense_model(4).SerializeToString())}\nverify = false\n"
    write_pair(zoo).manifest(PAIR + download + "targets = { onnx = {}, onnxruntime = {} }")
    zoo.doit()
    zoo.manifest(FIRST_ONLY.replace('"out"', '"logits"') + download)
    zoo.save("first.onnx", dense_model(3))
    zoo.doit()
    for name in (".1-rename.onnx.part", f".{'0' * 64}.decoded.part", ".trial-qw8kroam.part/given.onnx"):
        zoo.write(f"build/first/{name}", "left by a kill")
    before = contents(zoo.root)
    planned = json.loads(zoo.zoomake("gc", "--dry-run", "--json").stdout)["removed"]
    assert contents(zoo.root) == before
    assert json.loads(zoo.zoomake("gc", "--json").stdout)["removed"] == planned
    assert planned == {name: len(before[name]) for name in before.keys() - contents(zoo.root).keys()}
    fresh = checkout(zoo, "fresh")
    fresh.doit()
    assert products(zoo) == products(fresh) and zoo.sums() == fresh.sums()
    assert not (zoo.root / "build/second").exists() and not (zoo.root / "dist/second").exists()
    assert zoo.doit().did_nothing
    onnx.checker.check_model(zoo.model("build/first/1-rename.onnx"))


def test_nothing_that_the_user_wrote_is_removed(zoo):
    write_pair(zoo).doit()
    shutil.copytree(zoo.root / "dist/second/onnx", zoo.root / "dist/second/backup")
    mine = ["build/notes.txt", "build/second/mine.onnx", "build/first/x.blob", f"build/first/{'a' * 64}.blob"]
    mine += [f"build/own/{sha256(b'mine')}.blob", "build/own/.a.onnx.part", "dist/README", "dist/second/onnx/LICENSE"]
    mine += ["dist/other/onnx/artifact.json", "dist/second/onnx/model.onnx", "build/second/source.onnx"]
    for name in mine:
        zoo.write(name, "mine")
    mine += [f"dist/second/backup/{name}" for name in ("model.onnx", "artifact.json", "checks.json")]
    zoo.manifest(FIRST_ONLY)
    removed = json.loads(zoo.zoomake("gc", "--json").stdout)["removed"]
    assert {"dist/second/onnx/artifact.json", "build/second/1-duplicate_output.onnx"} < removed.keys()
    assert set(mine) < products(zoo)


@pytest.mark.slow
def test_what_the_manifest_still_reaches_is_kept(zoo, server):
    download = f"[models.web]\nsource = {served(server, dense_model(4).SerializeToString())}\nverify = false\n"
    write_pair(zoo).manifest('[zoo]\ndefault = ["build"]\n' + PAIR + download)
    zoo.doit()
    zoo.manifest(PAIR.replace('"out"', '"logits"') + download)
    assert json.loads(zoo.zoomake("gc", "--json").stdout)["removed"] == {}  # the stale artifact is the last good one
    zoo.manifest(FIRST_ONLY.replace("first.onnx", "./dist/second/onnx/model.onnx") + download.replace("web", "renamed"))
    zoo.zoomake("gc")
    zoo.doit()
    assert len(server.requests) == 1


@pytest.mark.slow
def test_without_records_the_weights_of_step_files_stay(zoo):
    write_pair(zoo).doit()
    (zoo.root / "build/.state/journal").unlink()
    zoo.zoomake("gc")
    onnx.checker.check_model(zoo.model("build/first/1-rename.onnx"))


@pytest.fixture
def cache(tmp_path):
    """Three jobs, last used 30, 20 and 1 days ago. The oldest and the newest share a file."""
    root, now = tmp_path / "cache", time.time()
    for job, days, names in (("new", 1, "an"), ("mid", 20, "m"), ("old", 30, "ao")):
        for name in names:
            (tmp_path / name).write_bytes(name.encode() * 10_000)
        files = {str(tmp_path / name): sha256(name.encode() * 10_000) for name in names}
        assert SharedCache(str(root), writable=True, warn=pytest.fail).put(sha256(job.encode()), {}, files)
        for entry in (record_entry(sha256(job.encode())), *map(file_entry, files.values())):
            os.utime(root / entry, (now, now - days * DAY))
    return root


def entries(jobs, names):
    files = (file_entry(sha256(name.encode() * 10_000)) for name in names)
    return {*(record_entry(sha256(job.encode())) for job in jobs), *files}


@pytest.mark.parametrize(
    ("limit", "jobs", "files"),
    [
        ("--max-age=25d", ["new", "mid"], "anm"),
        ("--max-age=2w", ["new"], "an"),
        ("--max-size=35kB", ["new", "mid"], "anm"),
        ("--max-size=21kB", ["new"], "an"),
        ("--max-size=0", [], ""),
    ],
)
def test_the_longest_unused_go_first(zoo, cache, limit, jobs, files):
    foreign = {"README", "v1/files/notes", f"v1/files/zz/{'a' * 64}", "v2/files/x", f"v1/jobs/{temporary_name()}"}
    abandoned = f"v1/files/{temporary_name()}"
    for name in (*foreign, abandoned):
        open_storage(str(cache)).write(name, b"x")
    os.utime(cache / abandoned, (0, 0))
    before = contents(cache)
    assert "would free" in zoo.zoomake("gc", "--cache", cache, limit, "--dry-run").stdout
    assert contents(cache) == before
    zoo.zoomake("gc", limit, env={"ZOOMAKE_CACHE": str(cache)})
    assert contents(cache).keys() == entries(jobs, files) | foreign


@pytest.mark.slow
def test_a_restore_counts_as_use(zoo, tmp_path):
    env = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    write_pair(zoo).doit(env=env)
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (0, 0))
    checkout(zoo, "runner").doit("build:first", env=env)
    zoo.zoomake("gc", "--max-age", "1d", env=env)
    run = checkout(zoo, "later").doit(env=env)
    assert {row["model"]: row["status"] for row in run.tasks.values() if row["kind"] == "step"} == {
        "first": "restored",
        "second": "ran",
    }


def test_s3_is_trimmed_too(s3, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    SharedCache(s3.url, writable=True, warn=pytest.fail).put("a" * 64, {}, {str(tmp_path / "file"): sha256(b"data")})
    s3.files.pipe_file(f"{s3.path}/v1/notes", b"mine")
    assert trim(s3.url, 3600, 1000, dry_run=False).removed == {}
    assert len(trim(s3.url, 0, None, dry_run=False).removed) == 2
    assert s3.names() == ["v1/notes"]


@pytest.mark.slow
def test_a_trim_that_cannot_be_meant_is_refused(zoo, cache):
    before = contents(cache)
    for arguments, env, message in (
        (["--cache", cache], {}, "needs a limit"),
        (["--cache", "", "--max-size=0"], {}, "no shared cache"),
        (["--cache", cache / "typo", "--max-size=0"], {}, "there is no cache"),
        (["--cache", cache, "--max-size=0"], {"ZOOMAKE_CACHE_READONLY": "1"}, "forbids"),
        ([], {}, "there is no models.toml"),
    ):
        run = zoo.zoomake("gc", *arguments, env=env, check=False)
        assert run.returncode == 2 and message in run.stderr
    assert contents(cache) == before and not (zoo.root / "build").exists()


def test_the_side_files_of_the_last_model_to_leave_are_removed(zoo, server):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(f"""
        [models.m]
        source = {{ path = "m.onnx" }}
        files."labels.txt" = {served(server, b"cat", "/labels.txt")}
        verify = false
    """)
    zoo.doit()
    zoo.manifest("")
    zoo.zoomake("gc")
    assert not (zoo.root / "build/m").exists() and not (zoo.root / "dist/m").exists()
