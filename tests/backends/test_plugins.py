"""A backend in the user's own file, through real builds."""

import json
import lzma
import os
import shutil

import jsonschema
import pytest
import tomli

from pipeline import BuildError, backend
from tests.backends.my_chip import EXAMPLE, MANIFEST, with_my_chip
from tests.models import dense_model, parse
from tests.zoo import Zoo

WRITE = '(folder / "model.chip").write_bytes('
RETURN = "return dict(zip("


def failure(zoo, old, new, **options):
    assert old in EXAMPLE
    return with_my_chip(zoo, EXAMPLE.replace(old, new)).fails(**options).output


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    zoo = with_my_chip(Zoo(tmp_path_factory.mktemp("zoo")))
    zoo.doit()
    return zoo


@pytest.fixture
def copy(built, tmp_path):
    return Zoo(shutil.copytree(built.root, tmp_path / "copy"))


def test_the_manuals_example_is_written_run_and_compared(built):
    folder = built.root / "dist/depth/my_chip"
    assert sorted(os.listdir(folder)) == ["artifact.json", "checks.json", "model.chip"]
    assert lzma.decompress((folder / "model.chip").read_bytes()) == (built.root / "depth.onnx").read_bytes()
    record = built.json("dist/depth/my_chip/checks.json")["backend"]
    assert (record["name"], record["verdict"], record["outputs"][0]["name"]) == ("my_chip", "ran", "output0")
    assert built.json("dist/depth/my_chip/artifact.json")["options"] == {"level": 9}


def test_a_run_with_nothing_to_do_imports_neither_it_nor_a_library(built):
    run = built.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.did_nothing
    assert not run.imported & {"my_chip", "onnx", "numpy", "onnxruntime"}


@pytest.mark.slow
def test_an_edit_of_its_code_redoes_its_own_jobs(copy):
    copy.edit("my_chip.py", "preset=level", "preset=0")
    assert copy.doit().with_status("ran") == ["convert:depth:my_chip", "check:depth:my_chip", "build:depth:my_chip"]


@pytest.mark.slow
def test_its_options_are_in_the_schema_and_are_checked(copy):
    validator = jsonschema.Draft202012Validator(json.loads(copy.zoomake("schema").stdout))
    assert validator.is_valid(tomli.loads(MANIFEST))
    assert not validator.is_valid(tomli.loads(MANIFEST.replace("9", '"high"')))
    copy.edit("models.toml", "level", "levle")
    assert 'did you mean "level"?' in copy.fails().output


@pytest.mark.slow
def test_add_cures_a_model_for_it(copy):
    graph = "g (float[n, 4] x) => (float[n, 4] y) <float[1] c = {2}> { s = Sqrt(c)  y = Mul(x, s) }"
    copy.save("other.onnx", parse(graph, opset=18))
    assert "has no operator Sqrt" in copy.zoomake("check", "other.onnx", "-b", "my_chip", check=False).stdout
    copy.zoomake("add", "other.onnx", "--backend", "my_chip")
    copy.doit()
    steps = copy.json("dist/other/my_chip/artifact.json")["steps"]
    assert [step["use"] for step in steps] == ["set_opset", "set_input_shapes", "fold_constants"]
    assert copy.json("dist/other/my_chip/checks.json")["backend"]["verdict"] == "ran"


@pytest.mark.slow
def test_a_wrong_result_is_stopped(zoo):
    output = failure(zoo, "chip.run(None, inputs)", "[y * 1.05 for y in chip.run(None, inputs)]")
    assert "computes other results" in output
    assert not (zoo.root / "dist/depth/my_chip").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (WRITE, '(folder / "other").write_bytes(', 'did not write "model.chip"'),
        (WRITE, f'(folder / "checks.json").touch(); {WRITE}', 'cannot write a file "checks.json"'),
        (WRITE, f'(folder / "link").symlink_to(model); {WRITE}', 'wrote "link" as a link'),
        (WRITE, f"1 / 0; {WRITE}", "at my_chip.py, line 20"),
        (WRITE, f"import os; os.abort(); {WRITE}", 'backend "my_chip" was killed by SIGABRT'),
        (WRITE, f'import pipeline; raise pipeline.Declined("too deep"); {WRITE}', "declined the model: too deep"),
        (RETURN, f"import os; os.abort(); {RETURN}", "was killed by SIGABRT"),
        (RETURN, "return list(zip(", "gave a list"),
        ("chip.output_names", '["other"]', 'gives no output "output0"'),
        ("model: Path, folder: Path", "model: Path", "does not take two arguments"),
        ("def my_chip", "def onnx", 'the backend "onnx" is defined by both zoomake and my_chip.py'),
    ],
)
def test_a_mistake_in_it_gets_a_clear_error(zoo, old, new, message):
    assert message in failure(zoo, old, new)


@pytest.mark.slow
def test_one_that_hangs_is_stopped(zoo):
    output = failure(zoo, RETURN, f"import time; time.sleep(600); {RETURN}", env={"ZOOMAKE_TIMEOUT": "8"})
    assert "did not finish in 8 s" in output


@pytest.mark.slow
def test_what_it_does_to_its_input_and_its_folder_stays_out_of_the_zoo(zoo):
    spoiling = EXAMPLE.replace(RETURN, f'(folder / "log").touch(); {RETURN}') + '    model.write_text("gone")\n'
    with_my_chip(zoo, spoiling).doit()
    assert sorted(os.listdir(zoo.root / "dist/depth/my_chip")) == ["artifact.json", "checks.json", "model.chip"]
    assert zoo.doit().did_nothing


@pytest.mark.slow
def test_the_shared_cache_spares_another_checkout_its_check(built, tmp_path):
    cache = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    with_my_chip(Zoo(tmp_path / "first")).doit(env=cache)
    second = with_my_chip(Zoo(tmp_path / "second"))
    assert second.doit(env=cache).with_status("ran", "check") == []
    assert second.sums() == built.sums()


@pytest.mark.slow
def test_each_part_of_a_model_is_written_and_run_under_its_own_name(zoo):
    with_my_chip(zoo, EXAMPLE.replace('"Add"', '"Add", "MatMul"').replace("static_shapes=True, ", ""))
    zoo.save("dense.onnx", dense_model())
    parts = 'parts.depth.source.path = "depth.onnx"\nparts.dense.source.path = "dense.onnx"'
    zoo.edit("models.toml", 'source = { path = "depth.onnx" }', parts)
    zoo.doit()
    assert list(zoo.json("dist/depth/my_chip/artifact.json")["files"]) == ["dense.chip", "depth.chip"]
    assert zoo.json("dist/depth/my_chip/checks.json")["backend"]["verdict"] == "ran"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "must list the files"),
        ({"files": "model.chip"}, "give a list of strings"),
        ({"files": ["../model.chip"]}, "cannot write a file"),
        ({"files": ["a"], "operators": "Conv"}, "give a list of strings"),
        ({"files": ["a"], "opsets": (17, 11)}, "the lowest and the highest"),
        ({"files": ["a"], "run": "simulate"}, "give a function"),
        ({"files": ["a"], "name": "My Chip"}, "cannot be called"),
    ],
)
def test_a_wrong_declaration_is_refused(keywords, message):
    with pytest.raises(BuildError, match=message):
        backend(**keywords)(lambda model, folder: None)
