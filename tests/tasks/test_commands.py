"""doit's own commands and flags, on a zoo."""

import json

import pytest

from tests.models import dense_model
from tests.zoo import DODO

EXPORTER = """
import shutil, sys
open("exports.log", "a").write("x")
shutil.copy("m.onnx", sys.argv[1])
"""
MANIFEST = """
[zoo]
default = ["alpha"]

[models.alpha]
source = { path = "m.onnx" }
tags = ["small"]
verify = false
steps = [{ use = "rename", names = { y = "z" } }]
targets = { one = { backend = "onnx" }, two = { backend = "onnx" } }

[models.beta]
source = { command = ["python", "export.py", "{output}"], deps = ["m.onnx"] }
verify = false
"""


@pytest.fixture
def zoo(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.write("export.py", EXPORTER)
    zoo.manifest(MANIFEST)
    return zoo


def artifacts(zoo):
    return sorted(str(path.parent.relative_to(zoo.root / "dist")) for path in zoo.root.glob("dist/*/*/model.onnx"))


@pytest.mark.parametrize(
    ("words", "built"),
    [
        ([], ["alpha/one", "alpha/two"]),
        (["build"], ["alpha/one", "alpha/two", "beta/onnx"]),
        (["build:beta"], ["beta/onnx"]),
        (["build:alpha:two"], ["alpha/two"]),
        (["tag:small"], ["alpha/one", "alpha/two"]),
        (["build:*:o*"], ["alpha/one", "beta/onnx"]),
        (["build:alpha", "tag:small", "build:beta"], ["alpha/one", "alpha/two", "beta/onnx"]),
        (["build:a*", "build:alpha", "build:beta"], ["alpha/one", "alpha/two", "beta/onnx"]),
        (["build:alpha:one", "build:alpha:one", "build:beta"], ["alpha/one", "beta/onnx"]),
        (["dist/alpha/one/model.onnx", "./dist/beta/onnx/artifact.json"], ["alpha/one", "beta/onnx"]),
        (["build/alpha/1-rename.onnx"], []),
        (["fetch"], []),
    ],
)
def test_a_command_line_builds_what_it_names(zoo, words, built):
    assert zoo.doit(*words).with_status("ran")
    assert artifacts(zoo) == built == [entry["path"] for entry in zoo.json("dist/index.json")["artifacts"]]


@pytest.mark.slow
def test_a_mistyped_name_is_an_error_with_the_nearest(zoo):
    hints = {
        "build:alpah": '"alpha"',
        "build:alpha:twoo": '"two"',
        "tag:smal": '"small"',
        "fetch:bet": '"beta"',
        "biuld": '"build"',
        "alpha": "doit build:alpha",
        "build:gamma*": "matches no task",
        "build:alpha=1": '"alpha"',
        "dist/alpha/one/modle.onnx": "dist/alpha/one/model.onnx",
    }
    for word, hint in hints.items():
        assert hint in zoo.fails(word).stderr
    assert artifacts(zoo) == []


@pytest.mark.slow
def test_list_shows_what_a_person_would_type_and_info_says_why(zoo):
    listed = dict(line.split(None, 1) for line in zoo.doit("list").stdout.splitlines())
    assert set(listed) == {
        *("build", "build:alpha", "build:alpha:one", "build:alpha:two", "build:beta", "build:beta:onnx"),
        *("fetch", "fetch:alpha", "fetch:beta", "tag:small"),
    }
    assert "step:alpha:1-rename" in zoo.doit("list", "--all").stdout
    zoo.doit()
    assert "up-to-date" in zoo.doit("info", "build:alpha:one").stdout
    zoo.edit("models.toml", '"z"', '"other"')
    assert 'parameter "names" changed' in zoo.doit("info", "build:alpha:one", check=False).stdout


@pytest.mark.slow
def test_always_and_forget_really_run_the_jobs_again(zoo):
    everything = zoo.doit("build:beta").with_status("ran")
    assert zoo.doit("-a", "build:beta").with_status("ran") == everything
    zoo.doit("forget", "build:beta")
    assert zoo.doit("build:beta").with_status("ran") == everything
    assert zoo.doit("build:beta").did_nothing
    assert (zoo.root / "exports.log").read_text() == "xxx"


@pytest.mark.slow
def test_clean_removes_what_was_built_and_nothing_else(zoo):
    zoo.doit("build")
    sums = zoo.sums()
    zoo.write("dist/beta/onnx/notes.txt", "mine")
    zoo.doit("clean", "--dry-run", "build")
    assert len(artifacts(zoo)) == 3
    zoo.doit("clean", "build:alpha:one")
    assert artifacts(zoo) == ["alpha/two", "beta/onnx"]
    zoo.doit("clean", "build")
    assert artifacts(zoo) == [] == zoo.json("dist/index.json")["artifacts"] == list(zoo.root.glob("build/*/*.onnx"))
    assert (zoo.root / "dist/beta/onnx/notes.txt").exists()
    zoo.doit("build")
    assert zoo.sums() == sums


def test_doit_finds_the_zoo_from_another_folder(zoo):
    root = zoo.root
    zoo.root = zoo.write("elsewhere/file", "").parent
    zoo.doit("-f", root / "dodo.py")
    assert (root / "dist/alpha/one/model.onnx").exists() and not (zoo.root / "dist").exists()


@pytest.mark.parametrize(
    "settings",
    [
        "DOIT_CONFIG = {'verbosity': 2, 'backend': 'json', 'check_file_uptodate': 'timestamp'}",
        "DOIT_CONFIG.update(num_process=2, reporter='executed-only', **{'continue': True})",
    ],
)
@pytest.mark.slow
def test_other_settings_of_doit_cost_no_guarantee(zoo, settings):
    zoo.write("dodo.py", f"{DODO}{settings}\n")
    zoo.doit()
    assert artifacts(zoo) == ["alpha/one", "alpha/two"]
    zoo.write("dist/alpha/one/model.onnx", "tampered")
    assert zoo.doit().with_status("restored") == ["build:alpha:one"]


def test_the_json_reporter_prints_only_json(zoo):
    tasks = json.loads(zoo.doit("--reporter", "json").stdout)["tasks"]
    assert {"name": "build:alpha:one", "result": "success"} in [
        {key: task[key] for key in ("name", "result")} for task in tasks
    ]


@pytest.mark.slow
def test_the_users_own_tasks_run_before_and_after_ours(zoo):
    zoo.write(
        "dodo.py",
        DODO
        + """
def task_upload():
    files = ["dist/alpha/one/model.onnx", "dist/index.json"]
    return {"actions": [["cp", *files, "uploaded"]], "file_dep": files, "targets": ["uploaded/model.onnx"]}

def task_train():
    return {"actions": [["cp", "m.onnx", "trained.onnx"]], "file_dep": ["m.onnx"], "targets": ["trained.onnx"]}
""",
    )
    zoo.edit("models.toml", 'path = "m.onnx"', 'path = "./trained.onnx"')
    zoo.write("uploaded/.keep", "")
    zoo.doit("upload")
    assert zoo.model("uploaded/model.onnx").graph.output[0].name == "z"
    assert zoo.json("uploaded/index.json") == zoo.json("dist/index.json")
    assert "upload" not in zoo.doit("upload").stdout
    zoo.edit("models.toml", '"z"', '"other"')
    zoo.doit("-n", "2", "upload")
    assert zoo.model("uploaded/model.onnx").graph.output[0].name == "other"


@pytest.mark.slow
def test_an_ignored_task_stays_ignored_until_it_is_forgotten(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest('[models.m]\nsource = { path = "m.onnx" }\nverify = false')
    zoo.doit("ignore", "build:m:onnx")
    assert zoo.doit().tasks["build:m:onnx"]["status"] == "blocked"
    zoo.doit("forget", "build:m:onnx")
    assert zoo.doit().tasks["build:m:onnx"]["status"] == "ran"


@pytest.mark.slow
def test_a_step_that_reads_another_models_artifact_runs_after_it(zoo):
    zoo.save("m.onnx", dense_model(0))
    zoo.save("donor.onnx", dense_model(1))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        verify = false
        steps = [{ use = "command", run = ["cp", "./dist/donor/onnx/model.onnx", "{output}"] }]
        [models.donor]
        source = { path = "donor.onnx" }
        verify = false
    """)
    for seed in (1, 2):
        zoo.save("donor.onnx", dense_model(seed))
        zoo.doit("build:m")
        assert zoo.model("dist/m/onnx/model.onnx").graph == dense_model(seed).graph
    assert zoo.doit().did_nothing


def test_a_dropped_step_is_retired_even_when_nothing_else_is_to_do(zoo):
    zoo.save("m.onnx", dense_model())
    kept = '[models.m]\nsource = { path = "m.onnx" }\nverify = false\ntargets.onnx = {}\n'
    zoo.manifest(kept + 'targets.onnxruntime.steps = [{ use = "rename", names = { y = "z" } }]')
    zoo.doit()
    zoo.manifest(kept)
    assert zoo.doit().did_nothing and not (zoo.root / "build/m/onnxruntime.1-rename.onnx").exists()
    assert [entry["stale"] for entry in zoo.json("dist/index.json")["artifacts"]] == [False, True]


def test_an_emptied_manifest_is_told_and_its_artifacts_are_stale(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest('[models.m]\nsource = { path = "m.onnx" }\nverify = false')
    zoo.doit()
    zoo.manifest("")
    assert "declares no model" in zoo.doit().stdout
    assert [entry["stale"] for entry in zoo.json("dist/index.json")["artifacts"]] == [True]


def test_a_failure_exits_1_with_continue_too_and_a_late_option_is_named(zoo):
    zoo.manifest('[models.m]\nsource = { path = "absent.onnx" }')
    assert [zoo.fails(*options).returncode for options in ([], ["--continue"])] == [1, 1]
    assert "put options before the task names" in zoo.fails("build:m", "--continue").stderr
