"""A job's key holds all the code of zoomake that the job runs, and little else."""

import shutil
from pathlib import Path

import grimp
import pytest

from pipeline.backends.registry import BUILT_IN
from pipeline.engine import own_code
from pipeline.engine.code import built_in_names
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


@pytest.fixture(scope="module")
def imports():
    """import-linter's graph of who imports whom."""
    return grimp.build_graph(
        "pipeline", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )


def reached(imports, root):
    """The modules and libraries that importing `root` may lead to."""
    modules = {name for name in imports.modules if f"{name}.".startswith(f"pipeline.{root}.")}
    return modules.union(*map(imports.find_upstream_modules, modules))


def files(names):
    return {file for name in names for file in own_code.files_of(name)}


def unkeyed(modules, names):
    keyed = {
        f"pipeline/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in files(names)
    }
    return {module for module in modules - keyed if module.startswith("pipeline.")}


def test_every_name_stands_for_files_that_exist():
    homes = [name for home in BUILT_IN.values() for name in own_code.backend_code(home)]
    named = files([*own_code.fetch_code("pipeline.sources.url"), *own_code.REPORT_CODE, *homes])
    assert [file for file in named if not (REPOSITORY / "pipeline" / file).is_file()] == []
    everything = (path for path in (REPOSITORY / "pipeline").rglob("*.*") if path.suffix in (".py", ".tsv", ".cjs"))
    assert {path.relative_to(REPOSITORY / "pipeline").as_posix() for path in everything} <= files(own_code.ALL_CODE)


@pytest.mark.parametrize("step", built_in_names())
def test_a_steps_key_has_the_code_and_the_runtime_that_it_imports_and_no_other_step(imports, step):
    modules, names = reached(imports, f"steps.{step}"), [*own_code.STEP_CODE, f"steps.{step}"]
    assert unkeyed(modules, names) == set()
    assert modules & {"onnxruntime", "onnxslim"} <= set(own_code.step_libraries(step))
    others = {file for file in files(names) if file.startswith(("steps/", "checks/", "backends/"))}
    assert {file.split("/")[1].removesuffix(".py") for file in others} == {step}


@pytest.mark.parametrize("home", sorted(set(BUILT_IN.values())))
def test_a_backends_key_has_the_code_that_it_imports(imports, home):
    assert unkeyed(reached(imports, home.removeprefix("pipeline.")), own_code.backend_code(home)) == set()


def test_an_operator_table_is_in_the_key_of_its_backend_alone():
    keyed = files(own_code.backend_code(BUILT_IN["opencv"]))
    assert [file for file in keyed if file.endswith(".tsv")] == ["backends/opencv/opencv.tsv"]


def test_what_checks_and_emits_import_is_in_their_key(imports):
    """Searches only word the advice after a failure."""
    for module in (name for name in imports.modules if name.startswith(("pipeline.work", "pipeline.plugins"))):
        left = unkeyed(imports.find_modules_directly_imported_by(module), own_code.BACKEND_CODE)
        assert {name for name in left if not name.startswith("pipeline.search")} == set(), module


@pytest.mark.slow
def test_an_edit_of_zoomake_reruns_only_the_jobs_that_have_it_in_their_key(zoo, server):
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

    assert rerun_after_comment_in("steps/set_opset.py") == ["step:local:2-set_opset"]
    assert [name for name in rerun_after_comment_in("sources/url.py") if name.startswith("fetch:")] == ["fetch:remote"]
    rerun = rerun_after_comment_in("graph/opsets/rules.py")
    assert "step:local:2-set_opset" in rerun and not any(name.startswith("fetch:") for name in rerun)
    assert rerun_after_comment_in("backends/opencv/opencv.tsv") == []
    assert rerun_after_comment_in("cli/inspect.py") == []


@pytest.mark.slow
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
