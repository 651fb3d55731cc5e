"""The plug-in backend of the manual."""

from tests.helpers import REPOSITORY
from tests.pages import blocks_of
from tests.real_models import real

EXAMPLE, MANIFEST = (block.text for block in blocks_of(REPOSITORY / "docs/writing-backends.md")[:2])


def with_my_chip(zoo, plugin=EXAMPLE):
    zoo.write("my_chip.py", plugin)
    zoo.save("depth.onnx", real("depth"))
    zoo.manifest(MANIFEST.replace("samples/depth.onnxtxt", "depth.onnx"))
    return zoo
