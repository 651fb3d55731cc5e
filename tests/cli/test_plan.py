"""`zoomake plan`, with the build that follows it as the oracle."""

import pytest

from tests.cli.commands import refusal, reported, snapshot
from tests.models import dense_model

MANIFEST = """
[zoo]
default = ["a", "own_task"]
plugins = ["mine.py"]
[models.a]
source.path = "a.onnx"
verify = false
steps = [{ use = "label", text = "one" }]
[models.b]
source.path = "b.onnx"
tags = ["late"]
"""
PLUGIN = """
import onnx
from pipeline import step

@step
def label(model: onnx.ModelProto, *, text: str):
    model.doc_string = text
"""
CHAIN = ["fetch:a", "step:a:1-label", "check:a:onnx", "build:a:onnx"]


@pytest.fixture
def zoo(zoo):
    zoo.manifest(MANIFEST)
    zoo.write("mine.py", PLUGIN)
    zoo.write("dodo.py", "from pipeline.tasks import *\ndef task_own_task(): return {'actions': []}\n")
    zoo.save("a.onnx", dense_model())
    return zoo


def plan(zoo, *words):
    before = snapshot(zoo.root)
    rows = reported(zoo, "plan", *words)["tasks"]
    assert snapshot(zoo.root) == before
    return {row["name"]: row for row in rows}


def actions(rows):
    return {name: row["action"] for name, row in rows.items()}


@pytest.mark.slow
def test_it_foresees_each_build_and_writes_nothing(zoo):
    assert actions(plan(zoo)) == dict.fromkeys(CHAIN, "run")
    assert zoo.doit().with_status("ran") == CHAIN
    assert zoo.zoomake("plan").stdout == "nothing to do\n"

    zoo.edit("models.toml", '"one"', '"two"')
    rows = plan(zoo)
    assert actions(rows) == dict(zip(CHAIN[1:], ["run", "maybe", "maybe"], strict=True))
    assert rows[CHAIN[1]]["reason"] == zoo.doit().tasks[CHAIN[1]]["reason"] == 'parameter "text" changed'

    zoo.edit("models.toml", '"two"', '"one"')
    assert actions(plan(zoo)) == dict.fromkeys(CHAIN[1:], "restore")
    assert zoo.doit().with_status("restored") == CHAIN[1:]

    zoo.doit("forget", "build:a")
    assert actions(plan(zoo)) == dict.fromkeys(CHAIN, "run")
    assert zoo.doit().with_status("ran") == CHAIN


@pytest.mark.slow
def test_it_takes_models_tags_and_tasks(zoo):
    late = plan(zoo, "tag:late")
    assert list(late) == ["fetch:b", "check:b:onnx", "build:b:onnx"]
    assert (late["fetch:b"]["action"], late["fetch:b"]["reason"]) == ("fail", "b.onnx is missing")
    assert list(plan(zoo, "fetch", "b")) == ["fetch:a", *late]
    assert 'did you mean "tag:late"' in refusal(zoo, "plan", "tag:lat")


@pytest.mark.slow
def test_it_follows_a_model_that_reads_another_ones_artifact(zoo):
    zoo.edit("models.toml", '"b.onnx"', '"dist/a/onnx/model.onnx"')
    assert set(actions(plan(zoo, "b")).values()) == {"run"}
    assert list(plan(zoo, "b")) == zoo.doit("build:b").with_status("ran")
    assert not plan(zoo, "b")
    zoo.save("a.onnx", dense_model(1))
    rows = plan(zoo, "b")
    assert (rows["fetch:b"]["action"], rows["fetch:b"]["reason"]) == ("maybe", "it follows build:a:onnx")
    assert list(rows) == zoo.doit("build:b").with_status("ran")


def test_models_that_read_each_other_are_refused(zoo):
    zoo.edit("models.toml", '"b.onnx"', '"dist/a/onnx/model.onnx"')
    zoo.edit("models.toml", '"a.onnx"', '"dist/b/onnx/model.onnx"')
    assert "these jobs wait for each other" in refusal(zoo, "plan")
