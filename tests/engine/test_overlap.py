"""Work that is done ahead, or taken on trust, must give what the plain way gives."""

import numpy as np
import pytest
from onnx import numpy_helper

from pipeline.sources.base import Destination
from pipeline.sources.local import PathSource
from pipeline.store.hashes import stamp
from pipeline.work.fetch import fetch
from tests.helpers import sha256
from tests.models import dense_model, parse, with_weights

MANIFEST = """
[zoo]
plugins = ["my_steps.py"]

[models.m]
source = { path = "m.onnx" }
verify = false
targets.onnx = {}
targets.onnxruntime.steps = [{ use = "rename", names = { y = "z" } }]
targets.last = { backend = "onnx", external_data = true, steps = ["STEP"] }
"""
PLUGIN = """
import os
import onnx
from pipeline import step

@step(weights=False)
def wander(model: onnx.ModelProto) -> None:
    os.chdir("/")

@step(weights=False)
def die(model: onnx.ModelProto) -> None:
    os._exit(9)
"""


def declare(zoo, step):
    """A model that is large enough for its artifacts to be written while the next step runs."""
    model = parse("g (float[1, 1024] x) => (float[1, 4096] y) { y = MatMul(x, w) }")
    weight = np.random.default_rng(0).random((1024, 4096), np.float32)
    with_weights(model, w=weight)
    zoo.save("m.onnx", model)
    zoo.write("my_steps.py", PLUGIN)
    zoo.manifest(MANIFEST.replace("STEP", step))
    return weight


@pytest.mark.parametrize(("step", "built"), [("wander", 3), ("die", 2)])
@pytest.mark.slow
def test_artifacts_that_are_written_ahead_equal_those_of_a_parallel_build(zoo, step, built):
    weight = declare(zoo, step)
    assert len(zoo.doit("--continue", check=step != "die").with_status("ran", "emit")) == built
    sums = zoo.sums()
    for line in sums.splitlines():
        listed, name = line.split("  ")
        assert sha256((zoo.root / "dist" / name).read_bytes()) == listed
    written = zoo.model("dist/m/onnxruntime/model.onnx")
    assert written.graph.output[0].name == "z"
    np.testing.assert_array_equal(numpy_helper.to_array(written.graph.initializer[0]), weight)
    zoo.doit("--continue", "-a", "-n", "2", check=step != "die")
    assert zoo.sums() == sums


def test_a_check_alone_ships_nothing_and_leaves_nothing(zoo):
    declare(zoo, "wander")
    zoo.doit("check:m:onnx")
    assert not (zoo.root / "dist/m").exists() and not (zoo.root / "build/.state/scratch").exists()


def test_each_model_is_finished_before_the_next_begins(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest("".join(f'[models.{name}]\nsource = {{ path = "m.onnx" }}\nverify = false\n' for name in "cab"))
    names = [line.split()[1] for line in zoo.doit().stdout.split("\n\n")[0].splitlines()]
    assert [name.split(":")[1] for name in names] == list("cccaaabbb")


def test_a_source_that_changed_since_it_was_hashed_is_hashed_again(zoo):
    file = zoo.save("m.onnx", dense_model(0))
    hashed = {str(file): (stamp(str(file)), sha256(file.read_bytes()))}
    zoo.write("new.onnx", dense_model(1).SerializeToString()).replace(file)
    destination = Destination(zoo.root / "build/m", zoo.root / "scratch", hashed=hashed)
    result = fetch(PathSource(str(file)), destination, zoo.root / "build/m/source.onnx")
    assert result["model_sha256"] == sha256(file.read_bytes())
    assert sorted(path.name for path in (zoo.root / "build/m").iterdir()) == [result["original"], "source.onnx"]
