"""The same doit command, with a real scheduler and two workers that share no folder with the zoo."""

import contextlib
import sys

import numpy as np
import onnx
import pytest

from tests.backends.my_chip import with_my_chip
from tests.cluster.dask_cluster import DaskCluster
from tests.data.folders import save_image
from tests.engine.test_convert import STAMPING, conversions
from tests.engine.test_parts import declare as with_parts
from tests.helpers import pretend_version, sha256, wait_until
from tests.models import dense_model, parse
from tests.server import Server, dead_address
from tests.zoo import DODO, Zoo

pytestmark = pytest.mark.slow

PLUGIN = """
import os
import time
from pathlib import Path

import onnx

import wording
from pipeline import step


@step(weights=False)
def describe(model: onnx.ModelProto, *, note: Path) -> None:
    model.doc_string = wording.PREFIX + note.read_text()


@step
def pause(model: onnx.ModelProto, *, signals: str) -> None:
    Path(signals, "paused").write_text(os.environ.get("WORKER_NAME", "here"))
    while Path(signals, "hold").exists():
        time.sleep(0.01)


@step
def spoil(model: onnx.ModelProto) -> None:
    model.graph.node[1].op_type = "Abs"
"""
SCRIPT = "import shutil, sys; shutil.copy(sys.argv[1], sys.argv[2])"
MODELS = """
[models.local]
source = {{ path = "../outside/external.onnx" }}
steps = [{{ use = "describe", note = "notes/note.txt" }}]
targets.onnx = {{}}
targets.onnxruntime.steps = [{{ use = "rename", names = {{ y = "z" }} }}]

[models.remote]
source = {{ url = "{url}", sha256 = "{sha256}" }}
steps = [{{ use = "command", run = ['{python}', "copy_it.py", "{{input}}", "{{output}}"] }}]

[models.absolute]
source = {{ path = '{outside}/external.onnx' }}
steps = [{{ use = "pause", signals = '{outside}' }}]
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with contextlib.closing(DaskCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.add_workers("first", "second")
        yield cluster


@pytest.fixture
def env(running, tmp_path):
    return {"ZOOMAKE_CLUSTER": running.address, "ZOOMAKE_CACHE": str(tmp_path / "cache")}


@pytest.fixture
def declare(tmp_path):
    """Writes the same zoo into any folder beside `outside`."""
    outside, download = tmp_path / "outside", dense_model(1).SerializeToString()
    outside.mkdir()
    onnx.save(dense_model(), outside / "external.onnx", save_as_external_data=True, location="weights.bin")

    def write(zoo, models=MODELS):
        zoo.write("steps.py", PLUGIN)
        zoo.write("wording.py", 'PREFIX = "a: "')
        zoo.write("copy_it.py", SCRIPT)
        zoo.write("notes/note.txt", "first")
        zoo.save("m.onnx", dense_model())
        places = {"url": url, "sha256": sha256(download), "outside": outside}
        zoo.manifest('[zoo]\nplugins = ["steps.py"]\n' + models.format(python=sys.executable, **places))
        return zoo

    with Server() as server:
        url = server.serve("/m.onnx", download)
        yield write


def test_parts_and_side_files_are_built_on_a_worker(zoo, env, tmp_path):
    local = with_parts(Zoo(tmp_path / "local"))
    local.doit()
    run = with_parts(zoo).doit(env=env)
    assert on_workers(run) == run.tasks.keys() - {"build:t:onnxruntime"} and "warning" not in run.output
    assert zoo.sums() == local.sums() and not (zoo.root / "runs.log").exists()


def on_workers(run):
    return {name for name, row in run.tasks.items() if "on worker" in row["reason"]}


def local_sums(declare, tmp_path):
    twin = declare(Zoo(tmp_path / "twin"))
    twin.doit()
    return twin.sums()


def test_a_cluster_gives_the_sums_of_a_local_build_and_gets_only_what_is_stale(zoo, declare, env, tmp_path):
    run = declare(zoo).doit(env=env)
    assert on_workers(run) == {name for name, row in run.tasks.items() if row["kind"] != "emit"}
    assert run.with_status("ran", "step") == [name for name in run.tasks if name.startswith("step:")]
    assert "warning" not in run.output
    assert zoo.sums() == local_sums(declare, tmp_path)
    assert zoo.doit(env=env).did_nothing
    assert not on_workers(declare(Zoo(tmp_path / "empty")).doit(env=env))

    zoo.write("wording.py", 'PREFIX = "b: "')
    run = zoo.doit("-n", "2", "build:local", env=env)
    assert run.tasks["fetch:local"]["status"] == "fresh" and "step:local:1-describe" in on_workers(run)
    assert zoo.model("dist/local/onnx/model.onnx").doc_string == "b: first"
    forced = zoo.doit("-a", "build:remote", env=env)
    assert "step:remote:1-command" in on_workers(forced) & set(forced.with_status("ran"))


def test_a_worker_that_is_killed_midway_costs_nothing(zoo, declare, running, env, tmp_path):
    hold, paused = tmp_path / "outside/hold", tmp_path / "outside/paused"
    hold.touch()
    process = declare(zoo).start(env=env)
    victim = wait_until(lambda: paused.exists() and paused.read_text(), process)
    running.kill(victim)
    hold.unlink()
    run = zoo.finish(process)
    running.add_workers(victim)
    (survivor,) = {"first", "second"} - {victim}
    assert f'on worker "{survivor}"' in run.tasks["step:absolute:1-pause"]["reason"]
    assert zoo.sums() == local_sums(declare, tmp_path)


def test_a_failure_on_a_worker_is_reported_as_it_would_be_here(zoo, declare, env):
    declare(zoo, MODELS + '[models.wrong]\nsource = {{ path = "m.onnx" }}\nsteps = ["spoil"]\n')
    run = zoo.fails("--continue", env=env)
    assert run.with_status("failed") == ["check:wrong:onnx"] and "spoil" in run.tasks["check:wrong:onnx"]["reason"]
    assert on_workers(run) >= {"check:wrong:onnx"}
    assert (zoo.root / "build/wrong/onnx.failing-input.npz").exists()
    assert len(zoo.json("dist/index.json")["artifacts"]) == 4


def test_a_worker_gets_the_images_and_the_metric(zoo, declare, env, tmp_path):
    for name in ("cat/a.png", "dog/a.png", "dog/b.PNG"):
        save_image(tmp_path / "outside/photos" / name, np.full((2, 2), 9, np.uint8))
    zoo.save("net.onnx", parse("g (float[1, 1, 2, 2] x) => (float[1, 4] y) { y = Flatten(x) }"))
    zoo.write("metrics.py", "def dogs(results, sources, labels): return labels.sum()")
    models = """
    [data.photos]
    images = '{outside}/photos'
    [models.net]
    source = {{ path = "net.onnx" }}
    accuracy = {{ inputs = "data:photos", metric = "metrics.py:dogs", min = 2 }}
    """
    assert "check:net:onnx" in on_workers(declare(zoo, models).doit(env=env))
    assert zoo.json("dist/net/onnx/checks.json")["accuracy"]["artifact"] == 2 and zoo.doit().did_nothing


def test_a_worker_checks_a_plug_ins_backend(zoo, env, tmp_path):
    run = with_my_chip(zoo).doit(env=env)
    assert "check:depth:my_chip" in on_workers(run)
    assert zoo.json("dist/depth/my_chip/checks.json")["backend"]["verdict"] == "ran"
    twin = with_my_chip(Zoo(tmp_path / "twin"))
    twin.doit()
    assert zoo.sums() == twin.sums()


def test_a_workers_converted_files_ship_with_no_conversion_here(zoo, env):
    run = with_my_chip(zoo, STAMPING).doit(env=env)
    assert on_workers(run) == run.tasks.keys() - {"build:depth:my_chip"} and "warning" not in run.output
    assert (zoo.root / "dist/depth/my_chip/stamp").exists() and not conversions(zoo)


def test_a_model_that_reads_another_tasks_file_is_built_here(zoo, declare, env):
    zoo.write(
        "dodo.py", DODO + 'def task_made(): return {"actions": ["cp m.onnx made.onnx"], "targets": ["made.onnx"]}'
    )
    declare(zoo, '[models.late]\nsource = {{ path = "made.onnx" }}\n[models.m]\nsource = {{ path = "m.onnx" }}')
    run = zoo.doit(env=env)
    assert on_workers(run) == {"fetch:m", "check:m:onnx"} and len(zoo.json("dist/index.json")["artifacts"]) == 2


def test_a_worker_with_another_library_version_is_refused_by_name(zoo, declare, running, env, tmp_path):
    running.add_workers("outdated", path=pretend_version(tmp_path / "old", "onnx", "1.0.0"))
    try:
        run = declare(zoo).fails(env=env)
    finally:
        running.kill("outdated")
        running.wait_for_workers()
    assert f'worker "outdated": onnx is 1.0.0 there and {onnx.__version__} here' in run.stderr
    assert "second" not in run.stderr and not list(zoo.root.glob("dist/*/*"))


def test_a_cluster_that_cannot_be_used_is_a_clear_error(zoo, declare, env):
    declare(zoo)
    assert "needs a shared cache" in zoo.fails(env=env | {"ZOOMAKE_CACHE": ""}).stderr
    assert "cannot be reached" in zoo.fails(env=env | {"ZOOMAKE_CLUSTER": "bogus://127.0.0.1:1"}).stderr
    with dead_address() as dead:
        address = dead.replace("http", "tcp")
        assert f"{address} cannot be reached" in zoo.fails(env=env | {"ZOOMAKE_CLUSTER": address}).stderr
