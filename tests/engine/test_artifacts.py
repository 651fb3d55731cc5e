"""What `dist/` holds, and that it is the same wherever it is built."""

import subprocess
from importlib.metadata import version

import onnx
import pytest

from tests.engine.chain import ARTIFACT, CHECK, EMIT, build_chain
from tests.helpers import sha256
from tests.models import dense_model
from tests.zoo import Zoo

THREE_BACKENDS = """
[zoo]
plugins = ["steps.py"]

[models.m]
source = { path = "m.onnx" }
license = "MIT"
steps = ["call_out", { use = "set_outputs", outputs = ["*"] }]
targets.onnx.external_data = true
targets.onnxruntime.options.optimize = true
targets.tensorrt.steps = [{ use = "set_input_shapes", dims = { batch = 4 } }]
"""
PLUGIN = """
import onnx_graphsurgeon as gs
from pipeline import step

@step
def call_out(graph: gs.Graph) -> None:
    graph.name = "edited"
"""


@pytest.mark.slow
def test_an_artifact_tells_where_it_came_from(zoo):
    build_chain(zoo)
    artifact, checks = zoo.json("dist/m/onnx/artifact.json"), zoo.json("dist/m/onnx/checks.json")
    assert artifact["source"]["path"] == "m.onnx" and artifact["source"]["sha256"] == sha256(
        (zoo.root / "m.onnx").read_bytes()
    )
    assert [step["use"] for step in artifact["steps"]] == ["set_metadata", "describe", "rename"]
    assert artifact["steps"][1]["parameters"] == {"note": "note.txt", "unused": 0}
    assert artifact["libraries"]["onnx"] == version("onnx")
    assert [value["name"] for value in artifact["inputs"] + artifact["outputs"]] == ["x", "out"]
    assert artifact["files"] == {"model.onnx": sha256((zoo.root / ARTIFACT).read_bytes())}
    assert checks["equivalence"]["verdict"] == "identical"
    documents = [artifact, checks, zoo.json("dist/index.json"), zoo.json("build/last-run.json")]
    assert [document["format"] for document in documents] == [1] * 4
    for step_file in (zoo.root / "build/m").glob("*.onnx"):
        onnx.checker.check_model(onnx.load(step_file), full_check=True)


@pytest.mark.slow
def test_the_sums_are_the_same_across_folders_hash_seeds_and_workers(tmp_path):
    zoos = [Zoo(tmp_path / "a"), Zoo(tmp_path / "another földer/b")]
    for seed, zoo in enumerate(zoos, 1):
        zoo.save("m.onnx", dense_model())
        zoo.write("steps.py", PLUGIN)
        zoo.manifest(THREE_BACKENDS)
        zoo.doit("-n", seed, env={"PYTHONHASHSEED": str(seed), "TZ": f"UTC+{seed}"})
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=zoo.root / "dist", check=True)
    assert zoos[0].sums() == zoos[1].sums()
    dist = zoos[0].root / "dist"
    shipped = {str(path.relative_to(dist)) for path in dist.glob("*/*/*") if path.name != "checks.json"}
    assert {line.split("  ")[1] for line in zoos[0].sums().splitlines()} == shipped
    assert "m/onnx/model.onnx.data" in shipped
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in dist.rglob("*.*"))


@pytest.mark.slow
def test_after_a_failure_the_last_good_artifact_stays_and_is_marked_stale(zoo):
    build_chain(zoo)
    sums = zoo.sums()
    zoo.edit("my_steps.py", "    model.doc_string", '    model.graph.node[1].op_type = "Tanh"\n    model.doc_string')
    run = zoo.fails()
    assert run.with_status("failed") == [CHECK] and run.with_status("blocked") == [EMIT]
    assert zoo.sums() == sums and zoo.model(ARTIFACT).graph.node[1].op_type == "Relu"
    assert zoo.json("dist/index.json")["artifacts"][0]["stale"]
    assert zoo.fails().with_status("failed") == [CHECK]

    zoo.edit("my_steps.py", '    model.graph.node[1].op_type = "Tanh"\n', "")
    assert zoo.doit().with_status("ran") == []
    assert not zoo.json("dist/index.json")["artifacts"][0]["stale"] and not zoo.json("dist/index.json")["failures"]


@pytest.mark.slow
def test_the_index_stays_true_when_a_part_is_built(zoo):
    def stale():
        return {entry["model"]: entry["stale"] for entry in zoo.json("dist/index.json")["artifacts"]}

    for name in "abc":
        zoo.save(f"{name}.onnx", dense_model())
    zoo.manifest("".join(f'[models.{name}]\nsource = {{ path = "{name}.onnx" }}\n' for name in "abc"))
    zoo.doit()
    zoo.save("b.onnx", dense_model(seed=1))
    assert zoo.doit("build:a").did_nothing
    assert stale() == {"a": False, "b": True, "c": False}
    zoo.edit("models.toml", "[models.c]", "[models.d]")
    zoo.doit()
    assert stale() == {"a": False, "b": False, "c": True, "d": False}


def test_a_step_that_breaks_the_model_is_blamed_but_not_for_the_sources_own_flaw(zoo):
    flawed = dense_model()
    flawed.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 7
    zoo.save("flawed.onnx", flawed)
    zoo.save("m.onnx", dense_model())
    zoo.write("steps.py", PLUGIN.replace('graph.name = "edited"', 'graph.nodes[1].op = "IsNaN"'))
    zoo.manifest("""
        [zoo]
        plugins = ["steps.py"]
        [models.broken]
        source = { path = "m.onnx" }
        steps = ["call_out"]
        [models.flawed]
        source = { path = "flawed.onnx" }
        steps = [{ use = "rename", names = { y = "z" } }]
    """)
    run = zoo.fails("--continue")
    assert run.with_status("failed") == ["step:broken:1-call_out"]
    assert "fails ONNX's full check" in run.tasks["step:broken:1-call_out"]["reason"]
    assert "flawed.onnx fails ONNX's full check as it came" in run.stdout


@pytest.mark.slow
def test_a_users_file_beside_an_artifact_survives_a_rebuild(zoo):
    build_chain(zoo)
    zoo.write("dist/m/onnx/model.engine", "built on the device")
    zoo.write("note.txt", "second")
    zoo.doit()
    assert (zoo.root / "dist/m/onnx/model.engine").read_text() == "built on the device"
    assert "engine" not in zoo.sums()


@pytest.mark.slow
def test_a_snapshot_made_of_hard_links_stops_no_step(zoo):
    build_chain(zoo)
    subprocess.run(["cp", "-al", "build", "snapshot"], cwd=zoo.root, check=True)
    before = {path: path.read_bytes() for path in (zoo.root / "snapshot/m").iterdir()}
    assert any(path.suffix == ".blob" for path in before)
    zoo.edit("models.toml", '"one"', '"two"')
    assert len(zoo.doit().with_status("ran", "step")) == 3
    onnx.checker.check_model(zoo.model("build/m/3-rename.onnx"), full_check=True)
    assert before == {path: path.read_bytes() for path in before}


def test_a_report_of_one_line_is_recorded_as_a_list(zoo):
    zoo.save("m.onnx", dense_model())
    plugin = PLUGIN.replace("import step", "import Report, step").replace("-> None", "-> Report")
    zoo.write("steps.py", plugin + '    return Report(changed="renamed the graph")\n')
    zoo.manifest('zoo.plugins = ["steps.py"]\nmodels.m = { source.path = "m.onnx", steps = ["call_out"] }')
    zoo.doit()
    assert zoo.json("dist/m/onnx/artifact.json")["steps"][0]["changed"] == ["renamed the graph"]
    assert len(zoo.json("dist/index.json")["artifacts"]) == 1


@pytest.mark.slow
def test_spoilt_documents_stop_neither_a_failing_build_nor_clean(zoo):
    build_chain(zoo)
    sums, source = zoo.sums(), (zoo.root / "m.onnx").read_bytes()
    zoo.write("dist/m/onnx/checks.json", '{"equivalence": null, "backend": {"verdict": 1}}')
    zoo.write("dist/m/onnx/artifact.json", '{"files": null, "bytes": "many"}')
    zoo.write("build/m/notes.blob", "mine")
    zoo.write("m.onnx", "no model")
    assert "Traceback" not in zoo.fails().output
    zoo.doit("clean")
    assert not (zoo.root / "dist/m/onnx/artifact.json").exists() and (zoo.root / "build/m/notes.blob").exists()
    zoo.write("m.onnx", source)
    zoo.doit()
    assert zoo.sums() == sums


def test_a_graphsurgeon_plug_in_depends_on_the_runtime_that_folds_for_it(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.write("steps.py", PLUGIN.replace('graph.name = "edited"', "graph.fold_constants()"))
    zoo.manifest('zoo.plugins = ["steps.py"]\nmodels.m = { source.path = "m.onnx", steps = ["call_out"] }')
    zoo.doit()
    assert zoo.json("dist/m/onnx/artifact.json")["libraries"]["onnxruntime"] == version("onnxruntime")
