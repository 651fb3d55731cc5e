"""What goes wrong around a build gets a message and the documented exit status. `Zoo` refuses any traceback."""

import ctypes
import os
import resource
import signal
import subprocess

import pytest

from pipeline import runtimes
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused
from tests.models import dense_model, parse

DATABASE = ".doit.db.sqlite3"
MANIFEST = '[models.m]\nsource = { path = "m.onnx" }\nverify = false\n'


@pytest.fixture
def small(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(MANIFEST)
    return zoo


def limited(kind, most):
    return lambda: resource.setrlimit(kind, (most, most))


def obey_permissions():
    """root ignores them, unless it gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0  # PR_CAPBSET_DROP


@pytest.mark.parametrize("room", [0, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_full_disk_on_the_first_build(small, room):
    run = small.fails(preexec_fn=limited(resource.RLIMIT_FSIZE, room))
    assert run.returncode in (1, 3) and "no space left" in run.stderr
    assert small.doit().with_status("ran", "emit")


@pytest.mark.parametrize("intact_bytes", [0, 4096])
@pytest.mark.slow
def test_a_damaged_database(small, intact_bytes):
    small.doit()
    whole = (small.root / DATABASE).read_bytes()
    small.write(DATABASE, whole[:intact_bytes].ljust(len(whole), b"x"))
    small.save("m.onnx", dense_model(seed=1))
    run = small.fails()
    assert run.returncode == 3 and f"{DATABASE} is damaged" in run.stderr and "delete it" in run.stderr
    (small.root / DATABASE).unlink()
    assert small.doit().with_status("ran", "emit")


@pytest.mark.parametrize("built", [False, True])
def test_a_read_only_zoo_can_be_listed_and_not_built(small, built):
    if built:
        small.doit()
    subprocess.run(["chmod", "-R", "a-w", small.root], check=True)
    try:
        run = small.fails(preexec_fn=obey_permissions)
        assert run.returncode == 3 and "Permission denied" in run.stderr and "build" in run.stderr
        assert "build:m" in small.doit("list", preexec_fn=obey_permissions).stdout
    finally:
        subprocess.run(["chmod", "-R", "u+w", small.root], check=True)


@pytest.mark.parametrize(("command", "source", "status"), [("list", "m", 0), ("run", "m", 0), ("run", "absent", 1)])
def test_a_reader_that_leaves_changes_neither_the_build_nor_its_status(small, command, source, status):
    small.edit("models.toml", "m.onnx", f"{source}.onnx")
    reader, writer = os.pipe()
    os.close(reader)
    process = small.start(command, stdout=writer)
    os.close(writer)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == status and "Broken" not in errors and "Traceback" not in errors
    assert (small.root / "dist/m/onnx/model.onnx").exists() == ((command, status) == ("run", 0))


@pytest.mark.parametrize(("name", "limit"), [("m.onnx", "2 GB at most"), ("m.onnxtxt", "64 MiB")])
def test_an_oversized_model_is_refused_unread(small, name, limit):
    small.edit("models.toml", "m.onnx", name)
    with open(small.root / name, "wb") as file:
        file.write(b"\x08\x0a")
        file.truncate(1 << 40)  # sparse, and far more than could be hashed before the test is stopped
    run = small.fails()
    assert run.returncode == 1 and limit in run.tasks["fetch:m"]["reason"]


@pytest.mark.slow
def test_a_check_that_runs_out_of_memory_blames_no_step_and_gives_no_verdict(zoo):
    greedy = """g (float[1] x) => (float y) <int64[2] s = {65536, 65536}> {
        big = Expand(x, s)  y = ReduceSum<keepdims = 0>(big) }"""
    zoo.save("m.onnx", parse(greedy))
    zoo.manifest('[models.m]\nsource = { path = "m.onnx" }\nsteps = ["to_fp16"]')
    run = zoo.fails(preexec_fn=limited(resource.RLIMIT_AS, 8 << 30))
    assert run.returncode == 1 and run.with_status("failed") == ["check:m:onnx"]
    assert run.tasks["check:m:onnx"]["reason"].startswith("this job ran out of memory")


@pytest.mark.parametrize(("function", "argument"), [(signal.raise_signal, signal.SIGKILL), (bytearray, 1 << 60)])
def test_a_runtime_without_memory_has_not_refused_the_model(function, argument):
    with pytest.raises(BuildError, match="ran out of memory") as caught:
        runtimes.call(function, argument)
    assert not isinstance(caught.value, Refused)


def test_a_worker_that_dies_while_the_tasks_are_loaded(small):
    small.edit("models.toml", "verify", 'steps = ["fold_constants"]\nverify')
    small.write("broken/onnx.py", "import os\nos._exit(1)\n")  # as OpenBLAS does when it finds no memory
    run = small.fails(env={"PYTHONPATH": str(small.root / "broken")})
    assert run.returncode == 3 and "worker process died" in run.stderr
