"""Small zoos, and the copies of them that other machines would check out."""

import shutil

from tests.helpers import sha256
from tests.models import dense_model
from tests.zoo import Zoo

PAIR = """
[models.first]
source = { path = "first.onnx" }
verify = false
steps = [{ use = "rename", names = { y = "out" } }]

[models.second]
source = { path = "second.onnx" }
verify = false
steps = [{ use = "duplicate_output", output = "y" }]
"""
BREAK_SECOND = ("models.toml", 'output = "y"', 'output = "absent"')


def write_pair(zoo):
    zoo.save("first.onnx", dense_model(1))
    zoo.save("second.onnx", dense_model(2))
    zoo.manifest(PAIR)
    return zoo


def served(server, data, path="/m.onnx"):
    """A source, as TOML."""
    return f'{{ url = "{server.serve(path, data)}", sha256 = "{sha256(data)}" }}'


def checkout(zoo, name):
    """The zoo's sources in a new folder."""
    built = shutil.ignore_patterns("build", "dist", ".doit*", "__pycache__")
    return Zoo(shutil.copytree(zoo.root, zoo.root.with_name(name), ignore=built))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
