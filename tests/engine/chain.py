"""A zoo with one model and a chain of three steps, the second of them a plug-in."""

import os

from tests.models import dense_model

MANIFEST = """
[zoo]
plugins = ["my_steps.py"]

[models.m]
source = { path = "m.onnx" }
steps = [
    { use = "set_metadata", values = { stage = "one" } },
    { use = "describe", note = "note.txt" },
    { use = "rename", names = { y = "out" } },
]
"""
PLUGIN = '''
from pathlib import Path

import onnx

import wording
from pipeline import step


@step(weights=False)
def describe(model: onnx.ModelProto, *, note: Path, unused: int = 0) -> None:
    """Put a note in the doc string."""
    model.doc_string = wording.PREFIX + note.read_text()
'''
FETCH, FIRST, SECOND, THIRD = "fetch:m", "step:m:1-set_metadata", "step:m:2-describe", "step:m:3-rename"
CHECK, EMIT = "check:m:onnx", "build:m:onnx"
ARTIFACT = "dist/m/onnx/model.onnx"


def build_chain(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.write("my_steps.py", PLUGIN)
    zoo.write("wording.py", 'PREFIX = "a: "\n')
    zoo.write("note.txt", "first")
    zoo.manifest(MANIFEST)
    return zoo.doit()


def overwrite_quietly(path, content):
    """New bytes of the same size, under the old inode and times."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    with open(path, "r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    overwrite_quietly(path, bytes(content))
