"""Changes to a command's inputs that a look at names, sizes and times would miss."""

import os
import py_compile

import pytest

from pipeline.data.folder import sample_files
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.plugins.bytecode import drop_stale_bytecode
from pipeline.store.files import files_reachable
from tests.engine.chain import ARTIFACT, overwrite_quietly
from tests.models import dense_model

# Appends a doc string to the model's bytes, which spares importing onnx.
SCRIPT = """
import sys
from pathlib import Path
import wording
text = (wording.TEXT + Path("data/linked/note").read_text()).encode()
Path(sys.argv[1]).write_bytes(Path("m.onnx").read_bytes() + bytes([0x32, len(text)]) + text)
"""


@pytest.fixture
def exported(zoo, tmp_path):
    zoo.save("m.onnx", dense_model())
    zoo.write("export.py", SCRIPT)
    zoo.write("wording.py", 'TEXT = "a"')
    zoo.write("../elsewhere/note", "1")
    (zoo.root / "data").mkdir()
    for name, target in {"linked": "../../elsewhere", "linked/back": zoo.root / "data", "up": "..", "o": "o"}.items():
        (zoo.root / "data" / name).symlink_to(target)
    zoo.manifest("""
        [models.m]
        source = { command = ["python", "export.py", "{output}"], deps = ["data"] }
        verify = false
    """)
    zoo.doit()
    return zoo


@pytest.mark.slow
def test_a_change_behind_a_linked_folder_counts_and_loops_do_not(exported):
    assert exported.doit().did_nothing
    exported.write("../elsewhere/note", "2")
    exported.doit()
    assert exported.model(ARTIFACT).doc_string == "a2"


def test_a_second_link_to_a_folder_counts_by_where_it_leads(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    (tmp_path / "current").symlink_to("b")
    found = {os.path.relpath(path, tmp_path): same for path, same in files_reachable(str(tmp_path))}
    assert found == {"a/file": "", "b/file": "", "current": "b"}


def test_images_behind_a_link_are_found_once(zoo):
    zoo.write("elsewhere/a.png", "")
    zoo.write("photos/cats/b.png", "")
    for name, target in {"dogs": "../elsewhere", "loop": "."}.items():
        (zoo.root / "photos" / name).symlink_to(target)
    found = sample_files(ImageFolder(name="photos", path=str(zoo.root / "photos")))
    assert [file.name for file in found] == ["cats/b.png", "dogs/a.png"]


def test_a_script_never_runs_from_stale_bytecode(exported):
    py_compile.compile(exported.root / "wording.py")
    overwrite_quietly(exported.root / "wording.py", b'TEXT = "b"')
    exported.doit()
    assert exported.model(ARTIFACT).doc_string == "b1"


@pytest.mark.parametrize("mode", ["TIMESTAMP", "UNCHECKED_HASH"])
def test_only_stale_bytecode_is_dropped(tmp_path, mode):
    source = tmp_path / "module.py"
    source.write_text("def f(): return 1")
    cached = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode[mode])
    drop_stale_bytecode([str(source)])
    assert os.path.exists(cached)
    overwrite_quietly(source, b"def f(): return 2")
    drop_stale_bytecode([str(source)])
    assert not os.path.exists(cached)
