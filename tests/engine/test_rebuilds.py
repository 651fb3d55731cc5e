"""Exactly what changed is rebuilt, and each task that runs says why."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.engine.chain import (
    ARTIFACT,
    CHECK,
    EMIT,
    FETCH,
    FIRST,
    SECOND,
    THIRD,
    build_chain,
    flip_a_byte,
    overwrite_quietly,
)
from tests.helpers import REPOSITORY, pretend_version
from tests.models import dense_model


@pytest.fixture
def built(zoo):
    assert build_chain(zoo).with_status("ran") == [FETCH, FIRST, SECOND, THIRD, CHECK, EMIT]
    return zoo


def weight(model):
    return numpy_helper.to_array(model.graph.initializer[0])


def test_a_touch_a_comment_or_a_spelt_out_default_reruns_nothing(built):
    for path in built.root.rglob("*"):
        os.utime(path)
    built.edit("models.toml", "[models.m]", "# a comment\n[models.m]")
    built.edit("models.toml", 'note = "note.txt"', 'unused = 0, note = "./note.txt"')
    run = built.doit()
    assert run.did_nothing
    assert run.output.splitlines() == ["nothing to do: 1 artifact is up to date"]


def test_a_run_with_nothing_to_do_imports_neither_onnx_nor_numpy(built):
    run = built.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.did_nothing and "pipeline.engine.build" in run.imported
    assert not run.imported & {"onnx", "numpy", "requests", "html", "fsspec"}


@pytest.mark.slow
def test_a_changed_parameter_reruns_what_follows_and_a_revert_nothing(built):
    sums = built.sums()
    built.edit("models.toml", 'y = "out"', 'y = "result"')
    run = built.doit()
    assert run.with_status("ran") == [THIRD, CHECK, EMIT]
    assert run.tasks[THIRD]["reason"] == 'parameter "names" changed'
    assert all(run.tasks[name]["reason"] in run.stdout for name in run.with_status("ran"))
    assert built.model(ARTIFACT).graph.output[0].name == "result"

    built.edit("models.toml", 'y = "result"', 'y = "out"')
    run = built.doit()
    assert run.with_status("ran") == [] and run.with_status("restored") == [THIRD, CHECK, EMIT]
    assert built.sums() == sums


def test_an_identical_intermediate_stops_the_cascade(built):
    inode = (built.root / ARTIFACT).stat().st_ino
    built.edit("models.toml", 'note = "note.txt"', 'note = "note.txt", unused = 1')
    run = built.doit()
    assert run.with_status("ran", "step") == [SECOND] and run.tasks[CHECK]["status"] == "fresh"
    assert (built.root / ARTIFACT).stat().st_ino == inode
    assert built.json("dist/m/onnx/artifact.json")["steps"][1]["parameters"]["unused"] == 1


def test_new_bytes_under_the_old_mtime_are_noticed(built):
    overwrite_quietly(built.root / "m.onnx", dense_model(seed=1).SerializeToString())
    assert built.doit().tasks[FETCH]["reason"] == "file m.onnx changed"
    np.testing.assert_array_equal(weight(built.model(ARTIFACT)), weight(dense_model(seed=1)))


@pytest.mark.slow
def test_new_external_weights_alone_are_noticed(built):
    onnx.save(dense_model(), built.root / "m.onnx", save_as_external_data=True, location="m.data")
    built.doit()
    overwrite_quietly(built.root / "m.data", weight(dense_model(seed=2)).tobytes())
    assert built.doit().tasks[FETCH]["reason"] == "file m.data changed"
    np.testing.assert_array_equal(weight(built.model(ARTIFACT)), weight(dense_model(seed=2)))


@pytest.mark.real_processes
@pytest.mark.slow
def test_edits_to_a_step_its_imports_and_its_files_are_noticed(built):
    edits = [
        ("note.txt", b"first", b"again", "file note.txt changed", "a: again"),
        ("wording.py", b"a: ", b"b: ", "code wording.py changed", "b: again"),
        ("my_steps.py", b"wording.PREFIX + note.read_text()", b"note.read_text() + wording.PREFIX", "", "againb: "),
    ]
    for name, old, new, reason, doc_string in edits:
        overwrite_quietly(built.root / name, (built.root / name).read_bytes().replace(old, new))
        run = built.doit(env={"PYTHONDONTWRITEBYTECODE": ""})
        assert run.with_status("ran", "step") == [SECOND, THIRD]
        assert run.tasks[SECOND]["reason"] == (reason or f"code {name} changed")
        assert built.model(ARTIFACT).doc_string == doc_string


def test_an_edit_to_a_built_in_step_reruns_only_its_users(built, tmp_path):
    shutil.copytree(REPOSITORY / "pipeline", tmp_path / "fork/pipeline")
    env = {"PYTHONPATH": str(tmp_path / "fork")}
    assert built.doit(env=env).did_nothing
    with open(tmp_path / "fork/pipeline/steps/rename.py", "a") as file:
        file.write("EDITED = True\n")
    run = built.doit(env=env)
    assert run.with_status("ran") == [THIRD] and run.tasks[THIRD]["reason"] == "code of rename changed"


@pytest.mark.parametrize(("library", "task"), [("onnx-graphsurgeon", FIRST), ("onnxruntime", CHECK), ("onnx", FETCH)])
@pytest.mark.slow
def test_a_new_library_version_is_noticed(built, tmp_path, library, task):
    run = built.doit(env={"PYTHONPATH": pretend_version(tmp_path / "site", library, "99.0")})
    assert run.with_status("ran")[0] == task
    assert run.tasks[task]["reason"].startswith(f"library {library} changed from") and "to 99.0" in run.stdout


@pytest.mark.slow
def test_any_tampered_or_missing_file_is_mended(built):
    files = sorted(path for folder in ("build/m", "dist") for path in (built.root / folder).rglob("*.*"))
    good = {path: path.read_bytes() for path in [*files, built.root / "dist/SHA256SUMS"]}
    for number, path in enumerate(good):
        flip_a_byte(path) if number % 3 else path.unlink()
        run = built.doit()
        assert {path: path.read_bytes() for path in good} == good
        if path.parent.name != "dist":
            assert str(path.relative_to(built.root)) in run.stdout


@pytest.mark.slow
def test_a_file_that_is_edited_while_its_step_runs_is_read_again(built):
    built.edit("my_steps.py", "note.read_text()\n", 'note.read_text()\n    note.write_text("later")\n')
    assert "note.txt changed while this ran" in built.doit().stdout
    assert built.json("dist/index.json")["artifacts"][0]["stale"]
    built.doit()
    assert built.model(ARTIFACT).doc_string == "a: later"


@pytest.mark.slow
def test_targets_share_the_steps_that_they_begin_with(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        targets.a = { backend = "onnx", steps = [{ use = "set_input_shapes", dims = { batch = 2 } }] }
        [models.m.targets.b]
        backend = "onnx"
        steps = [{ use = "set_input_shapes", dims = { batch = 2 } }, { use = "rename", names = { y = "z" } }]
    """)
    assert zoo.doit().with_status("ran", "step") == ["step:m:a:1-set_input_shapes", "step:m:b:2-rename"]
    zoo.edit("models.toml", "targets.a = ", "# ")
    assert zoo.doit().with_status("ran", "step") == []


@pytest.mark.parametrize(("tokenizer", "jobs"), [("a.json", 1), ("b.json", 2)])
def test_targets_share_no_step_that_reads_its_samples_with_other_side_files(zoo, tokenizer, jobs):
    zoo.manifest(f"""
        data.lines.text = "lines.txt"
        [models.m]
        source = {{ path = "m.onnx" }}
        [models.m.targets.a]
        backend = "onnx"
        files."tokenizer.json" = "a.json"
        steps = [{{ use = "quantize", calibration = "data:lines" }}]
        [models.m.targets.b]
        backend = "onnx"
        files."tokenizer.json" = "{tokenizer}"
        steps = [{{ use = "quantize", calibration = "data:lines" }}]
    """)
    assert zoo.doit("list", "--all", "--quiet").stdout.count("1-quantize") == jobs


@pytest.mark.slow
def test_a_command_depends_on_its_script_and_on_the_files_that_it_names(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.write("text.txt", "one")
    zoo.write(
        "patch.py",
        """
        import sys, onnx
        model = onnx.load(sys.argv[1])
        model.doc_string = open(sys.argv[3].partition("=")[2]).read()
        onnx.save(model, sys.argv[2])
        """,
    )
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        steps = [{ use = "command", run = ["python", "patch.py", "{input}", "{output}", "--text=text.txt"] }]
    """)
    zoo.doit()
    zoo.write("text.txt", "two")
    assert zoo.doit().tasks["step:m:1-command"]["reason"] == "file text.txt changed"
    zoo.edit("patch.py", ".read()", ".read().upper()")
    assert zoo.doit().tasks["step:m:1-command"]["reason"] == "code patch.py changed"
    assert zoo.model(ARTIFACT).doc_string == "TWO"


@pytest.mark.slow
def test_a_zoo_that_is_moved_or_loses_its_records_stays_right(built, tmp_path):
    sums = built.sums()
    built.root = shutil.copytree(built.root, tmp_path / "elsewhere")
    assert built.doit().did_nothing
    flip_a_byte(built.root / "build/.state/journal")
    built.doit()
    shutil.rmtree(built.root / "build")
    built.doit()
    assert built.sums() == sums and built.doit().did_nothing
