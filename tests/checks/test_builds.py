"""The equivalence check as a user meets it, through doit."""

import re

import numpy as np
import pytest
from onnx import numpy_helper

from tests.checks.chains import PICKY
from tests.helpers import sha256
from tests.models import dense_model, parse
from tests.server import Server
from tests.sources.payloads import pack

PLUGIN = '''
    import onnx
    import onnx_graphsurgeon as gs
    from pipeline import step

    @step
    def scale(graph: gs.Graph, *, by: float) -> None:
        """Scale the weight."""
        weight = graph.tensors()["w"]
        weight.values = weight.values * by

    @step
    def stall(model: onnx.ModelProto) -> None:
        """Make the loop endless."""
        model.graph.initializer[0].int64_data[0] = 2**62
'''
LOOP = """g (float[2] x) => (float[2] y) <int64 rounds = {%d}, bool always = {1}> {
    y = Loop(rounds, always, x) <body = b (int64 i, bool go, float[2] a) => (bool on, float[2] c) {
        on = Identity(go)  c = Sin(a)
    }>
}"""


@pytest.mark.slow
def test_a_mismatch_fails_the_check_and_the_last_good_artifact_stays(zoo):
    zoo.save("dense.onnx", dense_model())
    zoo.write("steps.py", PLUGIN)
    zoo.manifest("""
        zoo.plugins = ["steps.py"]
        [models.dense]
        source.path = "dense.onnx"
        steps = [
            { use = "rename", names = { x = "in" } },
            { use = "scale", by = 1.0 },
            { use = "duplicate_output", output = "y" },
        ]
    """)
    zoo.doit()
    good = zoo.sums()

    zoo.edit("models.toml", "1.0", "1.02")
    run = zoo.fails()
    [name] = run.with_status("failed", "check")
    reason = run.tasks[name]["reason"]
    assert re.match(
        r'step 2 \(scale\) changed the results: the first tensor that differs, "h", differs by 0\.\d', reason
    )
    saved = re.search(r"the failing input is saved as (\S+\.npz)", reason)[1]
    assert np.load(zoo.root / saved)["x"].shape[1] == 32
    assert zoo.sums() == good
    assert sha256((zoo.root / "dist/dense/onnx/model.onnx").read_bytes()) in good
    assert zoo.json("dist/index.json")["artifacts"][0]["stale"]

    zoo.edit("models.toml", "steps = [", f'verify.inputs = "{saved}"\nsteps = [')
    for _ in range(2):
        assert zoo.fails().tasks[name]["reason"].startswith("step 2 (scale) changed the results")

    zoo.edit("models.toml", "verify.inputs", "verify.rtol = 0.03\nverify.inputs")
    zoo.doit()
    assert zoo.json("dist/dense/onnx/checks.json")["equivalence"]["verdict"] == "close"
    assert zoo.doit().did_nothing


@pytest.mark.slow
def test_a_gap_fails_with_the_line_to_add_unless_the_target_allows_it(zoo):
    zoo.save("picky.onnx", PICKY)
    zoo.manifest("""
        zoo.require_verified = false
        [models.picky]
        source.path = "picky.onnx"
        steps = [{ use = "set_opset", version = 19 }]
        targets.onnx.allow = []
    """)
    line = re.search(r"add (verify = \{.*\}) with the right numbers", zoo.fails().output)[1]
    assert not (zoo.root / "dist/picky").exists()

    zoo.edit("models.toml", "allow = []", 'allow = ["unverified"]')
    zoo.doit()
    assert zoo.json("dist/picky/onnx/checks.json")["equivalence"]["verdict"] == "unverified"

    zoo.edit("models.toml", "false", "true")
    assert line in zoo.fails().tasks["check:picky:onnx"]["reason"]

    zoo.edit("models.toml", "source", f"{line.replace('[64]', '[77]')}\nsource")
    zoo.doit()
    assert zoo.json("dist/picky/onnx/checks.json")["equivalence"]["verdict"] == "identical"


@pytest.mark.slow
def test_a_measured_difference_leaves_the_last_good_artifact_unless_a_gate_passes(zoo):
    samples = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    np.savez(zoo.root / "wrong.npz", x=samples / 100)
    zoo.save("m.onnx", dense_model())
    entry = '[models.m]\nsource.path = "m.onnx"\n'
    zoo.manifest(entry)
    zoo.doit()
    good = zoo.sums()

    entry += 'steps = [{ use = "quantize", calibration = "wrong.npz" }]\n'
    gate = 'accuracy = { inputs = "wrong.npz", metric = "cosine"%s }'
    for no_gate in ("", gate % ""):
        zoo.manifest(entry + no_gate)
        assert "left the calibrated ranges" in zoo.fails().tasks["check:m:onnx"]["reason"]
        assert zoo.sums() == good

    zoo.manifest(entry + gate % ", min = 0.99")
    zoo.doit()
    assert zoo.json("dist/m/onnx/checks.json")["equivalence"]["verdict"] == "close"


@pytest.mark.slow
def test_a_calibrated_model_is_checked_on_its_gates_inputs_unless_verify_chooses(zoo):
    np.savez(zoo.root / "quiet.npz", x=np.random.default_rng(0).standard_normal((16, 32), np.float32) / 100)
    zoo.save("m.onnx", dense_model())
    zoo.manifest("""
        [models.m]
        source.path = "m.onnx"
        accuracy = { inputs = "quiet.npz", metric = "cosine", min = 0.99 }
        [models.m.targets]
        onnxruntime.steps = [{ use = "quantize", calibration = "quiet.npz" }]
        steered.backend = "onnx"
        steered.steps = [{ use = "quantize", calibration = "quiet.npz" }]
        steered.verify.ranges.x = [-0.01, 0.01]
        floats.backend = "onnxruntime"
    """)
    zoo.doit()
    checks = zoo.json("dist/m/onnxruntime/checks.json")
    assert checks["equivalence"]["inputs"].startswith("16 samples from quiet.npz")
    assert checks["backend"]["verdict"] == "ran" and not checks["backend"]["warnings"]
    for guessed in ("steered", "floats"):
        assert "drawn with seed" in zoo.json(f"dist/m/{guessed}/checks.json")["equivalence"]["inputs"]


@pytest.mark.slow
def test_new_real_inputs_rerun_the_check(zoo):
    zoo.save("picky.onnx", PICKY)
    zoo.manifest('[models.picky]\nsource.path = "picky.onnx"\nverify.inputs = "real.npz"\n')
    for count in (2, 3):
        np.savez(zoo.root / "real.npz", x=np.ones((count, 77), np.float32))
        zoo.doit()
        assert zoo.json("dist/picky/onnx/checks.json")["equivalence"]["inputs"] == f"{count} samples from real.npz"


def test_the_test_data_of_an_archive_is_used(zoo):
    members = {"picky/model.onnx": PICKY.SerializeToString()}
    for number in range(2):
        tensor = numpy_helper.from_array(np.arange(77, dtype=np.float32) + number)
        members[f"picky/test_data_set_{number}/input_0.pb"] = tensor.SerializeToString()
    packed = pack("gz", members)
    with Server() as server:
        zoo.manifest(f"""
            [models.picky.source]
            url = "{server.serve("/picky.tar.gz", packed)}"
            sha256 = "{sha256(packed)}"
            member = "picky/model.onnx"
        """)
        zoo.doit()
    record = zoo.json("dist/picky/onnx/checks.json")["equivalence"]
    assert (record["verdict"], record["inputs"]) == ("identical", "2 samples from the archive's test data")


@pytest.mark.slow
def test_a_model_on_which_onnxruntime_hangs_is_reported_and_the_others_go_on(zoo):
    zoo.save("endless.onnx", parse(LOOP % 2**62))
    zoo.save("short.onnx", parse(LOOP % 3))
    zoo.write("steps.py", PLUGIN)
    zoo.manifest("""
        zoo.plugins = ["steps.py"]
        models.endless = { source.path = "endless.onnx", targets.onnxruntime = {} }
        models.stalled = { source.path = "short.onnx", steps = ["stall"] }
        models.sound.source.path = "short.onnx"
    """)
    run = zoo.fails("--continue", "-n", "3", env={"ZOOMAKE_TIMEOUT": "4"})
    assert "onnxruntime did not finish in 4 s on the source model" in run.tasks["check:endless:onnxruntime"]["reason"]
    assert (
        "step 1 (stall) left a model on which onnxruntime did not finish" in run.tasks["check:stalled:onnx"]["reason"]
    )
    assert run.tasks["build:sound:onnx"]["status"] == "ran"
