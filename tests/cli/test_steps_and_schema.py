"""`zoomake steps` and `zoomake schema`, which tell of the definitions that a build uses."""

import json

import jsonschema
import pytest
import tomli

from pipeline.engine.code import built_in_names
from tests.cli.commands import refusal, reported
from tests.helpers import REPOSITORY
from tests.real_models import SAMPLES
from tests.zoo import Zoo

PLUGIN = '''
from pathlib import Path
import onnx_graphsurgeon as gs
from pipeline import step

@step(changes="results")
def soften(graph: gs.Graph, *, table: Path, alpha: float = 0.1, format: str = "a"):
    """Turn every Relu into a LeakyRelu."""
'''
MODEL = '[models.m]\nsource = { path = "m.onnx" }\n'
GOOD = [
    'steps = ["to_fp32", { use = "to_fp16", optional = true }, { use = "soften", table = "t", alpha = 1 }]',
    'steps = [{ use = "command", run = ["x", "{input}", "{output}"] }]',
    "verify = false\ntargets.tensorrt.options.version = 10",
    'targets.tensorrt = { backend = "openvino", options = { fp16 = true } }',
    '[models.n]\nsource = { hf = "a/b", file = "m.onnx", sha256 = "" }',
]
BAD = [
    "[zoo]\nformat = 2",
    'licence = "MIT"',
    "[models.n]",
    '[models.n]\nsource = { path = "a", url = "http://h/a" }',
    '[models.n]\nsource = { url = "http://h/a", sha256 = "abc" }',
    '[models.n]\nsource = { url = "ftp://h/a" }',
    'steps = ["to_fp33"]',
    'steps = ["set_outputs"]',
    "steps = [3]",
    "steps = [{ prune = true }]",
    'steps = [{ use = "set_outputs", outputs = "y" }]',
    'steps = [{ use = "to_fp32", keep = true }]',
    'targets.onnx.steps = [{ use = "append_nms", kind = "other" }]',
    'targets.onnx.steps = [{ use = "soften", table = "t", alpha = "much" }]',
    "targets.mine = {}",
    'targets.mine.backend = "coreml"',
    "targets.openvino.options.optimize = true",
    'targets.mine = { backend = "tensorrt", options = { version = 9 } }',
    "verify.rtol = -1",
]


@pytest.fixture(scope="module")
def plugged(tmp_path_factory):
    zoo = Zoo(tmp_path_factory.mktemp("zoo"))
    zoo.write("mine.py", PLUGIN)
    zoo.manifest('[zoo]\nplugins = ["mine.py"]\n')
    return zoo


@pytest.fixture(scope="module")
def validator(plugged):
    schema = json.loads(plugged.zoomake("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_page_of_steps_is_current(zoo):
    page = (REPOSITORY / "docs/steps.md").read_text(encoding="utf-8")
    assert page == zoo.zoomake("steps", "--markdown").stdout, "run: zoomake steps --markdown > docs/steps.md"


@pytest.mark.slow
def test_steps_lists_built_in_and_plug_in_steps(plugged):
    steps = {step["name"]: step for step in reported(plugged, "steps")["steps"]}
    assert steps.keys() == {*built_in_names(), "command", "soften"}
    assert (steps["soften"]["plugin"], steps["soften"]["parameters"]["required"]) == ("mine.py", ["table"])
    page = " ".join(plugged.zoomake("steps", "soften").stdout.split())
    assert "changes: results Turn every Relu into a LeakyRelu. parameters table path required alpha number 0.1" in page
    assert 'did you mean "soften"' in refusal(plugged, "steps", "softn")
    assert not (plugged.root / "build").exists()


@pytest.mark.parametrize("folder", [REPOSITORY, SAMPLES], ids=["repository", "samples"])
def test_the_schema_accepts_real_manifests(validator, folder):
    validator.validate(tomli.loads((folder / "models.toml").read_text()))


@pytest.mark.parametrize("text", GOOD + BAD)
def test_the_schema_tells_good_from_bad(validator, text):
    assert validator.is_valid(tomli.loads(MODEL + text)) == (text in GOOD)
