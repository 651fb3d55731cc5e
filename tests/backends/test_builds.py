"""What doit leaves in dist/ for each backend, also when a runtime is missing, crashes or hangs."""

import os

import numpy as np
import pytest

from tests.models import dense_model
from tests.zoo import Zoo

TARGETS = {
    "onnx": ("{}", "rules-only", ["model.onnx"]),
    "onnxruntime": ("{ options.optimize = true }", "ran", ["model.onnx", "model.optimized.onnx"]),
    "opencv": ("{}", "ran", ["model.onnx"]),
    "openvino": ("{}", "ran", ["model.bin", "model.xml"]),
    "tensorrt": ("{}", "built", ["model.onnx", "trtexec.sh"]),
    "triton": ("{}", "ran", ["1", "config.pbtxt"]),
    "ax637": ("{}", "rules-only", ["model.onnx", "pulsar2.json", "pulsar2.sh"]),
    "ax620e": ("{}", "rules-only", ["model.onnx", "pulsar2.json", "pulsar2.sh"]),
    "ax650": (
        '{ options.calibration = "real.npz" }',
        "rules-only",
        ["calibration.tar", "model.onnx", "pulsar2.json", "pulsar2.sh"],
    ),
}


def stocked(zoo, *targets):
    zoo.save("dense.onnx", dense_model())
    np.savez(zoo.root / "real.npz", x=np.arange(96, dtype=np.float32).reshape(3, 32))
    lines = "".join(f"targets.{name} = {TARGETS[name][0]}\n" for name in targets)
    fixed = '{ use = "set_input_shapes", dims = { batch = 1 } }'
    zoo.manifest(f'[models.dense]\nsource.path = "dense.onnx"\nsteps = [{fixed}]\n{lines}')
    return zoo


def shadowing(zoo, **modules):
    """The environment in which these texts stand in for the runtimes' modules."""
    for name, text in modules.items():
        zoo.write(f"shadows/{name}.py", text)
    return {"PYTHONPATH": str(zoo.root / "shadows")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    zoo = stocked(Zoo(tmp_path_factory.mktemp("zoo")), *TARGETS)
    zoo.doit()
    return zoo


@pytest.mark.parametrize("backend", TARGETS)
def test_each_backend_has_its_files_and_its_verdict(built, backend):
    _, verdict, files = TARGETS[backend]
    assert sorted(os.listdir(built.root / "dist/dense" / backend)) == sorted([*files, "artifact.json", "checks.json"])
    checks = built.json(f"dist/dense/{backend}/checks.json")
    assert (checks["equivalence"]["verdict"], checks["backend"]["verdict"]) == ("identical", verdict)


@pytest.mark.slow
def test_another_folder_gets_the_same_bytes(built, tmp_path):
    other = stocked(Zoo(tmp_path / 'it\'s: a "zoo" é'), *TARGETS)
    other.doit("-n", "2", env={"PYTHONHASHSEED": "7", "TZ": "Asia/Tokyo"})
    assert other.sums() == built.sums()


def test_checks_are_cached(built):
    assert built.doit().did_nothing


@pytest.mark.slow
def test_a_missing_extra_needs_allow_and_gives_a_hint(zoo):
    absent = "raise ModuleNotFoundError(__name__)"
    environment = shadowing(stocked(zoo, "opencv", "tensorrt"), cv2=absent, tensorrt_rtx_bindings=absent)
    assert 'set allow = ["not-installed"]' in zoo.fails(env=environment).output
    zoo.write(
        "models.toml", (zoo.root / "models.toml").read_text().replace("opencv = {}", 'opencv.allow = ["not-installed"]')
    )
    output = zoo.doit(env=environment).output
    for extra in ("opencv", "tensorrt"):
        assert zoo.json(f"dist/dense/{extra}/checks.json")["backend"]["verdict"] == "rules-only"
        assert f'pip install ".[{extra}]"' in output


@pytest.mark.slow
def test_the_files_of_openvino_cannot_be_written_without_it(zoo):
    run = zoo.fails(env=shadowing(stocked(zoo, "openvino"), openvino="raise ModuleNotFoundError(__name__)"))
    assert 'pip install ".[openvino]"' in run.tasks["convert:dense:openvino"]["reason"]


@pytest.mark.slow
def test_a_runtime_that_crashes_or_hangs_fails_its_own_target_only(zoo):
    environment = shadowing(
        stocked(zoo, "opencv", "tensorrt", "onnxruntime"),
        cv2="import ctypes; ctypes.string_at(0)",
        tensorrt_rtx_bindings="import time; time.sleep(600)",
    )
    run = zoo.fails("--continue", env=environment | {"ZOOMAKE_TIMEOUT": "5"})
    assert "OpenCV was killed by SIGSEGV" in run.tasks["check:dense:opencv"]["reason"]
    assert "TensorRT-RTX did not finish in 5 s" in run.tasks["check:dense:tensorrt"]["reason"]
    assert os.listdir(zoo.root / "dist/dense") == ["onnxruntime"]


def test_verify_false_loads_nothing_and_keeps_the_rules(zoo):
    zoo.save("dense.onnx", dense_model())
    zoo.manifest("""
        [models.dense]
        source.path = "dense.onnx"
        verify = false
        targets.opencv = {}
        targets.ax650 = {}
        targets.allowed = { backend = "ax650", allow = ["static-shape"] }
    """)
    run = zoo.fails("--continue", env=shadowing(zoo, cv2="import os; os.abort()", onnxruntime="import os; os.abort()"))
    assert run.with_status("failed") == ["check:dense:ax650"]
    checks = zoo.json("dist/dense/opencv/checks.json")
    assert (checks["equivalence"]["verdict"], checks["backend"]["verdict"]) == ("skipped", "rules-only")
    assert [each["rule"] for each in zoo.json("dist/dense/allowed/checks.json")["backend"]["allowed"]] == [
        "static-shape"
    ]
