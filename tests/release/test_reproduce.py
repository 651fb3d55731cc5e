import json

import numpy as np
import onnx
import pytest

from tests.models import dense_model, with_weights
from tests.small_zoos import BREAK_SECOND, checkout, contents, served, write_pair
from tests.zoo import DODO

CLOCK = '''
import time

import onnx

from pipeline import step


@step(weights=False)
def stamp(model: onnx.ModelProto) -> None:
    """Write the time."""
    model.doc_string = str(time.time())
'''
EXPORTER = """
import pathlib, sys, time, onnx
model = onnx.load(pathlib.Path("data", "undeclared.onnx"))
model.doc_string = %s
onnx.save(model, sys.argv[1])
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def findings(zoo, *arguments, **options):
    run = zoo.zoomake("reproduce", "--json", *arguments, check=False, **options)
    rows = {row["artifact"]: row for row in json.loads(run.stdout)["artifacts"]}
    assert run.returncode == any(row["status"] != "same" for row in rows.values())
    return rows


@pytest.mark.slow
def test_a_plug_in_that_writes_the_time_is_named_despite_a_warm_cache(zoo, server, tmp_path, scratch):
    zoo.write("clock.py", CLOCK)
    zoo.manifest(f"""
        [zoo]
        plugins = ["clock.py"]
        cache = "{(tmp_path / "cache").as_posix()}"
        [models.m]
        source = {served(server, dense_model().SerializeToString())}
        steps = [{{ use = "rename", names = {{ y = "out" }} }}]
        targets.onnx = {{}}
        targets.timed = {{ backend = "onnx", steps = ["stamp", {{ use = "duplicate_output", output = "out" }}] }}
    """)
    zoo.doit()
    before = contents(zoo.root), contents(tmp_path / "cache")
    run = zoo.zoomake("reproduce", check=False)
    assert run.returncode == 1
    assert run.stdout.splitlines() == [
        "same     m/onnx",
        "differs  m/timed",
        "  first to differ: step:m:timed:1-stamp",
        "  files: artifact.json, model.onnx",
        "1 of 2 artifacts were reproduced byte for byte",
    ]
    assert (contents(zoo.root), contents(tmp_path / "cache")) == before
    assert not any(scratch.iterdir())
    # A folder that never built takes the download, and nothing else, from the cache.
    rows = findings(checkout(zoo, "auditor"), zoo.root / "dist")
    assert rows["m/timed"]["task"] == "step:m:timed:1-stamp"
    assert len(server.requests) == 1


@pytest.mark.slow
def test_a_published_index_is_checked_and_a_difference_explained(zoo, tmp_path):
    write_pair(zoo).doit()
    zoo.zoomake("publish", tmp_path / "releases")
    auditor, index = checkout(zoo, "auditor"), tmp_path / "releases/index.json"
    assert [row["status"] for row in findings(auditor, index).values()] == ["same", "same"]
    assert not (auditor.root / "build").exists()
    auditor.edit("models.toml", '"out"', '"logits"')
    auditor.edit(*BREAK_SECOND)
    first, second = findings(auditor, index).values()
    assert (first["status"], first["task"]) == ("differs", "step:first:1-rename")
    assert first["reasons"] == ['parameter names of step 1 (rename) changed from {"y": "out"} to {"y": "logits"}']
    assert (second["status"], second["task"]) == ("failed", "step:second:1-duplicate_output")
    auditor.edit("models.toml", "models.first", "models.other")
    (only,) = findings(auditor, index, "--model", "first").values()
    assert only["reasons"] == ["it is not in the manifest"]


@pytest.mark.slow
def test_the_files_in_dist_count_and_not_what_the_index_says_of_them(zoo, scratch):
    write_pair(zoo).doit()
    good = (zoo.root / "dist/first/onnx/model.onnx").read_bytes()
    zoo.write("dist/first/onnx/model.onnx", good[::-1])
    (row,) = findings(zoo, "--model", "first", "--keep").values()
    assert (row["task"], row["files"]) == ("build:first:onnx", ["model.onnx"])
    assert "changed after the build" in row["reasons"][0]
    assert [path.read_bytes() for path in scratch.glob("*/dist/*/onnx/model.onnx")] == [good]


@pytest.mark.slow
def test_every_kind_of_source_reaches_the_second_folder(zoo):
    large = dense_model()
    with_weights(large, ballast=np.ones(300_000, np.float32))
    onnx.save(large, zoo.root / "split.onnx", save_as_external_data=True, location="split.data")
    for path in ("../shared/above.onnx", "data/undeclared.onnx", "build/mine.onnx"):
        zoo.save(path, dense_model())
    zoo.write("export.py", EXPORTER % "__import__('os').environ['NOTE']")
    zoo.write("timed.py", EXPORTER % "str(time.time())")
    user_task = "def task_upload(): return {'actions': [lambda: open('../uploads', 'a').write('x') > 0]}"
    zoo.write("dodo.py", f"{DODO}import os\nos.environ['NOTE'] = 'set'\n{user_task}\n")
    sources = {
        "split": 'path = "split.onnx"',
        "above": 'path = "../shared/above.onnx"',
        "mine": 'path = "build/mine.onnx"',
        "exported": 'command = ["python", "export.py", "{output}"]',
        "timed": 'command = ["python", "timed.py", "{output}"]',
    }
    zoo.manifest("".join(f"[models.{name}]\nsource = {{ {text} }}\nverify = false\n" for name, text in sources.items()))
    zoo.doit()
    rows = findings(zoo)
    assert len(rows) == 5
    assert {name: row["task"] for name, row in rows.items() if row["status"] != "same"} == {"timed/onnx": "fetch:timed"}
    assert (zoo.root / "../uploads").read_text() == "x"


@pytest.mark.slow
def test_nothing_to_compare_with_is_refused(zoo):
    run = write_pair(zoo).zoomake("reproduce", check=False)
    assert run.returncode == 2 and "run `doit` first" in run.stderr
    zoo.write("index.json", '{"format": 1, "artifacts": []}')
    assert "lists no artifact" in zoo.zoomake("reproduce", "index.json", check=False).stderr
    zoo.write("index.json", '{"format": 1, "artifacts": [{"model": "first", "target": "onnx"}]}')
    assert 'did you mean "first"' in zoo.zoomake("reproduce", "index.json", "--model", "frist", check=False).stderr


@pytest.mark.slow
def test_a_stale_entry_need_not_come_out_the_same_but_one_artifact_must(zoo):
    write_pair(zoo).doit()
    zoo.edit(*BREAK_SECOND)
    zoo.fails("--continue")
    run = zoo.zoomake("reproduce")
    assert "stale    second/onnx" in run.stdout and "1 of 1 artifacts" in run.stdout
    assert zoo.zoomake("reproduce", "--model", "second", check=False).returncode == 1
