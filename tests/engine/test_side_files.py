"""Side files and side folders as people really have them. A warm build must equal a cold one."""

import io
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from pipeline.engine import resources, side_files
from pipeline.engine.side_files import list_side_files
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from tests.cli.commands import reported
from tests.models import dense_model
from tests.small_zoos import checkout, contents

MODEL = '[models.m]\nsource.path = "m.onnx"\nverify = false\n'
FOLDER = "dist/m/onnx"
CHIP = """
from pathlib import Path
from pipeline import backend

@backend(files=["model.chip"])
def chip(model: Path, folder: Path):
    (folder / "model.chip").write_text("x")
    (folder / "NAME").write_text("x")
    (folder / "NAME").chmod(0o755)
"""


@pytest.fixture
def zoo(zoo, monkeypatch):
    zoo.save("m.onnx", dense_model())
    zoo.write("tok/vocab.txt", "old")
    zoo.manifest(MODEL + 'files.tok = "tok"')
    monkeypatch.chdir(zoo.root)
    return zoo


def listed(path="tok"):
    listing = list_side_files(path, ["m", "other"])
    listing.require_outside(FOLDER)
    return listing


def programs(folder):
    return sorted(name for name in contents(folder) if (folder / name).stat().st_mode & 0o100)


def test_links_are_followed_and_loops_are_cut(zoo):
    zoo.write("shared/voices/anna.bin", "a")
    links = {"a": "../shared/voices", "b": "a", "c.txt": "vocab.txt", "self": ".", "zoo": "..", "a/up": ".."}
    for name, target in links.items():
        Path("tok", name).symlink_to(target)
    assert sorted(listed().files) == ["/a/anna.bin", "/b/anna.bin", "/c.txt", "/vocab.txt"]
    assert sorted(listed().left_out) == ["tok/a/up", "tok/b/up", "tok/self", "tok/zoo"]


def test_litter_is_dropped_and_other_unusual_names_ship(zoo):
    unusual = ["a b.txt", "lang=de", "été.txt", "50%#1.txt"]
    for name in ["vocab.txt:Zone.Identifier", "Icon\r", ".DS_Store", "._vocab.txt", "Thumbs.db", ".git/HEAD", *unusual]:
        zoo.write(f"tok/{name}", "x")
    assert set(listed().files) == {f"/{name}" for name in [*unusual, "vocab.txt"]}
    assert not listed().left_out


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (os.mkfifo, "pipe"),
        (lambda path: os.symlink("absent", path), "leads nowhere"),
        (lambda path: os.symlink("odd", path), "leads nowhere"),
        (lambda path: Path(path + ":0").touch(), "has ':'"),
        (lambda path: Path(path + "\\b").touch(), "its name has"),
        (lambda path: os.mkdir(path + "\nb"), "its name has"),
        (lambda path: Path(path + os.fsdecode(b"\xe9")).touch(), "UTF-8"),
        (lambda path: os.symlink("../dist", path), "every build writes"),
        (lambda path: os.symlink("../dist/other/onnx", path), '"dist/other/onnx"'),
    ],
)
def test_what_cannot_ship_is_refused_by_name(zoo, make, words):
    zoo.write("dist/other/onnx/a.txt", "a")
    make("tok/odd")
    with pytest.raises(BuildError) as refusal:
        listed()
    assert "tok/odd" in refusal.value.what and words in str(refusal.value)


@pytest.mark.parametrize("path", [".", "..", "dist", "dist/m", FOLDER, "build", "build/m", "dist/index.json", "link"])
def test_a_side_path_cannot_overlap_what_the_build_writes(zoo, path):
    for name in (f"{FOLDER}/labels.txt", "build/m/source.onnx", "dist/index.json"):
        zoo.write(name, "x")
    Path("link").symlink_to(f"{FOLDER}/labels.txt")
    with pytest.raises(BuildError) as refusal:
        listed(path)
    assert refusal.value.what.startswith(f"{path} ")


def test_links_that_multiply_a_folder_meet_the_limit(zoo, monkeypatch):
    monkeypatch.setattr(side_files, "MAX_ENTRIES", 100)
    for level in range(30):
        os.mkdir(f"l{level}")
        for name in "ab":
            os.symlink(f"../l{level + 1}" if level < 29 else "../tok", f"l{level}/{name}")
    with pytest.raises(BuildError, match="l0 has more than the limit"):
        listed("l0")


def test_a_hidden_file_ships_only_if_it_is_listed_itself(zoo):
    for name in (".env", ".vocab", "deep/.aws/credentials"):
        zoo.write(f"tok/{name}", "x")
    zoo.manifest(MODEL + 'files = { tok = "tok", "tok/.vocab" = "tok/.vocab" }')
    output = zoo.doit().output
    assert "tok/.env is not shipped" in output and ".vocab" not in output
    assert set(contents(zoo.root / FOLDER / "tok")) == {"vocab.txt", ".vocab"}
    zoo.write("tok/.env", "changed")
    assert zoo.doit().did_nothing


def test_the_users_file_in_the_artifacts_folder_is_refused_and_kept(zoo):
    mine = zoo.write(f"{FOLDER}/labels.txt", "the only copy")
    zoo.manifest(MODEL + f'files."labels.txt" = "{FOLDER}/labels.txt"')
    assert f"labels.txt lies in {FOLDER}" in zoo.fails().output
    zoo.doit("clean")
    assert mine.read_text() == "the only copy"


@pytest.mark.slow
def test_programs_stay_executable_from_every_source(zoo):
    with tarfile.open("a.tar", "w") as archive:
        for name, mode in {"run": 0o755, "same": 0o644}.items():
            member = tarfile.TarInfo(name)
            member.mode = mode
            archive.addfile(member, io.BytesIO())
    script = zoo.write("tok/serve.sh", "#!/bin/sh\n")
    script.chmod(0o700)
    zoo.manifest(f"""{MODEL}
        files.tok = "tok"
        files.run = {{ path = "a.tar", member = "run" }}
        files.same = {{ path = "a.tar", member = "same" }}
        files.made.command = ["cp", "tok/serve.sh", "{{output}}"]
    """)
    folder, expected = zoo.root / FOLDER, ["made", "run", "tok/serve.sh"]
    zoo.doit()
    assert programs(folder) == zoo.json(f"{FOLDER}/artifact.json")["executable"] == expected
    (folder / "run").chmod(0o644)
    assert "run is no longer executable" in zoo.doit().output
    assert programs(folder) == expected
    script.chmod(0o600)
    zoo.doit()
    assert "tok/serve.sh" not in programs(folder) + zoo.json(f"{FOLDER}/artifact.json")["executable"]


@pytest.mark.slow
def test_a_plugins_program_is_recorded_and_its_odd_name_is_refused(zoo):
    zoo.write("chip.py", CHIP)
    zoo.manifest(f'zoo.plugins = ["chip.py"]\n{MODEL}targets.chip = {{}}')
    zoo.doit()
    assert programs(zoo.root / "dist/m/chip") == zoo.json("dist/m/chip/artifact.json")["executable"] == ["NAME"]
    zoo.edit("chip.py", "NAME", "output:0.bin")
    assert "output:0.bin" in zoo.fails().output


@pytest.mark.slow
def test_after_an_entry_changes_kind_a_warm_build_equals_a_cold_one(zoo):
    zoo.write("tok/voices/anna.bin", "a")
    zoo.doit()
    shutil.rmtree("tok")
    zoo.write("tok/voices", "now a file")
    zoo.write("tok/vocab.txt/a", "now a folder")
    zoo.doit()
    cold = checkout(zoo, "cold")
    cold.doit()
    assert contents(zoo.root / FOLDER) == contents(cold.root / FOLDER)


@pytest.mark.parametrize("path", ["tok/deep/a.txt", "tok/deep"])
@pytest.mark.slow
def test_what_lies_in_another_artifacts_side_folder_is_built_first(zoo, path):
    zoo.manifest(MODEL.replace(".m]", ".c]") + f'files.copy = "{FOLDER}/{path}"\n{MODEL}files.tok = "tok"')
    for text in ("old", "new"):
        zoo.write("tok/deep/a.txt", text)
        zoo.doit("build:c")
        shipped = contents(zoo.root / "dist/c/onnx")
        assert [content for name, content in shipped.items() if name.startswith("copy")] == [text.encode()]


@pytest.mark.slow
def test_a_task_that_writes_into_a_side_folder_runs_first(zoo):
    task = "def task_words(): return {'actions': ['cp words.txt tok/'], 'targets': ['tok/words.txt']}"
    zoo.write("dodo.py", f"from pipeline.tasks import *\n{task}")
    for text in ("old", "new"):
        zoo.write("words.txt", text)
        zoo.doit()
        assert (zoo.root / FOLDER / "tok/words.txt").read_text() == text


def test_plan_foresees_that_a_missing_side_file_fails(zoo):
    shutil.rmtree("tok")
    last = reported(zoo, "plan")["tasks"][-1]
    assert (last["name"], last["action"], last["reason"]) == ("build:m:onnx", "fail", "tok is missing")


def test_an_image_folder_is_scanned_once_for_all_targets(zoo, monkeypatch):
    zoo.write("photos/0/a.png", "a")
    targets = "".join(f'targets.t{number}.backend = "onnx"\n' for number in range(3))
    zoo.manifest(f'data.p.images = "photos"\n{MODEL}accuracy = {{ inputs = "data:p", metric = "top1" }}\n{targets}')
    scans, scan = [], resources.files_read
    monkeypatch.setattr(resources, "files_read", lambda data: scans.append(data) or scan(data))
    with open_zoo(writable=False) as opened:
        checks = [job for job in opened.jobs.values() if job.kind == "check"]
        before = [job.declared_inputs(opened).parts for job in checks]
        assert len(scans) == 1
        zoo.write("photos/0/b.png", "b")
        opened.forget_answers()
        assert checks[0].declared_inputs(opened).parts != before[0]
