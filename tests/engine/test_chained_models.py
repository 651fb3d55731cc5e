"""Models whose source is another model's artifact."""

import shutil

import pytest

from tests.cli.commands import refusal
from tests.models import dense_model

CHAINED = """
models.last = { source.path = "dist/middle/onnx/model.onnx", verify = false }
models.middle = { source.path = "./dist/first/onnx/model.onnx", verify = false }
models.first = { source.path = "m.onnx", verify = false, steps = [{ use = "set_opset", version = 18 }] }
"""
MODELS = ["first", "middle", "last"]


@pytest.fixture
def zoo(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(CHAINED)
    return zoo


def stale(zoo):
    return {
        entry["model"]: entry["stale_reason"] for entry in zoo.json("dist/index.json")["artifacts"] if entry["stale"]
    }


@pytest.mark.slow
def test_a_failure_makes_all_that_follows_it_stale_until_it_is_mended(zoo):
    zoo.doit()
    zoo.edit("models.toml", "18", "99")
    run = zoo.fails("--continue")
    assert run.tasks["build:last:onnx"]["reason"] == "needs step:first:1-set_opset, which failed"
    assert stale(zoo) == dict.fromkeys(MODELS, "step:first:1-set_opset failed")
    zoo.edit("models.toml", "99", "18")
    zoo.doit()
    assert not stale(zoo) and zoo.doit().did_nothing


@pytest.mark.slow
def test_building_a_part_leaves_what_follows_it_stale(zoo):
    zoo.doit()
    zoo.save("m.onnx", dense_model(1))
    zoo.doit("build:first")
    assert stale(zoo) == {
        "middle": "needs fetch:middle: file dist/first/onnx/model.onnx changed",
        "last": "it is made from dist/middle/onnx, which is out of date",
    }


@pytest.mark.slow
def test_what_is_made_from_a_dropped_artifact_is_stale_and_each_run_says_so(zoo):
    zoo.doit()
    zoo.edit("models.toml", "models.first", "models.renamed")
    for _ in range(2):
        assert "stale: it is made from dist/first/onnx, which is no longer in the manifest" in zoo.doit().stdout
        assert set(stale(zoo)) == set(MODELS)


def test_a_circle_is_refused_before_any_work(zoo):
    zoo.edit("models.toml", '"m.onnx"', '"dist/last/onnx/model.onnx"')
    run = zoo.fails()
    assert "these jobs wait for each other" in run.stderr and "models.toml, model" in run.stderr
    assert not run.tasks


@pytest.mark.slow
def test_a_failure_on_an_empty_runner_keeps_all_that_follows_it_published(zoo):
    zoo.doit()
    zoo.zoomake("publish", "release")
    for folder in ("build", "dist"):
        shutil.rmtree(zoo.root / folder)
    zoo.edit("models.toml", "18", "99")
    zoo.fails("--continue")
    zoo.zoomake("publish", "release")
    published = zoo.json("release/index.json")["artifacts"]
    assert {entry["model"]: entry["stale"] for entry in published} == dict.fromkeys(MODELS, True)


@pytest.mark.slow
def test_a_dropped_model_is_noticed_where_its_whole_folder_is_read(zoo):
    copy = '{ command = ["cp", "m.onnx", "{output}"], deps = ["dist/first"] }'
    zoo.edit("models.toml", 'source.path = "./dist/first/onnx/model.onnx"', f"source = {copy}")
    zoo.doit()
    zoo.edit("models.toml", "models.first", "models.renamed")
    zoo.doit()
    assert set(stale(zoo)) == set(MODELS)


@pytest.mark.slow
def test_clean_and_forget_spare_the_models_that_are_read(zoo):
    zoo.doit()
    for command in ("clean", "forget"):
        for task in ("build:last", "build:last:onnx"):
            zoo.doit(command, task)
            run = zoo.doit()
            assert {row["model"] for row in run.tasks.values() if row["status"] != "fresh"} == {"last"}
    zoo.doit("clean", "--clean-dep", "build:last")
    assert not zoo.json("dist/index.json")["artifacts"]


def test_gc_removes_nothing_while_there_is_a_circle(zoo):
    zoo.doit()
    zoo.manifest('models.first.source.path = "dist/first/onnx/model.onnx"')
    assert "wait for each other" in refusal(zoo, "gc")
    assert (zoo.root / "dist/last/onnx/model.onnx").exists()
