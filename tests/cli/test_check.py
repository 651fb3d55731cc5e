"""`zoomake check`."""

import json

import pytest

from tests.cli.commands import reported
from tests.models import parse
from tests.real_models import SAMPLES


@pytest.mark.parametrize(("sample", "backend"), [("mask", "tensorrt"), ("depth", "ax637"), ("speech", "ax650")])
@pytest.mark.slow
def test_the_lines_that_check_prints_cure_the_model(zoo, sample, backend):
    zoo.write("m.onnxtxt", (SAMPLES / f"{sample}.onnxtxt").read_bytes())
    run = zoo.zoomake("check", "m.onnxtxt", "--backend", backend, check=False)
    assert run.returncode == 1
    zoo.manifest('[models.m]\nsource.path = "m.onnxtxt"\n' + run.stdout[run.stdout.index("# For models.toml") :])
    zoo.doit()
    assert reported(zoo, "check", f"dist/m/{backend}/model.onnx", "--backend", backend)["passed"]


def test_check_offers_no_step_that_does_not_help(zoo):
    zoo.save("m.onnx", parse("g (float[4] x) => (float[4] y) { [ln] y = Log(x) }"))
    run = zoo.zoomake("check", "m.onnx", "--backend", "ax637", "--json", check=False)
    told = json.loads(run.stdout)
    assert (run.returncode, told["passed"], told["steps"], told["toml"]) == (1, False, [], "")
    assert told["broken"][0]["nodes"] == ['Log "ln"']
