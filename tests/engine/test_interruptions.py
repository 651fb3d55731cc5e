"""Nothing is lost to a kill, a full disk, a second build or a dying worker."""

import os
import random
import resource
import signal
import time

import numpy as np
import pytest

from tests.helpers import sha256, wait_until
from tests.models import dense_model, with_weights
from tests.zoo import DODO, Zoo

PLUGIN = """
import os
import signal
import time
from pathlib import Path

import onnx

from pipeline import step


@step
def pause(model: onnx.ModelProto, *, label: str = "") -> None:
    Path("paused").write_text(str(os.getpid()))
    while os.path.exists("hold"):
        time.sleep(0.01)
    model.doc_string = label


@step
def die(model: onnx.ModelProto) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@step
def meet(model: onnx.ModelProto, *, mine: str, theirs: str) -> None:
    Path(mine).touch()
    while not os.path.exists(theirs):
        time.sleep(0.01)
"""


def declare(zoo, **steps_by_model):
    zoo.save("m.onnx", dense_model())
    zoo.write("steps.py", PLUGIN)
    models = [
        f'[models.{name}]\nsource = {{ path = "m.onnx" }}\nsteps = [{steps}]\n'
        for name, steps in steps_by_model.items()
    ]
    zoo.manifest('[zoo]\nplugins = ["steps.py"]\n' + "".join(models))


def paused_chain(label):
    return f'{{ use = "set_metadata", values = {{ version = "{label}" }} }}, {{ use = "pause", label = "{label}" }}'


def start_and_pause(zoo):
    zoo.write("hold", "")
    zoo.write("paused", "")
    # A shell's background job ignores SIGINT, and so would its children.
    process = zoo.start(start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until((zoo.root / "paused").read_text)
    return process


def is_running(pid):
    return os.popen(f"ps -o stat= -p {pid}").read().strip()[:1] not in ("", "Z")


def assert_only_whole_artifacts(zoo):
    for folder in zoo.root.glob("dist/*/*"):
        files = zoo.json(folder / "artifact.json")["files"]
        assert set(os.listdir(folder)) == {*files, "artifact.json", "checks.json"}
        assert {name: sha256((folder / name).read_bytes()) for name in files} == files


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_the_next_run_goes_on_from_the_last_finished_job(zoo, ending):
    declare(zoo, m=paused_chain("old"))
    zoo.doit()
    declare(zoo, m=paused_chain("new"))
    process = start_and_pause(zoo)
    os.killpg(process.pid, ending)
    assert zoo.finish(process, check=False).returncode != 0
    wait_until(lambda: not is_running((zoo.root / "paused").read_text()))
    assert_only_whole_artifacts(zoo)
    assert zoo.model("dist/m/onnx/model.onnx").doc_string == "old"
    assert ending == signal.SIGKILL or zoo.json("dist/index.json")["artifacts"][0]["stale"]

    (zoo.root / "hold").unlink()
    assert zoo.doit().with_status("ran", "step") == ["step:m:2-pause"]
    assert zoo.model("dist/m/onnx/model.onnx").doc_string == "new"


@pytest.mark.real_processes
@pytest.mark.slow
def test_going_back_after_a_kill_gives_the_first_bytes(zoo):
    declare(zoo, m=paused_chain("a"))
    zoo.doit()
    sums = zoo.sums()
    declare(zoo, m=paused_chain("b"))
    process = start_and_pause(zoo)
    process.kill()
    zoo.finish(process, check=False)
    declare(zoo, m=paused_chain("a"))
    assert zoo.doit().with_status("ran") == []
    assert zoo.sums() == sums and zoo.model("build/m/1-set_metadata.onnx").metadata_props[0].value == "a"


@pytest.mark.slow
def test_kills_at_random_moments_leave_only_whole_artifacts(zoo, tmp_path):
    def declare_many(zoo, label):
        declare(zoo, **{f"m{number}": paused_chain(label) for number in range(12)})

    moments = random.Random(0)
    for label in "abcdef":
        declare_many(zoo, label)
        process = zoo.start("-n", "2")
        for _ in range(moments.randrange(10, 45)):
            process.stdout.readline()
        time.sleep(moments.random() / 200)
        process.kill()
        zoo.finish(process, check=False)
        assert_only_whole_artifacts(zoo)
    zoo.doit()
    undisturbed = Zoo(tmp_path / "undisturbed")
    declare_many(undisturbed, "f")
    undisturbed.doit()
    assert zoo.sums() == undisturbed.sums()
    assert not list(zoo.root.rglob("*.part"))


@pytest.mark.parametrize("room", [0, 300, 5_000, 200_000])
@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_loses_nothing(zoo, room):
    model = dense_model()
    with_weights(model, ballast=np.arange(100_000, dtype=np.float32))
    declare(zoo, m=paused_chain("old"))
    zoo.save("m.onnx", model)
    zoo.doit()
    zoo.edit("models.toml", "old", "new")
    full = zoo.fails(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert "no space left" in full.stderr
    assert_only_whole_artifacts(zoo)
    assert zoo.model("dist/m/onnx/model.onnx").doc_string == "old"
    zoo.doit()
    assert zoo.model("dist/m/onnx/model.onnx").doc_string == "new"


@pytest.mark.real_processes
@pytest.mark.slow
def test_a_second_build_waits_and_says_who_holds_the_lock(zoo):
    declare(zoo, m=paused_chain("a"))
    first = start_and_pause(zoo)
    second = zoo.start()
    assert f"held by process {first.pid}" in second.stderr.readline()
    assert "build:m" in zoo.doit("list").stdout
    (zoo.root / "hold").unlink()
    zoo.finish(first)
    assert zoo.finish(second).did_nothing


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.real_processes
@pytest.mark.slow
def test_two_jobs_really_run_at_once(zoo, method):
    zoo.write("dodo.py", f"import multiprocessing\nmultiprocessing.set_start_method({method!r}, force=True)\n{DODO}")
    declare(zoo, a='{ use = "meet", mine = "A", theirs = "B" }', b='{ use = "meet", mine = "B", theirs = "A" }')
    assert zoo.doit("-n", "2").with_status("ran", "emit") == ["build:a:onnx", "build:b:onnx"]


@pytest.mark.parametrize("options", [[], ["-n", "2"], ["-n", "2", "-P", "process"]])
@pytest.mark.real_processes
@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_and_the_others_go_on(zoo, options):
    declare(zoo, a='"die"', b='"pause"')
    run = zoo.fails("--continue", *options)
    assert "killed by SIGKILL" in run.tasks["step:a:1-die"]["reason"]
    assert run.with_status("blocked") == ["check:a:onnx", "build:a:onnx"]
    assert [artifact["model"] for artifact in zoo.json("dist/index.json")["artifacts"]] == ["b"]
