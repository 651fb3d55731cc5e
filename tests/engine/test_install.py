"""Nothing in an artifact's folder that zoomake did not write is lost."""

import shutil

import pytest

from pipeline.artifact.install import install_artifact
from pipeline.store.json_spec import FILES, is_valid
from tests.models import dense_model

FOLDER = "dist/m/onnx"
MANIFEST = '[models.m]\nsource = { path = "m.onnx" }\nverify = false\n'
NESTED_BACKEND = """
from pathlib import Path
from pipeline import backend

@backend(files=["1/model.onnx", "2/model.onnx"])
def nested(model: Path, folder: Path) -> None:
    for version in "12":
        (folder / version).mkdir(exist_ok=True)
        (folder / version / "model.onnx").write_bytes(model.read_bytes())
"""


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def small(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(MANIFEST)
    return zoo


def test_the_users_files_outlast_a_first_build_clean_and_gc(small):
    theirs = {"model.plan": "engine", "notes/a.txt": "a"}
    folder = lay(small.root / FOLDER, theirs | {"model.onnx": "mine", "artifact.json": "{}"})
    small.doit("clean")
    assert (folder / "artifact.json").exists()
    assert "model.onnx was not written by zoomake, and is kept as model.onnx.bak" in small.doit().output
    theirs |= {"model.onnx.bak": "mine", "artifact.json.bak": "{}"}
    small.doit("clean")
    assert contents(folder) == theirs
    assert "not written" not in small.doit().output
    small.manifest(MANIFEST.replace("models.m", "models.other"))
    small.zoomake("gc")
    assert contents(folder) == theirs


@pytest.mark.parametrize("journal", [True, False])
def test_a_spoilt_artifact_json_loses_nothing(small, journal):
    small.doit()
    folder = lay(small.root / FOLDER, {"model.plan": "engine", "artifact.json": "spoilt"})
    if not journal:
        shutil.rmtree(small.root / "build")
    small.doit()
    names = {"model.plan", "model.onnx", "artifact.json", "checks.json"}
    assert {path.name for path in folder.iterdir()} == names | (set() if journal else {"artifact.json.bak"})


def test_a_page_of_the_users_in_dist_is_kept(small):
    lay(small.root / "dist", {"index.html": "my site"})
    assert "dist/index.html was not written by zoomake" in small.doit().stderr
    shutil.rmtree(small.root / "build")
    small.save("m.onnx", dense_model(seed=1))
    small.doit()
    assert [path.read_text() for path in (small.root / "dist").glob("*.bak*")] == ["my site"]


def test_clean_keeps_an_edited_file(small):
    small.doit()
    folder = lay(small.root / FOLDER, {"model.onnx": "edited"})
    small.doit("clean")
    assert contents(folder) == {"model.onnx": "edited"}


def test_sub_folders_are_merged(tmp_path):
    ours = {"1/model.onnx": True, "old/x": True, "config": False, "dropped": False}
    theirs = {"1/model.plan": "p", "2/model.onnx": "v2", "a": "file", "a.bak": "older", "b/c": "c"}
    folder = lay(tmp_path / "real", dict.fromkeys(ours, "old") | theirs)
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("nowhere")
    (tmp_path / "out").symlink_to(folder)
    new = dict.fromkeys(["1/model.onnx", "config", "a/x", "b"], "new")
    warnings = install_artifact(lay(tmp_path / "stage", new), tmp_path / "out", ours, whole=True)
    assert contents(folder) == new | {
        "1/model.plan": "p",
        "2/model.onnx": "v2",
        "a.bak": "older",
        "a.bak2": "file",
        "b.bak/c": "c",
        "dropped": "old",
    }
    assert len(warnings) == 3 and "config was changed" in warnings[2]
    assert (folder / "empty").is_dir() and (folder / "link").is_symlink() and not (folder / "old").exists()
    assert (tmp_path / "out").is_symlink()


def test_a_listed_name_must_stay_inside_the_folder():
    assert all(is_valid({name: "0" * 64}, FILES) for name in ["a", "1/model.onnx", "a/..b/.c"])
    for name in ["", "/a", "a/", "a//b", "..", "../a", "a/../../b", "a/./b", "a/..", "c:/a", "a\\b"]:
        assert not is_valid({name: "0" * 64}, FILES), name


@pytest.mark.parametrize("remover", ["clean", "gc"])
def test_an_artifacts_sub_folders_are_summed_and_removed_around_the_users_files(small, remover):
    small.write("nested.py", NESTED_BACKEND)
    small.manifest(f'zoo.plugins = ["nested.py"]\n{MANIFEST}targets.onnx.backend = "nested"')
    small.doit()
    assert "m/onnx/1/model.onnx" in small.sums()
    folder = lay(small.root / FOLDER, {"1/model.plan": "engine"})
    if remover == "clean":
        small.doit("clean")
    else:
        small.manifest(MANIFEST.replace("models.m", "models.other"))
        small.zoomake("gc")
    assert contents(folder) == {"1/model.plan": "engine"} and not (folder / "2").exists()
