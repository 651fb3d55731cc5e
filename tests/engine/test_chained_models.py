"""Models whose source is another model's artifact."""

import pytest

from tests.models import dense_model

CHAINED = """
models.last = { source.path = "dist/middle/onnx/model.onnx", verify = false }
models.middle = { source.path = "./dist/first/onnx/model.onnx", verify = false }
models.first = { source.path = "m.onnx", verify = false, steps = [{ use = "set_opset", version = 18 }] }
"""


@pytest.fixture
def zoo(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(CHAINED)
    return zoo


def stale(zoo):
    return {
        entry["model"]: entry["stale_reason"] for entry in zoo.json("dist/index.json")["artifacts"] if entry["stale"]
    }


def test_a_failure_makes_all_that_follows_it_stale_until_it_is_mended(zoo):
    zoo.doit()
    zoo.edit("models.toml", "18", "99")
    run = zoo.fails("--continue")
    assert run.tasks["build:last:onnx"]["reason"] == "needs step:first:1-set_opset, which failed"
    assert stale(zoo) == {
        "first": "step:first:1-set_opset failed",
        **dict.fromkeys(["middle", "last"], "it is made from dist/first/onnx, which is out of date"),
    }
    zoo.edit("models.toml", "99", "18")
    zoo.doit()
    assert not stale(zoo) and zoo.doit().did_nothing


def test_building_a_part_leaves_what_follows_it_stale(zoo):
    zoo.doit()
    zoo.save("m.onnx", dense_model(1))
    zoo.doit("build:first")
    assert set(stale(zoo)) == {"middle", "last"}


def test_what_is_made_from_a_dropped_artifact_is_stale_and_each_run_says_so(zoo):
    zoo.doit()
    zoo.edit("models.toml", "models.first", "models.renamed")
    for _ in range(2):
        assert "stale: it is made from dist/first/onnx, which is no longer in the manifest" in zoo.doit().stdout
        assert set(stale(zoo)) == {"first", "middle", "last"}


def test_a_circle_is_refused_before_any_work(zoo):
    zoo.edit("models.toml", '"m.onnx"', '"dist/last/onnx/model.onnx"')
    run = zoo.fails()
    assert "these jobs wait for each other" in run.stderr and "models.toml, model" in run.stderr
    assert not run.tasks
