"""Nothing in an artifact's folder that zoomake did not write is lost."""

import json
import os
import shutil

import pytest

from pipeline.artifact import install
from pipeline.artifact.description import written_files
from pipeline.artifact.install import install_artifact
from pipeline.store.digest import hash_if_file
from pipeline.store.json_spec import FileHashes, is_valid
from tests.helpers import sha256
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


@pytest.mark.slow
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
@pytest.mark.slow
def test_a_spoilt_artifact_json_loses_nothing(small, journal):
    small.doit()
    folder = lay(small.root / FOLDER, {"model.plan": "engine", "artifact.json": "spoilt"})
    if not journal:
        shutil.rmtree(small.root / "build")
    small.doit()
    names = {"model.plan", "model.onnx", "artifact.json", "checks.json"}
    assert {path.name for path in folder.iterdir()} == names | (set() if journal else {"artifact.json.bak"})


@pytest.mark.slow
def test_a_page_of_the_users_in_dist_is_kept(small):
    lay(small.root / "dist", {"index.html": "my site"})
    assert "dist/index.html was not written by zoomake" in small.doit().stderr
    shutil.rmtree(small.root / "build")
    small.save("m.onnx", dense_model(seed=1))
    small.doit()
    assert [path.read_text() for path in (small.root / "dist").glob("*.bak*")] == ["my site"]


@pytest.mark.slow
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
    assert all(is_valid({name: "0" * 64}, FileHashes) for name in ["a", "1/model.onnx", "a/..b/.c"])
    for name in ["", "/a", "a/", "a//b", "..", "../a", "a/../../b", "a/./b", "a/..", "c:/a", "a\\b"]:
        assert not is_valid({name: "0" * 64}, FileHashes), name


@pytest.mark.parametrize("remover", ["clean", "gc"])
@pytest.mark.slow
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


@pytest.fixture(params=["exchange", "two renames", "no links"])
def before_swap(request, monkeypatch):
    """Functions put in this list run after the user's files were carried over, just before the folders are swapped."""
    actions, swap = [], install.swap_folders

    def late_swap(new, folder):
        for action in actions:
            action()
        return swap(new, folder)

    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(install, "swap_folders", late_swap)
    if request.param == "two renames":
        monkeypatch.setattr("pipeline.store.files._exchange", lambda first, second: False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return actions


def test_what_another_program_does_during_the_swap_is_kept(tmp_path, before_swap):
    theirs = dict.fromkeys(["log", "state", "gone", "cache/a.tmp", "notes"], "old")
    folder = lay(tmp_path / "served/m", theirs | {"model.onnx": "old", "old/x": "old"})
    late = {"late": "1", "cache/late": "2", "made/late": "3", "old/late": "4", "state.tmp": "new", "labels": "mine"}

    def meddle():
        lay(folder, late)
        (folder / "state.tmp").replace(folder / "state")
        (folder / "cache/a.tmp").rename(folder / "cache/a")
        (folder / "gone").unlink()

    before_swap.append(meddle)
    new = {"model.onnx": "new", "labels": "ours"}
    with open(folder / "log", "a") as log:
        warnings = install_artifact(
            lay(tmp_path / "stage", new), folder, {"model.onnx": True, "old/x": True}, whole=True
        )
        log.write(" and more")
    assert contents(folder) == new | {
        "log": "old and more",
        "state": "new",
        "notes": "old",
        "late": "1",
        "cache/a": "old",
        "cache/late": "2",
        "made/late": "3",
        "old/late": "4",
        "labels.bak": "mine",
    }
    assert len(warnings) == 1 and list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_next_install_rescues_what_a_kill_in_mid_swap_left_aside(tmp_path, swapped, elsewhere):
    aside = tmp_path if elsewhere else None

    def artifact(text):
        listing = {"files": {"model.onnx": sha256(text.encode())}, "bytes": 1}
        return {"model.onnx": text, "artifact.json": json.dumps(listing)}

    folder, swap = lay(tmp_path / "served/m", artifact("1") | {"notes": "n"}), install.swap_folders
    ours = {"model.onnx": True, "artifact.json": True}

    def killed(new, folder):
        lay(folder, {"late": "l"})
        if swapped:
            swap(new, folder)
        os._exit(0)

    if not (child := os.fork()):
        install.swap_folders = killed
        try:
            install_artifact(lay(tmp_path / "stage", artifact("2")), folder, ours, whole=True, aside=aside)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    if not swapped:  # as if it was killed before it had a lock
        next(tmp_path.rglob("lock")).unlink()
    assert (list(folder.parent.iterdir()) == [folder]) == elsewhere
    assert install_artifact(lay(tmp_path / "stage", artifact("3")), folder, ours, whole=True, aside=aside) == []
    assert contents(folder) == artifact("3") | {"notes": "n", "late": "l"}
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give files away")
@pytest.mark.parametrize("whole", [True, False])
def test_root_leaves_owners_and_modes_as_they_were(tmp_path, before_swap, whole):
    folder = lay(tmp_path / "m", {"checks.json": "old", "cache/engine": "e"})
    owners = {"": 1001, "checks.json": 1002, "cache": 1003, "cache/engine": 1004}
    for name, owner in owners.items():
        os.chown(folder / name, owner, owner + 10)
    (folder / "cache").chmod(0o2750)
    added = {"tokenizer/vocab": "v"} if whole else {}
    install_artifact(
        lay(tmp_path / "stage", {"checks.json": "new"} | added), folder, {"checks.json": True}, whole=whole
    )
    for name, owner in (owners | dict.fromkeys(added, 1001)).items():
        assert ((folder / name).stat().st_uid, (folder / name).stat().st_gid) == (owner, owner + 10), name
    assert (folder / "cache").stat().st_mode & 0o7777 == 0o2750


@pytest.mark.parametrize("theirs", [{}, {"notes": "mine"}])
def test_of_a_folder_that_becomes_a_file_only_the_users_files_are_kept(tmp_path, theirs):
    folder = lay(tmp_path / "m", {"tok/a/vocab": "old"} | {f"tok/{name}": text for name, text in theirs.items()})
    warnings = install_artifact(lay(tmp_path / "stage", {"tok": "new"}), folder, {"tok/a/vocab": True}, whole=True)
    assert contents(folder) == {"tok": "new"} | {f"tok.bak/{name}": text for name, text in theirs.items()}
    assert len(warnings) == len(theirs) == len(list(folder.iterdir())) - 1


def test_a_side_file_whose_only_copy_is_in_the_artifact_is_not_zoomakes(tmp_path):
    files = {"model.onnx": "m", "labels.txt": "l", "tok/vocab": "v"}
    listing = {
        "files": {name: sha256(text.encode()) for name, text in files.items()},
        "bytes": 3,
        "side_files": {name: {"path": str(tmp_path / name)} for name in ("labels.txt", "tok")},
    }
    lay(tmp_path, files | {"artifact.json": json.dumps(listing)})
    assert list(written_files(str(tmp_path), {}, hash_if_file)) == ["artifact.json", "checks.json", "model.onnx"]
