"""A job's key holds all the code of zoomake that the job runs, and little else."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

from pipeline.engine import own_code
from pipeline.engine.code import built_in_names
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from tests.helpers import REPOSITORY, sha256
from tests.models import dense_model, parse

PLUGIN = """
import onnx
import onnx_graphsurgeon as gs
from pipeline import step

@step
def fold(graph: gs.Graph) -> None:
    graph.fold_constants()

@step(weights=False, cleanup=False)
def keep_first(model: onnx.ModelProto) -> None:
    model.CopyFrom(onnx.load("chosen.onnx"))
"""
RECORDER = """
import sys

before = {"pipeline.util.process", "pipeline.util.memory", "pipeline.util.streams"}  # these only carry the call

def run_recording(function, arguments):
    return function(*arguments), sorted(name for name in sys.modules.keys() - before if name.startswith("pipeline."))
"""
RECORDING_DODO = """
import json
from pipeline.engine.build import Build
from pipeline.engine import code
from pipeline.engine.workers import Workers
from pipeline.tasks import *
from pipeline.util.process import Child
from recorder import run_recording

loaded, keyed, rows = set(), set(), {}
digest, perform = code._digest, Build.perform

def call_in_new_process(self, function, *arguments, runtime_soon=False):
    child = Child()
    result, modules = child.call(run_recording, function, arguments)
    child.close()
    loaded.update(modules)
    return result

def recording_digest(closure, without=None):
    keyed.update(closure.modules)
    return digest(closure, without)

def recording_perform(self, job):
    loaded.clear(), keyed.clear(), self.zoo.code._answers.clear()
    job.declared_inputs(self.zoo)
    outcome = perform(self, job)
    rows[job.name] = {"loaded": sorted(loaded), "keyed": sorted(keyed)}
    json.dump(rows, open("modules.json", "w"))
    return outcome

Workers.call, code._digest, Build.perform = call_in_new_process, recording_digest, recording_perform
"""


@pytest.fixture
def closure(tmp_path):
    journal = Journal(tmp_path / "journal", writable=False)
    return own_code.OwnCode(journal, FileHashes(journal)).closure


def test_the_quick_scan_finds_the_imports_that_the_parser_finds():
    for file in Path(own_code.PACKAGE).rglob("*.py"):
        text = file.read_text()
        tree = ast.parse(text)
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        parsed = {
            f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            and "# keyed apart" not in text.split("\n")[node.lineno - 1]
            for alias in node.names
        }
        expected = {name for name in parsed if name.partition(".")[0] not in sys.stdlib_module_names}
        assert expected <= set(own_code._imported(text)), file


@pytest.mark.parametrize("name", built_in_names())
def test_a_step_is_keyed_by_no_other_step_and_by_no_check_or_backend(closure, name):
    modules = closure(["pipeline.work.step", f"pipeline.steps.{name}"]).modules
    others = ("pipeline.steps.", "pipeline.checks", "pipeline.cli", "pipeline.report", "pipeline.sources.download")
    assert {module.split(".")[2] for module in modules if module.startswith(others)} == {name}


def test_an_operator_table_is_in_the_key_of_its_backend(closure):
    assert any(file.endswith(".tsv") for file in closure(["pipeline.backends.opencv"]).files)


def test_each_module_that_a_job_loads_is_in_its_key(zoo, server):
    data = zoo.save("m.onnx", dense_model()).read_bytes()
    zoo.write("my_steps.py", PLUGIN)
    zoo.write("recorder.py", RECORDER)
    zoo.write("dodo.py", RECORDING_DODO)
    zoo.manifest(f"""
        zoo.plugins = ["my_steps.py"]
        [models.local]
        source = {{ path = "m.onnx" }}
        targets.onnxruntime.steps = ["fold", "fold_constants", "to_fp16", {{ use = "fold_log_exp", optional = true }}]

        [models.remote]
        source = {{ url = "{server.serve("/m.onnx", data)}", sha256 = "{sha256(data)}" }}
        targets.opencv = {{}}
    """)
    zoo.doit()
    jobs = zoo.json("modules.json")
    assert len(jobs) == 10
    for name, modules in jobs.items():
        assert modules["loaded"]
        assert set(modules["loaded"]) - set(modules["keyed"]) == set(), name


def test_an_edit_of_zoomake_reruns_only_the_jobs_that_import_it(zoo, server):
    copy = Path(shutil.copytree(REPOSITORY / "pipeline", zoo.root / "pipeline"))  # the zoo's folder is searched first
    data = zoo.save("m.onnx", dense_model()).read_bytes()
    zoo.manifest(f"""
        [models.local]
        source = {{ path = "m.onnx" }}
        steps = [{{ use = "rename", names = {{ y = "z" }} }}, {{ use = "set_opset", version = 19 }}]
        verify = false

        [models.remote]
        source = {{ url = "{server.serve("/m.onnx", data)}", sha256 = "{sha256(data)}" }}
        verify = false
    """)
    zoo.doit()

    def rerun_after_comment_in(file):
        with (copy / file).open("a") as source:
            source.write("# a comment\n")
        return zoo.doit().with_status("ran")

    assert rerun_after_comment_in("graph/opsets/rules.py") == ["step:local:2-set_opset"]
    assert rerun_after_comment_in("sources/download.py") == ["fetch:remote"]
    assert rerun_after_comment_in("cli/inspect.py") == []


def test_a_verdict_does_not_depend_on_what_was_built_before(zoo):
    zoo.save("m.onnx", parse("g (float[2] x) => (float[2] a, float[2] b) { a = Relu(x)\n b = Neg(x) }"))
    zoo.write("my_steps.py", PLUGIN)
    zoo.manifest("""
        zoo.plugins = ["my_steps.py"]
        [models.m]
        source = { path = "m.onnx" }
        steps = [{ use = "set_outputs", outputs = ["a"] }]
    """)
    zoo.doit()
    chosen = zoo.write("chosen.onnx", (zoo.root / "build/m/1-set_outputs.onnx").read_bytes()).read_bytes()
    zoo.edit("models.toml", '{ use = "set_outputs", outputs = ["a"] }', '"keep_first"')
    run = zoo.fails()
    assert (zoo.root / "build/m/1-keep_first.onnx").read_bytes() == chosen
    assert 'dropped the output "b"' in run.tasks["check:m:onnx"]["reason"]
